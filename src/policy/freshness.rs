//! How old a response is, and how long it is good for (RFC 9111 §4.2, RFC 5861).

use http::{HeaderMap, header};

use super::directives::Directives;
use super::fields;
use crate::model::Lifetime;
use crate::model::time::{HOUR, MINUTE, Millis, SECOND};

const DEFAULT_IF_ERROR: Millis = 10 * MINUTE;
const LOGICAL_WINDOW: Millis = HOUR;
/// How long past its expiry an entry with a validator is kept, so that a 304 can renew it.
const KEPT_TO_REVALIDATE: Millis = 10 * MINUTE;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Strategy {
    #[default]
    Auto,
    Logical,
    Mutex,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Heat {
    Hot,
    Warm,
    Cold,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ByHeat<T> {
    pub hot: T,
    pub warm: T,
    pub cold: T,
}

impl<T: Copy> ByHeat<T> {
    pub fn same(value: T) -> Self {
        Self { hot: value, warm: value, cold: value }
    }

    pub fn map<U>(self, convert: impl Fn(T) -> U) -> ByHeat<U> {
        ByHeat { hot: convert(self.hot), warm: convert(self.warm), cold: convert(self.cold) }
    }

    pub fn at(&self, heat: Heat) -> T {
        [self.hot, self.warm, self.cold][heat as usize]
    }
}

/// A route's settings for serving stale copies. Absent ones were left to their defaults.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StaleRules {
    pub strategy: Strategy,
    pub while_revalidate: Option<Millis>,
    pub if_error: Option<Millis>,
    /// The key holds a credential, which may have been revoked since its response was stored.
    pub per_caller: bool,
}

/// The lifetime that the origin states, if any. `received` is Unix time.
pub fn stated_lifetime(
    response: &HeaderMap,
    directives: &Directives,
    heed_expires: bool,
    received: Millis,
) -> Option<Millis> {
    directives.s_maxage.or(directives.max_age).or_else(|| {
        if !heed_expires || directives.targeted {
            return None;
        }
        let expires = response.get(header::EXPIRES)?;
        let sent = response.get(header::DATE).and_then(fields::date).unwrap_or(received);
        // Two dates are as good as none that is valid.
        let is_alone = response.get_all(header::EXPIRES).iter().nth(1).is_none();
        Some(match fields::date(expires) {
            Some(expires) if is_alone => (expires - sent).max(0),
            _ => 0,
        })
    })
}

/// A response's age when its head arrived.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Age {
    /// What `Age` and `Date` claim.
    pub claimed: Millis,
    /// The same, allowing for the time that the response took.
    pub corrected: Millis,
}

impl Age {
    pub fn of(response: &HeaderMap, delay: Millis, received: Millis) -> Self {
        let upstream = fields::members(response, header::AGE).next();
        let upstream = upstream.and_then(fields::delta_seconds).unwrap_or(0);
        let sent = response.get(header::DATE).and_then(fields::date).unwrap_or(received);
        // `Date` has no fractions, so only whole seconds of difference mean anything.
        let apparent = (received - sent).max(0) / SECOND * SECOND;
        Self { claimed: upstream.max(apparent - delay), corrected: apparent.max(upstream + delay) }
    }
}

/// What decides a [`Lifetime`] besides the route's stale rules.
pub struct Span<'a> {
    /// The age at which the response expires, before jitter. Zero if it was never fresh.
    pub expiry: Millis,
    pub age: Millis,
    /// The share of the remaining freshness to give up.
    pub jitter: f64,
    /// Whether stale windows that nobody asked for may apply.
    pub default_windows: bool,
    pub has_validator: bool,
    pub directives: &'a Directives,
}

pub fn lifetime(span: &Span, rules: &StaleRules) -> Lifetime {
    let remaining = (span.expiry - span.age).max(0);
    let fresh = span.expiry - (remaining as f64 * span.jitter) as Millis;
    let (while_revalidate, if_error) = stale_windows(span, rules);
    let to_serve = fresh + while_revalidate.max(if_error);
    let to_revalidate =
        if span.has_validator { fresh.max(span.age) + KEPT_TO_REVALIDATE } else { 0 };
    Lifetime { fresh, while_revalidate, if_error, keep: to_serve.max(to_revalidate) }
}

fn stale_windows(span: &Span, rules: &StaleRules) -> (Millis, Millis) {
    let origin = span.directives;
    let forbidden = origin.no_cache || origin.must_revalidate || origin.proxy_revalidate;
    if forbidden || rules.strategy == Strategy::Mutex {
        return (0, 0);
    }
    let logical = span.default_windows && rules.strategy == Strategy::Logical;
    let while_revalidate = (origin.stale_while_revalidate.or(rules.while_revalidate))
        .unwrap_or(if logical { LOGICAL_WINDOW } else { 0 });
    // `s-maxage` implies `proxy-revalidate`, which only a window that someone asked for overrides.
    let by_default = span.default_windows && origin.s_maxage.is_none() && !rules.per_caller;
    let if_error = (origin.stale_if_error.or(rules.if_error)).unwrap_or(if by_default {
        DEFAULT_IF_ERROR
    } else {
        0
    });
    (while_revalidate, if_error)
}

/// What an entry is good for at some moment, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Usability {
    Fresh,
    /// May be served while a refresh runs.
    Stale,
    /// May be served only if the origin fails.
    StaleIfError,
    /// May be served only once the origin has confirmed it.
    Revalidate,
    Gone,
}

/// `expiry` is the entry's own, or the earlier age at which a soft purge ended its freshness.
pub fn usability(lifetime: &Lifetime, expiry: Millis, age: Millis) -> Usability {
    let overdue = age.max(0) - expiry;
    match overdue {
        ..0 => Usability::Fresh,
        _ if overdue < lifetime.while_revalidate => Usability::Stale,
        _ if overdue < lifetime.if_error => Usability::StaleIfError,
        _ if age < lifetime.keep => Usability::Revalidate,
        _ => Usability::Gone,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::headers;

    const NOON: Millis = 1_798_891_200_000;
    const DATE: &str = "date: Sat, 02 Jan 2027 12:00:00 GMT";

    #[test]
    fn age_adds_the_delay_and_ignores_the_rounding_of_date() {
        let age = |lines, delay, received| Age::of(&headers(lines), delay, received).corrected;
        assert_eq!(age(&[DATE], 20, NOON + 999), 20);
        assert_eq!(age(&[DATE], 20, NOON + 5400), 5000);
        assert_eq!(age(&[DATE, "age: 7, 90"], 20, NOON), 7020);
        assert_eq!(age(&[DATE, "age: -7"], 20, NOON - 9000), 20);
    }

    #[test]
    fn expires_counts_from_date_and_an_invalid_one_has_passed() {
        let stated = |lines: &[&str]| {
            let response = headers(lines);
            stated_lifetime(&response, &Directives::of(&response), true, NOON + 50_000)
        };
        let expires = "expires: Sat, 02 Jan 2027 12:01:00 GMT";
        assert_eq!(stated(&[DATE, expires]), Some(60_000));
        assert_eq!(stated(&[expires]), Some(10_000));
        assert_eq!(stated(&["expires: 0"]), Some(0));
        assert_eq!(stated(&[expires, expires]), Some(0));
        assert_eq!(stated(&[expires, "cache-control: max-age=5, s-maxage=7"]), Some(7000));
        assert_eq!(stated(&[expires, "cdn-cache-control: public"]), None);
    }

    #[test]
    fn an_entry_passes_through_each_usability_in_turn() {
        let lifetime = Lifetime { fresh: 100, while_revalidate: 10, if_error: 20, keep: 200 };
        let seen = [99, 100, 110, 120, 200].map(|age| usability(&lifetime, 100, age));
        use Usability::*;
        assert_eq!(seen, [Fresh, Stale, StaleIfError, Revalidate, Gone]);
    }

    #[test]
    fn what_was_never_fresh_is_not_fresh_for_a_request_that_came_before_it() {
        let lifetime = Lifetime { keep: 200, ..Lifetime::default() };
        assert_eq!(usability(&lifetime, 0, -50), Usability::Revalidate);
    }
}
