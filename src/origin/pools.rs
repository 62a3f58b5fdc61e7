//! An origin's kept-alive connections.
//!
//! A connection is run by the thread that opened it, and a call from another thread costs two
//! wake-ups. So a busy thread has a pool of its own. Quiet threads share one, since their own
//! connections would often have closed between calls.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use reqwest::Client;
use thread_local::ThreadLocal;

use crate::model::time::{LONG_AGO, Millis};

/// Below the keep-alive time of common servers (Node's is 5 s), so that they seldom close first.
const IDLE_CONNECTION: Duration = Duration::from_secs(4);
/// A thread is busy if its calls are less far apart than this.
const BUSY_GAP: Millis = 10;

pub struct Pools {
    tls: rustls::ClientConfig,
    connect_timeout: Duration,
    /// Also the first calling thread's own, so that a node with one thread has one pool.
    shared: Client,
    shared_is_owned: AtomicBool,
    threads: ThreadLocal<Own>,
}

struct Own {
    client: Client,
    last_call: AtomicI64,
}

impl Pools {
    pub fn new(tls: rustls::ClientConfig, connect_timeout: Duration) -> reqwest::Result<Self> {
        let shared = client(&tls, connect_timeout)?;
        let (shared_is_owned, threads) = Default::default();
        Ok(Self { tls, connect_timeout, shared, shared_is_owned, threads })
    }

    pub fn for_call(&self, now: Millis) -> &Client {
        let own = self.threads.get_or(|| {
            let is_first = !self.shared_is_owned.swap(true, Relaxed);
            let built = (!is_first).then(|| client(&self.tls, self.connect_timeout).ok()).flatten();
            Own { client: built.unwrap_or_else(|| self.shared.clone()), last_call: LONG_AGO.into() }
        });
        if now - own.last_call.swap(now, Relaxed) < BUSY_GAP { &own.client } else { &self.shared }
    }
}

fn client(tls: &rustls::ClientConfig, connect_timeout: Duration) -> reqwest::Result<Client> {
    Client::builder()
        .tls_backend_preconfigured(tls.clone())
        .http1_only()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .retry(reqwest::retry::never())
        .connect_timeout(connect_timeout)
        .pool_idle_timeout(IDLE_CONNECTION)
        .build()
}
