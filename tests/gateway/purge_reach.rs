//! A purge that says 200, and a write that may have been applied, reach all that they should.

use crate::support::*;

async fn is_hit_on(nodes: &[Levee], request: impl Fn(&Levee) -> Request) -> Vec<bool> {
    let mut hits = Vec::new();
    for node in nodes {
        hits.push(request(node).await.is_hit());
    }
    hits
}

/// Fills both nodes, runs `purge`, and tells whether either still gives the old body.
async fn survives(
    nodes: &[Levee],
    request: impl Fn(&Levee) -> Request,
    purge: impl IntoFuture,
) -> bool {
    is_hit_on(nodes, &request).await;
    assert!(is_hit_on(nodes, &request).await.iter().all(|&is_hit| is_hit));
    let old = join_all(nodes.iter().map(async |node| request(node).await.body)).await;
    purge.await;
    let new = join_all(nodes.iter().map(async |node| request(node).await.body)).await;
    new.iter().any(|body| old.contains(body))
}

#[tokio::test]
async fn a_purge_or_a_write_covers_every_spelling_of_its_url() {
    let (origin, redis) = (Origin::counting().await, Redis::start().await);
    let nodes: [_; 2] = Setup::new(&origin).redis(&redis).fleet().await;
    for pair in [
        ["/u/a%40b.test", "/u/a@b.test"],
        ["/caf%c3%a9", "/caf%C3%A9"],
        ["/s?q=a%2Cb", "/s?q=a,b"],
        ["/s?q=a+b", "/s?q=a%20b"],
    ] {
        for [stored, named] in [pair, [pair[1], pair[0]]] {
            let get = |node: &Levee| node.get(stored);
            assert!(
                !survives(&nodes, get, nodes[0].purge(json!({ "urls": [named] }))).await,
                "{stored}"
            );
            assert!(!survives(&nodes, get, nodes[0].request("PUT", named)).await, "{stored}");
        }
    }
    assert!(
        !survives(
            &nodes,
            |node| node.get("/u/a%40b.test/posts"),
            nodes[0].purge(json!({ "prefixes": ["/u/a@b.test"] }))
        )
        .await
    );
}

#[tokio::test]
async fn a_purge_of_the_public_url_reaches_an_entry_that_came_through_a_proxy() {
    let (origin, redis) = (Origin::counting().await, Redis::start().await);
    let nodes: [_; 2] = Setup::new(&origin)
        .redis(&redis)
        .top("trusted_proxies = [\"127.0.0.1\"]")
        .route("preserve_host = true")
        .fleet()
        .await;
    let get = |node: &Levee| {
        node.get("/a")
            .header("host", "levee.internal:8080")
            .header("x-forwarded-host", "shop.example")
            .header("x-forwarded-proto", "https")
    };
    assert!(
        !survives(&nodes, get, nodes[0].purge(json!({ "urls": ["https://shop.example/a"] }))).await
    );
    assert!(
        !survives(&nodes, get, nodes[0].purge(json!({ "prefixes": ["https://shop.example/"] })))
            .await
    );
}

#[tokio::test]
async fn a_tag_is_purged_however_it_was_made_or_listed() {
    let origin = Origin::start(|seen| match seen.method.as_str() {
        "POST" => Reply::status(204, "").header("cache-group-invalidation", "\"user:alice\""),
        _ => Reply::fresh(seen.number).header("surrogate-key", "/a, /b"),
    })
    .await;
    let redis = Redis::start().await;
    let route = "key.headers = [\"authorization\"]\ntags = [\"user:{header.authorization}\"]";
    let nodes: [_; 2] = Setup::new(&origin).redis(&redis).route(route).fleet().await;
    let get = |node: &Levee| node.get("/me").header("authorization", "alice");
    assert!(!survives(&nodes, get, nodes[0].request("POST", "/logout")).await);
    assert!(!survives(&nodes, get, nodes[0].purge(json!({ "tags": ["/a"] }))).await);
}

#[tokio::test]
async fn a_write_that_names_a_group_spares_other_origins() {
    let script = |seen: &Seen| match seen.method.as_str() {
        "POST" => Reply::status(204, "").header("cache-group-invalidation", "\"all\""),
        _ => Reply::fresh(seen.number).header("cache-groups", "\"all\""),
    };
    let (one, other) = (Origin::start(script).await, Origin::start(script).await);
    let second = format!(
        "[[routes]]\nname = \"other\"\npath = \"/other\"\norigin = \"other\"\n[origins.other]\nurl = {:?}",
        other.url
    );
    let nodes = [Setup::new(&one).route(&second).start().await];
    assert!(!survives(&nodes, |node| node.get("/own"), nodes[0].request("POST", "/write")).await);
    assert!(survives(&nodes, |node| node.get("/other"), nodes[0].request("POST", "/write")).await);
    assert!(
        !survives(&nodes, |node| node.get("/other"), nodes[0].purge(json!({ "tags": ["all"] })))
            .await
    );
}

#[tokio::test]
async fn during_a_rollout_a_purge_reaches_the_other_settings_or_does_not_say_200() {
    let (origin, redis) = (Origin::counting().await, Redis::start().await);
    let selections = [json!({ "urls": ["/a?y=1&x=2&utm=3"] }), json!({ "tags": ["page"] })];
    for settings in [
        ["key.sort_query = true", ""],
        ["", "key.sort_query = true"],
        ["", "key.ignore_query = [\"utm\"]"],
        ["tags = [\"page\"]", ""],
        ["cache = false", ""],
    ] {
        let [new, old] = settings.map(|route| Setup::new(&origin).redis(&redis).route(route));
        let (new, old) = (new.start().await, [old.start().await]);
        new.sees_nodes(2).await;
        let get = |node: &Levee| node.get("/a?y=1&x=2&utm=3");
        for selection in &selections[..if settings[0].starts_with("tags") { 2 } else { 1 }] {
            let mut status = 0;
            let survived = survives(&old, get, async {
                status = new.try_purge(selection.clone()).await.status
            })
            .await;
            assert!(!survived || status == 202, "{settings:?} {selection}: {status}");
        }
        assert!(!survives(&old, get, new.request("PUT", "/a?y=1&x=2&utm=3")).await, "{settings:?}");
        let [old] = old;
        join_all([new.stop(), old.stop()]).await;
    }
}

#[tokio::test]
async fn a_write_while_the_cache_is_off_still_counts_when_it_is_on_again() {
    let (origin, redis) = (Origin::counting().await, Redis::start().await);
    let setup = Setup::new(&origin).redis(&redis);
    let nodes = [setup.start().await];
    let write_while_off = async {
        nodes[0].reload_with(&setup.clone().route("cache = false")).await;
        nodes[0].request("PUT", "/a").await;
        nodes[0].reload_with(&setup).await;
    };
    assert!(!survives(&nodes, |node| node.get("/a"), write_while_off).await);
}

#[tokio::test]
async fn a_write_purges_whenever_it_may_have_been_applied() {
    let applied = std::sync::atomic::AtomicBool::new(false);
    let origin = Origin::start(move |seen| match (seen.method.as_str(), seen.target.as_str()) {
        ("GET", _) => Reply::fresh(seen.number),
        (_, "/retried") if applied.swap(true, std::sync::atomic::Ordering::Relaxed) => {
            Reply::status(404, "")
        }
        (_, "/retried" | "/broken") => Reply::reset(),
        (_, status) => Reply::status(status[1..].parse().unwrap(), ""),
    })
    .await;
    let nodes = [Setup::new(&origin).route("stale_while_revalidate = \"1h\"").start().await];
    for (target, is_kept) in
        [("/retried", false), ("/broken", false), ("/504", false), ("/500", false), ("/403", true)]
    {
        assert_eq!(
            survives(&nodes, |node| node.get(target), nodes[0].request("DELETE", target)).await,
            is_kept,
            "{target}"
        );
    }
}

#[tokio::test]
async fn a_pattern_or_a_list_in_a_target_is_taken_as_meant_or_refused() {
    let origin = Origin::start(|seen| Reply::fresh(seen.number).header("surrogate-key", "m")).await;
    let nodes = [Setup::new(&origin).start().await];
    let get = |node: &Levee| node.get("/items/j*?a=1");
    for meant in [
        json!({ "urls": ["/items?*"] }),
        json!({ "urls": ["/items/j%2A?a=1"] }),
        json!({ "tags": ["m,n"] }),
        json!({ "tags": ["n m"] }),
    ] {
        assert!(!survives(&nodes, get, nodes[0].purge(meant.clone())).await, "{meant}");
    }
    for unclear in [json!({ "urls": ["/items/j*"] }), json!({ "prefixes": ["/items/{id}"] })] {
        assert_eq!(nodes[0].try_purge(unclear).await.status, 422);
    }
}
