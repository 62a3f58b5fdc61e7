//! Whose response it is: what a request's headers allow it to share with others.

use http::{HeaderMap, HeaderName};

use super::credentials;
use super::pattern::Patterns;
use crate::model::{Audience, Reason, mark};

/// What one route makes of request headers.
#[derive(Clone, Debug, Default)]
pub struct HeaderRules {
    pub credentials: Vec<HeaderName>,
    pub keyed: Vec<HeaderName>,
    pub ignored: Patterns,
    /// Headers that the gateway overwrites, so the origin never sees the client's value.
    pub replaced: Vec<HeaderName>,
    /// The gateway calls the origin in its own name, so credentials that are not keyed stay here.
    pub withholds_credentials: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caller {
    /// The least audience that an entry needs for this request to read or write it.
    pub needs: Audience,
    /// The header that set `needs`.
    pub header: Option<HeaderName>,
    /// Whether the origin sees any credential of the caller's, in the key or not.
    pub identified: bool,
    /// Whom the credentials in the key stand for.
    pub keyed: Keyed,
}

/// From the widest circle to the narrowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Keyed {
    Nobody,
    Tenant,
    Caller,
}

impl Caller {
    /// Whether it has a credential that the key does not hold.
    pub fn has_credentials(&self) -> bool {
        self.needs == Audience::Everyone
    }

    /// Whether every request with the same key comes from this very caller.
    pub fn is_in_key(&self) -> bool {
        self.keyed == Keyed::Caller && !self.has_credentials()
    }

    /// Why an entry with too small an audience is not for this request.
    pub fn reason(&self) -> Reason {
        if self.has_credentials() { Reason::Credentials } else { Reason::UnknownHeader }
    }
}

impl HeaderRules {
    pub fn caller(&self, request: &HeaderMap) -> Caller {
        let mut caller = Caller {
            needs: Audience::Plain,
            header: None,
            identified: false,
            keyed: Keyed::Nobody,
        };
        for (name, value) in request {
            if credentials::is_harmless(name.as_str()) && !self.credentials.contains(name) {
                continue;
            }
            let is_credential = self.is_credential(name);
            if self.replaced.contains(name) || self.withholds(name) {
                continue;
            }
            if self.keyed.contains(name) {
                if is_credential && !value.is_empty() {
                    caller.identified = true;
                    caller.keyed = caller.keyed.max(self.stands_for(name));
                }
                continue;
            }
            // A wildcard is too blunt to declare that a credential changes nothing.
            let ignored = if is_credential { Patterns::names } else { Patterns::matches };
            if ignored(&self.ignored, name.as_str()) {
                continue;
            }
            caller.identified |= is_credential;
            let needs = if is_credential { Audience::Everyone } else { Audience::Anonymous };
            if needs > caller.needs {
                (caller.needs, caller.header) = (needs, Some(name.clone()));
            }
        }
        caller
    }

    pub fn is_credential(&self, name: &HeaderName) -> bool {
        self.credentials.contains(name) || credentials::in_request(name.as_str())
    }

    /// A digest of the credentials that the origin sees, if there are any.
    pub fn identity(&self, request: &HeaderMap) -> Option<u64> {
        let seen =
            request.iter().filter(|(name, _)| self.is_credential(name) && !self.withholds(name));
        let values = Vec::from_iter(seen.map(|(_, value)| value.as_bytes()));
        (!values.is_empty()).then(|| mark::tag(&values.join(&b'\n')))
    }

    /// Whether a response header hands its client a credential.
    pub fn is_response_credential(&self, name: &HeaderName) -> bool {
        self.credentials.contains(name) || credentials::in_response(name.as_str())
    }

    /// Whether a client's header is kept from the origin.
    pub fn withholds(&self, name: &HeaderName) -> bool {
        self.withholds_credentials && self.is_credential(name) && !self.keyed.contains(name)
    }

    fn stands_for(&self, credential: &HeaderName) -> Keyed {
        let is_caller = self.credentials.contains(credential)
            || credentials::names_a_caller(credential.as_str());
        if is_caller { Keyed::Caller } else { Keyed::Tenant }
    }

    /// The narrowest circle that the route's keyed headers can stand for.
    pub fn keyed_at_best(&self) -> Keyed {
        let keyed = self.keyed.iter().filter(|name| self.is_credential(name));
        keyed.map(|name| self.stands_for(name)).max().unwrap_or(Keyed::Nobody)
    }

    /// A digest of the keyed headers' exact values, and of `others` that choose the response.
    /// Nothing if there are none of either.
    pub fn digest(&self, request: &HeaderMap, others: &[&[u8]]) -> Option<[u8; 32]> {
        if self.keyed.is_empty() && others.is_empty() {
            return None;
        }
        let mut hasher = blake3::Hasher::new();
        let add = |hasher: &mut blake3::Hasher, value: &[u8]| {
            hasher.update(&(value.len() as u32).to_be_bytes()).update(value);
        };
        for name in &self.keyed {
            for value in request.get_all(name) {
                add(&mut hasher, value.as_bytes());
            }
            hasher.update(&u32::MAX.to_be_bytes());
        }
        for value in others {
            add(&mut hasher, value);
        }
        Some(hasher.finalize().into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::headers;
    use http::header;

    fn needs(rules: &HeaderRules, lines: &[&str]) -> Audience {
        rules.caller(&headers(lines)).needs
    }

    #[test]
    fn each_kind_of_header_needs_its_own_audience() {
        let rules = HeaderRules::default();
        assert_eq!(needs(&rules, &["user-agent: x", "sec-fetch-user: ?1"]), Audience::Plain);
        assert_eq!(needs(&rules, &["x-org: 7"]), Audience::Anonymous);
        assert_eq!(needs(&rules, &["postman-token: 1"]), Audience::Plain);
        for line in [
            "authorization: a",
            "cookie: a",
            "x-api-key: a",
            "x-user-id: 1",
            "x-forwarded-client-cert: c",
        ] {
            assert_eq!(needs(&rules, &["x-org: 7", line]), Audience::Everyone, "{line}");
        }
    }

    #[test]
    fn a_keyed_credential_is_accounted_for_but_a_second_one_is_not() {
        let rules = HeaderRules { keyed: vec![header::AUTHORIZATION], ..Default::default() };
        assert_eq!(needs(&rules, &["authorization: a"]), Audience::Plain);
        assert_eq!(needs(&rules, &["authorization: a", "cookie: b"]), Audience::Everyone);
    }

    #[test]
    fn a_tenant_or_an_empty_value_does_not_stand_for_a_caller() {
        let keyed = ["authorization", "x-tenant-id"].map(HeaderName::from_static).into();
        let rules = HeaderRules { keyed, ..Default::default() };
        let keyed = |lines: &[&str]| rules.caller(&headers(lines)).keyed;
        assert_eq!(keyed(&["authorization:"]), Keyed::Nobody);
        assert_eq!(keyed(&["x-tenant-id: 1"]), Keyed::Tenant);
        assert_eq!(keyed(&["x-tenant-id: 1", "authorization: a"]), rules.keyed_at_best());
    }

    #[test]
    fn a_wildcard_never_ignores_a_credential() {
        let ignored = Patterns::new(vec!["x-*".into(), "app-key".into()]);
        let rules = HeaderRules { ignored, ..Default::default() };
        assert_eq!(needs(&rules, &["x-app: 1", "app-key: 1"]), Audience::Plain);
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
            requests.iter().map(|lines| rules.digest(&headers(lines), &[])).collect();
        assert_eq!(digests.len(), requests.len());
    }
}
