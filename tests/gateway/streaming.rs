//! Bodies that are large, slow, endless or broken.

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

async fn next_chunk(body: &mut Incoming) -> bytes::Bytes {
    body.frame().await.unwrap().unwrap().into_data().unwrap()
}

#[tokio::test]
async fn a_body_that_breaks_off_is_an_error_and_is_not_stored() {
    let origin = Origin::start(|seen| match (seen.number % 2, seen.target.as_str()) {
        (0, _) => Reply::fresh("whole"),
        (_, "/sized") => Reply::fresh("half").header("content-length", "8").then_break(),
        (_, "/chunked") => Reply::fresh("half").then_break(),
        _ => Reply::with("no-store", "half").then_break(),
    })
    .await;
    let levee = Setup::new(&origin).start().await;
    for path in ["/sized", "/chunked", "/relayed"] {
        let broken = levee.get(path).try_send().await;
        assert!(broken.as_ref().map_or(true, |got| got.status == 502), "{path}: {broken:?}");
        assert_eq!(levee.get(path).await.text(), "whole");
    }
}

#[tokio::test]
async fn the_fetch_finishes_for_the_rest_when_the_first_client_leaves_or_does_not_read() {
    let (origin, gate) =
        Origin::gated(|_, gate| Reply::fresh("").bytes(vec![7; 6 << 20]).after(gate)).await;
    let levee = Setup::new(&origin).start().await;
    for (count, leaves) in [(1, true), (2, false)] {
        gate.close();
        let mut first = tokio::net::TcpStream::connect(levee.address).await.unwrap();
        first
            .write_all(format!("GET /{count} HTTP/1.1\r\nhost: a\r\n\r\n").as_bytes())
            .await
            .unwrap();
        origin.reached(count).await;
        let waiter = levee.get(&format!("/{count}")).start();
        levee.has_waiters(1).await;
        let _first = (!leaves).then_some(first);
        gate.open();
        assert_eq!((waiter.await.unwrap().body.len(), origin.count()), (6 << 20, count));
    }
}

#[tokio::test]
async fn a_body_over_max_body_passes_through_whole_and_unstored() {
    let origin = Origin::start(|seen| match seen.target.as_str() {
        "/sized" => Reply::fresh("a".repeat(300_000)),
        _ => Reply::fresh("a".repeat(100_000)).then("a".repeat(200_000)),
    })
    .await;
    let levee = Setup::new(&origin).route("max_body = \"128KiB\"").start().await;
    for path in ["/sized", "/chunked"].repeat(2) {
        let got = levee.get(path).await;
        assert_eq!(
            (got.body.len(), got.cache().as_str()),
            (300_000, "fwd=uri-miss; detail=too-large")
        );
    }
}

#[tokio::test]
async fn an_event_stream_is_not_held_back_and_holds_no_concurrency_slot() {
    let (origin, gate) = Origin::gated(|seen, gate| match seen.target.as_str() {
        "/plain" => Reply::fresh("plain"),
        _ => Reply::fresh("data: 1\n\n")
            .header("content-type", "text/event-stream")
            .then_wait(gate)
            .then("data: 2\n\n"),
    })
    .await;
    let levee = Setup::new(&origin).origin("max_concurrency = 1\nmax_streams = 2").start().await;
    let mut streams = Vec::new();
    for _ in 0..2 {
        let mut body = levee.get("/events").open().await.unwrap().into_body();
        assert_eq!(next_chunk(&mut body).await, "data: 1\n\n");
        streams.push(body);
    }
    assert_eq!(levee.get("/events").await.json()["code"], "stream-limit");
    assert_eq!(levee.get("/plain").await.text(), "plain");
    gate.open();
    assert_eq!(next_chunk(&mut streams[0]).await, "data: 2\n\n");
}

#[tokio::test]
async fn a_slow_storable_body_reaches_its_client_as_it_comes() {
    let (origin, gate) = Origin::gated(|seen, gate| {
        let started = Reply::fresh("first ").then_wait(gate);
        match seen.target.as_str() {
            "/ends" => started.then("last"),
            "/grows" => started.then("x".repeat(100)).then("y".repeat(100)),
            _ => started.then_break(),
        }
    })
    .await;
    let levee = Setup::new(&origin).route("max_body = 50").start().await;
    let mut bodies = Vec::new();
    for path in ["/ends", "/grows", "/breaks"] {
        bodies.push(levee.get(path).open().await.unwrap().into_body());
        assert_eq!(next_chunk(bodies.last_mut().unwrap()).await, "first ");
    }
    gate.open();
    let rest = join_all(
        bodies
            .into_iter()
            .map(async |body| body.collect().await.ok().map(|rest| rest.to_bytes().len())),
    )
    .await;
    assert_eq!(rest, [Some(4), Some(200), None]);
    let hit = levee.get("/ends").await;
    assert_eq!((hit.text(), origin.count()), ("first last", 3));
}

#[tokio::test]
async fn running_fetches_buffer_no_more_than_the_cap() {
    let (origin, gate) = Origin::gated(|seen, gate| match seen.target.as_str() {
        "/holds" => Reply::fresh("a")
            .header("content-length", "65537")
            .then_wait(gate)
            .then("a".repeat(65_536)),
        _ => Reply::fresh("b".repeat(20_000)).then("b".repeat(200_000)),
    })
    .await;
    let levee = Setup::new(&origin).top("limits.max_buffered = \"80KiB\"").start().await;
    let holder = levee.get("/holds").start();
    origin.reached(1).await;
    let mut key = 0;
    eventually("a body finds no room, and passes through", async || {
        key += 1;
        let got = levee.get(&format!("/{key}")).await;
        assert_eq!(got.body.len(), 220_000);
        got.cache().ends_with("buffers-full")
    })
    .await;
    gate.open();
    assert_eq!(holder.await.unwrap().cache(), "fwd=uri-miss; stored");
}

#[tokio::test]
async fn an_upload_streams_through_sized_or_chunked() {
    let origin = Origin::start(|seen| Reply::status(200, seen.body.len())).await;
    let levee = Setup::new(&origin).start().await;
    assert_eq!(
        levee.request("POST", "/a").body(vec![1; 20 << 20]).await.text(),
        (20 << 20).to_string()
    );
    let chunked = "PUT /a HTTP/1.1\r\nhost: a\r\nconnection: close\r\ntransfer-encoding: chunked\r\n\r\n3\r\nabc\r\n2\r\nde\r\n0\r\n\r\n";
    assert!(raw(levee.address, chunked.as_bytes()).await.ends_with("\r\n\r\n5"));
}

#[tokio::test]
async fn a_websocket_is_tunnelled_until_it_falls_idle() {
    let origin = Origin::start(|seen| match seen.header("upgrade") {
        "websocket" => {
            Reply::status(101, "").header("upgrade", "websocket").header("connection", "upgrade")
        }
        _ => Reply::fresh("plain"),
    })
    .await;
    let levee = Setup::new(&origin)
        .origin("max_concurrency = 1\nstream_idle_timeout = \"2s\"")
        .start()
        .await;
    let upgrade =
        |protocol| levee.get("/ws").header("connection", "Upgrade").header("upgrade", protocol);
    assert_eq!(upgrade("h2c").await.text(), "plain");
    let mut tunnel =
        TokioIo::new(hyper::upgrade::on(upgrade("websocket").open().await.unwrap()).await.unwrap());
    tunnel.write_all(b"ping").await.unwrap();
    assert_eq!(levee.get("/other").await.text(), "plain");
    let mut echoed = String::new();
    tunnel.read_to_string(&mut echoed).await.unwrap();
    assert_eq!(echoed, "ping");
}
