use super::*;
use crate::model::Lifetime;
use crate::policy::freshness::Strategy;
use crate::policy::headers;

fn judge(rules: &Rules, request: &[&str], status: u16, response: &[&str]) -> Result<Terms, Reason> {
    let response = headers(response);
    let status = StatusCode::from_u16(status).unwrap();
    let response = ResponseFacts {
        status,
        headers: &response,
        directives: &rules.directives(&response),
        meaning: meaning(status),
        age: Age::of(&response, 0, 0),
        received: 0,
        heat: Heat::Cold,
        pinned: false,
        draw: 0.5,
    };
    let header_rules = HeaderRules::default();
    let caller = header_rules.caller(&headers(request));
    check_shareable(response.headers, response.directives, &header_rules, &caller)?;
    rules.terms(&response, &caller)
}

fn lifetime(rules: &Rules, directives: &str) -> Lifetime {
    let line = format!("cache-control: {directives}");
    judge(rules, &[], 200, &[&line, "etag: \"1\""]).unwrap().lifetime
}

fn with_ttl() -> Rules {
    Rules { ttl: Some(ByHeat::same(60_000)), negative_ttl: Some(5000), ..Rules::default() }
}

fn with_strategy(strategy: Strategy) -> Rules {
    Rules { stale: StaleRules { strategy, ..StaleRules::default() }, ..Rules::default() }
}

#[test]
fn prohibitions_outrank_an_overriding_ttl() {
    let rules = Rules { override_ttl: true, ..with_ttl() };
    for (line, reason) in [
        ("cache-control: no-store", Reason::NoStore),
        ("cache-control: Private, max-age=9", Reason::Private),
        ("cache-control: no-cache", Reason::Expired),
        ("pragma: no-cache", Reason::Expired),
        ("set-cookie: a=b", Reason::SetCookie),
        ("x-auth-token: t", Reason::SetsCredential),
        ("cache-control: must-understand, no-store", Reason::NoStore),
        ("content-type: text/event-stream; charset=utf-8", Reason::Stream),
    ] {
        assert_eq!(judge(&rules, &[], 200, &[line]), Err(reason), "{line}");
    }
    assert_eq!(lifetime(&rules, "max-age=1").fresh, 60_000);
    assert_eq!(lifetime(&with_ttl(), "max-age=1").fresh, 1000);
}

#[test]
fn nothing_is_stored_without_a_lifetime() {
    let response = ["last-modified: Sat, 02 Jan 2027 00:00:00 GMT", "cache-control: public"];
    assert_eq!(judge(&Rules::default(), &[], 200, &response), Err(Reason::NoLifetime));
    for status in [201, 301, 400, 500] {
        assert_eq!(judge(&with_ttl(), &[], status, &[]), Err(Reason::NoLifetime));
    }
}

#[test]
fn a_missing_thing_is_kept_only_for_the_negative_ttl() {
    let rules = Rules { stale: with_strategy(Strategy::Logical).stale, ..with_ttl() };
    let expected = Lifetime { fresh: 5000, while_revalidate: 0, if_error: 0, keep: 5000 };
    assert_eq!(judge(&rules, &[], 404, &["etag: \"1\""]).unwrap().lifetime, expected);
    assert_eq!(
        judge(&rules, &[], 410, &["cache-control: max-age=9"]).unwrap().lifetime.fresh,
        9000
    );
}

#[test]
fn credentials_need_a_response_that_is_marked_as_shared() {
    let stored = |request, line| judge(&with_ttl(), &[request], 200, &[line]).is_ok();
    for shared in ["cache-control: public, max-age=9", "cache-control: s-maxage=9"] {
        assert!(stored("cookie: a", shared));
    }
    assert!(stored("cookie: a", "cdn-cache-control: max-age=9"));
    assert!(!stored("authorization: a", "cache-control: max-age=9, must-revalidate"));
    assert!(!stored("authorization: a", "cache-control: max-age=9"));
    assert!(!stored("authorization: a", "cache-control: public"));
}

#[test]
fn an_unknown_header_needs_a_stated_lifetime() {
    assert_eq!(judge(&with_ttl(), &["x-org: 1"], 200, &[]), Err(Reason::UnknownHeader));
    assert!(judge(&with_ttl(), &["x-org: 1"], 200, &["cache-control: max-age=9"]).is_ok());
    let overriding = Rules { override_ttl: true, ..with_ttl() };
    let zero = ["cache-control: max-age=0"];
    assert_eq!(judge(&overriding, &["x-org: 1"], 200, &zero), Err(Reason::UnknownHeader));
}

#[test]
fn one_callers_refusal_is_never_stored() {
    let public = ["cache-control: public, max-age=9"];
    assert_eq!(judge(&with_ttl(), &["cookie: a"], 403, &public), Err(Reason::Credentials));
}

#[test]
fn a_refusal_or_what_is_never_fresh_is_only_for_plain_requests() {
    for (status, directives) in [
        (401, "public, max-age=9"),
        (200, "public, max-age=0"),
        (200, "s-maxage=0, max-age=9"),
        (200, "public, max-age=9, no-cache"),
    ] {
        let response = [&format!("cache-control: {directives}"), "etag: \"1\""];
        let terms = judge(&Rules::default(), &[], status, &response).unwrap();
        assert_eq!(terms.audience, Audience::Plain, "{status} {directives}");
    }
}

#[test]
fn must_understand_lifts_no_store_only_for_a_known_status() {
    let response = ["cache-control: max-age=9, must-understand, no-store"];
    assert!(judge(&Rules::default(), &[], 200, &response).is_ok());
    assert_eq!(judge(&Rules::default(), &[], 599, &response), Err(Reason::Status));
}

#[test]
fn stale_windows_follow_the_strategy_and_the_directives() {
    let windows = |strategy, directives| {
        let lifetime = lifetime(&with_strategy(strategy), directives);
        (lifetime.while_revalidate / 1000, lifetime.if_error / 1000)
    };
    use Strategy::{Auto, Logical, Mutex};
    assert_eq!(windows(Auto, "max-age=9"), (0, 600));
    assert_eq!(windows(Auto, "max-age=9, stale-while-revalidate=3, stale-if-error=4"), (3, 4));
    assert_eq!(windows(Auto, "s-maxage=9"), (0, 0));
    assert_eq!(windows(Auto, "s-maxage=9, stale-if-error=4"), (0, 4));
    assert_eq!(windows(Logical, "max-age=9"), (3600, 600));
    assert_eq!(windows(Logical, "s-maxage=9"), (3600, 0));
    assert_eq!(windows(Logical, "max-age=0"), (0, 0));
    assert_eq!(windows(Mutex, "max-age=9, stale-while-revalidate=3"), (0, 0));
    for forbidding in ["must-revalidate", "proxy-revalidate", "no-cache"] {
        let directives = format!("max-age=9, stale-if-error=4, {forbidding}").leak();
        assert_eq!(windows(Logical, directives), (0, 0));
    }
}

#[test]
fn jitter_only_shortens_what_is_left() {
    let rules = Rules { jitter: ByHeat::same(0.2), ..Rules::default() };
    let terms = judge(&rules, &[], 200, &["cache-control: max-age=100", "age: 50"]).unwrap();
    assert_eq!((terms.age_on_arrival, terms.lifetime.fresh), (50_000, 95_000));
}

#[test]
fn a_route_that_ignores_vary_or_cache_control_shares_only_among_plain_requests() {
    let response = ["cache-control: public, max-age=9", "expires: Sat, 02 Jan 2027 00:00:00 GMT"];
    for ignored in [Ignorable::Vary, Ignorable::CacheControl] {
        let rules = Rules { ignored: vec![ignored], ..Rules::default() };
        assert_eq!(judge(&rules, &[], 200, &response).unwrap().audience, Audience::Plain);
    }
}

#[test]
fn a_cdn_field_with_no_lifetime_does_not_lift_private() {
    let response = ["cache-control: private", "cdn-cache-control: stale-if-error=60"];
    assert_eq!(judge(&with_ttl(), &[], 200, &response), Err(Reason::Private));
}
