//! Validators: clients' conditions, the gateway's own revalidation, and what a 304 updates.

use http::{HeaderMap, HeaderName, HeaderValue, header};

use super::coding::Coding;
use super::fields;
use crate::model::Envelope;

/// Ends the opaque part of a strong tag on a body that the gateway has recoded. The tag stays
/// strong, so that a client can use it in `If-Match`; the origin gets it back without this.
const RECODED: &str = "-levee-";

/// What identifies one version of a response.
#[derive(Clone, Copy)]
pub struct Validators<'a> {
    pub etag: Option<&'a HeaderValue>,
    pub last_modified: Option<&'a HeaderValue>,
    pub date: Option<&'a HeaderValue>,
}

impl<'a> Validators<'a> {
    pub fn from(find: impl Fn(&HeaderName) -> Option<&'a HeaderValue>) -> Self {
        Self {
            etag: find(&header::ETAG),
            last_modified: find(&header::LAST_MODIFIED),
            date: find(&header::DATE),
        }
    }

    /// Whether the client already has this version (RFC 9110 §13.1.2, RFC 9111 §4.3.2).
    pub fn are_held_by(&self, request: &HeaderMap) -> bool {
        if request.contains_key(header::IF_NONE_MATCH) {
            let current = self.etag.map(|etag| opaque(etag.as_bytes()));
            return fields::members(request, header::IF_NONE_MATCH)
                .any(|tag| tag == b"*" || Some(opaque(tag)) == current);
        }
        let since = request.get(header::IF_MODIFIED_SINCE).and_then(fields::date);
        let modified = || self.last_modified.or(self.date).and_then(fields::date);
        since.is_some_and(|since| modified().is_some_and(|modified| modified <= since))
    }

    /// Whether `If-Range`, if present, strongly matches this version (RFC 9110 §13.1.5).
    pub fn allow_range_for(&self, request: &HeaderMap) -> bool {
        let Some(condition) = request.get(header::IF_RANGE) else { return true };
        if condition.as_bytes().starts_with(b"\"") {
            return self.etag == Some(condition);
        }
        let modified = self.last_modified.and_then(fields::date);
        // A date is strong only if the second that it names was over when the response was made.
        modified.is_some()
            && modified == fields::date(condition)
            && modified < self.date.and_then(fields::date)
    }
}

pub fn is_conditional(request: &HeaderMap) -> bool {
    request.contains_key(header::IF_NONE_MATCH) || request.contains_key(header::IF_MODIFIED_SINCE)
}

/// A tag without `W/`, its closing quote, or the mark of a recoded body.
fn opaque(tag: &[u8]) -> &[u8] {
    let tag = tag.strip_prefix(b"W/").unwrap_or(tag);
    without_mark(tag).or(tag.strip_suffix(b"\"")).unwrap_or(tag)
}

fn without_mark(tag: &[u8]) -> Option<&[u8]> {
    let unquoted = tag.strip_suffix(b"\"")?;
    let named = Coding::ALL.iter().find_map(|c| unquoted.strip_suffix(c.name().as_bytes()))?;
    named.strip_suffix(RECODED.as_bytes())
}

/// The tag for the same content in another coding.
pub fn recoded_etag(etag: &HeaderValue, coding: Coding) -> HeaderValue {
    let strong = etag.as_bytes().strip_suffix(b"\"").filter(|tag| tag.starts_with(b"\""));
    let marked =
        strong.map(|tag| [tag, RECODED.as_bytes(), coding.name().as_bytes(), b"\""].concat());
    marked.and_then(|tag| HeaderValue::try_from(tag).ok()).unwrap_or_else(|| etag.clone())
}

/// Gives the origin back its own tags in a request's conditions.
pub fn restore_etags(request: &mut HeaderMap) {
    for name in [header::IF_MATCH, header::IF_NONE_MATCH] {
        if fields::members(request, &name).all(|tag| without_mark(tag).is_none()) {
            continue;
        }
        let restore = |tag| without_mark(tag).map_or(Vec::from(tag), |tag| [tag, b"\""].concat());
        let tags: Vec<_> = fields::members(request, &name).map(restore).collect();
        if let Ok(line) = HeaderValue::try_from(tags.join(&b", "[..])) {
            request.insert(name, line);
        }
    }
}

/// Replaces the client's conditions with those that revalidate `stored`, if anything.
pub fn ask_about(stored: Option<&Envelope>, request: &mut HeaderMap) {
    let pairs =
        [(header::IF_NONE_MATCH, header::ETAG), (header::IF_MODIFIED_SINCE, header::LAST_MODIFIED)];
    for (condition, validator) in pairs {
        // Conditions mean nothing unless the answer would otherwise be a success.
        match stored.filter(|s| s.status.is_success()).and_then(|s| s.header(&validator)) {
            Some(value) => request.insert(condition, value.clone()),
            None => request.remove(condition),
        };
    }
}

/// Whether a 304 speaks of the stored version, and not of another (RFC 9111 §4.3.4).
pub fn confirms(stored: &Envelope, not_modified: &HeaderMap) -> bool {
    let tags = stored.header(&header::ETAG).zip(not_modified.get(header::ETAG));
    tags.is_none_or(|(ours, theirs)| opaque(ours.as_bytes()) == opaque(theirs.as_bytes()))
}

/// The stored headers as a 304 updates them (RFC 9111 §3.2).
pub fn updated_headers(stored: &Envelope, mut update: HeaderMap) -> HeaderMap {
    // These describe the stored bytes, which a 304 does not change.
    for name in [header::CONTENT_LENGTH, header::CONTENT_ENCODING, header::CONTENT_RANGE] {
        update.remove(name);
    }
    if stored.header(&header::ETAG).is_some() {
        update.remove(header::ETAG);
    }
    let mut headers = stored.header_map();
    headers.extend(update);
    headers
}

/// Leaves the headers of a 200 that belong on the 304 that stands for it (RFC 9110 §15.4.5).
pub fn reduce_to_304(response: &mut HeaderMap) {
    fields::remove_where(response, |name| {
        let of_content = name.as_str().strip_prefix("content-");
        matches!(of_content, Some("type" | "length" | "encoding" | "language" | "range" | "digest"))
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::headers;

    const STORED: [&str; 3] = [
        "etag: \"v1\"",
        "last-modified: Sat, 02 Jan 2027 10:00:00 GMT",
        "date: Sat, 02 Jan 2027 12:00:00 GMT",
    ];

    fn held(request: &[&str]) -> bool {
        let stored = headers(&STORED);
        Validators::from(|name| stored.get(name)).are_held_by(&headers(request))
    }

    #[test]
    fn tags_compare_weakly_and_outrank_dates() {
        assert!(held(&["if-none-match: \"a\", W/\"v1\""]));
        assert!(held(&["if-none-match: *"]));
        assert!(held(&["if-none-match: \"v1-levee-br\""]));
        assert!(held(&["if-modified-since: Sat, 02 Jan 2027 10:00:00 GMT"]));
        assert!(!held(&["if-modified-since: Sat, 02 Jan 2027 09:59:59 GMT"]));
        assert!(!held(&[
            "if-none-match: \"v\"",
            "if-modified-since: Sat, 02 Jan 2027 11:00:00 GMT"
        ]));
        assert!(!held(&[]));
    }

    #[test]
    fn if_range_needs_a_strong_match() {
        let stored = headers(&STORED);
        let allowed = |line| Validators::from(|n| stored.get(n)).allow_range_for(&headers(&[line]));
        assert!(allowed("if-range: \"v1\""));
        assert!(allowed("if-range: Sat, 02 Jan 2027 10:00:00 GMT"));
        assert!(!allowed("if-range: W/\"v1\""));
        assert!(!allowed("if-range: \"v1-levee-gzip\""));
        assert!(!allowed("if-range: Sat, 02 Jan 2027 11:00:00 GMT"));
    }

    #[test]
    fn a_recoded_tag_goes_back_to_the_origin_as_it_came() {
        let recoded = recoded_etag(&HeaderValue::from_static("\"v1\""), Coding::Gzip);
        assert_eq!(recoded, "\"v1-levee-gzip\"");
        let mut request = headers(&["if-match: \"a\", \"v1-levee-gzip\""]);
        restore_etags(&mut request);
        assert_eq!(request["if-match"], "\"a\", \"v1\"");
        assert_eq!(recoded_etag(&HeaderValue::from_static("W/\"v1\""), Coding::Gzip), "W/\"v1\"");
    }
}
