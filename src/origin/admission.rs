//! One origin's limits: concurrency on this node, and the rate and quota of the whole fleet.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep};

use super::queue::{Priority, Queue};
use crate::config;
use crate::model::{Error, time};
use crate::store::{FleetRate, Store, Tally};

const MAX_WAITING: usize = 10_000;
/// Seconds' worth of the rate that can be saved up. Unknown keys may use only half, which keeps
/// tokens for known ones even when the flood is on another node.
const BURST: f64 = 0.08;
const LEAST_PAUSE: Duration = Duration::from_millis(4);
const LONGEST_PAUSE: Duration = Duration::from_millis(25);

pub struct Admission {
    store: Arc<Store>,
    max_wait: Duration,
    max_concurrency: usize,
    slots: Queue,
    streams: Arc<Semaphore>,
    rate: Option<Rate>,
    quota: Option<(Tally, u64)>,
}

struct Rate {
    budget: FleetRate,
    queue: Queue,
    feeding: AtomicBool,
}

/// Held until a call's body has been read.
pub enum Permit {
    Slot { _held: Slot },
    Stream { _held: OwnedSemaphorePermit },
}

pub struct Slot(Arc<Admission>);

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.slots.give(1);
    }
}

impl Admission {
    pub fn new(name: &str, settings: &config::Origin, store: Arc<Store>) -> Self {
        let shared_name = format!("origin:{name}");
        let rate = settings.rate.map(|per_second| {
            // Anyone further back in the line would wait in vain.
            let reachable = per_second * (settings.max_wait.as_secs_f64() + BURST);
            Rate {
                budget: FleetRate::new(shared_name.clone(), per_second),
                queue: Queue::of_tokens((reachable as usize + 1).min(MAX_WAITING)),
                feeding: AtomicBool::new(false),
            }
        });
        Self {
            max_wait: settings.max_wait,
            max_concurrency: settings.max_concurrency,
            slots: Queue::of_slots(settings.max_concurrency, MAX_WAITING),
            streams: Arc::new(Semaphore::new(settings.max_streams)),
            rate,
            quota: (settings.quota)
                .map(|quota| (Tally::new(&store, &shared_name, quota.per), quota.limit as u64)),
            store,
        }
    }

    /// Waits for the rate and then for a slot, so that no slot is held by a call that is not being
    /// made.
    pub async fn admit(self: &Arc<Self>, priority: Priority) -> Result<Permit, Error> {
        // Most calls never wait, and need not read the clock.
        let deadline = LazyLock::new(|| Instant::now() + self.max_wait);
        if let Some(rate) = &self.rate {
            let place = rate.queue.join(priority).ok_or(Error::RateLimit)?;
            if !rate.feeding.swap(true, SeqCst) {
                tokio::spawn(self.clone().feed());
            }
            // Even with no waiting allowed, there must be time to ask for a token.
            let deadline = (*deadline).max(Instant::now() + 2 * LONGEST_PAUSE);
            place.wait(|| deadline).await.then_some(()).ok_or(Error::RateLimit)?;
        }
        let place = self.slots.join(priority).ok_or(Error::ConcurrencyLimit)?;
        place.wait(|| *deadline).await.then_some(()).ok_or(Error::ConcurrencyLimit)?;
        Ok(Permit::Slot { _held: Slot(self.clone()) })
    }

    /// Draws tokens for the rate's queue, in batches, until nobody is waiting.
    async fn feed(self: Arc<Self>) {
        let Some(rate) = &self.rate else { return };
        loop {
            let [known, refreshes, unknown, warming] = rate.queue.waiting();
            let (wanted, burst) = match known + refreshes {
                0 => (unknown + warming, BURST / 2.0),
                urgent => (urgent, BURST),
            };
            if wanted == 0 {
                rate.feeding.store(false, SeqCst);
                // Someone may have joined after the count, and seen this task still running.
                if rate.queue.waiting() == [0; 4] || rate.feeding.swap(true, SeqCst) {
                    return;
                }
                continue;
            }
            let (granted, next) = rate.budget.draw(&self.store, wanted, burst).await;
            rate.queue.give(granted);
            if granted < wanted {
                sleep(next.clamp(LEAST_PAUSE, LONGEST_PAUSE).mul_f64(1.0 + fastrand::f64() / 4.0))
                    .await;
            }
        }
    }

    /// The last tenth of the quota is kept for clients who are waiting.
    pub async fn spend_quota(&self, priority: Priority) -> Result<(), Error> {
        let Some((tally, limit)) = &self.quota else { return Ok(()) };
        let in_background = matches!(priority, Priority::Refresh | Priority::Warm);
        let limit = if in_background { limit - limit.div_ceil(10) } else { *limit };
        if Box::pin(tally.spend(&self.store, limit)).await {
            return Ok(());
        }
        Err(Error::QuotaSpent { retry_after: time::retry_seconds(tally.resets_in(&self.store)) })
    }

    pub fn stream_permit(&self) -> Result<Permit, Error> {
        let held = self.streams.clone().try_acquire_owned().map_err(|_| Error::TooManyStreams)?;
        Ok(Permit::Stream { _held: held })
    }

    pub async fn sync_quota(&self) {
        if let Some((tally, _)) = &self.quota {
            tally.sync(&self.store).await;
        }
    }

    /// What is left of the quota, and its limit.
    pub fn quota(&self) -> Option<(u64, u64)> {
        self.quota
            .as_ref()
            .map(|(tally, limit)| (limit.saturating_sub(tally.used(&self.store)), *limit))
    }

    pub fn in_flight(&self) -> usize {
        self.max_concurrency - self.slots.free()
    }

    pub fn queued(&self) -> usize {
        let queues = std::iter::once(&self.slots).chain(self.rate.as_ref().map(|rate| &rate.queue));
        queues.flat_map(Queue::waiting).sum()
    }
}
