//! What the fleet must be told of a request: what a write purges, and which ids exist.

use std::sync::Arc;

use http::{HeaderValue, Method, StatusCode, header};

use super::respond::Answer;
use super::{CacheRequest, Engine};
use crate::guard::{Guard, Ids};
use crate::model::{Error, Event, Forward, Reason, Target};
use crate::origin::Upload;
use crate::policy::url::UserUrl;
use crate::policy::{location, tags};

impl Engine {
    pub(super) async fn write(
        self: Arc<Self>,
        ask: Arc<CacheRequest>,
        upload: Option<Upload>,
    ) -> Answer {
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

    /// What a write purges (RFC 9111 §4.4, RFC 9875 §3), and the ids that it shows to exist.
    fn effects_of(
        &self,
        ask: &CacheRequest,
        answer: &Answer,
    ) -> (Vec<Event>, Vec<(Arc<Guard>, Ids)>) {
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
        let typed = |url: &str| {
            UserUrl::parse(url)
                .ok()
                .map(|typed| UserUrl { authority: Some(ask.authority().into()), ..typed })
        };
        let [created, described] =
            [header::LOCATION, header::CONTENT_LOCATION].map(|name| typed(&named(name)?));
        let (written, routes) = (typed(ask.url()), self.routes());
        let urls = [&written, &created, &described].into_iter().flatten();
        let mut targets: Vec<_> = urls.flat_map(|url| routes.url_targets(url)).collect();
        targets.extend(tags::invalidated(response).iter().map(|group| Target::tag(group)));
        targets.dedup();
        let events = targets.into_iter().map(|target| Event::Purge { target, soft }).collect();

        let succeeded =
            status.is_success() && !answer.not_found && answer.outcome.error().is_none();
        let written = written.filter(|_| ask.method != Method::DELETE);
        let created = created.filter(|_| status == StatusCode::CREATED);
        let existing = [written, created].into_iter().flatten().filter(|_| succeeded);
        (events, existing.flat_map(|url| routes.guarded_ids(&url)).collect())
    }

    pub(super) fn learn_from_read(self: &Arc<Self>, ask: &CacheRequest) {
        let ids = ask.guarded_ids();
        let Some(guard) = ask.route.guard.clone().filter(|guard| guard.saw_exist(&ids)) else {
            return;
        };
        let engine = self.clone();
        self.tasks.spawn(async move { engine.announce_for_write(&guard.learn(&ids).await).await });
    }

    async fn announce_for_write(&self, events: &[Event]) {
        if !events.is_empty() {
            let patience = self.store.configured().map(|redis| redis.timeout());
            self.fleet.announce(events, patience.unwrap_or_default()).await;
        }
    }
}
