//! Warm jobs.

use serde_json::Value;

use crate::support::*;

async fn start(request: Request) -> String {
    let got = request.await;
    assert_eq!(got.status, 202, "{got:?}");
    format!("/v1/warm/{}", got.json()["id"].as_str().unwrap())
}

pub async fn ended(node: &Levee, job: &str) -> Value {
    eventually("the job ends", async || node.admin("GET", job).await.json()["state"] != "running")
        .await;
    node.admin("GET", job).await.json()
}

#[tokio::test]
async fn a_list_saved_on_windows_is_fetched_once_and_every_node_serves_it() {
    let origin = Origin::start(|seen| Reply::fresh(&seen.target)).await;
    let redis = Redis::start().await;
    let [one, other] = Setup::new(&origin).redis(&redis).fleet().await;
    let lines: String = (0..200).chain(0..5).map(|n| format!(" /item/{n} \r\n\r\n")).collect();
    let job = start(one.admin("POST", "/v1/warm").text(format!("\u{feff}{lines}"))).await;
    let expected = json!({ "state": "done", "total": 200, "stored": 200, "skipped": 0, "failed": 0, "errors": [] });
    assert_eq!(ended(&other, &job).await, expected);
    for path in (0..200).map(|n| format!("/item/{n}")) {
        assert_eq!(other.get(&path).await.text(), path);
    }
    assert_eq!(origin.count(), 200);
}

#[tokio::test]
async fn each_url_that_is_not_stored_is_listed_with_its_reason() {
    let origin = Origin::start(|seen| match seen.target.as_str() {
        "/x/private" => Reply::with("private", ""),
        "/x/missing" => Reply::status(404, ""),
        "/x/broken" => Reply::status(500, ""),
        _ => Reply::fresh(""),
    })
    .await;
    let redis = Redis::start().await;
    let [one, other] = Setup::new(&origin).redis(&redis).path("/x/{name}").fleet().await;
    let reasons = [
        ("/x/private", "(private)"),
        ("/x/missing", "404"),
        ("/x/broken", "500"),
        ("/y", "no route"),
        ("x", "slash"),
    ];
    let urls: Vec<_> = reasons.iter().map(|(url, _)| *url).chain(["/x/good"]).collect();
    let progress =
        ended(&other, &start(one.admin("POST", "/v1/warm").json(json!({ "urls": urls }))).await)
            .await;
    assert_eq!([&progress["stored"], &progress["skipped"], &progress["failed"]], [1, 1, 4]);
    for (url, reason) in reasons {
        let listed = progress["errors"]
            .as_array()
            .unwrap()
            .iter()
            .find(|error| error["url"] == url)
            .unwrap();
        assert!(listed["reason"].as_str().unwrap().contains(reason), "{listed}");
    }
}

#[tokio::test]
async fn what_is_fresh_is_skipped_unless_a_refresh_is_asked_for() {
    let origin =
        Origin::start(|seen| Reply::fresh(seen.number).header("vary", "accept-language")).await;
    let levee = Setup::new(&origin).start().await;
    for (refresh, counted, body) in
        [(false, "stored", "1"), (false, "skipped", "1"), (true, "stored", "2")]
    {
        let job =
            json!({ "urls": ["/a"], "headers": { "Accept-Language": "de" }, "refresh": refresh });
        assert_eq!(
            ended(&levee, &start(levee.admin("POST", "/v1/warm").json(job)).await).await[counted],
            1
        );
        assert_eq!(levee.get("/a").header("accept-language", "de").await.text(), body);
    }
}

#[tokio::test]
async fn a_job_has_bounded_concurrency_and_can_be_cancelled_from_another_node() {
    let (origin, gate) = Origin::gated(|_, gate| Reply::fresh("").after(gate)).await;
    let redis = Redis::start().await;
    let [one, other] = Setup::new(&origin).redis(&redis).fleet().await;
    let urls: Vec<_> = (0..500).map(|n| format!("/{n}")).collect();
    let job = start(one.admin("POST", "/v1/warm").json(json!({ "urls": urls }))).await;
    origin.reached(32).await;
    other.admin("DELETE", &job).await;
    assert_eq!(ended(&other, &job).await["state"], "cancelled");
    gate.open();
    one.has_flights(0).await;
    assert_eq!(origin.count(), 32);
    assert_eq!(other.admin("GET", "/v1/warm/0123").await.status, 404);
}

#[tokio::test]
async fn a_job_whose_node_dies_is_interrupted() {
    let (origin, _gate) = Origin::gated(|_, gate| Reply::fresh("").after(gate)).await;
    let redis = Redis::start().await;
    let setup = Setup::new(&origin).redis(&redis);
    let (runner, other) = (setup.spawn().await, setup.start().await);
    let job = start(runner.admin("POST", "/v1/warm").text("/a")).await;
    drop(runner);
    assert_eq!(ended(&other, &job).await["state"], "interrupted");
}

#[tokio::test]
async fn warming_waits_for_the_rate_limit_and_loses_nothing_to_it() {
    let origin = Origin::counting().await;
    let levee = Setup::new(&origin).origin("rate = 100\nmax_wait = \"20ms\"").start().await;
    let urls: Vec<_> = (0..40).map(|n| format!("/{n}")).collect();
    assert_eq!(
        ended(&levee, &start(levee.admin("POST", "/v1/warm").json(json!({ "urls": urls }))).await)
            .await["stored"],
        40
    );
}
