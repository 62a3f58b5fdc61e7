//! What the fleet shares. This is the only module that names fred.
//!
//! Nothing here is needed to answer a request: every call has a deadline and may fail.

mod entries;
mod filters;
mod log;
mod migrations;
mod pipe;
mod rates;
mod records;
mod redis;
mod script;
mod session;
mod signals;

use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering::Relaxed};

pub use entries::{Acquired, Address, Attempt, Commit, Lease, Stored};
pub use filters::FilterMeta;
pub use log::{Cursor, Followed, Member, Record};
pub use migrations::SCHEMA;
pub use rates::{FleetRate, Tally};
pub use records::Fields;
pub use redis::{Redis, StoreError};
pub use signals::Mailbox;

use crate::config::{self, ConfigError};
use crate::model::time::{self, Millis};
use crate::telemetry::Metrics;

/// Redis if it is configured. Otherwise this node is the whole fleet: L1 is its only tier, it
/// always has the lease, and records live in its memory.
pub struct Store {
    /// New for each run of the process.
    pub node: u64,
    redis: Option<Redis>,
    memory: records::Memory,
    live_nodes: AtomicUsize,
    known_nodes: AtomicUsize,
    /// Redis's clock less this node's.
    clock_offset: AtomicI64,
    tallies: rates::Tallies,
}

impl Store {
    /// Makes no connection: see [`Self::run`].
    pub fn new(settings: Option<&config::Redis>, metrics: &Metrics) -> Result<Self, ConfigError> {
        let node = random();
        let expected = settings.map_or(1, |settings| settings.expected_nodes);
        Ok(Self {
            node,
            redis: settings.map(|settings| Redis::new(settings, node, metrics)).transpose()?,
            memory: records::Memory::default(),
            live_nodes: expected.into(),
            known_nodes: expected.into(),
            clock_offset: AtomicI64::new(0),
            tallies: rates::Tallies::default(),
        })
    }

    /// Keeps Redis connected for as long as it is polled.
    pub async fn run(&self) {
        if let Some(redis) = &self.redis {
            session::supervise(redis, &self.tallies).await;
        }
    }

    /// Redis, whether or not it is answering.
    pub fn configured(&self) -> Option<&Redis> {
        self.redis.as_ref()
    }

    /// Redis, if it is answering and this node has caught up with the log.
    pub fn online(&self) -> Option<&Redis> {
        self.redis.as_ref().filter(|redis| redis.is_online())
    }

    pub fn set_fleet_size(&self, live: usize, known: usize) {
        self.live_nodes.store(live.max(1), Relaxed);
        self.known_nodes.store(known.max(1), Relaxed);
    }

    /// The live nodes, and those together with the ones that have lately vanished.
    pub fn fleet_size(&self) -> (usize, usize) {
        (self.live_nodes.load(Relaxed), self.known_nodes.load(Relaxed))
    }

    pub fn set_clock(&self, redis_time: Millis) {
        self.clock_offset.store(redis_time - time::unix_now(), Relaxed);
    }

    /// Unix time on the clock that the fleet shares.
    pub fn unix_now(&self) -> Millis {
        time::unix_now() + self.clock_offset.load(Relaxed)
    }
}

/// A name that no other node will pick. It is not a secret.
pub fn random() -> u64 {
    thread_local! {
        static SOURCE: std::cell::RefCell<fastrand::Rng> = std::cell::RefCell::new(
            fastrand::Rng::with_seed(getrandom::u64().expect("the system has no randomness")),
        );
    }
    SOURCE.with_borrow_mut(|source| source.u64(1..))
}
