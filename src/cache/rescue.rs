//! What a client gets when the origin fails or may not be asked: stale, the fallback, or an error.

use std::pin::Pin;

use http::{HeaderValue, header};

use super::l1::{L1, Lookup};
use super::request::CacheRequest;
use super::respond::{Answer, Failure, Served};
use crate::model::time::Millis;
use crate::model::{Body, Error, Forward, Outcome, Response};

/// `wait` comes pinned, since a future that is passed by value is stored twice.
pub async fn within_wait_timeout<T>(
    request: &CacheRequest,
    wait: Pin<&mut impl Future<Output = T>>,
) -> Result<T, Error> {
    match request.route.settings.wait_timeout {
        Some(limit) if request.only_reads() => {
            Box::pin(tokio::time::timeout(limit, wait)).await.map_err(|_| Error::WaitTimeout)
        }
        _ => Ok(wait.await),
    }
}

pub fn rescue(
    l1: &L1,
    request: &CacheRequest,
    lookup: &Lookup,
    failure: Failure,
    now: Millis,
) -> Served {
    let error = failure.error;
    // The copy is judged afresh, since a purge may have come during the wait.
    let mut copies = l1.peek(request, now).0.prior.into_iter().chain(lookup.prior.clone());
    if error.is_transient()
        && let Some(entry) = copies.find(|entry| l1.can_stand_in(entry, request, now))
    {
        l1.count_hit(&entry, now);
        let outcome = Outcome::Rescued { ttl: entry.ttl(now), error };
        return Served::entry(entry, outcome);
    }
    match (fallback(request, lookup.why, error), failure.response) {
        (Some(fallback), _) => Served::Answer(fallback),
        (None, Some(own)) => *own,
        (None, None) => Served::Answer(Answer::error(error, Some(lookup.why))),
    }
}

/// For a request that no stored copy can serve.
pub fn without_stale(
    request: &CacheRequest,
    why: Forward,
    Failure { error, response }: Failure,
) -> Answer {
    fallback(request, why, error).unwrap_or_else(|| match response.map(|own| *own) {
        Some(Served::Answer(own)) => own,
        _ => Answer::error(error, Some(why)),
    })
}

/// The route's fallback, if it has one and may send it in place of `error`.
pub fn fallback(request: &CacheRequest, why: Forward, error: Error) -> Option<Answer> {
    let fallback = request.route.settings.fallback.as_ref()?;
    if !request.only_reads() || !error.is_transient() {
        return None;
    }
    let mut response = Response::new(Body::Whole(fallback.body.clone().into()));
    *response.status_mut() = fallback.status;
    response.headers_mut().insert(header::CONTENT_TYPE, fallback.content_type.clone());
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    Some(Answer::new(response, Outcome::Fallback { why, error }, false))
}
