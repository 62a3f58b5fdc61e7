//! One route's way to its origin: the breaker, the limits, one retry, and a verdict on the reply.

use std::sync::Arc;
use std::time::Instant;

use http::response::Parts;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use percent_encoding::percent_decode;

use super::breaker::{Breaker, BreakerState, Ticket};
use super::limits::Permit;
use super::{Buffers, Origin, OriginBody, Priority, Step, Upload};
use crate::config;
use crate::model::time::{self, Millis};
use crate::model::{Error, Meaning, mark};
use crate::policy::classify::Classifier;
use crate::policy::coding::Coding;
use crate::policy::location::{self, Mapping};
use crate::policy::{fields, forwarding, storage};

/// Larger bodies are classified off the request threads.
const CLASSIFIED_INLINE: usize = 16 * 1024;

pub struct Call<'a> {
    pub method: Method,
    /// The normal path and query, as the client asked for them.
    pub url: &'a str,
    /// Called for each try, since a try uses its headers up.
    pub headers: &'a (dyn Fn() -> HeaderMap + Sync),
    pub upload: Option<Upload>,
    pub priority: Priority,
    /// Whether the origin sees the gateway as the caller, and not some client.
    pub in_own_name: bool,
}

pub struct Reply {
    /// Cleaned of hop-by-hop headers, and with locations as clients need them.
    pub head: Parts,
    pub body: OriginBody,
    pub meaning: Meaning,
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
    buffers: Arc<Buffers>,
}

impl Endpoint {
    /// The breaker of the endpoint that this one `replaces` carries over, if the origin does.
    pub fn new(
        route: &config::Route,
        origin: Arc<Origin>,
        buffers: Arc<Buffers>,
        replaces: Option<&Self>,
    ) -> Self {
        let kept = replaces.filter(|old| Arc::ptr_eq(&old.origin, &origin));
        Self {
            route: route.name.clone(),
            breaker: kept.map_or_else(
                || {
                    Arc::new(Breaker::new(
                        origin.settings.breaker,
                        time::millis(origin.settings.timeout),
                    ))
                },
                |old| old.breaker.clone(),
            ),
            strip_prefix: route.strip_prefix.clone().unwrap_or_default(),
            classifier: route.classifier().map(Arc::new),
            max_body: route.max_body.as_u64() as usize,
            buffers,
            origin,
        }
    }

    pub fn breaker_state(&self) -> BreakerState {
        self.breaker.state(time::now())
    }

    pub async fn call(&self, call: Call<'_>) -> Result<Reply, Error> {
        let key = mark::url(call.url);
        let mut now = time::now();
        let mut ticket = self.breaker.admit(now)?;
        let mut first_error = None;
        let result = loop {
            let permit;
            (ticket, permit) = match self.clear(&call, ticket, now).await {
                Ok(cleared) => cleared,
                Err(refusal) => return Err(first_error.unwrap_or(refusal)),
            };
            let result = self.try_once(&call, permit).await;
            now = result.as_ref().map_or_else(|_| time::now(), |reply| reply.arrived);
            let verdict = result.as_ref().map(|reply| reply.meaning).map_err(|error| *error);
            if verdict.is_err_and(|error| !error.is_origin_failure()) {
                return result;
            }
            self.origin.record(key, verdict);
            match verdict {
                Err(error) if first_error.is_none() && self.may_retry(&call, error) => {
                    first_error = Some(error)
                }
                _ => break result,
            }
        };
        let failed = !result.as_ref().is_ok_and(|reply| reply.meaning != Meaning::Failure);
        match ticket.record(key, failed, now) {
            Some(BreakerState::Closed) => tracing::info!(route = self.route, "the breaker closed"),
            Some(_) => {
                tracing::warn!(route = self.route, "the origin keeps failing; the breaker is open")
            }
            None => {}
        }
        result
    }

    /// Passes every limit. The wait may be long, so what can change during it is checked again.
    async fn clear<'t>(
        &self,
        call: &Call<'_>,
        ticket: Ticket<'t>,
        now: Millis,
    ) -> Result<(Ticket<'t>, Permit), Error> {
        let Origin { members, limits, .. } = &*self.origin;
        members.check_pause(call.in_own_name, now)?;
        let permit = limits.admit(call.priority).await?;
        let now = time::now();
        members.check_pause(call.in_own_name, now)?;
        let ticket = ticket.confirm(now)?;
        limits.spend_quota(call.priority).await?;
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

    async fn try_once(&self, call: &Call<'_>, permit: Permit) -> Result<Reply, Error> {
        let origin = &*self.origin;
        let started = Instant::now();
        let sent = time::at(started.into());
        let member = origin.members.choose(sent);
        let urls = &origin.settings.url;
        let mapping = Mapping { members: (&urls[member], urls), strip_prefix: &self.strip_prefix };
        let url = mapping.at_origin(call.url, origin.aliases.blank(member));
        let request = origin.request(member, call.method.clone(), url, (call.headers)());
        let (client, seat) = origin.pools.choose(sent);
        let mut permit = permit.with(seat);
        let response = origin.exchange(client, request, call.upload.as_ref(), started.into()).await;
        let arrived = time::now();
        let answered = !response.as_ref().is_err_and(Error::is_origin_failure);
        if let (true, Err(error @ Error::OriginUnreachable)) =
            (origin.members.report(member, answered, arrived), &response)
        {
            tracing::warn!(origin = origin.name, member = %urls[member], "{error}; log.level = \"debug\" gives causes");
        }

        let (mut head, body) = response?.into_parts();
        forwarding::clean_response(&mut head.headers, head.version);
        self.rewrite_links(&mut head.headers, mapping);
        self.drop_echoes(&mut head.headers);
        self.heed_retry_after(&head, member, call.in_own_name, arrived);
        let is_stream = head.status == StatusCode::SWITCHING_PROTOCOLS
            || fields::is_event_stream(&head.headers);
        let mut idle_timeout = origin.settings.timeout;
        if is_stream {
            (permit, idle_timeout) =
                (origin.limits.stream_permit()?, origin.settings.stream_idle_timeout);
        }
        let mut body = OriginBody::new(body, Some(permit), idle_timeout);
        let meaning = match &self.classifier {
            Some(classifier)
                if head.status == StatusCode::OK
                    && !is_stream
                    && !fields::is_json_stream(&head.headers) =>
            {
                let judged = tokio::time::timeout(
                    2 * idle_timeout,
                    self.classify(classifier, &head.headers, &mut body),
                );
                Box::pin(judged).await.map_err(|_| Error::OriginTimeout)??
            }
            _ => storage::meaning(head.status),
        };
        Ok(Reply { head, body, meaning, sent, arrived })
    }

    fn rewrite_links(&self, response: &mut HeaderMap, mapping: Mapping) {
        let secrets = &self.origin.settings.set_query;
        for (name, value) in response.iter_mut() {
            let is_location = name == header::LOCATION || name == header::CONTENT_LOCATION;
            if !is_location && (secrets.is_empty() || name != header::LINK) {
                continue;
            }
            let mut text = String::from_utf8_lossy(value.as_bytes()).into_owned();
            let public = is_location.then(|| mapping.for_clients(&text)).flatten();
            if public.is_some() || !secrets.is_empty() {
                text = secrets.keys().fold(public.unwrap_or(text), |text, name| {
                    location::without_parameter(&text, name)
                });
                *value =
                    HeaderValue::try_from(text).unwrap_or_else(|_| HeaderValue::from_static(""));
            }
        }
    }

    /// For a secret that the origin has echoed in a form that cannot be cut out, such as a URL
    /// inside a URL.
    fn drop_echoes(&self, response: &mut HeaderMap) {
        let secrets = self.origin.settings.hunted_secrets();
        for secret in secrets {
            let echoes = |value: &HeaderValue| {
                let once = percent_decode(value.as_bytes()).decode_utf8_lossy();
                once.contains(secret)
                    || percent_decode(once.as_bytes()).decode_utf8_lossy().contains(secret)
            };
            let names: Vec<_> = response
                .iter()
                .filter(|(_, value)| echoes(value))
                .map(|(name, _)| name.clone())
                .collect();
            fields::remove_where(response, |name| names.contains(name));
        }
    }

    /// A 503 speaks for the member. A 429 speaks for one caller, who must not silence the others.
    fn heed_retry_after(&self, head: &Parts, member: usize, in_own_name: bool, now: Millis) {
        let until = || {
            let asked = fields::retry_after(&head.headers, time::unix_now())?;
            Some(now + asked.min(time::millis(self.origin.settings.max_retry_after)))
        };
        match head.status.as_u16() {
            503 if let Some(until) = until() => self.origin.members.pause(member, until),
            429 if in_own_name && let Some(until) = until() => self.origin.members.throttle(until),
            _ => {}
        }
    }

    async fn classify(
        &self,
        classifier: &Arc<Classifier>,
        response: &HeaderMap,
        body: &mut OriginBody,
    ) -> Result<Meaning, Error> {
        // What starts like no JSON document is passed on at once, however long it goes on.
        let coding = Coding::of(response);
        let first = body.step(self.max_body, &self.buffers).await?;
        let start = body.buffered().trim_ascii_start().first();
        let is_other =
            coding == Some(Coding::Identity) && start.is_some_and(|b| !b"{[\xef".contains(b));
        let Some(coding) = coding.filter(|_| !is_other && !matches!(first, Step::TooLarge)) else {
            return Ok(Meaning::Success);
        };
        if !matches!(body.buffer(self.max_body, &self.buffers).await?, Step::Complete) {
            return Ok(Meaning::Success);
        }
        if coding == Coding::Identity && body.buffered().len() <= CLASSIFIED_INLINE {
            return Ok(classifier.meaning(body.buffered()));
        }
        let (classifier, coded, limit) =
            (classifier.clone(), body.buffered().to_vec(), self.max_body);
        let judge = move || {
            coding
                .decode(&coded, limit)
                .map_or(Meaning::Success, |plain| classifier.meaning(&plain))
        };
        tokio::task::spawn_blocking(judge).await.map_err(|_| Error::OriginBroke)
    }
}
