//! One HTTP/2 stream's trouble is its own.

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{TcpListener, TcpStream};

use crate::support::*;

async fn connect(levee: &Levee) -> SendRequest<Full<Bytes>> {
    let socket = TokioIo::new(TcpStream::connect(levee.address).await.unwrap());
    let (sender, connection) = Builder::new(TokioExecutor::new())
        .initial_stream_window_size(65_535)
        .handshake(socket)
        .await
        .unwrap();
    tokio::spawn(connection);
    sender
}

fn request(method: &str, target: &str, size: usize) -> http::Request<Full<Bytes>> {
    let head = http::Request::builder().method(method).uri(format!("http://levee.test{target}"));
    head.body(vec![0; size].into()).unwrap()
}

#[tokio::test]
async fn a_paused_stream_is_reset_at_its_deadline_and_its_siblings_go_on() {
    let (origin, gate) = Origin::gated(|seen, gate| match seen.target.as_str() {
        "/stored" => Reply::fresh("").bytes(vec![0; 4 << 20]),
        "/relayed" => Reply::with("no-store", "").bytes(vec![0; 64 << 20]),
        "/quiet" => Reply::with("no-store", "a").then_wait(gate).then("b"),
        _ => Reply::fresh("small"),
    })
    .await;
    let levee = Setup::new(&origin).top("limits.send_timeout = \"300ms\"").start().await;
    levee.get("/stored").await;
    let mut sender = connect(&levee).await;
    // It waits for the origin, not for its client, so it has no deadline here.
    let quiet = sender.send_request(request("GET", "/quiet", 0)).await.unwrap();
    let mut paused = Vec::new();
    for target in ["/stored", "/relayed"] {
        paused.push(sender.send_request(request("GET", target, 0)).await.unwrap());
    }
    eventually("both are reset while the connection is busy", async || {
        let sibling = sender.send_request(request("GET", "/small", 0)).await.unwrap();
        assert_eq!(sibling.collect().await.unwrap().to_bytes(), "small");
        levee.metric(&["levee_connections_closed_total", "proxy", "send_timeout"]).await == 2.0
    })
    .await;
    levee.reaches(&["levee_origin_in_flight"], 1).await;
    for response in paused {
        assert!(response.collect().await.is_err());
    }
    gate.open();
    assert_eq!(quiet.collect().await.unwrap().to_bytes(), "ab");
}

#[tokio::test]
async fn an_upload_that_its_origin_does_not_read_stalls_no_sibling_and_ends_at_its_deadline() {
    let (origin, deaf) = (
        Origin::start(|seen| Reply::status(200, seen.body.len())).await,
        TcpListener::bind("127.0.0.1:0").await.unwrap(),
    );
    let route = |timeout| {
        format!(
            "[[routes]]\nname = \"deaf\"\npath = \"/deaf\"\norigin = \"deaf\"\n[origins.deaf]\nurl = \"http://{}\"\ntimeout = \"{timeout}\"",
            deaf.local_addr().unwrap()
        )
    };
    let levee = Setup::new(&origin).route(&route("10m")).start().await;
    let mut sender = connect(&levee).await;
    let stalled =
        [(); 3].map(|()| tokio::spawn(sender.send_request(request("POST", "/deaf", 32 << 20))));
    levee.reaches(&["levee_origin_in_flight"], 3).await;
    for _ in 0..10 {
        let sibling = sender.send_request(request("POST", "/upload", 4 << 20)).await.unwrap();
        assert_eq!(sibling.collect().await.unwrap().to_bytes(), (4 << 20).to_string());
    }
    assert!(stalled.iter().all(|upload| !upload.is_finished()));

    let levee = Setup::new(&origin).route(&route("200ms")).start().await;
    let mut sender = connect(&levee).await;
    assert_eq!(
        sender.send_request(request("POST", "/deaf", 32 << 20)).await.unwrap().status(),
        504
    );
    levee.reaches(&["levee_origin_in_flight"], 0).await;
    assert_eq!(
        sender.send_request(request("POST", "/upload", 4 << 20)).await.unwrap().status(),
        200
    );
}
