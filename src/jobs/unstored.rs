//! Saying what became of one of the gateway's own requests.

use crate::cache::Served;
use crate::model::{Error, Meaning, Outcome};

/// From best to worst, for a URL that several routes serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Count {
    Stored,
    Skipped,
    Failed,
}

pub fn stored_or_why_not(fetched: Result<Served, Error>) -> Result<Count, (Count, String)> {
    let (status, outcome, is_wanted) =
        match fetched.map_err(|error| (Count::Failed, error.to_string()))? {
            Served::Entry { entry, outcome, .. } => {
                let envelope = &entry.envelope;
                (
                    envelope.status,
                    outcome,
                    matches!(envelope.terms.meaning, Meaning::Success | Meaning::Other),
                )
            }
            Served::Answer(answer) => (answer.response.status(), answer.outcome, !answer.not_found),
        };
    match outcome {
        _ if !is_wanted && status.is_success() => {
            Err((Count::Failed, "the origin's body says not found".into()))
        }
        _ if !is_wanted || status.is_client_error() => {
            Err((Count::Failed, format!("the origin answered {status}")))
        }
        Outcome::Uncached { reason, header, .. } => {
            Err((Count::Skipped, reason.describe(header.as_ref())))
        }
        Outcome::Hit { .. } => Ok(Count::Skipped),
        _ => Ok(Count::Stored),
    }
}
