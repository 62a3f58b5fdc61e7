//! Limits on clients: sizes, connections, slowness and rate.

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::support::*;

#[tokio::test]
async fn a_url_or_head_past_its_limit_is_refused_with_the_limit_named() {
    let origin = Origin::counting().await;
    let levee = Setup::new(&origin).start().await;
    assert_eq!(levee.get(&format!("/{}", "a".repeat(16_000))).await.status, 200);
    let long = levee.get(&format!("/{}", "a".repeat(17_000))).await;
    assert_eq!(
        (long.status, long.header("content-type").as_str()),
        (414, "application/problem+json")
    );
    assert_eq!(
        (long.text().contains("16384"), long.header("cache-control").as_str()),
        (true, "no-store")
    );
    assert_eq!(
        levee.get("/a").header("x-big", &"a".repeat(70_000)).await.json()["code"],
        "head-too-large"
    );
    assert_eq!(origin.count(), 1);
}

#[tokio::test]
async fn a_slow_head_or_body_gets_408_and_an_idle_connection_is_closed() {
    let origin = Origin::counting().await;
    let limits =
        "limits = { head_timeout = \"300ms\", body_timeout = \"100ms\", idle_timeout = \"500ms\" }";
    let levee = Setup::new(&origin).top(limits).origin("breaker = { failures = 1 }").start().await;
    for unfinished in
        ["GET /a HTTP/1.1\r\nhost", "PUT /a HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n\r\nabc"]
    {
        let answer = raw(levee.address, unfinished.as_bytes()).await;
        assert!(answer.starts_with("HTTP/1.1 408") && answer.contains("slow-request"), "{answer}");
    }
    assert_eq!(raw(levee.address, b"").await, "");
    // A slow client is no fault of the origin's, so the breaker is still closed.
    let kept_alive = raw(levee.address, b"GET /a HTTP/1.1\r\nhost: a\r\n\r\n").await;
    assert!(kept_alive.starts_with("HTTP/1.1 200") && !kept_alive.contains("408"), "{kept_alive}");
}

#[tokio::test]
async fn a_client_that_stops_reading_is_dropped_and_its_origin_slot_is_freed() {
    let origin = Origin::start(|_| Reply::with("no-store", "").bytes(vec![0; 64 << 20])).await;
    let levee = Setup::new(&origin).top("limits.send_timeout = \"200ms\"").start().await;
    let mut reader = TcpStream::connect(levee.address).await.unwrap();
    reader.write_all(b"GET /a HTTP/1.1\r\nhost: a\r\n\r\n").await.unwrap();
    levee.reaches(&["levee_connections_closed_total", "proxy", "send_timeout"], 1).await;
    levee.reaches(&["levee_origin_in_flight"], 0).await;
}

#[tokio::test]
async fn connections_past_the_limit_get_503_until_one_closes() {
    let origin = Origin::counting().await;
    let levee = Setup::new(&origin).top("limits.max_connections = 2").start().await;
    let held = join_all([(); 2].map(|()| TcpStream::connect(levee.address))).await;
    levee.reaches(&["levee_connections{", "proxy"], 2).await;
    let refusal = raw(levee.address, b"GET /a HTTP/1.1\r\nhost: a\r\n\r\n").await;
    assert!(refusal.starts_with("HTTP/1.1 503") && refusal.contains("retry-after: 1"), "{refusal}");
    drop(held);
    levee.reaches(&["levee_connections{", "proxy"], 0).await;
    assert_eq!(levee.get("/a").await.status, 200);
}

async fn allowed_of_five(levee: &Levee, name: &str, value: impl Fn(usize) -> String) -> usize {
    let got = join_all((0..5).map(|n| levee.get("/a").header(name, &value(n)).into_future())).await;
    assert!(
        got.iter()
            .filter(|got| got.status != 200)
            .all(|got| got.status == 429 && got.header("retry-after").parse::<u32>().unwrap() > 0)
    );
    got.iter().filter(|got| got.status == 200).count()
}

#[tokio::test]
async fn a_client_limit_believes_forwarded_addresses_only_from_trusted_proxies() {
    let origin = Origin::counting().await;
    let limited = Setup::new(&origin).top("client_limit = { rate = 0.001, burst = 2 }");
    let addresses = |n| format!("192.0.2.{n}");
    assert_eq!(allowed_of_five(&limited.start().await, "x-forwarded-for", addresses).await, 2);
    let behind_proxy = limited.top("trusted_proxies = [\"127.0.0.0/8\"]").start().await;
    assert_eq!(allowed_of_five(&behind_proxy, "x-forwarded-for", addresses).await, 5);
    assert_eq!(
        allowed_of_five(&behind_proxy, "x-forwarded-for", |n| format!("192.0.2.{n}, 198.51.100.1"))
            .await,
        2
    );
}

#[tokio::test]
async fn a_client_limit_by_header_falls_back_to_the_address() {
    let origin = Origin::counting().await;
    let levee = Setup::new(&origin)
        .top("client_limit = { rate = 0.001, burst = 2, key = \"header:x-api-key\" }")
        .start()
        .await;
    assert_eq!(allowed_of_five(&levee, "x-api-key", |_| "one".into()).await, 2);
    assert_eq!(allowed_of_five(&levee, "x-api-key", |_| "another".into()).await, 2);
    assert_eq!(allowed_of_five(&levee, "x-other", |n| n.to_string()).await, 2);
}
