//! One route's counts. They are plain atomics so that `levee status` can read them too.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use http::HeaderName;
use metrics::{Counter, Gauge, Histogram};
use parking_lot::Mutex;

use super::metrics::Metrics;
use crate::model::{Error, Outcome, Reason};

/// Timing an L1 hit would be a noticeable part of its cost, so one in this many is timed.
const L1_SAMPLE: u64 = 64;

const REFUSALS: [Error; 10] = [
    Error::ClientLimit { retry_after: 0 },
    Error::ConcurrencyLimit,
    Error::RateLimit,
    Error::TooManyStreams,
    Error::QuotaSpent { retry_after: 0 },
    Error::BreakerOpen { retry_after: 0 },
    Error::OriginPaused { retry_after: 0 },
    Error::BackingOff { retry_after: 0 },
    Error::WaitTimeout,
    Error::OutOfDescriptors,
];

/// Each route's counts by its name, so that they outlive a reload.
pub struct StatsByRoute {
    metrics: Arc<Metrics>,
    routes: Mutex<HashMap<String, Arc<RouteStats>>>,
}

impl StatsByRoute {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        Self { metrics, routes: Mutex::default() }
    }

    pub fn of(&self, route: &str) -> Arc<RouteStats> {
        let make = || Arc::new(RouteStats::new(&self.metrics, route));
        self.routes.lock().entry(route.into()).or_insert_with(make).clone()
    }

    /// Copies the counts into the metrics.
    pub fn export(&self) {
        self.routes.lock().iter().for_each(|(name, stats)| stats.export(&self.metrics, name));
    }
}

pub struct RouteStats {
    outcomes: [AtomicU64; Outcome::LABELS.len()],
    uncached: [AtomicU64; Reason::ALL.len()],
    /// The latest header to blame for each reason.
    culprits: Mutex<[Option<HeaderName>; Reason::ALL.len()]>,
    refusals: [Counter; REFUSALS.len()],
    durations: [Histogram; Outcome::LABELS.len()],
    pub not_found: Counter,
    pub waiters: Gauge,
    pub stale_refreshes: Counter,
    pub early_refreshes: Counter,
    pub skipped_refreshes: Counter,
}

impl RouteStats {
    fn new(metrics: &Metrics, name: &str) -> Self {
        let route = ("route", name);
        let refreshes =
            |cause| metrics.counter("levee_refreshes_total", &[route, ("cause", cause)]);
        let refusals = |error: Error| {
            metrics.counter("levee_refusals_total", &[route, ("limit", error.name())])
        };
        Self {
            outcomes: Default::default(),
            uncached: Default::default(),
            culprits: Mutex::default(),
            refusals: REFUSALS.map(refusals),
            durations: Outcome::LABELS.map(|(_, tier)| {
                metrics.histogram("levee_request_duration_seconds", &[route, ("tier", tier)])
            }),
            not_found: metrics.counter("levee_not_found_total", &[route]),
            waiters: metrics.gauge("levee_waiters", &[route]),
            stale_refreshes: refreshes("stale"),
            early_refreshes: refreshes("hot"),
            skipped_refreshes: refreshes("skipped"),
        }
    }

    /// Counts a request that was answered without waiting. `took` is asked only for a sample.
    pub fn count_immediate(&self, outcome: &Outcome, took: impl FnOnce() -> Duration) {
        if self.count_only(outcome).is_multiple_of(L1_SAMPLE) {
            self.durations[outcome.index()].record_many(took(), L1_SAMPLE as usize);
        }
    }

    pub fn count(&self, outcome: &Outcome, took: Duration) {
        self.count_only(outcome);
        self.durations[outcome.index()].record(took);
    }

    fn count_only(&self, outcome: &Outcome) -> u64 {
        if let Outcome::Uncached { reason, header, .. } = outcome {
            self.uncached[*reason as usize].fetch_add(1, Relaxed);
            if let Some(mut culprits) = header.as_ref().and_then(|_| self.culprits.try_lock()) {
                culprits[*reason as usize].clone_from(header);
            }
        }
        if let Some(error) = outcome.error()
            && let Some(index) = REFUSALS.iter().position(|refusal| refusal.name() == error.name())
        {
            self.refusals[index].increment(1);
        }
        self.outcomes[outcome.index()].fetch_add(1, Relaxed) + 1
    }

    /// The number of requests with each `outcome` label.
    pub fn outcomes(&self) -> impl Iterator<Item = (&'static str, u64)> {
        Outcome::LABELS.iter().zip(&self.outcomes).map(|((name, _), n)| (*name, n.load(Relaxed)))
    }

    /// Each reason for not storing that has occurred, commonest first.
    pub fn reasons(&self) -> Vec<(Reason, u64, Option<HeaderName>)> {
        let culprits = self.culprits.lock().clone();
        let counts = self.uncached.iter().map(|count| count.load(Relaxed));
        let mut reasons: Vec<_> = (Reason::ALL.into_iter().zip(counts).zip(culprits))
            .map(|((reason, count), header)| (reason, count, header))
            .filter(|&(_, count, _)| count > 0)
            .collect();
        reasons.sort_by_key(|&(_, count, _)| std::cmp::Reverse(count));
        reasons
    }

    fn export(&self, metrics: &Metrics, name: &str) {
        for (&(outcome, tier), count) in Outcome::LABELS.iter().zip(&self.outcomes) {
            let labels = [("route", name), ("outcome", outcome), ("tier", tier)];
            metrics.counter("levee_requests_total", &labels).absolute(count.load(Relaxed));
        }
        for (reason, count) in Reason::ALL.iter().zip(&self.uncached) {
            let labels = [("route", name), ("reason", reason.name())];
            metrics.counter("levee_uncached_total", &labels).absolute(count.load(Relaxed));
        }
    }
}
