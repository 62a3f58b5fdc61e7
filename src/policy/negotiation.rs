//! What origins choose a response by without saying so in `Vary`.
//!
//! An API that was not written for a cache gives XML or JSON by `Accept`, a fragment or a page by
//! `X-Requested-With`, and CORS headers only to a request with `Origin`. So an entry remembers the
//! values that its request had, and serves only requests that would have got the same.

use std::borrow::Cow;

use http::{HeaderMap, HeaderName, HeaderValue, header};

use super::coding::{self, Coding};
use super::fields;
use super::pattern::Patterns;
use crate::model::{Audience, Negotiated, Variant};

const X_REQUESTED_WITH: HeaderName = HeaderName::from_static("x-requested-with");

/// One thing that a response may have been chosen by. The number is its bit in the stored flags.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Factor {
    Origin = 1,
    /// Whether the origin was offered gzip.
    Coding = 2,
    RequestedWith = 4,
    Accept = 8,
    Language = 16,
}

const FACTORS: [Factor; 5] =
    [Factor::Origin, Factor::Coding, Factor::RequestedWith, Factor::Accept, Factor::Language];

/// Set if the request asked for no special form of its response's type, such as a version.
const PLAIN_TYPE: u8 = 32;

impl Factor {
    fn header(self) -> HeaderName {
        match self {
            Self::Origin => header::ORIGIN,
            Self::Coding => header::ACCEPT_ENCODING,
            Self::RequestedWith => X_REQUESTED_WITH,
            Self::Accept => header::ACCEPT,
            Self::Language => header::ACCEPT_LANGUAGE,
        }
    }

    /// Empty for a request that expresses no wish.
    fn value(self, request: &HeaderMap) -> Cow<'_, [u8]> {
        if self == Self::Coding {
            return coding::offer(request).as_bytes().into();
        }
        let wanted = self.header();
        let mut lines =
            request.iter().filter(|(name, _)| **name == wanted).map(|(_, line)| line.as_bytes());
        match (lines.next().unwrap_or_default(), lines.next()) {
            (b"*/*", None) => Cow::Borrowed(&[]),
            (only, None) => only.into(),
            (first, Some(second)) => {
                Vec::from_iter([first, second].into_iter().chain(lines)).join(&b',').into()
            }
        }
    }
}

fn factors(flags: u8) -> impl Iterator<Item = Factor> {
    FACTORS.into_iter().filter(move |&factor| flags & factor as u8 != 0)
}

fn flags_of(factors: impl Iterator<Item = Factor>) -> u8 {
    factors.fold(0, |flags, factor| flags | factor as u8)
}

/// The request headers that an entry was negotiated by.
pub fn headers(negotiated: &Negotiated) -> impl Iterator<Item = HeaderName> + use<> {
    factors(negotiated.flags).map(Factor::header)
}

/// A line for each factor. Empty lines at the end are left off, so the usual entry stores nothing.
fn values(flags: u8, request: &HeaderMap) -> Box<[u8]> {
    let mut values = Vec::new();
    for (line, factor) in factors(flags).enumerate() {
        let value = factor.value(request);
        if !value.is_empty() {
            let lines = values.iter().filter(|&&byte| byte == b'\n').count();
            values.extend(std::iter::repeat_n(b'\n', line - lines).chain(value.iter().copied()));
        }
    }
    values.into()
}

/// The factors that a route's responses may have been chosen by.
#[derive(Clone, Copy)]
pub struct Rules(u8);

impl Rules {
    /// A route with `cors` replaces whatever the origin says to an `Origin`.
    pub fn new(ignored_headers: &Patterns, has_cors: bool) -> Self {
        let counts = |factor: &Factor| match factor {
            Factor::Coding => true,
            Factor::Origin if has_cors => false,
            _ => !ignored_headers.matches(factor.header().as_str()),
        };
        Self(flags_of(FACTORS.into_iter().filter(counts)))
    }

    /// What to remember of `request`, with a response that is stored for `audience`.
    pub fn remember(
        self,
        request: &HeaderMap,
        response: &HeaderMap,
        audience: Audience,
    ) -> Negotiated {
        // An origin that states a lifetime has thought of caches, and is taken at its `Vary`.
        let is_unaware = audience == Audience::Plain;
        let applies = |factor: &Factor| match factor {
            // CORS is added by other code than that which sets lifetimes.
            Factor::Origin => {
                response.get(header::ACCESS_CONTROL_ALLOW_ORIGIN).is_none_or(|to| to != "*")
            }
            // The plain body has another tag, and a client may need that for `If-Match`.
            Factor::Coding => {
                response.contains_key(header::ETAG)
                    && Coding::of(response) != Some(Coding::Identity)
            }
            Factor::RequestedWith | Factor::Accept => is_unaware,
            Factor::Language => is_unaware && response.contains_key(header::CONTENT_LANGUAGE),
        };
        let mut flags = flags_of(factors(self.0).filter(applies));
        if fields::lists(response, header::VARY, "origin") {
            flags |= Factor::Origin as u8;
        }
        let values = values(flags, request);
        if flags & Factor::Accept as u8 != 0 && asks_for_no_special_form(request, response) {
            flags |= PLAIN_TYPE;
        }
        Negotiated { flags, values }
    }
}

/// Whether `request` would have got a response whose variant is its own, and whose headers are
/// found by `response`.
pub fn serves<'r>(
    Negotiated { flags, values }: &Negotiated,
    response: impl Fn(&HeaderName) -> Option<&'r HeaderValue>,
    request: &HeaderMap,
) -> bool {
    let stored = |name| response(&name).map(|value| fields::split_pair(value.as_bytes(), b';').0);
    let is_first_choice = |wanted, stored: Option<&[u8]>| {
        let first = first_choice(request, wanted).filter(|(_, has_parameters)| !has_parameters);
        first.zip(stored).is_some_and(|((first, _), stored)| first.eq_ignore_ascii_case(stored))
    };
    let mut values = values.split(|&byte| byte == b'\n');
    factors(*flags).all(|factor| {
        let value = values.next().unwrap_or_default();
        // Not `==`: on some processors `memcmp` of two empty slices costs over 100 ns.
        factor.value(request).iter().eq(value)
            || match factor {
                Factor::Accept if flags & PLAIN_TYPE != 0 => {
                    is_first_choice(header::ACCEPT, stored(header::CONTENT_TYPE))
                }
                Factor::Language => {
                    is_first_choice(header::ACCEPT_LANGUAGE, stored(header::CONTENT_LANGUAGE))
                }
                _ => false,
            }
    })
}

/// Where the response for `request` is stored, if the entry at its variant's own place was
/// negotiated with `flags` and does not serve it.
pub fn own_place(variant: Variant, flags: u8, request: &HeaderMap) -> Variant {
    let flags = flags & !PLAIN_TYPE;
    let mut hasher = blake3::Hasher::new();
    hasher.update(&variant.0.to_be_bytes()).update(&[flags]).update(&values(flags, request));
    hasher.finalize().into()
}

/// The first of the members with the highest weight, and whether it has parameters that could
/// change the response.
fn first_choice(request: &HeaderMap, name: HeaderName) -> Option<(&[u8], bool)> {
    let mut best: Option<(u16, &[u8], bool)> = None;
    for member in fields::members(request, name) {
        let mut parts = fields::split(member, b';');
        let (choice, mut weight, mut has_parameters) = (parts.next()?, 1000, false);
        for parameter in parts {
            match fields::split_pair(parameter, b'=') {
                (b"q" | b"Q", _) => weight = coding::parse_weight(parameter),
                (b"charset", Some(charset)) if charset.eq_ignore_ascii_case(b"utf-8") => {}
                _ => has_parameters = true,
            }
        }
        if weight > best.map_or(0, |(best, ..)| best) {
            best = Some((weight, choice, has_parameters));
        }
    }
    best.map(|(_, choice, has_parameters)| (choice, has_parameters))
}

/// `application/json; version=2` and `application/vnd.shop.v2+json` are both often answered as
/// `application/json`, and yet a client that asks for just that would get another body.
fn asks_for_no_special_form(request: &HeaderMap, response: &HeaderMap) -> bool {
    first_choice(request, header::ACCEPT).is_none_or(|(choice, has_parameters)| {
        let is_answered = response.get(header::CONTENT_TYPE).is_some_and(|content_type| {
            fields::split_pair(content_type.as_bytes(), b';').0.eq_ignore_ascii_case(choice)
        });
        !has_parameters && (is_answered || !choice.contains(&b'+') && !choice.contains(&b'.'))
    })
}

#[cfg(test)]
mod tests {
    use super::{Audience, Patterns, Rules, serves};
    use crate::policy::headers;

    const JSON: &str = "content-type: application/json; charset=utf-8";

    fn shares(first: &[&str], response: &[&str], second: &[&str]) -> bool {
        let (rules, response) = (Rules::new(&Patterns::default(), false), headers(response));
        let negotiated = rules.remember(&headers(first), &response, Audience::Plain);
        let serves = |request| serves(&negotiated, |name| response.get(name), &headers(request));
        assert!(serves(first));
        serves(second)
    }

    #[test]
    fn a_type_is_served_to_the_same_accept_and_to_a_first_choice() {
        assert!(shares(&["accept: */*"], &[JSON], &[]));
        assert!(shares(&[], &[JSON], &["accept: application/json, text/plain, */*"]));
        assert!(shares(&[], &[JSON], &["accept: text/xml;q=0.5, Application/JSON"]));
        assert!(!shares(&[], &[JSON], &["accept: text/html, application/json"]));
        assert!(!shares(&["accept: application/json"], &[JSON], &["accept: */*"]));
        assert!(!shares(&[], &[JSON], &["x-requested-with: XMLHttpRequest"]));
    }

    #[test]
    fn a_version_of_a_type_is_not_the_type() {
        let plain = ["accept: application/json"];
        for versioned in
            ["accept: application/json; version=2", "accept: application/vnd.a.v2+json"]
        {
            assert!(!shares(&[versioned], &[JSON], &plain), "{versioned}");
            assert!(!shares(&plain, &[JSON], &[versioned]), "{versioned}");
        }
    }

    #[test]
    fn a_language_counts_only_if_the_response_names_one() {
        let (german, french) = (["accept-language: de, en;q=0.5"], ["accept-language: fr"]);
        assert!(shares(&german, &[JSON], &french));
        assert!(!shares(&german, &["content-language: de"], &french));
        assert!(shares(&[], &["content-language: de"], &german));
    }

    #[test]
    fn an_origin_counts_unless_any_is_allowed() {
        let (site, other) = (["origin: https://a.example"], ["origin: https://b.example"]);
        assert!(!shares(&[], &[], &site));
        assert!(!shares(&site, &["access-control-allow-origin: https://a.example"], &other));
        assert!(shares(&site, &["access-control-allow-origin: *"], &other));
        assert!(!shares(&site, &["access-control-allow-origin: *", "vary: Origin"], &other));
    }

    #[test]
    fn a_compressed_body_with_a_tag_is_only_for_clients_that_take_gzip() {
        let (gzip, coded) = (["accept-encoding: gzip"], "content-encoding: gzip");
        assert!(shares(&gzip, &[coded], &[]));
        assert!(!shares(&gzip, &[coded, "etag: W/\"1\""], &[]));
        assert!(shares(&gzip, &[coded, "etag: W/\"1\""], &["accept-encoding: br, gzip"]));
    }
}
