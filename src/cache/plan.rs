//! Judging a reply by its head: whether it is a failure, and on what terms it may be stored.

use std::sync::atomic::Ordering::Relaxed;

use http::HeaderName;
use http::{HeaderValue, StatusCode, header};
use http_body::Body as _;

use super::Engine;
use super::job::{Fetched, Job, Manner};
use crate::model::time::{self};
use crate::model::{Audience, Meaning, Reason};
use crate::model::{Lifetime, Terms, Variant, Vary};
use crate::origin::Reply;
use crate::policy::freshness::{Age, Usability};
use crate::policy::storage::{self, Ignorable};
use crate::policy::{range, tags, vary};

pub(super) struct Plan {
    pub terms: Terms,
    pub vary: Vary,
    pub variant: Variant,
    pub unstored_fields: Vec<HeaderName>,
}

impl Plan {
    /// For an entry that only shapes a response, and is never stored.
    pub fn fleeting(fetched: &Fetched, vary: Vary, variant: Variant) -> Self {
        let terms = Terms {
            age_on_arrival: 0,
            lifetime: Lifetime::default(),
            audience: Audience::Plain,
            meaning: fetched.reply.meaning,
            rules: 0,
            pinned: false,
        };
        Self { terms, vary, variant, unstored_fields: Vec::new() }
    }
}

impl Engine {
    /// The terms for storing a reply, as far as its head shows. A part stands for its whole.
    pub(super) fn plan(&self, job: &Job, fetched: &mut Fetched) -> Result<Plan, Reason> {
        let (ask, rules) = (&*job.ask, job.ask.rules());
        let Reply { head, body, meaning, sent, arrived } = &fetched.reply;
        let directives = rules.directives(&head.headers);
        storage::check_shareable(&head.headers, &directives, &ask.route.headers, &ask.caller)?;
        let vary = vary::of(&head.headers, !rules.ignores(Ignorable::Vary))?;
        let variant = vary::variant(&vary, &ask.headers);
        let (status, length) = match head.status {
            StatusCode::PARTIAL_CONTENT if job.manner == Manner::Whole => {
                return Err(Reason::Partial);
            }
            StatusCode::PARTIAL_CONTENT => {
                let range = head.headers.get(header::CONTENT_RANGE).map(HeaderValue::as_bytes);
                (StatusCode::OK, range.and_then(range::complete_length).ok_or(Reason::Partial)?)
            }
            StatusCode::NOT_MODIFIED if job.manner == Manner::AsAsked => (StatusCode::OK, 0),
            status => (status, body.size_hint().lower()),
        };
        // If one clock is ahead of the origin's, the other must not make responses look old.
        let received = time::unix_now().min(self.store.unix_now());
        let waiters = job.flight.as_ref().map_or(0, |flight| flight.waiters.load(Relaxed));
        let reply = storage::ResponseFacts {
            status,
            headers: &head.headers,
            directives: &directives,
            meaning: *meaning,
            age: Age::of(&head.headers, arrived - sent, received),
            received,
            heat: self
                .hot_keys
                .heat(job.search.prior.as_ref().map(|prior| &prior.hit_rate), waiters),
            pinned: self.pins.covers_variant(ask.key.as_bytes(), &vary, variant),
            draw: fastrand::f64(),
        };
        let terms = rules.terms(&reply, &ask.caller)?;
        // There is a copy that this caller may not read, and an error must not replace it.
        if *meaning == Meaning::Failure && job.search.seen.is_some() && job.search.prior.is_none() {
            return Err(Reason::OriginError);
        }
        if length > ask.route.max_body() as u64 {
            return Err(Reason::TooLarge);
        }
        fetched.tags.extend(ask.route_tags());
        fetched.tags.sort_unstable();
        fetched.tags.dedup();
        if fetched.tags.len() > tags::MAX_TAGS {
            return Err(Reason::TooManyTags);
        }
        Ok(Plan { terms, vary, variant, unstored_fields: directives.unstored_fields })
    }

    /// A failure never replaces a usable copy. Without one, an error that states a lifetime is
    /// stored like any answer, and a 429 to a known caller is that caller's own affair.
    pub(super) fn is_failure(&self, job: &Job, reply: &Reply, is_storable: bool) -> bool {
        let is_try_later = storage::is_try_later(reply.head.status);
        if reply.meaning != Meaning::Failure && !is_try_later {
            return false;
        }
        let now = time::now();
        let has_stale = job.search.prior.as_ref().is_some_and(|prior| {
            prior.envelope.terms.meaning != Meaning::Failure
                && self.usability(prior, &job.ask, now, now) <= Usability::StaleIfError
        });
        has_stale || !(is_storable || is_try_later && job.ask.caller.identified)
    }
}
