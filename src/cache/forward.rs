//! Calling the origin, and the requests that go straight there: writes, upgrades and the like.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use http::response::Parts;
use http::{HeaderMap, Method, header};

use super::ask::Purpose;
use super::rescue::{Failure, without_stale};
use super::resolve::within_wait_timeout;
use super::respond::Answer;
use super::{CacheRequest, Engine};
use crate::model::{Audience, Body, Error, Forward, Meaning, Outcome, Reason, Response, mark};
use crate::origin::{Call, Priority, Reply, Upload};
use crate::policy::storage::Ignorable;
use crate::policy::{forwarding, tags};

impl Answer {
    pub(super) fn relayed(head: Parts, body: Body, meaning: Meaning, outcome: Outcome) -> Self {
        Self::new(Response::from_parts(head, body), outcome, meaning == Meaning::NotFound)
    }
}

impl Failure<Answer> {
    pub(super) fn relaying(reply: Reply, why: Forward) -> Self {
        let error = Error::OriginFailed { status: reply.head.status.as_u16() };
        let outcome = Outcome::Failed { why: Some(why), error };
        let answer = Answer::relayed(reply.head, reply.body.into_body(), reply.meaning, outcome);
        Self { error, reply: Some(Box::new(answer)) }
    }
}

impl CacheRequest {
    /// Gives true if the request should be queued with those for things known to exist.
    pub(super) async fn pass_guard(&self) -> Result<bool, Error> {
        match self.route.guard.as_ref().filter(|_| self.is_read()) {
            Some(guard) => Ok(guard.judge(&self.guarded_ids()).await?.is_known),
            // A flood of junk is a flood of reads, and must not hold up writes.
            None => Ok(!self.is_read()),
        }
    }

    /// Whether the cache has any part in this request.
    pub fn is_cacheable(&self) -> bool {
        self.is_read() && self.route.settings.cache && !forwarding::bypasses_cache(&self.headers)
    }
}

impl Engine {
    /// Every fetch for a request goes through here. Gives the reply with the origin's tags taken off.
    pub(super) async fn call(
        self: &Arc<Self>,
        ask: &CacheRequest,
        method: Method,
        headers: &(dyn Fn() -> HeaderMap + Sync),
        upload: Option<Upload>,
        is_known: bool,
    ) -> Result<(Reply, Vec<Bytes>), Error> {
        let (route, url) = (&*ask.route, ask.url());
        let origin = &route.endpoint.origin;
        let priority = match ask.purpose {
            Purpose::Client if is_known || origin.knows(mark::url(url)) => Priority::Known,
            Purpose::Client => Priority::Unknown,
            Purpose::Refresh | Purpose::Pin { .. } => Priority::Refresh,
            Purpose::Warm { .. } => Priority::Warm,
        };
        let is_anonymous_read =
            ask.is_read() && !ask.caller.identified && ask.caller.needs == Audience::Plain;
        let in_own_name = is_anonymous_read || origin.settings.has_secrets();
        let mut reply = route
            .endpoint
            .call(Call { method, url, headers, upload, priority, in_own_name })
            .await?;

        let response = &mut reply.head.headers;
        if !response.contains_key(header::DATE) {
            let date = httpdate::fmt_http_date(std::time::SystemTime::now());
            response.insert(header::DATE, date.try_into().expect("a date is valid in a header"));
        }
        if ask.is_read() && route.settings.cache && ask.rules().ignores(Ignorable::SetCookie) {
            response.remove(header::SET_COOKIE);
        }
        for name in &route.settings.remove_response_headers {
            response.remove(name);
        }
        let tags = tags::take(response);
        if ask.is_read() && reply.meaning == Meaning::Success && route.guard.is_some() {
            self.learn_from_read(ask);
        }
        Ok((reply, tags))
    }

    /// Answers a request that is not [cacheable](CacheRequest::is_cacheable), or that has a body.
    pub async fn pass(self: Arc<Self>, ask: Arc<CacheRequest>, upload: Option<Upload>) -> Answer {
        if ask.method.is_safe() {
            let (why, reason) = match ask.route.settings.cache {
                _ if !ask.is_read() => (Forward::Method, Reason::Method),
                true => (Forward::Request, Reason::Request),
                false => (Forward::Bypass, Reason::CacheOff),
            };
            return self.relay(&ask, upload, why, reason).await;
        }
        self.write(ask, upload).await
    }

    pub(super) async fn relay(
        self: &Arc<Self>,
        ask: &Arc<CacheRequest>,
        upload: Option<Upload>,
        why: Forward,
        reason: Reason,
    ) -> Answer {
        let relayed =
            within_wait_timeout(ask, pin!(self.try_relay(ask, upload, why, reason))).await;
        relayed.unwrap_or_else(|failure| without_stale(ask, why, failure))
    }

    /// On a route with `wait_timeout` the call outlasts the wait, so that its slot stays taken and
    /// the breaker learns how it ended.
    pub(super) async fn try_relay(
        self: &Arc<Self>,
        ask: &Arc<CacheRequest>,
        upload: Option<Upload>,
        why: Forward,
        reason: Reason,
    ) -> Result<Answer, Failure<Answer>> {
        if ask.route.settings.wait_timeout.is_none() {
            return self.relay_call(ask, upload, why, reason).await;
        }
        let (engine, ask) = (self.clone(), ask.clone());
        let call =
            self.tasks.spawn(async move { engine.relay_call(&ask, upload, why, reason).await });
        call.await.unwrap_or(Err(Error::OriginBroke.into()))
    }

    async fn relay_call(
        self: &Arc<Self>,
        ask: &CacheRequest,
        upload: Option<Upload>,
        why: Forward,
        reason: Reason,
    ) -> Result<Answer, Failure<Answer>> {
        let is_known = ask.pass_guard().await?;
        let (reply, _) =
            self.call(ask, ask.method.clone(), &|| ask.origin_headers(), upload, is_known).await?;
        match reply.meaning {
            Meaning::Failure => Err(Failure::relaying(reply, why)),
            _ if reply.head.status.is_informational() => Err(Error::OriginBroke.into()),
            meaning => {
                let outcome = Outcome::Uncached { why, reason, header: None };
                Ok(Answer::relayed(reply.head, reply.body.into_body(), meaning, outcome))
            }
        }
    }
}
