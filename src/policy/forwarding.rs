//! What a proxy removes from and adds to the messages that pass through it (RFC 9110 §7.6).

use std::net::{IpAddr, SocketAddr};

use http::{HeaderMap, HeaderName, HeaderValue, Method, Version, header};
use ipnet::IpNet;
use smallvec::SmallVec;

use super::{directives, fields};

pub const X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
pub const X_FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
pub const X_FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
pub const X_REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

/// More layers of Levee than anyone would stack on purpose.
const MAX_HOPS: usize = 8;

fn is_hop_by_hop(name: &str) -> bool {
    matches!(
        name,
        "connection"
            | "keep-alive"
            | "te"
            | "transfer-encoding"
            | "upgrade"
            | "http2-settings"
            | "proxy-connection"
            | "proxy-authenticate"
            | "proxy-authorization"
            | "proxy-authentication-info"
    )
}

/// Removes the headers that describe one connection, and any that `also` picks.
fn strip(headers: &mut HeaderMap, also: impl Fn(&str) -> bool) {
    let is_unwanted = |name: &HeaderName| is_hop_by_hop(name.as_str()) || also(name.as_str());
    let mut unwanted: SmallVec<[HeaderName; 4]> =
        headers.keys().filter(|name| is_unwanted(name)).cloned().collect();
    if unwanted.is_empty() {
        return;
    }
    if headers
        .get_all(header::CONNECTION)
        .iter()
        .any(|line| line != "keep-alive" && line != "close")
    {
        let named = fields::members(headers, header::CONNECTION)
            .filter_map(|name| HeaderName::from_bytes(name).ok());
        unwanted.extend(named.filter(|name| name != header::HOST));
    }
    for name in unwanted {
        headers.remove(name);
    }
}

/// Leaves only what may reach the origin, so that the key is made from what the origin sees.
pub fn clean_request(request: &mut HeaderMap, from_trusted_proxy: bool) {
    let is_claim =
        |name: &str| name.starts_with("x-forwarded-") || matches!(name, "forwarded" | "x-real-ip");
    strip(request, |name| {
        // Some servers read `_` as `-`, which would let these slip past every rule about them.
        let alias = (name.starts_with('x') && name.contains('_')).then(|| name.replace('_', "-"));
        alias.is_some_and(|alias| is_claim(&alias) || is_override(&alias))
            || !from_trusted_proxy && is_claim(name)
    });
}

pub fn clean_response(response: &mut HeaderMap, version: Version) {
    strip(response, |_| false);
    response.append(header::VIA, via(version));
}

/// Whether a header describes the address that the client used. Unless it is in the key, it must
/// not shape the response.
pub fn is_client_view(name: &str) -> bool {
    let part = name.strip_prefix("x-forwarded-").unwrap_or_default();
    matches!(name, "host" | "forwarded" | "x-scheme")
        || matches!(part, "host" | "server" | "port" | "proto" | "protocol" | "scheme" | "ssl")
        || matches!(part, "prefix" | "path" | "uri" | "url")
}

/// Frameworks act on these, so the response may be that of another method or URL.
fn is_override(name: &str) -> bool {
    matches!(
        name,
        "x-http-method-override"
            | "x-http-method"
            | "x-method-override"
            | "x-original-url"
            | "x-rewrite-url"
    )
}

pub fn has_override(request: &HeaderMap) -> bool {
    request.keys().any(|name| is_override(name.as_str()))
}

pub fn via(version: Version) -> HeaderValue {
    match version {
        Version::HTTP_10 => const { HeaderValue::from_static("1.0 levee") },
        Version::HTTP_2 => const { HeaderValue::from_static("2 levee") },
        _ => const { HeaderValue::from_static("1.1 levee") },
    }
}

pub fn request_id(bits: u128) -> HeaderValue {
    HeaderValue::from_str(const_hex::Buffer::<16>::new().format(&bits.to_be_bytes()))
        .expect("hex digits are valid in a header")
}

pub fn has_looped(request: &HeaderMap) -> bool {
    fields::members(request, header::VIA).filter(|hop| hop.ends_with(b" levee")).count() >= MAX_HOPS
}

pub fn wants_websocket(method: &Method, request: &HeaderMap) -> bool {
    method == Method::GET
        && fields::lists(request, header::UPGRADE, "websocket")
        && fields::lists(request, header::CONNECTION, "upgrade")
}

/// Whether a header has the origin take a GET for another method.
pub fn overrides_method(request: &HeaderMap) -> bool {
    request.keys().any(|name| is_override(name.as_str()) && name.as_str().contains("method"))
}

/// Whether a GET or HEAD must go to the origin whatever is stored.
pub fn bypasses_cache(request: &HeaderMap) -> bool {
    request.iter().any(|(name, value)| match name.as_str() {
        // Only the origin may judge these (RFC 9111 §4.3.2).
        "if-match" | "if-unmodified-since" => true,
        "accept" => fields::is_media_type(value.as_bytes(), "text/event-stream"),
        name => is_override(name),
    })
}

/// Whether a client asks that nothing of this exchange be stored. It may still be served a hit.
pub fn forbids_storing(request: &HeaderMap) -> bool {
    directives::has(request, "no-store")
}

/// One parameter of each element of `Forwarded` (RFC 7239), nearest the client first.
fn forwarded<'a>(request: &'a HeaderMap, wanted: &'a str) -> impl Iterator<Item = &'a [u8]> {
    let pairs = fields::members(request, header::FORWARDED).flat_map(|e| fields::split(e, b';'));
    pairs.filter_map(|pair| {
        let (name, value) = fields::split_pair(pair, b'=');
        let value =
            if name.eq_ignore_ascii_case(wanted.as_bytes()) { value? } else { return None };
        Some(value.strip_prefix(b"\"").and_then(|v| v.strip_suffix(b"\"")).unwrap_or(value))
    })
}

/// What the nearest trusted proxy says of the client's `host` or `proto`.
pub fn claimed<'a>(request: &'a HeaderMap, name: HeaderName, part: &'a str) -> Option<&'a str> {
    let value = fields::members(request, name).last().or_else(|| forwarded(request, part).last());
    str::from_utf8(value?).ok()
}

/// The addresses that earlier proxies recorded, nearest the client first.
fn earlier_hops(request: &HeaderMap) -> Vec<&[u8]> {
    match request.contains_key(X_FORWARDED_FOR) {
        true => fields::members(request, X_FORWARDED_FOR).collect(),
        false => forwarded(request, "for").collect(),
    }
}

/// `X-Forwarded-For` for the next hop.
pub fn forwarded_for(request: &HeaderMap, peer: IpAddr) -> Option<HeaderValue> {
    let own = HeaderValue::try_from(peer.to_string()).expect("an address is valid in a header");
    let mut hops = earlier_hops(request);
    if hops.is_empty() {
        return Some(own);
    }
    hops.push(own.as_bytes());
    HeaderValue::try_from(hops.join(&b", "[..])).ok()
}

/// The last address before the trusted proxies: everything earlier is the client's own claim.
pub fn client_address(request: &HeaderMap, peer: IpAddr, trusted: &[IpNet]) -> IpAddr {
    let parse = |hop: &[u8]| {
        let hop = str::from_utf8(hop).ok()?;
        let bare = hop.trim_start_matches('[').trim_end_matches(']').parse().ok();
        bare.or(hop.parse::<SocketAddr>().ok().map(|address| address.ip()))
    };
    let mut client = peer;
    for hop in earlier_hops(request).into_iter().rev() {
        match parse(hop) {
            Some(address) if trusted.iter().any(|net| net.contains(&client)) => client = address,
            _ => break,
        }
    }
    client.to_canonical()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::headers;

    fn left(lines: &[&str], trusted: bool) -> Vec<String> {
        let mut request = headers(lines);
        clean_request(&mut request, trusted);
        let mut names: Vec<_> = request.keys().map(|name| name.to_string()).collect();
        names.sort();
        names
    }

    #[test]
    fn headers_named_by_connection_go_with_it() {
        let lines = ["connection: X-Hop, host", "x-hop: 1", "te: trailers", "host: a", "x-end: 1"];
        assert_eq!(left(&lines, false), ["host", "x-end"]);
    }

    #[test]
    fn only_a_trusted_proxy_may_describe_the_client() {
        let lines = ["forwarded: for=a", "x-forwarded-user: b", "x_forwarded_host: c"];
        assert!(left(&lines, false).is_empty());
        assert_eq!(left(&lines, true), ["forwarded", "x-forwarded-user"]);
        assert_eq!(
            left(&["x-forwarded_host: a", "x_original_url: /b", "x_own: c"], true),
            ["x_own"]
        );
    }

    #[test]
    fn the_client_is_the_last_hop_that_is_not_trusted() {
        let trusted = ["10.0.0.0/8".parse().unwrap()];
        let client = |line, peer: &str| {
            client_address(&headers(&[line]), peer.parse().unwrap(), &trusted).to_string()
        };
        let chain = "x-forwarded-for: 192.0.2.1, 192.0.2.2, 10.0.0.2";
        assert_eq!(client(chain, "10.0.0.1"), "192.0.2.2");
        assert_eq!(client(chain, "192.0.2.9"), "192.0.2.9");
        assert_eq!(client("forwarded: for=\"[2001:db8::1]:47\"", "10.0.0.1"), "2001:db8::1");
        assert_eq!(client("x-forwarded-for: unknown", "10.0.0.1"), "10.0.0.1");
    }
}
