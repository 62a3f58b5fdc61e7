//! Finding hot keys. Each entry counts its own requests, so counting needs no memory of its own,
//! and only keys that are hot are listed anywhere.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, Ordering::Relaxed};

use bytes::Bytes;
use dashmap::DashMap;

use crate::config;
use crate::model::time::{self, Millis, SECOND};
use crate::policy::freshness::Heat;

/// An entry's traffic. It passes from each copy of a key to the next.
#[derive(Default)]
pub struct HitRate {
    window_start: AtomicI64,
    in_window: AtomicU32,
    /// Requests in a minute, at the rate of the last window.
    per_minute: AtomicU32,
    hot: AtomicBool,
    /// Whether anyone has asked for this copy since it was fetched.
    reused: AtomicBool,
    misses: AtomicU32,
    waiters: AtomicU32,
}

impl HitRate {
    pub fn after(earlier: Option<&Self>, now: Millis) -> Self {
        let Some(earlier) = earlier else {
            return Self { window_start: now.into(), ..Self::default() };
        };
        Self {
            window_start: earlier.window_start.load(Relaxed).into(),
            in_window: earlier.in_window.load(Relaxed).into(),
            per_minute: earlier.per_minute.load(Relaxed).into(),
            hot: earlier.hot.load(Relaxed).into(),
            reused: false.into(),
            misses: earlier.misses.load(Relaxed).into(),
            waiters: earlier.waiters.load(Relaxed).into(),
        }
    }

    /// Counts a request that had to wait for a fetch: its own, or another's.
    pub fn count_miss(&self, collapsed: bool) {
        self.misses.fetch_add(1, Relaxed);
        self.waiters.fetch_add(collapsed.into(), Relaxed);
    }

    /// Requests in a minute, those that waited for a fetch, and those that waited for another's.
    pub fn counts(&self) -> [u64; 3] {
        [&self.per_minute, &self.misses, &self.waiters].map(|count| count.load(Relaxed).into())
    }

    pub fn is_hot(&self) -> bool {
        self.hot.load(Relaxed)
    }

    /// The usual time between two requests.
    pub fn gap(&self) -> Millis {
        time::MINUTE / Millis::from(self.per_minute.load(Relaxed).max(1))
    }
}

pub struct HotKeys {
    window: Millis,
    /// The requests in a window that make a key hot.
    threshold: u32,
    max: usize,
    /// When each key was last found to be hot.
    table: DashMap<Bytes, Millis, foldhash::fast::RandomState>,
}

impl HotKeys {
    pub fn new(settings: &config::HotKeys) -> Self {
        // Long enough to hold two requests, since one alone shows no rate.
        let window = SECOND.max((2000.0 / settings.min_rate).ceil() as Millis);
        let threshold = (settings.min_rate * window as f64 / 1000.0).round() as u32;
        Self { window, threshold, max: settings.max, table: DashMap::default() }
    }

    /// Counts a request, and says whether the key is hot.
    pub fn count(&self, key: &Bytes, hit_rate: &HitRate, now: Millis) -> bool {
        let count = hit_rate.in_window.fetch_add(1, Relaxed) + 1;
        let start = hit_rate.window_start.load(Relaxed);
        let elapsed = now - start;
        if !hit_rate.reused.load(Relaxed) {
            hit_rate.reused.store(true, Relaxed);
        }
        if elapsed >= self.window {
            if hit_rate.window_start.compare_exchange(start, now, Relaxed, Relaxed).is_ok() {
                self.rate(key, hit_rate, hit_rate.in_window.swap(0, Relaxed), elapsed, now);
            }
        } else if count >= self.threshold
            && count.is_multiple_of(self.threshold)
            && !hit_rate.is_hot()
        {
            self.rate(key, hit_rate, count, self.window, now);
        }
        hit_rate.is_hot()
    }

    fn rate(&self, key: &Bytes, hit_rate: &HitRate, count: u32, elapsed: Millis, now: Millis) {
        let count = Millis::from(count);
        let is_busy = count * self.window >= Millis::from(self.threshold) * elapsed;
        let hot = is_busy && (self.table.contains_key(key) || self.table.len() < self.max);
        if hot {
            self.table.insert(key.clone(), now);
        }
        hit_rate
            .per_minute
            .store((count * time::MINUTE / elapsed).min(u32::MAX.into()) as u32, Relaxed);
        hit_rate.hot.store(hot, Relaxed);
    }

    /// The heat of a key that is being fetched, by the copy that it had and by who is waiting.
    pub fn heat(&self, earlier: Option<&HitRate>, waiters: u32) -> Heat {
        match earlier {
            _ if waiters >= self.threshold => Heat::Hot,
            Some(hit_rate) if hit_rate.is_hot() => Heat::Hot,
            Some(hit_rate) if hit_rate.reused.load(Relaxed) => Heat::Warm,
            _ if waiters > 0 => Heat::Warm,
            _ => Heat::Cold,
        }
    }

    pub fn release_cooled(&self, now: Millis) {
        self.table.retain(|_, last_hot| now - *last_hot < 3 * self.window);
    }

    pub fn keys(&self) -> Vec<Bytes> {
        self.table.iter().map(|listed| listed.key().clone()).collect()
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }
}
