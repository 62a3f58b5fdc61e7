//! A request as the cache sees it: routed, keyed, and ready to be passed on.

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Version, header};
use smallvec::SmallVec;

use crate::model::time::Millis;
use crate::model::{Audience, Error, Key, Reason, Variant, mark};
use crate::origin::OnBehalfOf;
use crate::policy::caller::{Caller, Keyed};
use crate::policy::forwarding::{
    self, X_FORWARDED_FOR, X_FORWARDED_HOST, X_FORWARDED_PROTO, X_REQUEST_ID,
};
use crate::policy::routing::normal_authority;
use crate::policy::url::{self, UserUrl};
use crate::policy::{conditional, range, storage};
use crate::purge::Subject;
use crate::routes::{BadTarget, Route, Routes};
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
    pub has_body: bool,
    /// Nothing for the gateway's own requests.
    pub peer: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The cache answers it, and may send it to the origin more than once.
    Read,
    /// It may change something, so a purge follows it.
    Write,
    /// It changes nothing, and the cache has no part in it.
    Pass(Reason),
}

impl Kind {
    fn of(head: &Head, route: &Route) -> Self {
        if !matches!(head.method, Method::GET | Method::HEAD) {
            return if head.method.is_safe() { Self::Pass(Reason::Method) } else { Self::Write };
        }
        let bypasses = head.has_body || forwarding::bypasses_cache(&head.headers);
        match (bypasses, route.settings.cache) {
            (true, _) if forwarding::overrides_method(&head.headers) => Self::Write,
            (_, false) => Self::Pass(Reason::CacheOff),
            (true, true) => Self::Pass(Reason::Request),
            (false, true) => Self::Read,
        }
    }
}

/// Whom a request is made for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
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
    pub kind: Kind,
    pub key: Key,
    pub caller: Caller,
    pub purpose: Purpose,
    /// The path and query, if they hold a credential and the key therefore does not have them.
    unmasked_url: Option<Box<str>>,
    /// Kept only for a write, whose purges are resolved against it.
    authority: String,
    version: Version,
    peer: Option<IpAddr>,
    /// The URL's mark and the key's digest. A hit needs neither.
    names: OnceLock<(u64, u128)>,
}

impl CacheRequest {
    pub fn new(routes: &Routes, head: Head) -> Result<Self, Error> {
        let (path, normal_path) = url::path_forms(head.path);
        let route = routes.find(head.authority, &normal_path).ok_or(Error::NoRoute)?;
        let kind = Kind::of(&head, route);
        let Head { method, mut headers, authority, .. } = head;
        let site = match &route.settings {
            settings if settings.preserve_host => {
                Cow::Owned(preserved_site(authority, head.https, &headers).ok_or(Error::BadHost)?)
            }
            settings => Cow::Borrowed(settings.host.as_deref().unwrap_or_default()),
        };
        if matches!(kind, Kind::Read | Kind::Pass(Reason::Request)) {
            route.settings.key.ignore_cookies.strip(&mut headers);
        }
        let mut caller = route.headers.caller(&headers);
        let query = head.query.and_then(|query| route.queries.apply(query));
        let credentials = query.as_deref().map(url::credentials_in).unwrap_or_default();

        // All that chooses the response, besides the URL and the keyed headers, goes into a digest.
        let mut hidden: SmallVec<[&[u8]; 2]> = credentials.iter().map(|it| it.as_bytes()).collect();
        hidden.extend(range::of_items(&headers).map(HeaderValue::as_bytes));
        let digest = route.headers.digest(&headers, &hidden);
        let key = |url: &[&str]| Key::new(route.fingerprint, &site, url, digest.as_ref());
        let (key, unmasked_url) = match query.as_deref() {
            None => (key(&[&path]), None),
            Some(query) if credentials.is_empty() => (key(&[&path, "?", query]), None),
            query => {
                let url = url::join(&path, query);
                caller.identified = true;
                // A route that keys on a credential's header must not take a parameter in its place.
                if route.headers.keyed_at_best() == Keyed::Nobody {
                    caller.keyed = Keyed::Caller;
                }
                (key(&[&url::masked(&url)]), Some(url.into()))
            }
        };
        drop(hidden);
        Ok(Self {
            route: route.clone(),
            purpose: Purpose::Client,
            authority: if kind == Kind::Write { authority.into() } else { String::new() },
            version: head.version,
            peer: head.peer,
            names: OnceLock::new(),
            method,
            headers,
            kind,
            key,
            caller,
            unmasked_url,
        })
    }

    /// The gateway's own requests for a URL that a person typed: one for each route that serves it.
    pub fn for_user_url(
        routes: &Routes,
        text: &str,
        headers: &HeaderMap,
        purpose: Purpose,
    ) -> Result<Vec<Self>, BadTarget> {
        let url = UserUrl::parse(text)
            .map_err(|problem| BadTarget::Malformed(format!("the URL {problem}")))?;
        let mut headers = headers.clone();
        forwarding::clean_request(&mut headers, true);
        let host = headers.remove(header::HOST);
        let host = host.as_ref().and_then(|host| normal_authority(host.to_str().ok()?));
        // What the origin sees when a client sends none, and what most clients send.
        headers.entry(header::ACCEPT).or_insert(HeaderValue::from_static("*/*"));
        let request = |(authority, _): (&str, _)| {
            let head = Head {
                method: Method::GET,
                version: Version::HTTP_11,
                authority,
                https: url.https,
                path: &url.path,
                query: url.query.as_deref(),
                headers: headers.clone(),
                has_body: false,
                peer: None,
            };
            let request = Self::new(routes, head).map_err(|_| {
                BadTarget::Unknown("the route has preserve_host, so the URL needs a host".into())
            })?;
            Ok(Self { purpose, ..request })
        };
        let serving = routes.serving(url.authority.as_deref().or(host.as_deref()), &url.path);
        if serving.is_empty() {
            return Err(BadTarget::Unknown("no route matches this URL".into()));
        }
        serving.into_iter().map(request).collect()
    }

    /// The same request, for nobody to wait on.
    pub fn to_refresh(&self) -> Self {
        Self { method: Method::GET, purpose: Purpose::Refresh, ..self.clone() }
    }

    /// The path and query for the origin. It may hold a credential, so it must not be shown.
    pub fn url(&self) -> &str {
        self.unmasked_url.as_deref().unwrap_or_else(|| self.key.parts().url)
    }

    /// The values of the credentials in its query.
    pub fn query_credentials(&self) -> SmallVec<[&str; 2]> {
        let query = self.unmasked_url.as_deref().and_then(|url| url::split(url).1);
        query.map(url::credentials_in).unwrap_or_default()
    }

    /// For a write: the host that it was sent to and, if a proxy in front gave one, the public host.
    pub fn authorities(&self) -> impl Iterator<Item = &str> {
        std::iter::once(self.authority.as_str()).chain(self.key.parts().hosts().skip(1))
    }

    pub fn rules(&self) -> &storage::Rules {
        self.route.storage_rules(self.caller.keyed)
    }

    /// Whether it is a GET or HEAD that changes nothing, cached or not.
    pub fn only_reads(&self) -> bool {
        !matches!(self.kind, Kind::Write | Kind::Pass(Reason::Method))
    }

    pub fn is_for_client(&self) -> bool {
        self.purpose == Purpose::Client
    }

    /// Whether it is a HEAD with a header or a parameter that may be a signature of its method.
    pub fn must_stay_head(&self) -> bool {
        self.method == Method::HEAD
            && (self.caller.identified
                || self.caller.needs > Audience::Plain
                || self.url().contains('?'))
    }

    pub fn behalf(&self) -> OnBehalfOf {
        if self.route.endpoint.origin.has_credentials && !self.caller.identified {
            OnBehalfOf::Gateway
        } else if self.only_reads()
            && !self.caller.identified
            && self.caller.needs == Audience::Plain
        {
            OnBehalfOf::Visitor
        } else {
            OnBehalfOf::Caller
        }
    }

    fn names(&self) -> (u64, u128) {
        *self
            .names
            .get_or_init(|| (mark::url(&url::purge_form(self.key.parts().url)), self.key.digest()))
    }

    /// Where its entry at `place` lives in Redis.
    pub fn address(&self, place: Variant) -> Address {
        let (slot, digest) = self.names();
        Address { slot, digest, variant: place }
    }

    /// What purges can be aimed at, for a response with these `tags`.
    pub fn subject<'a>(&'a self, tags: &'a [Bytes]) -> Subject<'a> {
        let (route, origin) = (self.route.mark, self.route.origin_mark);
        Subject { route, origin, url: self.names().0, key: self.key.parts(), tags }
    }

    pub fn route_tags(&self) -> Vec<Bytes> {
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

    /// The headers for the origin, with the client's own range, conditions and codings.
    pub fn origin_headers(&self) -> HeaderMap {
        let (rules, mut headers) =
            (&self.route.headers, HeaderMap::with_capacity(self.headers.len() + 6));
        let mut has_etags = false;
        for (name, value) in &self.headers {
            let is_keyed = || name != header::HOST && rules.keyed.contains(name);
            // `Expect` has been met by the gateway itself.
            if name == header::EXPECT
                || rules.withholds(name)
                || forwarding::is_client_view(name.as_str()) && !is_keyed()
            {
                continue;
            }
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

/// The host, the scheme and the forwarded host, all of which the origin is told.
fn preserved_site(authority: &str, https: bool, request: &HeaderMap) -> Option<String> {
    if authority.is_empty() {
        return None;
    }
    let claimed_scheme = forwarding::claimed(request, X_FORWARDED_PROTO, "proto");
    let https = claimed_scheme.map_or(https, |scheme| scheme.eq_ignore_ascii_case("https"));
    let claimed_host = forwarding::claimed(request, X_FORWARDED_HOST, "host");
    let public = normal_authority(claimed_host.unwrap_or(authority))?;
    Some([authority, if https { "https" } else { "http" }, &public].join(" "))
}
