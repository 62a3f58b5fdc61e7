//! Events that other nodes may not have, kept until they can be sent or sent again.

use std::collections::{HashSet, VecDeque};

use crate::model::time::Millis;
use crate::model::{Event, Target};

/// Beyond this, one purge of everything stands for them all.
const CAPACITY: usize = 100_000;

const EVERYTHING: [Event; 2] =
    [Event::Purge { target: Target::everything(), soft: false }, Event::Changed];

#[derive(Default)]
pub struct Outbox {
    unsent: HashSet<Event>,
    /// In the log, but not acknowledged by every node. Resent only if the log is lost.
    unacknowledged: VecDeque<(Millis, Event)>,
}

impl Outbox {
    pub fn unsent_count(&self) -> usize {
        self.unsent.len()
    }

    pub fn add_unsent(&mut self, events: impl IntoIterator<Item = Event>) {
        if self.unsent.contains(&EVERYTHING[0]) {
            // Guards are reconciled after any outage, so this covers their events too.
            return;
        }
        self.unsent.extend(events);
        if self.unsent.len() > CAPACITY {
            self.unsent = EVERYTHING.into();
        }
    }

    /// Removes up to `limit` events. They must be added again if sending them fails.
    pub fn take_unsent(&mut self, limit: usize) -> Vec<Event> {
        self.unsent.extract_if(|_| true).take(limit).collect()
    }

    /// After `remembered`, a node that missed them no longer trusts its L1 anyway.
    pub fn add_unacknowledged(&mut self, events: &[Event], now: Millis, remembered: Millis) {
        while self.unacknowledged.pop_front_if(|(at, _)| now - *at > remembered).is_some() {}
        self.unacknowledged.extend(events.iter().map(|&event| (now, event)));
        if self.unacknowledged.len() > CAPACITY {
            self.unacknowledged = EVERYTHING.map(|event| (now, event)).into();
        }
    }

    pub fn resend_unacknowledged(&mut self, now: Millis, remembered: Millis) {
        let recent = std::mem::take(&mut self.unacknowledged).into_iter();
        self.add_unsent(recent.filter(|(at, _)| now - at <= remembered).map(|(_, event)| event));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_overflow_becomes_a_purge_of_everything() {
        let mut outbox = Outbox::default();
        let purge = |n: usize| Event::Purge { target: Target::Wide(n as u64 + 1), soft: false };
        outbox.add_unsent((0..CAPACITY).map(purge));
        assert_eq!(outbox.unsent_count(), CAPACITY);
        outbox.add_unsent([purge(CAPACITY)]);
        assert_eq!(HashSet::from_iter(outbox.take_unsent(10)), HashSet::from(EVERYTHING));
    }
}
