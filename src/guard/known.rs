//! The ids that a guard knows. No id is lost when one filter takes over from another.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::sync::{Arc, Weak};

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;

use super::filter::Filter;
use crate::model::time::{MINUTE, Millis};

/// Long enough for a filter to travel from the node that built it to all the others.
const RECENT_FOR: Millis = 5 * MINUTE;
const MAX_RECENT: usize = 1_000_000;

#[derive(Default)]
pub struct Known {
    pub filter: ArcSwapOption<Filter>,
    /// Set when the filter here and the one in Redis may differ.
    pub diverged: AtomicBool,
    /// The version that this node has last told the fleet it has.
    pub reported: AtomicI64,
    /// Held while a list is being loaded, and while the filter is compared with Redis's.
    pub loading: tokio::sync::Mutex<()>,
    pub syncing: tokio::sync::Mutex<()>,
    additions: Mutex<Additions>,
}

#[derive(Default)]
struct Additions {
    /// With the fleet's time of each.
    recent: VecDeque<(Millis, u64)>,
    building: Weak<Filter>,
}

impl Additions {
    fn since(&self, time: Millis) -> Vec<u64> {
        self.recent.iter().filter(|(at, _)| *at >= time).map(|&(_, id)| id).collect()
    }
}

impl Known {
    pub fn added_since(&self, time: Millis) -> Vec<u64> {
        self.additions.lock().since(time)
    }

    pub fn add(&self, ids: &[u64], now: Millis) {
        let mut additions = self.additions.lock();
        for filter in [self.filter.load_full(), additions.building.upgrade()].into_iter().flatten()
        {
            ids.iter().for_each(|&id| filter.insert(id));
        }
        let recent = &mut additions.recent;
        recent.extend(ids.iter().map(|&id| (now, id)));
        let surplus = recent.len().saturating_sub(MAX_RECENT);
        recent.drain(..surplus.max(recent.partition_point(|(at, _)| now - at > RECENT_FOR)));
    }

    /// From now on, `filter` gets every id that is added.
    pub fn start_building(&self, filter: &Arc<Filter>) {
        self.additions.lock().building = Arc::downgrade(filter);
    }

    /// Puts `filter` in service unless a later one is, and gives the ids added since it was begun.
    pub fn install(&self, filter: Arc<Filter>) -> Vec<u64> {
        let additions = self.additions.lock();
        if self.version() >= filter.meta.version {
            return Vec::new();
        }
        let ids = additions.since(filter.meta.version / 1000);
        ids.iter().for_each(|&id| filter.insert(id));
        self.filter.store(Some(filter));
        ids
    }

    /// Zero until a filter is loaded.
    pub fn version(&self) -> i64 {
        self.filter.load().as_ref().map_or(0, |filter| filter.meta.version)
    }
}
