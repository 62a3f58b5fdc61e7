//! A flight's dealings with the fleet: reading L2, waiting for another node, or holding the lease.
//!
//! Any of it may fail, and then the flight goes on as if this node were alone.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ask::Purpose;
use super::entry::{Entry, Placing};
use super::flight::{Landing, Source, known_tags};
use super::job::{Conclusion, Job};
use super::notes::{FAILURE_MEMORY, Kind, Note};
use super::resolve::backing_off;
use super::{CacheRequest, Engine, Lookup};
use crate::model::time::{self, HOUR, Millis};
use crate::model::{Audience, Envelope, Error, Stamp, packed};
use crate::policy::coding::Coding;
use crate::purge::Purged;
use crate::store::{Acquired, Attempt, Commit, Lease, Mailbox, Redis, Stored};

/// Wake-ups are pushed. This finds a holder that has died, and covers a lost signal.
const POLL: Duration = Duration::from_millis(100);
/// A reply that shows no progress more often than this is a Redis that makes no sense.
const MAX_REJECTIONS: usize = 8;
/// Smaller bodies save too little to be worth compressing in Redis.
const PACKED_FROM: usize = 4096;
/// Larger bodies are packed and unpacked off the request threads.
const PACKED_INLINE: usize = 64 * 1024;
/// A pin's timer renews its entry at least daily, and one that is unpinned must not linger.
const PINNED_IN_REDIS: Millis = 48 * HOUR;

/// What stands in a lease's place for other nodes to read.
#[derive(Serialize, Deserialize)]
struct Claim {
    stamp: Stamp,
    /// Nothing while the fetch is running.
    note: Option<(Kind, Audience)>,
}

impl Claim {
    fn note(&self, left: Millis, tick: u64, now: Millis) -> Option<Note> {
        self.note.map(|(kind, needs)| Note {
            kind,
            needs,
            written: now - (FAILURE_MEMORY - left).max(0),
            tick,
        })
    }
}

pub(super) enum Turn {
    /// This node is to fetch, with the lease if Redis could give one.
    Ours(Option<Lease>),
    Landed(Landing),
}

/// What L2 has for a request.
#[derive(Default)]
pub(super) struct Peek {
    pub entry: Option<Arc<Entry>>,
    pub note: Option<Note>,
}

enum Heed {
    Wait,
    Void,
    Land(Landing),
}

impl Engine {
    pub(super) async fn take_turn(self: &Arc<Self>, job: &mut Job) -> Turn {
        let Some(redis) = self.store.online() else { return Turn::Ours(None) };
        let ask = job.ask.clone();
        let address = ask.address(job.search.variant);
        let wanted = redis.lease_for(address);
        let (mut seen, mut steal, mut heed_vary) = (job.search.seen, None, true);
        let (mut waiting, mut rejections) = (None::<(Mailbox, Millis)>, 0);
        while redis.is_online() && rejections < MAX_REJECTIONS {
            job.began = self.fleet.marks.now();
            job.flight.as_ref().inspect(|flight| flight.began.store(job.began.tick, Relaxed));
            let claim = packed(&Claim { stamp: job.began.stamp, note: None });
            let claim = Some(&claim[..]);
            let attempt =
                Attempt { vary: heed_vary.then_some(&job.search.vary), seen, steal, claim };
            match redis.acquire(&wanted, attempt).await {
                Ok(Acquired::Granted(lease)) => {
                    job.id = lease.token;
                    return Turn::Ours(Some(lease));
                }
                // A refresh has no waiter to regroup, so it must go on by itself.
                Ok(Acquired::Varies(Some(vary))) if ask.purpose != Purpose::Refresh => {
                    return Turn::Landed(Landing::Varies(vary));
                }
                Ok(Acquired::Varies(_) | Acquired::Vacant) => heed_vary = false,
                Ok(Acquired::Found(stored)) => {
                    seen = Some(stored.id);
                    let adopted = self.adopt(&ask, &job.search, stored, job.began.tick).await;
                    // This node may have fetched a later copy while it could not commit.
                    let is_news = |entry: &Arc<Entry>| {
                        job.search
                            .prior
                            .as_ref()
                            .is_none_or(|prior| prior.arrived() <= entry.arrived())
                    };
                    if let Some(entry) = adopted.filter(is_news) {
                        self.notes.clear_for(&entry, &ask, job.search.variant);
                        let source = if waiting.is_some() { Source::OtherNode } else { Source::L2 };
                        return Turn::Landed(Landing::Entry { entry, source });
                    }
                }
                Ok(Acquired::Held { holder, left, claim }) => {
                    match self.heed(job, &claim, left, waiting.is_some()) {
                        Heed::Land(landing) => return Turn::Landed(landing),
                        Heed::Void => steal = Some(holder),
                        Heed::Wait => {
                            match &mut waiting {
                                // The wake-up may have been sent already, so the first wait is no wait.
                                None => {
                                    waiting = Some((
                                        redis.mailbox(address.lease_id()),
                                        lease_wait_deadline(&ask, redis),
                                    ))
                                }
                                Some((_, deadline)) if time::now() > *deadline => {
                                    return Turn::Landed(Landing::refused(Error::OriginTimeout));
                                }
                                Some((wake_ups, _)) => {
                                    _ = Box::pin(tokio::time::timeout(POLL, wake_ups.next())).await
                                }
                            }
                            continue;
                        }
                    }
                }
                Err(error) => {
                    // A frozen Redis grants the lease on waking, and this follows it in the queue.
                    self.release_unanswered(wanted, &error);
                    break;
                }
            }
            rejections += 1;
        }
        Turn::Ours(None)
    }

    fn release_unanswered(&self, lease: Lease, error: &crate::store::StoreError) {
        if matches!(error, crate::store::StoreError::Silent(_)) {
            let store = self.store.clone();
            tokio::spawn(
                async move { store.configured()?.release(&lease, None, false).await.ok() },
            );
        }
    }

    /// What to make of another node's claim. `waited` is whether this flight has waited for it.
    fn heed(&self, job: &mut Job, claim: &[u8], left: Millis, waited: bool) -> Heed {
        let (ask, now) = (&*job.ask, time::now());
        let tags = known_tags(ask, &job.search);
        let is_current = |claim: &Claim| {
            self.fleet.marks.since_stamp(claim.stamp, &ask.subject(&tags)) == Purged::No
        };
        let Some(claim) = postcard::from_bytes(claim).ok().filter(is_current) else {
            return Heed::Void;
        };
        let Some(note) = claim.note(left, job.began.tick, now) else { return Heed::Wait };
        if !note.concerns(ask) {
            return Heed::Void;
        }
        self.notes.write(ask, job.search.variant, note);
        match note.kind {
            Kind::Failed { error, .. } if waited => {
                Heed::Land(Landing::Failed { error, needs: note.needs, reply: None })
            }
            _ if now >= note.until() => Heed::Void,
            Kind::Unshared { .. } => Heed::Land(Landing::Unshared(note)),
            Kind::Failed { .. } => Heed::Land(Landing::Failed {
                error: backing_off(&note, now),
                needs: note.needs,
                reply: None,
            }),
        }
    }

    /// Copies an entry from L2 to L1, if it is whole, is the one asked for, and is not purged.
    /// `tick` is from before it was read.
    async fn adopt(
        &self,
        ask: &CacheRequest,
        search: &Lookup,
        stored: Stored,
        tick: u64,
    ) -> Option<Arc<Entry>> {
        let (read_at, limit, bytes) = (time::now(), ask.route.max_body(), stored.envelope);
        let envelope = self
            .aside_if(bytes.len() > PACKED_INLINE / 4, move || Envelope::decode(&bytes, limit))
            .await??;
        if envelope.key != ask.key.as_bytes() || envelope.variant != search.variant {
            return None;
        }
        let placing = Placing {
            id: stored.id,
            arrived: read_at - stored.resident,
            obtained: read_at,
            checked: tick,
            earlier: search.prior.as_deref(),
        };
        let entry = Entry::new(envelope, &ask.route, placing);
        match self.fleet.marks.since_stamp(entry.envelope.stamp, &entry.subject()) {
            Purged::Yes => return None,
            Purged::No if !stored.softly_purged => {}
            _ => entry.end_freshness(read_at),
        }
        let entry = self.on_current_terms(Arc::new(entry), ask, read_at)?;
        self.keep_in_l1(&entry, &ask.route, read_at);
        Some(entry)
    }

    /// Reads L2 without taking a lease.
    pub(super) async fn peek_l2(&self, ask: &CacheRequest, search: &mut Lookup) -> Peek {
        for _ in 0..2 {
            let Some(redis) = self.store.online() else { break };
            let (tick, now) = (self.fleet.marks.tick(), time::now());
            let attempt =
                Attempt { vary: Some(&search.vary), seen: None, steal: None, claim: None };
            match redis.acquire(&redis.lease_for(ask.address(search.variant)), attempt).await {
                Ok(Acquired::Varies(Some(vary))) => search.regroup(vary, ask),
                Ok(Acquired::Found(stored)) => {
                    return Peek { entry: self.adopt(ask, search, stored, tick).await, note: None };
                }
                Ok(Acquired::Held { left, claim, .. }) => {
                    let note = postcard::from_bytes(&claim)
                        .ok()
                        .and_then(|c: Claim| c.note(left, tick, now));
                    return Peek { entry: None, note };
                }
                _ => break,
            }
        }
        Peek::default()
    }

    /// Commits or releases. It is tried even if Redis seems down, or the lease would outlast it.
    pub(super) async fn end_turn(
        &self,
        job: &Job,
        lease: &Lease,
        conclusion: Conclusion,
        note: Option<Note>,
    ) {
        let Some(redis) = self.store.configured() else { return };
        let Conclusion::Stored { entry, room, .. } = conclusion else {
            let claim =
                |note: Note| Claim { stamp: job.began.stamp, note: Some((note.kind, note.needs)) };
            let note = note.map(|note| (packed(&claim(note)), time::duration(FAILURE_MEMORY)));
            let displace = matches!(conclusion, Conclusion::Unshared { displaces: true, .. });
            let _ = redis.release(lease, note, displace).await;
            return;
        };
        let envelope = &entry.envelope;
        let pack = entry.coding == Some(Coding::Identity) && envelope.body.len() >= PACKED_FROM;
        let to_encode = entry.clone();
        let encoded = self
            .aside_if(envelope.body.len() > PACKED_INLINE, move || to_encode.envelope.encode(pack))
            .await;
        let now = time::now();
        let keep = entry.born + envelope.terms.lifetime.keep - now;
        let commit = Commit {
            vary: &envelope.vary,
            variant: envelope.variant,
            envelope: encoded.unwrap_or_default(),
            keep: if envelope.terms.pinned { keep.min(PINNED_IN_REDIS) } else { keep },
            resident: now - entry.arrived(),
            max_variants: job.ask.route.settings.max_variants,
        };
        let _ = redis.commit(lease, commit).await;
        drop(room);
    }
}

/// The longest that another node's fetch can take: its queue, its head, its body and a takeover.
fn lease_wait_deadline(ask: &CacheRequest, redis: &Redis) -> Millis {
    let origin = &ask.route.endpoint.origin.settings;
    time::now() + time::millis(origin.max_wait + 2 * origin.timeout + redis.lease_time())
}
