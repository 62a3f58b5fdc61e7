//! Whose response it is: what a request's headers allow it to share with others.

use http::{HeaderMap, HeaderName, header};

use super::pattern::Patterns;
use crate::model::{Audience, Reason};

/// A header whose name contains one of these is taken for a credential.
const CREDENTIAL_WORDS: [&str; 10] =
    ["auth", "cookie", "token", "key", "secret", "session", "jwt", "cert", "tenant", "user"];

/// What one route makes of request headers.
#[derive(Clone, Debug, Default)]
pub struct HeaderRules {
    pub credentials: Vec<HeaderName>,
    pub keyed: Vec<HeaderName>,
    pub ignored: Patterns,
    /// Headers that the gateway overwrites, so the origin never sees the client's value.
    pub replaced: Vec<HeaderName>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caller {
    /// The least audience that an entry needs for this request to read or write it.
    pub needs: Audience,
    /// The header that set `needs`.
    pub header: Option<HeaderName>,
    /// Whether it has any credential, in the key or not.
    pub identified: bool,
}

impl Caller {
    /// Whether it has a credential that the key does not hold.
    pub fn has_credentials(&self) -> bool {
        self.needs > Audience::Anonymous
    }

    /// Why an entry with too small an audience is not for this request.
    pub fn reason(&self) -> Reason {
        if self.has_credentials() { Reason::Credentials } else { Reason::UnknownHeader }
    }
}

impl HeaderRules {
    pub fn caller(&self, request: &HeaderMap) -> Caller {
        let mut caller = Caller { needs: Audience::Plain, header: None, identified: false };
        for name in request.keys() {
            if is_harmless(name.as_str()) && !self.credentials.contains(name) {
                continue;
            }
            // A wildcard is too blunt to declare that a credential changes nothing.
            let credential = self.is_credential(name);
            let ignored = if credential { Patterns::names } else { Patterns::matches };
            if ignored(&self.ignored, name.as_str()) || self.replaced.contains(name) {
                continue;
            }
            caller.identified |= credential;
            let needs = match credential {
                _ if self.keyed.contains(name) => continue,
                true if name == header::AUTHORIZATION => Audience::Authorized,
                true => Audience::Everyone,
                false => Audience::Anonymous,
            };
            if needs > caller.needs {
                (caller.needs, caller.header) = (needs, Some(name.clone()));
            }
        }
        caller
    }

    pub fn is_credential(&self, name: &HeaderName) -> bool {
        let text = name.as_str();
        self.credentials.contains(name)
            || (CREDENTIAL_WORDS.iter().any(|word| text.contains(word)) && !is_harmless(text))
    }

    /// A digest of the keyed headers' exact values, if the route keys on any.
    pub fn digest(&self, request: &HeaderMap) -> Option<[u8; 32]> {
        if self.keyed.is_empty() {
            return None;
        }
        let mut hasher = blake3::Hasher::new();
        for name in &self.keyed {
            for value in request.get_all(name) {
                hasher.update(&(value.len() as u32).to_be_bytes()).update(value.as_bytes());
            }
            hasher.update(&u32::MAX.to_be_bytes());
        }
        Some(hasher.finalize().into())
    }
}

/// Standard headers, and those of browsers, tracing and load balancers. An origin whose response
/// depends on one of these must say so with `Vary`.
#[rustfmt::skip]
fn is_harmless(name: &str) -> bool {
    matches!(name,
        "host" | "accept" | "accept-charset" | "accept-encoding" | "accept-language"
        | "user-agent" | "cache-control" | "pragma" | "content-length" | "content-type" | "date"
        | "expect" | "if-match" | "if-modified-since" | "if-none-match" | "if-range"
        | "if-unmodified-since" | "max-forwards" | "range" | "via"
        // Browsers.
        | "origin" | "referer" | "dnt" | "priority" | "purpose" | "save-data" | "device-memory"
        | "downlink" | "ect" | "rtt" | "upgrade-insecure-requests" | "x-requested-with"
        // Tracing.
        | "traceparent" | "tracestate" | "baggage" | "b3" | "request-id" | "request-context"
        | "x-request-id" | "x-correlation-id" | "x-amzn-trace-id" | "x-cloud-trace-context"
        | "sentry-trace" | "uber-trace-id" | "newrelic" | "x-ot-span-context" | "x-request-start"
        // Load balancers and CDNs.
        | "x-forwarded-for" | "x-original-forwarded-for" | "x-real-ip" | "true-client-ip" | "cdn-loop"
        | "cf-connecting-ip" | "cf-ipcountry" | "cf-ray" | "cf-visitor" | "x-amz-cf-id"
        | "x-azure-ref" | "x-varnish" | "x-kong-request-id" | "x-envoy-attempt-count"
        | "x-envoy-decorator-operation" | "x-envoy-expected-rq-timeout-ms"
        | "x-envoy-external-address" | "x-envoy-internal"
    ) || ["sec-", "x-b3-", "x-datadog-"].iter().any(|prefix| name.starts_with(prefix))
        || super::forwarding::is_client_view(name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::headers;

    fn needs(rules: &HeaderRules, lines: &[&str]) -> Audience {
        rules.caller(&headers(lines)).needs
    }

    #[test]
    fn each_kind_of_header_needs_its_own_audience() {
        let rules = HeaderRules::default();
        assert_eq!(needs(&rules, &["user-agent: x", "sec-fetch-user: ?1"]), Audience::Plain);
        assert_eq!(needs(&rules, &["x-org: 7"]), Audience::Anonymous);
        assert_eq!(needs(&rules, &["x-org: 7", "authorization: a"]), Audience::Authorized);
        for line in ["cookie: a", "x-api-key: a", "x-user-id: 1", "x-forwarded-client-cert: c"] {
            assert_eq!(needs(&rules, &["authorization: a", line]), Audience::Everyone, "{line}");
        }
    }

    #[test]
    fn a_keyed_credential_is_accounted_for_but_a_second_one_is_not() {
        let rules = HeaderRules { keyed: vec![header::AUTHORIZATION], ..Default::default() };
        assert_eq!(needs(&rules, &["authorization: a"]), Audience::Plain);
        assert_eq!(needs(&rules, &["authorization: a", "cookie: b"]), Audience::Everyone);
    }

    #[test]
    fn a_wildcard_never_ignores_a_credential() {
        let ignored = Patterns::new(vec!["x-*".into(), "idempotency-key".into()]);
        let rules = HeaderRules { ignored, ..Default::default() };
        assert_eq!(needs(&rules, &["x-app: 1", "idempotency-key: 1"]), Audience::Plain);
        assert_eq!(needs(&rules, &["x-api-key: 1"]), Audience::Everyone);
    }

    #[test]
    fn a_configured_credential_overrides_the_harmless_list() {
        let credentials = vec![HeaderName::from_static("x-real-ip")];
        let rules = HeaderRules { credentials, ..Default::default() };
        assert_eq!(needs(&rules, &["x-real-ip: 1"]), Audience::Everyone);
    }

    #[test]
    fn absent_empty_and_split_values_all_have_different_digests() {
        let keyed = ["a", "b"].map(HeaderName::from_static).into();
        let rules = HeaderRules { keyed, ..Default::default() };
        let requests: [&[&str]; 6] =
            [&[], &["a:"], &["a: 1"], &["b: 1"], &["a: 1", "a: 2"], &["a: 1", "b: 2"]];
        let digests: std::collections::HashSet<_> =
            requests.iter().map(|lines| rules.digest(&headers(lines))).collect();
        assert_eq!(digests.len(), requests.len());
    }
}
