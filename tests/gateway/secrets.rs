//! The gateway's own secrets, and those in clients' queries, go only where they are meant to.

use levee::policy::coding::Coding;

use crate::support::*;

const SECRET: &str = "sk/live+4eC39HqLyjWDarjtT1";

fn paid(origin: &Origin, secret: &str) -> Setup {
    Setup::new(origin)
        .origin(&format!(
            "set_query = {{ appid = {secret:?} }}\nset_headers = {{ x-api-key = {secret:?} }}"
        ))
        .route("ttl = \"10m\"")
}

#[tokio::test]
async fn no_secret_leaves_in_a_header_or_a_body_stored_or_not() {
    let origin = Origin::start(|seen| {
        let key = seen.header("x-api-key");
        let (first, rest) = key.split_at(15);
        match seen.target.split('?').next().unwrap() {
            "/moved" => Reply::status(308, format!("<a href=\"{}\">", seen.target))
                .header("location", &seen.target),
            "/nested" => Reply::status(302, "").header(
                "location",
                &format!(
                    "/in?next={}",
                    url::form_urlencoded::byte_serialize(seen.target.as_bytes())
                        .collect::<String>()
                ),
            ),
            "/json" => Reply::status(200, key.replace('/', "\\/")).header("x-echo", key),
            "/split" => Reply::status(200, first).then(rest.to_owned()),
            "/gzip" => Reply::status(200, "")
                .header("content-encoding", "gzip")
                .bytes(Coding::Gzip.encode(key.as_bytes()).unwrap()),
            "/part" if !seen.header("range").is_empty() => {
                Reply::status(206, rest).header("content-range", "bytes 15-25/26")
            }
            "/error" => Reply::status(500, key),
            _ => Reply::with("no-store", key),
        }
    })
    .await;
    let redis = Redis::start().await;
    let levee = paid(&origin, SECRET).redis(&redis).start().await;
    for target in
        ["/moved", "/nested", "/json", "/split", "/gzip", "/part", "/error", "/private"].repeat(2)
    {
        let request = levee.get(target).header("accept-encoding", "gzip");
        let got =
            if target == "/part" { request.header("range", "bytes=15-") } else { request }.await;
        assert_eq!(got.status / 100 == 3, got.headers.contains_key("location"), "{target}");
        let body = Coding::of(&got.headers).unwrap().decode(&got.body, 1 << 20).unwrap();
        let shown = format!("{:?} {}", got.headers, String::from_utf8_lossy(&body));
        assert!(
            got.status != 502 && !shown.contains("jWDarjtT1"),
            "{target}: {} {shown}",
            got.status
        );
    }
    levee.has_in_l2("/json", &[]).await;
    assert!(!redis.contents().contains("jWDarjtT1"));
}

#[tokio::test]
async fn a_vendor_gets_no_credential_of_a_clients_unless_it_is_keyed_or_forwarded() {
    let origin = Origin::start(|seen| {
        Reply::status(200, [seen.header("cookie"), seen.header("authorization")].concat())
    })
    .await;
    for (of_origin, of_route, expected) in [
        ("", "", ""),
        ("", "key.headers = [\"authorization\"]", "token"),
        ("forward_credentials = true", "", "sid=1token"),
    ] {
        let levee = paid(&origin, SECRET).origin(of_origin).route(of_route).start().await;
        assert_eq!(
            levee.get("/a").header("cookie", "sid=1").header("authorization", "token").await.text(),
            expected
        );
    }
}

#[tokio::test]
async fn a_short_or_plain_value_is_not_hunted() {
    let origin =
        Origin::start(|_| Reply::fresh("since 2024-02-01").header("api-version", "2024-02-01"))
            .await;
    let levee =
        Setup::new(&origin).origin("set_query = { api-version = \"2024-02-01\" }").start().await;
    let got = levee.get("/a").await;
    assert_eq!(
        (got.text(), got.header("api-version").as_str()),
        ("since 2024-02-01", "2024-02-01")
    );
}

#[tokio::test]
async fn another_secret_has_other_entries_in_the_same_redis_and_after_a_reload() {
    let (origin, redis) =
        (Origin::start(|seen| Reply::status(200, seen.number)).await, Redis::start().await);
    let setup = |account: &str| paid(&origin, &format!("{SECRET}{account}")).redis(&redis);
    let (one, other) = (setup("a").start().await, setup("b").start().await);
    assert_eq!(one.get("/usage").await.text(), "1");
    one.has_in_l2("/usage", &[]).await;
    assert_eq!(other.get("/usage").await.text(), "2");
    assert_eq!(one.reload_with(&setup("c")).await.status, 200);
    assert_eq!(one.get("/usage").await.text(), "3");
}

#[tokio::test]
async fn a_key_in_a_query_has_its_own_entry_and_is_never_stored_or_shown() {
    let origin = Origin::start(|seen| Reply::fresh(seen.number)).await;
    let redis = Redis::start().await;
    let levee = Setup::new(&origin).redis(&redis).top("hot_keys.min_rate = 0.01").start().await;
    let [alice, bob] = ["alice", "bob"].map(|user| format!("/a?q=1&api_key=hush-{user}"));
    for (target, body) in [(&alice, "1"), (&bob, "2")].repeat(10) {
        assert_eq!(levee.get(target).await.text(), body);
    }
    assert_eq!(origin.last().target, bob);
    levee.has_in_l2(&alice, &[]).await;
    let hot = levee.admin("GET", "/v1/hot-keys").await;
    assert!(hot.text().contains("api_key=") && !hot.text().contains("hush"), "{hot:?}");
    levee.purge(json!({ "urls": [alice] })).await;
    assert_eq!(levee.get(&alice).await.text(), "3");
    assert!(!redis.contents().contains("hush"));
}
