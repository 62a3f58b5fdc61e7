//! One budget for the memory that bodies take: in L1, in running fetches, and in the hands of slow
//! readers after L1 has dropped them.
//!
//! A large body carries a permit for as long as any piece of it is alive. What L1 does not hold of
//! those is *outside*, and L1 gives up that much of its room. Nothing ever waits here: a large body
//! that does not fit is refused, and a small one is not counted.
//!
//! Evicting a body frees nothing while a client is reading it. So what is *lent* to clients, in L1
//! or not, also counts against new fetches.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use parking_lot::Mutex;

/// A body up to this size always fits. The limits on calls and connections bound their sum.
pub const SMALL_BODY: usize = 64 * 1024;
/// Larger bodies may have only three quarters of each cap, so they cannot crowd out the rest.
const MEDIUM_BODY: usize = 1 << 20;
/// The cap on what is outside, however small L1 is.
const LEAST_OUTSIDE: usize = 16 << 20;

pub struct Budget {
    max_outside: usize,
    max_fetching: usize,
    /// By [`Use`].
    used: [AtomicUsize; 5],
    /// How many readers each lent body has, by its address.
    readers: Mutex<HashMap<usize, (usize, BufferPermit)>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    /// A body that is being read from an origin.
    Fetching,
    /// A body that is whole, wherever it is.
    Held,
    /// The part of `Held` that is in L1.
    InL1,
    /// The part of `Held` that clients are reading.
    Lent,
    /// Connections' buffers, and copies on their way to or from Redis. L1 makes room for these too,
    /// but they cannot be refused and they refuse nothing.
    Overhead,
}

/// A share of the budget, given back when it is dropped.
pub struct BufferPermit {
    budget: Arc<Budget>,
    kind: Use,
    bytes: usize,
}

impl Budget {
    pub fn new(l1_size: usize, max_fetching: usize) -> Arc<Self> {
        let max_outside = LEAST_OUTSIDE.max(l1_size / 2);
        Arc::new(Self {
            max_outside,
            max_fetching,
            used: Default::default(),
            readers: Mutex::default(),
        })
    }

    fn used(&self, kind: Use) -> usize {
        self.used[kind as usize].load(Relaxed)
    }

    fn bodies_outside(&self) -> usize {
        (self.used(Use::Fetching) + self.used(Use::Held)).saturating_sub(self.used(Use::InL1))
    }

    /// The room that L1 should give up.
    pub fn outside(&self) -> usize {
        self.bodies_outside() + self.used(Use::Overhead)
    }

    /// Counts memory that is in use already, or that cannot be done without.
    pub fn count(self: &Arc<Self>, kind: Use, bytes: usize) -> BufferPermit {
        self.used[kind as usize].fetch_add(bytes, Relaxed);
        BufferPermit { budget: self.clone(), kind, bytes }
    }

    /// Nothing if a body of this size does not fit.
    pub fn try_hold(self: &Arc<Self>, bytes: usize) -> Option<BufferPermit> {
        let mut permit = self.count(Use::Held, 0);
        permit.try_resize(bytes).then_some(permit)
    }

    /// Has `body` count for as long as any piece of it is alive.
    pub fn track(self: &Arc<Self>, body: Bytes) -> Bytes {
        struct Tracked(Bytes, #[expect(dead_code, reason = "it is held")] BufferPermit);

        impl AsRef<[u8]> for Tracked {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }

        if body.len() <= SMALL_BODY {
            return body;
        }
        let permit = self.count(Use::Held, body.len());
        Bytes::from_owner(Tracked(body, permit))
    }

    /// A stored body for one client. It counts once, however many are reading it.
    pub fn lend(self: &Arc<Self>, body: &Bytes) -> Bytes {
        if body.len() <= SMALL_BODY {
            return body.clone();
        }
        let first = || (0, self.count(Use::Lent, body.len()));
        self.readers.lock().entry(body.as_ptr().addr()).or_insert_with(first).0 += 1;
        Bytes::from_owner(Loan { body: body.clone(), budget: self.clone() })
    }
}

struct Loan {
    body: Bytes,
    budget: Arc<Budget>,
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let (mut readers, address) = (self.budget.readers.lock(), self.body.as_ptr().addr());
        match readers.get_mut(&address) {
            Some((count, _)) if *count > 1 => *count -= 1,
            _ => drop(readers.remove(&address)),
        }
    }
}

/// Whether a body of `size` fits under `cap` beside `others`.
fn fits(size: usize, others: usize, cap: usize) -> bool {
    let share = if size > MEDIUM_BODY { cap / 4 * 3 } else { cap };
    // A body that is larger than its share, as `max_body` may allow, can have it while it is idle.
    size <= SMALL_BODY || others + size <= share || size > share && others < cap / 4
}

impl BufferPermit {
    /// Gives false, and stays as it was, if there is no room.
    pub fn try_resize(&mut self, bytes: usize) -> bool {
        let (budget, used) = (&*self.budget, &self.budget.used[self.kind as usize]);
        let Some(extra) = bytes.checked_sub(self.bytes).filter(|extra| *extra > 0) else {
            used.fetch_sub(self.bytes - bytes, Relaxed);
            self.bytes = bytes;
            return true;
        };
        // Taken first and judged after, so that two threads cannot both have the last of it.
        let of_its_kind = used.fetch_add(extra, Relaxed) - self.bytes;
        let fetching =
            if self.kind == Use::Fetching { of_its_kind } else { budget.used(Use::Fetching) };
        let others =
            budget.bodies_outside().saturating_sub(bytes).max(fetching + budget.used(Use::Lent));
        let has_room = fits(bytes, others, budget.max_outside)
            && (self.kind != Use::Fetching || fits(bytes, of_its_kind, budget.max_fetching));
        match has_room {
            true => self.bytes = bytes,
            false => _ = used.fetch_sub(extra, Relaxed),
        }
        has_room
    }
}

impl Drop for BufferPermit {
    fn drop(&mut self) {
        self.budget.used[self.kind as usize].fetch_sub(self.bytes, Relaxed);
    }
}

/// A body that is being put together.
#[derive(Default)]
pub struct Buffer {
    bytes: Vec<u8>,
    permit: Option<BufferPermit>,
}

impl Buffer {
    pub fn as_slice(&self) -> &[u8] {
        &self.bytes
    }

    /// Asks the budget for a body of `size` in all. If that is the final size, it `is_exact`.
    pub fn try_reserve(&mut self, size: usize, is_exact: bool, budget: &Arc<Budget>) -> bool {
        if size > SMALL_BODY {
            let permit = self.permit.get_or_insert_with(|| budget.count(Use::Fetching, 0));
            if !permit.try_resize(size) {
                return false;
            }
        }
        if is_exact {
            self.bytes.reserve_exact(size.saturating_sub(self.bytes.len()));
        }
        true
    }

    /// A copy, so that the body pins none of a connection's buffers.
    pub fn extend(&mut self, chunk: &[u8]) {
        self.bytes.extend_from_slice(chunk);
    }

    pub fn freeze(mut self) -> Bytes {
        self.bytes.shrink_to_fit();
        match &self.permit {
            Some(permit) => permit.budget.track(self.bytes.into()),
            None => self.bytes.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn a_body_counts_until_its_last_piece_is_dropped_but_not_while_l1_has_it() {
        let (budget, mut buffer) = (Budget::new(64 * MIB, 32 * MIB), Buffer::default());
        assert!(buffer.try_reserve(MIB, true, &budget));
        buffer.extend(&vec![0; MIB]);
        assert_eq!(budget.outside(), MIB);
        let (body, in_l1) = (buffer.freeze(), budget.count(Use::InL1, MIB));
        assert_eq!(budget.outside(), 0);
        let piece = body.slice(..1);
        drop((body, in_l1));
        assert_eq!(budget.outside(), MIB);
        drop(piece);
        assert_eq!(budget.outside(), 0);
    }

    #[test]
    fn large_bodies_leave_room_for_medium_ones_and_small_ones_always_fit() {
        let budget = Budget::new(64 * MIB, 32 * MIB);
        let fill = |size| Vec::from_iter(std::iter::from_fn(|| budget.try_hold(size)));
        let (large, medium) = (fill(6 * MIB), fill(MIB));
        assert_eq!((large.len(), medium.len()), (4, 8));
        assert!(budget.try_hold(SMALL_BODY).is_some());
    }

    #[test]
    fn a_body_that_clients_are_reading_counts_once_even_in_l1() {
        let budget = Budget::new(64 * MIB, 32 * MIB);
        let (body, _in_l1) =
            (budget.track(vec![0; 15 * MIB].into()), budget.count(Use::InL1, 15 * MIB));
        let mut loans = vec![budget.lend(&body), budget.lend(&body)];
        assert!(budget.try_hold(9 * MIB).is_some());
        while !loans.is_empty() {
            assert!(budget.try_hold(10 * MIB).is_none());
            loans.pop();
        }
        assert!(budget.try_hold(24 * MIB).is_some());
    }

    #[test]
    fn a_body_over_the_cap_fits_alone() {
        let budget = Budget::new(64 * MIB, 32 * MIB);
        let [mut first, mut second] = [Buffer::default(), Buffer::default()];
        assert!(first.try_reserve(100 * MIB, false, &budget));
        assert!(!second.try_reserve(100 * MIB, false, &budget));
    }
}
