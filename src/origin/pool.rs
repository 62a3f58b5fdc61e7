//! The kept-alive connections to one member of an origin.
//!
//! A connection is run by the thread that opened it, and a call from another thread costs two
//! wake-ups. So each thread has a shelf of its own. It borrows from the others only if its calls
//! are rare, or if the member has as many connections as it may.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http::Uri;
use http_body_util::{Either, Empty};
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use thread_local::ThreadLocal;
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;
use url::{Host, Url};

use super::dial::Dial;
use super::upload::Upload;
use crate::config;
use crate::model::BoxError;
use crate::model::time::{Clock, LONG_AGO, Millis, SECOND};

/// Below the keep-alive time of common servers (Node's is 5 s), so that they seldom close first.
const IDLE_FOR: Millis = 4 * SECOND;
/// A thread is busy if its calls are less far apart than this.
const BUSY_GAP: Millis = 10;
/// The most that one read takes, and so the largest head that a response may have.
pub const READ_BUFFER: usize = 64 * 1024;

pub type RequestBody = Either<Empty<Bytes>, Upload>;

pub struct Connection {
    pub sender: SendRequest<RequestBody>,
    /// Dropping it closes the socket, even while a write to it is blocked.
    _task: AbortOnDropHandle<()>,
    home: std::sync::Weak<Shelf>,
    /// The pool counts its connections by these.
    _counted: Arc<()>,
}

struct Shelf {
    /// With the time that each was put back, oldest first.
    idle: Mutex<Vec<(Connection, Millis)>>,
    last_call: AtomicI64,
    clock: Clock,
}

impl Shelf {
    fn take(&self, now: Millis) -> Option<Connection> {
        let mut idle = self.idle.lock();
        // One that is not ready is closed, or has yet to finish its last exchange.
        let ready =
            idle.iter().rposition(|(it, since)| now - since < IDLE_FOR && it.sender.is_ready());
        Some(idle.remove(ready?).0)
    }
}

impl Connection {
    /// Call it once the response has been read to its end.
    pub fn put_back(self) {
        if let Some(home) = self.home.upgrade()
            && !self.sender.is_closed()
        {
            home.idle.lock().push((self, home.clock.now()));
        }
    }
}

pub struct Pool {
    address: Uri,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    dial: Arc<dyn Dial>,
    connect_timeout: Duration,
    max_connections: usize,
    shelves: ThreadLocal<Arc<Shelf>>,
    open: Arc<()>,
    clock: Clock,
}

impl Pool {
    pub fn new(
        member: &Url,
        settings: &config::Origin,
        tls: &Arc<rustls::ClientConfig>,
        dial: Arc<dyn Dial>,
        clock: Clock,
    ) -> Result<Self, BoxError> {
        let name = match member.host().ok_or("it has no host")? {
            Host::Domain(name) => ServerName::try_from(name.to_owned()),
            Host::Ipv4(address) => Ok(address.into()),
            Host::Ipv6(address) => Ok(address.into()),
        };
        Ok(Self {
            address: member.as_str().parse()?,
            tls: match member.scheme() {
                "https" => Some((tls.clone().into(), name?)),
                _ => None,
            },
            dial,
            connect_timeout: settings.connect_timeout,
            max_connections: settings.max_concurrency,
            shelves: ThreadLocal::new(),
            open: Arc::default(),
            clock,
        })
    }

    fn own_shelf(&self) -> &Arc<Shelf> {
        self.shelves.get_or(|| {
            Arc::new(Shelf {
                idle: Mutex::default(),
                last_call: LONG_AGO.into(),
                clock: self.clock,
            })
        })
    }

    /// Nothing if a new connection should be opened.
    pub fn take_idle(&self, now: Millis) -> Option<Connection> {
        let own = self.own_shelf();
        let is_busy = now - own.last_call.swap(now, Relaxed) < BUSY_GAP;
        if let Some(connection) = own.take(now) {
            return Some(connection);
        }
        let open = Arc::strong_count(&self.open) - 1;
        if is_busy && open < self.max_connections {
            return None;
        }
        self.shelves.iter().find_map(|shelf| shelf.take(now))
    }

    pub async fn connect(&self) -> Result<Connection, BoxError> {
        let (_counted, home) = (self.open.clone(), Arc::downgrade(self.own_shelf()));
        let open = async {
            let stream = self.dial.dial(self.address.clone(), self.connect_timeout).await?;
            Ok::<_, BoxError>(match &self.tls {
                Some((tls, name)) => Box::new(tls.connect(name.clone(), stream).await?),
                None => stream,
            })
        };
        let stream = tokio::time::timeout(self.connect_timeout, open).await??;
        let (sender, connection) =
            Builder::new().max_buf_size(READ_BUFFER).handshake(TokioIo::new(stream)).await?;
        let task = tokio::spawn(async move { _ = connection.with_upgrades().await });
        Ok(Connection { sender, _task: AbortOnDropHandle::new(task), home, _counted })
    }

    pub fn close_idle(&self, now: Millis) {
        for shelf in &self.shelves {
            shelf
                .idle
                .lock()
                .retain(|(it, since)| now - since < IDLE_FOR && !it.sender.is_closed());
        }
    }
}
