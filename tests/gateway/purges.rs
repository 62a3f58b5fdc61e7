//! A purge is final on every node.

use serde_json::Value;

use crate::support::*;

fn tagged(seen: &Seen) -> Reply {
    Reply::fresh(seen.number).header("surrogate-key", "origin-tag").header("etag", "\"same\"")
}

fn every_kind() -> [Value; 6] {
    [
        json!({ "urls": ["/users/1"] }),
        json!({ "urls": ["http://levee.test/users/1"] }),
        json!({ "prefixes": ["/users/*"] }),
        json!({ "tags": ["origin-tag"] }),
        json!({ "routes": ["api"] }),
        json!({ "all": true }),
    ]
}

#[tokio::test]
async fn every_kind_of_purge_reaches_both_tiers_of_every_node() {
    let origin = Origin::start(tagged).await;
    let redis = Redis::start().await;
    let setup =
        Setup::new(&origin).redis(&redis).path("/users/{id}").route("tags = [\"user:{id}\"]");
    let nodes: [_; 3] = setup.fleet().await;
    for (round, selection) in every_kind()
        .into_iter()
        .chain([json!({ "tags": ["user:1"] }), json!({ "urls": ["/users/*"] })])
        .enumerate()
    {
        for node in &nodes {
            assert_eq!(node.get("/users/1").await.text(), (round + 1).to_string(), "{selection}");
        }
        let got = nodes[round % 3].try_purge(selection).await;
        assert_eq!((got.status, got.json()), (200, json!({ "nodes": 3, "acknowledged": 3 })));
    }
    assert_eq!(
        nodes[0].try_purge(json!({ "urls": ["/user/1"] })).await.json()["note"],
        "no route caches /user/1"
    );
    assert_eq!(setup.start().await.get("/users/1").await.text(), "9");
    assert!(origin.seen().iter().all(|seen| seen.header("if-none-match").is_empty()));
}

#[tokio::test]
async fn a_purge_spares_what_it_does_not_name() {
    let origin = Origin::counting().await;
    let levee = Setup::new(&origin).route("preserve_host = true").start().await;
    let entries = [
        ("a", "/users/1", false),
        ("a", "/users/1/posts?x", false),
        ("a", "/users/10", true),
        ("a", "/x", false),
        ("b", "/x", true),
        ("a", "/x?y", true),
    ];
    for (host, path, _) in entries {
        levee.get(path).header("host", host).await;
    }
    levee
        .purge(json!({ "prefixes": ["/users/1"], "urls": ["https://A/x"], "tags": ["unused"] }))
        .await;
    for (host, path, survives) in entries {
        assert_eq!(levee.get(path).header("host", host).await.is_hit(), survives, "{host}{path}");
    }
}

#[tokio::test]
async fn a_url_purge_takes_variants_callers_stale_copies_and_negative_entries() {
    let (origin, purged) = Origin::gated(|seen, purged| match seen.target.as_str() {
        _ if purged.is_open() => Reply::status(500, "nothing left"),
        "/varied" => Reply::fresh("").header("vary", "accept"),
        "/stale" => Reply::expired("", ""),
        _ => Reply::status(404, ""),
    })
    .await;
    let redis = Redis::start().await;
    let nodes: [_; 2] = Setup::new(&origin)
        .redis(&redis)
        .route("negative_ttl = 600\nkey.headers = [\"x-org\"]")
        .fleet()
        .await;
    let requests = [
        ("/varied", "a", "1"),
        ("/varied", "b", "1"),
        ("/varied", "a", "2"),
        ("/stale", "a", "1"),
        ("/missing", "a", "1"),
    ];
    let statuses = async || {
        let mut statuses = Vec::new();
        for (node, (path, accept, org)) in
            nodes.iter().flat_map(|node| requests.map(|request| (node, request)))
        {
            statuses
                .push(node.get(path).header("accept", accept).header("x-org", org).await.status);
        }
        statuses
    };
    assert!(statuses().await.iter().all(|status| *status < 500));
    purged.open();
    nodes[0].purge(json!({ "urls": ["/varied", "/stale", "/missing"] })).await;
    assert!(statuses().await.iter().all(|status| *status >= 500));
}

#[tokio::test]
async fn a_fetch_that_a_purge_overtakes_is_never_served_to_a_later_request() {
    // The overtaken fetch is a miss, a background refresh, or a revalidation that ends in 304.
    for (selection, kind) in every_kind()
        .into_iter()
        .zip(["miss", "refresh", "304"].repeat(2))
        .chain([(every_kind()[3].clone(), "304")])
    {
        let held = if kind == "miss" { 1 } else { 2 };
        let (origin, gate) = Origin::gated(move |seen, gate| {
            let reply = match seen.number {
                number if number > held => Reply::fresh("new"),
                1 if kind == "refresh" => Reply::expired("stale-while-revalidate=600", "old"),
                1 if kind == "304" => Reply::expired("", "old").header("etag", "\"old\""),
                _ if kind == "304" => {
                    return Reply::status(304, "")
                        .header("cache-control", "max-age=600")
                        .after(gate);
                }
                _ => Reply::fresh("old").after(gate),
            };
            reply.header("surrogate-key", "origin-tag")
        })
        .await;
        let redis = Redis::start().await;
        let [one, other] = Setup::new(&origin).redis(&redis).fleet().await;
        if held == 2 {
            one.get("/users/1").await;
        }
        let early = one.get("/users/1").start();
        origin.reached(held).await;
        other.purge(selection.clone()).await;
        let later = [&one, &other].map(|node| node.get("/users/1").start());
        gate.open();
        early.await.unwrap();
        for got in join_all(later).await {
            assert_eq!(got.unwrap().text(), "new", "{kind} {selection}");
        }
        for node in [&one, &other] {
            assert_eq!(node.get("/users/1").await.text(), "new", "{kind} {selection}");
        }
    }
}

#[tokio::test]
async fn a_request_after_a_purge_does_not_wait_for_the_fetch_that_it_overtook() {
    let (origin, _gate) = Origin::gated(|seen, gate| match seen.number {
        1 | 3 => Reply::fresh("old").after(gate),
        _ => Reply::fresh("new"),
    })
    .await;
    let redis = Redis::start().await;
    let [one, other] = Setup::new(&origin).redis(&redis).fleet().await;
    for (held, path, reader) in [(1, "/a", &one), (3, "/b", &other)] {
        let _stuck = tokio::spawn(one.get(path).try_send());
        origin.reached(held).await;
        one.purge(json!({ "urls": [path] })).await;
        assert_eq!(reader.get(path).await.text(), "new");
    }
}

#[tokio::test]
async fn a_soft_purge_ends_freshness_in_both_tiers_and_allows_stale() {
    for selection in
        [json!({ "urls": ["/a"], "soft": true }), json!({ "tags": ["origin-tag"], "soft": true })]
    {
        let (origin, gate) =
            Origin::gated(
                |seen, gate| if seen.number == 1 { tagged(seen) } else { tagged(seen).after(gate) },
            )
            .await;
        let redis = Redis::start().await;
        let nodes: [_; 2] =
            Setup::new(&origin).redis(&redis).route("stale_while_revalidate = 600").fleet().await;
        nodes[0].get("/a").await;
        nodes[0].has_in_l2("/a", &[]).await;
        nodes[0].purge(selection).await;
        assert_eq!(nodes[1].get("/a").await.cache(), "hit; stale; detail=l2");
        assert_eq!(nodes[0].get("/a").await.cache(), "hit; stale; detail=l1");
        gate.open();
        for node in &nodes {
            eventually("it is refreshed", async || node.get("/a").await.text() == "2").await;
        }
    }
}

#[tokio::test]
async fn a_write_is_visible_on_every_node_as_soon_as_it_is_answered_even_if_its_client_left() {
    let (origin, gate) = Origin::gated(|seen, gate| match seen.method.as_str() {
        "DELETE" => Reply::status(204, "").after(gate),
        _ => Reply::fresh(seen.number),
    })
    .await;
    let redis = Redis::start().await;
    let [one, other] = Setup::new(&origin).redis(&redis).fleet().await;
    for round in 0..10 {
        assert_eq!(other.get("/a").await.text(), (2 * round + 1).to_string());
        one.request("PUT", "/a").body("new").await;
    }
    other.get("/a").await;
    let mut leaver = tokio::net::TcpStream::connect(one.address).await.unwrap();
    tokio::io::AsyncWriteExt::write_all(&mut leaver, b"DELETE /a HTTP/1.1\r\nhost: a\r\n\r\n")
        .await
        .unwrap();
    origin.reached(22).await;
    drop(leaver);
    one.reaches(&["levee_connections{", "proxy"], 0).await;
    gate.open();
    eventually("the write purges", async || other.get("/a").await.text() == "23").await;
}

#[tokio::test]
async fn a_frozen_node_makes_it_202_and_applies_it_on_waking_and_one_that_left_does_not_count() {
    let origin = Origin::counting().await;
    let redis = Redis::start().await;
    let setup = Setup::new(&origin).redis(&redis);
    let (purger, sleeper) = (setup.start().await, setup.spawn().await);
    setup.start().await.stop().await;
    sleeper.get("/a").await;
    sleeper.process().signal("STOP");
    let got = purger.try_purge(json!({ "urls": ["/a"] })).await;
    assert_eq!(
        (got.status, &got.json()["nodes"], &got.json()["acknowledged"]),
        (202, &json!(2), &json!(1))
    );
    sleeper.process().signal("CONT");
    eventually("it applies the purge", async || sleeper.get("/a").await.text() == "2").await;
    sleeper.process().signal("KILL");
    purger.sees_nodes(1).await;
    assert_eq!(purger.try_purge(json!({ "all": true })).await.status, 202);
}

#[tokio::test]
async fn a_purge_without_redis_is_503_applies_here_and_arrives_later() {
    let origin = Origin::counting().await;
    let mut redis = Redis::start().await;
    let [one, other] = Setup::new(&origin).redis(&redis).fleet().await;
    for path in ["/purged", "/kept"] {
        one.get(path).await;
        other.get(path).await;
    }
    redis.kill();
    assert_eq!(one.try_purge(json!({ "urls": ["/purged"] })).await.status, 503);
    assert_eq!((one.get("/purged").await.text(), other.get("/purged").await.text()), ("3", "1"));
    redis.restart().await;
    eventually("the purge arrives", async || other.get("/purged").await.text() != "1").await;
    assert_eq!(other.get("/kept").await.cache(), "hit; fresh; detail=l1");
}

#[tokio::test]
async fn a_node_that_has_fallen_behind_the_log_forgets_all_it_had() {
    let origin = Origin::counting().await;
    let redis = Redis::start().await;
    let (purger, sleeper) = Setup::new(&origin).redis(&redis).pair_with_one_frozen("/a").await;
    join_all(["/a", "/b"].map(|path| purger.try_purge(json!({ "urls": [path] })).into_future()))
        .await;
    purger.try_purge(json!({ "urls": ["/c"] })).await;
    redis.call("XTRIM levee:{fleet}:log MAXLEN 1");
    sleeper.process().signal("CONT");
    eventually("it notices the gap", async || sleeper.get("/a").await.text() == "2").await;
}

#[tokio::test]
async fn a_malformed_purge_changes_nothing() {
    let origin = Origin::counting().await;
    let levee = Setup::new(&origin).start().await;
    levee.get("/a").await;
    for (body, status) in [
        (r#"{"urls": ["/a"], "tgas": ["t"]}"#, 422),
        (r#"{"urls": ["/a", "no-slash"]}"#, 422),
        (r#"{"urls": ["/a"], "prefixes": [""]}"#, 422),
        (r#"{"urls": ["/a"], "prefixes": ["/us*"]}"#, 422),
        (r#"{"urls": ["/a"], "tags": [""]}"#, 422),
        (r#"{"urls": ["/a"], "routes": ["nope"]}"#, 404),
        (r#"{"urls": "/a"}"#, 422),
        (r#"{"all": "false"}"#, 422),
        (r#"{"all": false}"#, 422),
        (r#"{"all": true} trailing"#, 400),
        (r#"[["/a"]]"#, 400),
        ("", 400),
    ] {
        let got = levee.admin("POST", "/v1/purge").body(body).await;
        assert_eq!(
            (got.status, got.header("content-type").as_str()),
            (status, "application/problem+json"),
            "{body}"
        );
    }
    assert_eq!(levee.try_purge(json!({ "urls": vec!["/a"; 10_001] })).await.status, 422);
    assert!(levee.get("/a").await.is_hit());
}

#[tokio::test]
async fn a_copy_that_is_on_its_way_from_l2_does_not_outlive_a_purge() {
    let origin = Origin::start(|seen| Reply::fresh(format!("version {}", seen.number))).await;
    let (redis, gate) = (Redis::start().await, Gate::closed());
    gate.open();
    let (url, replies) = redis.behind(&gate).await;
    let purger = Setup::new(&origin).redis(&redis).start().await;
    let copier = Setup::new(&origin)
        .top(&format!("redis = {{ url = {url:?}, timeout = 10 }}"))
        .start()
        .await;
    purger.get("/a").await;
    purger.has_in_l2("/a", &[]).await;
    gate.close();
    let early = copier.get("/a").start();
    eventually("Redis has sent the old copy", async || {
        String::from_utf8_lossy(&replies.lock()).contains("version 1")
    })
    .await;
    let purge = purger.try_purge(json!({ "urls": ["/a"] })).start();
    eventually("it is recorded", async || redis.call("XLEN levee:{fleet}:log") == 2).await;
    gate.open();
    assert_eq!(purge.await.unwrap().status, 200);
    assert_eq!(copier.get("/a").await.text(), "version 2");
    early.await.unwrap();
}

#[tokio::test]
async fn every_thread_that_has_served_an_entry_serves_its_successor() {
    let origin = Origin::counting().await;
    let levee = Setup::new(&origin).top("workers = 4").start().await;
    let mut held = Vec::new();
    for version in ["1", "2", "3"] {
        // A new connection goes to the thread with the fewest, so each one held moves it on.
        for _ in 0..8 {
            assert_eq!(levee.get("/a").await.text(), version);
            held.push(tokio::net::TcpStream::connect(levee.address).await.unwrap());
        }
        levee.purge(json!({ "urls": ["/a"] })).await;
    }
    assert_eq!(origin.count(), 3);
}
