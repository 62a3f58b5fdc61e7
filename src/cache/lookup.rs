//! Finding a request's entry in L1, and the one judgement of whether an entry may be served.

use std::sync::Arc;

use super::entry::Entry;
use super::l1::Slot;
use super::notes::Kind;
use super::respond::{self, Answer};
use super::{CacheRequest, Engine, Route};
use crate::model::time::{self, Millis};
use crate::model::{Forward, Outcome, Tier, Variant, Vary};
use crate::policy::freshness::{self, Age, Strategy, Usability};
use crate::policy::storage::ResponseFacts;
use crate::policy::{forwarding, vary};

/// Too short a freshness to be worth refreshing ahead of.
const LEAST_SPAN: Millis = 200;
/// moka evicts only every few dozen inserts, which for larger entries would be far too much memory.
const SETTLED_AT_ONCE: usize = 64 * 1024;

/// What is known so far about where a request's response is.
#[derive(Clone)]
pub struct Lookup {
    pub(super) vary: Vary,
    pub(super) variant: Variant,
    /// A copy that this caller may use, at least to revalidate.
    pub(super) prior: Option<Arc<Entry>>,
    /// The id of a copy that has been looked at, usable or not.
    pub(super) seen: Option<u64>,
    pub(super) why: Forward,
}

impl Lookup {
    fn varying(vary: Vary, ask: &CacheRequest) -> Self {
        let why = if vary.names().is_empty() { Forward::UriMiss } else { Forward::VaryMiss };
        Self { variant: vary::variant(&vary, &ask.headers), vary, prior: None, seen: None, why }
    }

    /// Starts again, now that the key is known to vary on other headers.
    pub(super) fn regroup(&mut self, vary: Vary, ask: &CacheRequest) {
        *self = Self { seen: self.seen, ..Self::varying(vary, ask) };
    }

    /// Takes note of an entry for the right variant.
    pub(super) fn consider(&mut self, entry: Arc<Entry>, usability: Usability) {
        self.seen = Some(entry.id);
        self.prior = (usability < Usability::Gone).then_some(entry);
        self.why = if self.prior.is_some() { Forward::Stale } else { Forward::UriMiss };
    }
}

impl Engine {
    /// Answers from L1 without waiting, if that is possible. `now` is when the request came.
    pub fn hit(self: &Arc<Self>, ask: &CacheRequest, now: Millis) -> Result<Answer, Lookup> {
        let (search, usability) = self.look(ask, self.l1.get_for_hit(ask.key.as_bytes()), now);
        let answer = self.serve_as_is(ask, &search, usability, now).and_then(|entry| {
            let outcome = Outcome::Hit { tier: Tier::L1, ttl: entry.ttl(now) };
            respond::from_entry(entry, ask, outcome, now).ok()
        });
        answer.ok_or(search)
    }

    pub(super) fn look(
        &self,
        ask: &CacheRequest,
        slot: Option<Slot>,
        now: Millis,
    ) -> (Lookup, Usability) {
        let vary = slot.as_ref().map(|slot| slot.entries()[0].envelope.vary.clone());
        let mut search = Lookup::varying(vary.unwrap_or_default(), ask);
        let is_ours = |entry: &Arc<Entry>| entry.envelope.variant == search.variant;
        let entry = match slot {
            Some(Slot::One(entry)) => Some(entry).filter(is_ours),
            Some(Slot::Many(entries)) => entries.iter().find(|entry| is_ours(entry)).cloned(),
            None => None,
        };
        let Some(entry) = entry.and_then(|entry| self.on_current_terms(entry, ask, now)) else {
            return (search, Usability::Gone);
        };
        let cut_off = ask.rules().stale.strategy == Strategy::Mutex && self.fleet.is_cut_off(now);
        let usability =
            if cut_off { Usability::Gone } else { self.usability(&entry, ask, now, now) };
        search.consider(entry, usability);
        (search, usability)
    }

    /// What `entry` is good for, for `ask`. It counts as fresh if it was so at `asked`, so that a
    /// request which has waited for a fetch can use it however short its lifetime.
    pub(super) fn usability(
        &self,
        entry: &Entry,
        ask: &CacheRequest,
        asked: Millis,
        now: Millis,
    ) -> Usability {
        if self.is_valid(entry, now) {
            usability_if_valid(entry, ask, asked, now)
        } else {
            Usability::Gone
        }
    }

    /// Whether no purge covers `entry`, and none can have been missed.
    pub(super) fn is_valid(&self, entry: &Entry, now: Millis) -> bool {
        entry.survives(&self.fleet.marks, now)
            && self.fleet.trust.covers(entry.obtained, entry.id as u8, now)
    }

    /// The entry that a client gets without waiting, if any. Starts its refresh if one is due.
    pub(super) fn serve_as_is<'s>(
        self: &Arc<Self>,
        ask: &CacheRequest,
        search: &'s Lookup,
        usability: Usability,
        now: Millis,
    ) -> Option<&'s Arc<Entry>> {
        let entry = search.prior.as_ref().filter(|_| usability <= Usability::Stale)?;
        let hot = self.hot_keys.count(entry, now);
        if usability == Usability::Fresh && !(hot && is_near_expiry(entry, now)) {
            return Some(entry);
        }
        let note =
            self.notes.active(ask, search.variant, &self.fleet.marks, now).map(|note| note.kind);
        // With no refresh to come, stale would be served for the whole of its window.
        if forwarding::forbids_storing(&ask.headers) || matches!(note, Some(Kind::Unshared { .. }))
        {
            return (usability == Usability::Fresh).then_some(entry);
        }
        if note.is_none() && entry.claim_refresh(now) {
            self.refresh(ask, search, usability);
        }
        Some(entry)
    }

    /// Works an entry's lifetime out again if a reload or an unpinning has changed its rules.
    pub(super) fn on_current_terms(
        &self,
        entry: Arc<Entry>,
        ask: &CacheRequest,
        now: Millis,
    ) -> Option<Arc<Entry>> {
        let (envelope, route, rules) = (&entry.envelope, &*ask.route, ask.rules());
        let pinned = envelope.terms.pinned && self.pins.covers(&envelope.key);
        if envelope.terms.rules == rules.id && envelope.terms.pinned == pinned {
            return Some(entry);
        }
        let (headers, age) = (envelope.header_map(), envelope.terms.age_on_arrival);
        let reply = ResponseFacts {
            status: envelope.status,
            headers: &headers,
            directives: &rules.directives(&headers),
            meaning: envelope.terms.meaning,
            age: Age { claimed: age, corrected: age },
            received: time::unix_now() - (now - entry.arrived()),
            heat: self.hot_keys.heat(Some(&entry.hit_rate), 0),
            pinned,
            draw: fastrand::f64(),
        };
        let Ok(terms) = rules.lifetime_terms(&reply) else {
            self.l1.remove(&entry);
            return None;
        };
        let entry = Arc::new(entry.with_terms(terms, route));
        self.keep_in_l1(&entry, route, now);
        Some(entry)
    }

    pub(super) fn keep_in_l1(&self, entry: &Arc<Entry>, route: &Route, now: Millis) {
        if self.is_valid(entry, now) {
            self.l1.put(entry, route.settings.max_variants, |rival| self.is_valid(rival, now));
        }
        if entry.envelope.body.len() >= SETTLED_AT_ONCE {
            self.l1.make_room_for(self.buffers.footprint());
        }
    }
}

/// [`Engine::usability`], for an entry that no purge can concern.
pub(super) fn usability_if_valid(
    entry: &Entry,
    ask: &CacheRequest,
    asked: Millis,
    now: Millis,
) -> Usability {
    if entry.envelope.terms.audience < ask.caller.needs {
        return Usability::Gone;
    }
    let at = if entry.is_softly_purged() { now } else { asked };
    freshness::usability(&entry.envelope.terms.lifetime, entry.expiry(), at - entry.born)
}

/// Whether a refresh must start now to land in time: the margin allows for a slower fetch than the
/// last, and for the wait until the next request comes.
fn is_near_expiry(entry: &Entry, now: Millis) -> bool {
    let span = entry.expiry() - entry.envelope.terms.age_on_arrival;
    let left = entry.born + entry.expiry() - now;
    if left > span * 3 / 4 || span < LEAST_SPAN {
        return false;
    }
    left <= entry.envelope.took * 5 / 4 + (span / 20).max(2 * entry.hit_rate.gap()).max(50)
}
