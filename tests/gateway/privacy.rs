//! Nobody gets another's response.

use crate::support::*;

fn who(seen: &Seen) -> String {
    ["authorization", "cookie", "x-api-key", "x-user-id", "x-org"]
        .map(|name| seen.header(name))
        .concat()
}

#[tokio::test]
async fn callers_of_a_private_resource_each_get_their_own_body_side_by_side() {
    let (origin, gate) =
        Origin::gated(|seen, gate| Reply::with("private, max-age=60", who(seen)).after(gate)).await;
    let levee = Setup::new(&origin).start().await;
    let callers: Vec<_> =
        (0..30).map(|n| levee.get("/me").header("cookie", &format!("id={n}")).start()).collect();
    // All 30 are at the origin together, so none has waited for another.
    origin.reached(30).await;
    gate.open();
    for (n, got) in join_all(callers).await.into_iter().enumerate() {
        assert_eq!(got.unwrap().text(), format!("id={n}"));
    }
}

#[tokio::test]
async fn a_cookie_that_is_set_reaches_only_its_own_client() {
    let (origin, gate) = Origin::gated(|seen, gate| {
        Reply::with("public, max-age=60", seen.number)
            .header("set-cookie", &format!("s={}", seen.number))
            .after(gate)
    })
    .await;
    let levee = Setup::new(&origin).start().await;
    let together = [levee.get("/a").start(), levee.get("/a").start()];
    levee.has_waiters(1).await;
    gate.open();
    let mut got: Vec<_> = join_all(together).await.into_iter().map(Result::unwrap).collect();
    got.push(levee.get("/a").await);
    let cookies: std::collections::HashSet<_> =
        got.iter().map(|got| got.header("set-cookie")).collect();
    assert_eq!((cookies.len(), got[2].cache().as_str()), (3, "fwd=uri-miss; detail=set-cookie"));
}

#[tokio::test]
async fn a_request_with_credentials_or_an_unknown_header_shares_nothing_in_either_order() {
    let origin = Origin::start(|seen| Reply::status(200, who(seen))).await;
    let redis = Redis::start().await;
    let [one, other] = Setup::new(&origin).redis(&redis).route("ttl = \"10m\"").fleet().await;
    for name in ["authorization", "cookie", "x-api-key", "x-user-id", "x-org"] {
        let path = format!("/{name}");
        let first = one.get(&path).header(name, "alice").await;
        let kind = if name == "x-org" { "unknown-header" } else { "credentials" };
        assert_eq!(first.cache(), format!("fwd=uri-miss; detail={kind}:{name}"));
        for node in [&one, &other] {
            assert_eq!(node.get(&path).await.text(), "");
            assert_eq!(node.get(&path).header(name, "bob").await.text(), "bob");
            assert!(node.get(&path).await.is_hit());
        }
    }
}

#[tokio::test]
async fn a_stated_lifetime_is_not_enough_for_credentials_but_public_is() {
    let origin =
        Origin::start(|seen| Reply::with(&seen.target[1..].replace('+', ", "), who(seen))).await;
    let levee = Setup::new(&origin).start().await;
    levee.get("/max-age=60").header("authorization", "alice").await;
    assert_eq!(levee.get("/max-age=60").await.text(), "");
    assert_eq!(levee.get("/max-age=60").header("authorization", "bob").await.text(), "bob");
    assert!(levee.get("/max-age=60").header("x-org", "7").await.is_hit());
    levee.get("/public+max-age=60").header("cookie", "alice").await;
    assert!(levee.get("/public+max-age=60").header("x-api-key", "bob").await.is_hit());
}

#[tokio::test]
async fn a_request_with_credentials_does_not_take_an_anonymous_result() {
    let (origin, gate) = Origin::gated(|seen, gate| Reply::fresh(who(seen)).after(gate)).await;
    let levee = Setup::new(&origin).start().await;
    let anonymous = levee.get("/a").start();
    origin.reached(1).await;
    let alice = levee.get("/a").header("authorization", "alice").start();
    origin.reached(2).await;
    gate.open();
    assert_eq!((anonymous.await.unwrap().text(), alice.await.unwrap().text()), ("", "alice"));
}

#[tokio::test]
async fn keyed_credentials_give_each_caller_an_entry_and_reach_redis_only_as_hashes() {
    let origin = Origin::start(|seen| Reply::status(200, seen.number)).await;
    let redis = Redis::start().await;
    let route =
        "ttl = \"10m\"\nkey.headers = [\"Authorization\"]\ntags = [\"t:{header.authorization}\"]";
    let levee = Setup::new(&origin).redis(&redis).route(route).start().await;
    for (token, body) in [("alice-secret", "1"), ("bob-secret", "2"), ("alice-secret", "1")] {
        assert_eq!(levee.get("/me").header("authorization", token).await.text(), body);
    }
    assert_eq!(
        levee.get("/me").header("authorization", "bob-secret").header("cookie", "c").await.text(),
        "3"
    );
    levee.has_in_l2("/me", &["authorization: bob-secret"]).await;
    assert!(!redis.contents().contains("-secret"));
}

#[tokio::test]
async fn one_callers_refusal_does_not_displace_a_shared_entry() {
    let origin = Origin::start(|seen| match seen.header("authorization") {
        "" if seen.number == 1 => Reply::expired("public", "shared"),
        "" => Reply::status(503, "down"),
        _ => Reply::status(401, "who?").header("cache-control", "public, max-age=60"),
    })
    .await;
    let levee = Setup::new(&origin).start().await;
    levee.get("/a").await;
    assert_eq!(levee.get("/a").header("authorization", "revoked").await.status, 401);
    assert_eq!(levee.get("/a").await.text(), "shared");
}

#[tokio::test]
async fn an_error_that_is_private_is_not_handed_to_waiters() {
    let (origin, gate) = Origin::gated(|_, gate| {
        Reply::status(500, "trace").header("set-cookie", "s=1").after(gate)
    })
    .await;
    let levee = Setup::new(&origin).start().await;
    let first = levee.get("/a").start();
    origin.reached(1).await;
    let waiter = levee.get("/a").start();
    levee.has_waiters(1).await;
    gate.open();
    let (first, waiter) = (first.await.unwrap(), waiter.await.unwrap());
    assert_eq!((first.status, first.header("set-cookie").as_str()), (500, "s=1"));
    assert_eq!((waiter.status, waiter.header("set-cookie").as_str()), (502, ""));
}

#[tokio::test]
async fn a_304_that_sets_a_cookie_serves_its_own_client_and_is_not_kept() {
    let origin = Origin::start(|seen| match seen.number {
        2 => {
            Reply::status(304, "").header("cache-control", "max-age=60").header("set-cookie", "s=2")
        }
        _ => Reply::expired("", "body").header("etag", "\"1\""),
    })
    .await;
    let levee = Setup::new(&origin).start().await;
    levee.get("/a").await;
    let second = levee.get("/a").await;
    assert_eq!(
        (second.status, second.text(), second.header("set-cookie").as_str()),
        (200, "body", "s=2")
    );
    assert_eq!(levee.get("/a").await.header("set-cookie"), "");
}

#[tokio::test]
async fn hosts_have_separate_entries_on_separate_routes_and_with_preserve_host() {
    let origin = Origin::start(|seen| Reply::fresh(seen.number)).await;
    let routes = ["a", "b"].map(|host| format!("[[routes]]\nname = \"{host}\"\nhost = \"{host}.example\"\npath = \"/x\"\norigin = \"api\"\n"));
    let levee =
        Setup::new(&origin).route("preserve_host = true").route(&routes.concat()).start().await;
    for _ in 0..2 {
        for (number, host) in
            ["a.example", "B.example:80", "c.example", "d.example"].into_iter().enumerate()
        {
            assert_eq!(levee.get("/x").header("host", host).await.text(), (number + 1).to_string());
        }
    }
    assert_eq!(origin.seen()[0].header("host"), origin.address.to_string());
    assert_eq!(
        ["host", "x-forwarded-host", "x-forwarded-proto"]
            .map(|name| origin.last().header(name).to_owned()),
        ["d.example", "d.example", "http"]
    );
}

#[tokio::test]
async fn urls_that_only_look_alike_have_separate_entries() {
    let origin = Origin::start(|seen| Reply::fresh(&seen.target)).await;
    let redis = Redis::start().await;
    let nodes: [_; 2] = Setup::new(&origin).redis(&redis).fleet().await;
    for node in &nodes {
        for path in [
            "/a", "/a:lock", "/a:g", "/a/b", "/a%2Fb", "/a//b", "/a?", "/a?b", "/a%3Fb", "/A",
            "/a%00",
        ] {
            assert_eq!(node.get(path).await.text(), path);
        }
    }
    assert_eq!(origin.count(), 11);
}

#[tokio::test]
async fn the_route_the_key_and_the_origin_agree_on_the_path() {
    let origin = Origin::start(|seen| Reply::fresh(&seen.target)).await;
    let admin = "[[routes]]\nname = \"admin\"\npath = \"/admin\"\norigin = \"api\"\ncache = false";
    let levee = Setup::new(&origin).path("/public/{*rest}").route(admin).start().await;
    let got = levee.get("/public/%2e%2e/admin").await;
    assert_eq!((got.text(), got.cache().as_str()), ("/admin", "fwd=bypass; detail=cache-off"));
    assert_eq!(levee.get("/public/..\\admin").await.text(), "/public/..%5Cadmin");
    assert_eq!(levee.get("/public/../other").await.status, 404);
    assert_eq!(levee.get("/public/%61").await.text(), "/public/%61");
    assert_eq!(levee.get("/public/a").await.text(), "/public/a");
    assert!(levee.get("/public/./a").await.is_hit());
}

#[tokio::test]
async fn a_header_that_connection_removes_is_not_in_the_key_either() {
    let origin = Origin::start(|seen| Reply::fresh(who(seen))).await;
    let levee = Setup::new(&origin).route("key.headers = [\"x-org\"]").start().await;
    assert_eq!(levee.get("/a").header("x-org", "7").header("connection", "x-org").await.text(), "");
    assert_eq!(levee.get("/a").header("x-org", "7").await.text(), "7");
}

#[tokio::test]
async fn a_get_with_a_body_or_an_override_cannot_poison_the_cache() {
    let origin = Origin::counting().await;
    let levee = Setup::new(&origin).start().await;
    levee.get("/a").body("q=poison").await;
    assert_eq!(origin.last().body, "q=poison");
    levee.get("/a").header("x-original-url", "/admin").await;
    assert_eq!(levee.get("/a").await.text(), "3");
}

#[tokio::test]
async fn a_handshake_with_a_body_cannot_make_the_origin_read_into_the_next_request() {
    let origin = Origin::counting().await;
    let levee = Setup::new(&origin).start().await;
    levee
        .get("/ws")
        .header("connection", "upgrade")
        .header("upgrade", "websocket")
        .body("0123456789")
        .await;
    assert_eq!(origin.last().header("content-length"), "0");
}

#[tokio::test]
async fn a_prefix_from_a_trusted_proxy_reaches_the_origin_only_if_it_is_keyed() {
    let origin = Origin::start(|seen| Reply::fresh(seen.header("x-forwarded-prefix"))).await;
    for (keyed, expected) in [("", ""), ("key.headers = [\"x-forwarded-prefix\"]", "/p")] {
        let levee =
            Setup::new(&origin).top("trusted_proxies = [\"127.0.0.1\"]").route(keyed).start().await;
        assert_eq!(levee.get("/a").header("x-forwarded-prefix", "/p").await.text(), expected);
        assert_eq!(levee.get("/a").await.text(), "");
    }
}
