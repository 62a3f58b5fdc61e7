//! Calls to Redis, behind a short timeout and a breaker.
//!
//! The breaker opens when calls stop getting through. Only the log's follower closes it, once it
//! has caught up, so that requests never probe Redis and never read it ahead of a purge.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use fred::prelude::{Client, ClientLike, ErrorKind, Options, Value};
use fred::types::{ClusterHash, CustomCommand};
use metrics::{Counter, Histogram};
use tokio::sync::Semaphore;

use super::script::{Argument, Reply, Script};
use super::session;
use super::signals::Signals;
use crate::config::{self, ConfigError};
use crate::telemetry::Metrics;

const FAILURES_TO_OPEN: u32 = 3;
/// fred's own queue has no bound.
const MAX_IN_FLIGHT: usize = 16_384;
/// For calls that no request waits on.
const PATIENT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    #[error("Redis is not connected")]
    Offline,
    #[error("Redis did not answer: {0}")]
    Silent(String),
    #[error("Redis refused the command: {0}")]
    Refused(String),
    #[error("Redis sent a reply that makes no sense")]
    Garbled,
    #[error(
        "Redis holds schema {found}, and this release knows only up to {}; upgrade this node",
        super::SCHEMA
    )]
    NewerSchema { found: i64 },
}

#[derive(Clone, Copy)]
pub(super) enum Patience {
    /// `redis.timeout`.
    Brief,
    Patient,
}

pub struct Redis {
    pub(super) settings: config::Redis,
    pub(super) server: fred::types::config::Config,
    pub(super) client: ArcSwapOption<Client>,
    pub(super) signals: Signals,
    /// Rises whenever the server at the other end may have changed.
    pub(super) incarnation: AtomicU64,
    /// Set by any call that does not get through, and cleared by the watchdog.
    pub(super) troubled: AtomicBool,
    online: AtomicBool,
    failures: AtomicU32,
    in_flight: Semaphore,
    duration: Histogram,
    silences: Counter,
    refusals: Counter,
}

impl Redis {
    pub(super) fn new(
        settings: &config::Redis,
        node: u64,
        metrics: &Metrics,
    ) -> Result<Self, ConfigError> {
        let server = session::server_config(settings)?;
        let errors = |kind| metrics.counter("levee_redis_errors_total", &[("kind", kind)]);
        Ok(Self {
            settings: settings.clone(),
            signals: Signals::new(&settings.namespace, server.database.unwrap_or(0), node),
            server,
            client: ArcSwapOption::empty(),
            incarnation: AtomicU64::new(0),
            troubled: AtomicBool::new(false),
            online: AtomicBool::new(false),
            failures: AtomicU32::new(0),
            in_flight: Semaphore::new(MAX_IN_FLIGHT),
            duration: metrics.histogram("levee_redis_duration_seconds", &[]),
            silences: errors("silent"),
            refusals: errors("refused"),
        })
    }

    pub fn timeout(&self) -> Duration {
        self.settings.timeout
    }

    pub fn lease_time(&self) -> Duration {
        self.settings.lease
    }

    pub fn is_cluster(&self) -> bool {
        self.server.server.is_clustered()
    }

    pub fn is_connected(&self) -> bool {
        self.client.load().is_some()
    }

    pub fn incarnation(&self) -> u64 {
        self.incarnation.load(Relaxed)
    }

    pub fn is_online(&self) -> bool {
        self.online.load(Relaxed)
    }

    pub fn set_online(&self, online: bool) {
        self.failures.store(0, Relaxed);
        self.online.store(online, Relaxed);
    }

    /// Keys that share a `slot` can be used together, even in a Cluster.
    pub(super) fn key(&self, slot: impl std::fmt::Display, name: impl std::fmt::Display) -> Bytes {
        format!("{}:{{{slot}}}:{name}", self.settings.namespace).into()
    }

    pub(super) async fn run(
        &self,
        script: &Script,
        keys: &[Bytes],
        arguments: Vec<Value>,
        patience: Patience,
    ) -> Result<Reply, StoreError> {
        let client = self.client.load_full().ok_or(StoreError::Offline)?;
        let _permit = self.in_flight.try_acquire().map_err(|_| StoreError::Offline)?;
        let timeout = match patience {
            Patience::Brief => self.settings.timeout,
            Patience::Patient => self.settings.timeout.max(PATIENT_TIMEOUT),
        };
        // fred's own timeout also keeps a command that is still queued from being sent later.
        let client = client.with_options(&Options { timeout: Some(timeout), ..Options::default() });
        let slot = if self.is_cluster() { fred::util::redis_keyslot(&keys[0]) } else { 0 };
        let echo = i64::from(fastrand::u32(..));
        let send = |name, script: &Bytes| {
            let mut all = Vec::with_capacity(keys.len() + arguments.len() + 3);
            all.extend([script.clone().into_value(), keys.len().into_value()]);
            all.extend(keys.iter().cloned().map(Value::Bytes));
            all.extend(arguments.iter().cloned().chain([Value::Integer(echo)]));
            let command = CustomCommand::new_static(name, ClusterHash::Custom(slot), false);
            client.custom::<Value, Value>(command, all)
        };
        let started = Instant::now();
        let mut result = send("EVALSHA", &script.sha).await;
        if result.as_ref().is_err_and(|error| error.details().starts_with("NOSCRIPT")) {
            result = Box::pin(send("EVAL", &script.source)).await;
        }
        self.duration.record(started.elapsed());
        let outcome = result.map_err(classify).and_then(|value| {
            let mut reply = Reply::of(value)?;
            if reply.number()? == echo { reply.list() } else { Err(StoreError::Garbled) }
        });
        self.judge(outcome.as_ref().err());
        outcome
    }

    fn judge(&self, error: Option<&StoreError>) {
        match error {
            None if self.failures.load(Relaxed) > 0 => self.failures.store(0, Relaxed),
            None => {}
            Some(StoreError::Refused(reason)) => {
                self.refusals.increment(1);
                tracing::debug!(reason, "Redis refused a command");
            }
            Some(_) => {
                self.silences.increment(1);
                self.troubled.store(true, Relaxed);
                if self.failures.fetch_add(1, Relaxed) + 1 >= FAILURES_TO_OPEN {
                    self.online.store(false, Relaxed);
                }
            }
        }
    }
}

fn classify(error: fred::error::Error) -> StoreError {
    use ErrorKind::{Backpressure, Canceled, Cluster, IO, Protocol, Routing, Timeout};
    match error.kind() {
        Timeout | IO | Canceled | Routing | Cluster | Protocol | Backpressure => {
            StoreError::Silent(error.to_string())
        }
        _ => StoreError::Refused(error.details().to_owned()),
    }
}
