//! Purges that are final on every node.
//!
//! A purge is a record in the fleet's log. Each node folds the log into marks, and an entry is
//! valid while no mark that covers it is newer than the entry. Nothing is searched for or deleted,
//! so a purge costs the same for one entry or a million.

mod announce;
mod follower;
mod marks;
mod members;
mod outbox;
mod trust;

use std::sync::Arc;

use metrics::{Counter, Histogram};
use parking_lot::Mutex;
use tokio::sync::watch;

pub use announce::{MAX_EVENTS, Receipt};
pub use marks::{Marks, Moment, Purged, Subject};
pub use members::Node;
pub use trust::Trust;

use crate::model::Event;
use crate::model::time::{self, Millis};
use crate::store::Store;
use crate::telemetry::Metrics;

/// What the log tells the rest of the node, besides purges.
#[derive(Clone, Copy, Debug)]
pub enum News {
    Learned {
        guard: u64,
        id: u64,
    },
    Changed,
    /// Events may have been missed, or Redis may have lost data.
    Resync,
}

/// This node's place in the fleet.
pub struct Fleet {
    pub marks: Marks,
    pub trust: Trust,
    store: Arc<Store>,
    observer: Box<dyn Fn(News) + Send + Sync>,
    follower: tokio::sync::Mutex<follower::State>,
    members: Mutex<members::Members>,
    outbox: Mutex<outbox::Outbox>,
    joined: watch::Sender<bool>,
    /// By [`Receipt::result`].
    results: [Counter; 3],
    duration: Histogram,
}

impl Fleet {
    pub fn new(
        store: Arc<Store>,
        trust_offline: Millis,
        metrics: &Metrics,
        observer: impl Fn(News) + Send + Sync + 'static,
    ) -> Self {
        let alone = store.configured().is_none();
        Self {
            marks: Marks::default(),
            trust: Trust::new(trust_offline, alone),
            store,
            observer: Box::new(observer),
            follower: Default::default(),
            members: Mutex::default(),
            outbox: Mutex::default(),
            joined: watch::Sender::new(alone),
            results: ["acknowledged", "unacknowledged", "unrecorded"]
                .map(|result| metrics.counter("levee_purges_total", &[("result", result)])),
            duration: metrics.histogram("levee_purge_duration_seconds", &[]),
        }
    }

    /// Returns once this node has caught up with the log for the first time.
    pub async fn joined(&self) {
        let _ = self.joined.subscribe().wait_for(|joined| *joined).await;
    }

    /// Whether this node is meant to hear of purges, and is not hearing.
    pub fn is_cut_off(&self, now: Millis) -> bool {
        let silent = self.trust.lag(now) > members::LIVE_FOR;
        self.store.configured().is_some_and(|redis| silent || !redis.is_online())
    }

    /// This node and the others that are live or have lately vanished.
    pub fn nodes(&self) -> Vec<Node> {
        self.members.lock().nodes(self.store.node, time::now())
    }

    pub fn unsent(&self) -> usize {
        self.outbox.lock().unsent_count()
    }

    fn tell_observer(&self, events: &[Event]) {
        for event in events {
            match *event {
                Event::Purge { .. } => {}
                Event::Learn { guard, id } => (self.observer)(News::Learned { guard, id }),
                Event::Changed => (self.observer)(News::Changed),
            }
        }
    }
}
