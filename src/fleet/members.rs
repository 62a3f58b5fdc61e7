//! Who is in the fleet. Each node remembers for itself, since Redis may lose its list.

use std::collections::BTreeMap;

use crate::model::time::{Millis, SECOND};
use crate::store::Member;

/// A node that has been silent for longer has vanished, and nobody waits for it.
pub const LIVE_FOR: Millis = 3 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Node {
    pub id: u64,
    pub live: bool,
}

/// When each node was last heard from.
#[derive(Default)]
pub struct Roster(BTreeMap<u64, Millis>);

impl Roster {
    /// A vanished node counts for `remembered`: until then it may be serving from its L1.
    pub fn update(&mut self, reported: &[Member], now: Millis, remembered: Millis) {
        for member in reported {
            match member.silent_for {
                Some(silence) => self.0.insert(member.id, now - silence),
                None => self.0.remove(&member.id),
            };
        }
        self.0.retain(|_, heard| now - *heard < remembered.max(LIVE_FOR));
    }

    pub fn nodes(&self, me: u64, now: Millis) -> Vec<Node> {
        let others = self.0.iter().filter(|&(&id, _)| id != me);
        let others = others.map(|(&id, heard)| Node { id, live: now - heard < LIVE_FOR });
        std::iter::once(Node { id: me, live: true }).chain(others).collect()
    }
}
