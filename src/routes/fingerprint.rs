//! Digests of settings, by which nodes tell whether they mean the same.
//!
//! Each lists its settings by hand, so that renaming a field in the code changes no digest.

use serde::Serialize;

use crate::config::{self, Config};
use crate::model::packed;
use crate::policy::caller::HeaderRules;
use crate::policy::cookies::IgnoredCookies;

/// Raise it when entries stored by earlier releases must not be served.
const SHARING_RULES: u8 = 2;

/// Cryptographic, since secrets go in and the result reaches Redis.
fn digest(settings: &impl Serialize) -> u64 {
    let hash = blake3::hash(&packed(settings));
    u64::from_be_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes"))
}

fn sorted(texts: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
    let mut texts: Vec<_> = texts.into_iter().map(|text| text.to_string()).collect();
    texts.sort_unstable();
    texts
}

/// Starts each of a route's keys. It covers all that decides which response a key stands for, who
/// may read it and what purges it. Of an origin's addresses it has only the first, so that adding
/// a member keeps the cache.
pub fn of_route(route: &config::Route, origin: &config::Origin, headers: &HeaderRules) -> u64 {
    let sent = [&origin.set_headers, &origin.set_query]
        .map(|values| Vec::from_iter(values.iter().map(|(name, set)| (name, set.value.expose()))));
    let request = (
        origin.url.first().map(url::Url::as_str),
        &route.strip_prefix,
        route.preserve_host,
        sent,
        match &route.key.ignore_cookies {
            IgnoredCookies::None => Vec::new(),
            IgnoredCookies::Named(patterns) => sorted(patterns.texts()),
            IgnoredCookies::All => vec!["*".into()],
        },
    );
    let callers = (
        sorted(&headers.credentials),
        sorted(&headers.keyed),
        sorted(headers.ignored.texts()),
        headers.withholds_credentials,
    );
    let response = (
        sorted(route.ignore_response_headers.iter().map(|header| header.name())),
        sorted(&route.remove_response_headers),
        route.classifier().map(|it| [it.pointer, it.ok, it.not_found, it.rejected]),
        route.cors.is_some(),
    );
    // A tag's parameters are named by the path.
    let tags = (!route.tags.is_empty()).then(|| (&route.path, sorted(&route.tags)));
    digest(&(SHARING_RULES, &route.name, request, callers, response, tags))
}

/// Covers the settings by which one node could look for a purge under another name than the node
/// that sent it gave it: the parameters that routes ignore, and the tags that they add.
pub fn of_purge_rules(config: &Config) -> u64 {
    let rules = config.routes.iter().filter_map(|route| {
        let ignored = sorted(route.query_rules(&config.origins[&route.origin]).ignored.texts());
        let tags = sorted(&route.tags);
        (!ignored.is_empty() || !tags.is_empty()).then_some((
            &route.host,
            &route.path,
            ignored,
            tags,
        ))
    });
    let mut rules: Vec<_> = rules.collect();
    rules.sort_unstable();
    digest(&rules)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROUTE: &str = r#"
        [origins.api]
        url = "http://api:8000"
        set_query = { appid = "one-secret-key" }

        [[routes]]
        name = "users"
        path = "/users/{id}"
        origin = "api"
        tags = ["user:{id}"]
        key = { headers = ["authorization", "x-org"], ignore_cookies = ["_ga*"] }
    "#;

    fn fingerprint(toml: &str) -> u64 {
        let config = Config::from_toml(toml);
        let (route, origin) = (&config.routes[0], &config.origins["api"]);
        of_route(route, origin, &route.header_rules(&config.credential_headers, origin))
    }

    /// If this fails, the change starts every fleet cold at its upgrade. Say so in the changelog.
    #[test]
    fn a_routes_fingerprint_is_the_same_in_every_build() {
        assert_eq!(fingerprint(ROUTE), 6_187_514_727_358_680_229);
    }

    #[test]
    fn a_secret_changes_it_and_a_lifetime_or_an_order_does_not() {
        assert_ne!(fingerprint(&ROUTE.replace("one-secret", "other")), fingerprint(ROUTE));
        let reordered = ROUTE.replace(r#""authorization", "x-org""#, r#""X-Org", "authorization""#);
        assert_eq!(fingerprint(&format!("{reordered}ttl = 5")), fingerprint(ROUTE));
    }
}
