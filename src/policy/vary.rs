//! Choosing among the responses that one URL has (RFC 9111 §4.1).

use http::{HeaderMap, HeaderName, header};
use smallvec::SmallVec;

use super::{coding, fields};
use crate::model::{Reason, Variant, Vary};

/// The request headers that select `response`: those in its `Vary`, unless `listed` is false, and
/// those in `also`.
pub fn of(response: &HeaderMap, listed: bool, also: &[HeaderName]) -> Result<Vary, Reason> {
    let mut names = Vec::new();
    let members = listed.then(|| fields::members(response, header::VARY));
    for member in members.into_iter().flatten() {
        let name = HeaderName::from_bytes(member).map_err(|_| Reason::Vary)?;
        // The gateway sets the last three itself, so a client's own values say nothing.
        if matches!(name.as_str(), "*" | "forwarded" | "x-forwarded-for" | "x-request-id") {
            return Err(Reason::Vary);
        }
        names.push(name);
    }
    // A body that the gateway can recode serves every client. Any other is right only for
    // clients on whose behalf the origin would have been offered the same codings.
    if coding::of_recodable(response).is_some() {
        names.retain(|name| name != header::ACCEPT_ENCODING);
    } else if response.contains_key(header::CONTENT_ENCODING) {
        names.push(header::ACCEPT_ENCODING);
    }
    // Many origins name it only to requests that have it. Each change of `Vary` would drop the
    // key's other entries, so `negotiation` sees to this one.
    names.retain(|name| name != header::ORIGIN);
    names.extend_from_slice(also);
    Ok(Vary::new(names))
}

/// A digest of `request`'s normalised values for the headers in `vary`.
pub fn variant(vary: &Vary, request: &HeaderMap) -> Variant {
    if vary.names().is_empty() {
        return Variant::default();
    }
    // Header values cannot hold a line feed or a NUL, so these separators are unambiguous.
    let mut text = SmallVec::<[u8; 256]>::new();
    for name in vary.names() {
        text.extend_from_slice(name.as_str().as_bytes());
        push_normalised(&mut text, name, request);
        text.push(b'\n');
    }
    blake3::hash(&text).into()
}

fn push_normalised(text: &mut SmallVec<[u8; 256]>, name: &HeaderName, request: &HeaderMap) {
    if name == header::ACCEPT_ENCODING {
        return text.extend_from_slice(coding::offer(request).as_bytes());
    }
    if !request.contains_key(name) {
        return;
    }
    text.push(b':');
    let caseless = name == header::ACCEPT_LANGUAGE || name == header::ACCEPT_CHARSET;
    let opaque = name == header::COOKIE || name == header::AUTHORIZATION;
    for line in request.get_all(name) {
        if opaque {
            text.extend_from_slice(line.as_bytes());
            text.push(0);
            continue;
        }
        for member in fields::split(line.as_bytes(), b',') {
            if caseless {
                let visible = member.iter().filter(|byte| !byte.is_ascii_whitespace());
                text.extend(visible.map(u8::to_ascii_lowercase));
            } else {
                text.extend_from_slice(member);
            }
            text.push(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::headers;

    fn names(lines: &[&str]) -> Result<String, Reason> {
        of(&headers(lines), true, &[]).map(|vary| vary.to_text())
    }

    fn same(name: &str, one: &[&str], other: &[&str]) -> bool {
        let vary = Vary::from_text(name).unwrap();
        variant(&vary, &headers(one)) == variant(&vary, &headers(other))
    }

    #[test]
    fn names_are_sorted_and_a_star_anywhere_forbids_storing() {
        assert_eq!(names(&["vary: X-B, x-a", "vary: x-b"]).unwrap(), "x-a,x-b");
        assert_eq!(names(&["vary: x-a", "vary: , *"]), Err(Reason::Vary));
        assert_eq!(names(&["vary: X-Forwarded-For"]), Err(Reason::Vary));
    }

    #[test]
    fn accept_encoding_selects_only_bodies_that_cannot_be_recoded() {
        assert_eq!(names(&["vary: accept-encoding", "content-encoding: gzip"]).unwrap(), "");
        let fixed = ["content-encoding: gzip", "cache-control: no-transform"];
        assert_eq!(names(&fixed).unwrap(), "accept-encoding");
    }

    #[test]
    fn values_that_mean_the_same_match_and_others_do_not() {
        assert!(same("x-a", &["x-a: 1,2"], &["x-a: 1", "x-a:  2"]));
        assert!(same(
            "accept-language",
            &["accept-language: EN, de; q=0.5"],
            &["accept-language: en,DE;q=0.5"]
        ));
        assert!(!same("x-a", &["x-a: b"], &["x-a: B"]));
        assert!(!same("x-a", &["x-a:"], &[]));
        assert!(!same("x-a,x-b", &["x-a: 1"], &["x-b: 1"]));
        assert!(!same("cookie", &["cookie: a=1,2"], &["cookie: a=1, 2"]));
    }
}
