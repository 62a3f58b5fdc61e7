//! What this node has heard of the use of each quota.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

#[derive(Default)]
pub struct Count {
    pub period: i64,
    /// The fleet's use, as far as this node has heard.
    pub used: u64,
    /// What this node has spent without Redis.
    pub unreported: u64,
}

impl Count {
    pub fn advance(&mut self, period: i64) -> &mut Self {
        if period > self.period {
            *self = Self { period, ..Self::default() };
        }
        self
    }

    pub fn hear(&mut self, period: i64, used: u64) {
        if self.advance(period).period == period {
            self.used = self.used.max(used);
        }
    }
}

/// By name, so that a reload does not forget what was spent.
#[derive(Default)]
pub struct Tallies(Mutex<HashMap<String, Arc<Mutex<Count>>>>);

impl Tallies {
    pub fn named(&self, name: &str) -> Arc<Mutex<Count>> {
        self.0.lock().entry(name.into()).or_default().clone()
    }

    pub fn hear(&self, name: &str, period: i64, used: u64) {
        if let Some(count) = self.0.lock().get(name) {
            count.lock().hear(period, used);
        }
    }
}
