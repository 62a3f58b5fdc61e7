//! The limits that Levee is measured against, each on one thread.
//!
//! - `bare socket PORT BODY_BYTES`: one read and one write for each request, with no parsing.
//! - `bare proxy PORT ORIGIN_PORT`: hyper's server in front of its client, with no logic between
//!   them. Each client's connection has one to the origin.

use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

#[path = "../src/allocator.rs"]
mod allocator;

async fn respond(mut socket: TcpStream, response: &[u8]) -> anyhow::Result<()> {
    let mut request = [0; 4096];
    while socket.read(&mut request).await? > 0 {
        socket.write_all(response).await?;
    }
    Ok(())
}

async fn proxy(socket: TcpStream, origin: usize) -> anyhow::Result<()> {
    let to_origin = TcpStream::connect(("127.0.0.1", origin.try_into()?)).await?;
    to_origin.set_nodelay(true)?;
    let (sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(to_origin)).await?;
    tokio::spawn(connection);
    let sender = tokio::sync::Mutex::new(sender);
    let service = hyper::service::service_fn(|request: http::Request<Incoming>| async {
        let mut sender = sender.lock().await;
        sender.ready().await?;
        sender.send_request(request).await
    });
    Ok(hyper::server::conn::http1::Builder::new()
        .serve_connection(TokioIo::new(socket), service)
        .await?)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let words: Vec<String> = std::env::args().collect();
    let [_, kind, port, number] = &words[..] else {
        anyhow::bail!("usage: bare socket|proxy PORT NUMBER")
    };
    let number: usize = number.parse()?;
    let response =
        format!("HTTP/1.1 200 OK\r\ncontent-length: {number}\r\n\r\n{}", "x".repeat(number));
    let response = &*response.leak();
    let listener = TcpListener::bind(("127.0.0.1", port.parse()?)).await?;
    loop {
        let (socket, _) = listener.accept().await?;
        socket.set_nodelay(true)?;
        match kind.as_str() {
            "proxy" => tokio::spawn(proxy(socket, number)),
            _ => tokio::spawn(respond(socket, response.as_bytes())),
        };
    }
}
