//! The limits that Levee is measured against, each on one thread.
//!
//! - `bare socket PORT BODY_BYTES`: one read and one write for each request, with no parsing.
//! - `bare proxy PORT ORIGIN_PORT`: hyper in front of reqwest, with no logic between them.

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

async fn proxy(socket: TcpStream, client: reqwest::Client, origin: usize) -> anyhow::Result<()> {
    let service = hyper::service::service_fn(|request: http::Request<Incoming>| {
        let (head, _) = request.into_parts();
        let call = client
            .get(format!("http://127.0.0.1:{origin}{}", head.uri))
            .headers(head.headers)
            .send();
        async { call.await.map(http::Response::<reqwest::Body>::from) }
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
    let client = reqwest::Client::builder().tls_backend_preconfigured(levee::config::unused_tls());
    let client = client.no_proxy().redirect(reqwest::redirect::Policy::none()).build()?;
    let listener = TcpListener::bind(("127.0.0.1", port.parse()?)).await?;
    loop {
        let (socket, _) = listener.accept().await?;
        socket.set_nodelay(true)?;
        match kind.as_str() {
            "proxy" => tokio::spawn(proxy(socket, client.clone(), number)),
            _ => tokio::spawn(respond(socket, response.as_bytes())),
        };
    }
}
