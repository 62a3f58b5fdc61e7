//! Hot keys and pins.

use crate::support::*;

async fn make_hot(levee: &Levee, path: &str) {
    eventually("the key is hot", async || {
        levee.get(path).await;
        levee.admin("GET", "/v1/hot-keys").await.text().contains(path)
    })
    .await;
}

#[tokio::test]
async fn a_hot_key_is_refreshed_before_it_expires_and_released_when_it_cools() {
    let origin = Origin::start(|seen| Reply::with("max-age=3", seen.number).slowly(400)).await;
    let levee = Setup::new(&origin).start().await;
    make_hot(&levee, "/hot").await;
    let listed = levee.admin("GET", "/v1/hot-keys").await.json()["keys"][0].take();
    assert!(listed["rate"].as_f64().unwrap() >= 5.0 && listed["misses"] == 1, "{listed}");
    eventually("it is refreshed early", async || {
        levee.get("/hot").await;
        levee.metric(&["levee_refreshes_total", "\"hot\""]).await > 0.0
    })
    .await;
    levee.reaches(&["levee_hot_keys"], 0).await;
    assert_eq!(origin.count(), 2);
}

#[tokio::test]
async fn no_more_keys_are_hot_than_the_limit() {
    let origin = Origin::counting().await;
    let levee = Setup::new(&origin).top("hot_keys = { max = 2, min_rate = 0.01 }").start().await;
    for key in (0..5).cycle().take(30) {
        levee.get(&format!("/{key}")).await;
    }
    assert_eq!(levee.metric(&["levee_hot_keys"]).await, 2.0);
}

#[tokio::test]
async fn the_ttl_follows_the_keys_heat() {
    let origin = Origin::start(|_| Reply::status(200, "")).await;
    let route = "ttl = { hot = 30500, warm = 20500, cold = 10500 }\njitter = { hot = 0, warm = 0, cold = 0.01 }";
    let levee = Setup::new(&origin).top("hot_keys.min_rate = 0.001").route(route).start().await;
    for (path, requests, thousands) in [("/cold", 1, 10), ("/warm", 2, 20), ("/hot", 5, 30)] {
        for _ in 0..requests {
            levee.get(path).await;
        }
        levee.purge(json!({ "urls": [path], "soft": true })).await;
        levee.get(path).await;
        assert_eq!(levee.get(path).await.ttl() / 1000, thousands, "{path}");
    }
}

pub async fn pin(levee: &Levee, url: &str, every: &str) -> Got {
    levee.admin("PUT", "/v1/pins").json(json!({ "url": url, "every": every })).await
}

pub async fn is_pinned(levee: &Levee, url: &str) -> bool {
    levee.explain(url, &[]).await["entry"]["pinned"] == true
}

#[tokio::test]
async fn a_pin_is_refreshed_by_one_node_with_no_traffic() {
    let (origin, gate) = Origin::gated(|seen, gate| match seen.number {
        ..4 => Reply::with("max-age=0", seen.number),
        _ => Reply::fresh("").after(gate),
    })
    .await;
    let redis = Redis::start().await;
    let nodes: [_; 3] = Setup::new(&origin).redis(&redis).fleet().await;
    let started = std::time::Instant::now();
    assert_eq!(pin(&nodes[0], "/pinned", "200ms").await.status, 200);
    origin.reached(4).await;
    assert!(started.elapsed().as_millis() >= 600);
    for node in &nodes {
        node.has_flights(1).await;
        let got = node.get("/pinned").await;
        assert_eq!((got.text(), got.cache().as_str()), ("3", "hit; fresh; detail=l1"));
    }
    assert_eq!(origin.count(), 4);
    gate.open();
}

#[tokio::test]
async fn a_pin_outlasts_failures_is_refetched_after_a_purge_and_expires_when_unpinned() {
    let (origin, failing) = Origin::gated(|seen, failing| match failing.is_open() {
        true => Reply::status(500, ""),
        false => Reply::with("max-age=0, must-revalidate", seen.number),
    })
    .await;
    let levee = Setup::new(&origin).start().await;
    assert!(pin(&levee, "/a", "1h").await.text().contains("until the node restarts"));
    eventually("it is stored", async || is_pinned(&levee, "/a").await).await;
    levee.purge(json!({ "all": true })).await;
    eventually("it is refetched", async || is_pinned(&levee, "/a").await).await;
    failing.open();
    pin(&levee, "/a", "100ms").await;
    eventually("the failure shows", async || {
        levee.admin("GET", "/v1/pins").await.text().contains("500")
    })
    .await;
    assert_eq!(levee.get("/a").await.text(), "2");
    assert_eq!(levee.admin("DELETE", "/v1/pins?url=/a").await.status, 200);
    assert!(levee.get("/a").await.status >= 500);
    assert_eq!(levee.admin("DELETE", "/v1/pins").json(json!({ "url": "/a" })).await.status, 404);
}

#[tokio::test]
async fn pins_survive_the_restart_of_every_node_and_the_loss_of_redis() {
    let origin = Origin::counting().await;
    let redis = Redis::start().await;
    let setup = Setup::new(&origin).redis(&redis);
    let first = setup.start().await;
    pin(&first, "/kept", "1h").await;
    pin(&first, "/dropped", "1h").await;
    first.admin("DELETE", "/v1/pins?url=/dropped").await;
    first.stop().await;
    let second = setup.start().await;
    redis.call("FLUSHALL");
    eventually("the pins are put back", async || !redis.keys("*pins*").is_empty()).await;
    second.stop().await;
    let listed = setup.start().await.admin("GET", "/v1/pins").await.json();
    assert_eq!(listed, json!({ "pins": [{ "url": "/kept", "every": "1h", "problem": null }] }));
}

#[tokio::test]
async fn a_private_response_is_not_stored_for_being_pinned() {
    let origin = Origin::start(|seen| Reply::with("private", seen.number)).await;
    let levee = Setup::new(&origin).start().await;
    pin(&levee, "/me", "1h").await;
    eventually("the reason shows", async || {
        levee.admin("GET", "/v1/pins").await.text().contains("private")
    })
    .await;
    assert!(!levee.get("/me").await.is_hit());
}
