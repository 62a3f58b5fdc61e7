//! One route's way to its origin: the breaker, the limits, one retry, and a verdict on the response.

use std::sync::Arc;

use http::response::Parts;
use http::{HeaderMap, Method, StatusCode, header};
use tokio::time::{Instant, timeout};

use super::admission::Permit;
use super::body::{Buffered, OriginBody};
use super::breaker::{Breaker, BreakerState, Caller, Ticket, Transition};
use super::health::OnBehalfOf;
use super::queue::Priority;
use super::transport::{Origin, Surroundings};
use super::upload::Upload;
use crate::config;
use crate::model::time::{self, Clock, Millis};
use crate::model::{Budget, Error, Meaning, Offload, mark};
use crate::policy::classify::Classifier;
use crate::policy::coding::Coding;
use crate::policy::location::Mapping;
use crate::policy::{fields, forwarding, range, storage};

/// Larger bodies are classified off the request threads.
const CLASSIFIED_INLINE: usize = 16 * 1024;

pub struct Call<'a> {
    pub method: Method,
    /// The path and query, as the client spelled them.
    pub url: &'a str,
    /// Called for each try, since a try uses its headers up.
    pub headers: &'a (dyn Fn() -> HeaderMap + Sync),
    pub upload: Option<Upload>,
    pub priority: Priority,
    pub behalf: OnBehalfOf,
    pub caller: Caller<'a>,
}

pub struct OriginResponse {
    /// Cleaned of hop-by-hop headers and secrets, and with locations as clients need them.
    pub head: Parts,
    pub body: OriginBody,
    pub meaning: Meaning,
    /// Whether `classify` could not judge the body for lack of room, so it may hide an error.
    pub is_unjudged: bool,
    /// Whether an earlier try broke off, and so may have been carried out.
    pub was_repeated: bool,
    /// The pause that a 429 or a 503 asks for, within `max_retry_after`.
    pub retry_after: Option<Millis>,
    pub sent: Millis,
    pub arrived: Millis,
}

pub struct Endpoint {
    pub origin: Arc<Origin>,
    route: String,
    breaker: Arc<Breaker>,
    strip_prefix: String,
    classifier: Option<Arc<Classifier>>,
    max_body: usize,
    pub budget: Arc<Budget>,
    offload: Arc<Offload>,
    clock: Clock,
}

impl Endpoint {
    /// The breaker of the endpoint that this one `replaces` carries over, if the origin does.
    pub fn new(
        route: &config::Route,
        origin: Arc<Origin>,
        surroundings: &Surroundings,
        replaces: Option<&Self>,
    ) -> Self {
        let breaker = match replaces {
            Some(old) if Arc::ptr_eq(&old.origin, &origin) => old.breaker.clone(),
            _ => Arc::new(Breaker::new(
                origin.settings.breaker,
                time::millis(origin.settings.timeout),
            )),
        };
        Self {
            route: route.name.clone(),
            breaker,
            strip_prefix: route.strip_prefix.clone().unwrap_or_default(),
            classifier: route.classifier().map(Arc::new),
            max_body: route.max_body.as_u64() as usize,
            budget: surroundings.budget.clone(),
            offload: surroundings.offload.clone(),
            clock: surroundings.clock,
            origin,
        }
    }

    pub fn breaker_state(&self) -> BreakerState {
        self.breaker.state(self.clock.now())
    }

    pub async fn call(&self, call: Call<'_>) -> Result<OriginResponse, Error> {
        let key = mark::url(call.url);
        let mut now = self.clock.now();
        let mut ticket = self.breaker.admit(call.caller, now)?;
        let (mut first_error, mut keeps_range) = (None, true);
        let mut result = loop {
            let permit;
            (ticket, permit) = match self.admit(&call, ticket, now).await {
                Ok(admitted) => admitted,
                Err(refusal) => return Err(first_error.unwrap_or(refusal)),
            };
            let result = self.try_once(&call, permit, keeps_range).await;
            now = result.as_ref().map_or_else(|_| self.clock.now(), |response| response.arrived);
            let verdict = result.as_ref().map(|response| response.meaning).map_err(|error| *error);
            if let Err(error) = verdict
                && !error.is_origin_failure()
            {
                return Err(first_error.unwrap_or(error));
            }
            self.origin.record(key, verdict);
            match &result {
                Err(error) if first_error.is_none() && self.may_retry(&call, *error) => {
                    first_error = Some(*error);
                }
                Ok(part) if keeps_range && self.must_be_whole(&call, &part.head) => {
                    keeps_range = false
                }
                _ => break result,
            }
        };
        if first_error == Some(Error::OriginBroke) {
            match &mut result {
                Ok(response) => response.was_repeated = true,
                // It must not seem as if nothing had been sent.
                Err(error @ Error::OriginUnreachable) => *error = Error::OriginBroke,
                Err(_) => {}
            }
        }
        let failed = !result.as_ref().is_ok_and(|response| response.meaning != Meaning::Failure);
        match ticket.record(key, failed, now) {
            Some(Transition::Closed) => tracing::info!(route = self.route, "the breaker closed"),
            Some(Transition::OpenedToCaller) => tracing::warn!(
                route = self.route,
                "one caller's calls keep failing; the breaker is open to that caller"
            ),
            Some(Transition::Opened) => {
                tracing::warn!(route = self.route, "the origin keeps failing; the breaker is open")
            }
            None => {}
        }
        result
    }

    /// Passes every limit. The wait may be long, so what can change during it is checked again.
    async fn admit<'t>(
        &self,
        call: &Call<'_>,
        ticket: Ticket<'t>,
        now: Millis,
    ) -> Result<(Ticket<'t>, Permit), Error> {
        let Origin { members, admission, .. } = &*self.origin;
        members.check_pause(call.behalf, now)?;
        let permit = admission.admit(call.priority).await?;
        let now = self.clock.now();
        members.check_pause(call.behalf, now)?;
        let ticket = ticket.confirm(now)?;
        admission.spend_quota(call.priority).await?;
        Ok((ticket, permit))
    }

    fn may_retry(&self, call: &Call, error: Error) -> bool {
        let repeatable = match error {
            // Nothing was sent, so any method may go to another member.
            Error::OriginUnreachable => self.origin.settings.url.len() > 1,
            Error::OriginBroke => call.method.is_idempotent(),
            _ => false,
        };
        repeatable && call.upload.as_ref().is_none_or(Upload::is_untouched)
    }

    fn must_be_whole(&self, call: &Call, response: &Parts) -> bool {
        self.origin.secrets.could_slip_through(response)
            && call.method == Method::GET
            && call.upload.is_none()
            && range::of_bytes(&(call.headers)()).is_some()
    }

    async fn try_once(
        &self,
        call: &Call<'_>,
        mut permit: Permit,
        keeps_range: bool,
    ) -> Result<OriginResponse, Error> {
        let (origin, upload, started) = (&*self.origin, call.upload.as_ref(), Instant::now());
        let sent = self.clock.at(started);
        let member = origin.members.choose(sent);
        let urls = &origin.settings.url;
        let mapping = Mapping { members: (&urls[member], urls), strip_prefix: &self.strip_prefix };
        let mut headers = (call.headers)();
        if !keeps_range {
            headers.remove(header::RANGE);
        }
        let request = origin.request(
            member,
            call.method.clone(),
            mapping.at_origin(call.url),
            headers,
            upload,
        )?;
        let exchanged = origin.exchange(member, request, upload, started).await;
        let arrived = self.clock.now();
        let answered = !exchanged.as_ref().is_err_and(Error::is_origin_failure);
        if origin.members.report(member, answered, arrived)
            && let Err(error @ Error::OriginUnreachable) = &exchanged
        {
            tracing::warn!(origin = origin.name, member = %urls[member], "{error}; log.level = \"debug\" gives causes");
        }

        let (response, connection) = exchanged?;
        let (mut head, body) = response.into_parts();
        forwarding::clean_response(&mut head.headers, head.version);
        rewrite_locations(&mut head.headers, mapping);
        origin.secrets.remove_from_head(&mut head);
        let retry_after = self.retry_after(&head);
        let until = retry_after.map(|pause| arrived + pause);
        // However many URLs one caller is refused on, that says as little as one URL does.
        let subject = until.and_then(|_| (call.caller)()).unwrap_or_else(|| mark::url(call.url));
        origin.members.heed(member, subject, head.status.as_u16(), until, call.behalf);

        let is_upgrade = head.status == StatusCode::SWITCHING_PROTOCOLS;
        let is_stream = is_upgrade || fields::is_event_stream(&head.headers);
        let mut idle_timeout = origin.settings.timeout;
        if is_stream {
            (permit, idle_timeout) =
                (origin.admission.stream_permit()?, origin.settings.stream_idle_timeout);
        }
        let mut body = OriginBody::new(body, connection, permit, idle_timeout, self.budget.clone());
        if !is_upgrade {
            body.release_if_ended();
            origin
                .secrets
                .mask_body(&mut head.headers, &mut body, self.max_body, &self.offload)
                .await?;
        }
        let meaning = match &self.classifier {
            Some(classifier)
                if head.status == StatusCode::OK
                    && !is_stream
                    && !fields::is_json_stream(&head.headers) =>
            {
                let judged =
                    timeout(2 * idle_timeout, self.classify(classifier, &head.headers, &mut body));
                Box::pin(judged).await.map_err(|_| Error::OriginTimeout)??
            }
            _ => Some(storage::meaning(head.status)),
        };
        let (is_unjudged, meaning) = (meaning.is_none(), meaning.unwrap_or(Meaning::Success));
        Ok(OriginResponse {
            head,
            body,
            meaning,
            is_unjudged,
            was_repeated: false,
            retry_after,
            sent,
            arrived,
        })
    }

    fn retry_after(&self, response: &Parts) -> Option<Millis> {
        if !matches!(response.status.as_u16(), 429 | 503) {
            return None;
        }
        let asked = fields::retry_after(&response.headers, time::unix_now())?;
        Some(asked.min(time::millis(self.origin.settings.max_retry_after)))
    }

    /// Nothing if there is no room to read the body in.
    async fn classify(
        &self,
        classifier: &Arc<Classifier>,
        response: &HeaderMap,
        body: &mut OriginBody,
    ) -> Result<Option<Meaning>, Error> {
        let Some(coding) = Coding::of(response) else { return Ok(Some(Meaning::Success)) };
        body.buffer_chunk(self.max_body).await?;
        // What starts like no JSON document is passed on at once, however long it goes on.
        let start = body.buffered().trim_ascii_start().first();
        if coding == Coding::Identity && start.is_some_and(|byte| !b"{[\xef".contains(byte)) {
            return Ok(Some(Meaning::Success));
        }
        match body.buffer(self.max_body).await? {
            Buffered::Complete => {}
            Buffered::TooLarge => return Ok(Some(Meaning::Success)),
            Buffered::NoRoom => return Ok(None),
        }
        if coding == Coding::Identity && body.buffered().len() <= CLASSIFIED_INLINE {
            return Ok(Some(classifier.meaning(body.buffered())));
        }
        let (classifier, coded, limit) =
            (classifier.clone(), body.buffered().to_vec(), self.max_body);
        let judged = self.offload.run(coding.likely_size(coded.len()), move || {
            coding
                .decode(&coded, limit)
                .map_or(Meaning::Success, |plain| classifier.meaning(&plain))
        });
        Ok(judged.await)
    }
}

fn rewrite_locations(response: &mut HeaderMap, mapping: Mapping) {
    for (name, value) in response.iter_mut() {
        if (name == header::LOCATION || name == header::CONTENT_LOCATION)
            && let Some(public) = mapping.for_clients(&String::from_utf8_lossy(value.as_bytes()))
            && let Ok(public) = public.try_into()
        {
            *value = public;
        }
    }
}
