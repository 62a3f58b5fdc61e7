//! Origins that choose a response by something which they do not put in `Vary`.

use levee::policy::coding::Coding;

use crate::support::*;

async fn with_ttl(origin: &Origin, redis: &Redis) -> [Levee; 2] {
    Setup::new(origin).redis(redis).route("ttl = \"10m\"").fleet().await
}

#[tokio::test]
async fn each_page_of_an_api_that_pages_by_range_has_its_own_rows() {
    let origin = Origin::start(|seen| {
        let rows = Some(seen.header("range")).filter(|range| !range.is_empty()).unwrap_or("0-2");
        Reply::status(200, rows).header("content-range", &format!("{rows}/*"))
    })
    .await;
    let redis = Redis::start().await;
    for node in &with_ttl(&origin, &redis).await {
        for range in ["3-5", "items=3-5", "6-8", "3-5"] {
            assert_eq!(node.get("/rows").header("range", range).await.text(), range);
            assert_eq!(node.get("/rows").await.text(), "0-2");
        }
    }
}

#[tokio::test]
async fn xml_and_json_clients_each_get_their_own_type_and_both_are_cached() {
    let origin = Origin::start(|seen| {
        let kind = if seen.header("accept") == "application/xml" {
            "application/xml"
        } else {
            "application/json"
        };
        Reply::status(200, kind).header("content-type", kind)
    })
    .await;
    let redis = Redis::start().await;
    let nodes = with_ttl(&origin, &redis).await;
    for node in [&nodes[0], &nodes[0], &nodes[1]] {
        for kind in ["application/xml", "application/json"] {
            assert_eq!(node.get("/a").header("accept", kind).await.text(), kind);
            node.has_in_l2("/a", &[&format!("accept: {kind}")]).await;
        }
    }
    assert_eq!(origin.count(), 2);
    nodes[0].get("/warmed").await;
    assert!(
        nodes[0]
            .get("/warmed")
            .header("accept", "application/json, text/plain, */*")
            .await
            .is_hit()
    );
}

#[tokio::test]
async fn a_browser_gets_cors_headers_after_curl_has_filled_the_cache() {
    let origin = Origin::start(|seen| match seen.header("origin") {
        "" => Reply::fresh(""),
        _ => Reply::fresh("").header("access-control-allow-origin", "*"),
    })
    .await;
    let levee = Setup::new(&origin).start().await;
    levee.get("/a").await;
    for _ in 0..2 {
        assert_eq!(
            levee
                .get("/a")
                .header("origin", "https://app.example")
                .await
                .header("access-control-allow-origin"),
            "*"
        );
    }
    assert_eq!(origin.count(), 2);
}

#[tokio::test]
async fn a_304_that_names_another_strong_etag_does_not_renew_the_old_body() {
    let origin = Origin::start(|seen| match (seen.number, seen.header("if-none-match")) {
        (1, _) => Reply::expired("", "old").header("etag", "\"1\""),
        (_, "") => Reply::fresh("new").header("etag", "\"2\""),
        _ => Reply::status(304, "").header("etag", "\"2\"").header("cache-control", "max-age=60"),
    })
    .await;
    let levee = Setup::new(&origin).start().await;
    levee.get("/a").await;
    assert_eq!((levee.get("/a").await.text(), origin.count()), ("new", 3));
}

#[tokio::test]
async fn a_client_without_gzip_gets_the_strong_etag_that_if_match_needs() {
    let document = "0123456789".repeat(100);
    let origin = Origin::start(move |seen| {
        let reply = Reply::fresh(&document).header("content-type", "application/json");
        match (seen.method.as_str(), seen.header("accept-encoding").contains("gzip")) {
            ("PUT", _) => {
                Reply::status(if seen.header("if-match") == "\"1\"" { 204 } else { 412 }, "")
            }
            (_, false) => reply.header("etag", "\"1\""),
            (_, true) => reply
                .header("etag", "W/\"1\"")
                .header("content-encoding", "gzip")
                .bytes(Coding::Gzip.encode(document.as_bytes()).unwrap()),
        }
    })
    .await;
    let levee = Setup::new(&origin).start().await;
    levee.get("/after-a-browser").header("accept-encoding", "gzip").await;
    for target in ["/cold", "/after-a-browser"] {
        let tag = levee.get(target).await.header("etag");
        assert_eq!(
            levee.request("PUT", target).header("if-match", &tag).await.status,
            204,
            "{target}"
        );
    }
}

#[tokio::test]
async fn must_understand_overrules_no_store_only_for_a_known_status() {
    let origin = Origin::start(|seen| {
        Reply::status(seen.target[1..].parse().unwrap(), "")
            .header("cache-control", "max-age=60, no-store, must-understand")
    })
    .await;
    let levee = Setup::new(&origin).start().await;
    for (target, is_stored) in [("/200", true), ("/299", false)] {
        levee.get(target).await;
        assert_eq!(levee.get(target).await.is_hit(), is_stored);
    }
}
