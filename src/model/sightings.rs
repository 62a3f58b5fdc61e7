//! A fixed-size memory of hashes that have been seen lately.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// A hash that falls on another's slot takes its place, so it forgets, but almost never mistakes.
pub struct Sightings(Box<[AtomicU32]>);

impl Sightings {
    pub fn new(slots: usize) -> Self {
        Self((0..slots.max(1)).map(|_| AtomicU32::new(0)).collect())
    }

    fn slot(&self, hash: u64) -> (&AtomicU32, u32) {
        (&self.0[hash as u32 as usize % self.0.len()], (hash >> 32) as u32 | 1)
    }

    pub fn contains(&self, hash: u64) -> bool {
        let (slot, fingerprint) = self.slot(hash);
        slot.load(Relaxed) == fingerprint
    }

    pub fn remove(&self, hash: u64) {
        if self.contains(hash) {
            self.slot(hash).0.store(0, Relaxed);
        }
    }

    pub fn insert(&self, hash: u64) {
        let (slot, fingerprint) = self.slot(hash);
        slot.store(fingerprint, Relaxed);
    }
}
