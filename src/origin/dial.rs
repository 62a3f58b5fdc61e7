//! Opening a byte stream to one of an origin's members.

use std::time::Duration;

use futures_util::future::BoxFuture;
use http::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use tokio::io::{AsyncRead, AsyncWrite};
use tower::ServiceExt;

use crate::model::BoxError;

/// Finds a peer that has vanished under a quiet stream or WebSocket.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Io for S {}

/// The boundary to the network. Tests of timeouts put an origin in memory behind it.
pub trait Dial: Send + Sync {
    fn dial(
        &self,
        member: Uri,
        timeout: Duration,
    ) -> BoxFuture<'static, Result<Box<dyn Io>, BoxError>>;
}

pub struct Tcp;

impl Dial for Tcp {
    fn dial(
        &self,
        member: Uri,
        timeout: Duration,
    ) -> BoxFuture<'static, Result<Box<dyn Io>, BoxError>> {
        // It resolves the name, and tries IPv4 and IPv6 side by side.
        let mut connector = HttpConnector::new();
        connector.enforce_http(false);
        connector.set_nodelay(true);
        connector.set_keepalive(Some(KEEP_ALIVE));
        connector.set_connect_timeout(Some(timeout));
        Box::pin(async move { Ok(Box::new(connector.oneshot(member).await?.into_inner()) as _) })
    }
}
