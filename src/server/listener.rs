//! Accepting connections, up to a limit, until told to drain.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use metrics::Counter;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::connection::{self, Connections};
use super::handler::{Handler, Peer};
use super::occupancy::Occupancy;
use super::socket::raw_refusal;
use super::workers::Workers;
use crate::model::Error;
use crate::model::descriptors::{self, Reserve};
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
    connections: Arc<Connections<H>>,
    occupancy: Arc<Occupancy>,
    over_limit: Counter,
    tasks: TaskTracker,
    workers: Arc<Workers>,
    reserve: Arc<Reserve>,
}

impl<H: Handler> Listener<H> {
    pub fn new(
        name: &str,
        handler: H,
        workers: Arc<Workers>,
        reserve: Arc<Reserve>,
        metrics: &Metrics,
    ) -> Arc<Self> {
        let label = ("listener", name);
        let closed =
            |limit| metrics.counter("levee_connections_closed_total", &[label, ("limit", limit)]);
        Arc::new(Self {
            connections: Arc::new(Connections {
                handler,
                drain: CancellationToken::new(),
                slow_heads: closed("head_timeout"),
                slow_readers: closed("send_timeout"),
            }),
            occupancy: Occupancy::new(metrics.gauge("levee_connections", &[label])),
            over_limit: closed("max_connections"),
            tasks: TaskTracker::new(),
            workers,
            reserve,
        })
    }

    /// The first worker accepts the connections.
    pub fn start(self: &Arc<Self>, socket: TcpListener) -> io::Result<()> {
        let _on_worker = self.workers.first().enter();
        let socket = TcpListener::from_std(socket.into_std()?)?;
        self.tasks.spawn(self.clone().accept(socket));
        Ok(())
    }

    /// Stops accepting, and returns once every connection has finished its requests.
    pub async fn drain(&self) {
        self.connections.drain.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    async fn accept(self: Arc<Self>, socket: TcpListener) {
        let accept_waiting = || tokio::task::unconstrained(socket.accept()).now_or_never();
        loop {
            self.reserve.refill();
            match self.connections.drain.run_until_cancelled(socket.accept()).await {
                None => break,
                Some(Ok(accepted)) => self.admit(accepted),
                Some(Err(error)) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Some(Err(error)) => {
                    if !descriptors::explains(&error) {
                        tracing::warn!(%error, "cannot accept a connection");
                    } else if H::IS_VITAL
                        && let Some(Ok(accepted)) = self.reserve.lend(accept_waiting)
                    {
                        self.admit(accepted);
                    }
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
        // Closing the socket would reset the connections that the kernel has already completed.
        while let Some(Ok(accepted)) = accept_waiting() {
            self.admit(accepted);
        }
    }

    fn admit(&self, (stream, address): (TcpStream, SocketAddr)) {
        let (limits, tls) = self.connections.handler.connection_settings();
        let (worker, assignment) = self.workers.assign();
        let occupant = self.occupancy.enter(limits.max_connections, assignment);
        self.over_limit.increment(occupant.is_none().into());
        let is_elsewhere = worker.id() != Handle::current().id();
        // The socket is watched, and its task is run, by the runtime that has been entered.
        let _on_worker = worker.enter();
        let moved =
            if is_elsewhere { stream.into_std().and_then(TcpStream::from_std) } else { Ok(stream) };
        let Ok(stream) = moved else { return };
        let peer = Peer { address: address.ip().to_canonical(), https: tls.is_some() };
        let common = self.connections.clone();
        match (tls, occupant) {
            (None, None) => self.tasks.spawn(refuse(stream)),
            (None, Some(occupant)) => {
                self.tasks.spawn(connection::serve(common, stream, peer, occupant, limits))
            }
            // A handshake costs too much to spend on saying no.
            (Some(_), None) => return,
            (Some(tls), Some(occupant)) => self.tasks.spawn(async move {
                let handshake = Box::pin(timeout(limits.head_timeout, tls.accept(stream)));
                if let Ok(Ok(stream)) = handshake.await {
                    connection::serve(common, Box::new(stream), peer, occupant, limits).await;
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
