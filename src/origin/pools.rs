//! An origin's kept-alive connections.
//!
//! A connection is run by the thread that opened it, and a call from another thread costs two
//! wake-ups. So there are several pools, and a busy thread prefers its own. Quiet threads all prefer
//! the first, since connections of their own would often have closed between calls.
//!
//! The pools divide `max_concurrency` between them. An origin that gives each connection a thread
//! therefore meets no more connections than one pool would open.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use reqwest::Client;
use thread_local::ThreadLocal;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::aliases::Aliases;
use crate::config;
use crate::model::time::{LONG_AGO, Millis};

/// Below the keep-alive time of common servers (Node's is 5 s), so that they seldom close first.
const IDLE_CONNECTION: Duration = Duration::from_secs(4);
/// A thread is busy if its calls are less far apart than this.
const BUSY_GAP: Millis = 10;
const LEAST_SEATS: usize = 8;

/// A call's place in a pool, to be held for as long as it uses a connection.
pub type Seat = OwnedSemaphorePermit;

pub struct Pools {
    pools: Vec<(Client, Arc<Semaphore>)>,
    callers: ThreadLocal<Caller>,
    callers_seen: AtomicUsize,
}

struct Caller {
    own_pool: usize,
    last_call: AtomicI64,
}

impl Pools {
    pub fn new(
        settings: &config::Origin,
        aliases: &Aliases,
        tls: &rustls::ClientConfig,
        threads: usize,
    ) -> reqwest::Result<Self> {
        let count = (settings.max_concurrency / LEAST_SEATS).clamp(1, threads);
        let pool = |index| {
            let client = Client::builder()
                .tls_backend_preconfigured(tls.clone())
                .http1_only()
                .no_proxy()
                .dns_resolver(aliases.clone())
                .redirect(reqwest::redirect::Policy::none())
                .retry(reqwest::retry::never())
                .connect_timeout(settings.connect_timeout)
                .pool_idle_timeout(IDLE_CONNECTION);
            let seats = settings.max_concurrency.saturating_add(index) / count;
            Ok((client.build()?, Arc::new(Semaphore::new(seats.min(Semaphore::MAX_PERMITS)))))
        };
        let pools = (0..count).map(pool).collect::<reqwest::Result<_>>()?;
        Ok(Self { pools, callers: ThreadLocal::new(), callers_seen: 0.into() })
    }

    /// Only a call beyond `max_concurrency` finds no seat.
    pub fn choose(&self, now: Millis) -> (&Client, Option<Seat>) {
        let caller = self.callers.get_or(|| Caller {
            own_pool: self.callers_seen.fetch_add(1, Relaxed) % self.pools.len(),
            last_call: LONG_AGO.into(),
        });
        let is_busy = now - caller.last_call.swap(now, Relaxed) < BUSY_GAP;
        let preferred = &self.pools[if is_busy { caller.own_pool } else { 0 }];
        let seated = std::iter::once(preferred).chain(&self.pools).find_map(|(client, seats)| {
            Some((client, Some(seats.clone().try_acquire_owned().ok()?)))
        });
        seated.unwrap_or((&preferred.0, None))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pools(max_concurrency: usize, threads: usize) -> Pools {
        let settings = config::Origin { max_concurrency, ..config::Origin::default() };
        Pools::new(&settings, &Aliases::new(&[]), &config::unused_tls(), threads).unwrap()
    }

    #[test]
    fn the_pools_have_max_concurrency_seats_between_them() {
        for (max_concurrency, threads, count) in [(1, 8, 1), (15, 8, 1), (50, 3, 3), (256, 64, 32)]
        {
            let pools = pools(max_concurrency, threads);
            let seats: Vec<_> = std::iter::from_fn(|| pools.choose(0).1).collect();
            assert_eq!((seats.len(), pools.pools.len()), (max_concurrency, count));
        }
    }

    #[test]
    fn a_thread_leaves_the_first_pool_only_while_it_is_busy() {
        let pools = pools(256, 2);
        let is_first = |now| std::ptr::eq(pools.choose(now).0, &pools.pools[0].0);
        assert_eq!([0, 1].map(is_first), [true, true]);
        let chosen = std::thread::scope(|scope| scope.spawn(|| [0, 1, 500].map(is_first)).join());
        assert_eq!(chosen.unwrap(), [true, false, true]);
    }
}
