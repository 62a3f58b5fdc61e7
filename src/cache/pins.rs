//! Pins: URLs whose entries never expire, and are refreshed on a timer.
//!
//! Every node runs every timer, and the lease sees to it that one of them fetches. The list is a
//! table in Redis in which each URL's latest change wins, so any node can put back what Redis lost.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use http::HeaderMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::ask::Purpose;
use super::resolve::is_pinned_and_current;
use super::respond::Served;
use super::{BadTarget, CacheRequest, Engine};
use crate::model::time::{self, HOUR, MINUTE, Millis, SECOND};
use crate::model::{Event, Variant, Vary};
use crate::policy::freshness::Usability;
use crate::policy::url::UserUrl;
use crate::policy::vary;
use crate::purge::Receipt;
use crate::store::{Fields, StoreError};

const TABLE: &str = "pins";
const MAX_PINS: usize = 10_000;
/// How long an unpinning is remembered, so that a node which missed it cannot undo it.
const UNPINNED_KEPT: Millis = 24 * HOUR;
const TICK: Duration = Duration::from_millis(100);
const SYNC_EVERY: Duration = Duration::from_secs(5);
const REFRESHES_AT_ONCE: usize = 32;

#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Pin {
    pub url: String,
    /// The time between refreshes.
    #[schema(example = "30s")]
    pub every: String,
    /// Why this node's last refresh stored nothing, if it did not.
    pub problem: Option<String>,
}

/// A URL's latest change: when it was made, and the interval, which is zero for an unpinning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Change {
    at: Millis,
    every: Millis,
}

impl Change {
    fn encode(self) -> String {
        format!("{:013} {}", self.at, self.every)
    }

    fn decode(text: &str) -> Option<Self> {
        let mut words = text.split(' ').map(|word| word.parse().ok());
        Some(Self { at: words.next()??, every: words.next()?? })
    }
}

/// One request that a pin makes.
struct Timer {
    url: String,
    every: Millis,
    ask: CacheRequest,
}

#[derive(Default)]
pub struct Pins {
    changes: Mutex<BTreeMap<String, Change>>,
    /// By key. Derived from `changes` and the routes.
    timers: ArcSwap<HashMap<Vec<u8>, Timer>>,
    problems: Mutex<HashMap<String, String>>,
    changed: Notify,
}

impl Pins {
    pub fn look_again(&self) {
        self.changed.notify_one();
    }

    pub fn covers(&self, key: &[u8]) -> bool {
        self.timers.load().contains_key(key)
    }

    /// Only the variant that the timer asks for is kept current, so only that may never expire.
    pub fn covers_variant(&self, key: &[u8], vary: &Vary, variant: Variant) -> bool {
        self.timers
            .load()
            .get(key)
            .is_some_and(|timer| vary::variant(vary, &timer.ask.headers) == variant)
    }
}

impl Engine {
    pub fn pins(&self) -> Vec<Pin> {
        let (changes, problems) = (self.pins.changes.lock(), self.pins.problems.lock());
        let pinned = changes.iter().filter(|(_, change)| change.every > 0);
        let describe = |(url, change): (&String, &Change)| Pin {
            url: url.clone(),
            every: humantime::format_duration(time::duration(change.every)).to_string(),
            problem: problems.get(url).cloned(),
        };
        pinned.map(describe).collect()
    }

    /// Pins `url`, or unpins it if there is no interval.
    pub async fn set_pin(&self, url: &str, every: Option<Duration>) -> Result<Receipt, BadTarget> {
        let typed = UserUrl::parse(url)
            .map_err(|problem| BadTarget::Malformed(format!("url {problem}")))?;
        let (url, every) = (typed.to_absolute_text(), every.map(time::millis));
        if let Some(every) = every {
            self.check_pin(&url, every)?;
        }
        // So that this node judges by the fleet's list, and dates its change after any other.
        let _ = self.sync_pins().await;
        {
            let mut changes = self.pins.changes.lock();
            let latest = changes.get(&url).copied();
            match (every, latest.is_some_and(|latest| latest.every > 0)) {
                (None, false) => return Err(BadTarget::Unknown("this URL is not pinned".into())),
                (Some(_), false)
                    if changes.values().filter(|change| change.every > 0).count() >= MAX_PINS =>
                {
                    return Err(BadTarget::Malformed(format!(
                        "there are {MAX_PINS} pins, which is the limit"
                    )));
                }
                _ => {}
            }
            let at = self.store.unix_now().max(latest.map_or(0, |latest| latest.at + 1));
            changes.insert(url, Change { at, every: every.unwrap_or(0) });
        }
        let recorded = self.sync_pins().await.is_ok();
        self.set_timers();
        let receipt = self.fleet.announce(&[Event::Changed], Duration::from_secs(1)).await;
        Ok(Receipt { recorded: recorded && receipt.recorded, ..receipt })
    }

    fn check_pin(&self, url: &str, every: Millis) -> Result<(), BadTarget> {
        let asks = self.routes().asks_for(url, &HeaderMap::new(), Purpose::Pin { every })?;
        match asks.iter().any(CacheRequest::is_cacheable) {
            true => Ok(()),
            false => Err(BadTarget::Unknown("no route caches this URL".into())),
        }
    }

    /// Merges this node's list and Redis's, each way.
    async fn sync_pins(&self) -> Result<(), StoreError> {
        let stored = self.store.read(TABLE).await?;
        let forgotten = self.store.unix_now() - UNPINNED_KEPT;
        let is_spent = |change: &Change| change.every == 0 && change.at < forgotten;
        let (changed, newer) = {
            let mut changes = self.pins.changes.lock();
            let mut changed = false;
            for (url, theirs) in
                stored.iter().filter_map(|(url, text)| Some((url, Change::decode(text)?)))
            {
                if changes.get(url).is_none_or(|ours| *ours < theirs) && !is_spent(&theirs) {
                    changes.insert(url.clone(), theirs);
                    changed = true;
                }
            }
            changes.retain(|_, change| !is_spent(change));
            let theirs = |url: &String| stored.get(url).and_then(|text| Change::decode(text));
            let newer = changes
                .iter()
                .filter(|&(url, ours)| theirs(url).is_none_or(|theirs| theirs.at < ours.at));
            (changed, newer.map(|(url, change)| (url.clone(), change.encode())).collect::<Fields>())
        };
        if changed {
            self.set_timers();
        }
        if !newer.is_empty() {
            self.store.merge(TABLE, newer).await?;
        }
        for (url, _) in
            stored.iter().filter(|(_, text)| Change::decode(text).is_some_and(|c| is_spent(&c)))
        {
            self.store.remove(TABLE, url).await?;
        }
        Ok(())
    }

    pub(super) fn set_timers(&self) {
        let (routes, changes) = (self.routes(), self.pins.changes.lock());
        let mut timers = HashMap::new();
        let mut problems = self.pins.problems.lock();
        problems.retain(|url, _| changes.get(url).is_some_and(|change| change.every > 0));
        for (url, &Change { every, .. }) in changes.iter().filter(|(_, change)| change.every > 0) {
            match routes.asks_for(url, &HeaderMap::new(), Purpose::Pin { every }) {
                Ok(asks) => {
                    timers.extend(asks.into_iter().filter(CacheRequest::is_cacheable).map(|ask| {
                        (ask.key.as_bytes().to_vec(), Timer { url: url.clone(), every, ask })
                    }))
                }
                Err(problem) => _ = problems.insert(url.clone(), problem.to_string()),
            }
        }
        self.pins.timers.store(Arc::new(timers));
    }

    /// Reads the fleet's pins, so that a node which starts does not take their entries for expired.
    pub async fn load_pins(&self) {
        let _ = self.sync_pins().await;
    }

    pub(super) async fn run_pins(self: &Arc<Self>) {
        let follow = async {
            loop {
                self.load_pins().await;
                let _ = timeout(SYNC_EVERY, self.pins.changed.notified()).await;
            }
        };
        tokio::join!(follow, self.run_timers());
    }

    async fn run_timers(self: &Arc<Self>) {
        let (mut refreshes, mut running) = (JoinSet::new(), HashSet::new());
        // For each key whose refresh failed: how many times in a row, and when to try again.
        let mut retries = HashMap::<Vec<u8>, (u32, Millis)>::new();
        loop {
            let (timers, now) = (self.pins.timers.load_full(), time::now());
            retries.retain(|key, _| timers.contains_key(key));
            let is_idle = |key: &Vec<u8>| {
                !running.contains(key) && retries.get(key).is_none_or(|(_, at)| *at <= now)
            };
            let mut due: Vec<_> = timers
                .iter()
                .filter(|(key, timer)| is_idle(key) && self.is_due(timer, now))
                .collect();
            let next_scan = tokio::time::Instant::now() + TICK;
            loop {
                while let Some((key, timer)) = due.pop_if(|_| refreshes.len() < REFRESHES_AT_ONCE) {
                    let (engine, key, ask) = (self.clone(), key.clone(), timer.ask.clone());
                    running.insert(key.clone());
                    refreshes.spawn(async move { (key, engine.fetch_own(ask).await) });
                }
                let Ok(Some(Ok((key, fetched)))) =
                    tokio::time::timeout_at(next_scan, refreshes.join_next()).await
                else {
                    break;
                };
                running.remove(&key);
                let Some(timer) = timers.get(&key) else { continue };
                let failures = retries.remove(&key).map_or(0, |(failures, _)| failures);
                match self.pin_problem(timer, fetched) {
                    None => _ = self.pins.problems.lock().remove(&timer.url),
                    Some(problem) => {
                        let pause = ((SECOND / 2) << failures.min(8))
                            .min(MINUTE)
                            .min(timer.every.max(5 * SECOND));
                        retries.insert(key, (failures + 1, time::now() + pause));
                        self.pins.problems.lock().insert(timer.url.clone(), problem);
                    }
                }
            }
            tokio::time::sleep_until(next_scan).await;
        }
    }

    fn is_due(&self, timer: &Timer, now: Millis) -> bool {
        // Each look counts as a request, which keeps a pinned key in L1 with no traffic.
        let (search, usability) = self.look(&timer.ask, self.l1.get(timer.ask.key.as_bytes()), now);
        usability != Usability::Fresh
            || !search.prior.is_some_and(|entry| is_pinned_and_current(&entry, timer.every, now))
    }

    fn pin_problem(
        &self,
        timer: &Timer,
        fetched: Result<Served, crate::model::Error>,
    ) -> Option<String> {
        match super::warm::stored_or_why_not(fetched) {
            Err(unstored) => Some(unstored.1),
            Ok(_) if self.is_due(timer, time::now() - timer.every / 2) => {
                Some("the response is not kept: it has no-cache, or L1 has no room for it".into())
            }
            Ok(_) => None,
        }
    }
}
