//! The cache: answering a read from L1, L2 or the origin.
//!
//! [`Cache::hit`] looks in `l1`, and most requests end there. [`Cache::miss`] has the request wait
//! (`flight::waiter`) for one fetch (`fetch::run`), which reads `l2` or takes its lease, calls the
//! origin, judges the response (`fetch::storability`) and makes an entry of it (`fetch::commit`).
//! `respond` shapes whatever the request was given for its client.

mod fetch;
mod flight;
mod l1;
mod l2;
mod request;
mod rescue;
mod respond;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

pub use fetch::Upstream;
pub use flight::markers::{Marker, MarkerKind};
pub use l1::{Entry, L1, Lookup};
pub use request::{CacheRequest, Head, Kind, Purpose};
pub use rescue::{fallback, within_wait_timeout};
pub use respond::{Answer, Served};

use crate::config::Config;
use crate::model::time::{Clock, Millis};
use crate::model::{Error, Offload, Outcome, Reason, Tier};
use crate::origin::Surroundings;
use crate::policy::coding::Coding;
use fetch::{Fetcher, Unstored};
use flight::Flights;
use flight::markers::Markers;
use l2::L2;
use respond::Lacks;

pub struct Cache {
    pub l1: Arc<L1>,
    pub clock: Clock,
    fetcher: Arc<Fetcher>,
    flights: Arc<Flights>,
    offload: Arc<Offload>,
}

impl Cache {
    pub fn new(config: &Config, surroundings: &Surroundings, upstream: Arc<Upstream>) -> Self {
        let (Surroundings { clock, store, budget, offload, .. }, fleet) =
            (surroundings.clone(), upstream.fleet.clone());
        let (l1, markers) =
            (Arc::new(L1::new(config, budget.clone(), fleet.clone())), Arc::new(Markers::new()));
        let l2 = L2::new(surroundings, l1.clone(), markers.clone(), fleet.clone());
        let fetcher = Arc::new(Fetcher {
            l1: l1.clone(),
            l2,
            unstored: Unstored { l1: l1.clone(), markers: markers.clone(), clock },
            markers,
            upstream,
            fleet,
            store,
            budget,
            clock,
        });
        Self {
            flights: Flights::new(fetcher.clone(), config.limits.max_refreshes),
            l1,
            clock,
            fetcher,
            offload,
        }
    }

    /// Answers a read from L1 without waiting, if that is possible. `now` is when it came.
    pub fn hit(&self, request: &CacheRequest, now: Millis) -> Result<Answer, Lookup> {
        let (lookup, usability) = self.l1.find(request, now);
        let answer =
            self.flights.serve_or_refresh(request, &lookup, usability, now).and_then(|entry| {
                let outcome = Outcome::Hit { tier: Tier::L1, ttl: entry.ttl(now) };
                respond::from_entry(entry, request, outcome, now).ok()
            });
        answer.ok_or(lookup)
    }

    /// Answers a read that [`Self::hit`] could not.
    pub async fn miss(self: Arc<Self>, request: Arc<CacheRequest>, mut lookup: Lookup) -> Answer {
        let waited =
            within_wait_timeout(&request, pin!(self.flights.wait(&request, &mut lookup))).await;
        let served = waited.unwrap_or_else(|error| Err(error.into()));
        let served = served.unwrap_or_else(|failure| {
            rescue::rescue(&self.l1, &request, &lookup, failure, self.clock.now())
        });
        let (entry, outcome, withheld) = match served {
            Served::Answer(answer) => return answer,
            Served::Entry { entry, outcome, withheld } => (entry, outcome, withheld),
        };
        match respond::from_entry(&entry, &request, outcome.clone(), self.clock.now()) {
            Ok(answer) => answer,
            Err(lacks) => {
                Box::pin(self.make_up_for(lacks, &entry, &request, &lookup, outcome)).await
            }
        }
        .with_headers(withheld)
    }

    /// Makes the coding that a client wants. Failing that, the origin answers it directly.
    async fn make_up_for(
        &self,
        lacks: Lacks,
        entry: &Arc<Entry>,
        request: &Arc<CacheRequest>,
        lookup: &Lookup,
        outcome: Outcome,
    ) -> Answer {
        if let Lacks::Coding(coding) = lacks {
            self.recode(entry, coding, request.route.max_body()).await;
            if let Some(answer) = respond::as_it_stands(entry, request, outcome, self.clock.now()) {
                return answer;
            }
        }
        let reason = if let Lacks::Range = lacks { Reason::Partial } else { Reason::Coding };
        match self.flights.pass(request, lookup, reason).await {
            Ok(Served::Answer(answer)) => answer,
            Err(failure) => rescue::without_stale(request, lookup.why, failure),
            Ok(Served::Entry { .. }) => Answer::error(Error::OriginBroke, Some(lookup.why)),
        }
    }

    /// Does nothing if the budget has no room for the result.
    async fn recode(&self, entry: &Arc<Entry>, coding: Coding, limit: usize) {
        let plain_size = entry
            .coding
            .unwrap_or(Coding::Identity)
            .likely_size(entry.envelope.body.len())
            .min(limit);
        let (entry, l1, budget) = (entry.clone(), self.l1.clone(), self.fetcher.budget.clone());
        let recode = move || {
            if entry.body_in(coding).is_none()
                && let Some(_room) = budget.try_hold(plain_size)
            {
                entry.recode(coding, limit, &budget);
                l1.store.reweigh(&entry);
            }
        };
        self.offload.run(plain_size, recode).await;
    }

    /// For the gateway's own requests, which have no client to shape a response for.
    pub async fn fetch_own(&self, request: Arc<CacheRequest>) -> Result<Served, Error> {
        let (mut lookup, _) = self.l1.find(&request, self.clock.now());
        self.flights.wait(&request, &mut lookup).await.map_err(|failure| failure.error)
    }

    /// What L2 has for a request, and what the last fetch of its key showed, on any node.
    pub async fn inspect(
        &self,
        request: &CacheRequest,
        mut lookup: Lookup,
    ) -> (Option<Arc<Entry>>, Option<Marker>) {
        let marker = self.fetcher.markers.any(request, lookup.place(request));
        let in_l2 = self.fetcher.l2.peek(request, &mut lookup).await;
        (in_l2.entry, marker.or(in_l2.marker))
    }

    /// The keys that are being looked up in Redis or fetched.
    pub fn flights(&self) -> usize {
        self.flights.count()
    }

    /// The earliest tick that a running fetch will date its result with.
    pub fn oldest_flight(&self) -> Option<u64> {
        self.flights.oldest_tick()
    }

    /// Forgets what has aged. `span` is the time since the last call.
    pub fn tidy(&self, span: Duration) {
        let now = self.clock.now();
        self.l1.store.tidy(span);
        self.l1.hot_keys.release_cooled(now);
        self.fetcher.markers.prune(now);
    }
}
