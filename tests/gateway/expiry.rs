//! Lifetimes, strategies and background refresh on one node.

use crate::support::*;

#[tokio::test]
async fn a_miss_is_stored_and_the_next_request_is_a_hit() {
    let origin =
        Origin::start(|_| Reply::fresh("body").header("age", "100").header("x-own", "kept")).await;
    let levee = Setup::new(&origin).route("jitter = 0").start().await;
    assert_eq!(levee.get("/a").await.header("cache-status"), "levee; fwd=uri-miss; stored");
    let hit = levee.get("/a").await;
    assert_eq!(
        (hit.cache().as_str(), hit.text(), hit.header("x-own").as_str()),
        ("hit; fresh; detail=l1", "body", "kept")
    );
    let age: i64 = hit.header("age").parse().unwrap();
    assert!(age >= 100 && age + hit.ttl() == 599, "{hit:?}");
    assert_eq!(origin.count(), 1);
}

#[tokio::test]
async fn without_a_lifetime_only_a_route_ttl_stores() {
    let origin = Origin::start(|seen| Reply::status(200, seen.number)).await;
    let plain = Setup::new(&origin).start().await;
    for _ in 0..2 {
        assert_eq!(plain.get("/a").await.cache(), "fwd=uri-miss; detail=no-lifetime");
    }
    let with_ttl = Setup::new(&origin).route("ttl = \"10m\"").start().await;
    assert_eq!(with_ttl.get("/a").await.text(), with_ttl.get("/a").await.text());
}

#[tokio::test]
async fn jitter_spreads_the_expiry_of_keys_that_were_stored_together() {
    let origin = Origin::start(|_| Reply::with("max-age=100000", "")).await;
    let levee = Setup::new(&origin).start().await;
    let mut ttls = std::collections::HashSet::new();
    for key in 0..20 {
        levee.get(&format!("/{key}")).await;
        ttls.insert(levee.get(&format!("/{key}")).await.ttl() / 100);
    }
    assert!(ttls.len() > 5 && ttls.iter().all(|ttl| (899..1000).contains(ttl)), "{ttls:?}");
}

#[tokio::test]
async fn a_missing_thing_is_remembered_until_its_negative_ttl() {
    let origin = Origin::start(|seen| {
        Reply::status(if seen.number == 1 { 410 } else { 404 }, seen.target.clone())
    })
    .await;
    let route = "negative_ttl = \"10m\"\n[[routes]]\nname = \"brief\"\npath = \"/brief\"\norigin = \"api\"\nnegative_ttl = \"50ms\"";
    let levee = Setup::new(&origin).route(route).start().await;
    levee.get("/gone").await;
    let again = levee.get("/gone").await;
    assert_eq!((again.status, again.is_hit()), (410, true));
    levee.get("/brief").await;
    eventually("it expires, and is never served stale", async || {
        let got = levee.get("/brief").await;
        assert!(!got.cache().contains("stale"));
        !got.is_hit()
    })
    .await;
}

#[tokio::test]
async fn logical_serves_stale_at_once_and_refreshes_once_even_if_the_client_leaves() {
    let (origin, gate) = Origin::gated(|seen, gate| match seen.number {
        1 => Reply::expired("", "old"),
        _ => Reply::fresh("new").after(gate),
    })
    .await;
    let levee = Setup::new(&origin).route("strategy = \"logical\"").start().await;
    levee.get("/a").await;
    for _ in 0..20 {
        let got = levee.get("/a").await;
        assert_eq!((got.text(), got.cache().as_str()), ("old", "hit; stale; detail=l1"));
    }
    origin.reached(2).await;
    gate.open();
    levee.has_flights(0).await;
    assert_eq!((levee.get("/a").await.text(), origin.count()), ("new", 2));
}

#[tokio::test]
async fn auto_serves_stale_only_within_stale_while_revalidate() {
    let origin = Origin::start(|seen| match seen.target.as_str() {
        "/window" => Reply::expired("stale-while-revalidate=600", seen.number),
        "/forbidden" => Reply::expired("stale-while-revalidate=600, must-revalidate", seen.number),
        _ => Reply::expired("", seen.number),
    })
    .await;
    let levee = Setup::new(&origin).start().await;
    for (path, served_stale) in [("/none", false), ("/forbidden", false), ("/window", true)] {
        let first = levee.get(path).await;
        assert_eq!(levee.get(path).await.text() == first.text(), served_stale, "{path}");
    }
}

#[tokio::test]
async fn mutex_never_serves_stale_even_on_errors() {
    let origin = Origin::start(|seen| match seen.number {
        1 => Reply::expired("stale-while-revalidate=600, stale-if-error=600", "old"),
        _ => Reply::status(500, "down"),
    })
    .await;
    let levee =
        Setup::new(&origin).route("strategy = \"mutex\"\nstale_if_error = 600").start().await;
    levee.get("/a").await;
    assert_eq!(levee.get("/a").await.text(), "down");
}

#[tokio::test]
async fn background_refreshes_have_a_cap_of_their_own() {
    let (origin, _gate) = Origin::gated(|seen, gate| match seen.number {
        ..=5 => Reply::expired("stale-while-revalidate=600", "old"),
        _ if seen.target == "/live" => Reply::fresh("live"),
        _ => Reply::fresh("new").after(gate),
    })
    .await;
    let levee = Setup::new(&origin).top("limits.max_refreshes = 2").start().await;
    for key in (0..5).chain(0..5) {
        assert_eq!(levee.get(&format!("/{key}")).await.text(), "old");
    }
    origin.reached(7).await;
    assert_eq!(levee.metric(&["levee_refreshes_total", "skipped"]).await, 3.0);
    assert_eq!((levee.get("/live").await.text(), origin.count()), ("live", 8));
}

#[tokio::test]
async fn a_definite_answer_replaces_a_stale_copy() {
    let origin = Origin::start(|seen| match seen.number {
        1 => Reply::expired("stale-while-revalidate=600", "old"),
        2 => Reply::status(403, "private now"),
        _ => Reply::status(500, "down"),
    })
    .await;
    let levee = Setup::new(&origin).start().await;
    levee.get("/a").await;
    assert_eq!(levee.get("/a").await.text(), "old");
    origin.reached(2).await;
    levee.has_flights(0).await;
    assert_eq!(levee.get("/a").await.text(), "down");
}

#[tokio::test]
async fn l1_keeps_within_its_size() {
    let origin = Origin::start(|_| Reply::fresh("x".repeat(20_000))).await;
    let levee = Setup::new(&origin).top("l1.max_size = \"200KiB\"").start().await;
    for key in 0..50 {
        assert_eq!(levee.get(&format!("/{key}")).await.body.len(), 20_000);
    }
    assert!(levee.metric(&["levee_l1_bytes"]).await <= 204_800.0);
    assert!((5.0..=10.0).contains(&levee.metric(&["levee_l1_entries"]).await));
}

#[tokio::test]
async fn junk_does_not_push_keys_out_of_a_full_l1() {
    let origin = Origin::counting().await;
    let levee = Setup::new(&origin).top("l1.max_size = \"128KiB\"").start().await;
    let kept = |key| format!("/kept/{key}");
    for key in (0..20).chain(0..20) {
        levee.get(&kept(key)).await;
    }
    for key in 0..1500 {
        levee.get(&format!("/junk/{key}")).await;
        // Reading the size also brings it up to date, which matters only for so small a cache.
        assert!(key > 150 || levee.metric(&["levee_l1_bytes"]).await <= 131_072.0);
    }
    assert!(levee.metric(&["levee_l1_evictions_total"]).await > 1000.0);
    for key in 0..20 {
        assert!(levee.get(&kept(key)).await.is_hit());
    }
}
