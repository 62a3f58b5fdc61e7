//! The one normal form of a path and query, which the route, the key and the origin all see.
//!
//! The form is a fixed point of the `url` crate's parser, so reqwest sends it unchanged.

use std::borrow::Cow;

use percent_encoding::{percent_decode_str, percent_encode_byte};

use super::pattern::Patterns;

/// Decodes needless escapes, upper-cases the rest and removes dot segments (RFC 3986 §6.2.2).
/// An escaped slash stays escaped, and doubled slashes stay doubled.
pub fn normal_path(path: &str) -> Cow<'_, str> {
    let bytes = path.as_bytes();
    let has_dot_segment = || bytes.contains(&b'.') && path.contains("/.");
    // With no early exit, so that it is one look-up for each byte and no branch.
    if bytes.iter().fold(true, |all, &byte| all & PLAIN_IN_PATH[usize::from(byte)])
        && !has_dot_segment()
    {
        return Cow::Borrowed(path);
    }
    let mut escaped = String::with_capacity(path.len());
    let mut at = 0;
    while let Some(&byte) = bytes.get(at) {
        let decoded = (byte == b'%').then(|| hex_pair(bytes.get(at + 1..at + 3)?)).flatten();
        match decoded {
            Some(byte) if is_unreserved(byte) => escaped.push(byte.into()),
            Some(byte) => escaped.push_str(percent_encode_byte(byte)),
            None if is_plain_in_path(byte) => escaped.push(byte.into()),
            // A stray `%` is escaped too, or it could combine with what follows into a new escape.
            None => escaped.push_str(percent_encode_byte(byte)),
        }
        at += if decoded.is_some() { 3 } else { 1 };
    }
    Cow::Owned(without_dot_segments(&escaped))
}

fn without_dot_segments(path: &str) -> String {
    let mut kept = Vec::new();
    let mut segments = path.split('/').skip(1).peekable();
    while let Some(segment) = segments.next() {
        if segment == ".." {
            kept.pop();
        }
        match segment {
            "." | ".." if segments.peek().is_none() => kept.push(""),
            "." | ".." => {}
            _ => kept.push(segment),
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

fn is_plain_in_query(byte: u8) -> bool {
    byte.is_ascii_graphic() && !matches!(byte, b'"' | b'#' | b'\'' | b'<' | b'>')
}

/// What one route does to queries.
#[derive(Clone, Debug, Default)]
pub struct QueryRules {
    pub ignored: Patterns,
    pub sort: bool,
}

impl QueryRules {
    /// Joins a normal path and a raw query. Escapes in the query are left as they are, since
    /// signed URLs depend on them.
    pub fn url(&self, path: &str, query: Option<&str>) -> String {
        let mut url = String::with_capacity(path.len() + query.map_or(0, |q| q.len() + 1));
        url.push_str(path);
        let Some(query) = query else { return url };
        let mut pairs: Vec<&str> = query.split('&').collect();
        pairs.retain(|pair| !self.ignored.matches(&parameter_name(pair)));
        if self.sort {
            // Stable, since the order of a repeated parameter's values can matter.
            pairs.sort_by_cached_key(|pair| parameter_name(pair));
        }
        for (index, pair) in pairs.iter().enumerate() {
            url.push(if index == 0 { '?' } else { '&' });
            for byte in pair.bytes() {
                match is_plain_in_query(byte) {
                    true => url.push(byte.into()),
                    false => url.push_str(percent_encode_byte(byte)),
                }
            }
        }
        url
    }

    /// Whether [`Self::url`] would keep `query` exactly as it is.
    pub fn keeps(&self, query: &str) -> bool {
        self.ignored.is_empty() && !self.sort && query.bytes().all(is_plain_in_query)
    }
}

fn parameter_name(pair: &str) -> Cow<'_, str> {
    percent_decode_str(pair.split_once('=').map_or(pair, |(name, _)| name)).decode_utf8_lossy()
}

/// Each prefix of `path` that ends on a segment boundary, from the root to the whole path.
pub fn prefixes(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').map(|(at, _)| &path[..at]).chain([path])
}

/// `path` without `prefix`, if the prefix ends on a segment boundary.
pub fn strip_segments<'a>(path: &'a str, prefix: &str) -> Option<&'a str> {
    path.strip_prefix(prefix).filter(|rest| rest.is_empty() || rest.starts_with(['/', '?', '#']))
}

/// A URL as a person gives it to the admin API: a path with its query, or an absolute URL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UserUrl {
    /// The host and any port, in lower case.
    pub authority: Option<String>,
    pub https: bool,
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
        let (path, query) = target.split_once('?').map_or((target, None), |(p, q)| (p, Some(q)));
        let path = normal_path(if path.is_empty() { "/" } else { path }).into_owned();
        Ok(Self { authority, https, path, query: query.map(String::from) })
    }

    /// The path and query.
    pub fn to_text(&self) -> String {
        QueryRules::default().url(&self.path, self.query.as_deref())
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
            ("/%7Euser/%41", "/~user/A"),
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
        assert_eq!(rules.url("/", Some("b=2&utm%5Fx=1&a=9&a=1")), "/?a=9&a=1&b=2");
        assert_eq!(rules.url("/", Some("utm_source=x")), "/");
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
        fn the_normal_form_is_what_reqwest_sends(
            path in "(/|\\.|%2e|%2F|%|[ -~]|\u{e9}){0,24}", query in "[ -~\u{e9}]{0,12}",
        ) {
            let path = normal_path(&format!("/{path}")).into_owned();
            prop_assert_eq!(normal_path(&path), path.as_str());
            let ours = QueryRules::default().url(&path, Some(&query));
            let members = [::url::Url::parse("http://origin").unwrap()];
            let parsed = crate::policy::location::Mapping { members: (&members[0], &members), strip_prefix: "" }.at_origin(&ours, members[0].clone());
            prop_assert_eq!(&parsed[::url::Position::BeforePath..], ours);
        }
    }
}
