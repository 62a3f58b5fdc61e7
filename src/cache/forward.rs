//! Calling the origin, and the requests that go straight there: writes, upgrades and the like.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http::response::Parts;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio_util::io::InspectReader;

use super::ask::Purpose;
use super::rescue::{Failure, without_stale};
use super::resolve::within_wait_timeout;
use super::respond::{Answer, Served};
use super::{Ask, Engine};
use crate::guard::{Guard, Ids, Verdict};
use crate::model::{
    Audience, Body, Error, Event, Forward, Meaning, Outcome, Reason, Response, Target, mark, time,
};
use crate::origin::{Call, OriginBody, Priority, Reply, Upload};
use crate::policy::storage::Ignorable;
use crate::policy::url::Typed;
use crate::policy::{forwarding, location, tags};

impl Answer {
    pub(super) fn relayed(head: Parts, body: Body, meaning: Meaning, outcome: Outcome) -> Self {
        Self {
            response: Response::from_parts(head, body),
            outcome,
            not_found: meaning == Meaning::NotFound,
        }
    }
}

impl Failure {
    pub(super) fn relaying(reply: Reply, why: Forward) -> Self {
        let error = Error::OriginFailed { status: reply.head.status.as_u16() };
        let outcome = Outcome::Failed { why: Some(why), error };
        let answer = Answer::relayed(reply.head, reply.body.into_body(), reply.meaning, outcome);
        Self { error, reply: Some(Box::new(Served::Answer(answer))) }
    }
}

impl Ask {
    /// Gives true if the request should be queued with those for things known to exist.
    async fn pass_guard(&self) -> Result<bool, Error> {
        match self.route.guard.as_ref().filter(|_| self.is_read()) {
            Some(guard) => Ok(guard.judge(&self.guarded_ids()).await? == Verdict::Known),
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
        ask: &Ask,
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
        if ask.is_read() && route.settings.cache && route.rules.ignores(Ignorable::SetCookie) {
            response.remove(header::SET_COOKIE);
        }
        let tags = tags::take(response);
        if ask.is_read() && reply.meaning == Meaning::Success && route.guard.is_some() {
            self.learn_from_read(ask);
        }
        Ok((reply, tags))
    }

    fn learn_from_read(self: &Arc<Self>, ask: &Ask) {
        let ids = ask.guarded_ids();
        let Some(guard) = ask.route.guard.clone().filter(|guard| guard.has(&ids) == Some(false))
        else {
            return;
        };
        guard.learn_here(&ids);
        let engine = self.clone();
        self.tasks.spawn(async move { engine.announce_for_write(&guard.learn(&ids).await).await });
    }

    async fn announce_for_write(&self, events: &[Event]) {
        if !events.is_empty() {
            let patience = self.store.configured().map(|redis| redis.timeout());
            self.fleet.announce(events, patience.unwrap_or_default()).await;
        }
    }

    /// Answers a request that is not [cacheable](Ask::is_cacheable), or that has a body.
    pub async fn pass(self: Arc<Self>, ask: Ask, upload: Option<Upload>) -> Answer {
        if ask.method.is_safe() {
            let (why, reason) = match ask.route.settings.cache {
                _ if !ask.is_read() => (Forward::Method, Reason::Method),
                true => (Forward::Request, Reason::Request),
                false => (Forward::Bypass, Reason::CacheOff),
            };
            return self.relay(&ask, upload, why, reason).await;
        }
        // In a task of its own, so that the purge follows the write even if the client leaves.
        let write = self.tasks.clone().spawn(async move {
            let answer = self.relay(&ask, upload, Forward::Method, Reason::Method).await;
            let (mut events, created) = self.effects_of(&ask, &answer);
            for (guard, ids) in created {
                events.extend(guard.learn(&ids).await);
            }
            self.announce_for_write(&events).await;
            answer
        });
        write.await.unwrap_or_else(|_| Answer::error(Error::OriginBroke, Some(Forward::Method)))
    }

    pub(super) async fn relay(
        self: &Arc<Self>,
        ask: &Ask,
        upload: Option<Upload>,
        why: Forward,
        reason: Reason,
    ) -> Answer {
        let relayed = within_wait_timeout(ask, self.try_relay(ask, upload, why, reason)).await;
        relayed.unwrap_or_else(|failure| match (failure.error, without_stale(ask, why, failure)) {
            (_, Served::Answer(answer)) => answer,
            (error, Served::Entry { .. }) => Answer::error(error, Some(why)),
        })
    }

    /// On a route with `wait_timeout` the call outlasts the wait, so that its slot stays taken and
    /// the breaker learns how it ended.
    pub(super) async fn try_relay(
        self: &Arc<Self>,
        ask: &Ask,
        upload: Option<Upload>,
        why: Forward,
        reason: Reason,
    ) -> Result<Answer, Failure> {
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
        ask: &Ask,
        upload: Option<Upload>,
        why: Forward,
        reason: Reason,
    ) -> Result<Answer, Failure> {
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

    /// What a write purges (RFC 9111 §4.4, RFC 9875 §3), and the ids that it shows to exist.
    fn effects_of(&self, ask: &Ask, answer: &Answer) -> (Vec<Event>, Vec<(Arc<Guard>, Ids)>) {
        let (status, response) = (answer.response.status(), answer.response.headers());
        let soft = match answer.outcome.error() {
            _ if status.is_success() || status.is_redirection() => false,
            // The origin may have applied it. Freshness ends, but a stale copy may yet be needed.
            Some(Error::OriginTimeout | Error::OriginBroke) => true,
            _ => return Default::default(),
        };
        let named = |name| {
            let reference =
                response.get(name).and_then(|value: &HeaderValue| value.to_str().ok())?;
            location::on_same_site(ask.authority(), ask.url(), reference)
        };
        let (created, described) = (named(header::LOCATION), named(header::CONTENT_LOCATION));
        let routes = self.routes();
        let typed = |url: &str| {
            Typed::parse(url)
                .ok()
                .map(|typed| Typed { authority: Some(ask.authority().into()), ..typed })
        };
        let urls =
            [Some(ask.url()), created.as_deref(), described.as_deref()].into_iter().flatten();
        let mut targets: Vec<_> =
            urls.filter_map(typed).flat_map(|url| routes.url_targets(&url)).collect();
        targets.extend(tags::invalidated(response).iter().map(|group| Target::tag(group)));
        targets.dedup();
        let events = targets.into_iter().map(|target| Event::Purge { target, soft }).collect();

        let succeeded =
            status.is_success() && !answer.not_found && answer.outcome.error().is_none();
        let written = Some(ask.url()).filter(|_| ask.method != Method::DELETE);
        let created = created.as_deref().filter(|_| status == StatusCode::CREATED);
        let existing =
            [written, created].into_iter().flatten().filter(|_| succeeded).filter_map(typed);
        (events, existing.flat_map(|url| routes.guarded_ids(&url)).collect())
    }

    /// Answers a WebSocket handshake, and joins the two connections if the origin accepts it.
    pub async fn upgrade(self: Arc<Self>, ask: Ask, client: OnUpgrade) -> Answer {
        let with_upgrade = |mut headers: HeaderMap| {
            headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
            headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
            headers
        };
        let headers = || with_upgrade(ask.origin_headers());
        let handshake =
            async { self.call(&ask, Method::GET, &headers, None, ask.pass_guard().await?).await };
        let Reply { mut head, body, meaning, .. } = match handshake.await {
            Ok((reply, _)) => reply,
            Err(error) => return Answer::error(error, Some(Forward::Request)),
        };
        let outcome =
            Outcome::Uncached { why: Forward::Request, reason: Reason::Request, header: None };
        let Some(origin) = head
            .extensions
            .remove::<OnUpgrade>()
            .filter(|_| head.status == StatusCode::SWITCHING_PROTOCOLS)
        else {
            return Answer::relayed(head, body.into_body(), meaning, outcome);
        };
        tokio::spawn(tunnel(client, origin, body));
        head.headers = with_upgrade(head.headers);
        Answer::relayed(head, Body::empty(), meaning, outcome)
    }
}

/// `permit` is the handshake's body, which holds the stream's place under the origin's cap.
async fn tunnel(client: OnUpgrade, origin: OnUpgrade, permit: OriginBody) {
    let Ok((client, origin)) = tokio::try_join!(client, origin) else { return };
    let last_read = AtomicI64::new(time::now());
    let watched = |side| {
        InspectReader::new(TokioIo::new(side), |_: &[u8]| last_read.store(time::now(), Relaxed))
    };
    let (mut client, mut origin) = (watched(client), watched(origin));
    let fall_silent = async {
        let left = || {
            permit
                .idle_timeout()
                .saturating_sub(time::duration(time::now() - last_read.load(Relaxed)))
        };
        while left() > Duration::ZERO {
            tokio::time::sleep(left()).await;
        }
    };
    tokio::select! {
        _ = tokio::io::copy_bidirectional(&mut client, &mut origin) => {}
        () = fall_silent => {}
    }
}
