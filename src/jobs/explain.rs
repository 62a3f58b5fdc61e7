//! A plain answer to "where is this stored, or why is it not?". It never asks the origin.

use std::sync::Arc;

use http::HeaderMap;
use serde::{Deserialize, Serialize};

use crate::cache::{Cache, CacheRequest, Entry, Kind, L1, Marker, MarkerKind, Purpose};
use crate::model::time::{self, Millis};
use crate::model::{Error, Reason};
use crate::policy::freshness::Usability;
use crate::policy::negotiation;
use crate::routes::{BadTarget, Routes};

#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Explanation {
    pub route: String,
    pub key: ExplainedKey,
    /// Whether this request would find an entry.
    pub stored: bool,
    /// Which of `l1` (on this node) and `l2` have it.
    pub tiers: Vec<String>,
    pub entry: Option<ExplainedEntry>,
    /// Why nothing is stored, as `Cache-Status` names it.
    pub reason: Option<String>,
    pub summary: String,
    /// The setting that would fix it.
    pub mend: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct ExplainedKey {
    /// Empty if every host shares the entry.
    pub host: String,
    /// The path and query, with any credential masked.
    pub url: String,
    /// The names of the request headers that are in the key.
    pub headers: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct ExplainedEntry {
    pub status: u16,
    pub bytes: usize,
    /// Seconds.
    pub age: i64,
    /// Seconds of freshness left, negative once stale.
    pub ttl: i64,
    pub fresh_until: String,
    /// Served while a refresh runs.
    pub stale_until: String,
    /// Served if the origin fails.
    pub stale_if_error_until: String,
    pub pinned: bool,
    pub vary: Vec<String>,
    /// A tag that holds a credential is shown as a digest.
    pub tags: Vec<String>,
}

/// Why there is no entry: its name, what it means and the fix.
type Absence = (String, String, Option<String>);

fn because(reason: Reason, request: &CacheRequest) -> Absence {
    let blamed =
        || request.route.stats.reasons().into_iter().find(|(known, ..)| *known == reason)?.2;
    let header = match reason {
        Reason::SetsCredential => blamed(),
        _ if reason.blames_header() => request.caller.header.clone().or_else(blamed),
        _ => None,
    };
    (reason.name().into(), reason.describe(header.as_ref()), Some(reason.fix().into()))
}

fn plainly(name: &str, meaning: impl Into<String>) -> Absence {
    (name.into(), meaning.into(), None)
}

/// A path that several hosts' routes serve is explained for the first that has it stored.
pub async fn explain(
    cache: &Cache,
    routes: &Routes,
    url: &str,
    headers: &HeaderMap,
) -> Result<Explanation, BadTarget> {
    let mut first = None;
    for request in CacheRequest::for_user_url(routes, url, headers, Purpose::Client)? {
        let explanation = explain_request(cache, &request).await;
        if explanation.stored {
            return Ok(explanation);
        }
        first.get_or_insert(explanation);
    }
    first.ok_or_else(|| BadTarget::Unknown(Error::NoRoute.to_string()))
}

async fn explain_request(cache: &Cache, request: &CacheRequest) -> Explanation {
    let (l1, now) = (&*cache.l1, cache.clock.now());
    let (slot, (lookup, _)) = (l1.store.peek(request.key.as_bytes()), l1.peek(request, now));
    let (in_l1, (in_l2, marker)) = (lookup.prior.clone(), cache.inspect(request, lookup).await);
    let is_usable = |entry: &Arc<Entry>| {
        request.kind == Kind::Read && l1.usability(entry, request, now, now) < Usability::Gone
    };
    let found =
        [("l1", in_l1), ("l2", in_l2.clone())].map(|(tier, entry)| (tier, entry.filter(is_usable)));
    let tiers =
        found.iter().filter(|(_, entry)| entry.is_some()).map(|(tier, _)| (*tier).into()).collect();
    let entry =
        found.into_iter().filter_map(|(_, entry)| entry).max_by_key(|entry| entry.arrived());

    let (reason, summary, fix) = match &entry {
        Some(entry) => (None, summarise(entry, l1.usability(entry, request, now, now), now), None),
        None => {
            let other = slot.iter().flat_map(|slot| slot.entries()).chain(&in_l2).last();
            let (reason, meaning, fix) = absence(l1, request, other.map(Arc::as_ref), marker, now);
            (Some(reason), format!("not stored: {meaning}"), fix)
        }
    };
    let key = request.key.parts();
    Explanation {
        route: request.route.settings.name.clone(),
        key: ExplainedKey {
            host: key.host().into(),
            url: key.url.into(),
            headers: request.route.headers.keyed.iter().map(ToString::to_string).collect(),
        },
        stored: entry.is_some(),
        entry: entry.map(|entry| describe(&entry, now)),
        tiers,
        reason,
        summary,
        mend: fix,
    }
}

/// `other` is an entry of the key that this request cannot use.
fn absence(
    l1: &L1,
    request: &CacheRequest,
    other: Option<&Entry>,
    marker: Option<Marker>,
    now: Millis,
) -> Absence {
    match (request.kind, marker.map(|marker| marker.kind)) {
        (Kind::Pass(reason), _) => return because(reason, request),
        (Kind::Write, _) => return because(Reason::Request, request),
        (_, Some(MarkerKind::HitForMiss { reason }))
            if reason.blames_header() && request.caller.header.is_none() =>
        {
            // That was another kind of request than this one, so an entry says more.
            if other.is_none() {
                let (name, meaning, fix) = because(reason, request);
                return (name, format!("when it was last requested, {meaning}"), fix);
            }
        }
        (_, Some(MarkerKind::HitForMiss { reason })) => return because(reason, request),
        (_, Some(MarkerKind::Backoff { error, .. })) => {
            return plainly(error.name(), format!("at the last fetch, {error}"));
        }
        (_, None) => {}
    }
    let ids = request.route.guarded_ids(request.url());
    if request.route.guard.as_ref().is_some_and(|guard| guard.has(&ids) == Some(false)) {
        let fix = "add the id with levee guard add, if it exists";
        return (Error::UnknownId.name().into(), Error::UnknownId.to_string(), Some(fix.into()));
    }
    let Some(other) = other else {
        let mut meaning = String::from(
            "no request for it has been seen lately, or its entry has expired or been purged",
        );
        if let Some(header) = &request.caller.header {
            meaning += &format!("; with {header}, note that {}", request.caller.reason().meaning());
        }
        return plainly("not-requested", meaning);
    };
    if !l1.is_valid(other, now) {
        plainly("purged", "it was purged, and has not been requested since")
    } else if other.envelope.terms.audience < request.caller.needs {
        because(request.caller.reason(), request)
    } else if other.answers(&request.headers) {
        plainly("not-requested", "its entry has expired")
    } else {
        plainly(
            "vary-miss",
            format!("it is stored only for other values of {}", chosen_by(other).join(", ")),
        )
    }
}

/// The request headers that choose an entry: those in its `Vary`, and those it was negotiated by.
fn chosen_by(entry: &Entry) -> Vec<String> {
    let listed = entry.envelope.vary.names().iter().cloned();
    listed
        .chain(negotiation::headers(&entry.envelope.negotiated))
        .map(|name| name.to_string())
        .collect()
}

fn summarise(entry: &Entry, usability: Usability, now: Millis) -> String {
    let span =
        humantime::format_duration(std::time::Duration::from_secs(entry.ttl(now).unsigned_abs()));
    match usability {
        Usability::Fresh if entry.envelope.terms.pinned => {
            "stored and pinned, so it does not expire".into()
        }
        Usability::Fresh => format!("stored, and fresh for {span}"),
        Usability::Stale => {
            format!("stored, and stale for {span}; it is served while a refresh runs")
        }
        Usability::StaleIfError => {
            format!("stored, and stale for {span}; it is served only if the origin fails")
        }
        _ => "stored, but served only after the origin confirms it".into(),
    }
}

fn describe(entry: &Entry, now: Millis) -> ExplainedEntry {
    let (envelope, lifetime) = (&entry.envelope, entry.envelope.terms.lifetime);
    let after_expiry = |span: Millis| {
        let unix = time::unix_now() + entry.born + entry.expiry() + span - now;
        humantime::format_rfc3339_seconds(std::time::UNIX_EPOCH + time::duration(unix)).to_string()
    };
    ExplainedEntry {
        status: envelope.status.as_u16(),
        bytes: envelope.body.len(),
        age: (now - entry.born).max(0) / time::SECOND,
        ttl: entry.ttl(now),
        fresh_until: after_expiry(0),
        stale_until: after_expiry(lifetime.while_revalidate),
        stale_if_error_until: after_expiry(lifetime.if_error.max(lifetime.while_revalidate)),
        pinned: envelope.terms.pinned,
        vary: envelope.vary.names().iter().map(ToString::to_string).collect(),
        tags: envelope.tags.iter().map(|tag| String::from_utf8_lossy(tag).into()).collect(),
    }
}
