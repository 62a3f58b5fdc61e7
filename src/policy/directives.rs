//! A response's cache directives, from `CDN-Cache-Control` (RFC 9213) or `Cache-Control`.

use http::{HeaderMap, HeaderName, header};

use super::fields;
use crate::model::time::Millis;

const CDN_CACHE_CONTROL: HeaderName = HeaderName::from_static("cdn-cache-control");

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Directives {
    /// They came from `CDN-Cache-Control`, so `Cache-Control` and `Expires` do not count.
    pub targeted: bool,
    pub no_store: bool,
    /// Also set by the form that names fields: part of a private response is never shared.
    pub private: bool,
    pub no_cache: bool,
    /// The fields named by `no-cache="…"`, which are left out of the stored copy.
    pub unstored_fields: Vec<HeaderName>,
    pub public: bool,
    pub must_revalidate: bool,
    pub proxy_revalidate: bool,
    pub must_understand: bool,
    pub max_age: Option<Millis>,
    pub s_maxage: Option<Millis>,
    pub stale_while_revalidate: Option<Millis>,
    pub stale_if_error: Option<Millis>,
}

enum Argument<'a> {
    None,
    Seconds(Millis),
    Text(&'a [u8]),
}

impl Directives {
    pub fn of(response: &HeaderMap) -> Self {
        let mut directives = Self::as_written(response);
        // `no-store` is then only for caches that do not know the directive (RFC 9111 §5.2.2.3).
        // Without a lifetime of the origin's own, it must still keep a route's `ttl` away.
        if directives.must_understand && directives.has_lifetime() {
            directives.no_store = false;
        }
        directives
    }

    fn has_lifetime(&self) -> bool {
        self.s_maxage.or(self.max_age).is_some_and(|lifetime| lifetime > 0)
    }

    fn as_written(response: &HeaderMap) -> Self {
        let Some(mut targeted) = Self::from_cdn_field(response) else {
            return Self::from_cache_control(response);
        };
        if !targeted.has_lifetime() {
            // It grants nothing, so it must not clear the way for a route's `ttl` either.
            let general = Self::from_cache_control(response);
            targeted.private |= general.private;
            targeted.no_store |= general.no_store;
            targeted.no_cache |= general.no_cache;
        }
        targeted
    }

    fn from_cache_control(response: &HeaderMap) -> Self {
        let mut directives = Self::default();
        for line in response.get_all(header::CACHE_CONTROL) {
            let line = line.as_bytes();
            for member in fields::split(line, b',') {
                let (name, text) = fields::split_pair(member, b'=');
                directives.set(name, text.map_or(Argument::None, |t| Argument::Text(unquote(t))));
            }
            directives.heed_malformed_prohibitions(line);
        }
        directives
    }

    /// An origin that writes `max-age=60; private`, or leaves a quote open, still means it.
    fn heed_malformed_prohibitions(&mut self, line: &[u8]) {
        let open_quote = line.iter().filter(|&&byte| byte == b'"').count() % 2 == 1;
        let mut quoted = false;
        let words = line.split(|&byte| {
            quoted ^= byte == b'"' && !open_quote;
            quoted || matches!(byte, b',' | b';' | b' ' | b'\t' | b'"')
        });
        for word in words {
            self.private |= word.eq_ignore_ascii_case(b"private");
            self.no_store |= word.eq_ignore_ascii_case(b"no-store");
            self.no_cache |= word.eq_ignore_ascii_case(b"no-cache");
        }
    }

    /// A field that is empty or is not a structured dictionary counts as absent.
    fn from_cdn_field(response: &HeaderMap) -> Option<Self> {
        let lines: Vec<_> =
            response.get_all(CDN_CACHE_CONTROL).iter().map(|line| line.as_bytes()).collect();
        if lines.is_empty() {
            return None;
        }
        let field = lines.join(&b", "[..]);
        let dictionary: sfv::Dictionary = sfv::Parser::new(&field).parse().ok()?;
        let mut directives = Self { targeted: true, ..Self::default() };
        for (name, entry) in &dictionary {
            let sfv::ListEntry::Item(item) = entry else { continue };
            let name = name.as_str();
            let argument = match &item.bare_item {
                sfv::BareItem::Boolean(false) => continue,
                sfv::BareItem::Integer(seconds) => u64::try_from(i64::from(*seconds))
                    .map_or(Argument::None, |s| Argument::Seconds(fields::whole_seconds(s))),
                sfv::BareItem::String(text) if name == "no-cache" => {
                    Argument::Text(text.as_str().as_bytes())
                }
                _ => Argument::None,
            };
            directives.set(name.as_bytes(), argument);
        }
        (!dictionary.is_empty()).then_some(directives)
    }

    fn set(&mut self, name: &[u8], argument: Argument) {
        // An invalid span is zero, and the first of several counts (RFC 9111 §4.2.1).
        let span = |slot: &mut Option<Millis>| {
            slot.get_or_insert(match argument {
                Argument::Seconds(span) => span,
                Argument::Text(digits) => fields::delta_seconds(digits).unwrap_or(0),
                Argument::None => 0,
            });
        };
        let mut name = smallvec::SmallVec::<[u8; 24]>::from_slice(name);
        name.make_ascii_lowercase();
        match &name[..] {
            b"no-store" => self.no_store = true,
            b"private" => self.private = true,
            b"public" => self.public = true,
            b"must-revalidate" => self.must_revalidate = true,
            b"proxy-revalidate" => self.proxy_revalidate = true,
            b"must-understand" => self.must_understand = true,
            b"max-age" => span(&mut self.max_age),
            b"s-maxage" => span(&mut self.s_maxage),
            b"stale-while-revalidate" => span(&mut self.stale_while_revalidate),
            b"stale-if-error" => span(&mut self.stale_if_error),
            b"no-cache" => match field_names(&argument) {
                Some(names) => self.unstored_fields.extend(names),
                None => self.no_cache = true,
            },
            _ => {}
        }
    }
}

fn field_names(argument: &Argument) -> Option<Vec<HeaderName>> {
    let Argument::Text(list) = argument else { return None };
    let names = fields::split(list, b',').map(|name| HeaderName::from_bytes(name).ok());
    names.collect::<Option<Vec<_>>>().filter(|names| !names.is_empty())
}

fn unquote(text: &[u8]) -> &[u8] {
    text.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\"")).unwrap_or(text)
}

/// Whether a request or a response has a `Cache-Control` directive that takes no argument.
pub fn has(headers: &HeaderMap, directive: &str) -> bool {
    fields::lists(headers, header::CACHE_CONTROL, directive)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::headers;
    use proptest::prelude::*;

    fn parse(value: &str) -> Directives {
        Directives::of(&headers(&[&format!("cache-control: {value}")]))
    }

    #[test]
    fn names_ignore_case_and_arguments_may_be_quoted() {
        let found = parse(r#"PUBLIC, Max-Age="60", s-maxage=5"#);
        assert_eq!((found.public, found.max_age, found.s_maxage), (true, Some(60_000), Some(5000)));
    }

    #[test]
    fn an_invalid_lifetime_is_zero_and_the_first_of_two_counts() {
        assert_eq!(parse("max-age=-5").max_age, Some(0));
        assert_eq!(parse("max-age='60'").max_age, Some(0));
        assert_eq!(parse("max-age=1, max-age=60").max_age, Some(1000));
    }

    #[test]
    fn text_inside_quotes_is_not_a_directive() {
        let found = parse(r#"note="max-age=900, private", max-age=1"#);
        assert_eq!((found.max_age, found.private), (Some(1000), false));
    }

    #[test]
    fn a_malformed_prohibition_still_prohibits() {
        assert!(parse("public, max-age=60, x; private").private);
        assert!(parse(r#"max-age=60, x="open, no-store"#).no_store);
        assert!(parse("max-age=60, private must-revalidate").private);
    }

    #[test]
    fn no_cache_with_fields_withholds_only_those() {
        let found = parse(r#"no-cache="X-A, x-b", max-age=9"#);
        assert!(!found.no_cache);
        assert_eq!(found.unstored_fields, ["x-a", "x-b"]);
        assert!(parse(r#"private="x-a""#).private);
    }

    #[test]
    fn a_valid_cdn_field_replaces_cache_control() {
        let with = |cdn: &str| {
            let cdn = format!("cdn-cache-control: {cdn}");
            Directives::of(&headers(&["cache-control: no-store", &cdn]))
        };
        assert_eq!((with("max-age=9").max_age, with("max-age=9").no_store), (Some(9000), false));
        assert_eq!(with(r#"max-age="9""#).max_age, Some(0));
        assert!(with("max-age=9, &&").no_store);
        assert!(with("").no_store);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_store_is_found_among_any_other_directives(
            before in r#"[a-z=0-9,; "]{0,30}"#, after in "[a-z=0-9,; ]{0,30}",
        ) {
            let found = parse(&format!("{before}, no-store, {after}"));
            prop_assert!(found.no_store);
        }
    }
}
