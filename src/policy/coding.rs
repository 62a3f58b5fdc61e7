//! Content codings: which one a client gets, and the conversions between them.

use std::io::{Read, Write};

use http::{HeaderMap, HeaderValue, header};

use super::{directives, fields, range};

/// Below this, compression saves less than a packet.
pub const MIN_COMPRESSED: usize = 512;

/// From least to most preferred.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coding {
    Identity,
    Gzip,
    Brotli,
    Zstd,
}

impl Coding {
    pub const ALL: [Self; 4] = [Self::Identity, Self::Gzip, Self::Brotli, Self::Zstd];

    pub const fn name(self) -> &'static str {
        ["identity", "gzip", "br", "zstd"][self as usize]
    }

    fn parse(name: &[u8]) -> Option<Self> {
        let known = Self::ALL.into_iter().find(|c| name.eq_ignore_ascii_case(c.name().as_bytes()));
        known.or(name.eq_ignore_ascii_case(b"x-gzip").then_some(Self::Gzip))
    }

    /// The coding of a response's body, if it is a single one that the gateway knows.
    pub fn of(response: &HeaderMap) -> Option<Self> {
        let mut listed = fields::members(response, header::CONTENT_ENCODING);
        let first = listed.next().map_or(Some(Self::Identity), Self::parse);
        if listed.next().is_none() { first } else { None }
    }

    /// The coding in the `Content-Encoding` of a response that is known to be recodable.
    pub fn named_by(value: Option<&HeaderValue>) -> Self {
        let name = value.and_then(|value| fields::split(value.as_bytes(), b',').next());
        name.and_then(Self::parse).unwrap_or(Self::Identity)
    }

    pub fn encode(self, plain: &[u8]) -> std::io::Result<Vec<u8>> {
        let mut coded = Vec::new();
        match self {
            Self::Identity => coded.extend_from_slice(plain),
            Self::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(coded, flate2::Compression::new(5));
                encoder.write_all(plain)?;
                coded = encoder.finish()?;
            }
            Self::Brotli => {
                let params = brotli::enc::BrotliEncoderParams {
                    quality: 4,
                    lgwin: (plain.len().max(1).ilog2() as i32 + 1).clamp(16, 22),
                    size_hint: plain.len(),
                    ..Default::default()
                };
                brotli::BrotliCompress(&mut &*plain, &mut coded, &params)?;
            }
            Self::Zstd => coded = zstd::bulk::compress(plain, 3)?,
        }
        Ok(coded)
    }

    /// A guess at the plain size of `coded` bytes, to choose a queue by.
    pub fn likely_size(self, coded: usize) -> usize {
        if self == Self::Identity { coded } else { coded.saturating_mul(10) }
    }

    /// Gives nothing if `coded` is invalid or holds more than `limit` bytes.
    pub fn decode(self, coded: &[u8], limit: usize) -> Option<Vec<u8>> {
        let reader: Box<dyn Read> = match self {
            Self::Identity => Box::new(coded),
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(coded)),
            Self::Brotli => Box::new(brotli::Decompressor::new(coded, 4096)),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(coded).ok()?;
                // RFC 9659 limits the window to 8 MiB in HTTP.
                decoder.window_log_max(23).ok()?;
                Box::new(decoder)
            }
        };
        let mut plain = Vec::new();
        reader.take(limit as u64 + 1).read_to_end(&mut plain).ok()?;
        (plain.len() <= limit).then_some(plain)
    }
}

/// The coding of a response that the gateway may convert to others.
pub fn of_recodable(response: &HeaderMap) -> Option<Coding> {
    let signed = response.keys().any(|name| {
        matches!(
            name.as_str(),
            "content-digest" | "repr-digest" | "digest" | "content-md5" | "signature"
        )
    });
    if signed || directives::has(response, "no-transform") { None } else { Coding::of(response) }
}

pub fn is_compressible(content_type: &HeaderValue) -> bool {
    let essence = fields::split_pair(content_type.as_bytes(), b';').0.to_ascii_lowercase();
    let endings = ["json", "xml", "yaml", "javascript", "protobuf", "msgpack", "cbor", "wasm"];
    essence.starts_with(b"text/") || endings.iter().any(|end| essence.ends_with(end.as_bytes()))
}

/// A client's weight for each coding, in thousandths.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Accepted([u16; 4]);

impl Accepted {
    pub fn by(request: &HeaderMap) -> Self {
        let (mut named, mut others) = ([None; 4], None);
        for member in fields::members(request, header::ACCEPT_ENCODING) {
            let (name, parameter) = fields::split_pair(member, b';');
            let weight = Some(parameter.map_or(1000, parse_weight));
            match Coding::parse(name) {
                Some(coding) => named[coding as usize] = weight,
                None if name == b"*" => others = weight,
                None => {}
            }
        }
        let mut weights = named.map(|weight| weight.or(others).unwrap_or(0));
        // Unless it is ruled out, identity is acceptable as a last resort.
        weights[0] = named[0].or(others).unwrap_or(1);
        Self(weights)
    }

    pub fn allows(self, coding: Coding) -> bool {
        self.0[coding as usize] > 0
    }

    /// The client's favourite. Among equals, a compressed body already in hand costs nothing.
    pub fn best(self, stored: Coding) -> Coding {
        let rank = |&coding: &Coding| {
            (self.0[coding as usize], coding == stored && stored != Coding::Identity)
        };
        let allowed = Coding::ALL.into_iter().filter(|&coding| self.allows(coding));
        allowed.max_by_key(rank).unwrap_or(Coding::Identity)
    }
}

/// The thousandths in `q=0.5`.
pub fn parse_weight(parameter: &[u8]) -> u16 {
    let value = fields::split_pair(parameter, b'=').1.and_then(|v| str::from_utf8(v).ok());
    value.and_then(|v| v.parse::<f32>().ok()).map_or(0, |q| (q.clamp(0.0, 1.0) * 1000.0) as u16)
}

/// The `Accept-Encoding` for a fetch that may be stored. It is one that the client accepts too,
/// since a reply that turns out to be unstorable is relayed as it is.
pub fn offer(request: &HeaderMap) -> &'static str {
    let gzip = Accepted::by(request).allows(Coding::Gzip) && range::of_bytes(request).is_none();
    if gzip { Coding::Gzip } else { Coding::Identity }.name()
}

/// Whether a response to a client's own `Accept-Encoding` may be stored as if it had answered the
/// gateway's [`offer`].
pub fn is_as_offered(response: &HeaderMap) -> bool {
    !response.contains_key(header::CONTENT_ENCODING) || of_recodable(response).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::headers;
    use Coding::*;

    fn best(accept: &str, stored: Coding) -> Coding {
        Accepted::by(&headers(&[&format!("accept-encoding: {accept}")])).best(stored)
    }

    #[test]
    fn the_clients_weights_decide() {
        assert_eq!(Accepted::by(&HeaderMap::new()).best(Gzip), Identity);
        assert_eq!(best("gzip, deflate, br, zstd", Identity), Zstd);
        assert_eq!(best("gzip, deflate, br, zstd", Gzip), Gzip);
        assert_eq!(best("GZIP;q=0.5, br;q=0.9", Gzip), Brotli);
        assert_eq!(best("gzip;q=0", Gzip), Identity);
        assert_eq!(best("identity, gzip;q=0.1", Gzip), Identity);
        assert_eq!(best("*, zstd;q=0", Identity), Brotli);
        assert_eq!(best("deflate", Gzip), Identity);
    }

    #[test]
    fn each_coding_round_trips_and_stops_at_the_limit() {
        let plain = b"levee ".repeat(1000);
        for coding in Coding::ALL {
            let coded = coding.encode(&plain).unwrap();
            assert_eq!(coding.decode(&coded, 6000).as_ref(), Some(&plain));
            assert_eq!(coding.decode(&coded, 5999), None);
        }
        for coding in [Gzip, Brotli, Zstd] {
            let coded = coding.encode(&plain).unwrap();
            assert_eq!(coding.decode(&coded[..coded.len() - 2], 6000), None, "{coding:?}");
        }
    }

    #[test]
    fn signed_stacked_and_no_transform_bodies_are_left_alone() {
        assert_eq!(of_recodable(&headers(&["content-encoding: GZip"])), Some(Gzip));
        for line in ["content-encoding: gzip, br", "repr-digest: x", "cache-control: no-transform"]
        {
            assert_eq!(of_recodable(&headers(&[line])), None, "{line}");
        }
    }
}
