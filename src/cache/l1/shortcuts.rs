//! Each thread's own note of what it has found in moka, which spares most hits a visit there.
//!
//! A read of moka follows several pointers, and writes to a log that all threads share. It needs
//! that log only to choose what to evict, so it is enough for it to hear of a key's first hit in an
//! *era*, and of a sample of the rest. An era ends when a small share of L1 has been replaced, or
//! after a minute, and all shortcuts go with it. That bounds the evicted entries which they keep alive.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use thread_local::ThreadLocal;

const USES: u32 = 15;
const ERAS_PER_TURNOVER: u64 = 64;
const LONGEST_ERA: Duration = Duration::from_mins(1);
/// Tables stay within 2% of L1, however many threads there are.
const BYTES_PER_SHORTCUT: u64 = 4096;
/// A larger table would take too long to grow.
const MOST_PER_THREAD: usize = 100_000;
const VERSIONS: usize = 8192;
/// Dropping more would hold up the caller's requests.
const DROPPED_INLINE: usize = 1024;

struct Shortcut<T> {
    found: T,
    /// From before the look-up.
    version: u32,
    uses_left: u32,
}

pub struct Shortcuts<T: Send> {
    /// Another thread takes one of these locks only to end an era.
    tables: ThreadLocal<Mutex<HashMap<u64, Shortcut<T>>>>,
    most_per_thread: usize,
    /// Each counts the changes to the names that fall on it.
    versions: Box<[AtomicU32]>,
    era_bytes: u64,
    replaced: AtomicU64,
}

impl<T: Clone + Send + 'static> Shortcuts<T> {
    pub fn new(max_size: u64, threads: usize) -> Self {
        Self {
            tables: ThreadLocal::new(),
            most_per_thread: MOST_PER_THREAD
                .min((max_size / BYTES_PER_SHORTCUT) as usize / threads),
            versions: (0..VERSIONS).map(|_| AtomicU32::new(0)).collect(),
            era_bytes: max_size / ERAS_PER_TURNOVER,
            replaced: 0.into(),
        }
    }

    /// What `look_up` finds gets a shortcut if it `is_small`, since a shortcut keeps it alive.
    pub fn get(
        &self,
        name: u64,
        look_up: impl FnOnce() -> Option<T>,
        is_small: fn(&T) -> bool,
    ) -> Option<T> {
        // Read first, so that a change during the look-up voids what it finds.
        let version = self.versions[name as usize % VERSIONS].load(Acquire);
        let table = self.tables.get_or_default();
        if let Some(shortcut) = table.lock().get_mut(&name)
            && shortcut.version == version
            && shortcut.uses_left > 0
        {
            shortcut.uses_left -= 1;
            return Some(shortcut.found.clone());
        }
        // Not under the lock, since moka may do its chores here.
        let found = look_up()?;
        let mut table = table.lock();
        if is_small(&found) && (table.len() < self.most_per_thread || table.contains_key(&name)) {
            table.insert(name, Shortcut { found: found.clone(), version, uses_left: USES });
        }
        Some(found)
    }

    /// Call it after `name` has changed.
    pub fn void(&self, name: u64) {
        self.versions[name as usize % VERSIONS].fetch_add(1, Release);
    }

    /// Counts bytes that have left L1, or that are competing for its room.
    pub fn count_replaced(&self, bytes: u64) {
        if self.replaced.fetch_add(bytes, Relaxed) + bytes > self.era_bytes {
            self.end_era();
        }
    }

    /// Lets `span` pass, so that moka hears which keys are in use even while none is replaced.
    pub fn age(&self, span: Duration) {
        self.count_replaced(
            (self.era_bytes as f64 * span.div_duration_f64(LONGEST_ERA)).ceil() as u64
        );
    }

    fn end_era(&self) {
        self.replaced.store(0, Relaxed);
        for table in &self.tables {
            let ended = std::mem::take(&mut *table.lock());
            if ended.len() > DROPPED_INLINE {
                tokio::task::spawn_blocking(move || drop(ended));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::Arc;

    const SIZE: u64 = 1 << 20;

    impl<T: Clone + Send + 'static> Shortcuts<T> {
        fn find(&self, name: u64, look_up: impl FnOnce() -> Option<T>) -> Option<T> {
            self.get(name, look_up, |_| true)
        }
    }

    #[test]
    fn a_name_is_looked_up_once_until_it_changes() {
        let shortcuts = Shortcuts::new(SIZE, 1);
        assert_eq!(shortcuts.find(7, || None), None);
        assert_eq!(shortcuts.find(7, || Some("old")), Some("old"));
        assert_eq!(shortcuts.find(7, || Some("unseen")), Some("old"));
        std::thread::scope(|scope| scope.spawn(|| shortcuts.void(7)).join().unwrap());
        assert_eq!(shortcuts.find(7, || None), None);
        assert_eq!(shortcuts.find(7, || Some("new")), Some("new"));
    }

    #[test]
    fn a_sample_of_a_busy_keys_hits_is_looked_up() {
        let (shortcuts, mut look_ups) = (Shortcuts::new(SIZE, 1), 0);
        for _ in 0..10 * (USES + 1) {
            shortcuts.find(7, || Some(()).inspect(|()| look_ups += 1));
        }
        assert_eq!(look_ups, 10);
    }

    #[test]
    fn a_change_during_a_look_up_voids_what_it_finds() {
        let shortcuts = Shortcuts::new(SIZE, 1);
        shortcuts.find(7, || Some("old").inspect(|_| shortcuts.void(7)));
        assert_eq!(shortcuts.find(7, || Some("new")), Some("new"));
    }

    #[test]
    fn an_idle_threads_entries_are_freed_when_the_era_ends() {
        let (shortcuts, entry) = (Shortcuts::new(SIZE, 2), Arc::new(()));
        std::thread::scope(|scope| {
            scope.spawn(|| drop(shortcuts.find(7, || Some(entry.clone())))).join().unwrap();
        });
        shortcuts.count_replaced(SIZE / ERAS_PER_TURNOVER);
        assert_eq!(Arc::strong_count(&entry), 2);
        shortcuts.count_replaced(1);
        assert_eq!(Arc::strong_count(&entry), 1);
    }

    #[test]
    fn an_era_ends_in_time_though_nothing_is_replaced() {
        let shortcuts = Shortcuts::new(SIZE, 1);
        shortcuts.find(7, || Some("first"));
        shortcuts.age(LONGEST_ERA / 2);
        assert_eq!(shortcuts.find(7, || Some("second")), Some("first"));
        shortcuts.age(LONGEST_ERA);
        assert_eq!(shortcuts.find(7, || Some("second")), Some("second"));
    }

    #[test]
    fn a_thread_keeps_only_its_share() {
        let (shortcuts, entry) = (Shortcuts::new(SIZE, 4), Arc::new(()));
        assert!((0..1000).all(|name| shortcuts.find(name, || Some(entry.clone())).is_some()));
        assert_eq!(Arc::strong_count(&entry) - 1, (SIZE / BYTES_PER_SHORTCUT / 4) as usize);
    }
}
