//! Connections that carry many requests, and the threads that serve them.

use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

/// On both sides of each size at which writing changes its manner.
const SIZES: [usize; 8] = [0, 1, 300, 16_384, 18_000, 19_000, 70_000, 3_000_000];

fn body_of(size: usize) -> Bytes {
    (0..size).map(|at| (at % 251) as u8).collect()
}

async fn origin_of_sizes() -> Origin {
    Origin::start(|seen| Reply::fresh("").bytes(body_of(seen.target[1..].parse().unwrap()))).await
}

fn get(target: impl std::fmt::Display) -> http::Request<Empty<Bytes>> {
    let request = http::Request::get(format!("http://levee.test/{target}"));
    request.body(Empty::new()).unwrap()
}

async fn ask_for_every_size_at_once(socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
    let (sender, connection) =
        http2::handshake(TokioExecutor::new(), TokioIo::new(socket)).await.unwrap();
    tokio::spawn(connection);
    // Misses, and then hits.
    for _ in 0..2 {
        let streams = SIZES.repeat(8).into_iter().map(async |size| {
            let response = sender.clone().send_request(get(size)).await.unwrap();
            assert!(response.collect().await.unwrap().to_bytes() == body_of(size), "{size}");
        });
        join_all(streams).await;
    }
}

#[tokio::test]
async fn http2_streams_that_share_writes_each_get_their_own_body() {
    let (origin, authority) = (origin_of_sizes().await, Authority::new());
    let clear = Setup::new(&origin).start().await;
    ask_for_every_size_at_once(TcpStream::connect(clear.address).await.unwrap()).await;
    let secure = Setup::new(&origin).top(&authority.listener_toml()).start().await;
    ask_for_every_size_at_once(authority.connect(secure.address, "h2").await.unwrap()).await;
    assert_eq!(origin.count(), 2 * SIZES.len());
}

#[tokio::test]
async fn pipelined_requests_are_answered_in_order() {
    let origin = Origin::start(|seen| Reply::fresh(format!("<{}>", seen.target))).await;
    let levee = Setup::new(&origin).start().await;
    let targets = ["/a", "/b", "/a", "/a", "/c", "/b"];
    let requests = targets.map(|target| format!("GET {target} HTTP/1.1\r\nhost: a\r\n\r\n"));
    let last = "GET /z HTTP/1.1\r\nhost: a\r\nconnection: close\r\n\r\n";
    let answers = raw(levee.address, (requests.concat() + last).as_bytes()).await;
    let bodies = answers.split('<').filter_map(|rest| Some(rest.split_once('>')?.0));
    assert_eq!(bodies.collect::<Vec<_>>(), [&targets[..], &["/z"]].concat());
}

#[tokio::test]
async fn a_quiet_node_keeps_one_connection_to_the_origin_however_many_threads_it_has() {
    let origin = Origin::counting().await;
    let levee = Levee::start(&Setup::new(&origin).to_toml(), &[("WORKERS", "6")]).await;
    let mut kept_open = Vec::new();
    for key in 0..6 {
        let socket = TokioIo::new(TcpStream::connect(levee.address).await.unwrap());
        let (mut sender, connection) = http1::handshake(socket).await.unwrap();
        tokio::spawn(connection);
        sender.send_request(get(key)).await.unwrap().collect().await.unwrap();
        kept_open.push(sender);
    }
    let mut ports: Vec<_> = origin.seen().iter().map(|seen| seen.from_port).collect();
    ports.sort_unstable();
    ports.dedup();
    // A call can overtake the return of the last one's connection to the pool.
    assert!(ports.len() <= 3, "{ports:?}");
}

#[tokio::test]
async fn l1_makes_room_for_large_fetches_and_takes_it_back() {
    const MIB: usize = 1 << 20;
    let (origin, gate) = Origin::gated(|seen, gate| match seen.target.starts_with("/slow") {
        true => Reply::fresh("s".repeat(MIB)).then_wait(gate).then("end"),
        false => Reply::fresh("q".repeat(MIB / 4)),
    })
    .await;
    let levee = Setup::new(&origin).top("l1.max_size = \"16MiB\"").start().await;
    let fill_to = async |mib: f64| {
        let mut key = 0;
        eventually("L1 fills", async || {
            key += 1;
            levee.get(&format!("/{}", key % 70)).await;
            levee.metric(&["levee_l1_bytes"]).await > mib * MIB as f64
        })
        .await;
    };
    fill_to(14.0).await;

    let slow: Vec<_> = (0..8).map(|key| levee.get(&format!("/slow/{key}")).start()).collect();
    eventually("L1 shrinks", async || levee.metric(&["levee_l1_bytes"]).await <= (8 * MIB) as f64)
        .await;
    assert!(levee.metric(&["levee_l1_entries"]).await > 20.0, "half of it stays");
    gate.open();
    assert!(join_all(slow).await.into_iter().all(|got| got.unwrap().body.len() == MIB + 3));
    fill_to(10.0).await;
}

#[tokio::test]
async fn a_websocket_handshake_that_claims_a_body_still_gets_its_101() {
    let origin = Origin::start(|_| {
        Reply::status(101, "").header("connection", "upgrade").header("upgrade", "websocket")
    })
    .await;
    let levee = Setup::new(&origin).origin("stream_idle_timeout = \"1h\"").start().await;
    let mut socket = TcpStream::connect(levee.address).await.unwrap();
    let head = "GET / HTTP/1.1\r\nhost: a\r\nconnection: upgrade\r\nupgrade: websocket\r\ncontent-length: 3";
    socket.write_all(format!("{head}\r\n\r\n").as_bytes()).await.unwrap();
    let mut status = [0; 12];
    eventually("the status comes", async || socket.try_read(&mut status).is_ok()).await;
    assert_eq!(&status, b"HTTP/1.1 101");
}
