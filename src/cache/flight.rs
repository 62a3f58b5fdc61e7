//! Flights: one task for each key that this node is looking up or fetching.
//!
//! The gateway owns the task. Every client, the first too, only subscribes, so none can cancel it
//! or slow it down.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use dashmap::DashMap;
use dashmap::mapref::entry::Entry as Place;
use tokio::sync::{OwnedSemaphorePermit, SetOnce, oneshot};

use super::entry::Entry;
use super::job::{Conclusion, Job, Own};
use super::notes::Note;
use super::shared::Turn;
use super::{CacheRequest, Engine, Lookup};
use crate::model::time::{self, Millis};
use crate::model::{Audience, Error, Vary};
use crate::policy::freshness::Usability;
use crate::purge::Purged;
use crate::store;

/// Where a landed entry came from.
#[derive(Clone, Copy, Debug)]
pub(super) enum Source {
    L1,
    L2,
    /// From L2, after a wait for the node that had the lease.
    OtherNode,
    Origin {
        tick: u64,
        sent: Millis,
    },
}

/// How a flight ended. Each waiter decides for itself what that is worth.
pub(super) enum Landing {
    Entry {
        entry: Arc<Entry>,
        source: Source,
    },
    /// The key's responses are chosen by these headers, so waiters must regroup.
    Varies(Vary),
    Unshared(Note),
    /// `reply` is the origin's own error, if others may see it.
    Failed {
        error: Error,
        needs: Audience,
        reply: Option<Arc<Entry>>,
    },
    /// Nothing that says anything about another request.
    Nothing,
}

impl Landing {
    /// A failure that no request's own headers can have caused.
    pub fn refused(error: Error) -> Self {
        Self::Failed { error, needs: Audience::Plain, reply: None }
    }
}

pub(super) struct Flight {
    /// The tick that its result will be dated with.
    pub began: AtomicU64,
    pub waiters: AtomicU32,
    landing: SetOnce<Landing>,
}

/// A request's subscription to a flight.
pub(super) struct Seat {
    flight: Arc<Flight>,
    counted_in: Option<metrics::Gauge>,
}

impl Seat {
    pub async fn landing(&self) -> &Landing {
        self.flight.landing.wait().await
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.counted_in.as_ref().inspect(|waiters| waiters.decrement(1));
    }
}

pub(super) struct Joined {
    pub flight: Seat,
    /// For the request that started it: the reply to its own fetch, which may be for it alone.
    pub own: Option<oneshot::Receiver<Own>>,
}

#[derive(Default)]
pub(super) struct Flights(DashMap<u128, Arc<Flight>, foldhash::fast::RandomState>);

impl Flights {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn oldest_tick(&self) -> Option<u64> {
        self.0.iter().map(|flight| flight.began.load(Relaxed)).min()
    }
}

/// Lands its flight however the task ends, so that no waiter is left behind.
struct Pilot {
    engine: Arc<Engine>,
    name: u128,
    flight: Arc<Flight>,
}

impl Pilot {
    fn land(&self, landing: Landing) {
        self.engine.flights.0.remove_if(&self.name, |_, listed| Arc::ptr_eq(listed, &self.flight));
        let _ = self.flight.landing.set(landing);
    }
}

impl Drop for Pilot {
    fn drop(&mut self) {
        if !self.flight.landing.initialized() {
            self.land(Landing::refused(Error::OriginBroke));
        }
    }
}

impl Engine {
    pub(super) fn join(self: &Arc<Self>, ask: &Arc<CacheRequest>, search: &Lookup) -> Joined {
        match self.board(ask, search) {
            Ok(pilot) => {
                let (client, own) = oneshot::channel();
                let flight = Seat { flight: pilot.flight.clone(), counted_in: None };
                self.launch(pilot, ask.clone(), search, Some(client), None);
                Joined { flight, own: Some(own) }
            }
            Err(flight) => {
                let waiters = ask.route.stats.waiters.clone();
                waiters.increment(1);
                flight.waiters.fetch_add(1, Relaxed);
                Joined { flight: Seat { flight, counted_in: Some(waiters) }, own: None }
            }
        }
    }

    /// Starts a background refresh, unless one is running or too many are.
    pub(super) fn refresh(
        self: &Arc<Self>,
        ask: &CacheRequest,
        search: &Lookup,
        usability: Usability,
    ) {
        let stats = &ask.route.stats;
        let Ok(permit) = self.refreshes.clone().try_acquire_owned() else {
            return stats.skipped_refreshes.increment(1);
        };
        if let Ok(pilot) = self.board(ask, search) {
            let started = if usability == Usability::Fresh {
                &stats.early_refreshes
            } else {
                &stats.stale_refreshes
            };
            started.increment(1);
            self.launch(pilot, Arc::new(ask.to_refresh()), search, None, Some(permit));
        }
    }

    /// A new flight, or the one that is running. One that a purge has overtaken is left to itself.
    fn board(self: &Arc<Self>, ask: &CacheRequest, search: &Lookup) -> Result<Pilot, Arc<Flight>> {
        let (name, marks) = (ask.address(search.variant).name(), &self.fleet.marks);
        let is_current = |flight: &Flight| {
            let began = flight.began.load(Relaxed);
            began == marks.tick()
                || marks.since(began, &ask.subject(&known_tags(ask, search))) == Purged::No
        };
        match self.flights.0.entry(name) {
            Place::Occupied(running) if is_current(running.get()) => Err(running.get().clone()),
            place => {
                let flight = Flight {
                    began: marks.tick().into(),
                    waiters: 0.into(),
                    landing: SetOnce::new(),
                };
                Ok(Pilot {
                    engine: self.clone(),
                    name,
                    flight: place.insert(Arc::new(flight)).clone(),
                })
            }
        }
    }

    fn launch(
        &self,
        pilot: Pilot,
        ask: Arc<CacheRequest>,
        search: &Lookup,
        client: Option<oneshot::Sender<Own>>,
        permit: Option<OwnedSemaphorePermit>,
    ) {
        let mut job =
            Job::new(ask, search.clone(), client, self.fleet.marks.now(), store::random());
        job.flight = Some(pilot.flight.clone());
        self.tasks.spawn(async move {
            pilot.engine.fly(&pilot, &mut job).await;
            drop(permit);
        });
    }

    async fn fly(self: &Arc<Self>, pilot: &Pilot, job: &mut Job) {
        // The last flight may have landed between this request's miss and its boarding.
        let (latest, usability) =
            self.look(&job.ask, self.l1.peek(job.ask.key.as_bytes()), time::now());
        let is_news =
            |entry: &Arc<Entry>| usability == Usability::Fresh && Some(entry.id) != job.search.seen;
        if let Some(entry) = latest.prior.filter(is_news) {
            return pilot.land(Landing::Entry { entry, source: Source::L1 });
        }
        if let Err(error) = self.pass_guard(job).await {
            return pilot.land(Landing::refused(error));
        }
        let lease = match self.take_turn(job).await {
            Turn::Landed(landing) => return pilot.land(landing),
            Turn::Ours(lease) => lease,
        };
        // Boxed, so that a flight which ends in L2 never pays for the size of a fetch.
        Box::pin(async {
            let conclusion = match self.store.configured().zip(lease.as_ref()) {
                None => self.fill(job).await,
                Some((redis, lease)) => tokio::select! {
                    biased;
                    conclusion = self.fill(job) => conclusion,
                    never = redis.keep_renewing(lease) => match never {},
                },
            };
            let note = self.take_note(job, &conclusion);
            pilot.land(landing_of(job, &conclusion, note));
            if let Some(lease) = lease {
                self.end_turn(job, &lease, conclusion, note).await;
            }
        })
        .await;
    }
}

/// The tags that a fetch's result is likely to have.
pub(super) fn known_tags(ask: &CacheRequest, search: &Lookup) -> Vec<bytes::Bytes> {
    search.prior.as_ref().map_or_else(|| ask.route_tags(), |prior| prior.envelope.tags.to_vec())
}

fn landing_of(job: &Job, conclusion: &Conclusion, note: Option<Note>) -> Landing {
    match conclusion {
        Conclusion::Stored { entry, sent, .. } => Landing::Entry {
            entry: entry.clone(),
            source: Source::Origin { tick: job.began.tick, sent: *sent },
        },
        Conclusion::Unshared { .. } | Conclusion::Incidental => {
            note.map_or(Landing::Nothing, Landing::Unshared)
        }
        Conclusion::Failed { error, reply } if error.is_origin_failure() => {
            Landing::Failed { error: *error, needs: job.ask.caller.needs, reply: reply.clone() }
        }
        // A refusal at a lower priority, or in another name, need not be the waiters' fate.
        Conclusion::Failed { error, .. } if job.is_for_client() => Landing::refused(*error),
        Conclusion::Failed { .. } => Landing::Nothing,
    }
}
