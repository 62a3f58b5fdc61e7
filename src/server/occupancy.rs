//! Counting a listener's open connections against their limit.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use metrics::Gauge;

use super::workers::Assignment;

pub struct Occupancy {
    open: AtomicUsize,
    gauge: Gauge,
}

/// A connection's place under the limit, and on its worker.
pub struct Occupant {
    occupancy: Arc<Occupancy>,
    _assignment: Assignment,
}

impl Occupancy {
    pub fn new(gauge: Gauge) -> Arc<Self> {
        Arc::new(Self { open: 0.into(), gauge })
    }

    /// Nothing if `limit` connections are open already.
    pub fn enter(self: &Arc<Self>, limit: usize, assignment: Assignment) -> Option<Occupant> {
        let is_within = self.open.fetch_add(1, Relaxed) < limit;
        self.gauge.increment(1);
        is_within.then_some(Occupant { occupancy: self.clone(), _assignment: assignment })
    }
}

impl Drop for Occupant {
    fn drop(&mut self) {
        self.occupancy.open.fetch_sub(1, Relaxed);
        self.occupancy.gauge.decrement(1);
    }
}
