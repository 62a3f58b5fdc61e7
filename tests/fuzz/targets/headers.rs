//! No header makes a rule panic, or stores what `no-store` forbids.
#![no_main]

use http::{HeaderMap, HeaderValue, StatusCode};
use levee::model::Meaning;
use levee::policy::coding::{self, Accepted, Coding};
use levee::policy::conditional::{self, Validators};
use levee::policy::cookies::IgnoredCookies;
use levee::policy::freshness::{Age, Heat};
use levee::policy::storage::{ResponseFacts, Rules};
use levee::policy::{caller, fields, forwarding, pattern, range, tags, vary};

const NAMES: &str = "cache-control cdn-cache-control expires date age vary etag last-modified \
    if-none-match if-match if-modified-since if-range accept-encoding content-encoding cookie \
    accept-language connection forwarded x-forwarded-for surrogate-key cache-tag cache-groups \
    retry-after content-type pragma via";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let names: Vec<_> = NAMES.split_whitespace().collect();
    let mut headers = HeaderMap::new();
    // The first byte of each line picks the header's name.
    for (name, value) in bytes.split(|&byte| byte == b'\n').filter_map(<[u8]>::split_first) {
        if let range::Slice::Part(part) = range::slice(value, 100) {
            assert!(part.start < part.end && part.end <= 100);
        }
        range::complete_length(value);
        if let Ok(value) = HeaderValue::from_bytes(value) {
            conditional::recoded_etag(&value, Coding::Gzip);
            headers.append(names[usize::from(*name) % names.len()], value);
        }
    }
    let (rules, now) = (Rules::default(), 1_800_000_000_000);
    let response = ResponseFacts {
        status: StatusCode::OK,
        headers: &headers,
        directives: &rules.directives(&headers),
        meaning: Meaning::Success,
        age: Age::of(&headers, 5, now),
        received: now,
        heat: Heat::Cold,
        pinned: false,
        draw: 0.5,
    };
    let stored = rules.terms(&response, &caller::HeaderRules::default().caller(&HeaderMap::new()));
    let forbidden = fields::lists(&headers, "cache-control", "no-store") && !response.directives.targeted
        && !fields::lists(&headers, "cache-control", "must-understand");
    assert!(!(forbidden && stored.is_ok()));

    if let Ok(vary) = vary::of(&headers, true, &[]) {
        vary::variant(&vary, &headers);
    }
    let validators = Validators::from(|name| headers.get(name));
    let _ = (validators.are_held_by(&headers), validators.allow_range_for(&headers));
    let _ = (Accepted::by(&headers).best(Coding::Gzip), coding::of_recodable(&headers));
    fields::retry_after(&headers, now);
    let peer = [10, 0, 0, 1].into();
    forwarding::client_address(&headers, peer, &["10.0.0.0/8".parse().unwrap()]);
    forwarding::forwarded_for(&headers, peer);
    tags::take(&mut headers);
    conditional::restore_etags(&mut headers);
    IgnoredCookies::Named(pattern::Patterns::new(vec!["_g*".into()])).strip(&mut headers);
    forwarding::clean_request(&mut headers, false);
});
