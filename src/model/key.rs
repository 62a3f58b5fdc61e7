//! What identifies a stored response.
//!
//! Every part of a key is length-prefixed, so no URL can be mistaken for another key's parts.

use std::sync::Arc;

use http::HeaderName;

const ROUTE_BYTES: usize = 8;
const LENGTH_BYTES: usize = 4;

/// A route's fingerprint, a site, a URL and a digest of the keyed request headers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key(Vec<u8>);

impl Key {
    /// `url` comes in pieces, so that a path and a query need not be joined first.
    pub fn new(route: u64, site: &str, url: &[&str], caller: Option<&[u8; 32]>) -> Self {
        let caller = caller.map_or(&[][..], |digest| digest);
        let url_length: usize = url.iter().map(|piece| piece.len()).sum();
        let mut bytes = Vec::with_capacity(
            ROUTE_BYTES + 2 * LENGTH_BYTES + site.len() + url_length + caller.len(),
        );
        bytes.extend_from_slice(&route.to_be_bytes());
        bytes.extend_from_slice(&(site.len() as u32).to_be_bytes());
        bytes.extend_from_slice(site.as_bytes());
        bytes.extend_from_slice(&(url_length as u32).to_be_bytes());
        url.iter().for_each(|piece| bytes.extend_from_slice(piece.as_bytes()));
        bytes.extend_from_slice(caller);
        Self(bytes)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn parts(&self) -> KeyParts<'_> {
        KeyParts::of(&self.0)
    }

    /// A collision-resistant name for the key, for Redis and the table of flights.
    pub fn digest(&self) -> u128 {
        truncate(blake3::hash(&self.0))
    }
}

/// The readable parts of a key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KeyParts<'a> {
    /// The host that the entry belongs to, or nothing if every host shares it. Whatever else the
    /// origin is told of the client's address follows a space.
    pub site: &'a str,
    /// The path and query as the client spelled them, with any credential masked.
    pub url: &'a str,
    /// A digest of keyed headers and of credentials in the query. Empty if there are none.
    pub caller: &'a [u8],
}

impl<'a> KeyParts<'a> {
    /// Bytes that are not a key give empty parts.
    pub fn of(key: &'a [u8]) -> Self {
        let split = || {
            let (site, rest) = prefixed_text(key.get(ROUTE_BYTES..)?)?;
            let (url, caller) = prefixed_text(rest)?;
            Some(Self { site, url, caller })
        };
        split().unwrap_or_default()
    }

    pub fn host(&self) -> &'a str {
        self.site.split_once(' ').map_or(self.site, |(host, _)| host)
    }

    /// That host and, if a proxy in front gave another as the public one, that too.
    pub fn hosts(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        let host = self.host();
        let public = self.site.split(' ').nth(2).filter(|public| *public != host);
        std::iter::once(host).chain(public)
    }

    pub fn path(&self) -> &'a str {
        self.url.split_once('?').map_or(self.url, |(path, _)| path)
    }
}

fn prefixed_text(bytes: &[u8]) -> Option<(&str, &[u8])> {
    let (length, rest) = bytes.split_first_chunk::<LENGTH_BYTES>()?;
    let (text, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
    Some((str::from_utf8(text).ok()?, rest))
}

fn truncate(hash: blake3::Hash) -> u128 {
    u128::from_be_bytes(std::array::from_fn(|i| hash.as_bytes()[i]))
}

/// The request headers that choose among a key's responses, sorted and without repeats.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Vary(Option<Arc<[HeaderName]>>);

impl Vary {
    pub fn new(mut names: Vec<HeaderName>) -> Self {
        names.sort_unstable_by(|a, b| a.as_str().cmp(b.as_str()));
        names.dedup();
        Self((!names.is_empty()).then(|| names.into()))
    }

    pub fn names(&self) -> &[HeaderName] {
        self.0.as_deref().unwrap_or_default()
    }

    pub fn to_text(&self) -> String {
        self.names().iter().map(HeaderName::as_str).collect::<Vec<_>>().join(",")
    }

    pub fn from_text(text: &str) -> Option<Self> {
        let names = text.split_terminator(',').map(|name| name.parse().ok());
        names.collect::<Option<_>>().map(Self::new)
    }
}

/// A digest of a request's values for the headers in a [`Vary`]. Zero when there are none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Variant(pub u128);

impl From<blake3::Hash> for Variant {
    fn from(hash: blake3::Hash) -> Self {
        Self(truncate(hash))
    }
}

/// The request values that an origin may have gone by without saying so in `Vary`. See
/// `policy::negotiation`, which alone reads and writes the fields.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Negotiated {
    pub flags: u8,
    #[serde(with = "serde_bytes")]
    pub values: Box<[u8]>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn parts_come_back_as_they_went_in(
            route: u64, site in ".{0,20}", url in ".{0,300}", caller: Option<[u8; 32]>,
        ) {
            let key = Key::new(route, &site, &[&url], caller.as_ref());
            let parts = key.parts();
            prop_assert_eq!((parts.site, parts.url), (site.as_str(), url.as_str()));
            prop_assert_eq!(parts.caller, caller.as_ref().map_or(&[][..], |c| c));
        }
    }

    #[test]
    fn moving_a_boundary_makes_another_key() {
        assert_ne!(Key::new(1, "a", &["/b/c"], None), Key::new(1, "a/b", &["/c"], None));
    }
}
