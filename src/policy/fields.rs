//! The syntax that many header fields share: lists, numbers and dates.

use http::header::{self, AsHeaderName};
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::model::time::{self, Millis, SECOND};

/// RFC 9111 §1.2.2 lets any larger number of seconds stand for this one.
const MAX_SECONDS: u64 = 1 << 31;

/// Splits on `separator` outside quoted strings, trims each member and skips empty ones.
pub fn split(value: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let (mut quoted, mut escaped) = (false, false);
    let is_boundary = move |&byte: &u8| {
        match byte {
            _ if escaped => escaped = false,
            b'\\' if quoted => escaped = true,
            b'"' => quoted = !quoted,
            _ => return !quoted && byte == separator,
        }
        false
    };
    value.split(is_boundary).map(<[u8]>::trim_ascii).filter(|member| !member.is_empty())
}

/// The members of a comma-separated field, over all of its lines.
pub fn members(headers: &HeaderMap, name: impl AsHeaderName) -> impl Iterator<Item = &[u8]> {
    headers.get_all(name).into_iter().flat_map(|value| split(value.as_bytes(), b','))
}

pub fn lists(headers: &HeaderMap, name: impl AsHeaderName, token: &str) -> bool {
    members(headers, name).any(|member| member.eq_ignore_ascii_case(token.as_bytes()))
}

/// Splits at the first `separator`, and trims both sides.
pub fn split_pair(member: &[u8], separator: u8) -> (&[u8], Option<&[u8]>) {
    match member.iter().position(|&byte| byte == separator) {
        Some(at) => (member[..at].trim_ascii(), Some(member[at + 1..].trim_ascii())),
        None => (member, None),
    }
}

/// Digits only. A number too large to hold saturates.
pub fn number(digits: &[u8]) -> Option<u64> {
    let add = |sum: u64, digit: &u8| sum.saturating_mul(10).saturating_add((digit - b'0').into());
    (!digits.is_empty() && digits.iter().all(u8::is_ascii_digit))
        .then(|| digits.iter().fold(0, add))
}

pub fn whole_seconds(seconds: u64) -> Millis {
    seconds.min(MAX_SECONDS) as Millis * SECOND
}

pub fn delta_seconds(digits: &[u8]) -> Option<Millis> {
    number(digits).map(whole_seconds)
}

/// An HTTP date as Unix milliseconds. Case is ignored, as RFC 9111 §4.2 asks of caches.
pub fn date(value: &HeaderValue) -> Option<Millis> {
    let text = value.to_str().ok()?;
    let parsed = httpdate::parse_http_date(text).or_else(|_| {
        let mut in_word = false;
        let title_case = text.chars().map(|c| {
            let follows = std::mem::replace(&mut in_word, c.is_ascii_alphabetic());
            if follows { c.to_ascii_lowercase() } else { c.to_ascii_uppercase() }
        });
        httpdate::parse_http_date(&title_case.collect::<String>().replace("Gmt", "GMT"))
    });
    parsed.ok().map(time::unix)
}

/// How long an origin's `Retry-After` asks to wait, given the Unix time.
pub fn retry_after(headers: &HeaderMap, unix_now: Millis) -> Option<Millis> {
    let value = headers.get(header::RETRY_AFTER)?;
    delta_seconds(value.as_bytes()).or_else(|| {
        let sent = headers.get(header::DATE).and_then(date).unwrap_or(unix_now);
        Some(date(value)? - sent)
    })
}

/// Whether a `Content-Type` or a member of `Accept` is `expected`, whatever its parameters.
pub fn is_media_type(value: &[u8], expected: &str) -> bool {
    split_pair(value, b';').0.eq_ignore_ascii_case(expected.as_bytes())
}

fn has_content_type(response: &HeaderMap, types: &[&str]) -> bool {
    let content_type = response.get(header::CONTENT_TYPE);
    content_type
        .is_some_and(|value| types.iter().any(|expected| is_media_type(value.as_bytes(), expected)))
}

pub fn is_event_stream(response: &HeaderMap) -> bool {
    has_content_type(response, &["text/event-stream"])
}

/// Whether the body is a run of JSON documents, and not one.
pub fn is_json_stream(response: &HeaderMap) -> bool {
    has_content_type(
        response,
        &["application/x-ndjson", "application/jsonl", "application/json-seq"],
    )
}

pub fn remove_where(headers: &mut HeaderMap, unwanted: impl Fn(&HeaderName) -> bool) {
    let names: smallvec::SmallVec<[_; 4]> =
        headers.keys().filter(|name| unwanted(name)).cloned().collect();
    for name in names {
        headers.remove(name);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::headers;

    #[test]
    fn commas_inside_quotes_do_not_split() {
        let found: Vec<_> = split(br#" a, b="c,\"d,", ,e "#, b',').collect();
        assert_eq!(found, [&b"a"[..], br#"b="c,\"d,""#, b"e"]);
    }

    #[test]
    fn seconds_are_digits_only_and_saturate() {
        assert_eq!(delta_seconds(b"007"), Some(7000));
        assert_eq!(delta_seconds(b"99999999999999999999999"), Some(1000 << 31));
        for bad in ["", "-1", "+1", "1.5", "1a", " 1"] {
            assert_eq!(delta_seconds(bad.as_bytes()), None, "{bad:?}");
        }
    }

    #[test]
    fn dates_parse_in_each_format_and_any_case() {
        let parse = |text| date(&HeaderValue::from_static(text));
        for text in [
            "Sat, 02 Jan 2027 00:00:00 GMT",
            "SAT, 02 jan 2027 00:00:00 gmt",
            "Saturday, 02-Jan-27 00:00:00 GMT",
            "Sat Jan  2 00:00:00 2027",
        ] {
            assert_eq!(parse(text), Some(1_798_848_000_000), "{text}");
        }
        assert_eq!(parse("0"), None);
        assert_eq!(parse("Sat, 02 Jan 2027 00:00:00 UTC"), None);
    }

    #[test]
    fn a_dated_retry_after_counts_from_the_origins_own_clock() {
        let dated = headers(&[
            "date: Sat, 02 Jan 2027 00:00:00 GMT",
            "retry-after: Sat, 02 Jan 2027 00:00:09 GMT",
        ]);
        assert_eq!(retry_after(&dated, 0), Some(9000));
        assert_eq!(retry_after(&headers(&["retry-after: 3"]), 0), Some(3000));
    }
}
