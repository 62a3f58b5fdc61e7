//! Each key's entries in moka, weighed in real bytes.
//!
//! moka may refuse or drop anything, so nothing depends on an entry being here.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::fast::RandomState;
use parking_lot::Mutex;

use super::entry::Entry;
use super::shortcuts::Shortcuts;
use crate::model::{Budget, BufferPermit, Sightings, Use};

/// About the least that an entry weighs.
const BYTES_PER_SIGHTING: u64 = 1024;
/// The caller's thread does the evicting, and serves nothing meanwhile.
const EVICTED_AT_ONCE: u32 = 4 << 20;
/// moka evicts only every few dozen inserts, which for larger entries would be far too much memory.
const SETTLED_AT_ONCE: usize = 64 * 1024;
const WRITE_LOCKS: usize = 64;
/// No key has this name.
const BALLAST: u64 = 0;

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

    /// Two keys with one name would push each other out, but neither is taken for the other.
    fn is_for(&self, key: &[u8]) -> bool {
        self.entries()[0].envelope.key == key
    }
}

fn large_bytes(entries: &[Arc<Entry>]) -> usize {
    entries.iter().map(|entry| entry.large_bytes()).sum()
}

type Entries = smallvec::SmallVec<[Arc<Entry>; 2]>;

#[derive(Clone)]
enum Held {
    /// The permit tells the budget of large bodies that are here, until moka drops them.
    Slot(Slot, #[expect(dead_code, reason = "it is held")] Option<Arc<BufferPermit>>),
    /// moka cannot be resized, so this takes up the room that the budget needs elsewhere.
    Ballast(u32),
}

pub struct Slots {
    max_size: u64,
    /// By a hash of the key, which saves reading a key's bytes at each step of a search.
    cache: moka::sync::Cache<u64, Held, RandomState>,
    shortcuts: Shortcuts<Slot>,
    budget: Arc<Budget>,
    set_aside: Mutex<u32>,
    /// A change reads a slot and writes it back. Readers never take these.
    write_locks: [Mutex<()>; WRITE_LOCKS],
    hasher: RandomState,
    /// Keys put in, less those taken out. A listener for evictions would lock each key it inserts.
    admitted: AtomicU64,
    /// Keys that have been turned away once.
    turned_away: Sightings,
}

impl Slots {
    pub fn new(max_size: u64, threads: usize, budget: Arc<Budget>) -> Self {
        let cache = moka::sync::Cache::builder()
            .max_capacity(max_size)
            .weigher(|_, held| match held {
                Held::Slot(slot, _) => {
                    let bytes: usize = slot.entries().iter().map(|entry| entry.weight()).sum();
                    bytes.try_into().unwrap_or(u32::MAX)
                }
                Held::Ballast(bytes) => *bytes,
            })
            .build_with_hasher(RandomState::default());
        let write_locks = std::array::from_fn(|_| Mutex::new(()));
        Self {
            max_size,
            cache,
            shortcuts: Shortcuts::new(max_size, threads),
            budget,
            set_aside: Mutex::new(0),
            write_locks,
            hasher: RandomState::default(),
            admitted: 0.into(),
            turned_away: Sightings::new((max_size / BYTES_PER_SIGHTING).min(1 << 24) as usize),
        }
    }

    fn name(&self, key: &[u8]) -> u64 {
        self.hasher.hash_one(key).max(BALLAST + 1)
    }

    fn find(&self, name: u64) -> Option<Slot> {
        match self.cache.get(&name)? {
            Held::Slot(slot, _) => Some(slot),
            Held::Ballast(_) => None,
        }
    }

    /// Counts as a request for the key, which is what earns it room.
    pub fn get(&self, key: &[u8]) -> Option<Slot> {
        self.find(self.name(key)).filter(|slot| slot.is_for(key))
    }

    /// The same, but quicker. It may give an entry that has just been evicted.
    pub fn get_for_hit(&self, key: &[u8]) -> Option<Slot> {
        let name = self.name(key);
        let slot = self.shortcuts.get(
            name,
            || self.find(name),
            |slot| large_bytes(slot.entries()) == 0,
        )?;
        slot.entries()[0].prefetch();
        slot.is_for(key).then_some(slot)
    }

    /// Does not count for a key that is absent, or junk would seem as popular as real keys.
    pub fn peek(&self, key: &[u8]) -> Option<Slot> {
        self.find_if_held(self.name(key), key)
    }

    fn find_if_held(&self, name: u64, key: &[u8]) -> Option<Slot> {
        self.cache.contains_key(&name).then(|| self.find(name))?.filter(|slot| slot.is_for(key))
    }

    /// Changes the slot of `entry`'s key. `change` gives false to leave it as it was.
    fn edit(&self, entry: &Entry, change: impl FnOnce(&mut Entries) -> bool) {
        self.shortcuts.count_replaced(entry.weight() as u64);
        let key = &entry.envelope.key;
        let name = self.name(key);
        let _lock = self.write_locks[name as usize % WRITE_LOCKS].lock();
        let mut entries: Entries =
            self.find_if_held(name, key).map(|slot| slot.entries().into()).unwrap_or_default();
        let was_held = !entries.is_empty();
        if change(&mut entries) {
            self.write(name, entries, was_held);
        }
        // Even with no change here, a shortcut may lead to a copy that moka has evicted.
        self.shortcuts.void(name);
    }

    fn write(&self, name: u64, entries: Entries, was_held: bool) {
        if was_held == entries.is_empty() {
            self.admitted.fetch_add(if was_held { u64::MAX } else { 1 }, Relaxed);
        }
        let large = large_bytes(&entries);
        let slot = match &entries[..] {
            [] => return self.cache.invalidate(&name),
            [new, ..] if !was_held && !new.envelope.terms.pinned && self.turns_away(name) => return,
            [entry] => Slot::One(entry.clone()),
            _ => Slot::Many(entries.into_vec().into()),
        };
        let permit = (large > 0).then(|| Arc::new(self.budget.count(Use::InL1, large)));
        self.cache.insert(name, Held::Slot(slot, permit));
    }

    /// When nearly full, L1 takes a key only at its second offer. moka's own counts fade under a
    /// flood of junk, until a key seen once can push out one that is in steady use.
    fn turns_away(&self, name: u64) -> bool {
        if self.cache.weighted_size() < self.max_size - self.max_size / 32 {
            return false;
        }
        let is_new = !self.turned_away.contains(name);
        self.turned_away.insert(name);
        is_new
    }

    /// Leaves in place a copy that arrived later and that `is_valid`.
    pub fn put(&self, entry: &Arc<Entry>, max_variants: usize, is_valid: impl Fn(&Entry) -> bool) {
        let new = &entry.envelope;
        self.edit(entry, |entries| {
            let is_rival =
                |old: &Entry| old.envelope.vary != new.vary || old.envelope.place == new.place;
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

    /// The room that bodies elsewhere need. An eighth always stays, for small entries.
    fn room_needed(&self) -> u32 {
        (self.budget.outside() as u64).min(self.max_size / 8 * 7).try_into().unwrap_or(u32::MAX)
    }

    /// Gives up room if the budget needs noticeably more. It is cheap to call if it does not.
    pub fn make_room(&self) {
        let needed = self.room_needed();
        if u64::from(needed) > self.max_size / 64
            && let Some(mut set_aside) = self.set_aside.try_lock()
            && u64::from(needed) > u64::from(*set_aside) + self.max_size / 64
        {
            let bytes = needed.min(set_aside.saturating_add(EVICTED_AT_ONCE));
            self.set_ballast(&mut set_aside, bytes);
        }
    }

    /// Gives up all the room that is needed, or takes some back. The allocator holds on to freed
    /// memory for a while, so taking back is gradual. `span` is the time since the last call.
    pub fn tidy(&self, span: std::time::Duration) {
        let mut set_aside = self.set_aside.lock();
        let bytes = self.room_needed().max(*set_aside / 8 * 7);
        self.set_ballast(&mut set_aside, bytes);
        self.shortcuts.age(span);
    }

    fn set_ballast(&self, set_aside: &mut u32, bytes: u32) {
        if bytes == 0 {
            self.cache.invalidate(&BALLAST);
        } else {
            // moka may refuse a new key, unless it weighs nothing. It never refuses a change.
            if !self.cache.contains_key(&BALLAST) {
                self.cache.insert(BALLAST, Held::Ballast(0));
                self.settle();
            }
            self.cache.insert(BALLAST, Held::Ballast(bytes));
        }
        self.shortcuts.count_replaced(bytes.saturating_sub(*set_aside).into());
        *set_aside = bytes;
        self.settle();
    }

    pub fn remove(&self, entry: &Entry) {
        self.edit(entry, |entries| {
            let found = entries.iter().position(|held| std::ptr::eq(&**held, entry));
            found.map(|at| entries.remove(at)).is_some()
        });
    }

    /// moka weighs an entry only when it is inserted.
    pub fn reweigh(&self, entry: &Entry) {
        self.edit(entry, |entries| entries.iter().any(|held| held.id == entry.id));
        self.settle();
    }

    /// Visits every entry, so it belongs off the request threads.
    pub fn retain(&self, is_wanted: impl Fn(&Entry) -> bool) {
        for (_, held) in &self.cache {
            let Held::Slot(slot, _) = held else { continue };
            slot.entries()
                .iter()
                .filter(|entry| !is_wanted(entry))
                .for_each(|entry| self.remove(entry));
        }
    }

    /// An idle cache frees nothing, and counts nothing, until this is called.
    fn settle(&self) {
        self.cache.run_pending_tasks();
    }

    /// The keys that were dropped or refused for lack of room.
    pub fn evictions(&self) -> u64 {
        let admitted = self.admitted.load(Relaxed);
        admitted.saturating_sub(self.usage().0)
    }

    /// Its keys, its bytes, and the most bytes that it may have.
    pub fn usage(&self) -> (u64, u64, u64) {
        let set_aside = self.set_aside.lock();
        self.settle();
        let keys = self.cache.entry_count().saturating_sub((*set_aside > 0).into());
        (keys, self.cache.weighted_size().saturating_sub((*set_aside).into()), self.max_size)
    }
}
