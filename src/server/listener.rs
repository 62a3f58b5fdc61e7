//! Accepting connections, up to a limit, until told to drain.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::FutureExt;
use metrics::{Counter, Gauge};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::connection::{self, Handler, Peer};
use super::socket::raw_refusal;
use super::workers::{Assignment, Workers};
use crate::model::Error;
use crate::telemetry::Metrics;

/// The kernel lowers it to its own limit.
const BACKLOG: u32 = 65_535;
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
const REFUSAL_TIME: Duration = Duration::from_secs(1);

pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    // Accepted sockets inherit it, which saves a system call for each.
    socket.set_nodelay(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

pub struct Listener<H> {
    pub(super) handler: H,
    pub(super) drain: CancellationToken,
    pub(super) slow_heads: Counter,
    pub(super) slow_readers: Counter,
    over_limit: Counter,
    open: Arc<Open>,
    connections: TaskTracker,
    workers: Arc<Workers>,
}

struct Open {
    count: AtomicUsize,
    gauge: Gauge,
}

/// A connection's place under the limit, and on its worker.
pub struct Admission {
    open: Arc<Open>,
    _assignment: Assignment,
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.open.count.fetch_sub(1, Relaxed);
        self.open.gauge.decrement(1);
    }
}

impl<H: Handler> Listener<H> {
    pub fn new(name: &str, handler: H, workers: Arc<Workers>, metrics: &Metrics) -> Arc<Self> {
        let label = ("listener", name);
        let closed =
            |limit| metrics.counter("levee_connections_closed_total", &[label, ("limit", limit)]);
        Arc::new(Self {
            handler,
            drain: CancellationToken::new(),
            slow_heads: closed("head_timeout"),
            slow_readers: closed("send_timeout"),
            over_limit: closed("max_connections"),
            open: Arc::new(Open {
                count: 0.into(),
                gauge: metrics.gauge("levee_connections", &[label]),
            }),
            connections: TaskTracker::new(),
            workers,
        })
    }

    pub fn start(self: &Arc<Self>, socket: TcpListener) {
        self.connections.spawn(self.clone().accept(socket));
    }

    /// Stops accepting, and returns once every connection has finished its requests.
    pub async fn drain(&self) {
        self.drain.cancel();
        self.connections.close();
        self.connections.wait().await;
    }

    async fn accept(self: Arc<Self>, socket: TcpListener) {
        while let Some(accepted) = self.drain.run_until_cancelled(socket.accept()).await {
            match accepted {
                Ok((stream, address)) => self.admit(stream, address),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
        // Closing the socket would reset the connections that the kernel has already completed.
        while let Some(Ok((stream, address))) =
            tokio::task::unconstrained(socket.accept()).now_or_never()
        {
            self.admit(stream, address);
        }
    }

    fn admit(self: &Arc<Self>, stream: TcpStream, address: SocketAddr) {
        let (limits, tls) = self.handler.connection_settings();
        let is_over = self.open.count.fetch_add(1, Relaxed) >= limits.max_connections;
        self.open.gauge.increment(1);
        let (worker, _assignment) = self.workers.assign();
        let admission =
            Some(Admission { open: self.open.clone(), _assignment }).filter(|_| !is_over);
        self.over_limit.increment(is_over.into());
        let is_elsewhere = worker.id() != Handle::current().id();
        // The socket is watched, and its task is run, by the runtime that has been entered.
        let _on_worker = worker.enter();
        let moved =
            if is_elsewhere { stream.into_std().and_then(TcpStream::from_std) } else { Ok(stream) };
        let Ok(stream) = moved else { return };
        let peer = Peer { address: address.ip().to_canonical(), https: tls.is_some() };
        let listener = self.clone();
        match (tls, admission) {
            (None, None) => self.connections.spawn(refuse(stream)),
            (None, Some(admission)) => {
                self.connections.spawn(connection::serve(listener, stream, peer, admission, limits))
            }
            // A handshake costs too much to spend on saying no.
            (Some(_), None) => return,
            (Some(tls), Some(admission)) => self.connections.spawn(async move {
                let handshake = Box::pin(timeout(limits.head_timeout, tls.accept(stream)));
                if let Ok(Ok(stream)) = handshake.await {
                    connection::serve(listener, Box::new(stream), peer, admission, limits).await;
                }
            }),
        };
    }
}

async fn refuse(mut stream: TcpStream) {
    let refusal = async {
        stream.write_all(&raw_refusal(Error::TooManyConnections)).await?;
        stream.shutdown().await?;
        // Closing with the request unread would reset the connection, and lose the refusal.
        tokio::io::copy(&mut stream.take(1 << 20), &mut tokio::io::sink()).await
    };
    let _ = timeout(REFUSAL_TIME, refusal).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_accepted_socket_sends_without_delay() {
        let listener = bind(([127, 0, 0, 1], 0).into()).unwrap();
        let _client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        assert!(listener.accept().await.unwrap().0.nodelay().unwrap());
    }
}
