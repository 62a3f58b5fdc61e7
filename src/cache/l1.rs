//! L1: each key's entries in moka, weighed in real bytes.
//!
//! moka may refuse or drop anything, so nothing depends on an entry being here.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use foldhash::fast::RandomState;
use parking_lot::Mutex;

use super::entry::Entry;
use crate::model::Sightings;

/// moka evicts only every few dozen inserts, which for larger entries would be far too much memory.
const SETTLED_AT_ONCE: usize = 64 * 1024;
/// About the least that an entry weighs.
const BYTES_PER_SIGHTING: u64 = 1024;
const WRITE_LOCKS: usize = 64;

/// One key's variants, oldest first. There is at least one, and all have the same `Vary`.
#[derive(Clone)]
pub enum Slot {
    One(Arc<Entry>),
    Many(Arc<Vec<Arc<Entry>>>),
}

impl Slot {
    pub fn entries(&self) -> &[Arc<Entry>] {
        match self {
            Self::One(entry) => std::slice::from_ref(entry),
            Self::Many(entries) => entries,
        }
    }
}

pub struct L1 {
    pub max_size: u64,
    cache: moka::sync::Cache<Bytes, Slot, RandomState>,
    /// A change reads a slot and writes it back. Readers never take these.
    write_locks: [Mutex<()>; WRITE_LOCKS],
    hasher: RandomState,
    /// Keys put in, less those taken out. A listener for evictions would lock each key it inserts.
    admitted: AtomicU64,
    /// Keys that have been turned away once.
    turned_away: Sightings,
}

impl L1 {
    pub fn new(max_size: u64) -> Self {
        let cache = moka::sync::Cache::builder()
            .max_capacity(max_size)
            .weigher(|_, slot: &Slot| {
                let bytes: usize = slot.entries().iter().map(|entry| entry.weight()).sum();
                bytes.try_into().unwrap_or(u32::MAX)
            })
            .build_with_hasher(RandomState::default());
        let write_locks = std::array::from_fn(|_| Mutex::new(()));
        Self {
            max_size,
            cache,
            write_locks,
            hasher: RandomState::default(),
            admitted: 0.into(),
            turned_away: Sightings::new((max_size / BYTES_PER_SIGHTING).min(1 << 24) as usize),
        }
    }

    /// Counts as a request for the key, which is what earns it room.
    pub fn get(&self, key: &[u8]) -> Option<Slot> {
        self.cache.get(key)
    }

    /// Does not count for a key that is absent, or junk would seem as popular as real keys.
    pub fn peek(&self, key: &[u8]) -> Option<Slot> {
        self.cache.contains_key(key).then(|| self.cache.get(key)).flatten()
    }

    /// `change` gives false to leave the slot as it was.
    fn edit(
        &self,
        key: &Bytes,
        change: impl FnOnce(&mut smallvec::SmallVec<[Arc<Entry>; 2]>) -> bool,
    ) {
        let _lock = self.write_locks[self.hasher.hash_one(key) as usize % WRITE_LOCKS].lock();
        let mut entries: smallvec::SmallVec<_> =
            self.peek(key).map(|slot| slot.entries().into()).unwrap_or_default();
        let was_held = !entries.is_empty();
        if !change(&mut entries) {
            return;
        }
        if was_held == entries.is_empty() {
            self.admitted.fetch_add(if was_held { u64::MAX } else { 1 }, Relaxed);
        }
        match &entries[..] {
            [] => self.cache.invalidate(key),
            _ if !was_held && self.turns_away(key) => {}
            [entry] => self.cache.insert(key.clone(), Slot::One(entry.clone())),
            _ => self.cache.insert(key.clone(), Slot::Many(entries.into_vec().into())),
        }
    }

    /// When nearly full, L1 takes a key only at its second offer. moka's own counts fade under a
    /// flood of junk, until a key seen once can push out one that is in steady use.
    fn turns_away(&self, key: &Bytes) -> bool {
        if self.size() < self.max_size - self.max_size / 32 {
            return false;
        }
        let hash = self.hasher.hash_one(key);
        let is_new = !self.turned_away.contains(hash);
        self.turned_away.insert(hash);
        is_new
    }

    /// Leaves in place a copy that arrived later and that `is_valid`.
    pub fn put(&self, entry: &Arc<Entry>, max_variants: usize, is_valid: impl Fn(&Entry) -> bool) {
        let new = &entry.envelope;
        self.edit(&new.key, |entries| {
            let is_rival =
                |old: &Entry| old.envelope.vary != new.vary || old.envelope.variant == new.variant;
            let is_better = |old: &Entry| {
                old.id != entry.id && old.arrived() > entry.arrived() && is_valid(old)
            };
            if entries.iter().any(|old| is_rival(old) && is_better(old)) {
                return false;
            }
            entries.retain(|old| !is_rival(old));
            entries.drain(..(entries.len() + 1).saturating_sub(max_variants));
            entries.push(entry.clone());
            true
        });
        if new.body.len() >= SETTLED_AT_ONCE {
            self.settle();
        }
    }

    pub fn remove(&self, entry: &Entry) {
        self.edit(&entry.envelope.key, |entries| {
            let found = entries.iter().position(|held| std::ptr::eq(&**held, entry));
            found.map(|at| entries.remove(at)).is_some()
        });
    }

    /// moka weighs an entry only when it is inserted.
    pub fn reweigh(&self, entry: &Entry) {
        self.edit(&entry.envelope.key, |entries| entries.iter().any(|held| held.id == entry.id));
    }

    /// Visits every entry, so it belongs off the request threads.
    pub fn retain(&self, is_wanted: impl Fn(&Entry) -> bool) {
        for (_, slot) in &self.cache {
            slot.entries()
                .iter()
                .filter(|entry| !is_wanted(entry))
                .for_each(|entry| self.remove(entry));
        }
    }

    /// An idle cache frees nothing, and counts nothing, until this is called.
    pub fn settle(&self) {
        self.cache.run_pending_tasks();
    }

    /// The keys that were dropped or refused for lack of room.
    pub fn evictions(&self) -> u64 {
        let admitted = self.admitted.load(Relaxed);
        self.settle();
        admitted.saturating_sub(self.len())
    }

    pub fn size(&self) -> u64 {
        self.cache.weighted_size()
    }

    pub fn len(&self) -> u64 {
        self.cache.entry_count()
    }
}
