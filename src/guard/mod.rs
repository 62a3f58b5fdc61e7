//! Bloom guards: refusing ids that do not exist without asking the origin.
//!
//! A false 404 is a wrong answer. So a guard passes everything until it is loaded, only ever gains
//! ids between loads, and refuses an unknown id only when the probes for this second are used up.

mod filter;
mod known;
mod load;
mod sync;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use metrics::Counter;
use parking_lot::RwLock;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use tokio::sync::Notify;

pub use filter::hash_id;
pub use load::Loaded;

use crate::config::{self, GuardId};
use crate::model::time::{self, LONG_AGO};
use crate::model::{Error, Event};
use crate::origin::Origin;
use crate::store::{FleetRate, Store};
use crate::telemetry::Metrics;
use known::Known;

/// The hashes of the ways to read a request's id. There is usually one.
pub type Ids = SmallVec<[u64; 2]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Known,
    /// Not in the filter, but let through to find out.
    Probe,
    Refused,
    Unloaded,
}

#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct GuardStatus {
    /// Until it is loaded, a guard passes everything.
    pub loaded: bool,
    pub bytes: usize,
    /// The share of the filter's bits that are set.
    pub fill: f64,
    pub estimated_ids: u64,
    pub estimated_false_positive_rate: f64,
}

pub struct Guard {
    pub route: String,
    key: u64,
    id: GuardId,
    settings: config::Guard,
    known: Arc<Known>,
    store: Arc<Store>,
    origin: Arc<Origin>,
    probes: FleetRate,
    /// Saves asking Redis for a probe on each request of a flood.
    no_probes_until: AtomicI64,
    verdicts: [Counter; 4],
}

impl Guard {
    /// Nothing unless the route has one. The filter of the guard that it `replaces` carries over.
    pub fn new(
        route: &config::Route,
        origin: &Arc<Origin>,
        store: &Arc<Store>,
        metrics: &Metrics,
        replaces: Option<&Self>,
    ) -> Option<Self> {
        let settings = route.guard.clone()?;
        let verdicts = ["known", "probe", "refused", "unloaded"].map(|verdict| {
            metrics.counter(
                "levee_guard_verdicts_total",
                &[("route", &route.name), ("verdict", verdict)],
            )
        });
        Some(Self {
            route: route.name.clone(),
            key: hash_id(route.name.as_bytes()),
            id: settings.id_in(&route.path)?,
            known: replaces.map_or_else(Arc::default, |old| old.known.clone()),
            store: store.clone(),
            origin: origin.clone(),
            probes: FleetRate::new(format!("guard:{}", route.name), settings.probe_rate as f64),
            no_probes_until: if settings.probe_rate == 0 { -LONG_AGO } else { LONG_AGO }.into(),
            verdicts,
            settings,
        })
    }

    /// Empty if the request has no id, which leaves nothing to judge.
    pub fn ids_in(&self, parameters: &matchit::Params, query: Option<&str>) -> Ids {
        let decoded = |text: &str| hash_id(&std::borrow::Cow::from(percent_decode_str(text)));
        match &self.id {
            GuardId::Parameter(name) => parameters.get(name).map(decoded).into_iter().collect(),
            GuardId::Query(name) => {
                let pairs =
                    query.unwrap_or_default().split('&').filter_map(|pair| pair.split_once('='));
                let values = pairs.filter(|(key, _)| percent_decode_str(key).eq(name.bytes()));
                // Origins differ on whether a plus is a space, so either reading may pass.
                let mut ids: Ids =
                    values.flat_map(|(_, v)| [decoded(v), decoded(&v.replace('+', " "))]).collect();
                ids.dedup();
                ids
            }
        }
    }

    /// Nothing until the guard is loaded.
    pub fn has(&self, ids: &[u64]) -> Option<bool> {
        let filter = self.known.filter.load();
        filter.as_ref().map(|filter| ids.is_empty() || ids.iter().any(|&id| filter.contains(id)))
    }

    pub async fn judge(&self, ids: &[u64]) -> Result<Verdict, Error> {
        let verdict = match self.has(ids) {
            None => Verdict::Unloaded,
            Some(true) => Verdict::Known,
            Some(false) if Box::pin(self.take_probe()).await => Verdict::Probe,
            Some(false) => Verdict::Refused,
        };
        self.verdicts[verdict as usize].increment(1);
        if verdict == Verdict::Refused { Err(Error::UnknownId) } else { Ok(verdict) }
    }

    async fn take_probe(&self) -> bool {
        if time::now() < self.no_probes_until.load(Relaxed) {
            return false;
        }
        let (granted, next) = self.probes.draw(&self.store, 1, 1.0).await;
        if granted == 0 {
            self.no_probes_until.store(time::now() + time::millis(next), Relaxed);
        }
        granted > 0
    }

    pub fn learn_here(&self, ids: &[u64]) {
        self.known.add(ids, self.store.unix_now());
    }

    /// Adds ids here and in Redis, and gives the events that will add them on the other nodes.
    pub async fn learn(&self, ids: &[u64]) -> Vec<Event> {
        self.learn_here(ids);
        self.share(ids).await;
        ids.iter().map(|&id| Event::Learn { guard: self.key, id }).collect()
    }

    pub fn status(&self) -> GuardStatus {
        let filter = self.known.filter.load_full();
        let (bytes, hashes) = filter.as_ref().map_or((0, 1), |f| (f.meta.bytes, f.meta.hashes));
        let fill = filter.as_ref().map_or(0.0, |filter| filter.fill());
        let bits_per_hash = bytes as f64 * 8.0 / f64::from(hashes);
        GuardStatus {
            loaded: filter.is_some(),
            bytes,
            fill,
            estimated_ids: (-bits_per_hash * (1.0 - fill).max(1e-9).ln()).round() as u64,
            estimated_false_positive_rate: fill.powi(hashes as i32),
        }
    }
}

/// The guards of the running configuration.
#[derive(Default)]
pub struct Guards {
    by_key: RwLock<HashMap<u64, Arc<Guard>>>,
    changed: Notify,
}

impl Guards {
    pub fn replace(&self, guards: impl Iterator<Item = Arc<Guard>>) {
        *self.by_key.write() = guards.map(|guard| (guard.key, guard)).collect();
        self.changed.notify_one();
    }

    fn all(&self) -> Vec<Arc<Guard>> {
        self.by_key.read().values().cloned().collect()
    }

    /// Another node has learned an id.
    pub fn learned(&self, guard: u64, id: u64) {
        if let Some(guard) = self.by_key.read().get(&guard) {
            guard.learn_here(&[id]);
        }
    }

    /// A filter has changed in Redis. After a `lapse`, either side may lack ids that the other has.
    pub fn look_again(&self, lapse: bool) {
        for guard in self.all().iter().filter(|_| lapse) {
            guard.known.diverged.store(true, Relaxed);
        }
        self.changed.notify_one();
    }
}
