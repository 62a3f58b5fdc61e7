//! Redis as the rest of the store uses it: its keys, its state and running a script.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use fred::prelude::PubsubInterface;

use super::address;
use super::error::StoreError;
use super::pipe::{Lane, Pipe};
use super::script::{Arguments, Reply, Script};
use super::signals::{Acknowledgement, Mailbox, Signal, Signals};
use super::tallies::Tallies;
use crate::config::{self, ConfigError};
use crate::model::packed;
use crate::telemetry::Metrics;

/// For calls that no request waits on.
const PATIENT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(super) enum Patience {
    /// `redis.timeout`.
    Brief,
    Patient,
}

pub(super) struct FleetKeys {
    pub log: Bytes,
    pub nodes: Bytes,
    pub schema: Bytes,
}

pub struct Redis {
    pub(super) settings: config::Redis,
    pub(super) server: fred::types::config::Config,
    pub(super) pipe: Arc<Pipe>,
    pub(super) signals: Signals,
    pub(super) fleet_keys: FleetKeys,
    /// Rises whenever the server at the other end may have changed.
    pub(super) incarnation: AtomicU64,
}

/// Keys that share a `slot` can be used together, even in a Cluster.
fn key(settings: &config::Redis, slot: impl Display, name: impl Display) -> Bytes {
    format!("{}:{{{slot}}}:{name}", settings.namespace).into()
}

impl Redis {
    pub(super) fn new(
        settings: &config::Redis,
        node: u64,
        metrics: &Metrics,
    ) -> Result<Self, ConfigError> {
        let server = address::server_config(settings)?;
        let [log, nodes, schema] =
            ["log", "nodes", "schema"].map(|name| key(settings, "fleet", name));
        Ok(Self {
            settings: settings.clone(),
            signals: Signals::new(&settings.namespace, server.database.unwrap_or(0), node),
            fleet_keys: FleetKeys { log, nodes, schema },
            server,
            pipe: Arc::new(Pipe::new(metrics)),
            incarnation: AtomicU64::new(0),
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
        self.pipe.client.load().is_some()
    }

    pub fn incarnation(&self) -> u64 {
        self.incarnation.load(Relaxed)
    }

    pub fn is_online(&self) -> bool {
        self.pipe.is_online()
    }

    pub fn set_online(&self, online: bool) {
        self.pipe.set_online(online);
    }

    pub(super) fn key(&self, slot: impl Display, name: impl Display) -> Bytes {
        key(&self.settings, slot, name)
    }

    pub(super) fn run(
        &self,
        script: &'static Script,
        keys: &[Bytes],
        arguments: Arguments,
        patience: Patience,
    ) -> impl Future<Output = Result<Reply, StoreError>> + use<> {
        let timeout = match patience {
            Patience::Brief => self.settings.timeout,
            Patience::Patient => self.settings.timeout.max(PATIENT_TIMEOUT),
        };
        let slot = if self.is_cluster() { fred::util::redis_keyslot(&keys[0]) } else { 0 };
        self.pipe.call(Lane { script, timeout, slot, keys: keys.len() }, keys, arguments)
    }

    pub fn mailbox(&self, address: u64) -> Mailbox {
        self.signals.mailbox(address)
    }

    /// Returns when the log has grown, or the follower has another reason to look at it.
    pub async fn log_changed(&self) {
        self.signals.log_grew.notified().await;
    }

    pub fn nudge_follower(&self) {
        self.signals.nudge_follower();
    }

    /// Returns once an attempt to connect has failed, with its cause.
    pub async fn first_failure(&self) -> String {
        let mut failure = self.signals.failure.subscribe();
        let cause = failure.wait_for(Option::is_some).await.map(|cause| cause.clone());
        cause.ok().flatten().unwrap_or_default()
    }

    /// Tells `sender` that this node has applied its records.
    pub fn acknowledge(&self, sender: u64, links: Vec<u64>, purge_rules: u64) {
        let applied =
            Signal::Applied { by: Acknowledgement { node: self.signals.node, purge_rules }, links };
        if sender == self.signals.node {
            self.signals.deliver(applied, &Tallies::default());
        } else {
            self.signal(Some(sender), &applied);
        }
    }

    /// Sends to one node or to all, without waiting.
    pub(super) fn signal(&self, node: Option<u64>, signal: &Signal) {
        let Some(client) = self.pipe.client.load_full() else { return };
        let (channel, message) = (self.signals.channel(node), Bytes::from(packed(signal)));
        tokio::spawn(async move { client.publish::<(), _, _>(channel, message).await });
    }
}
