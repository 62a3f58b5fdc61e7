//! An origin that fails: stale copies, fallbacks, back-off and the breaker.

use crate::support::*;

const FALLBACK: &str = "fallback = { body = \"[]\" }";

#[tokio::test]
async fn a_failure_gives_stale_then_the_fallback_then_the_origins_own_error() {
    let origin = Origin::start(|seen| match seen.number {
        1 => Reply::expired("", "old"),
        _ => Reply::status(503, "origin's own").header("cache-control", "max-age=0"),
    })
    .await;
    let bare = "[[routes]]\nname = \"bare\"\npath = \"/bare\"\norigin = \"api\"";
    let levee = Setup::new(&origin).route(FALLBACK).route(bare).start().await;
    levee.get("/a").await;
    let stale = levee.get("/a").await;
    assert_eq!(
        (stale.text(), stale.cache().as_str()),
        ("old", "fwd=stale; fwd-status=503; stale; detail=origin-failed")
    );
    let fallback = levee.get("/b").await;
    assert_eq!(
        (fallback.status, fallback.text(), fallback.header("cache-control").as_str()),
        (200, "[]", "no-store")
    );
    assert!(fallback.cache().ends_with("detail=fallback"));
    let relayed = levee.get("/bare").await;
    assert_eq!((relayed.status, relayed.text()), (503, "origin's own"));
}

#[tokio::test]
async fn an_unreachable_origin_is_a_502_problem() {
    let levee = Setup::at(&format!("\"http://127.0.0.1:{}\"", free_port())).start().await;
    let got = levee.get("/a").await;
    assert_eq!((got.status, got.json()["code"].as_str()), (502, Some("origin-unreachable")));
}

#[tokio::test]
async fn a_write_that_times_out_is_an_error_and_ends_the_urls_freshness() {
    let (origin, _gate) = Origin::gated(|seen, gate| match seen.method.as_str() {
        "POST" => Reply::status(200, "").after(gate),
        _ => Reply::fresh(seen.number),
    })
    .await;
    let levee = Setup::new(&origin).origin("timeout = \"1s\"").route(FALLBACK).start().await;
    levee.get("/a").await;
    assert_eq!(levee.request("POST", "/a").await.status, 504);
    assert_eq!(levee.get("/a").await.text(), "3");
}

#[tokio::test]
async fn a_key_works_again_after_its_first_fetch_times_out() {
    let (origin, _gate) = Origin::gated(|seen, gate| match seen.number {
        1 => Reply::fresh("never").after(gate),
        _ => Reply::fresh("second"),
    })
    .await;
    let redis = Redis::start().await;
    let levee = Setup::new(&origin).redis(&redis).origin("timeout = \"1s\"").start().await;
    assert_eq!(levee.get("/a").await.status, 504);
    eventually("the key works", async || levee.get("/a").await.text() == "second").await;
    assert_eq!(origin.count(), 2);
}

#[tokio::test]
async fn wait_timeout_answers_while_the_fetch_goes_on() {
    let (origin, gate) = Origin::gated(|seen, gate| Reply::fresh(seen.number).after(gate)).await;
    let levee = Setup::new(&origin).route("wait_timeout = \"20ms\"").route(FALLBACK).start().await;
    assert_eq!(levee.get("/a").await.text(), "[]");
    gate.open();
    levee.has_flights(0).await;
    assert_eq!(levee.get("/a").await.text(), "1");
    levee.purge(json!({ "all": true, "soft": true })).await;
    gate.close();
    let stale = levee.get("/a").await;
    assert_eq!(
        (stale.text(), stale.cache().as_str()),
        ("1", "fwd=stale; stale; detail=wait-timeout")
    );
}

#[tokio::test]
async fn a_reset_costs_one_retry_for_the_whole_fleet_and_everyone_gets_an_answer() {
    let (origin, gate) = Origin::gated(|_, gate| Reply::reset().after(gate)).await;
    let redis = Redis::start().await;
    let nodes: [_; 2] = Setup::new(&origin).redis(&redis).fleet().await;
    let clients: Vec<_> = (0..100).map(|n| nodes[n % 2].get("/a").start()).collect();
    for node in &nodes {
        node.has_waiters(49).await;
    }
    crate::fleet::lease_is_awaited(&redis).await;
    gate.open();
    assert!(join_all(clients).await.into_iter().all(|got| got.unwrap().status == 502));
    assert_eq!(origin.count(), 2);
}

#[tokio::test]
async fn waiters_share_the_origins_error() {
    let (origin, gate) = Origin::gated(|_, gate| Reply::status(500, "own page").after(gate)).await;
    let levee = Setup::new(&origin).start().await;
    let clients: Vec<_> = (0..10).map(|_| levee.get("/a").start()).collect();
    levee.has_waiters(9).await;
    gate.open();
    for got in join_all(clients).await.into_iter().map(Result::unwrap) {
        assert_eq!((got.status, got.text()), (500, "own page"));
    }
    assert_eq!(origin.count(), 1);
}

#[tokio::test]
async fn a_failed_refresh_keeps_the_stale_copy_and_backs_off() {
    let origin = Origin::start(|seen| match seen.number {
        1 => Reply::expired("stale-while-revalidate=600", "old"),
        2..=4 => Reply::status(500, "").header("cache-control", "max-age=60"),
        _ => Reply::fresh("new"),
    })
    .await;
    let levee = Setup::new(&origin).start().await;
    levee.get("/a").await;
    let (mut requests, started) = (0, std::time::Instant::now());
    eventually("the origin recovers", async || {
        requests += 1;
        let got = levee.get("/a").await;
        assert!(got.is_hit() && got.status == 200);
        got.text() == "new"
    })
    .await;
    // The second and third failures are followed by pauses of 250 and 500 ms.
    assert!(started.elapsed().as_millis() >= 750);
    assert_eq!(origin.count(), 5);
}

#[tokio::test]
async fn the_breaker_opens_serves_stale_admits_one_probe_and_closes_by_itself() {
    let probe = Gate::closed();
    let held = probe.clone();
    let (origin, healthy) = Origin::gated(move |seen, healthy| match seen.number {
        1 => Reply::expired("", "old"),
        _ if healthy.is_open() => Reply::fresh("good").after(&held),
        _ => Reply::status(500, ""),
    })
    .await;
    let levee = Setup::new(&origin)
        .origin("breaker = { failures = 5, window = 10, open_for = \"300ms\" }")
        .start()
        .await;
    levee.get("/stale").await;
    for key in 0..5 {
        assert_eq!(levee.get(&format!("/{key}")).await.status, 500);
    }
    healthy.open();
    levee.reaches(&["levee_breaker_state"], 1).await;
    let first = levee.get("/probe").start();
    origin.reached(7).await;
    let refused = levee.get("/other").await;
    assert_eq!((refused.status, refused.header("retry-after").as_str()), (503, "1"));
    assert_eq!(levee.get("/stale").await.text(), "old");
    probe.open();
    assert_eq!(first.await.unwrap().text(), "good");
    assert_eq!((levee.get("/other").await.text(), origin.count()), ("good", 8));
}

#[tokio::test]
async fn one_bad_url_does_not_open_the_breaker() {
    let origin =
        Origin::start(|seen| Reply::status(if seen.target == "/bad" { 500 } else { 200 }, ""))
            .await;
    let levee = Setup::new(&origin)
        .origin("breaker = { failures = 2 }")
        .route("cache = false")
        .start()
        .await;
    for _ in 0..10 {
        assert_eq!(levee.get("/bad").await.status, 500);
    }
    assert_eq!(levee.get("/good").await.status, 200);
}

#[tokio::test]
async fn an_error_with_a_lifetime_does_not_replace_a_copy_that_its_caller_could_not_read() {
    let origin = Origin::start(|seen| match seen.number {
        1 => Reply::status(200, "good"),
        _ => Reply::status(503, "").header("cache-control", "max-age=60"),
    })
    .await;
    let levee = Setup::new(&origin).route("ttl = 600").start().await;
    levee.get("/a").await;
    assert_eq!(levee.get("/a").header("x-org", "7").await.status, 503);
    assert_eq!(levee.get("/a").await.text(), "good");
}

#[tokio::test]
async fn an_uncached_call_outlasts_wait_timeout_so_the_breaker_learns_how_it_ended() {
    let (origin, gate) = Origin::gated(|_, gate| Reply::status(500, "").after(gate)).await;
    let setup = Setup::new(&origin).origin("breaker = { failures = 1, open_for = 600 }");
    let levee = setup.route("cache = false\nwait_timeout = \"20ms\"").start().await;
    assert_eq!(levee.get("/a").await.status, 504);
    gate.open();
    levee.reaches(&["levee_breaker_state"], 2).await;
}
