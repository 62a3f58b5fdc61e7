//! The gateway's own errors, and the one place that turns them into responses.

use http::{HeaderValue, StatusCode, header};
use serde::{Deserialize, Serialize};

use super::{Body, Response};

/// Stored in Redis beside a failed fetch: add variants only at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    #[error("no route matches this host and path")]
    NoRoute,
    #[error("the route's guard does not know this id")]
    UnknownId,
    #[error("this route does not take that method")]
    MethodNotAllowed,
    #[error("the request needs exactly one valid Host header")]
    BadHost,
    #[error("the request target must be a path that starts with a slash")]
    BadTarget,
    #[error("the URL is longer than the limit of {limit} bytes")]
    UrlTooLong { limit: usize },
    #[error("the request's headers are larger than the limit of {limit} bytes")]
    HeadTooLarge { limit: usize },
    #[error("the request arrived too slowly")]
    SlowRequest,
    #[error("the request's body was cut short")]
    BrokenRequest,
    #[error("the request has passed through Levee too many times; an origin points back at it")]
    Loop,
    #[error("the request says only-if-cached, and nothing usable is stored")]
    NotCached,
    #[error("this client has sent too many requests")]
    ClientLimit { retry_after: u32 },
    #[error("the gateway has reached its limit of open connections")]
    TooManyConnections,
    #[error("the origin has reached its limit of WebSockets and event streams")]
    TooManyStreams,
    #[error("the origin is at its concurrency limit")]
    ConcurrencyLimit,
    #[error("the origin is at its rate limit")]
    RateLimit,
    #[error("the origin's quota is spent")]
    QuotaSpent { retry_after: u32 },
    #[error("the origin keeps failing, so the route's circuit breaker is open")]
    BreakerOpen { retry_after: u32 },
    #[error("the origin has asked for a pause with Retry-After")]
    OriginPaused { retry_after: u32 },
    #[error(
        "the origin keeps failing for this URL or has asked for a pause, so the gateway is backing off"
    )]
    BackingOff { retry_after: u32 },
    #[error("the origin could not be reached")]
    OriginUnreachable,
    #[error("the origin closed the connection or sent an invalid response")]
    OriginBroke,
    #[error("the origin failed, with status {status}")]
    OriginFailed { status: u16 },
    #[error("the origin did not answer in time")]
    OriginTimeout,
    #[error("the origin did not answer within the route's wait_timeout")]
    WaitTimeout,
    #[error("the gateway has run out of file descriptors")]
    OutOfDescriptors,
    #[error(
        "the origin's body is compressed, and cannot be searched for the gateway's secrets; \
         it must be in gzip, br or zstd, and within max_body"
    )]
    UncheckedBody,
}

impl Error {
    /// The status to send, and the error's name in `Cache-Status`, metrics and problem bodies.
    fn status_and_name(&self) -> (u16, &'static str) {
        match self {
            Self::NoRoute => (404, "no-route"),
            Self::UnknownId => (404, "guard"),
            Self::MethodNotAllowed => (405, "method-not-allowed"),
            Self::BadHost => (400, "bad-host"),
            Self::BadTarget => (400, "bad-target"),
            Self::UrlTooLong { .. } => (414, "url-too-long"),
            Self::HeadTooLarge { .. } => (431, "head-too-large"),
            Self::SlowRequest => (408, "slow-request"),
            Self::BrokenRequest => (400, "broken-request"),
            Self::Loop => (508, "loop"),
            Self::NotCached => (504, "only-if-cached"),
            Self::ClientLimit { .. } => (429, "client-limit"),
            Self::TooManyConnections => (503, "connection-limit"),
            Self::TooManyStreams => (503, "stream-limit"),
            Self::ConcurrencyLimit => (503, "concurrency-limit"),
            Self::RateLimit => (503, "rate-limit"),
            Self::QuotaSpent { .. } => (503, "quota"),
            Self::BreakerOpen { .. } => (503, "breaker-open"),
            Self::OriginPaused { .. } => (503, "origin-paused"),
            Self::BackingOff { .. } => (503, "backing-off"),
            Self::OriginUnreachable => (502, "origin-unreachable"),
            Self::OriginBroke => (502, "origin-broke"),
            Self::OriginFailed { .. } => (502, "origin-failed"),
            Self::OriginTimeout => (504, "origin-timeout"),
            Self::WaitTimeout => (504, "wait-timeout"),
            Self::OutOfDescriptors => (503, "out-of-descriptors"),
            Self::UncheckedBody => (502, "unchecked-body"),
        }
    }

    pub fn status(&self) -> StatusCode {
        StatusCode::from_u16(self.status_and_name().0).expect("each status above is valid")
    }

    pub fn name(&self) -> &'static str {
        self.status_and_name().1
    }

    pub fn retry_after(&self) -> Option<u32> {
        match *self {
            Self::ClientLimit { retry_after }
            | Self::QuotaSpent { retry_after }
            | Self::BreakerOpen { retry_after }
            | Self::OriginPaused { retry_after }
            | Self::BackingOff { retry_after } => Some(retry_after),
            _ => (self.status() == StatusCode::SERVICE_UNAVAILABLE).then_some(1),
        }
    }

    /// Whether the origin was asked and failed, as opposed to not being asked.
    pub fn is_origin_failure(&self) -> bool {
        use Error::{OriginBroke, OriginFailed, OriginTimeout, OriginUnreachable};
        matches!(self, OriginUnreachable | OriginBroke | OriginFailed { .. } | OriginTimeout)
    }

    /// Whether a stale copy or a fallback may be sent in its place.
    pub fn is_transient(&self) -> bool {
        self.status().is_server_error() && !matches!(self, Self::Loop | Self::NotCached)
    }

    pub fn to_response(&self) -> Response {
        let mut response = problem(self.status(), self.name(), &self.to_string());
        if let Some(seconds) = self.retry_after() {
            response.headers_mut().insert(header::RETRY_AFTER, seconds.into());
        }
        response.map(|json| Body::Whole(json.into()))
    }
}

/// An RFC 9457 problem that no cache may keep.
pub fn problem(status: StatusCode, code: &str, detail: &str) -> http::Response<String> {
    #[derive(Serialize)]
    struct Problem<'a> {
        title: &'a str,
        status: u16,
        code: &'a str,
        detail: &'a str,
    }
    let title = status.canonical_reason().unwrap_or("Error");
    let json = serde_json::to_string(&Problem { title, status: status.as_u16(), code, detail });
    let mut response = http::Response::new(json.expect("strings always serialise") + "\n");
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/problem+json"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}
