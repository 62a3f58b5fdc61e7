//! Turning what a person asks to purge into the marks that cover it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Route, Routes};
use crate::guard::{Guard, Ids};
use crate::model::{Event, Target, bounded};
use crate::policy::routing::host_of;
use crate::policy::tags;
use crate::policy::url::UserUrl;
use crate::purge::MAX_EVENTS;

/// What is wrong with a URL, a route or a pin that a person has named.
#[derive(Debug, thiserror::Error)]
pub enum BadTarget {
    #[error("{0}")]
    Malformed(String),
    /// It is well formed, but this configuration has no such thing.
    #[error("{0}")]
    Unknown(String),
}

/// A path with its query, which covers every host, or an absolute URL.
#[derive(utoipa::ToSchema)]
#[schema(
    pattern = r"^(/|https?://[A-Za-z0-9._-]{1,200}(:[0-9]{1,5})?/)[^\x00-\x1f\x7f-\x9f]*$",
    example = "/users/1?fields=name"
)]
pub struct UrlText(pub String);

/// Whole path segments: `/users/1` covers `/users/1/posts` but not `/users/10`.
#[derive(utoipa::ToSchema)]
#[schema(
    pattern = r"^(/|https?://[A-Za-z0-9._-]{1,200}(:[0-9]{1,5})?/)[^\x00-\x1f\x7f-\x9f?*]*$",
    example = "/users/1"
)]
pub struct PrefixText(#[expect(dead_code, reason = "only its schema is used")] String);

#[derive(utoipa::ToSchema)]
#[schema(min_length = 1, example = "user:1")]
pub struct TagText(#[expect(dead_code, reason = "only its schema is used")] String);

/// What to purge. At least one target is needed, and at most 10,000.
#[derive(Clone, Debug, Default, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Selection {
    #[schema(value_type = Vec<UrlText>)]
    #[serde(deserialize_with = "bounded::list::<MAX_EVENTS, _, _>")]
    pub urls: Vec<String>,
    #[schema(value_type = Vec<PrefixText>)]
    #[serde(deserialize_with = "bounded::list::<MAX_EVENTS, _, _>")]
    pub prefixes: Vec<String>,
    #[schema(value_type = Vec<TagText>)]
    #[serde(deserialize_with = "bounded::list::<MAX_EVENTS, _, _>")]
    pub tags: Vec<String>,
    /// Names of routes.
    #[serde(deserialize_with = "bounded::list::<MAX_EVENTS, _, _>")]
    pub routes: Vec<String>,
    pub all: bool,
    /// End freshness, but let stale copies be served where the route allows them.
    pub soft: bool,
}

impl Routes {
    /// Fails on the first target that makes no sense, so that a malformed purge changes nothing.
    pub fn purge_events(&self, selection: &Selection) -> Result<Vec<Event>, BadTarget> {
        use BadTarget::{Malformed, Unknown};
        let Selection { urls, prefixes, tags, routes, all, soft } = selection;
        match urls.len() + prefixes.len() + tags.len() + routes.len() + usize::from(*all) {
            0 => {
                return Err(Malformed(
                    "nothing to purge; give urls, prefixes, tags, routes or all".into(),
                ));
            }
            count if count > MAX_EVENTS => {
                return Err(Malformed(format!(
                    "{count} targets are more than the limit of {MAX_EVENTS}; split the call"
                )));
            }
            _ => {}
        }
        let mut targets: Vec<_> = all.then(Target::everything).into_iter().collect();
        for (index, url) in urls.iter().enumerate() {
            let url = UserUrl::parse(url)
                .map_err(|problem| Malformed(format!("urls[{index}] {problem}")))?;
            // Whoever writes this means the prefix, and purging too much is the lesser harm.
            let as_prefix =
                url.path.ends_with("/*").then(|| prefix_targets(&url.to_absolute_text()).ok());
            targets.extend(as_prefix.flatten().into_iter().flatten());
            // A node with a newer configuration may have a route for it.
            let known = self.url_targets(&url);
            let unrouted =
                known.is_empty().then(|| Target::url(url.authority.as_deref(), &url.to_text()));
            targets.extend(known.into_iter().chain(unrouted));
        }
        for (index, prefix) in prefixes.iter().enumerate() {
            targets.extend(
                prefix_targets(prefix)
                    .map_err(|problem| Malformed(format!("prefixes[{index}] {problem}")))?,
            );
        }
        let conceals = |route: &Arc<Route>| {
            route.settings.tags.iter().any(|tag| tag.is_secret(&route.headers))
        };
        let any_concealed = !tags.is_empty() && self.all().iter().any(conceals);
        for (index, tag) in tags.iter().enumerate() {
            if tag.is_empty() {
                return Err(Malformed(format!("tags[{index}] is empty")));
            }
            targets.push(Target::tag(tag.as_bytes()));
            targets.extend(any_concealed.then(|| Target::tag(&tags::conceal(tag.as_bytes()))));
        }
        for (index, name) in routes.iter().enumerate() {
            self.named(name)
                .ok_or_else(|| Unknown(format!("routes[{index}]: no route is called {name:?}")))?;
            targets.push(Target::route(name));
        }
        Ok(targets.into_iter().map(|target| Event::Purge { target, soft: *soft }).collect())
    }

    /// A URL in `selection` that no route caches, which is probably a slip.
    pub fn uncached_url<'s>(&self, selection: &'s Selection) -> Option<&'s str> {
        let is_uncached = |url: &&String| {
            UserUrl::parse(url)
                .is_ok_and(|url| !url.path.ends_with("/*") && self.url_targets(&url).is_empty())
        };
        selection.urls.iter().find(is_uncached).map(String::as_str)
    }

    /// `url` as each route that caches it would key it.
    pub(super) fn url_targets(&self, url: &UserUrl) -> Vec<Target> {
        let serving = self.serving(url.authority.as_deref(), &url.path).into_iter();
        let target = |(_, route): (&str, &Arc<Route>)| {
            let settings = &route.settings;
            let site = url.authority.as_deref().map(|authority| match settings.preserve_host {
                true => authority,
                false => settings.host.as_deref().unwrap_or_default(),
            });
            Target::url(site, &route.queries.url(&url.path, url.query.as_deref()))
        };
        let mut targets: Vec<_> =
            serving.filter(|(_, route)| route.settings.cache).map(target).collect();
        targets.dedup();
        targets
    }

    pub(super) fn guarded_ids(&self, url: &UserUrl) -> Vec<(Arc<Guard>, Ids)> {
        let ids = |(_, route): (&str, &Arc<Route>)| {
            let guard = route.guard.clone()?;
            let ids = route.with_parameters(&url.path, |parameters| {
                guard.ids_in(parameters, url.query.as_deref())
            });
            Some((guard, ids))
        };
        self.serving(url.authority.as_deref(), &url.path).into_iter().filter_map(ids).collect()
    }
}

fn prefix_targets(prefix: &str) -> Result<Vec<Target>, &'static str> {
    let prefix = UserUrl::parse(prefix)?;
    let path = prefix.path.strip_suffix("/*").unwrap_or(&prefix.path);
    if prefix.query.is_some() || path.contains('*') {
        return Err("must be whole path segments, with no query and a * only as the last segment");
    }
    Ok(match prefix.authority.as_deref() {
        None => vec![Target::prefix(None, path)],
        // A host's entries are keyed by its address, by its name, or by no host at all.
        Some(authority) => {
            [authority, host_of(authority), ""].map(|site| Target::prefix(Some(site), path)).into()
        }
    })
}
