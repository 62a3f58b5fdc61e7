//! Following single requests, for the access log and for traces. Without either, none of this runs.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::HeaderValue;
use http::request::Parts;

use super::Metrics;
use super::access::AccessLog;
use super::finished::{Finished, RequestLine};
use super::traces::{Span, Tracer};
use crate::config::{Config, ConfigError};
use crate::model::Response;
use crate::policy::forwarding::{self, X_REQUEST_ID};

pub struct Observers {
    access_log: Option<AccessLog>,
    tracer: Option<Tracer>,
}

/// A request that has not been answered yet.
pub struct Observed {
    pub request: RequestLine,
    span: Option<Span>,
    observers: Arc<Observers>,
}

impl Observers {
    pub fn new(config: &Config, metrics: &Metrics) -> Result<Option<Arc<Self>>, ConfigError> {
        let access_log = config.log.access.then(|| AccessLog::new(config.log.format, metrics));
        let tracer = config.tracing.as_ref().map(Tracer::new).transpose()?;
        Ok((access_log.is_some() || tracer.is_some())
            .then(|| Arc::new(Self { access_log, tracer })))
    }

    /// Gives the request its id and its place in a trace, so that the origin sees them too.
    pub fn begin(self: &Arc<Self>, client: IpAddr, request: &mut Parts) -> Box<Observed> {
        let id = request
            .headers
            .entry(X_REQUEST_ID)
            .or_insert_with(|| forwarding::request_id(fastrand::u128(..)));
        // A copy, so that a queued line does not pin the connection's buffer.
        let request_id = HeaderValue::from_bytes(&id.as_bytes()[..id.len().min(128)])
            .unwrap_or_else(|_| id.clone());
        Box::new(Observed {
            request: RequestLine {
                route: None,
                began: SystemTime::now(),
                client,
                method: request.method.clone(),
                path: request.uri.path().into(),
                request_id,
            },
            span: self.tracer.as_ref().and_then(|tracer| tracer.begin(&mut request.headers)),
            observers: self.clone(),
        })
    }
}

impl Observed {
    pub fn finish(self, response: &mut Response, cache_status: HeaderValue, took: Duration) {
        response.headers_mut().insert(X_REQUEST_ID, self.request.request_id.clone());
        let Self { request, span, observers } = self;
        let finished = Finished { request, status: response.status(), cache_status, took };
        if let Some((tracer, span)) = observers.tracer.as_ref().zip(span) {
            tracer.end(&span, &finished);
        }
        if let Some(log) = &observers.access_log {
            log.write(finished);
        }
    }
}
