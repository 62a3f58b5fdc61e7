//! A Bloom filter that can be read and added to from any thread.
//!
//! Which bits an id sets is part of the stored format, and bits are numbered as Redis numbers them,
//! so that an id can be added to the shared copy in place. Bloom filter crates promise neither.

use std::f64::consts::LN_2;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::policy::lists;
use crate::store::FilterMeta;

/// Aiming a little low keeps the measured rate under the target, for 2% more memory.
const MARGIN: f64 = 0.85;

/// The hashes of the ways to read one id. There is usually one.
pub type Ids = smallvec::SmallVec<[u64; 2]>;

/// The ways to read an id from a list. One too many only lets a little junk pass.
pub fn listed_ids(id: &str) -> Ids {
    let plain = lists::plain_number(id);
    std::iter::once(id).chain(plain.as_deref()).map(|id| hash_id(id.as_bytes())).collect()
}

pub fn hash_id(id: &[u8]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(id)
}

pub struct Filter {
    pub meta: FilterMeta,
    words: Box<[AtomicU64]>,
}

impl Filter {
    pub fn sized_for(capacity: usize, false_positive_rate: f64, version: i64) -> Self {
        let bits_per_id = -(false_positive_rate * MARGIN).ln() / (LN_2 * LN_2);
        let words = (capacity as f64 * bits_per_id / 64.0).ceil() as usize;
        let hashes = (bits_per_id * LN_2).round().max(1.0) as u32;
        Self::empty(FilterMeta { version, bytes: words * 8, hashes })
    }

    pub fn empty(meta: FilterMeta) -> Self {
        Self { meta, words: (0..meta.bytes / 8).map(|_| AtomicU64::new(0)).collect() }
    }

    pub fn bits_of(&self, id: u64) -> impl Iterator<Item = u64> + use<> {
        let bits = self.words.len() as u128 * 64;
        (0..self.meta.hashes).map(move |round| {
            let mixed = xxhash_rust::xxh3::xxh3_64_with_seed(&id.to_be_bytes(), round.into());
            ((u128::from(mixed) * bits) >> 64) as u64
        })
    }

    fn locate(&self, bit: u64) -> (&AtomicU64, u64) {
        (&self.words[(bit / 64) as usize], 1 << (63 - bit % 64))
    }

    pub fn insert(&self, id: u64) {
        for (word, mask) in self.bits_of(id).map(|bit| self.locate(bit)) {
            word.fetch_or(mask, Relaxed);
        }
    }

    pub fn contains(&self, id: u64) -> bool {
        self.bits_of(id)
            .map(|bit| self.locate(bit))
            .all(|(word, mask)| word.load(Relaxed) & mask != 0)
    }

    pub fn bytes(&self, range: Range<usize>) -> Vec<u8> {
        let words = &self.words[range.start / 8..range.end / 8];
        words.iter().flat_map(|word| word.load(Relaxed).to_be_bytes()).collect()
    }

    /// Adds the bits of `bytes`, which start at `offset`. Gives true if they lack any of its own.
    pub fn merge(&self, offset: usize, bytes: &[u8]) -> bool {
        let pairs = self.words[offset / 8..].iter().zip(bytes.as_chunks().0);
        pairs.fold(false, |lacking, (word, theirs)| {
            let theirs = u64::from_be_bytes(*theirs);
            lacking | (word.fetch_or(theirs, Relaxed) & !theirs != 0)
        })
    }

    /// The share of its bits that are set.
    pub fn fill(&self) -> f64 {
        let set: u64 =
            self.words.iter().map(|word| u64::from(word.load(Relaxed).count_ones())).sum();
        set as f64 / (self.words.len() * 64) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_filter_has_every_id_and_keeps_to_its_rate() {
        let filter = Filter::sized_for(20_000, 0.01, 1);
        let id = |n: u32| hash_id(n.to_string().as_bytes());
        (0..20_000).for_each(|n| filter.insert(id(n)));
        assert!((0..20_000).all(|n| filter.contains(id(n))));
        assert!((20_000..120_000).filter(|&n| filter.contains(id(n))).count() <= 1000);
    }

    #[test]
    fn ten_million_ids_at_a_thousandth_take_about_18_mb() {
        assert_eq!(Filter::sized_for(10_000_000, 0.001, 1).meta.bytes / 100_000, 183);
    }

    #[test]
    fn merging_says_whether_the_other_side_lacks_anything() {
        let [ours, theirs] = [(); 2].map(|()| Filter::sized_for(100, 0.01, 1));
        let all = || theirs.bytes(0..theirs.meta.bytes);
        theirs.insert(1);
        assert!(!ours.merge(0, &all()) && ours.contains(1));
        ours.insert(2);
        assert!(ours.merge(0, &all()));
    }
}
