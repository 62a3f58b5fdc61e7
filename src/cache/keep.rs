//! Reading a storable reply to its end, and the one place where a response becomes an entry.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, HeaderName, HeaderValue, header};
use http_body::{Body as _, Frame};
use http_body_util::{BodyStream, StreamBody};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::Engine;
use super::entry::{Entry, Placing};
use super::job::{Conclusion, Fetched, Job};
use super::plan::Plan;
use super::rescue::Failure;
use super::respond::{Answer, Served};
use crate::model::{Audience, Body, Envelope, Error, Header, Outcome, Reason, Variant, Vary, time};
use crate::origin::{OriginBody, Room, Step};
use crate::policy::coding::{self, Coding};
use crate::policy::{conditional, fields, storage, vary};

/// A body of unknown length that takes longer may be a stream, so its client starts to get it.
const PATIENCE: Duration = Duration::from_millis(200);
/// A larger error page goes only to the client that fetched it.
const SHARED_ERROR_BYTES: usize = 64 * 1024;

/// What a client that is given a body during its fetch is sent next.
enum Piece {
    Data(Bytes),
    /// The body will not be stored, so the client reads the rest at its own pace.
    Rest(Box<OriginBody>),
    Failed(Error),
}

impl Engine {
    pub(super) async fn keep(&self, job: &mut Job, mut fetched: Fetched, plan: Plan) -> Conclusion {
        let (limit, status) = (job.ask.route.max_body(), fetched.reply.head.status);
        let body = &mut fetched.reply.body;
        // Longer than one pause may be, so that an origin which falls silent counts as failed.
        let deadline = Instant::now() + 2 * job.ask.route.endpoint.origin.settings.timeout;
        let may_be_stream = body.size_hint().exact().is_none() && can_start_early(job);
        let patience =
            if may_be_stream { deadline.min(Instant::now() + PATIENCE) } else { deadline };
        let mut read = timeout_at(patience, body.buffer(limit, &self.buffers)).await.ok();
        let mut tee = None;
        if read.is_none() && patience < deadline {
            let pieces = tee.insert(start_early(job, &fetched));
            let sending = self.buffer_and_send(&mut fetched.reply.body, limit, pieces);
            read = Box::pin(timeout_at(deadline, sending)).await.ok();
        }
        let reason = match read {
            Some(Ok(Step::Complete)) => return self.commit(job, fetched, plan),
            Some(Ok(Step::NoRoom)) => Reason::BuffersFull,
            Some(Ok(_)) => Reason::TooLarge,
            None => Reason::Stream,
            Some(Err(error)) => {
                tee.map(|pieces| pieces.send(Piece::Failed(error)));
                return job.fail(error);
            }
        };
        let Some(pieces) = tee else { return self.pass_on(job, fetched, reason) };
        fetched.reply.body.discard_buffered();
        let _ = pieces.send(Piece::Rest(Box::new(fetched.reply.body)));
        self.conclude_unshared(job, status, reason)
    }

    async fn buffer_and_send(
        &self,
        body: &mut OriginBody,
        limit: usize,
        pieces: &mpsc::UnboundedSender<Piece>,
    ) -> Result<Step, Error> {
        loop {
            match body.step(limit, &self.buffers).await? {
                // The channel has no bound of its own, but `limit` bounds what goes into it.
                Step::Chunk(chunk) => _ = pieces.send(Piece::Data(Bytes::copy_from_slice(&chunk))),
                last => return Ok(last),
            }
        }
    }

    fn commit(&self, job: &mut Job, mut fetched: Fetched, plan: Plan) -> Conclusion {
        let headers = &fetched.reply.head.headers;
        let withheld: Vec<Header> = (plan.unstored_fields.iter())
            .flat_map(|name| {
                headers.get_all(name).iter().map(|value| (name.clone(), value.clone()))
            })
            .collect();
        let outcome = if fetched.confirmed.is_some() {
            Outcome::Revalidated
        } else {
            Outcome::Stored(job.search.why)
        };
        let (body, room) = take_body(&mut fetched);
        let entry = self.entry_of(job, &mut fetched, body, plan);
        if job.client.is_some() && job.is_for_client() {
            entry.hit_rate.count_miss(false);
        }
        self.keep_in_l1(&entry, &job.ask.route, time::now());
        job.answer(Ok(Served::Entry { entry: entry.clone(), outcome, withheld }));
        Conclusion::Stored { entry, sent: fetched.reply.sent, room }
    }

    /// For a stored body that a 304 has confirmed on terms that forbid keeping it.
    pub(super) fn entry_for_one(&self, job: &Job, mut fetched: Fetched) -> Arc<Entry> {
        let (plan, (body, _)) = (
            Plan::fleeting(&fetched, Vary::default(), Variant::default()),
            take_body(&mut fetched),
        );
        self.entry_of(job, &mut fetched, body, plan)
    }

    /// Relays an origin's error to its client, and keeps a copy for the waiters if they may see it.
    pub(super) async fn pass_on_failure(&self, job: &mut Job, mut fetched: Fetched) -> Conclusion {
        let (ask, head) = (&*job.ask, &fetched.reply.head);
        let error = Error::OriginFailed { status: head.status.as_u16() };
        let is_shareable = job.flight.is_some()
            && ask.caller.needs == Audience::Plain
            && storage::check_shareable(
                &head.headers,
                &ask.rules().directives(&head.headers),
                &ask.route.headers,
                &ask.caller,
            )
            .is_ok();
        let vary = vary::of(&head.headers, true).ok().filter(|_| is_shareable);
        let mut reply = None;
        // Reading a short body to its end also saves its connection for the next call.
        let read = timeout_at(
            Instant::now() + PATIENCE,
            fetched.reply.body.buffer(SHARED_ERROR_BYTES, &self.buffers),
        );
        match (read.await, vary) {
            (Ok(Err(broken)), _) => return job.fail(broken),
            (Ok(Ok(Step::Complete)), Some(vary)) => {
                let plan =
                    Plan::fleeting(&fetched, vary.clone(), vary::variant(&vary, &ask.headers));
                let (headers, body) = (
                    fetched.reply.head.headers.clone(),
                    Bytes::copy_from_slice(fetched.reply.body.buffered()),
                );
                reply = Some(self.entry_of(job, &mut fetched, body, plan));
                fetched.reply.head.headers = headers;
            }
            _ => {}
        }
        job.answer(Err(Failure::relaying(fetched.reply, job.search.why).served()));
        Conclusion::Failed { error, reply }
    }

    fn entry_of(&self, job: &Job, fetched: &mut Fetched, body: Bytes, plan: Plan) -> Arc<Entry> {
        let (ask, head, now) = (&*job.ask, &mut fetched.reply.head, time::now());
        let recodable = is_recodable(&head.headers, &body, ask.route.settings.compress);
        if recodable && !fields::lists(&head.headers, header::VARY, "accept-encoding") {
            add_to_vary(&mut head.headers);
        }
        let is_kept = |name: &HeaderName| {
            name != header::AGE
                && name != header::CONTENT_LENGTH
                && !plan.unstored_fields.contains(name)
        };
        let kept: smallvec::SmallVec<[_; 16]> =
            head.headers.iter().filter(|(name, _)| is_kept(name)).collect();
        let (key, headers) = Envelope::own_head(
            ask.key.as_bytes(),
            kept.iter().map(|(n, v)| ((*n).clone(), v.as_bytes())),
        )
        .expect("these were valid headers a moment ago");
        let envelope = Envelope {
            key,
            vary: plan.vary,
            variant: plan.variant,
            status: head.status,
            headers,
            body,
            recodable,
            tags: std::mem::take(&mut fetched.tags).into(),
            terms: plan.terms,
            took: now - fetched.started,
            credentialed: ask.caller.has_credentials(),
            stamp: job.began.stamp,
        };
        let placing = Placing {
            id: job.id,
            arrived: fetched.reply.arrived,
            // A purge may have been missed at any time since the origin was asked.
            obtained: fetched.reply.sent,
            checked: job.began.tick,
            earlier: job.search.prior.as_deref(),
        };
        Arc::new(Entry::new(envelope, &ask.route, placing))
    }
}

fn take_body(fetched: &mut Fetched) -> (Bytes, Room) {
    match &fetched.confirmed {
        Some(confirmed) => (confirmed.envelope.body.clone(), Room::default()),
        None => fetched.reply.body.take_buffered(),
    }
}

/// A coded body must be recodable for clients that lack its coding. A plain one only if it pays.
fn is_recodable(response: &HeaderMap, body: &[u8], compress: bool) -> bool {
    let is_compressible =
        || response.get(header::CONTENT_TYPE).is_some_and(coding::is_compressible);
    match coding::of_recodable(response) {
        Some(Coding::Identity) => {
            compress && body.len() >= coding::MIN_COMPRESSED && is_compressible()
        }
        coded => coded.is_some() && !body.is_empty(),
    }
}

/// On one line, since some clients read only the first.
fn add_to_vary(response: &mut HeaderMap) {
    const NAME: &str = "Accept-Encoding";
    let value = match response.contains_key(header::VARY) {
        false => Ok(HeaderValue::from_static(NAME)),
        true => {
            let names: Vec<_> =
                fields::members(response, header::VARY).chain([NAME.as_bytes()]).collect();
            HeaderValue::try_from(names.join(&b", "[..]))
        }
    };
    response.insert(header::VARY, value.expect("a list of valid values is valid"));
}

/// Whether the job's client wants the reply just as it comes, and has no stale copy to lose.
fn can_start_early(job: &Job) -> bool {
    let ask = &*job.ask;
    job.client.is_some()
        && job.is_for_client()
        && job.search.prior.is_none()
        && ask.method == http::Method::GET
        && !conditional::is_conditional(&ask.headers)
        && !ask.headers.contains_key(header::RANGE)
}

/// Answers the job's client with what has come so far, and gives the way to send it the rest.
fn start_early(job: &mut Job, fetched: &Fetched) -> mpsc::UnboundedSender<Piece> {
    let (pieces, mut queue) = mpsc::unbounded_channel();
    let _ = pieces.send(Piece::Data(Bytes::copy_from_slice(fetched.reply.body.buffered())));
    let frames = stream::poll_fn(move |cx| queue.poll_recv(cx)).flat_map(|piece| match piece {
        Piece::Data(bytes) => stream::iter([Ok(Frame::data(bytes))]).left_stream(),
        Piece::Failed(error) => stream::iter([Err(error)]).left_stream(),
        Piece::Rest(body) => BodyStream::new(*body).right_stream(),
    });
    let (head, outcome) = (fetched.reply.head.clone(), Outcome::Stored(job.search.why));
    let answer = Answer::relayed(
        head,
        Body::stream(StreamBody::new(frames)),
        fetched.reply.meaning,
        outcome,
    );
    job.answer(Ok(Served::Answer(answer)));
    pieces
}
