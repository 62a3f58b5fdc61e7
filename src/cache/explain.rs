//! A plain answer to "where is this stored, or why is it not?". It never asks the origin.

use std::sync::Arc;

use http::HeaderMap;
use serde::{Deserialize, Serialize};

use super::ask::Purpose;
use super::entry::Entry;
use super::notes::{Kind, Note};
use super::{BadTarget, CacheRequest, Engine};
use crate::model::time::{self, Millis};
use crate::model::{Error, Reason};
use crate::policy::freshness::Usability;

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
    /// The path and query in their normal form.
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

fn because(reason: Reason, ask: &CacheRequest) -> Absence {
    let header = ask.caller.header.as_ref().filter(|_| reason.blames_header());
    (reason.name().into(), reason.describe(header), Some(reason.fix().into()))
}

fn plainly(name: &str, meaning: impl Into<String>) -> Absence {
    (name.into(), meaning.into(), None)
}

impl Engine {
    /// A path that several hosts' routes serve is explained for the first that has it stored.
    pub async fn explain(&self, url: &str, headers: &HeaderMap) -> Result<Explanation, BadTarget> {
        let mut best: Option<Explanation> = None;
        for ask in self.routes().asks_for(url, headers, Purpose::Client)? {
            if !best.as_ref().is_some_and(|best| best.stored) {
                let explanation = self.explain_ask(&ask).await;
                best = best.filter(|_| !explanation.stored).or(Some(explanation));
            }
        }
        best.ok_or_else(|| BadTarget::Unknown(Error::NoRoute.to_string()))
    }

    async fn explain_ask(&self, ask: &CacheRequest) -> Explanation {
        let now = time::now();
        let slot = self.l1.peek(ask.key.as_bytes());
        let (mut search, _) = self.look(ask, slot.clone(), now);
        let (in_l1, variant) = (search.prior.clone(), search.variant);
        let l2 = self.peek_l2(ask, &mut search).await;
        let is_usable = |entry: &Arc<Entry>| {
            ask.is_cacheable() && self.usability(entry, ask, now, now) < Usability::Gone
        };
        let found = [("l1", in_l1), ("l2", l2.entry.clone())]
            .map(|(tier, entry)| (tier, entry.filter(is_usable)));
        let tiers: Vec<String> =
            found.iter().filter(|(_, e)| e.is_some()).map(|(tier, _)| (*tier).into()).collect();
        let entry =
            found.into_iter().filter_map(|(_, entry)| entry).max_by_key(|entry| entry.arrived());

        let (reason, summary, mend) = match &entry {
            Some(entry) => {
                (None, summarise(entry, self.usability(entry, ask, now, now), now), None)
            }
            None => {
                let others = slot.iter().flat_map(|slot| slot.entries()).chain(&l2.entry);
                let note = self.notes.any(ask, variant).or(l2.note);
                let (reason, meaning, mend) = self.absence(ask, others.collect(), note, now);
                (Some(reason), format!("not stored: {meaning}"), mend)
            }
        };
        let key = ask.key.parts();
        Explanation {
            route: ask.route.settings.name.clone(),
            key: ExplainedKey {
                host: key.host().into(),
                url: key.url.into(),
                headers: ask.route.headers.keyed.iter().map(ToString::to_string).collect(),
            },
            stored: entry.is_some(),
            entry: entry.map(|entry| describe(&entry, now)),
            tiers,
            reason,
            summary,
            mend,
        }
    }

    /// `others` are the key's entries that this request cannot use.
    fn absence(
        &self,
        ask: &CacheRequest,
        others: Vec<&Arc<Entry>>,
        note: Option<Note>,
        now: Millis,
    ) -> Absence {
        if !ask.is_cacheable() {
            return because(
                if ask.route.settings.cache { Reason::Request } else { Reason::CacheOff },
                ask,
            );
        }
        match note.map(|note| note.kind) {
            Some(Kind::Unshared { reason })
                if reason.blames_header() && ask.caller.header.is_none() =>
            {
                let blamed =
                    ask.route.stats.reasons().into_iter().find(|(known, ..)| *known == reason);
                let meaning = format!(
                    "when it was last requested, {}",
                    reason.describe(blamed.and_then(|(.., header)| header).as_ref())
                );
                return (reason.name().into(), meaning, Some(reason.fix().into()));
            }
            Some(Kind::Unshared { reason }) => return because(reason, ask),
            Some(Kind::Failed { error, .. }) => {
                return plainly(error.name(), format!("at the last fetch, {error}"));
            }
            None => {}
        }
        if ask
            .route
            .guard
            .as_ref()
            .is_some_and(|guard| guard.has(&ask.guarded_ids()) == Some(false))
        {
            let mend = "add the id with levee guard add, if it exists";
            return (
                Error::UnknownId.name().into(),
                Error::UnknownId.to_string(),
                Some(mend.into()),
            );
        }
        let Some(other) = others.last() else {
            let mut meaning = String::from(
                "no request for it has been seen lately, or its entry has expired or been purged",
            );
            if let Some(header) = &ask.caller.header {
                meaning += &format!("; with {header}, note that {}", ask.caller.reason().meaning());
            }
            return plainly("not-requested", meaning);
        };
        let envelope = &other.envelope;
        if !self.is_valid(other, now) {
            plainly("purged", "it was purged, and has not been requested since")
        } else if envelope.terms.audience < ask.caller.needs {
            because(ask.caller.reason(), ask)
        } else if envelope.vary.names().is_empty() {
            plainly("not-requested", "its entry has expired")
        } else {
            plainly(
                "vary-miss",
                format!("it is stored only for other values of {}", envelope.vary.to_text()),
            )
        }
    }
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
