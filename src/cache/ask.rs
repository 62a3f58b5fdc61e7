//! A request as the cache sees it: routed, keyed, and ready to be passed on.

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Version, header};

use super::{BadTarget, Route, Routes};
use crate::guard::Ids;
use crate::model::time::Millis;
use crate::model::{Error, Key, Variant, mark};
use crate::policy::caller::Caller;
use crate::policy::conditional;
use crate::policy::forwarding::{
    self, X_FORWARDED_FOR, X_FORWARDED_HOST, X_FORWARDED_PROTO, X_REQUEST_ID,
};
use crate::policy::routing::normal_authority;
use crate::policy::url::{self, UserUrl};
use crate::purge::Subject;
use crate::store::Address;

/// A request's head, with only the headers that may reach an origin.
pub struct Head<'a> {
    pub method: Method,
    pub version: Version,
    /// In the form of [`normal_authority`]. Empty if the request has none.
    pub authority: &'a str,
    pub https: bool,
    pub path: &'a str,
    pub query: Option<&'a str>,
    pub headers: HeaderMap,
    /// Nothing for the gateway's own requests.
    pub peer: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Client,
    Refresh,
    Warm { refresh: bool },
    Pin { every: Millis },
}

#[derive(Clone)]
pub struct CacheRequest {
    pub route: Arc<Route>,
    pub method: Method,
    pub headers: HeaderMap,
    pub(super) key: Key,
    pub(super) caller: Caller,
    pub(super) purpose: Purpose,
    /// Kept only for a write, whose `Location` is resolved against it.
    authority: String,
    version: Version,
    peer: Option<IpAddr>,
    digest: OnceLock<u128>,
}

impl Routes {
    pub fn ask(&self, head: Head) -> Result<CacheRequest, Error> {
        let Head { method, mut headers, authority, .. } = head;
        let path = url::normal_path(head.path);
        let found = self.table.find(authority, &path).ok_or(Error::NoRoute)?;
        let route = &self.all()[*found.value];
        let site = match &route.settings {
            settings if settings.preserve_host => {
                Cow::Owned(preserved_site(authority, head.https, &headers).ok_or(Error::BadHost)?)
            }
            settings => Cow::Borrowed(settings.host.as_deref().unwrap_or_default()),
        };
        if route.settings.cache && matches!(method, Method::GET | Method::HEAD) {
            route.settings.key.ignore_cookies.strip(&mut headers);
        }
        let caller = route.headers.digest(&headers, &[]);
        let key = |url: &[&str]| Key::new(route.fingerprint, &site, url, caller.as_ref());
        let key = match head.query {
            None => key(&[&path]),
            Some(query) if route.queries.keeps(query) => key(&[&path, "?", query]),
            query => key(&[&route.queries.url(&path, query)]),
        };
        Ok(CacheRequest {
            route: route.clone(),
            caller: route.headers.caller(&headers),
            purpose: Purpose::Client,
            authority: if method.is_safe() { String::new() } else { authority.into() },
            version: head.version,
            peer: head.peer,
            digest: OnceLock::new(),
            method,
            headers,
            key,
        })
    }

    /// The gateway's own requests for a URL that a person typed: one for each route that serves it.
    pub(super) fn asks_for(
        &self,
        text: &str,
        headers: &HeaderMap,
        purpose: Purpose,
    ) -> Result<Vec<CacheRequest>, BadTarget> {
        let typed = UserUrl::parse(text)
            .map_err(|problem| BadTarget::Malformed(format!("the URL {problem}")))?;
        let mut headers = headers.clone();
        forwarding::clean_request(&mut headers, true);
        let host = headers.remove(header::HOST);
        let host = host.as_ref().and_then(|host| normal_authority(host.to_str().ok()?));
        // What the origin sees when a client sends none, and what most clients send.
        headers.entry(header::ACCEPT).or_insert(HeaderValue::from_static("*/*"));
        let ask = |(authority, _): (&str, _)| {
            let head = Head {
                method: Method::GET,
                version: Version::HTTP_11,
                authority,
                https: typed.https,
                path: &typed.path,
                query: typed.query.as_deref(),
                headers: headers.clone(),
                peer: None,
            };
            let ask = self.ask(head).map_err(|_| {
                BadTarget::Unknown("the route has preserve_host, so the URL needs a host".into())
            })?;
            Ok(CacheRequest { purpose, ..ask })
        };
        let serving = self.serving(typed.authority.as_deref().or(host.as_deref()), &typed.path);
        if serving.is_empty() {
            return Err(BadTarget::Unknown("no route matches this URL".into()));
        }
        serving.into_iter().map(ask).collect()
    }
}

/// The host, the scheme and the forwarded host, all of which the origin is told.
fn preserved_site(authority: &str, https: bool, request: &HeaderMap) -> Option<String> {
    let claimed_scheme = forwarding::claimed(request, X_FORWARDED_PROTO, "proto");
    let https = claimed_scheme.map_or(https, |scheme| scheme.eq_ignore_ascii_case("https"));
    let claimed_host = forwarding::claimed(request, X_FORWARDED_HOST, "host");
    let public =
        normal_authority(claimed_host.unwrap_or(authority)).filter(|_| !authority.is_empty())?;
    Some([authority, if https { "https" } else { "http" }, &public].join(" "))
}

impl CacheRequest {
    pub fn url(&self) -> &str {
        self.key.parts().url
    }

    pub(super) fn rules(&self) -> &crate::policy::storage::Rules {
        &self.route.rules[self.caller.keyed as usize]
    }

    pub(super) fn authority(&self) -> &str {
        &self.authority
    }

    pub(super) fn is_read(&self) -> bool {
        matches!(self.method, Method::GET | Method::HEAD)
    }

    pub(super) fn address(&self, variant: Variant) -> Address {
        let digest = *self.digest.get_or_init(|| self.key.digest());
        Address { slot: mark::url(self.url()), digest, variant }
    }

    /// What purges can be aimed at before the response, and its tags, are known.
    pub(super) fn subject<'a>(&'a self, tags: &'a [Bytes]) -> Subject<'a> {
        Subject { route: self.route.mark, key: self.key.parts(), tags }
    }

    pub(super) fn route_tags(&self) -> Vec<Bytes> {
        let Route { settings, headers: rules, .. } = &*self.route;
        if settings.tags.is_empty() {
            return Vec::new();
        }
        self.route.with_parameters(self.key.parts().path(), |parameters| {
            settings
                .tags
                .iter()
                .filter_map(|tag| tag.render(parameters, &self.headers, rules))
                .collect()
        })
    }

    pub(super) fn guarded_ids(&self) -> Ids {
        let (Some(guard), key) = (&self.route.guard, self.key.parts()) else { return Ids::new() };
        self.route.with_parameters(key.path(), |parameters| guard.ids_in(parameters, key.query()))
    }

    /// The same request, for nobody to wait on.
    pub(super) fn to_refresh(&self) -> Self {
        Self { method: Method::GET, purpose: Purpose::Refresh, ..self.clone() }
    }

    /// The headers for the origin, with the client's own range, conditions and codings.
    pub(super) fn origin_headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::with_capacity(self.headers.len() + 6);
        let is_keyed = |name| name != header::HOST && self.route.headers.keyed.contains(name);
        // `Expect` has been met by the gateway itself.
        let passed = self.headers.iter().filter(|&(name, _)| {
            name != header::EXPECT
                && !self.route.headers.withholds(name)
                && (!forwarding::is_client_view(name.as_str()) || is_keyed(name))
        });
        let mut has_etags = false;
        for (name, value) in passed {
            has_etags |= name == header::IF_MATCH || name == header::IF_NONE_MATCH;
            headers.append(name, value.clone());
        }
        if has_etags {
            conditional::restore_etags(&mut headers);
        }
        headers.append(header::VIA, forwarding::via(self.version));
        headers.entry(X_REQUEST_ID).or_insert_with(|| forwarding::request_id(fastrand::u128(..)));
        if let Some(hops) =
            self.peer.and_then(|peer| forwarding::forwarded_for(&self.headers, peer))
        {
            headers.insert(X_FORWARDED_FOR, hops);
        }
        if self.route.settings.preserve_host {
            let values = self.key.parts().site.split(' ').filter_map(|part| part.parse().ok());
            headers.extend(
                [header::HOST, X_FORWARDED_PROTO, X_FORWARDED_HOST].into_iter().zip(values),
            );
        }
        headers
    }
}
