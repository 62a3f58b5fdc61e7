//! How long L1 is believed by a node that may have missed purges.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use crate::model::time::{LONG_AGO, Millis};

pub struct Trust {
    span: Millis,
    /// When this node was last known to have every purge.
    contact: AtomicI64,
    /// When Redis was last found to have lost its log, and the last contact before that. Purges
    /// lost with the log are resent, but only by nodes that are still running.
    lost_at: AtomicI64,
    contact_before_loss: AtomicI64,
}

impl Trust {
    /// A node that is `alone` has no purges to miss.
    pub fn new(span: Millis, alone: bool) -> Self {
        Self {
            span,
            contact: AtomicI64::new(if alone { -LONG_AGO } else { LONG_AGO }),
            lost_at: LONG_AGO.into(),
            contact_before_loss: LONG_AGO.into(),
        }
    }

    pub fn span(&self) -> Millis {
        self.span
    }

    pub fn lag(&self, now: Millis) -> Millis {
        (now - self.contact.load(Relaxed).max(0)).max(0)
    }

    pub(super) fn confirm(&self, at: Millis) {
        self.contact.store(at, Relaxed);
    }

    pub(super) fn log_was_lost(&self, now: Millis) {
        // Entries may still be under the shadow of an earlier loss, which must not be lifted.
        if now - self.lost_at.load(Relaxed) > 2 * self.span {
            self.contact_before_loss.store(self.contact.load(Relaxed), Relaxed);
        }
        self.lost_at.store(now, Relaxed);
    }

    /// Whether an entry that this node got at `obtained` may still be used. `draw` spreads the
    /// ends over the last quarter of the span, so that they are no avalanche.
    pub fn covers(&self, obtained: Millis, draw: u8, now: Millis) -> bool {
        let shadowed = obtained < self.lost_at.load(Relaxed);
        let contact = if shadowed { &self.contact_before_loss } else { &self.contact };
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
    }
}
