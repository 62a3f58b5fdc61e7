//! Refusing a request's head for its size or its form, before anything else is done with it.

use std::borrow::Cow;

use http::request::Parts;
use http::{HeaderValue, Method, Version, header};

use crate::config::Limits;
use crate::model::Error;
use crate::policy::{forwarding, routing};

/// Gives the request's `Host`.
pub fn check(request: &Parts, limits: &Limits) -> Result<Option<HeaderValue>, Error> {
    let (max_url, max_head) = (limits.max_url.as_u64() as usize, limits.max_head.as_u64() as usize);
    let target = request.uri.path_and_query().map_or("", |target| target.as_str());
    let (mut size, mut host, mut has_two_hosts, mut has_via) = (0, None, false, false);
    for (name, value) in &request.headers {
        size += name.as_str().len() + value.len() + ": \r\n".len();
        has_two_hosts |= name == header::HOST && host.replace(value).is_some();
        has_via |= name == header::VIA;
    }
    if target.len() > max_url {
        Err(Error::UrlTooLong { limit: max_url })
    } else if size > max_head {
        Err(Error::HeadTooLarge { limit: max_head })
    } else if request.method == Method::CONNECT || !request.uri.path().starts_with('/') {
        Err(Error::BadTarget)
    } else if has_two_hosts {
        Err(Error::BadHost)
    } else if has_via && forwarding::has_looped(&request.headers) {
        Err(Error::Loop)
    } else {
        Ok(host.cloned())
    }
}

/// The target's own authority outranks `Host` (RFC 9112 §3.2.2). Only HTTP/1.0 may have neither.
pub fn authority<'a>(
    target: &'a http::Uri,
    host: Option<&'a HeaderValue>,
    version: Version,
) -> Result<Cow<'a, str>, Error> {
    let named = target
        .authority()
        .map(|authority| authority.as_str())
        .or(host.and_then(|host| host.to_str().ok()));
    match named {
        None if version == Version::HTTP_10 && host.is_none() => Ok(Cow::Borrowed("")),
        named => named.and_then(routing::normal_authority).ok_or(Error::BadHost),
    }
}
