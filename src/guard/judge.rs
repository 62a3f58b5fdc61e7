//! One route's guard: judging a request's id, and learning the ids that exist.

use std::sync::Arc;

use metrics::Counter;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use super::filter::{Ids, hash_id};
use super::probes::{Probe, Probes};
use super::sync::SharedFilter;
use crate::config::{self, GuardId};
use crate::model::{Error, Event};
use crate::origin::Origin;
use crate::store::Store;
use crate::telemetry::Metrics;

#[derive(Clone, Copy)]
enum Verdict {
    Known,
    Probe,
    Refused,
    Unloaded,
}

/// Shows that a guard has let a read through.
#[derive(Default)]
pub struct Passed {
    /// Whether the id is known to exist.
    pub is_known: bool,
    /// Held by a read whose id is not in the filter, and that is let through to find out.
    probe: Option<Probe>,
}

impl Passed {
    pub fn known() -> Self {
        Self { is_known: true, probe: None }
    }

    /// The id has turned out to exist.
    pub fn found(&mut self) {
        if let Some(probe) = self.probe.take() {
            probe.give_back();
        }
    }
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
    pub id: GuardId,
    pub(super) key: u64,
    pub(super) settings: config::Guard,
    pub(super) shared: Arc<SharedFilter>,
    pub(super) origin: Arc<Origin>,
    probes: Arc<Probes>,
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
            key: hash_id(route.name.as_bytes()),
            id: settings.id_in(&route.path)?,
            shared: replaces.map_or_else(
                || Arc::new(SharedFilter::new(&route.name, store.clone())),
                |old| old.shared.clone(),
            ),
            origin: origin.clone(),
            probes: Arc::new(Probes::new(&route.name, settings.probe_rate, store.clone())),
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
        let filter = self.shared.known.filter.load();
        filter.as_ref().map(|filter| ids.is_empty() || ids.iter().any(|&id| filter.contains(id)))
    }

    pub async fn judge(&self, ids: &[u64]) -> Result<Passed, Error> {
        let (verdict, probe) = match self.has(ids) {
            None => (Verdict::Unloaded, None),
            Some(true) => (Verdict::Known, None),
            Some(false) => match Box::pin(self.probes.take()).await {
                None => (Verdict::Refused, None),
                probe => (Verdict::Probe, probe),
            },
        };
        self.verdicts[verdict as usize].increment(1);
        match verdict {
            Verdict::Refused => Err(Error::UnknownId),
            _ => Ok(Passed { is_known: matches!(verdict, Verdict::Known), probe }),
        }
    }

    /// Notes that the origin has answered a read of these ids with success. Gives true if they are
    /// new to a loaded filter, in which case the fleet should [learn](Self::learn) them too.
    pub fn saw_exist(&self, ids: &[u64]) -> bool {
        let now = self.shared.store.unix_now();
        // Of several readings of an id, only one need be real.
        if let [id] = ids {
            self.shared.seen.add(*id, now);
        }
        let is_new = self.has(ids) == Some(false);
        if is_new {
            self.shared.known.add(ids, now);
        }
        is_new
    }

    /// Adds ids here and in Redis, and gives the events that will add them on the other nodes.
    pub async fn learn(&self, ids: &[u64]) -> Vec<Event> {
        self.shared.known.add(ids, self.shared.store.unix_now());
        self.shared.share(ids).await;
        ids.iter().map(|&id| Event::Learn { guard: self.key, id }).collect()
    }

    /// The nodes that have the filter of `version`, or a later one.
    pub async fn nodes_with(&self, version: i64) -> Vec<u64> {
        self.shared.nodes_with(version).await
    }

    pub fn status(&self) -> GuardStatus {
        let filter = self.shared.known.filter.load_full();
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
