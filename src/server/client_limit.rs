//! A rate limit for each client, on this node.

use std::hash::BuildHasher;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use governor::clock::Clock;
use governor::middleware::NoOpMiddleware;
use http::{HeaderMap, Request};
use tower_governor::GovernorError;
use tower_governor::governor::{GovernorConfig, GovernorConfigBuilder};
use tower_governor::key_extractor::KeyExtractor;

use crate::config::{self, ClientKey};
use crate::model::{Error, time};

/// With more clients than this, they share this many buckets until the crowd has gone.
const MAX_CLIENTS: u64 = 1 << 19;

/// Only gives the limiter its key's type. The gateway works the key out itself and asks the limiter
/// directly, since a refusal must come after routing to get the route's CORS headers.
#[derive(Clone)]
struct Hashed;

impl KeyExtractor for Hashed {
    type Key = u64;

    fn extract<T>(&self, _: &Request<T>) -> Result<u64, GovernorError> {
        Err(GovernorError::UnableToExtractKey)
    }
}

pub struct ClientLimit {
    pub settings: config::ClientLimit,
    governor: GovernorConfig<Hashed, NoOpMiddleware>,
    /// Keyed, so that nobody can aim at another's bucket, and no API key stays in memory.
    hasher: std::hash::RandomState,
    crowded: AtomicBool,
}

impl ClientLimit {
    pub fn new(settings: &config::ClientLimit) -> Self {
        let burst = settings.burst.unwrap_or(settings.rate.ceil() as usize);
        let governor = GovernorConfigBuilder::default()
            .key_extractor(Hashed)
            .period(Duration::from_secs_f64(1.0 / settings.rate))
            .burst_size(burst as u32)
            .finish()
            .expect("the rate and the burst are above zero");
        Self {
            settings: settings.clone(),
            governor,
            hasher: Default::default(),
            crowded: false.into(),
        }
    }

    /// A request without the configured header is limited by its address.
    pub fn check(
        &self,
        request: &HeaderMap,
        address: impl FnOnce() -> IpAddr,
    ) -> Result<(), Error> {
        let named = match &self.settings.key {
            ClientKey::Header(name) => request.get(name).map(|value| self.hasher.hash_one(value)),
            ClientKey::Address => None,
        };
        let key = named.unwrap_or_else(|| match address() {
            IpAddr::V4(address) => self.hasher.hash_one(address),
            // One subscriber has a whole /64.
            IpAddr::V6(address) => self.hasher.hash_one(address.to_bits() >> 64),
        });
        let key = if self.crowded.load(Relaxed) { key % MAX_CLIENTS } else { key };
        let limiter = self.governor.limiter();
        limiter.check_key(&key).map_err(|refusal| {
            let wait = time::millis(refusal.wait_time_from(limiter.clock().now()));
            Error::ClientLimit { retry_after: time::retry_seconds(wait) }
        })
    }

    /// Forgets the clients whose buckets are full again.
    pub fn prune(&self) {
        let limiter = self.governor.limiter();
        limiter.retain_recent();
        limiter.shrink_to_fit();
        self.crowded.store(limiter.len() as u64 > MAX_CLIENTS, Relaxed);
    }
}
