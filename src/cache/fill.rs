//! The fetch's side of a miss: asking the origin, and deciding what becomes of its reply.

use std::sync::Arc;

use http::{Method, StatusCode};

use super::Engine;
use super::ask::Purpose;
use super::entry::Entry;
use super::job::{Conclusion, Fetched, Job, Manner};
use super::notes::{Kind, Note};
use super::respond::{Answer, Served};
use crate::guard::Passed;
use crate::model::time::{self};
use crate::model::{Audience, Body, Error, Outcome, Reason};
use crate::origin::Reply;
use crate::policy::coding;
use crate::policy::conditional::{self, Validators};
use crate::policy::storage::{self};

impl Engine {
    /// The guard's verdict, unless a stored copy shows that the thing exists.
    pub(super) async fn pass_guard(&self, job: &mut Job) -> Result<(), Error> {
        // An operator who warms or pins a URL vouches for it.
        let is_vouched_for = matches!(job.ask.purpose, Purpose::Warm { .. } | Purpose::Pin { .. });
        if let Some(guard) = job.ask.route.guard.as_ref().filter(|_| job.verdict.is_none()) {
            let judged = if job.is_known_to_exist() || is_vouched_for {
                Passed { is_known: true, probe: None }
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
                Err(error) => return job.fail(error),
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
        let probe = job.verdict.as_mut().and_then(|passed| passed.probe.take());
        let job = &*job;
        let method =
            if job.manner == Manner::AsAsked { job.ask.method.clone() } else { Method::GET };
        let is_known =
            job.verdict.as_ref().is_some_and(|passed| passed.is_known) || job.is_known_to_exist();
        let (mut reply, mut tags) =
            self.call(&job.ask, method, &|| job.origin_headers(), None, is_known).await?;

        if let Some(probe) = probe
            && reply.meaning == crate::model::Meaning::Success
        {
            probe.give_back();
        }
        let confirmed =
            job.search.prior.clone().filter(|_| reply.head.status == StatusCode::NOT_MODIFIED);
        if let Some(Entry { envelope, .. }) = confirmed.as_deref() {
            reply.head.headers = conditional::updated_headers(envelope, reply.head.headers);
            (reply.head.status, reply.meaning) = (envelope.status, envelope.terms.meaning);
            tags.extend_from_slice(&envelope.tags);
        }
        Ok(Fetched { reply, tags, confirmed, started })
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
            Audience::Everyone => false,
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
