//! Removing cookies that a route declares not to matter.

use http::{HeaderMap, HeaderValue, header};

use super::pattern::Patterns;
use super::{credentials, fields};

#[derive(Clone, Debug, Default, PartialEq)]
pub enum IgnoredCookies {
    #[default]
    None,
    Named(Patterns),
    /// Every cookie, and the response's `Set-Cookie`, which would replace the client's session.
    All,
}

impl IgnoredCookies {
    pub fn strip(&self, request: &mut HeaderMap) {
        match self {
            Self::None => {}
            Self::All => drop(request.remove(header::COOKIE)),
            Self::Named(patterns) => strip_named(request, patterns),
        }
    }
}

/// HTTP/2 splits `Cookie` into lines, which an HTTP/1.1 origin must get as one (RFC 9113 §8.2.3).
pub fn join_lines(request: &mut HeaderMap) {
    if request.get_all(header::COOKIE).iter().nth(1).is_some() {
        strip_named(request, &Patterns::default());
    }
}

fn strip_named(request: &mut HeaderMap, patterns: &Patterns) {
    let is_unwanted = |cookie: &[u8]| {
        let name = str::from_utf8(fields::split_pair(cookie, b'=').0);
        name.is_ok_and(|name| is_ignored(name, patterns))
    };
    let kept: Vec<&[u8]> = (request.get_all(header::COOKIE).iter())
        .flat_map(|line| line.as_bytes().split(|&byte| byte == b';'))
        .map(<[u8]>::trim_ascii)
        .filter(|cookie| !cookie.is_empty() && !is_unwanted(cookie))
        .collect();
    match HeaderValue::from_bytes(&kept.join(&b"; "[..])) {
        Ok(line) if !line.is_empty() => drop(request.insert(header::COOKIE, line)),
        _ => drop(request.remove(header::COOKIE)),
    }
}

/// A wildcard never stands for the part of a name that suggests a sign-in. So `_ga*` spares
/// `_gadgets_session`, and `_hjSession*` removes what it spells out.
fn is_ignored(cookie: &str, patterns: &Patterns) -> bool {
    let spells_out = |pattern: &str| {
        credentials::session_words(cookie)
            .all(|word| credentials::session_words(pattern).any(|spelled| spelled == word))
    };
    patterns.matching(cookie).any(spells_out) && !names_a_session(cookie)
}

/// The names that web frameworks give their session cookies. No list strips these.
pub fn names_a_session(cookie: &str) -> bool {
    const NAMES: [&str; 9] = [
        "session",
        "sessionid",
        "session_id",
        "sid",
        "phpsessid",
        "jsessionid",
        "connect.sid",
        "asp.net_sessionid",
        "laravel_session",
    ];
    NAMES.iter().any(|name| name.eq_ignore_ascii_case(cookie))
        || cookie.starts_with("__Host-")
        || cookie.starts_with("__Secure-")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::headers;

    fn left(patterns: &[&str], lines: &[&str]) -> Option<HeaderValue> {
        let mut request = headers(lines);
        let patterns = Patterns::new(patterns.iter().map(|p| p.to_string()).collect());
        IgnoredCookies::Named(patterns).strip(&mut request);
        request.remove(header::COOKIE)
    }

    #[test]
    fn only_named_cookies_go_from_any_number_of_lines() {
        assert_eq!(left(&["_ga*"], &["cookie: _ga=1; _ga_X=2;"]), None);
        let kept = left(&["_ga*"], &["cookie: _ga=1; cart=_ga", "cookie: id=\"7\""]);
        assert_eq!(kept.unwrap(), "cart=_ga; id=\"7\"");
    }

    #[test]
    fn a_broad_pattern_spares_the_session() {
        let kept = left(&["_*", "s*"], &["cookie: _ga=1; __Host-id=2; sid=3; spin=4"]);
        assert_eq!(kept.unwrap(), "__Host-id=2; sid=3");
        let line = "cookie: _gadgets_session=1; _gate_auth=2; _hjSession_7=3; _gat=4";
        assert_eq!(
            left(&["_ga*", "_hjSession*"], &[line]).unwrap(),
            "_gadgets_session=1; _gate_auth=2"
        );
    }
}
