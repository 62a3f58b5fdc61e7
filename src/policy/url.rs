//! The three forms of a URL.
//!
//! - The *spelled* form is what the client sent, less dot segments and what its route removes. The
//!   origin gets it and the key holds it, since signatures and some routers depend on spelling.
//! - The *normal* form of a path has its needless escapes undone. Routes and guards go by it.
//! - The *purge* form adds a query in one order and one encoding. It depends on no setting, so a
//!   purge covers every spelling on every node.

use std::borrow::Cow;

use percent_encoding::{
    AsciiSet, CONTROLS, percent_decode_str, percent_encode_byte, utf8_percent_encode,
};
use smallvec::SmallVec;

use super::credentials;
use super::pattern::Patterns;

/// Stands for a credential wherever a URL is stored or shown.
const MASK: &str = "***";

/// What a browser escapes in a URL that a person types, besides all that is not ASCII.
const TYPED_QUERY: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>');
const TYPED_PATH: &AsciiSet = &TYPED_QUERY.add(b'`').add(b'{').add(b'}');

fn is_plain(path: &str) -> bool {
    // With no early exit, so that it is one look-up for each byte and no branch.
    path.bytes().fold(true, |all, byte| all & PLAIN_IN_PATH[usize::from(byte)])
        && !(path.as_bytes().contains(&b'.') && path.contains("/."))
}

/// A path in its spelled and its normal form, which are usually the same.
pub fn path_forms(path: &str) -> (Cow<'_, str>, Cow<'_, str>) {
    if is_plain(path) {
        return (Cow::Borrowed(path), Cow::Borrowed(path));
    }
    // Some servers take a backslash for a slash, and would then see another path than the route did.
    let spelled = without_dot_segments(&path.replace('\\', "%5C"));
    let normal = normal_escapes(&spelled);
    (Cow::Owned(spelled), Cow::Owned(normal))
}

/// An escaped slash stays escaped, and doubled slashes stay doubled.
pub fn normal_path(path: &str) -> Cow<'_, str> {
    path_forms(path).1
}

/// Undoes the escapes of what may stand in a path as it is, and makes all others upper-case.
pub fn normal_escapes(path: &str) -> String {
    let (bytes, mut normal, mut at) = (path.as_bytes(), String::with_capacity(path.len()), 0);
    while let Some(&byte) = bytes.get(at) {
        let decoded = (byte == b'%').then(|| hex_pair(bytes.get(at + 1..at + 3)?)).flatten();
        match decoded.unwrap_or(byte) {
            byte if is_plain_in_path(byte) && decoded != Some(b'/') => normal.push(byte.into()),
            // A stray `%` is escaped too, or it could combine with what follows into a new escape.
            byte => normal.push_str(percent_encode_byte(byte)),
        }
        at += if decoded.is_some() { 3 } else { 1 };
    }
    normal
}

/// RFC 3986 §5.2.4, where a dot may be escaped.
fn without_dot_segments(path: &str) -> String {
    let mut kept = Vec::new();
    let mut segments = path.split('/').skip(1).peekable();
    while let Some(segment) = segments.next() {
        let is = |dots: &str| percent_decode_str(segment).eq(dots.bytes());
        if is("..") {
            kept.pop();
        }
        if !is(".") && !is("..") {
            kept.push(segment);
        } else if segments.peek().is_none() {
            kept.push("");
        }
    }
    format!("/{}", kept.join("/"))
}

fn hex_pair(digits: &[u8]) -> Option<u8> {
    let digit = |byte: u8| char::from(byte).to_digit(16);
    Some((digit(digits[0])? * 16 + digit(digits[1])?) as u8)
}

const fn is_unreserved(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'.' | b'_' | b'~')
}

const fn is_plain_in_path(byte: u8) -> bool {
    is_unreserved(byte)
        || matches!(byte, b'!' | b'$' | b'&'..=b'/' | b':' | b';' | b'=' | b'@' | b'[' | b']')
}

static PLAIN_IN_PATH: [bool; 256] = byte_table!(is_plain_in_path);

/// A URL's path, and its query if it has one.
pub fn split(url: &str) -> (&str, Option<&str>) {
    url.split_once('?').map_or((url, None), |(path, query)| (path, Some(query)))
}

fn split_parameter(pair: &str) -> (Cow<'_, str>, &str) {
    let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
    (
        if name.contains('%') { percent_decode_str(name).decode_utf8_lossy() } else { name.into() },
        value,
    )
}

fn is_credential(pair: &str) -> bool {
    let (name, value) = split_parameter(pair);
    credentials::in_query(&name, value)
}

/// The values of a query's parameters that are credentials.
pub fn credentials_in(query: &str) -> SmallVec<[&str; 2]> {
    query
        .split('&')
        .filter(|pair| is_credential(pair))
        .map(|pair| split_parameter(pair).1)
        .collect()
}

/// `url` with the value of each credential hidden.
pub fn masked(url: &str) -> String {
    let (path, Some(query)) = split(url) else { return url.into() };
    let pairs = query.split('&').map(|pair| match pair.split_once('=') {
        Some((name, _)) if is_credential(pair) => format!("{name}={MASK}"),
        _ => pair.into(),
    });
    format!("{path}?{}", Vec::from_iter(pairs).join("&"))
}

/// The purge form leaves credentials out, so that it covers a URL for every caller. Two URLs that
/// share it can only be purged together, which is harmless.
pub fn purge_form(url: &str) -> Cow<'_, str> {
    let (path, query) = split(url);
    let counts =
        |pair: &&str| !pair.is_empty() && !is_credential(pair) && split_parameter(pair).1 != MASK;
    let decoded = |pair| percent_decode_str(pair).decode_utf8_lossy().replace('+', " ");
    let mut pairs: Vec<_> =
        query.unwrap_or_default().split('&').filter(counts).map(decoded).collect();
    if pairs.is_empty() {
        return normal_path(path);
    }
    pairs.sort_unstable();
    Cow::Owned([&normal_path(path), "?", &pairs.join("&")].concat())
}

/// What one route does to queries.
#[derive(Clone, Debug, Default)]
pub struct QueryRules {
    pub ignored: Patterns,
    pub sort: bool,
}

impl QueryRules {
    /// Nothing if no parameter is left.
    pub fn apply<'q>(&self, query: &'q str) -> Option<Cow<'q, str>> {
        if self.ignored.is_empty() && !self.sort {
            return Some(Cow::Borrowed(query));
        }
        let mut pairs: Vec<&str> = query.split('&').collect();
        pairs.retain(|pair| !self.ignored.matches(&split_parameter(pair).0));
        if self.sort {
            // Stable, since the order of a repeated parameter's values can matter.
            pairs.sort_by_cached_key(|pair| split_parameter(pair).0);
        }
        (!pairs.is_empty()).then(|| Cow::Owned(pairs.join("&")))
    }
}

pub fn join(path: &str, query: Option<&str>) -> String {
    query.map_or_else(|| path.into(), |query| [path, "?", query].concat())
}

/// Each prefix of `path` that ends on a segment boundary, from the root to the whole path.
pub fn prefixes(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').map(|(at, _)| &path[..at]).chain([path])
}

/// `path` without `prefix`, if the prefix ends on a segment boundary.
pub fn strip_segments<'a>(path: &'a str, prefix: &str) -> Option<&'a str> {
    path.strip_prefix(prefix).filter(|rest| rest.is_empty() || rest.starts_with(['/', '?', '#']))
}

/// The same for a URL in any spelling, and a prefix in the normal form.
pub fn strip_spelled<'a>(url: &'a str, prefix: &str) -> Option<&'a str> {
    if prefix.is_empty() {
        return Some(url);
    }
    strip_segments(url, prefix).or_else(|| {
        let (path, _) = split(url);
        let spelled = prefixes(path).nth(prefix.matches('/').count())?;
        (normal_escapes(spelled) == prefix).then(|| &url[spelled.len()..])
    })
}

/// A URL as a person gives it to the admin API: a path with its query, or an absolute URL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UserUrl {
    /// The host and any port, in lower case.
    pub authority: Option<String>,
    pub https: bool,
    /// In the spelled form.
    pub path: String,
    pub query: Option<String>,
}

impl UserUrl {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let text = text.trim_start_matches('\u{feff}').trim();
        if text.chars().any(char::is_control) {
            return Err("holds a control character");
        }
        let text = text.split_once('#').map_or(text, |(before, _)| before);
        let (mut authority, mut https, mut target) = (None, false, text);
        if !text.starts_with('/') {
            let expected = "must be a path that starts with a slash, or an http or https URL";
            let (scheme, rest) = text.split_once("://").ok_or(expected)?;
            https = scheme.eq_ignore_ascii_case("https");
            if !https && !scheme.eq_ignore_ascii_case("http") {
                return Err(expected);
            }
            let (host, rest) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
            let host = super::routing::normal_authority(host).ok_or("has an invalid host")?;
            (authority, target) = (Some(host.into_owned()), rest);
        }
        let (path, query) = split(target);
        let path =
            utf8_percent_encode(if path.is_empty() { "/" } else { path }, TYPED_PATH).to_string();
        let query = query.map(|query| utf8_percent_encode(query, TYPED_QUERY).to_string());
        Ok(Self { authority, https, path: path_forms(&path).0.into_owned(), query })
    }

    /// A path and query that are in the spelled form already.
    pub fn spelled(url: &str) -> Self {
        let (path, query) = split(url);
        Self { authority: None, https: false, path: path.into(), query: query.map(String::from) }
    }

    /// The path and query.
    pub fn to_text(&self) -> String {
        join(&self.path, self.query.as_deref())
    }

    /// The same after the scheme and host, if there are any.
    pub fn to_absolute_text(&self) -> String {
        let scheme = if self.https { "https" } else { "http" };
        let root = self.authority.as_ref().map(|authority| format!("{scheme}://{authority}"));
        root.unwrap_or_default() + &self.to_text()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn paths_take_one_form() {
        for (raw, normal) in [
            ("/public/%2e%2E/admin", "/admin"),
            ("/a/./b/..", "/a/"),
            ("/../..", "/"),
            ("/a%2fb//c", "/a%2Fb//c"),
            ("/%7Euser/%41%40", "/~user/A@"),
            ("/a\\..\\b", "/a%5C..%5Cb"),
            ("/caf\u{e9} x", "/caf%C3%A9%20x"),
            ("/%%32e%%32e/x", "/%252e%252e/x"),
            ("/.well-known/a", "/.well-known/a"),
        ] {
            assert_eq!(normal_path(raw), normal);
        }
    }

    #[test]
    fn queries_lose_ignored_parameters_and_sort_stably() {
        let rules = QueryRules { ignored: Patterns::new(vec!["utm_*".into()]), sort: true };
        assert_eq!(rules.apply("b=2&utm%5Fx=1&a=9&a=1").unwrap(), "a=9&a=1&b=2");
        assert_eq!(rules.apply("utm_source=x"), None);
    }

    #[test]
    fn spelling_survives_but_for_dot_segments() {
        assert_eq!(path_forms("/%7eu/x/%2E./a%40b|c").0, "/%7eu/a%40b|c");
        assert_eq!(strip_spelled("/v%31/%61?b", "/v1"), Some("/%61?b"));
        assert_eq!(strip_spelled("/v%310/a", "/v1"), None);
    }

    #[test]
    fn every_spelling_and_caller_of_a_url_has_one_purge_form() {
        let url = "/u/a%40b?q=x+y&api_key=k1&a='";
        assert_eq!(masked(url), "/u/a%40b?q=x+y&api_key=***&a='");
        for same in [url, &masked(url), "/u/a@b?a=%27&q=x%20y", "/u/./a@b?&%61='&q=x+y"] {
            assert_eq!(purge_form(same), "/u/a@b?a='&q=x y");
        }
    }

    #[test]
    fn prefixes_end_on_segment_boundaries() {
        assert_eq!(prefixes("/users/10").collect::<Vec<_>>(), ["", "/users", "/users/10"]);
        assert_eq!(strip_segments("/v1/a", "/v1"), Some("/a"));
        assert_eq!(strip_segments("/v10", "/v1"), None);
    }

    #[test]
    fn typed_urls_are_paths_or_absolute() {
        let typed = UserUrl::parse(" HTTPS://Shop.Example:443?q=1#top\r").unwrap();
        assert_eq!(typed.authority.as_deref(), Some("shop.example"));
        assert_eq!((typed.path.as_str(), typed.query.as_deref()), ("/", Some("q=1")));
        for bad in ["users/1", "", "ftp://a/b", "http:///x", "http://u@h/", "/a\nb"] {
            assert!(UserUrl::parse(bad).is_err(), "{bad:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_typed_url_can_be_sent_and_its_forms_agree(
            path in "(/|\\.|%2e|%2F|%|[ -~]|\u{e9}){0,24}", query in "[ -~\u{e9}]{0,12}",
        ) {
            let typed = UserUrl::parse(&format!("/{path}?{query}")).unwrap();
            let text = typed.to_text();
            prop_assert_eq!(text.parse::<http::Uri>().unwrap().to_string(), text);
            let (spelled, normal) = path_forms(&typed.path);
            prop_assert_eq!(&spelled, &typed.path);
            prop_assert_eq!(normal_path(&normal), &*normal);
            prop_assert_eq!(spelled.split('/').count(), normal.split('/').count());
        }
    }
}
