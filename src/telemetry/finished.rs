//! What the access log and traces are told of a request.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use http::{HeaderValue, Method, StatusCode};

/// It holds neither headers nor the query, where credentials travel.
pub struct RequestLine {
    pub route: Option<String>,
    pub began: SystemTime,
    pub client: IpAddr,
    pub method: Method,
    pub path: String,
    pub request_id: HeaderValue,
}

pub struct Finished {
    pub request: RequestLine,
    pub status: StatusCode,
    pub cache_status: HeaderValue,
    pub took: Duration,
}
