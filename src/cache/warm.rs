//! Warm jobs: fetching a list of URLs behind live traffic.
//!
//! A job runs on the node that took it, and reports to the store, where any node can read it.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use http::HeaderMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::ask::Purpose;
use super::respond::Served;
use super::{CacheRequest, Engine, Routes};
use crate::model::time::{self, MINUTE, Millis, SECOND};
use crate::model::{Error, Meaning, Outcome, Reason};
use crate::store::{self, StoreError};

pub const MAX_WARM_URLS: usize = 1_000_000;
const MAX_RUNNING: usize = 16;
const MAX_REMEMBERED: usize = 100;
const MAX_LISTED: usize = 50_000;
const FETCHES_AT_ONCE: usize = 32;
const REPORT_EVERY: Duration = Duration::from_millis(200);
const REPORTS_KEPT: Duration = Duration::from_hours(24);
/// A running job that has not reported for this long has lost its node.
const SILENT_FOR: Millis = 3 * SECOND;
/// How long one URL waits behind live traffic before it is given up.
const QUEUE_PATIENCE: Millis = 5 * MINUTE;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum WarmState {
    #[default]
    Running,
    Done,
    Cancelled,
    /// The node that ran it has stopped.
    Interrupted,
}

#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Unstored {
    pub url: String,
    pub reason: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Progress {
    pub state: WarmState,
    /// Distinct URLs.
    pub total: usize,
    pub stored: usize,
    /// Fresh in the cache already, or not cacheable.
    pub skipped: usize,
    pub failed: usize,
    /// Each URL that is not in the cache, up to 50,000.
    pub errors: Vec<Unstored>,
}

#[derive(Debug, thiserror::Error)]
pub enum WarmError {
    #[error("this node is running {MAX_RUNNING} warm jobs, which is the limit")]
    Busy,
    #[error("there is no warm job with this id")]
    NoSuchJob,
    #[error("the job has ended already")]
    Ended,
    #[error("the job is not on this node, and {0}")]
    Store(#[from] StoreError),
}

/// From best to worst, for a URL that several routes serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Count {
    Stored,
    Skipped,
    Failed,
}

struct Job {
    id: String,
    progress: Mutex<Progress>,
    cancel: CancellationToken,
}

#[derive(Default)]
pub struct Jobs {
    /// Oldest first.
    here: Mutex<VecDeque<Arc<Job>>>,
    stopping: CancellationToken,
}

impl Jobs {
    fn find(&self, id: &str) -> Option<Arc<Job>> {
        self.here.lock().iter().find(|job| job.id == id).cloned()
    }
}

fn report_table(id: &str) -> String {
    format!("warm:{id}")
}

fn cancel_table(id: &str) -> String {
    format!("warm-cancel:{id}")
}

impl Engine {
    /// Gives the job's id, once other nodes can find it.
    pub async fn warm(
        self: &Arc<Self>,
        mut urls: Vec<String>,
        headers: HeaderMap,
        refresh: bool,
    ) -> Result<String, WarmError> {
        let mut seen = HashSet::new();
        // No URL starts like a comment.
        urls.retain(|url| {
            !url.starts_with('#') && seen.insert(blake3::hash(url.trim().as_bytes()))
        });
        let job = Arc::new(Job {
            id: format!("{:016x}", store::random()),
            progress: Mutex::new(Progress { total: urls.len(), ..Progress::default() }),
            cancel: self.warm_jobs.stopping.child_token(),
        });
        {
            let mut jobs = self.warm_jobs.here.lock();
            let is_running = |job: &Arc<Job>| job.progress.lock().state == WarmState::Running;
            if jobs.iter().filter(|job| is_running(job)).count() >= MAX_RUNNING {
                return Err(WarmError::Busy);
            }
            let finished = jobs
                .iter()
                .position(|job| !is_running(job))
                .filter(|_| jobs.len() >= MAX_REMEMBERED);
            finished.map(|oldest| jobs.remove(oldest));
            jobs.push_back(job.clone());
        }
        let (engine, id) = (self.clone(), job.id.clone());
        let (reported, first_report) = tokio::sync::oneshot::channel();
        self.tasks.spawn(async move {
            let mut listed = 0;
            let _ = engine.report(&job, &mut listed).await;
            let _ = reported.send(());
            engine.run_job(&job, urls, &headers, refresh, &mut listed).await;
        });
        let _ = first_report.await;
        Ok(id)
    }

    async fn run_job(
        self: &Arc<Self>,
        job: &Job,
        urls: Vec<String>,
        headers: &HeaderMap,
        refresh: bool,
        listed: &mut usize,
    ) {
        let work = stream::iter(urls).for_each_concurrent(FETCHES_AT_ONCE, async |url| {
            let (count, reason) = self.warm_url(&self.routes(), &url, headers, refresh).await;
            {
                let progress = &mut *job.progress.lock();
                *[&mut progress.stored, &mut progress.skipped, &mut progress.failed]
                    [count as usize] += 1;
                let room = progress.errors.len() < MAX_LISTED;
                progress
                    .errors
                    .extend(reason.filter(|_| room).map(|reason| Unstored { url, reason }));
            }
            // A run of URLs that are in L1 already would otherwise never let go of the thread.
            tokio::task::consume_budget().await;
        });
        let watch = async {
            while !self
                .store
                .read(&cancel_table(&job.id))
                .await
                .is_ok_and(|asked| !asked.is_empty())
            {
                tokio::time::sleep(REPORT_EVERY).await;
                let _ = self.report(job, listed).await;
            }
        };
        let state = tokio::select! {
            () = work => WarmState::Done,
            () = watch => WarmState::Cancelled,
            () = job.cancel.cancelled() => match self.warm_jobs.stopping.is_cancelled() {
                true => WarmState::Interrupted,
                false => WarmState::Cancelled,
            },
        };
        job.progress.lock().state = state;
        let _ = self.report(job, listed).await;
    }

    async fn warm_url(
        self: &Arc<Self>,
        routes: &Routes,
        url: &str,
        headers: &HeaderMap,
        refresh: bool,
    ) -> (Count, Option<String>) {
        let asks = match routes.asks_for(url, headers, Purpose::Warm { refresh }) {
            Ok(asks) => asks,
            Err(problem) => return (Count::Failed, Some(problem.to_string())),
        };
        let mut worst = (Count::Stored, None);
        for ask in asks {
            worst = worst.max(match self.warm_ask(ask).await {
                Ok(count) => (count, None),
                Err((count, reason)) => (count, Some(reason)),
            });
        }
        worst
    }

    async fn warm_ask(self: &Arc<Self>, ask: CacheRequest) -> Result<Count, (Count, String)> {
        if !ask.is_cacheable() {
            let reason = if ask.route.settings.cache { Reason::Request } else { Reason::CacheOff };
            return Err((Count::Skipped, reason.describe(None)));
        }
        let deadline = time::now() + QUEUE_PATIENCE;
        loop {
            let fetched = self.fetch_own(ask.clone()).await;
            let pause = match fetched {
                Err(Error::RateLimit | Error::ConcurrencyLimit) => REPORT_EVERY,
                Err(Error::OriginPaused { retry_after }) => Duration::from_secs(retry_after.into()),
                _ => return stored_or_why_not(fetched),
            };
            if time::now() > deadline {
                return stored_or_why_not(fetched);
            }
            tokio::time::sleep(pause).await;
        }
    }

    /// Errors are written once each, under the number of the first, so a report stays small.
    async fn report(&self, job: &Job, listed: &mut usize) -> Result<(), StoreError> {
        if self.store.configured().is_none() {
            return Ok(());
        }
        let (counts, new_errors) = {
            let progress = job.progress.lock();
            (Progress { errors: Vec::new(), ..*progress }, progress.errors[*listed..].to_vec())
        };
        let table = report_table(&job.id);
        if !new_errors.is_empty() {
            self.store
                .write(&table, &format!("errors:{listed:08}"), to_json(&new_errors), REPORTS_KEPT)
                .await?;
            *listed += new_errors.len();
        }
        self.store
            .write(&table, "progress", to_json(&(self.store.unix_now(), counts)), REPORTS_KEPT)
            .await
    }

    pub async fn warm_progress(&self, id: &str) -> Result<Progress, WarmError> {
        if let Some(job) = self.warm_jobs.find(id) {
            return Ok(job.progress.lock().clone());
        }
        u64::from_str_radix(id, 16).map_err(|_| WarmError::NoSuchJob)?;
        let report = self.store.read(&report_table(id)).await?;
        let latest = report.get("progress").and_then(|json| serde_json::from_str(json).ok());
        let (reported, mut progress): (Millis, Progress) = latest.ok_or(WarmError::NoSuchJob)?;
        let errors = report.iter().filter(|(name, _)| name.starts_with("errors:"));
        progress.errors = errors
            .flat_map(|(_, json)| serde_json::from_str::<Vec<_>>(json).unwrap_or_default())
            .collect();
        if progress.state == WarmState::Running && self.store.unix_now() - reported > SILENT_FOR {
            progress.state = WarmState::Interrupted;
        }
        Ok(progress)
    }

    /// Gives the job's progress once it has stopped, or as it stands if its node is slow to hear.
    pub async fn cancel_warm(&self, id: &str) -> Result<Progress, WarmError> {
        let mut progress = self.warm_progress(id).await?;
        if matches!(progress.state, WarmState::Done | WarmState::Interrupted) {
            return Err(WarmError::Ended);
        }
        match self.warm_jobs.find(id) {
            Some(job) => job.cancel.cancel(),
            None => {
                self.store.write(&cancel_table(id), "asked", String::new(), REPORTS_KEPT).await?
            }
        }
        let deadline = time::now() + SILENT_FOR;
        while progress.state == WarmState::Running && time::now() < deadline {
            tokio::time::sleep(REPORT_EVERY / 10).await;
            progress = self.warm_progress(id).await?;
        }
        Ok(progress)
    }

    pub fn interrupt_warming(&self) {
        self.warm_jobs.stopping.cancel();
    }
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("counts and strings always serialise")
}

/// What one of the gateway's own requests came to.
pub(super) fn stored_or_why_not(fetched: Result<Served, Error>) -> Result<Count, (Count, String)> {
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
