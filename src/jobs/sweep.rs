//! Freeing the entries that have expired or been purged.
//!
//! Having checked every entry against the marks, a sweep can drop old marks without shortening any
//! entry's life.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::cache::{Cache, Entry, L1};
use crate::fleet::Fleet;
use crate::model::time::{MINUTE, Millis};

const LEAST_PAUSE: Duration = Duration::from_secs(2);
/// The pause between sweeps, as a multiple of the time that one takes.
const PAUSE_FACTOR: u32 = 300;
/// URL marks are kept this long, in case a failover undoes the end of a generation.
const MARKS_SETTLE: Millis = MINUTE;

/// Sweeps for as long as it is polled.
pub async fn sweep(cache: &Arc<Cache>, fleet: &Arc<Fleet>) {
    let mut history = VecDeque::new();
    let (mut pause, mut settled) = (LEAST_PAUSE, 0);
    loop {
        tokio::time::sleep(pause).await;
        let (started, now, tick) = (Instant::now(), cache.clock.now(), fleet.marks.tick());
        history.push_back((now, tick));
        while let Some((_, old)) = history.pop_front_if(|(at, _)| now - *at > MARKS_SETTLE) {
            // A node that is cut off cannot know what a failover has undone.
            settled = if fleet.is_cut_off(now) { settled } else { old };
        }
        let (cache, fleet) = (cache.clone(), fleet.clone());
        let work = tokio::task::spawn_blocking(move || {
            cache.l1.store.retain(|entry| is_worth_keeping(&cache.l1, entry, now));
            fleet.marks.forget(tick, cache.oldest_flight().map_or(settled, |old| old.min(settled)));
        });
        let _ = work.await;
        pause = (started.elapsed() * PAUSE_FACTOR).clamp(LEAST_PAUSE, Duration::from_mins(1));
    }
}

fn is_worth_keeping(l1: &L1, entry: &Entry, now: Millis) -> bool {
    let terms = &entry.envelope.terms;
    now - entry.born < terms.lifetime.keep
        && l1.is_valid(entry, now)
        && (!terms.pinned || l1.pinned.contains(&entry.envelope.key))
}
