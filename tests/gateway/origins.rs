//! The limits in front of an origin, and origins with several members.

use std::time::Instant;

use crate::support::*;

#[tokio::test]
async fn the_concurrency_cap_holds_for_every_kind_of_call() {
    let (origin, gate) = Origin::gated(|_, gate| Reply::fresh("").after(gate)).await;
    let levee =
        Setup::new(&origin).origin("max_concurrency = 2\nmax_wait = \"50ms\"").start().await;
    let holders = [levee.get("/read").start(), levee.request("POST", "/write").start()];
    origin.reached(2).await;
    for method in ["GET", "PUT"] {
        let refused = levee.request(method, "/more").await;
        assert_eq!(
            (refused.status, refused.json()["code"].as_str()),
            (503, Some("concurrency-limit"))
        );
    }
    gate.open();
    join_all(holders).await;
    assert_eq!((levee.get("/more").await.status, origin.count()), (200, 3));
}

#[tokio::test]
async fn a_key_that_is_known_to_exist_goes_before_a_queue_of_junk_and_warming_goes_last() {
    let (origin, gate) = Origin::gated(|seen, gate| match seen.target.as_str() {
        "/holder" => Reply::fresh("").after(gate),
        _ => Reply::with("no-store", ""),
    })
    .await;
    let levee = Setup::new(&origin).origin("max_concurrency = 1\nmax_wait = \"1m\"").start().await;
    levee.get("/real").await;
    let mut clients = vec![levee.get("/holder").start()];
    origin.reached(2).await;
    levee.admin("POST", "/v1/warm").json(json!({ "urls": ["/warm"] })).await;
    for (queued, path) in [(1, "/junk1"), (2, "/junk2"), (3, "/real")] {
        levee.reaches(&["levee_origin_queued"], queued).await;
        clients.push(levee.get(path).start());
    }
    levee.reaches(&["levee_origin_queued"], 4).await;
    gate.open();
    origin.reached(6).await;
    let order: Vec<_> = origin.seen().into_iter().skip(2).map(|seen| seen.target).collect();
    assert_eq!(order, ["/real", "/junk1", "/junk2", "/warm"]);
}

/// Sends `count` distinct requests, and checks that the origin saw them no faster than `rate`.
async fn keeps_to_rate(nodes: &[Levee], round: &str, count: usize, rate: f64) {
    let started = Instant::now();
    let got = join_all(
        (0..count).map(|n| nodes[n % nodes.len()].get(&format!("/{round}{n}")).into_future()),
    )
    .await;
    assert!(got.iter().all(|got| got.status == 200));
    let burst = 0.1 * rate + nodes.len() as f64;
    assert!(
        count as f64 <= rate * started.elapsed().as_secs_f64() + burst,
        "{round}: {:?}",
        started.elapsed()
    );
}

#[tokio::test]
async fn the_rate_is_the_whole_fleets_with_redis_and_without() {
    let origin = Origin::counting().await;
    let mut redis = Redis::start().await;
    let nodes: [_; 3] =
        Setup::new(&origin).redis(&redis).origin("rate = 60\nmax_wait = \"1m\"").fleet().await;
    keeps_to_rate(&nodes, "shared", 60, 60.0).await;
    redis.kill();
    for node in &nodes {
        node.has_redis(false).await;
    }
    keeps_to_rate(&nodes, "alone", 60, 60.0).await;
}

#[tokio::test]
async fn a_node_that_starts_without_redis_keeps_to_its_expected_share() {
    let origin = Origin::counting().await;
    let redis =
        format!("redis = {{ url = \"redis://127.0.0.1:{}\", expected_nodes = 4 }}", free_port());
    let levee =
        Setup::new(&origin).top(&redis).origin("rate = 80\nmax_wait = \"1m\"").start().await;
    keeps_to_rate(&[levee], "share", 15, 20.0).await;
}

#[tokio::test]
async fn load_is_spread_and_a_dead_member_costs_no_request() {
    let members = [Origin::counting().await, Origin::counting().await];
    let urls = format!(
        "[{:?}, \"http://127.0.0.1:{}\", {:?}]",
        members[0].url,
        free_port(),
        members[1].url
    );
    for method in ["GET", "POST"] {
        let levee = Setup::at(&urls).start().await;
        for key in 0..12 {
            let request = levee.request(method, &format!("/{key}"));
            assert_eq!(
                if method == "POST" { request.body("sent once") } else { request }.await.status,
                200
            );
        }
    }
    assert_eq!(members[0].count() + members[1].count(), 24);
    assert!(members.iter().all(|member| member.count() >= 8 && member.last().body == "sent once"));
}

#[tokio::test]
async fn only_an_idempotent_request_is_retried_after_a_reset() {
    let origin =
        Origin::start(|seen| if seen.number == 2 { Reply::fresh("") } else { Reply::reset() })
            .await;
    let levee = Setup::new(&origin).start().await;
    assert_eq!(levee.get("/a").await.status, 200);
    assert_eq!((levee.request("POST", "/a").await.status, origin.count()), (502, 3));
}

#[tokio::test]
async fn retry_after_backs_one_url_off_and_pauses_the_origin_only_if_several_say_it() {
    for status in [429, 503] {
        let origin = Origin::start(move |seen| match seen.target.starts_with("/limited") {
            true => Reply::status(status, "slow down").header("retry-after", "50"),
            false => Reply::fresh(""),
        })
        .await;
        let levee = Setup::new(&origin).start().await;
        assert_eq!(levee.get("/limited").header("authorization", "alice").await.status, status);
        assert_eq!(levee.get("/other").await.status, 200);
        assert_eq!(levee.get("/limited").await.text(), "slow down");
        let (count, again) = (origin.count(), levee.get("/limited").await);
        assert_eq!((again.status, origin.count()), (503, count));
        assert!((1..=50).contains(&again.header("retry-after").parse().unwrap()));
        assert_eq!(levee.get("/another").await.status, 200);
        for url in ["/limited/1", "/limited/2", "/limited/3"] {
            assert_eq!(levee.get(url).await.text(), "slow down");
        }
        let (count, paused) = (origin.count(), levee.get("/next").await);
        assert_eq!(
            (paused.status, paused.json()["code"].as_str(), origin.count()),
            (503, Some("origin-paused"), count)
        );
        assert!((1..=50).contains(&paused.header("retry-after").parse().unwrap()));
    }
}

#[tokio::test]
async fn a_pause_ends_by_itself_within_max_retry_after() {
    let origin = Origin::start(|seen| {
        Reply::status(if seen.number == 1 { 503 } else { 200 }, "").header("retry-after", "99999")
    })
    .await;
    let levee = Setup::new(&origin).origin("max_retry_after = \"100ms\"").start().await;
    levee.get("/a").await;
    eventually("calls resume", async || levee.get("/b").await.status == 200).await;
}

/// A year, so that no period ends during the test.
fn quota(limit: usize) -> String {
    format!("quota = {{ limit = {limit}, per = \"365d\" }}")
}

#[tokio::test]
async fn a_quota_holds_for_the_fleet_through_restarts_and_the_loss_of_redis() {
    let origin = Origin::counting().await;
    let mut redis = Redis::start().await;
    let setup = Setup::new(&origin).redis(&redis).origin(&quota(100));
    let nodes: [_; 3] = setup.fleet().await;
    let flood = async |nodes: &[Levee], keys: std::ops::Range<usize>| {
        for batch in keys.collect::<Vec<_>>().chunks(20) {
            join_all(
                batch.iter().map(|n| nodes[n % nodes.len()].get(&format!("/{n}")).into_future()),
            )
            .await;
        }
    };
    flood(&nodes, 0..40).await;
    for node in &nodes {
        node.reaches(&["levee_origin_quota_remaining"], 60).await;
    }
    redis.kill();
    flood(&nodes, 40..70).await;
    redis.restart().await;
    for node in &nodes {
        node.reaches(&["levee_origin_quota_remaining"], 30).await;
    }
    flood(&nodes, 70..1000).await;
    assert_eq!(origin.count(), 100);
    let spent = setup.start().await.get("/after-restart").await;
    assert_eq!((spent.status, spent.json()["code"].as_str()), (503, Some("quota")));
}

#[tokio::test]
async fn refreshes_stop_first_and_stale_is_served_when_the_quota_is_spent() {
    let origin = Origin::start(|seen| match seen.target.as_str() {
        "/refreshed" => Reply::expired("stale-while-revalidate=600", seen.number),
        _ => Reply::expired("", seen.number),
    })
    .await;
    let levee = Setup::new(&origin).origin(&quota(10)).start().await;
    levee.get("/refreshed").await;
    for _ in 0..8 {
        levee.get("/waited").await;
    }
    levee.get("/refreshed").await;
    levee.has_flights(0).await;
    assert_eq!((origin.count(), levee.get("/waited").await.text()), (9, "10"));
    let stale = levee.get("/waited").await;
    assert_eq!((stale.text(), stale.cache().as_str()), ("10", "fwd=stale; stale; detail=quota"));
}

#[tokio::test]
async fn members_are_reached_by_name_or_by_number_and_each_is_told_its_own_host() {
    let (named, numbered) = (Origin::counting().await, Origin::counting().await);
    let name = format!("localhost:{}", named.address.port());
    let levee = Setup::at(&format!("[\"http://{name}/v1\", {:?}]", numbered.url)).start().await;
    let long = format!("/{}?q", "a".repeat(500));
    for _ in 0..2 {
        assert_eq!(levee.request("POST", &long).await.status, 200);
    }
    let told = |origin: &Origin| {
        let seen = &origin.seen()[0];
        format!("{}{}", seen.header("host"), seen.target)
    };
    assert_eq!(told(&named), format!("{name}/v1{long}"));
    assert_eq!(told(&numbered), format!("{}{long}", numbered.address));
}
