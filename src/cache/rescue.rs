//! What a client gets when the origin fails or may not be asked: stale, the fallback, or an error.

use http::{HeaderValue, header};

use super::respond::{Answer, Served};
use super::{CacheRequest, Engine, Lookup};
use crate::config::Fallback;
use crate::model::{Body, Error, Forward, Meaning, Outcome, Response, time};
use crate::policy::freshness::Usability;

pub(super) struct Failure<Reply = Served> {
    pub error: Error,
    /// The origin's own error, if this client may see it.
    pub reply: Option<Box<Reply>>,
}

impl Failure<Answer> {
    pub fn served(self) -> Failure {
        Failure { error: self.error, reply: self.reply.map(|answer| Box::new((*answer).into())) }
    }
}

impl<Reply> From<Error> for Failure<Reply> {
    fn from(error: Error) -> Self {
        Self { error, reply: None }
    }
}

impl Engine {
    pub(super) fn rescue(&self, ask: &CacheRequest, search: Lookup, failure: Failure) -> Served {
        let (error, now) = (failure.error, time::now());
        // The copy is judged afresh, since a purge may have come during the wait.
        let in_l1 = self.look(ask, self.l1.peek(ask.key.as_bytes()), now).0.prior;
        let stale = in_l1.into_iter().chain(search.prior).find(|entry| {
            entry.envelope.terms.meaning != Meaning::Failure
                && self.usability(entry, ask, now, now) <= Usability::StaleIfError
        });
        match stale.filter(|_| error.is_transient()) {
            Some(entry) => {
                self.hot_keys.count(&entry, now);
                let outcome = Outcome::Rescued { ttl: entry.ttl(now), error };
                Served::entry(entry, outcome)
            }
            None => without_stale(ask, search.why, failure),
        }
    }
}

pub(super) fn without_stale<Reply: From<Answer>>(
    ask: &CacheRequest,
    why: Forward,
    failure: Failure<Reply>,
) -> Reply {
    let error = failure.error;
    let fallback =
        ask.route.settings.fallback.as_ref().filter(|_| ask.is_read() && error.is_transient());
    match (fallback, failure.reply) {
        (Some(fallback), _) => {
            Answer::new(fallback_response(fallback), Outcome::Fallback { why, error }, false).into()
        }
        (None, Some(reply)) => *reply,
        (None, None) => Answer::error(error, Some(why)).into(),
    }
}

fn fallback_response(fallback: &Fallback) -> Response {
    let mut response = Response::new(Body::Whole(fallback.body.clone().into()));
    *response.status_mut() = fallback.status;
    response.headers_mut().insert(header::CONTENT_TYPE, fallback.content_type.clone());
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}
