//! A stored response with everything needed to judge it later, and its form in Redis.
//!
//! An envelope owns its bytes: none of them points into a connection's read buffer.

use std::cell::RefCell;

use bytes::Bytes;
use http::{HeaderName, HeaderValue, StatusCode};
use serde::{Deserialize, Serialize};
// A plain slice would be written one byte at a time.
use serde_bytes::Bytes as Raw;
use zstd::bulk::{Compressor, Decompressor};

use super::time::Millis;
use super::{Negotiated, Stamp, Variant, Vary};

const FORMAT: u8 = 2;
const CHECKSUM_BYTES: usize = 4;
const ZSTD_LEVEL: i32 = 1;

thread_local! {
    // Setting one up takes longer than a small body does.
    static PACKER: RefCell<Compressor<'static>> = RefCell::new(Compressor::new(ZSTD_LEVEL).expect("the level is valid"));
    static UNPACKER: RefCell<Decompressor<'static>> = RefCell::default();
}

pub type Header = (HeaderName, HeaderValue);

/// How widely a response may be shared. A request may read an entry whose audience is at least
/// the one that the request needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Audience {
    /// The origin gave it no lifetime, or it is a refusal: requests whose every header is
    /// accounted for.
    Plain,
    /// The origin stated a lifetime: any request without credentials.
    Anonymous,
    /// The origin marked it as shared.
    Everyone,
}

/// What an origin's reply amounts to, by its status or by the route's `classify`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Meaning {
    Success,
    NotFound,
    /// The origin is in trouble; the same request may work later.
    Failure,
    /// A redirect, a refusal or another definite answer.
    Other,
}

/// The ages at which an entry stops being good for each use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lifetime {
    /// Zero if the response was never fresh.
    pub fresh: Millis,
    /// How long past `fresh` it is served while a refresh runs.
    pub while_revalidate: Millis,
    /// How long past `fresh` it is served if the origin fails.
    pub if_error: Millis,
    /// The age at which it is no longer worth keeping, even to revalidate.
    pub keep: Millis,
}

/// The conditions on which a response is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    pub age_on_arrival: Millis,
    pub lifetime: Lifetime,
    pub audience: Audience,
    pub meaning: Meaning,
    /// Identifies the route settings that `lifetime` came from, so that a reload can redo it.
    pub rules: u64,
    pub pinned: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Envelope {
    pub key: Bytes,
    pub vary: Vary,
    pub variant: Variant,
    pub negotiated: Negotiated,
    /// Where it is stored among its key's entries: at `variant`, unless another entry of that
    /// variant was there first and was negotiated otherwise.
    pub place: Variant,
    pub status: StatusCode,
    pub headers: Box<[Header]>,
    pub body: Bytes,
    /// Whether clients may be given the body in other codings.
    pub recodable: bool,
    pub tags: Box<[Bytes]>,
    pub terms: Terms,
    /// How long the fetch took, from the queue to the last byte.
    pub took: Millis,
    /// Whether the request that fetched it had credentials which are not in the key.
    pub credentialed: bool,
    pub stamp: Stamp,
}

#[derive(Serialize, Deserialize)]
struct Wire<'a> {
    key: &'a Raw,
    vary: &'a str,
    variant: u128,
    negotiated: Negotiated,
    place: u128,
    status: u16,
    headers: Vec<(&'a str, &'a Raw)>,
    tags: Vec<&'a Raw>,
    terms: Terms,
    recodable: bool,
    took: Millis,
    credentialed: bool,
    stamp: Stamp,
    /// The body's length, if what follows is a zstd frame and not the body itself.
    packed_from: Option<u64>,
}

impl Envelope {
    pub fn header(&self, name: &HeaderName) -> Option<&HeaderValue> {
        self.headers.iter().find(|(known, _)| known == name).map(|(_, value)| value)
    }

    pub fn header_map(&self) -> http::HeaderMap {
        self.headers.iter().cloned().collect()
    }

    /// Copies a key and header values into one allocation that nothing else shares.
    pub fn own_head<'a>(
        key: &[u8],
        headers: impl Iterator<Item = (HeaderName, &'a [u8])> + Clone,
    ) -> Option<(Bytes, Box<[Header]>)> {
        let (count, size) =
            headers.clone().fold((0, key.len()), |(n, size), (_, v)| (n + 1, size + v.len()));
        let mut buffer = Vec::with_capacity(size);
        buffer.extend_from_slice(key);
        headers.clone().for_each(|(_, value)| buffer.extend_from_slice(value));
        let mut rest = Bytes::from(buffer);
        let key = rest.split_to(key.len());
        let mut owned = Vec::with_capacity(count);
        for (name, value) in headers {
            owned.push((name, HeaderValue::from_maybe_shared(rest.split_to(value.len())).ok()?));
        }
        Some((key, owned.into()))
    }

    /// The format number, the fields, the body and a checksum of all three.
    pub fn encode(&self, compress: bool) -> Vec<u8> {
        let packed = compress
            .then(|| PACKER.with_borrow_mut(|packer| packer.compress(&self.body)).ok())
            .flatten()
            .filter(|packed| packed.len() < self.body.len());
        let body = packed.as_deref().unwrap_or(&self.body);
        let wire = Wire {
            key: Raw::new(&self.key),
            vary: &self.vary.to_text(),
            variant: self.variant.0,
            negotiated: self.negotiated.clone(),
            place: self.place.0,
            status: self.status.as_u16(),
            headers: self
                .headers
                .iter()
                .map(|(n, v)| (n.as_str(), Raw::new(v.as_bytes())))
                .collect(),
            tags: self.tags.iter().map(|tag| Raw::new(tag)).collect(),
            terms: self.terms,
            recodable: self.recodable,
            took: self.took,
            credentialed: self.credentialed,
            stamp: self.stamp,
            packed_from: packed.is_some().then_some(self.body.len() as u64),
        };
        let mut bytes = Vec::with_capacity(body.len() + 512);
        bytes.push(FORMAT);
        postcard::to_io(&wire, &mut bytes).expect("a Vec accepts any bytes");
        bytes.extend_from_slice(body);
        bytes.extend_from_slice(&crc32fast::hash(&bytes).to_be_bytes());
        bytes
    }

    /// Gives nothing for bytes that are damaged, of another format or for a body over `max_body`.
    pub fn decode(bytes: &[u8], max_body: usize) -> Option<Self> {
        let (checked, checksum) = bytes.split_last_chunk::<CHECKSUM_BYTES>()?;
        let (&format, fields) = checked.split_first()?;
        if format != FORMAT || crc32fast::hash(checked) != u32::from_be_bytes(*checksum) {
            return None;
        }
        let (wire, body) = postcard::take_from_bytes::<Wire>(fields).ok()?;
        if wire.packed_from.unwrap_or(body.len() as u64) > max_body as u64 || !wire.is_sane() {
            return None;
        }
        let body = match wire.packed_from {
            Some(length) => UNPACKER
                .with_borrow_mut(|unpacker| unpacker.decompress(body, length as usize))
                .ok()?
                .into(),
            None => Bytes::copy_from_slice(body),
        };
        let named =
            wire.headers.iter().map(|&(name, value)| Some((name.parse().ok()?, &value[..])));
        let named: Vec<(HeaderName, &[u8])> = named.collect::<Option<_>>()?;
        let (key, headers) = Self::own_head(wire.key, named.iter().cloned())?;
        Some(Self {
            key,
            vary: Vary::from_text(wire.vary)?,
            variant: Variant(wire.variant),
            negotiated: wire.negotiated,
            place: Variant(wire.place),
            status: StatusCode::from_u16(wire.status).ok()?,
            headers,
            body,
            tags: wire.tags.iter().map(|tag| Bytes::copy_from_slice(tag)).collect(),
            terms: wire.terms,
            recodable: wire.recodable,
            took: wire.took,
            credentialed: wire.credentialed,
            stamp: wire.stamp,
        })
    }
}

impl Wire<'_> {
    /// Keeps later arithmetic from overflowing and header maps within their capacity.
    fn is_sane(&self) -> bool {
        let Lifetime { fresh, while_revalidate, if_error, keep } = self.terms.lifetime;
        let spans = [fresh, while_revalidate, if_error, keep, self.terms.age_on_arrival, self.took];
        self.headers.len() <= 1024 && spans.iter().all(|span| (0..1 << 48).contains(span))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Key;
    use proptest::prelude::*;

    fn sample(body: &[u8]) -> Envelope {
        Envelope {
            key: Bytes::copy_from_slice(Key::new(7, "example.com", &["/a?b"], None).as_bytes()),
            vary: Vary::new(vec![http::header::ACCEPT]),
            variant: Variant(99),
            negotiated: Negotiated { flags: 1, values: b"https://a.example"[..].into() },
            place: Variant(98),
            status: StatusCode::OK,
            headers: [(http::header::ETAG, HeaderValue::from_static("\"v1\""))].into(),
            body: Bytes::copy_from_slice(body),
            tags: [Bytes::from_static(b"user:1")].into(),
            terms: Terms {
                age_on_arrival: 5,
                lifetime: Lifetime { fresh: 1000, while_revalidate: 20, if_error: 30, keep: 2000 },
                audience: Audience::Anonymous,
                meaning: Meaning::Success,
                rules: 3,
                pinned: false,
            },
            recodable: true,
            took: 12,
            credentialed: false,
            stamp: Stamp { epoch: 4, position: 17 },
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_envelope_survives_encoding(body in "[ab]{0,400}", compress: bool) {
            let envelope = sample(body.as_bytes());
            prop_assert_eq!(Envelope::decode(&envelope.encode(compress), 400), Some(envelope));
        }

        #[test]
        fn damage_is_noticed(at: prop::sample::Index, flip in 1u8.., compress: bool) {
            let mut bytes = sample(&[b'x'; 200]).encode(compress);
            let at = at.index(bytes.len());
            prop_assert_eq!(Envelope::decode(&bytes[..at], 400), None);
            bytes[at] ^= flip;
            prop_assert_eq!(Envelope::decode(&bytes, 400), None);
        }
    }

    #[test]
    fn a_packed_body_is_smaller_and_cannot_unpack_past_the_limit() {
        let bytes = sample(&[b'x'; 100_000]).encode(true);
        assert!(bytes.len() < 1000);
        assert_eq!(Envelope::decode(&bytes, 99_999), None);
    }
}
