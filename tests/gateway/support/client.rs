use std::net::SocketAddr;

use bytes::Bytes;
use http::HeaderMap;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::PATIENCE;

/// A request on a connection of its own, with its target sent exactly as written.
pub struct Request {
    address: SocketAddr,
    head: http::request::Builder,
    body: Bytes,
}

#[derive(Debug)]
pub struct Got {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Request {
    pub fn new(address: SocketAddr, method: &str, target: &str) -> Self {
        Self {
            address,
            head: http::Request::builder().method(method).uri(target),
            body: Bytes::new(),
        }
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.head = self.head.header(name, value);
        self
    }

    pub fn body(self, body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..self }
    }

    pub fn json(self, body: serde_json::Value) -> Self {
        self.header("content-type", "application/json").body(body.to_string())
    }

    pub fn text(self, body: impl Into<Bytes>) -> Self {
        self.header("content-type", "text/plain").body(body)
    }

    /// Returns at the response's head.
    pub async fn open(self) -> anyhow::Result<http::Response<Incoming>> {
        let mut request = self.head.body(Full::new(self.body))?;
        request.headers_mut().entry("host").or_insert("levee.test".parse()?);
        let socket = TokioIo::new(TcpStream::connect(self.address).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(socket).await?;
        tokio::spawn(connection.with_upgrades());
        Ok(tokio::time::timeout(PATIENCE, sender.send_request(request)).await??)
    }

    pub async fn try_send(self) -> anyhow::Result<Got> {
        let (head, body) = self.open().await?.into_parts();
        let body = tokio::time::timeout(PATIENCE, body.collect()).await??.to_bytes();
        Ok(Got { status: head.status.as_u16(), headers: head.headers, body })
    }

    /// Sends it in the background.
    pub fn start(self) -> tokio::task::JoinHandle<Got> {
        tokio::spawn(self.into_future())
    }
}

impl IntoFuture for Request {
    type Output = Got;
    type IntoFuture = futures_util::future::BoxFuture<'static, Got>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { self.try_send().await.expect("the request gets a whole response") })
    }
}

impl Got {
    /// Empty if it is absent.
    pub fn header(&self, name: &str) -> String {
        let lines: Vec<_> =
            self.headers.get_all(name).iter().map(|value| value.to_str().unwrap()).collect();
        lines.join(", ")
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    /// `Cache-Status` without the cache's name, and with `fresh` or `stale` in place of the ttl.
    pub fn cache(&self) -> String {
        let status = self.header("cache-status");
        let parts = status.split("; ").skip(1).map(|part| match part.strip_prefix("ttl=") {
            Some(ttl) if ttl.starts_with('-') => "stale",
            Some(_) => "fresh",
            None => part,
        });
        parts.collect::<Vec<_>>().join("; ")
    }

    pub fn is_hit(&self) -> bool {
        self.cache().starts_with("hit")
    }

    pub fn ttl(&self) -> i64 {
        let status = self.header("cache-status");
        status.split("; ").find_map(|part| part.strip_prefix("ttl=")).unwrap().parse().unwrap()
    }
}

/// Sends bytes, and gives all that comes back until the connection closes.
pub async fn raw(address: SocketAddr, bytes: &[u8]) -> String {
    let mut socket = TcpStream::connect(address).await.unwrap();
    socket.write_all(bytes).await.unwrap();
    let mut answer = Vec::new();
    let _ =
        tokio::time::timeout(PATIENCE, socket.read_to_end(&mut answer)).await.expect("it closes");
    String::from_utf8_lossy(&answer).into()
}
