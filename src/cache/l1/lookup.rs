//! Finding a request's entry in L1, and the one judgement of whether an entry may be served.

use std::sync::Arc;

use bytes::Bytes;

use super::entry::Entry;
use super::heat::HotKeys;
use super::pinned::PinnedKeys;
use super::store::{Slot, Slots};
use crate::cache::request::CacheRequest;
use crate::config::Config;
use crate::fleet::Fleet;
use crate::model::time::{self, Millis};
use crate::model::{Budget, Forward, Meaning, Variant, Vary};
use crate::policy::freshness::{self, Age, Strategy, Usability};
use crate::policy::storage::ResponseFacts;
use crate::policy::{negotiation, vary};

/// What is known so far about where a request's response is.
#[derive(Clone)]
pub struct Lookup {
    pub vary: Vary,
    pub variant: Variant,
    /// If another entry of this variant does not serve the request, how it was negotiated.
    negotiated_by: u8,
    /// A copy that this caller may use, at least to revalidate.
    pub prior: Option<Arc<Entry>>,
    /// The id of a copy that has been looked at, usable or not.
    pub seen: Option<u64>,
    pub why: Forward,
}

impl Lookup {
    fn new(vary: Vary, request: &CacheRequest) -> Self {
        let why = if vary.names().is_empty() { Forward::UriMiss } else { Forward::VaryMiss };
        let variant = vary::variant(&vary, &request.headers);
        Self { vary, variant, negotiated_by: 0, prior: None, seen: None, why }
    }

    /// Where the request's entry belongs among those of its key.
    pub fn place(&self, request: &CacheRequest) -> Variant {
        match self.negotiated_by {
            0 => self.variant,
            flags => negotiation::own_place(self.variant, flags, &request.headers),
        }
    }

    /// Starts again, now that the key is known to vary on other headers.
    pub fn regroup(&mut self, vary: Vary, request: &CacheRequest) {
        *self = Self { seen: self.seen, ..Self::new(vary, request) };
    }

    /// Whether `entry` is the response to `request`. If it is not, it shows where to look.
    pub fn accepts(&mut self, entry: &Entry, request: &CacheRequest) -> bool {
        if entry.envelope.vary != self.vary {
            self.regroup(entry.envelope.vary.clone(), request);
        }
        if entry.envelope.variant != self.variant {
            return false;
        }
        let is_for_us = entry.was_negotiated_for(&request.headers);
        if !is_for_us {
            self.step_aside(entry);
        }
        is_for_us
    }

    fn step_aside(&mut self, entry: &Entry) {
        self.negotiated_by |= entry.envelope.negotiated.flags;
        if self.prior.is_none() {
            self.why = Forward::VaryMiss;
        }
    }

    /// Takes note of an entry that it [accepts](Self::accepts).
    pub fn consider(&mut self, entry: Arc<Entry>, usability: Usability) {
        self.seen = Some(entry.id);
        self.prior = (usability < Usability::Gone).then_some(entry);
        self.why = if self.prior.is_some() { Forward::Stale } else { Forward::UriMiss };
    }

    /// The tags that a fetch's result is likely to have.
    pub fn likely_tags(&self, request: &CacheRequest) -> Vec<Bytes> {
        self.prior
            .as_ref()
            .map_or_else(|| request.route_tags(), |prior| prior.envelope.tags.to_vec())
    }
}

pub struct L1 {
    pub store: Slots,
    pub hot_keys: HotKeys,
    pub pinned: PinnedKeys,
    fleet: Arc<Fleet>,
}

impl L1 {
    pub fn new(config: &Config, budget: Arc<Budget>, fleet: Arc<Fleet>) -> Self {
        Self {
            store: Slots::new(config.l1.max_size.as_u64(), config.threads(), budget),
            hot_keys: HotKeys::new(&config.hot_keys),
            pinned: PinnedKeys::default(),
            fleet,
        }
    }

    /// Counts as a request for the key.
    pub fn find(&self, request: &CacheRequest, now: Millis) -> (Lookup, Usability) {
        self.choose(request, self.store.get_for_hit(request.key.as_bytes()), now)
    }

    /// A second look for the same request.
    pub fn peek(&self, request: &CacheRequest, now: Millis) -> (Lookup, Usability) {
        self.choose(request, self.store.peek(request.key.as_bytes()), now)
    }

    fn choose(
        &self,
        request: &CacheRequest,
        slot: Option<Slot>,
        now: Millis,
    ) -> (Lookup, Usability) {
        let entries = slot.as_ref().map_or(&[][..], Slot::entries);
        let vary = entries.first().map(|entry| entry.envelope.vary.clone());
        let (mut lookup, mut best) =
            (Lookup::new(vary.unwrap_or_default(), request), Usability::Gone);
        let is_cut_off =
            request.rules().stale.strategy == Strategy::Mutex && self.fleet.is_cut_off(now);
        for entry in entries {
            let envelope = &entry.envelope;
            if envelope.variant != lookup.variant {
                continue;
            }
            if !entry.was_negotiated_for(&request.headers) {
                if envelope.place == envelope.variant && self.is_valid(entry, now) {
                    lookup.step_aside(entry);
                }
                continue;
            }
            let Some(entry) = self.on_current_terms(entry.clone(), request, now) else { continue };
            let usability = if is_cut_off {
                Usability::Gone
            } else {
                self.usability(&entry, request, now, now)
            };
            // Of equals the last wins, which is the newest.
            if usability <= best {
                best = usability;
                lookup.consider(entry, usability);
            }
        }
        // A refresh should replace the copy that is in use, wherever that is.
        if let Some(Entry { envelope, .. }) = lookup.prior.as_deref() {
            lookup.negotiated_by =
                if envelope.place == envelope.variant { 0 } else { envelope.negotiated.flags };
        }
        (lookup, best)
    }

    /// What `entry` is good for, for `request`. It counts as fresh if it was so at `asked`, so that
    /// a request which has waited for a fetch can use it however short its lifetime.
    pub fn usability(
        &self,
        entry: &Entry,
        request: &CacheRequest,
        asked: Millis,
        now: Millis,
    ) -> Usability {
        match self.is_valid(entry, now) {
            true => usability_if_valid(entry, request, asked, now),
            false => Usability::Gone,
        }
    }

    /// Whether `entry` may be served to `request` in place of an error.
    pub fn can_stand_in(&self, entry: &Entry, request: &CacheRequest, now: Millis) -> bool {
        entry.envelope.terms.meaning != Meaning::Failure
            && self.usability(entry, request, now, now) <= Usability::StaleIfError
    }

    /// Whether no purge covers `entry`, and none can have been missed.
    pub fn is_valid(&self, entry: &Entry, now: Millis) -> bool {
        entry.survives(&self.fleet.marks, now)
            && self.fleet.trust.covers(entry.obtained, entry.id as u8, now)
    }

    /// Counts a request that `entry` answers, and says whether its key is hot.
    pub fn count_hit(&self, entry: &Entry, now: Millis) -> bool {
        self.hot_keys.count(&entry.envelope.key, &entry.hit_rate, now)
    }

    /// Works an entry's lifetime out again if a reload or an unpinning has changed its rules.
    pub fn on_current_terms(
        &self,
        entry: Arc<Entry>,
        request: &CacheRequest,
        now: Millis,
    ) -> Option<Arc<Entry>> {
        let (envelope, rules) = (&entry.envelope, request.rules());
        let pinned = envelope.terms.pinned && self.pinned.contains(&envelope.key);
        if envelope.terms.rules == rules.id && envelope.terms.pinned == pinned {
            return Some(entry);
        }
        let (headers, age) = (envelope.header_map(), envelope.terms.age_on_arrival);
        let response = ResponseFacts {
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
        let Ok(terms) = rules.lifetime_terms(&response) else {
            self.store.remove(&entry);
            return None;
        };
        let entry = Arc::new(entry.with_terms(terms));
        self.insert(&entry, request, now);
        Some(entry)
    }

    pub fn remove_answers_to(&self, request: &CacheRequest) {
        let Some(slot) = self.store.peek(request.key.as_bytes()) else { return };
        for entry in slot.entries().iter().filter(|entry| entry.answers(&request.headers)) {
            self.store.remove(entry);
        }
    }

    pub fn insert(&self, entry: &Arc<Entry>, request: &CacheRequest, now: Millis) {
        if self.is_valid(entry, now) {
            self.store
                .put(entry, request.route.settings.max_variants, |rival| self.is_valid(rival, now));
        }
    }
}

/// [`L1::usability`], for an entry that no purge can concern.
pub fn usability_if_valid(
    entry: &Entry,
    request: &CacheRequest,
    asked: Millis,
    now: Millis,
) -> Usability {
    if entry.envelope.terms.audience < request.caller.needs {
        return Usability::Gone;
    }
    let at = if entry.is_softly_purged() { now } else { asked };
    freshness::usability(&entry.envelope.terms.lifetime, entry.expiry(), at - entry.born)
}
