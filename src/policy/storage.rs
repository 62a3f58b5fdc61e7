//! Whether a response may be stored, for whom and for how long (RFC 9111 §3).

use http::{HeaderMap, HeaderName, StatusCode, header};

use super::caller::{Caller, HeaderRules};
use super::directives::Directives;
use super::fields;
use super::freshness::{self, Age, ByHeat, Heat, Span, StaleRules};
use crate::model::time::{HOUR, Millis};
use crate::model::{Audience, Meaning, Reason, Terms, packed};

/// A pin's timer renews this long before it runs out.
const PINNED_LIFETIME: Millis = 365 * 24 * HOUR;

/// A response header that a route can be told to disregard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ignorable {
    CacheControl,
    Expires,
    Pragma,
    SetCookie,
    Vary,
}

impl Ignorable {
    pub const ALL: [Self; 5] =
        [Self::CacheControl, Self::Expires, Self::Pragma, Self::SetCookie, Self::Vary];

    pub fn name(self) -> &'static str {
        ["cache-control", "expires", "pragma", "set-cookie", "vary"][self as usize]
    }
}

/// One route's settings for storing responses.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    /// Changes whenever another field does.
    pub id: u64,
    pub ttl: Option<ByHeat<Millis>>,
    pub override_ttl: bool,
    pub negative_ttl: Option<Millis>,
    pub jitter: ByHeat<f64>,
    pub stale: StaleRules,
    pub ignored: Vec<Ignorable>,
}

/// A response's head, and the circumstances of its arrival.
pub struct ResponseFacts<'a> {
    pub status: StatusCode,
    pub headers: &'a HeaderMap,
    pub directives: &'a Directives,
    pub meaning: Meaning,
    pub age: Age,
    /// Unix time.
    pub received: Millis,
    pub heat: Heat,
    pub pinned: bool,
    /// A random number in `0..1`, for jitter.
    pub draw: f64,
}

pub fn meaning(status: StatusCode) -> Meaning {
    match status.as_u16() {
        200..=299 | 304 => Meaning::Success,
        404 | 410 => Meaning::NotFound,
        501 | 505 => Meaning::Other,
        500..=599 => Meaning::Failure,
        _ => Meaning::Other,
    }
}

/// Whether the status turns away this caller, and says nothing about the resource.
pub fn is_refusal(status: StatusCode) -> bool {
    matches!(status.as_u16(), 401 | 403 | 407)
}

/// Whether the status asks for the same request again later.
pub fn is_try_later(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 429)
}

impl Rules {
    /// Fills in `id`.
    pub fn with_id(self) -> Self {
        let Self { id: _, ttl, override_ttl, negative_ttl, jitter, stale, ignored } = &self;
        let StaleRules { strategy, while_revalidate, if_error, per_caller } = *stale;
        let ttl = ttl.map(|ttl| [ttl.hot, ttl.warm, ttl.cold]);
        let ignored: Vec<_> = ignored.iter().map(|&header| header as u8).collect();
        let fields = packed(&(
            (ttl, override_ttl, negative_ttl, [jitter.hot, jitter.warm, jitter.cold]),
            (strategy as u8, while_revalidate, if_error, per_caller, ignored),
        ));
        Self { id: xxhash_rust::xxh3::xxh3_64(&fields), ..self }
    }

    pub fn ignores(&self, header: Ignorable) -> bool {
        self.ignored.contains(&header)
    }

    pub fn directives(&self, response: &HeaderMap) -> Directives {
        if self.ignores(Ignorable::CacheControl) {
            return Directives::default();
        }
        let mut directives = Directives::of(response);
        // With nothing newer to go by, an HTTP/1.0 origin's wish outranks the route's `ttl`.
        directives.no_cache |= !self.ignores(Ignorable::Pragma)
            && !directives.targeted
            && !response.contains_key(header::CACHE_CONTROL)
            && fields::lists(response, header::PRAGMA, "no-cache")
            && !response.contains_key(header::EXPIRES);
        directives
    }

    /// The terms on which a response that passes [`check_shareable`] may be stored for `caller`,
    /// or why it may not.
    pub fn terms(&self, response: &ResponseFacts, caller: &Caller) -> Result<Terms, Reason> {
        check_status(response)?;
        let terms = self.lifetime_terms(response)?;
        if terms.audience < caller.needs {
            return Err(caller.reason());
        }
        Ok(terms)
    }

    /// The part of [`Self::terms`] that depends on the route, which a reload works out again.
    pub fn lifetime_terms(&self, response: &ResponseFacts) -> Result<Terms, Reason> {
        let ResponseFacts { headers, directives, age, .. } = *response;
        let heed_expires = !self.ignores(Ignorable::Expires);
        let stated =
            freshness::stated_lifetime(headers, directives, heed_expires, response.received);
        let stated = if directives.no_cache { Some(0) } else { stated };
        let own = self.own_lifetime(response, stated);
        let expiry = match (own, stated) {
            (Some(0), _) | (None, None) => return Err(Reason::NoLifetime),
            (Some(own), _) => age.corrected + own,
            (None, Some(stated)) => stated,
        };
        let ever_fresh = expiry > age.claimed;
        let negative = own.is_some() && response.meaning == Meaning::NotFound;
        let span = Span {
            expiry,
            age: age.corrected,
            jitter: self.jitter.at(response.heat) * response.draw,
            default_windows: expiry > 0 && !negative && response.meaning != Meaning::Failure,
            has_validator: !negative
                && (headers.contains_key(header::ETAG)
                    || headers.contains_key(header::LAST_MODIFIED)),
            directives: if negative { &Directives::default() } else { directives },
        };
        let stale = if negative { StaleRules::default() } else { self.stale };
        let lifetime = freshness::lifetime(&span, &stale);
        if !ever_fresh && lifetime.keep <= age.corrected {
            return Err(Reason::Expired);
        }
        // The origin may have limited who shares it, in a header that the route disregards.
        let ignores_limits = self.ignores(Ignorable::CacheControl) || self.ignores(Ignorable::Vary);
        // These speak of the caller, whatever headers a framework puts on every response.
        let turns_away = is_refusal(response.status) || is_try_later(response.status);
        Ok(Terms {
            age_on_arrival: age.corrected,
            lifetime,
            audience: match stated {
                Some(1..) if !turns_away && !ignores_limits => stated_audience(directives),
                _ => Audience::Plain,
            },
            meaning: response.meaning,
            rules: self.id,
            pinned: response.pinned && own == Some(PINNED_LIFETIME),
        })
    }

    /// The route's lifetime for this response, where it takes the place of the origin's.
    fn own_lifetime(&self, response: &ResponseFacts, stated: Option<Millis>) -> Option<Millis> {
        if response.directives.no_cache {
            return None;
        }
        match response.meaning {
            Meaning::Success if !matches!(response.status.as_u16(), 200 | 203 | 204) => None,
            Meaning::Success if response.pinned => Some(PINNED_LIFETIME),
            Meaning::Success if stated.is_some() && !self.override_ttl => None,
            Meaning::Success => self.ttl.map(|ttl| ttl.at(response.heat)),
            // The lifetime on a 200 that `classify` sees through was meant for a real answer.
            Meaning::NotFound if response.status.is_success() => {
                self.negative_ttl.map(|ttl| ttl.min(stated.unwrap_or(ttl)))
            }
            Meaning::NotFound if stated.is_none() => self.negative_ttl,
            _ => None,
        }
    }
}

/// Whether anyone but the client that asked for it may ever see a response.
pub fn check_shareable(
    response: &HeaderMap,
    directives: &Directives,
    rules: &HeaderRules,
    caller: &Caller,
) -> Result<(), Reason> {
    if directives.no_store {
        Err(Reason::NoStore)
    } else if directives.private {
        Err(Reason::Private)
    } else if response.contains_key(header::SET_COOKIE) {
        Err(Reason::SetCookie)
    } else if !caller.is_in_key() && credential_in(response, directives, rules).is_some() {
        Err(Reason::SetsCredential)
    } else if fields::is_event_stream(response) {
        Err(Reason::Stream)
    } else {
        Ok(())
    }
}

/// A header that hands the client a credential, and that would be stored with the response.
pub fn credential_in<'r>(
    response: &'r HeaderMap,
    directives: &Directives,
    rules: &HeaderRules,
) -> Option<&'r HeaderName> {
    response.keys().find(|name| {
        rules.is_response_credential(name) && !directives.unstored_fields.contains(name)
    })
}

fn check_status(response: &ResponseFacts) -> Result<(), Reason> {
    let unknown = response.status.canonical_reason().is_none();
    match response.status.as_u16() {
        // These answer one request's range, conditions or head. RFC 6585 forbids the last four.
        ..200 | 304 | 412 | 416 | 417 | 428 | 429 | 431 | 511 => Err(Reason::Status),
        _ if unknown && response.directives.must_understand => Err(Reason::Status),
        200..300 if response.meaning == Meaning::Failure => Err(Reason::OriginError),
        _ => Ok(()),
    }
}

fn stated_audience(directives: &Directives) -> Audience {
    let cdn_lifetime = directives.targeted && directives.max_age.is_some();
    if directives.public || directives.s_maxage.is_some() || cdn_lifetime {
        Audience::Everyone
    } else {
        Audience::Anonymous
    }
}

#[cfg(test)]
mod tests;
