//! What a listener gives its requests to: the proxy, or the admin API.

use std::net::IpAddr;

use futures_util::future::BoxFuture;
use http::Request;
use hyper::body::Incoming;
use tokio_rustls::TlsAcceptor;

use crate::config::Limits;
use crate::model::Response;

#[derive(Clone, Copy)]
pub struct Peer {
    pub address: IpAddr,
    pub https: bool,
}

pub enum Handled {
    Now(Response),
    Later(BoxFuture<'static, Response>),
}

pub trait Handler: Send + Sync + 'static {
    /// Whether its connections may use the reserve when no other descriptor is left.
    const IS_VITAL: bool = false;

    fn handle(&self, request: Request<Incoming>, peer: Peer) -> Handled;

    /// Read for each new connection, so that a reload reaches it.
    fn connection_settings(&self) -> (Limits, Option<TlsAcceptor>);
}
