//! One fetch from top to bottom: the guard, L2, the origin, and what becomes of its response.
//!
//! [`Fetcher::run`] returns as soon as waiters can be answered. What they need not wait for is its
//! [`Remainder`], which [`Fetcher::finish`] sees to.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, StatusCode};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout, timeout_at};

use super::body::{self, Filling, NotStored};
use super::commit::{Made, make_entry};
use super::input::{Fetch, FetchMode, Sharing};
use super::result::{FetchResult, Source};
use super::storability::{self, Circumstances, Storable};
use super::upstream::Upstream;
use crate::cache::flight::markers::{Marker, MarkerKind, Markers};
use crate::cache::l1::{Entry, L1, Lookup};
use crate::cache::l2::{Change, L2, Lease};
use crate::cache::request::{CacheRequest, Purpose};
use crate::cache::respond::{Answer, Served};
use crate::fleet::Fleet;
use crate::guard::Passed;
use crate::model::time::{self, Clock, Millis};
use crate::model::{Audience, Budget, Error, Meaning, Outcome, Reason, SMALL_BODY};
use crate::origin::{Buffered, OriginBody, OriginResponse};
use crate::policy::conditional;
use crate::policy::freshness::Usability;
use crate::policy::{range, storage};
use crate::store::Store;

/// A body that is whole this soon is delivered whole, so that a stale copy can still replace it if
/// it breaks. A slower one is published while it grows.
const MOMENT: Duration = Duration::from_millis(150);

pub struct Fetcher {
    pub l1: Arc<L1>,
    pub l2: L2,
    pub markers: Arc<Markers>,
    pub upstream: Arc<Upstream>,
    pub fleet: Arc<Fleet>,
    pub store: Arc<Store>,
    pub budget: Arc<Budget>,
    pub clock: Clock,
}

/// What is left to do once a fetch's result is out.
#[derive(Default)]
pub struct Remainder {
    lease: Option<Lease>,
    next: Next,
}

enum Next {
    Tell(Change),
    Fill(Box<SlowBody>),
}

impl Default for Next {
    fn default() -> Self {
        Self::Tell(Change::None)
    }
}

struct SlowBody {
    head: Arc<Entry>,
    filling: Filling,
    waiters: oneshot::Sender<Result<Arc<Entry>, NotStored>>,
    started: Millis,
    deadline: Instant,
}

impl Remainder {
    pub fn is_work(&self) -> bool {
        self.lease.is_some() || matches!(self.next, Next::Fill(_))
    }
}

/// A response, with a 304 folded into the copy that it confirms.
struct Fetched {
    response: OriginResponse,
    confirmed: Option<Arc<Entry>>,
    /// When the fetch joined the origin's queue.
    started: Millis,
}

impl Fetcher {
    pub fn plan(&self, request: Arc<CacheRequest>, lookup: &Lookup, sharing: Sharing) -> Fetch {
        Fetch::new(request, lookup.clone(), sharing, self.fleet.marks.now())
    }

    /// Whether the key's response is known to be one that callers like this one share.
    pub fn is_known(&self, request: &CacheRequest, lookup: &Lookup) -> bool {
        lookup.prior.is_some() || self.markers.was_stored(request)
    }

    pub async fn run(&self, fetch: &mut Fetch) -> (FetchResult, Remainder) {
        if let Some(entry) = self.stored_meanwhile(fetch) {
            return (FetchResult::found(entry, Source::L1), Remainder::default());
        }
        let mut passed = match pass_guard(fetch).await {
            Ok(passed) => passed,
            Err(error) => {
                return (FetchResult::failed(error, Some(Audience::Plain)), Remainder::default());
            }
        };
        if matches!(fetch.sharing, Sharing::Local | Sharing::Never(_)) {
            let (result, next) = self.ask_origin(fetch, &mut passed).await;
            return (result, Remainder { lease: None, next });
        }
        let lease = match self.l2.read_or_lease(fetch).await {
            Continue(lease) => lease,
            Break(result) => {
                if let FetchResult::Stored { entry, .. } = &result
                    && entry.envelope.terms.meaning == Meaning::Success
                {
                    passed.found();
                }
                return (result, Remainder::default());
            }
        };
        let (result, next) =
            Lease::renew_during(lease.as_ref(), self.ask_origin(fetch, &mut passed)).await;
        match (&result, lease, next) {
            // A client that tries again at once must not find this lease, and inherit its failure.
            (FetchResult::Failed { .. }, Some(lease), Next::Tell(change)) => {
                Box::pin(lease.release_now(fetch, &change)).await;
                (result, Remainder::default())
            }
            (_, lease, next) => (result, Remainder { lease, next }),
        }
    }

    /// `ended` is called once later requests can no longer read this fetch's body.
    pub async fn finish(
        &self,
        fetch: &Fetch,
        Remainder { lease, next }: Remainder,
        ended: impl FnOnce(),
    ) {
        let change = match next {
            Next::Tell(change) => change,
            Next::Fill(body) => {
                Box::pin(Lease::renew_during(lease.as_ref(), self.fill(fetch, *body))).await
            }
        };
        ended();
        if let Some(lease) = lease {
            self.l2.commit(fetch, lease, change).await;
        }
    }

    /// The last flight may have ended between this request's miss and the start of its own.
    fn stored_meanwhile(&self, fetch: &Fetch) -> Option<Arc<Entry>> {
        if fetch.sharing != Sharing::Flight {
            return None;
        }
        let (latest, usability) = self.l1.peek(&fetch.request, self.clock.now());
        latest
            .prior
            .filter(|entry| usability == Usability::Fresh && Some(entry.id) != fetch.lookup.seen)
    }

    async fn ask_origin(&self, fetch: &mut Fetch, passed: &mut Passed) -> (FetchResult, Next) {
        let (fetched, tags) = match self.call(fetch, passed).await {
            Ok(fetched) => fetched,
            Err(error) => return self.fail(fetch, error),
        };
        let (request, response) = (&*fetch.request, &fetched.response);
        let waiters = fetch.progress.as_ref().map_or(0, |progress| progress.waiters.load(Relaxed));
        let (prior, pin) =
            (fetch.lookup.prior.as_deref(), self.l1.pinned.request_for(request.key.as_bytes()));
        let circumstances = Circumstances {
            // If one clock is ahead of the origin's, the other must not make responses look old.
            received: time::unix_now().min(self.store.unix_now()),
            heat: self.l1.hot_keys.heat(prior.map(|prior| &prior.hit_rate), waiters),
            pin: pin.as_deref(),
            draw: fastrand::f64(),
        };
        let judged = storability::judge(fetch, response, tags, &circumstances);
        let has_stale =
            || prior.is_some_and(|prior| self.l1.can_stand_in(prior, request, self.clock.now()));
        if storability::is_failure(fetch, response, judged.is_ok(), has_stale) {
            return Box::pin(self.pass_on_failure(fetch, fetched)).await;
        }
        match judged {
            Ok(storable) if storability::is_whole(fetch, response) => {
                self.store(fetch, fetched, storable).await
            }
            Ok(storable) => {
                self.markers.settle(request, fetch.lookup.place(request), storable.terms.audience);
                let own = self.for_its_client(fetch, fetched, Reason::Partial).into();
                let is_part_of_storable = fetch.mode == FetchMode::Ranged;
                (FetchResult::Private { own, marker: None, is_part_of_storable }, Next::default())
            }
            Err(reason) => self.pass_on(fetch, fetched, reason),
        }
    }

    /// Calls the origin, and once more if the gateway's changes to the request spoiled the answer.
    async fn call(
        &self,
        fetch: &mut Fetch,
        passed: &mut Passed,
    ) -> Result<(Fetched, Vec<Bytes>), Error> {
        let started = self.clock.now();
        // Checked after the fetch was dated, so that a 304 cannot carry a copy across a purge.
        fetch.lookup.prior.take_if(|prior| !self.l1.is_valid(prior, started));
        loop {
            let (request, headers) = (&*fetch.request, || fetch.origin_headers());
            let (mut response, mut tags) =
                self.upstream.call(request, fetch.method(), &headers, None, passed).await?;
            let head = &mut response.head;
            if storage::is_refusal(head.status)
                && fetch.method() != request.method
                && request.method == Method::HEAD
            {
                fetch.mode = FetchMode::AsAsked;
                continue;
            }
            let confirmed = if head.status == StatusCode::NOT_MODIFIED {
                fetch.revalidated().cloned()
            } else {
                None
            };
            if let Some(prior @ Entry { envelope, .. }) = confirmed.as_deref() {
                if !conditional::confirms(envelope, &head.headers) {
                    self.l1.store.remove(prior);
                    (fetch.lookup.prior, fetch.lookup.seen) = (None, None);
                    continue;
                }
                head.headers =
                    conditional::updated_headers(envelope, std::mem::take(&mut head.headers));
                (head.status, response.meaning) = (envelope.status, envelope.terms.meaning);
                tags.extend_from_slice(&envelope.tags);
            }
            return Ok((Fetched { response, confirmed, started }, tags));
        }
    }

    async fn store(
        &self,
        fetch: &Fetch,
        mut fetched: Fetched,
        storable: Storable,
    ) -> (FetchResult, Next) {
        let (request, began) = (&*fetch.request, Instant::now());
        let body = &mut fetched.response.body;
        let whole = match timeout_at(began + MOMENT, self.buffer(body, request.route.max_body()))
            .await
        {
            Ok(Ok(Buffered::Complete)) => Some(whole_body(&mut fetched)),
            Ok(Ok(Buffered::TooLarge)) => return self.pass_on(fetch, fetched, Reason::TooLarge),
            Ok(Ok(Buffered::NoRoom)) => return self.pass_on(fetch, fetched, Reason::BuffersFull),
            Ok(Err(error)) => return self.fail(fetch, error),
            Err(_) => None,
        };
        let Fetched { mut response, confirmed, started } = fetched;
        let is_whole = whole.is_some();
        let Made { entry, withheld } =
            make_entry(fetch, &mut response, whole, storable, self.clock.now() - started);
        if request.is_for_client() {
            entry.hit_rate.count_miss(false);
        }
        let outcome = if confirmed.is_some() {
            Outcome::Revalidated
        } else {
            Outcome::Stored(fetch.lookup.why)
        };
        let (entry, source) = (
            Arc::new(entry),
            Source::Origin { tick: fetch.began.tick, sent: response.sent, outcome, withheld },
        );
        if is_whole {
            let change = self.keep(fetch, entry.clone());
            return (FetchResult::found(entry, source), Next::Tell(change));
        }
        let is_for_a_range =
            fetch.mode == FetchMode::Whole && range::of_bytes(&request.headers).is_some();
        let (growing, filling, waiters) = body::publish(response.body, is_for_a_range);
        // Longer than one pause may be, so that an origin which falls silent counts as failed.
        let deadline = began + 2 * request.route.endpoint.origin.settings.timeout;
        let slow = SlowBody { head: entry.clone(), filling, waiters, started, deadline };
        (FetchResult::Stored { entry, source, growing: Some(growing) }, Next::Fill(Box::new(slow)))
    }

    async fn buffer(&self, body: &mut OriginBody, limit: usize) -> Result<Buffered, Error> {
        loop {
            if let Some(end) = body.buffer_chunk(limit).await? {
                return Ok(end);
            }
            self.l1.store.make_room();
        }
    }

    /// Reads the rest of a body that has been published, and stores it if it still can be.
    async fn fill(
        &self,
        fetch: &Fetch,
        SlowBody { head, mut filling, waiters, started, deadline }: SlowBody,
    ) -> Change {
        let limit = fetch.request.route.max_body();
        let read = timeout_at(deadline, async {
            while !filling.step(limit, &self.budget).await? {
                self.l1.store.make_room();
            }
            Ok(())
        });
        let (end, change) = match read.await.unwrap_or(Err(NotStored::Because(Reason::Stream))) {
            Ok(()) => {
                let entry =
                    Arc::new(head.with_body(filling.into_whole(), self.clock.now() - started));
                (Ok(entry.clone()), self.keep(fetch, entry))
            }
            Err(failed @ NotStored::Failed(error)) => {
                filling.fail(error);
                (Err(failed), self.back_off(fetch, error, None))
            }
            Err(unstored @ NotStored::Because(reason)) => {
                tokio::spawn(filling.relay(limit, self.budget.clone()));
                (Err(unstored), self.mark_unstorable(fetch, head.envelope.status, reason).1)
            }
        };
        let _ = waiters.send(end);
        change
    }

    fn keep(&self, fetch: &Fetch, entry: Arc<Entry>) -> Change {
        let request = &*fetch.request;
        self.l1.insert(&entry, request, self.clock.now());
        self.markers.settle(request, fetch.lookup.place(request), entry.envelope.terms.audience);
        Change::Store(entry)
    }

    /// Gives an unstorable response to the request that it was fetched for.
    fn pass_on(&self, fetch: &Fetch, fetched: Fetched, reason: Reason) -> (FetchResult, Next) {
        let (marker, change) = self.mark_unstorable(fetch, fetched.response.head.status, reason);
        let own = self.for_its_client(fetch, fetched, reason).into();
        (FetchResult::Private { own, marker, is_part_of_storable: false }, Next::Tell(change))
    }

    /// Has later requests skip the queue, and ends the stored copy if it should. Gives the marker
    /// for those who are waiting now.
    fn mark_unstorable(
        &self,
        fetch: &Fetch,
        status: StatusCode,
        reason: Reason,
    ) -> (Option<Marker>, Change) {
        let (request, marker) =
            (&*fetch.request, self.marker(fetch, MarkerKind::HitForMiss { reason }));
        // These answer one request's range, conditions or head, and say nothing about the next.
        if matches!(status.as_u16(), 412 | 416 | 417 | 431)
            || matches!(fetch.sharing, Sharing::Never(_))
        {
            return (None, Change::None);
        }
        // There may be room for the next request, but hardly for those that are waiting.
        if reason == Reason::BuffersFull {
            return (Some(marker), Change::None);
        }
        let displaces = storability::displaces(fetch, status);
        if displaces {
            self.l1.remove_answers_to(request);
        }
        self.markers.write(request, fetch.lookup.place(request), marker);
        (Some(marker), Change::Mark { marker, displaces })
    }

    fn for_its_client(&self, fetch: &Fetch, mut fetched: Fetched, reason: Reason) -> Served {
        let outcome = Outcome::Uncached {
            why: fetch.lookup.why,
            reason,
            header: storability::header_to_blame(
                &fetch.request,
                &fetched.response.head.headers,
                reason,
            ),
        };
        if fetched.confirmed.is_some() {
            let (body, storable) =
                (whole_body(&mut fetched), Storable::for_one_use(fetched.response.meaning));
            let Made { entry, withheld } =
                make_entry(fetch, &mut fetched.response, Some(body), storable, 0);
            return Served::Entry { entry: Arc::new(entry), outcome, withheld };
        }
        let mut answer = Answer::relayed(fetched.response, outcome);
        if fetch.mode != FetchMode::AsAsked {
            // The origin was not given the client's conditions, so they are met here.
            answer.meet_conditions(&fetch.request.headers);
        }
        Served::Answer(answer)
    }

    /// Gives an origin's error to its client, and a copy to the waiters if they may see it.
    async fn pass_on_failure(
        &self,
        fetch: &Fetch,
        Fetched { mut response, .. }: Fetched,
    ) -> (FetchResult, Next) {
        let error = Error::OriginFailed { status: response.head.status.as_u16() };
        // Reading a short body to its end also saves its connection for the next call.
        let page = match timeout(MOMENT, response.body.buffer(SMALL_BODY)).await {
            Ok(Err(broken)) => return self.fail(fetch, broken),
            Ok(Ok(Buffered::Complete))
                if fetch.sharing == Sharing::Flight && fetch.method() == Method::GET =>
            {
                storability::judge_error_page(&fetch.request, &response)
            }
            _ => None,
        };
        let page = page.map(|storable| {
            let body = Bytes::copy_from_slice(response.body.buffered());
            Arc::new(make_entry(fetch, &mut response, Some(body), storable, 0).entry)
        });
        let change = self.back_off(fetch, error, response.retry_after);
        let own = Served::Answer(Answer::relayed(
            response,
            Outcome::Failed { why: Some(fetch.lookup.why), error },
        ));
        let concerns = Some(fetch.request.caller.needs);
        (FetchResult::Failed { error, own: own.into(), concerns, page }, Next::Tell(change))
    }

    fn fail(&self, fetch: &Fetch, error: Error) -> (FetchResult, Next) {
        if error.is_origin_failure() {
            let result = FetchResult::failed(error, Some(fetch.request.caller.needs));
            return (result, Next::Tell(self.back_off(fetch, error, None)));
        }
        // A refresh or a warm job was refused, but a client's request may be admitted: let waiters retry.
        (
            FetchResult::failed(error, fetch.request.is_for_client().then_some(Audience::Plain)),
            Next::default(),
        )
    }

    /// Requests that go alone do not back each other off: the breaker is there for them.
    fn back_off(&self, fetch: &Fetch, error: Error, asked: Option<Millis>) -> Change {
        if fetch.sharing != Sharing::Flight {
            return Change::None;
        }
        let (request, place) = (&*fetch.request, fetch.lookup.place(&fetch.request));
        let in_a_row =
            self.markers.failures_in_a_row(request, place, self.clock.now()).saturating_add(1);
        let marker =
            self.marker(fetch, MarkerKind::Backoff { error, in_a_row, asked: asked.unwrap_or(0) });
        self.markers.write(request, place, marker);
        Change::Mark { marker, displaces: false }
    }

    fn marker(&self, fetch: &Fetch, kind: MarkerKind) -> Marker {
        Marker {
            kind,
            needs: fetch.request.caller.needs,
            written: self.clock.now(),
            tick: fetch.began.tick,
        }
    }
}

async fn pass_guard(fetch: &Fetch) -> Result<Passed, Error> {
    // An operator who warms or pins a URL vouches for it.
    if fetch.is_known_to_exist()
        || matches!(fetch.request.purpose, Purpose::Warm { .. } | Purpose::Pin { .. })
    {
        return Ok(Passed::known());
    }
    Upstream::pass_guard(&fetch.request).await
}

fn whole_body(fetched: &mut Fetched) -> Bytes {
    match &fetched.confirmed {
        Some(confirmed) => confirmed.envelope.body.clone(),
        None => fetched.response.body.take_buffer().freeze(),
    }
}
