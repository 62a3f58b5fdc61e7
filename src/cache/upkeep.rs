//! The engine's chores: sweeping L1, forgetting what has aged, and reporting its state.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::Engine;
use super::entry::Entry;
use crate::model::time::{self, MINUTE, Millis};

const TICK: Duration = Duration::from_millis(500);
const LEAST_SWEEP_PAUSE: Duration = Duration::from_secs(2);
/// The pause between sweeps, as a multiple of the time that one takes.
const SWEEP_PAUSE_FACTOR: u32 = 300;
/// URL marks are kept this long, in case a failover undoes the end of a generation.
const MARKS_SETTLE: Millis = MINUTE;

impl Engine {
    /// Runs everything that the engine does in the background, for as long as it is polled.
    pub async fn run(self: &Arc<Self>) {
        tokio::join!(
            self.guards.run(),
            self.run_pins(),
            self.sweep(),
            self.tidy(),
            self.sync_quotas()
        );
    }

    async fn tidy(&self) {
        loop {
            sleep(TICK).await;
            let now = time::now();
            self.l1.take_room_back(self.buffers.footprint());
            self.l1.age(TICK);
            self.notes.prune(now);
            self.hot_keys.release_cooled(now);
            self.metrics.upkeep();
        }
    }

    async fn sync_quotas(&self) {
        loop {
            for origin in self.routes().origins() {
                origin.sync_quota().await;
            }
            sleep(TICK).await;
        }
    }

    /// Frees what has expired or been purged. Having checked every entry against the marks, it can
    /// then drop old ones without shortening any entry's life.
    async fn sweep(self: &Arc<Self>) {
        let mut history = VecDeque::new();
        let (mut pause, mut settled) = (LEAST_SWEEP_PAUSE, 0);
        loop {
            sleep(pause).await;
            let (started, now, tick) = (Instant::now(), time::now(), self.fleet.marks.tick());
            history.push_back((now, tick));
            while let Some((_, old)) = history.pop_front_if(|(at, _)| now - *at > MARKS_SETTLE) {
                // A node that is cut off cannot know what a failover has undone.
                settled = if self.fleet.is_cut_off(now) { settled } else { old };
            }
            let engine = self.clone();
            let work = tokio::task::spawn_blocking(move || {
                engine.l1.retain(|entry| engine.is_worth_keeping(entry, now));
                engine.fleet.marks.forget(
                    tick,
                    engine.flights.oldest_tick().map_or(settled, |old| old.min(settled)),
                );
            });
            let _ = work.await;
            pause = (started.elapsed() * SWEEP_PAUSE_FACTOR)
                .clamp(LEAST_SWEEP_PAUSE, Duration::from_mins(1));
        }
    }

    fn is_worth_keeping(&self, entry: &Entry, now: Millis) -> bool {
        let terms = &entry.envelope.terms;
        now - entry.born < terms.lifetime.keep
            && self.is_valid(entry, now)
            && (!terms.pinned || self.pins.covers(&entry.envelope.key))
    }

    /// L1's keys, its bytes, and the most bytes that it may have.
    pub fn l1_usage(&self) -> (u64, u64, u64) {
        self.l1.settle();
        (self.l1.len(), self.l1.size(), self.l1.max_size)
    }

    /// Sets the gauges that are read from the engine's state, and renders every metric.
    pub fn render_metrics(&self) -> String {
        let (now, routes) = (time::now(), self.routes());
        let set = |name, labels: &[_], value: f64| self.metrics.gauge(name, labels).set(value);
        let (entries, bytes, max_bytes) = self.l1_usage();
        self.metrics.counter("levee_l1_evictions_total", &[]).absolute(self.l1.evictions());
        let nodes = self.fleet.nodes();
        let live = nodes.iter().filter(|node| node.live).count();
        set("levee_fleet_nodes", &[("state", "live")], live as f64);
        set("levee_fleet_nodes", &[("state", "vanished")], (nodes.len() - live) as f64);
        for (name, value) in [
            ("levee_l1_entries", entries as f64),
            ("levee_l1_bytes", bytes as f64),
            ("levee_l1_max_bytes", max_bytes as f64),
            ("levee_flights", self.flights.len() as f64),
            ("levee_hot_keys", self.hot_keys.len() as f64),
            ("levee_pins", self.pins().len() as f64),
            ("levee_redis_configured", f64::from(self.store.configured().is_some())),
            ("levee_redis_up", f64::from(self.store.online().is_some())),
            ("levee_purge_lag_seconds", self.fleet.trust.lag(now) as f64 / 1e3),
            ("levee_purge_marks", self.fleet.marks.count() as f64),
            ("levee_purges_unsent", self.fleet.unsent() as f64),
        ] {
            set(name, &[], value);
        }
        for origin in routes.origins() {
            let label = [("origin", origin.name.as_str())];
            set("levee_origin_in_flight", &label, origin.in_flight() as f64);
            set("levee_origin_queued", &label, origin.queued() as f64);
            set("levee_origin_members_up", &label, origin.members_up() as f64);
            if let Some((remaining, limit)) = origin.quota() {
                set("levee_origin_quota_remaining", &label, remaining as f64);
                set("levee_origin_quota_limit", &label, limit as f64);
            }
        }
        for route in routes.all() {
            let label = [("route", route.settings.name.as_str())];
            set("levee_breaker_state", &label, f64::from(route.endpoint.breaker_state() as u8));
            if let Some(status) = route.guard.as_ref().map(|guard| guard.status()) {
                set("levee_guard_fill_ratio", &label, status.fill);
                set(
                    "levee_guard_false_positive_rate",
                    &label,
                    status.estimated_false_positive_rate,
                );
            }
        }
        self.metrics.render()
    }
}
