//! The client's side of a miss: joining flights until one lands with something that it may have.

use std::pin::{Pin, pin};
use std::sync::Arc;

use tokio::sync::oneshot;

use super::ask::Purpose;
use super::entry::Entry;
use super::flight::{Joined, Landing, Source};
use super::job::{Conclusion, Job, Manner};
use super::lookup::usability_if_valid;
use super::notes::{Kind, Note};
use super::rescue::Failure;
use super::respond::{Answer, Served};
use super::{CacheRequest, Engine, Lookup};
use crate::model::time::{self, Millis};
use crate::model::{Error, Forward, Meaning, Outcome, Reason, Tier};
use crate::policy::freshness::Usability;
use crate::policy::{directives, forwarding, vary};
use crate::store;

/// A request that has been passed over by this many flights fetches for itself.
const MAX_FLIGHTS: usize = 6;

/// When a request came, in time and in purges.
#[derive(Clone, Copy)]
struct Arrival {
    at: Millis,
    tick: u64,
}

impl Engine {
    /// Answers a GET or HEAD that [`Self::hit`] could not.
    pub async fn miss(self: Arc<Self>, ask: Arc<CacheRequest>, mut search: Lookup) -> Answer {
        let found = within_wait_timeout(&ask, pin!(self.find(&ask, &mut search))).await;
        let served = found.unwrap_or_else(|failure| self.rescue(&ask, search, failure));
        self.deliver(&ask, served).await
    }

    /// For the gateway's own requests, which have no client to shape a response for.
    pub(super) async fn fetch_own(self: &Arc<Self>, ask: CacheRequest) -> Result<Served, Error> {
        let (mut search, _) = self.look(&ask, self.l1.get(ask.key.as_bytes()), time::now());
        self.find(&Arc::new(ask), &mut search).await.map_err(|failure| failure.error)
    }

    async fn find(
        self: &Arc<Self>,
        ask: &Arc<CacheRequest>,
        search: &mut Lookup,
    ) -> Result<Served, Failure> {
        let arrival = Arrival { at: time::now(), tick: self.fleet.marks.tick() };
        if let Some(entry) = search.prior.clone() {
            // It may be good as it is, and have lacked only a coding.
            if let Some(served) = self.take(ask, search, entry, Source::L1, arrival) {
                return Ok(served);
            }
        }
        if directives::has(&ask.headers, "only-if-cached") {
            return self.only_if_cached(ask, search, arrival).await;
        }
        if forwarding::forbids_storing(&ask.headers) {
            let relayed = Box::pin(self.try_relay(ask, None, Forward::Request, Reason::Request));
            return relayed.await.map(Served::Answer).map_err(Failure::served);
        }
        for _ in 0..MAX_FLIGHTS {
            let now = time::now();
            match self.notes.active(ask, search.variant, &self.fleet.marks, now) {
                Some(note @ Note { kind: Kind::Failed { .. }, .. }) => {
                    return Err(backing_off(&note, now).into());
                }
                Some(_) => break,
                // Nobody may share a fetch of something that must be confirmed for each request.
                None if search.prior.as_ref().is_some_and(|prior| was_never_fresh(prior)) => break,
                None => {}
            }
            let Joined { flight, own } = self.join(ask, search);
            if let Some(Ok(own)) = futures_util::future::OptionFuture::from(own).await {
                return own;
            }
            match flight.landing().await {
                Landing::Entry { entry, source } => {
                    if let Some(served) = self.take(ask, search, entry.clone(), *source, arrival) {
                        return Ok(served);
                    }
                }
                Landing::Varies(vary) => search.regroup(vary.clone(), ask),
                Landing::Unshared(note) if note.concerns(ask) => break,
                Landing::Failed { error, needs, reply } if ask.caller.needs >= *needs => {
                    return Err(shared_failure(ask, search.why, *error, reply.as_ref()));
                }
                Landing::Unshared(_) | Landing::Failed { .. } | Landing::Nothing => {}
            }
        }
        Box::pin(self.fetch_alone(ask, search)).await
    }

    /// Serves `entry` if it will do for `ask`, and otherwise notes what it shows.
    fn take(
        self: &Arc<Self>,
        ask: &CacheRequest,
        search: &mut Lookup,
        entry: Arc<Entry>,
        source: Source,
        arrival: Arrival,
    ) -> Option<Served> {
        let (envelope, now) = (&entry.envelope, time::now());
        let why = search.why;
        if envelope.vary != search.vary {
            search.regroup(envelope.vary.clone(), ask);
        }
        if envelope.variant != search.variant {
            return None;
        }
        let usability = match source {
            // A fetch that began after the request did is as new as the request can ask for. This
            // is what ends the wait when a key is purged without pause.
            Source::Origin { tick, sent }
                if tick >= arrival.tick && sent >= arrival.at && !self.is_valid(&entry, now) =>
            {
                usability_if_valid(&entry, ask, arrival.at.max(sent), now)
            }
            Source::Origin { sent, .. } => self.usability(&entry, ask, arrival.at.max(sent), now),
            _ => self.usability(&entry, ask, now, now),
        };
        search.consider(entry.clone(), usability);
        let will_do = match ask.purpose {
            Purpose::Client => self.serve_as_is(ask, search, usability, now).is_some(),
            _ if usability != Usability::Fresh => false,
            Purpose::Refresh | Purpose::Warm { refresh: false } => true,
            Purpose::Warm { refresh: true } => {
                !matches!(source, Source::L1) && entry.arrived() >= arrival.at
            }
            Purpose::Pin { every } => is_pinned_and_current(&entry, every, now),
        };
        let outcome = match source {
            _ if !will_do => return None,
            Source::L1 => Outcome::Hit { tier: Tier::L1, ttl: entry.ttl(now) },
            Source::L2 => Outcome::Hit { tier: Tier::L2, ttl: entry.ttl(now) },
            Source::OtherNode | Source::Origin { .. } => {
                entry.hit_rate.count_miss(true);
                Outcome::Collapsed(why)
            }
        };
        Some(Served::entry(entry, outcome))
    }

    async fn only_if_cached(
        self: &Arc<Self>,
        ask: &CacheRequest,
        search: &mut Lookup,
        arrival: Arrival,
    ) -> Result<Served, Failure> {
        let entry = Box::pin(self.peek_l2(ask, search)).await.entry;
        let served = entry.and_then(|entry| self.take(ask, search, entry, Source::L2, arrival));
        served.ok_or(Error::NotCached.into())
    }

    /// Fetches with no flight and no lease. If the reply can be stored after all, L1 gets it.
    async fn fetch_alone(
        self: &Arc<Self>,
        ask: &Arc<CacheRequest>,
        search: &Lookup,
    ) -> Result<Served, Failure> {
        let (client, mut own) = oneshot::channel();
        let mut job = Job::new(
            ask.clone(),
            search.clone(),
            Some(client),
            self.fleet.marks.now(),
            store::random(),
        );
        if job.search.prior.is_none() && ask.purpose == Purpose::Client {
            job.manner = Manner::AsAsked;
        }
        let engine = self.clone();
        let mut fill = Box::pin(async move {
            let conclusion = engine.fill(&mut job).await;
            // Requests that go alone do not back each other off: the breaker is there for them.
            if !matches!(conclusion, Conclusion::Failed { .. }) {
                engine.take_note(&job, &conclusion);
            }
        });
        if ask.route.settings.wait_timeout.is_some() {
            // The wait may be given up, and the fetch must then go on.
            self.tasks.spawn(fill);
            return own.await.unwrap_or(Err(Error::OriginBroke.into()));
        }
        tokio::select! {
            biased;
            () = &mut fill => own.try_recv().unwrap_or(Err(Error::OriginBroke.into())),
            // The client has been given the start of a slow body, and the rest is still to come.
            Ok(own) = &mut own => {
                self.tasks.spawn(fill);
                own
            }
        }
    }
}

/// `wait` comes pinned, since a future that is passed by value is stored twice.
pub(super) async fn within_wait_timeout<T, Reply>(
    ask: &CacheRequest,
    wait: Pin<&mut impl Future<Output = Result<T, Failure<Reply>>>>,
) -> Result<T, Failure<Reply>> {
    match ask.route.settings.wait_timeout.filter(|_| ask.is_read()) {
        None => wait.await,
        Some(limit) => Box::pin(tokio::time::timeout(limit, wait))
            .await
            .unwrap_or(Err(Error::WaitTimeout.into())),
    }
}

pub(super) fn backing_off(note: &Note, now: Millis) -> Error {
    Error::BackingOff { retry_after: time::retry_seconds(note.until() - now) }
}

/// Whether a pin's timer can leave `entry` alone for now.
pub(super) fn is_pinned_and_current(entry: &Entry, every: Millis, now: Millis) -> bool {
    let terms = &entry.envelope.terms;
    now - entry.arrived() < every && (terms.pinned || terms.meaning != Meaning::Success)
}

/// Whether it was stale before it was even asked for, and has no window to be served in.
fn was_never_fresh(entry: &Entry) -> bool {
    let terms = &entry.envelope.terms;
    let age_when_asked = (terms.age_on_arrival - entry.envelope.took).max(0);
    terms.lifetime.while_revalidate == 0 && terms.lifetime.fresh <= age_when_asked
}

fn shared_failure(
    ask: &CacheRequest,
    why: Forward,
    error: Error,
    reply: Option<&Arc<Entry>>,
) -> Failure {
    let is_for_us = |reply: &&Arc<Entry>| {
        let envelope = &reply.envelope;
        envelope.terms.audience >= ask.caller.needs
            && vary::variant(&envelope.vary, &ask.headers) == envelope.variant
    };
    let outcome = Outcome::Failed { why: Some(why), error };
    let reply =
        reply.filter(is_for_us).map(|reply| Box::new(Served::entry(reply.clone(), outcome)));
    Failure { error, reply }
}
