//! An envelope as one node holds it: placed on the node's clock, with its codings and its traffic.

use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use http::HeaderMap;
use prefetch_index::prefetch_index;

use super::heat::HitRate;
use crate::cache::request::CacheRequest;
use crate::model::time::{self, LONG_AGO, Millis};
use crate::model::{Budget, Envelope, Header, KeyParts, Meaning, SMALL_BODY, Terms};
use crate::policy::coding::Coding;
use crate::policy::{negotiation, vary};
use crate::purge::{Marks, Purged, Subject};

/// Measured: moka's own records for a key, and the reference counts of an entry's buffers.
const BOOKKEEPING: usize = 560;
/// The least time between two tries at starting a refresh.
const REFRESH_PAUSE: Millis = 25;
/// Too short a freshness to be worth refreshing ahead of.
const LEAST_SPAN: Millis = 200;
const CACHE_LINE: usize = 64;

/// The body in each coding. An inner `None` is one that cannot be made.
type Codings = [OnceLock<Option<Bytes>>; Coding::ALL.len()];

pub struct Entry {
    pub envelope: Envelope,
    /// The same on every node that has this copy.
    pub id: u64,
    /// The names under which its route, its origin and its URL are purged.
    marks: [u64; 3],
    /// When its age was zero.
    pub born: Millis,
    /// When this node got it, from the origin or from L2.
    pub obtained: Millis,
    /// The body's coding, if clients may be given it in others.
    pub coding: Option<Coding>,
    pub hit_rate: HitRate,
    /// No hard purge up to this tick covers it.
    checked: AtomicU64,
    /// The age at which it stops being fresh, which a soft purge brings forward.
    expiry: AtomicI64,
    next_refresh: AtomicI64,
    codings: OnceLock<Arc<Codings>>,
}

/// Where an envelope stands on this node.
pub struct Placing<'a> {
    pub id: u64,
    /// When its response arrived from the origin.
    pub arrived: Millis,
    pub obtained: Millis,
    /// The tick up to which it is known not to be purged.
    pub checked: u64,
    /// The copy that it replaces.
    pub earlier: Option<&'a Entry>,
}

impl Entry {
    pub fn new(envelope: Envelope, request: &CacheRequest, placing: Placing) -> Self {
        let Subject { route, origin, url, .. } = request.subject(&[]);
        Self::marked(envelope, [route, origin, url], placing)
    }

    fn marked(envelope: Envelope, marks: [u64; 3], placing: Placing) -> Self {
        // After a 304 the body is the same, and so are the codings that were made of it.
        let same_body =
            |earlier: &&Entry| std::ptr::eq(&earlier.envelope.body[..], &envelope.body[..]);
        let codings = placing.earlier.filter(same_body).map(|earlier| earlier.codings.clone());
        Self {
            id: placing.id,
            marks,
            born: placing.arrived - envelope.terms.age_on_arrival,
            obtained: placing.obtained,
            coding: envelope
                .recodable
                .then(|| Coding::named_by(envelope.header(&http::header::CONTENT_ENCODING))),
            hit_rate: HitRate::after(
                placing.earlier.map(|earlier| &earlier.hit_rate),
                placing.obtained,
            ),
            checked: placing.checked.into(),
            expiry: envelope.terms.lifetime.fresh.into(),
            next_refresh: LONG_AGO.into(),
            codings: codings.unwrap_or_default(),
            envelope,
        }
    }

    /// The same copy on other terms.
    pub fn with_terms(&self, terms: Terms) -> Self {
        self.with_envelope(Envelope { terms, ..self.envelope.clone() })
    }

    /// The same head with another body, which took `took` to fetch.
    pub fn with_body(&self, body: Bytes, took: Millis) -> Self {
        let recodable = self.envelope.recodable && !body.is_empty();
        self.with_envelope(Envelope { body, took, recodable, ..self.envelope.clone() })
    }

    fn with_envelope(&self, envelope: Envelope) -> Self {
        let placing = Placing {
            id: self.id,
            arrived: self.arrived(),
            obtained: self.obtained,
            checked: self.checked.load(Relaxed),
            earlier: Some(self),
        };
        let entry = Self::marked(envelope, self.marks, placing);
        if self.is_softly_purged() {
            entry.end_freshness(self.born + self.expiry());
        }
        entry
    }

    /// Asks memory for all that a response is made from. An entry that is seldom used then costs
    /// one wait, and not one for each of its allocations.
    pub fn prefetch(&self) {
        let Envelope { key, headers, body, .. } = &self.envelope;
        // The headers' values follow the key.
        (0..4).for_each(|line| prefetch_index(key, line * CACHE_LINE));
        (0..headers.len()).for_each(|index| prefetch_index(headers, index));
        prefetch_index(body, 0);
        // Plain reads reach the buffers' reference counts, and the rest of the entry itself.
        std::hint::black_box((
            key.is_unique(),
            body.is_unique(),
            self.checked.load(Relaxed),
            self.expiry(),
        ));
    }

    /// Whether a request of its variant would have got this response. See `policy::negotiation`.
    pub fn was_negotiated_for(&self, request: &HeaderMap) -> bool {
        negotiation::serves(&self.envelope.negotiated, |name| self.envelope.header(name), request)
    }

    /// Whether it is the response that a request with these headers would get.
    pub fn answers(&self, request: &HeaderMap) -> bool {
        vary::variant(&self.envelope.vary, request) == self.envelope.variant
            && self.was_negotiated_for(request)
    }

    /// Whether a pin that is refreshed `every` so often can leave it alone for now.
    pub fn is_current_for_pin(&self, every: Millis, now: Millis) -> bool {
        let terms = &self.envelope.terms;
        now - self.arrived() < every && (terms.pinned || terms.meaning != Meaning::Success)
    }

    /// Whether it was stale before it was even asked for, and has no window to be served in.
    pub fn was_never_fresh(&self) -> bool {
        let terms = &self.envelope.terms;
        let age_when_asked = (terms.age_on_arrival - self.envelope.took).max(0);
        terms.lifetime.while_revalidate == 0 && terms.lifetime.fresh <= age_when_asked
    }

    /// Whether a refresh must start now to be in time. The margin allows for a slower fetch than
    /// the last, and for the wait until the next request comes.
    pub fn is_near_expiry(&self, now: Millis) -> bool {
        let span = self.expiry() - self.envelope.terms.age_on_arrival;
        let left = self.born + self.expiry() - now;
        if left > span * 3 / 4 || span < LEAST_SPAN {
            return false;
        }
        left <= self.envelope.took * 5 / 4 + (span / 20).max(2 * self.hit_rate.gap()).max(50)
    }

    pub fn arrived(&self) -> Millis {
        self.born + self.envelope.terms.age_on_arrival
    }

    pub fn expiry(&self) -> Millis {
        self.expiry.load(Relaxed)
    }

    pub fn is_softly_purged(&self) -> bool {
        self.expiry() < self.envelope.terms.lifetime.fresh
    }

    pub fn end_freshness(&self, now: Millis) {
        self.expiry
            .fetch_min((now - self.born).min(self.envelope.terms.lifetime.fresh - 1), Relaxed);
    }

    /// Whole seconds of freshness left, rounded down so that a stale entry's is always negative.
    pub fn ttl(&self, now: Millis) -> i64 {
        (self.expiry() - (now - self.born) - 1).div_euclid(time::SECOND)
    }

    pub fn subject(&self) -> Subject<'_> {
        let [route, origin, url] = self.marks;
        Subject {
            route,
            origin,
            url,
            key: KeyParts::of(&self.envelope.key),
            tags: &self.envelope.tags,
        }
    }

    /// Takes account of any new purges. While there are none, this compares one integer.
    pub fn survives(&self, marks: &Marks, now: Millis) -> bool {
        let (tick, checked) =
            (marks.tick(), self.checked.load(std::sync::atomic::Ordering::Acquire));
        if tick == checked {
            return true;
        }
        match marks.since(checked, &self.subject()) {
            Purged::Yes => return false,
            Purged::Softly => self.end_freshness(now),
            Purged::No => {}
        }
        self.checked.fetch_max(tick, std::sync::atomic::Ordering::Release);
        true
    }

    /// Lets one caller at a time through, so that a busy key does not queue at the flights' lock.
    pub fn claim_refresh(&self, now: Millis) -> bool {
        let due = self.next_refresh.load(Relaxed);
        due <= now
            && self
                .next_refresh
                .compare_exchange(due, now + REFRESH_PAUSE, Relaxed, Relaxed)
                .is_ok()
    }

    /// The body in `coding`: nothing if it has not been made yet, and an inner nothing if it cannot be.
    pub fn body_in(&self, coding: Coding) -> Option<Option<&Bytes>> {
        if self.coding.is_none_or(|stored| stored == coding) {
            return Some(Some(&self.envelope.body));
        }
        self.codings.get()?[coding as usize].get().map(Option::as_ref)
    }

    /// Makes the body in `coding`, unless that has been done. This takes a while.
    pub fn recode(&self, coding: Coding, limit: usize, budget: &Arc<Budget>) {
        let Some(stored) = self.coding else { return };
        self.codings.get_or_init(Arc::default)[coding as usize].get_or_init(|| {
            let plain = match self.body_in(Coding::Identity) {
                Some(known) => known?.clone(),
                None => stored.decode(&self.envelope.body, limit)?.into(),
            };
            coding.encode(&plain).ok().map(|coded| budget.track(coded.into_boxed_slice().into()))
        });
    }

    fn recoded_bodies(&self) -> impl Iterator<Item = &Bytes> {
        self.codings
            .get()
            .into_iter()
            .flat_map(|all| all.iter().filter_map(|body| body.get()?.as_ref()))
    }

    /// The part of its weight that the budget tracks.
    pub fn large_bytes(&self) -> usize {
        let sizes = self.recoded_bodies().chain([&self.envelope.body]).map(Bytes::len);
        sizes.filter(|&size| size > SMALL_BODY).sum()
    }

    /// All the memory that it takes.
    pub fn weight(&self) -> usize {
        let Envelope { key, headers, body, tags, negotiated, .. } = &self.envelope;
        let head: usize = headers.iter().map(|(_, value)| size_of::<Header>() + value.len()).sum();
        let tags: usize = tags.iter().map(|tag| size_of::<Bytes>() + allocated(tag.len())).sum();
        let codings = self.codings.get().map_or(0, |_| size_of::<Codings>())
            + self.recoded_bodies().map(|body| allocated(body.len())).sum::<usize>();
        BOOKKEEPING
            + size_of::<Self>()
            + allocated(key.len() + head)
            + allocated(body.len())
            + allocated(negotiated.values.len())
            + tags
            + codings
    }
}

/// The allocator rounds a size up to one of four steps between powers of two.
fn allocated(size: usize) -> usize {
    size.next_multiple_of((size.next_power_of_two() / 8).max(16))
}
