//! The fetch's side of a miss: asking the origin, and deciding what becomes of its reply.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use http_body::Body as _;
use tokio::sync::oneshot;

use super::ask::Purpose;
use super::entry::Entry;
use super::flight::Flight;
use super::keep::Plan;
use super::notes::{Kind, Note};
use super::rescue::Failure;
use super::respond::{Answer, Served};
use super::{Ask, Engine, Search};
use crate::guard::Verdict;
use crate::model::time::{self, Millis};
use crate::model::{Audience, Body, Error, Meaning, Outcome, Reason};
use crate::origin::{Reply, Room};
use crate::policy::conditional::{self, Validators};
use crate::policy::freshness::{Age, Standing};
use crate::policy::storage::{self, Ignorable};
use crate::policy::{coding, range, tags, vary};
use crate::purge::Moment;

/// What the client that set off a fetch gets from it.
pub(super) type Own = Result<Served, Failure>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Manner {
    /// A GET for the whole body, conditional only on the stored copy.
    Whole,
    /// The same with the client's range, so that a seek in a huge file does not start at byte 0.
    Ranged,
    /// The client's own method, range, conditions and codings.
    AsAsked,
}

pub(super) struct Job {
    pub ask: Arc<Ask>,
    pub search: Search,
    /// Taken when it has been answered.
    pub client: Option<oneshot::Sender<Own>>,
    pub flight: Option<Arc<Flight>>,
    pub manner: Manner,
    /// From before the fetch, so that any purge during it is newer.
    pub began: Moment,
    pub id: u64,
    pub verdict: Option<Verdict>,
}

pub(super) enum Conclusion {
    Stored {
        entry: Arc<Entry>,
        sent: Millis,
        room: Room,
    },
    /// `displaces` is whether it is a definite answer that has ended the stored copy.
    Unshared {
        reason: Reason,
        displaces: bool,
    },
    /// Not stored, for a reason that the next request is unlikely to meet.
    Incidental,
    Failed {
        error: Error,
        reply: Option<Arc<Entry>>,
    },
}

/// A reply, with a 304 folded into the copy that it confirms.
pub(super) struct Fetched {
    pub reply: Reply,
    pub tags: Vec<Bytes>,
    pub confirmed: Option<Arc<Entry>>,
    /// When the job joined the origin's queue.
    pub started: Millis,
}

impl Job {
    pub fn new(
        ask: Arc<Ask>,
        search: Search,
        client: Option<oneshot::Sender<Own>>,
        began: Moment,
        id: u64,
    ) -> Self {
        let is_seek = search.prior.is_none()
            && ask.method == Method::GET
            && ask.headers.contains_key(header::RANGE);
        let manner =
            if is_seek && ask.purpose == Purpose::Client { Manner::Ranged } else { Manner::Whole };
        Self { ask, search, client, flight: None, manner, began, id, verdict: None }
    }

    pub fn is_for_client(&self) -> bool {
        self.ask.purpose == Purpose::Client
    }

    pub fn answer(&mut self, own: Own) {
        if let Some(client) = self.client.take() {
            let _ = client.send(own);
        }
    }

    fn origin_headers(&self) -> HeaderMap {
        let mut headers = self.ask.origin_headers();
        if self.manner != Manner::AsAsked {
            if self.manner == Manner::Whole && headers.remove(header::RANGE).is_some() {
                headers.remove(header::IF_RANGE);
            }
            conditional::ask_about(
                self.search.prior.as_ref().map(|prior| &prior.envelope),
                &mut headers,
            );
            headers.insert(
                header::ACCEPT_ENCODING,
                HeaderValue::from_static(coding::offer(&self.ask.headers)),
            );
        }
        headers
    }
}

impl Engine {
    /// The guard's verdict, unless a stored copy shows that the thing exists.
    pub(super) async fn pass_guard(&self, job: &mut Job) -> Result<(), Error> {
        let exists = job
            .search
            .prior
            .as_ref()
            .is_some_and(|prior| prior.envelope.terms.meaning == Meaning::Success);
        // An operator who warms or pins a URL vouches for it.
        let is_vouched_for = matches!(job.ask.purpose, Purpose::Warm { .. } | Purpose::Pin { .. });
        if let Some(guard) = job.ask.route.guard.as_ref().filter(|_| job.verdict.is_none()) {
            let judged = if exists || is_vouched_for {
                Verdict::Known
            } else {
                guard.judge(&job.ask.guarded_ids()).await?
            };
            job.verdict = Some(judged);
        }
        Ok(())
    }

    /// Fetches, stores in L1 if it may, and answers the job's client.
    pub(super) async fn fill(self: &Arc<Self>, job: &mut Job) -> Conclusion {
        loop {
            let mut fetched = match self.fetch(job).await {
                Ok(fetched) => fetched,
                Err(error) => return fail(job, error),
            };
            let plan = self.plan(job, &mut fetched);
            if self.is_failure(job, &fetched.reply, plan.is_ok()) {
                return Box::pin(self.pass_on_failure(job, fetched)).await;
            }
            let head = &fetched.reply.head;
            let is_whole = head.status != StatusCode::PARTIAL_CONTENT
                && head.status != StatusCode::NOT_MODIFIED
                && (job.manner != Manner::AsAsked
                    || job.ask.method == Method::GET && coding::is_as_offered(&head.headers));
            match plan {
                Ok(plan) if is_whole => return self.keep(job, fetched, plan).await,
                Err(reason) => return self.pass_on(job, fetched, reason),
                Ok(_) => self.hand_over(job, fetched, Reason::Partial),
            }
            // The part came from something that can be stored, so the flight goes on for the whole.
            if job.manner != Manner::Ranged || job.flight.is_none() {
                return Conclusion::Incidental;
            }
            job.manner = Manner::Whole;
        }
    }

    async fn fetch(self: &Arc<Self>, job: &mut Job) -> Result<Fetched, Error> {
        self.pass_guard(job).await?;
        let started = time::now();
        // Checked after the job was dated, so that a 304 cannot carry a copy across a purge.
        job.search.prior.take_if(|prior| !self.is_valid(prior, started));
        let job = &*job;
        let method =
            if job.manner == Manner::AsAsked { job.ask.method.clone() } else { Method::GET };
        let is_known = job.verdict == Some(Verdict::Known)
            || job
                .search
                .prior
                .as_ref()
                .is_some_and(|prior| prior.envelope.terms.meaning == Meaning::Success);
        let (mut reply, mut tags) =
            self.call(&job.ask, method, &|| job.origin_headers(), None, is_known).await?;

        let confirmed =
            job.search.prior.clone().filter(|_| reply.head.status == StatusCode::NOT_MODIFIED);
        if let Some(Entry { envelope, .. }) = confirmed.as_deref() {
            reply.head.headers = conditional::updated_headers(envelope, reply.head.headers);
            (reply.head.status, reply.meaning) = (envelope.status, envelope.terms.meaning);
            tags.extend_from_slice(&envelope.tags);
        }
        Ok(Fetched { reply, tags, confirmed, started })
    }

    /// The terms for storing a reply, as far as its head shows. A part stands for its whole.
    fn plan(&self, job: &Job, fetched: &mut Fetched) -> Result<Plan, Reason> {
        let (ask, rules) = (&*job.ask, &job.ask.route.rules);
        let Reply { head, body, meaning, sent, arrived } = &fetched.reply;
        let directives = rules.directives(&head.headers);
        storage::check_shareable(&head.headers, &directives)?;
        let vary = vary::of(&head.headers, !rules.ignores(Ignorable::Vary))?;
        let variant = vary::variant(&vary, &ask.headers);
        let (status, length) = match head.status {
            StatusCode::PARTIAL_CONTENT if job.manner == Manner::Whole => {
                return Err(Reason::Partial);
            }
            StatusCode::PARTIAL_CONTENT => {
                let range = head.headers.get(header::CONTENT_RANGE);
                (
                    StatusCode::OK,
                    range
                        .and_then(|r| range::complete_length(r.as_bytes()))
                        .ok_or(Reason::Partial)?,
                )
            }
            StatusCode::NOT_MODIFIED if job.manner == Manner::AsAsked => (StatusCode::OK, 0),
            status => (status, body.size_hint().lower()),
        };
        // If one clock is ahead of the origin's, the other must not make responses look old.
        let received = time::unix_now().min(self.store.unix_now());
        let waiters = job.flight.as_ref().map_or(0, |flight| flight.waiters.load(Relaxed));
        let reply = storage::Reply {
            status,
            headers: &head.headers,
            directives: &directives,
            meaning: *meaning,
            age: Age::of(&head.headers, arrived - sent, received),
            received,
            heat: self.hot_keys.heat(job.search.prior.as_ref().map(|prior| &prior.pulse), waiters),
            pinned: self.pins.covers_variant(ask.key.as_bytes(), &vary, variant),
            draw: fastrand::f64(),
        };
        let terms = rules.terms(&reply, &ask.caller)?;
        // There is a copy that this caller may not read, and an error must not replace it.
        if *meaning == Meaning::Failure && job.search.seen.is_some() && job.search.prior.is_none() {
            return Err(Reason::OriginError);
        }
        if length > ask.route.max_body() as u64 {
            return Err(Reason::TooLarge);
        }
        fetched.tags.extend(ask.route_tags());
        fetched.tags.sort_unstable();
        fetched.tags.dedup();
        if fetched.tags.len() > tags::MAX_TAGS {
            return Err(Reason::TooManyTags);
        }
        Ok(Plan { terms, vary, variant, unstored_fields: directives.unstored_fields })
    }

    /// A failure never replaces a usable copy. Without one, an error that states a lifetime is
    /// stored like any answer, and a 429 to a known caller is that caller's own affair.
    fn is_failure(&self, job: &Job, reply: &Reply, is_storable: bool) -> bool {
        let is_try_later = storage::is_try_later(reply.head.status);
        if reply.meaning != Meaning::Failure && !is_try_later {
            return false;
        }
        let now = time::now();
        let has_stale = job.search.prior.as_ref().is_some_and(|prior| {
            prior.envelope.terms.meaning != Meaning::Failure
                && self.standing(prior, &job.ask, now, now) <= Standing::StaleIfError
        });
        has_stale || !(is_storable || is_try_later && job.ask.caller.identified)
    }

    /// Gives an unstorable reply to the job's client, and ends the stored copy if it should.
    pub(super) fn pass_on(&self, job: &mut Job, fetched: Fetched, reason: Reason) -> Conclusion {
        let status = fetched.reply.head.status;
        self.hand_over(job, fetched, reason);
        if reason == Reason::BuffersFull || matches!(status.as_u16(), 412 | 416 | 417 | 431) {
            return Conclusion::Incidental;
        }
        self.conclude_unshared(job, status, reason)
    }

    pub(super) fn conclude_unshared(
        &self,
        job: &Job,
        status: StatusCode,
        reason: Reason,
    ) -> Conclusion {
        // What one caller is told, or refused, never displaces a copy that others share.
        let displaced = job.search.prior.as_ref().filter(|prior| match job.ask.caller.needs {
            _ if storage::is_try_later(status) => false,
            Audience::Plain => !(storage::is_refusal(status) && prior.envelope.credentialed),
            Audience::Anonymous => !storage::is_refusal(status),
            Audience::Authorized | Audience::Everyone => false,
        });
        displaced.inspect(|prior| self.l1.remove(prior));
        Conclusion::Unshared { reason, displaces: displaced.is_some() }
    }

    fn hand_over(&self, job: &mut Job, fetched: Fetched, reason: Reason) {
        let ask = &*job.ask;
        let header = ask.caller.header.clone().filter(|_| reason.blames_header());
        let outcome = Outcome::Uncached { why: job.search.why, reason, header };
        if fetched.confirmed.is_some() {
            let entry = self.entry_for_one(job, fetched);
            return job.answer(Ok(Served::entry(entry, outcome)));
        }
        let Reply { mut head, body, meaning, .. } = fetched.reply;
        // The origin was not given the client's conditions or method, so they are met here.
        let is_held = job.manner != Manner::AsAsked
            && head.status == StatusCode::OK
            && conditional::is_conditional(&ask.headers)
            && Validators::from(|name| head.headers.get(name)).are_held_by(&ask.headers);
        if is_held {
            head.status = StatusCode::NOT_MODIFIED;
            conditional::reduce_to_304(&mut head.headers);
        }
        let body = if is_held { Body::empty() } else { body.into_body() };
        job.answer(Ok(Served::Answer(Answer::relayed(head, body, meaning, outcome))));
    }

    /// Remembers what a fetch has shown about its key.
    pub(super) fn take_note(&self, job: &Job, conclusion: &Conclusion) -> Option<Note> {
        let (ask, variant, now) = (&*job.ask, job.search.variant, time::now());
        let kind = match *conclusion {
            Conclusion::Unshared { reason, .. } => Kind::Unshared { reason },
            Conclusion::Failed { error, .. } if error.is_origin_failure() => Kind::Failed {
                error,
                in_a_row: self.notes.failures_in_a_row(ask, variant, now).saturating_add(1),
            },
            Conclusion::Failed { .. } => return None,
            Conclusion::Stored { ref entry, .. } => {
                self.notes.clear_for(entry, ask, variant);
                return None;
            }
            Conclusion::Incidental => {
                self.notes.clear(ask, variant);
                return None;
            }
        };
        let note = Note { kind, needs: ask.caller.needs, written: now, tick: job.began.tick };
        self.notes.write(ask, variant, note);
        Some(note)
    }
}

pub(super) fn fail(job: &mut Job, error: Error) -> Conclusion {
    job.answer(Err(error.into()));
    Conclusion::Failed { error, reply: None }
}
