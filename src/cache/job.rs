//! One fetch: what it is for, who waits on it, and how it can end.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, header};
use tokio::sync::oneshot;

use super::ask::Purpose;
use super::entry::Entry;
use super::flight::Flight;
use super::rescue::Failure;
use super::respond::Served;
use super::{CacheRequest, Lookup};
use crate::guard::Passed;
use crate::model::time::Millis;
use crate::model::{Error, Meaning, Reason};
use crate::origin::{Reply, Room};
use crate::policy::coding;
use crate::policy::conditional::{self};
use crate::purge::Moment;

/// What the client that set off a fetch gets from it.
pub(super) type Own = Result<Served, Failure>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Manner {
    /// A GET for the whole body, conditional only on the stored copy.
    Whole,
    /// The same with the client's range, so that a seek in a huge file does not start at byte 0.
    Ranged,
    /// The client's own method, range, conditions and codings.
    AsAsked,
}

pub(super) struct Job {
    pub ask: Arc<CacheRequest>,
    pub search: Lookup,
    /// Taken when it has been answered.
    pub client: Option<oneshot::Sender<Own>>,
    pub flight: Option<Arc<Flight>>,
    pub manner: Manner,
    /// From before the fetch, so that any purge during it is newer.
    pub began: Moment,
    pub id: u64,
    pub verdict: Option<Passed>,
}

pub(super) enum Conclusion {
    Stored {
        entry: Arc<Entry>,
        sent: Millis,
        room: Room,
    },
    /// `displaces` is whether it is a definite answer that has ended the stored copy.
    Unshared {
        reason: Reason,
        displaces: bool,
    },
    /// Not stored, for a reason that the next request is unlikely to meet.
    Incidental,
    Failed {
        error: Error,
        reply: Option<Arc<Entry>>,
    },
}

/// A reply, with a 304 folded into the copy that it confirms.
pub(super) struct Fetched {
    pub reply: Reply,
    pub tags: Vec<Bytes>,
    pub confirmed: Option<Arc<Entry>>,
    /// When the job joined the origin's queue.
    pub started: Millis,
}

impl Job {
    pub fn new(
        ask: Arc<CacheRequest>,
        search: Lookup,
        client: Option<oneshot::Sender<Own>>,
        began: Moment,
        id: u64,
    ) -> Self {
        let is_seek = search.prior.is_none()
            && ask.method == Method::GET
            && ask.headers.contains_key(header::RANGE);
        let manner =
            if is_seek && ask.purpose == Purpose::Client { Manner::Ranged } else { Manner::Whole };
        Self { ask, search, client, flight: None, manner, began, id, verdict: None }
    }

    /// Whether a stored copy shows that what is asked for exists.
    pub fn is_known_to_exist(&self) -> bool {
        self.search
            .prior
            .as_ref()
            .is_some_and(|prior| prior.envelope.terms.meaning == Meaning::Success)
    }

    pub fn is_for_client(&self) -> bool {
        self.ask.purpose == Purpose::Client
    }

    pub fn answer(&mut self, own: Own) {
        if let Some(client) = self.client.take() {
            let _ = client.send(own);
        }
    }

    pub fn origin_headers(&self) -> HeaderMap {
        let mut headers = self.ask.origin_headers();
        if self.manner != Manner::AsAsked {
            if self.manner == Manner::Whole && headers.remove(header::RANGE).is_some() {
                headers.remove(header::IF_RANGE);
            }
            conditional::ask_about(
                self.search.prior.as_ref().map(|prior| &prior.envelope),
                &mut headers,
            );
            headers.insert(
                header::ACCEPT_ENCODING,
                HeaderValue::from_static(coding::offer(&self.ask.headers)),
            );
        }
        headers
    }

    pub fn fail(&mut self, error: Error) -> Conclusion {
        self.answer(Err(error.into()));
        Conclusion::Failed { error, reply: None }
    }
}
