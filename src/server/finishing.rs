//! What every response gets, whatever made it: CORS, a count and a log line.

use std::sync::Arc;

use http::{HeaderMap, StatusCode, Version, header};
use tokio::time::Instant;

use super::cors::Cors;
use super::handler::Handled;
use crate::cache::{Answer, CacheRequest};
use crate::model::{Body, Response};
use crate::telemetry::{Observed, RouteStats};

/// What is still to be done for a request once it has an answer.
pub struct Finishing {
    pub started: Instant,
    pub is_head: bool,
    pub cors: Option<Box<HeaderMap>>,
    pub observed: Option<Box<Observed>>,
}

impl Finishing {
    fn finish(self, answer: Answer, stats: &RouteStats, waited: bool) -> Response {
        let Answer { mut response, outcome, not_found } = answer;
        if self.is_head {
            drop_body(&mut response);
        }
        if let Some(cors) = &self.cors {
            Cors::apply(cors, response.headers_mut());
        }
        if let Some(observed) = self.observed {
            observed.finish(&mut response, outcome.cache_status(), self.started.elapsed());
        }
        // The origin's version is no business of the client's.
        *response.version_mut() = Version::default();
        match waited {
            true => stats.count(&outcome, self.started.elapsed()),
            false => stats.count_immediate(&outcome, || self.started.elapsed()),
        }
        if not_found {
            stats.not_found.increment(1);
        }
        response
    }

    pub fn now(self, answer: Answer, stats: &RouteStats) -> Handled {
        Handled::Now(self.finish(answer, stats, false))
    }

    pub fn later<F>(
        self,
        request: CacheRequest,
        answer: impl FnOnce(Arc<CacheRequest>) -> F + Send + 'static,
    ) -> Handled
    where
        F: Future<Output = Answer> + Send,
    {
        let (stats, request) = (request.route.stats.clone(), Arc::new(request));
        Handled::Later(Box::pin(async move { self.finish(answer(request).await, &stats, true) }))
    }
}

/// hyper would send a HEAD its body over HTTP/2.
fn drop_body(response: &mut Response) {
    let has_content =
        !matches!(response.status(), StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
    if let (Body::Whole(bytes), true) =
        (std::mem::replace(response.body_mut(), Body::empty()), has_content)
    {
        response.headers_mut().entry(header::CONTENT_LENGTH).or_insert(bytes.len().into());
    }
}
