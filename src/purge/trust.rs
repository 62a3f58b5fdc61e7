//! How long L1 is believed by a node that may have missed purges.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use crate::model::time::{LONG_AGO, Millis};

pub struct Trust {
    span: Millis,
    /// When this node was last known to have every purge.
    contact: AtomicI64,
    /// The last two times that Redis was found to have lost its log, the earlier first. Purges lost
    /// with it are resent only by nodes that are still running, so later contact proves nothing
    /// about the entries from before.
    losses: [Loss; 2],
}

struct Loss {
    at: AtomicI64,
    last_contact: AtomicI64,
}

impl Trust {
    /// A node that is `alone` has no purges to miss.
    pub fn new(span: Millis, alone: bool) -> Self {
        Self {
            span,
            contact: AtomicI64::new(if alone { -LONG_AGO } else { LONG_AGO }),
            losses: [(); 2].map(|()| Loss { at: LONG_AGO.into(), last_contact: LONG_AGO.into() }),
        }
    }

    pub fn span(&self) -> Millis {
        self.span
    }

    pub fn lag(&self, now: Millis) -> Millis {
        (now - self.contact.load(Relaxed).max(0)).max(0)
    }

    pub fn confirm(&self, at: Millis) {
        self.contact.store(at, Relaxed);
    }

    pub fn log_was_lost(&self, now: Millis) {
        let [earlier, latest] = &self.losses;
        // Only two losses are kept. Entries that the dropped one made suspect must stay suspect.
        if now - earlier.at.load(Relaxed) > 2 * self.span {
            earlier.last_contact.store(latest.last_contact.load(Relaxed), Relaxed);
        }
        earlier.at.store(latest.at.load(Relaxed), Relaxed);
        latest.last_contact.store(self.contact.load(Relaxed), Relaxed);
        latest.at.store(now, Relaxed);
    }

    /// Whether an entry that this node got at `obtained` may still be used. `draw` spreads the
    /// deadlines over the last quarter of the span, so that entries do not all expire at once.
    pub fn covers(&self, obtained: Millis, draw: u8, now: Millis) -> bool {
        let loss = self.losses.iter().find(|loss| obtained < loss.at.load(Relaxed));
        let contact = loss.map_or(&self.contact, |loss| &loss.last_contact);
        now - contact.load(Relaxed).max(obtained)
            < self.span - self.span * Millis::from(draw) / 1024
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn trust_runs_from_the_later_of_contact_and_fetch() {
        let trust = Trust::new(1000, false);
        trust.confirm(500);
        assert!(trust.covers(0, 0, 1499) && !trust.covers(0, 0, 1500));
        assert!(trust.covers(900, 0, 1899) && !trust.covers(900, 0, 1900));
        assert!(trust.covers(0, 255, 1250) && !trust.covers(0, 255, 1260));
        assert!(Trust::new(1000, true).covers(0, 255, 1 << 50));
    }

    #[test]
    fn contact_after_a_loss_does_not_vouch_for_older_entries() {
        let trust = Trust::new(1000, false);
        trust.confirm(500);
        trust.log_was_lost(600);
        trust.confirm(1400);
        assert!(trust.covers(0, 0, 1499) && !trust.covers(0, 0, 1500));
        assert!(trust.covers(700, 0, 2000));
        trust.confirm(2000);
        trust.log_was_lost(2100);
        assert!(trust.covers(700, 0, 2999) && !trust.covers(0, 0, 2100));
    }
}
