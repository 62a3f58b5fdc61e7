//! The one result that every fetch ends with.

use std::sync::Arc;

use parking_lot::Mutex;

use super::body::Growing;
use crate::cache::flight::markers::Marker;
use crate::cache::l1::Entry;
use crate::cache::respond::{Failure, Served};
use crate::model::time::Millis;
use crate::model::{Audience, Error, Header, Outcome, Vary};

pub enum FetchResult {
    /// While the body is `growing`, `entry` is only its head.
    Stored { entry: Arc<Entry>, source: Source, growing: Option<Growing> },
    /// A response that others may not have. With a `marker`, they should not wait for the next.
    Private { own: Own, marker: Option<Marker>, is_part_of_storable: bool },
    /// It `concerns` the waiters who need at least that audience, and the rest try again. `page`
    /// is the origin's own error, if others may see it.
    Failed { error: Error, own: Own, concerns: Option<Audience>, page: Option<Arc<Entry>> },
    /// The key's responses are chosen by these headers, so waiters must regroup.
    Varies(Vary),
}

/// Where a stored entry came from.
pub enum Source {
    L1,
    L2,
    /// From L2, after a wait for the node that had the lease.
    OtherNode,
    /// `outcome` and the `withheld` headers are for the request that the fetch was made for.
    Origin {
        tick: u64,
        sent: Millis,
        outcome: Outcome,
        withheld: Vec<Header>,
    },
}

/// The origin's response, if it answered, for the one request that the fetch was made for.
#[derive(Default)]
pub struct Own(Mutex<Option<Served>>);

impl From<Served> for Own {
    fn from(response: Served) -> Self {
        Self(Mutex::new(Some(response)))
    }
}

impl FetchResult {
    pub fn found(entry: Arc<Entry>, source: Source) -> Self {
        Self::Stored { entry, source, growing: None }
    }

    /// A failure with no response from the origin.
    pub fn failed(error: Error, concerns: Option<Audience>) -> Self {
        Self::Failed { error, own: Own::default(), concerns, page: None }
    }

    /// Only the request that the fetch was made for may call this.
    pub fn take_own(&self) -> Option<Result<Served, Failure>> {
        match self {
            Self::Private { own, .. } => own.0.lock().take().map(Ok),
            Self::Failed { error, own, .. } => {
                let response = own.0.lock().take()?;
                Some(Err(Failure { error: *error, response: Some(Box::new(response)) }))
            }
            Self::Stored { .. } | Self::Varies(_) => None,
        }
    }
}
