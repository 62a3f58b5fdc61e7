//! The tags by which entries are purged: the origin's, and those that a route builds.

use bytes::Bytes;
use http::{HeaderMap, HeaderName};
use percent_encoding::percent_decode_str;

use super::caller::HeaderRules;
use super::fields;

/// A response with more is not stored: dropping a tag would let it outlive a purge.
pub const MAX_TAGS: usize = 4096;

/// Stands before the digest of a credential in a tag.
const DIGEST_MARK: &str = "#";

const SURROGATE_KEY: HeaderName = HeaderName::from_static("surrogate-key");
const CACHE_TAG: HeaderName = HeaderName::from_static("cache-tag");
const CACHE_GROUPS: HeaderName = HeaderName::from_static("cache-groups");
const CACHE_GROUP_INVALIDATION: HeaderName = HeaderName::from_static("cache-group-invalidation");

/// Reads a response's tags, and removes the two headers that clients must not see.
pub fn take(response: &mut HeaderMap) -> Vec<Bytes> {
    if !response
        .keys()
        .any(|name| matches!(name.as_str(), "surrogate-key" | "cache-tag" | "cache-groups"))
    {
        return Vec::new();
    }
    // One header separates with spaces and the other with commas, but origins mix them up. So a
    // tag counts both whole and in its parts, and a purge of either finds the entry.
    let words = response.get_all(SURROGATE_KEY).into_iter();
    let words = words.flat_map(|line| line.as_bytes().split(u8::is_ascii_whitespace));
    let mut tags = Vec::new();
    for tag in words.chain(fields::members(response, CACHE_TAG)) {
        let parts = tag.split(|byte| *byte == b',' || byte.is_ascii_whitespace());
        let first = tags.len();
        tags.extend(parts.filter(|part| !part.is_empty()).map(Bytes::copy_from_slice));
        if tags.len() > first + 1 {
            tags.push(Bytes::copy_from_slice(tag));
        }
    }
    response.remove(SURROGATE_KEY);
    response.remove(CACHE_TAG);
    tags.extend(groups(response, CACHE_GROUPS));
    tags
}

/// The groups that a write's response asks to have purged (RFC 9875 §3).
pub fn invalidated(response: &HeaderMap) -> Vec<Bytes> {
    groups(response, CACHE_GROUP_INVALIDATION)
}

fn groups(response: &HeaderMap, name: HeaderName) -> Vec<Bytes> {
    // Member by member, so that one that is not a string does not hide the others from a purge.
    let group = |member| {
        let item: Option<sfv::Item> = sfv::Parser::new(member).parse().ok();
        let text = item.as_ref().and_then(|item| item.bare_item.as_string());
        Bytes::copy_from_slice(text.map_or(member, |text| text.as_str().as_bytes()))
    };
    fields::members(response, name).map(group).collect()
}

/// A route's tag, such as `user:{id}` or `org:{header.x-org}`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template(Vec<Piece>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Text(String),
    Parameter(String),
    Header(HeaderName),
}

impl std::str::FromStr for Template {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut pieces = Vec::new();
        let mut rest = text;
        while let Some((before, after)) = rest.split_once('{') {
            let (name, after) = after.split_once('}').ok_or("has a { with no }; close it")?;
            let piece = match name.strip_prefix("header.") {
                Some(name) => Piece::Header(
                    name.parse().map_err(|_| format!("{name:?} is not a header name"))?,
                ),
                None => Piece::Parameter(name.to_owned()),
            };
            pieces.extend([Piece::Text(before.to_owned()), piece]);
            rest = after;
        }
        pieces.push(Piece::Text(rest.to_owned()));
        if text.is_empty() { Err("is empty; remove it".into()) } else { Ok(Self(pieces)) }
    }
}

impl std::fmt::Display for Template {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.iter().try_for_each(|piece| match piece {
            Piece::Text(text) => formatter.write_str(text),
            Piece::Parameter(name) => write!(formatter, "{{{name}}}"),
            Piece::Header(name) => write!(formatter, "{{header.{name}}}"),
        })
    }
}

impl Template {
    pub fn pieces(&self) -> &[Piece] {
        &self.0
    }

    /// The request headers that the tag is made from.
    pub fn headers(&self) -> impl Iterator<Item = &HeaderName> {
        self.0.iter().filter_map(|piece| match piece {
            Piece::Header(name) => Some(name),
            _ => None,
        })
    }

    /// Gives nothing if the request lacks a header that the tag needs.
    pub fn render(
        &self,
        parameters: &matchit::Params,
        request: &HeaderMap,
        rules: &HeaderRules,
    ) -> Option<Bytes> {
        let mut tag = Vec::new();
        for piece in &self.0 {
            match piece {
                Piece::Text(text) => tag.extend_from_slice(text.as_bytes()),
                Piece::Parameter(name) => {
                    tag.extend(percent_decode_str(parameters.get(name).unwrap_or_default()));
                }
                Piece::Header(name) => tag.extend_from_slice(request.get(name)?.as_bytes()),
            }
        }
        Some(if self.is_secret(rules) { conceal(&tag) } else { tag.into() })
    }

    /// Whether the tag holds a credential, and is therefore kept only as a digest.
    pub fn is_secret(&self, rules: &HeaderRules) -> bool {
        self.headers().any(|name| rules.is_credential(name))
    }
}

/// The form in which a tag that holds a credential is stored and shown.
pub fn conceal(tag: &[u8]) -> Bytes {
    format!("{DIGEST_MARK}{}", &blake3::hash(tag).to_hex()[..32]).into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::headers;

    #[test]
    fn tags_come_from_three_headers_of_which_clients_see_one() {
        let mut response = headers(&[
            "surrogate-key: a,  B",
            "cache-tag: c, d e",
            r#"cache-groups: "f,g";x=1, h"#,
        ]);
        assert_eq!(take(&mut response), ["a", "B", "c", "d", "e", "d e", "f,g", "h"]);
        assert_eq!(response.keys().collect::<Vec<_>>(), ["cache-groups"]);
    }

    #[test]
    fn templates_fill_in_parameters_and_conceal_credentials() {
        let mut router = matchit::Router::new();
        router.insert("/{id}", ()).unwrap();
        let parameters = router.at("/a%20b").unwrap().params;
        let request = headers(&["x-org: 7", "authorization: Bearer s3"]);
        let render = |text: &str| {
            text.parse::<Template>().unwrap().render(&parameters, &request, &Default::default())
        };
        assert_eq!(render("u:{id}:{header.X-Org}").unwrap(), "u:a b:7");
        assert_eq!(render("t:{header.authorization}").unwrap(), conceal(b"t:Bearer s3"));
        assert_eq!(render("{header.x-absent}"), None);
    }
}
