//! What ordinary APIs say about caching, and whom each such response may reach.

use crate::support::*;

fn as_user(levee: &Levee, target: &str, user: &str) -> Request {
    if user.is_empty() {
        levee.get(target)
    } else {
        levee.get(target).header("authorization", user)
    }
}

/// Each caller's own page, whose ETag is its row's version.
fn account(directives: &'static str) -> impl Fn(&Seen) -> Reply {
    move |seen| {
        let status = if seen.header("if-none-match") == "\"7\"" { 304 } else { 200 };
        Reply::status(status, seen.header("authorization"))
            .header("cache-control", directives)
            .header("etag", "\"7\"")
    }
}

#[tokio::test]
async fn must_revalidate_and_a_lifetime_of_zero_share_nothing() {
    let redis = Redis::start().await;
    for directives in [
        "max-age=60, must-revalidate",
        "max-age=0, must-revalidate",
        "public, max-age=0",
        "s-maxage=0",
        "public, no-cache",
    ] {
        let origin = Origin::start(account(directives)).await;
        let nodes: [_; 2] = Setup::new(&origin)
            .redis(&redis)
            .route("stale_while_revalidate = \"1m\"")
            .fleet()
            .await;
        for (turn, user) in ["alice", "bob", "", "alice", "bob", ""].into_iter().enumerate() {
            assert_eq!(as_user(&nodes[turn % 2], "/me", user).await.text(), user, "{directives}");
        }
        let is_bare = |seen: &Seen| {
            seen.header("authorization").is_empty() || seen.header("if-none-match").is_empty()
        };
        assert!(origin.seen().iter().all(is_bare), "{directives}");
        for node in nodes {
            node.stop().await;
        }
    }
}

#[tokio::test]
async fn a_token_in_a_response_is_neither_shared_nor_stored_unless_the_key_holds_its_caller() {
    let origin = Origin::start(|seen| {
        Reply::status(200, "").header("x-auth-token", &format!("issued-{}", seen.number))
    })
    .await;
    let redis = Redis::start().await;
    let levee = Setup::new(&origin)
        .redis(&redis)
        .route("ttl = \"1m\"\nkey.headers = [\"authorization\"]")
        .start()
        .await;
    assert_eq!(levee.get("/a").await.cache(), "fwd=uri-miss; detail=sets-credential:x-auth-token");
    assert_eq!(levee.get("/a").await.header("x-auth-token"), "issued-2");
    assert!(!redis.contents().contains("issued-"));
    assert_eq!(as_user(&levee, "/a", "alice").await.header("x-auth-token"), "issued-3");
    assert!(as_user(&levee, "/a", "alice").await.is_hit());
    assert_eq!(as_user(&levee, "/a", "bob").await.header("x-auth-token"), "issued-4");
}

#[tokio::test]
async fn a_paging_token_is_stored_and_a_request_id_is_not_replayed() {
    let origin = Origin::start(|_| {
        Reply::fresh("").header("x-next-page-token", "p2").header("x-amzn-requestid", "r1")
    })
    .await;
    let levee = Setup::new(&origin).start().await;
    assert_eq!(levee.get("/a").await.header("x-amzn-requestid"), "r1");
    let hit = levee.get("/a").await;
    assert!(hit.is_hit());
    assert_eq!([hit.header("x-next-page-token"), hit.header("x-amzn-requestid")], ["p2", ""]);
}

#[tokio::test]
async fn ignored_response_headers_share_nothing_without_the_keyed_credential() {
    let origin = Origin::start(|seen| Reply::with("private", seen.number)).await;
    let route = "ttl = \"1m\"\nkey.headers = [\"authorization\"]\nignore_response_headers = [\"cache-control\"]";
    let levee = Setup::new(&origin).route(route).start().await;
    for (user, body) in [("", "1"), ("", "2"), ("alice", "3"), ("alice", "3")] {
        assert_eq!(as_user(&levee, "/cart", user).await.text(), body);
    }
}

#[tokio::test]
async fn a_public_401_does_not_reach_a_valid_token() {
    let origin = Origin::start(|seen| match seen.header("authorization") {
        "" => Reply::status(401, "who?").header("cache-control", "public, max-age=60"),
        user => Reply::status(200, user),
    })
    .await;
    let levee = Setup::new(&origin).start().await;
    assert_eq!(levee.get("/me").await.status, 401);
    assert_eq!(as_user(&levee, "/me", "alice").await.text(), "alice");
}

#[tokio::test]
async fn one_callers_failures_and_long_poll_do_not_reach_another() {
    let (origin, gate) =
        Origin::gated(|seen, gate| match (seen.header("authorization"), seen.target.as_str()) {
            ("alice", "/poll") => Reply::status(200, "").after(gate),
            ("alice", _) => Reply::status(500, ""),
            (user, _) => Reply::status(200, user),
        })
        .await;
    let redis = Redis::start().await;
    let nodes: [_; 2] =
        Setup::new(&origin).redis(&redis).route("collapse_timeout = \"10m\"").fleet().await;
    let poll = as_user(&nodes[0], "/poll", "alice").start();
    origin.reached(1).await;
    for _ in 0..3 {
        assert_eq!(as_user(&nodes[0], "/me", "alice").await.status, 500);
    }
    for node in &nodes {
        for (target, user) in [("/me", "bob"), ("/me", ""), ("/poll", "bob"), ("/poll", "")] {
            let got = as_user(node, target, user).await;
            assert_eq!((got.status, got.text()), (200, user));
        }
    }
    gate.open();
    assert_eq!(poll.await.unwrap().status, 200);
}

#[tokio::test]
async fn one_caller_who_fails_on_every_url_shuts_the_route_only_to_themselves() {
    let origin = Origin::start(|seen| {
        Reply::status(if seen.header("authorization") == "alice" { 500 } else { 200 }, "")
    })
    .await;
    let levee = Setup::new(&origin).origin("breaker.open_for = \"10m\"").start().await;
    for order in 0..30 {
        as_user(&levee, &format!("/orders/{order}"), "alice").await;
    }
    assert_eq!(origin.count(), 20);
    for user in ["bob", ""] {
        assert_eq!(as_user(&levee, "/orders/1", user).await.status, 200);
    }
}

#[tokio::test]
async fn a_retry_straight_after_a_failure_asks_the_origin() {
    let origin =
        Origin::start(|seen| Reply::status(if seen.number % 2 == 1 { 500 } else { 200 }, "")).await;
    let redis = Redis::start().await;
    let nodes: [_; 2] = Setup::new(&origin)
        .redis(&redis)
        .origin("breaker = { failures = 200, window = 200 }")
        .route("ttl = \"1m\"")
        .fleet()
        .await;
    for key in 0..100 {
        let target = format!("/{key}");
        assert_eq!(nodes[0].get(&target).await.status, 500);
        assert_eq!(nodes[key % 2].get(&target).await.status, 200, "{key}");
    }
}

#[tokio::test]
async fn a_keyed_credential_has_no_stale_window_unless_one_is_set() {
    for (setting, status) in [("", 503), ("stale_if_error = \"1h\"", 200)] {
        let origin = Origin::start(|seen| {
            if seen.number == 1 {
                Reply::expired("", "").header("etag", "\"1\"")
            } else {
                Reply::status(503, "")
            }
        })
        .await;
        let levee = Setup::new(&origin)
            .route("key.headers = [\"authorization\"]")
            .route(setting)
            .start()
            .await;
        as_user(&levee, "/me", "revoked").await;
        assert_eq!(as_user(&levee, "/me", "revoked").await.status, status);
    }
}

#[tokio::test]
async fn a_request_with_credentials_reaches_the_origin_as_it_was_asked() {
    let origin = Origin::start(|_| Reply::status(200, "0123456789")).await;
    let levee = Setup::new(&origin).route("ttl = \"1m\"").start().await;
    levee.request("HEAD", "/file").header("authorization", "signed").await;
    assert_eq!(origin.last().method, "HEAD");
    as_user(&levee, "/other", "signed")
        .header("if-none-match", "\"1\"")
        .header("range", "bytes=1-2")
        .await;
    assert_eq!(
        ["if-none-match", "range"].map(|name| origin.last().header(name).to_owned()),
        ["\"1\"", "bytes=1-2"]
    );
    levee.request("HEAD", "/file?X-Amz-Signature=0f3a").await;
    assert_eq!((origin.last().method.as_str(), origin.count()), ("HEAD", 3));
}

#[tokio::test]
async fn a_pattern_of_ignored_cookies_spares_a_session() {
    let origin = Origin::start(|seen| Reply::status(200, seen.header("cookie"))).await;
    let levee = Setup::new(&origin).route("key.ignore_cookies = [\"_ga*\"]").start().await;
    assert_eq!(
        levee.get("/a").header("cookie", "_ga=1; _gadgets_session=s").await.text(),
        "_gadgets_session=s"
    );
}

#[tokio::test]
async fn postmans_token_is_no_credential() {
    let origin = Origin::start(|_| Reply::status(200, "")).await;
    let levee = Setup::new(&origin).route("ttl = \"1m\"").start().await;
    levee.get("/a").header("postman-token", "1").await;
    assert!(levee.get("/a").header("postman-token", "2").await.is_hit());
}
