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
use tokio_util::task::TaskTracker;

use super::unstored::{Count, stored_or_why_not};
use crate::cache::{Cache, CacheRequest, Kind, Purpose};
use crate::model::time::{MINUTE, Millis, SECOND};
use crate::model::{Error, Reason};
use crate::policy::url;
use crate::routes::CurrentRoutes;
use crate::store::{self, Store, StoreError};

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

struct WarmJob {
    id: String,
    progress: Mutex<Progress>,
    cancel: CancellationToken,
}

pub struct WarmJobs {
    cache: Arc<Cache>,
    routes: CurrentRoutes,
    store: Arc<Store>,
    tasks: TaskTracker,
    /// Oldest first.
    here: Mutex<VecDeque<Arc<WarmJob>>>,
    stopping: CancellationToken,
}

fn report_table(id: &str) -> String {
    format!("warm:{id}")
}

fn cancel_table(id: &str) -> String {
    format!("warm-cancel:{id}")
}

impl WarmJobs {
    pub fn new(
        cache: Arc<Cache>,
        routes: CurrentRoutes,
        store: Arc<Store>,
        tasks: TaskTracker,
    ) -> Self {
        Self {
            cache,
            routes,
            store,
            tasks,
            here: Mutex::default(),
            stopping: CancellationToken::new(),
        }
    }

    fn find(&self, id: &str) -> Option<Arc<WarmJob>> {
        self.here.lock().iter().find(|job| job.id == id).cloned()
    }

    /// Gives the job's id, once other nodes can find it.
    pub async fn start(
        self: &Arc<Self>,
        urls: Vec<String>,
        headers: HeaderMap,
        refresh: bool,
    ) -> Result<String, WarmError> {
        let urls = tokio::task::spawn_blocking(|| distinct(urls)).await.unwrap_or_default();
        let job = Arc::new(WarmJob {
            id: format!("{:016x}", store::random()),
            progress: Mutex::new(Progress { total: urls.len(), ..Progress::default() }),
            cancel: self.stopping.child_token(),
        });
        {
            let mut jobs = self.here.lock();
            let is_running = |job: &Arc<WarmJob>| job.progress.lock().state == WarmState::Running;
            if jobs.iter().filter(|job| is_running(job)).count() >= MAX_RUNNING {
                return Err(WarmError::Busy);
            }
            if jobs.len() >= MAX_REMEMBERED
                && let Some(oldest) = jobs.iter().position(|job| !is_running(job))
            {
                jobs.remove(oldest);
            }
            jobs.push_back(job.clone());
        }
        let (jobs, id) = (self.clone(), job.id.clone());
        let (reported, first_report) = tokio::sync::oneshot::channel();
        self.tasks.spawn(async move {
            let mut listed = 0;
            let _ = jobs.report(&job, &mut listed).await;
            let _ = reported.send(());
            jobs.run_job(&job, urls, &headers, refresh, &mut listed).await;
        });
        let _ = first_report.await;
        Ok(id)
    }

    async fn run_job(
        self: &Arc<Self>,
        job: &WarmJob,
        urls: Vec<String>,
        headers: &HeaderMap,
        refresh: bool,
        listed: &mut usize,
    ) {
        let work = stream::iter(urls).for_each_concurrent(FETCHES_AT_ONCE, async |url| {
            let (count, reason) = self.warm_url(&url, headers, refresh).await;
            {
                let progress = &mut *job.progress.lock();
                *[&mut progress.stored, &mut progress.skipped, &mut progress.failed]
                    [count as usize] += 1;
                if let Some(reason) = reason
                    && progress.errors.len() < MAX_LISTED
                {
                    progress.errors.push(Unstored { url: url::masked(&url), reason });
                }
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
            () = job.cancel.cancelled() => match self.stopping.is_cancelled() {
                true => WarmState::Interrupted,
                false => WarmState::Cancelled,
            },
        };
        job.progress.lock().state = state;
        let _ = self.report(job, listed).await;
    }

    async fn warm_url(
        self: &Arc<Self>,
        url: &str,
        headers: &HeaderMap,
        refresh: bool,
    ) -> (Count, Option<String>) {
        let made = CacheRequest::for_user_url(
            &self.routes.load(),
            url,
            headers,
            Purpose::Warm { refresh },
        );
        let requests = match made {
            Ok(requests) => requests,
            Err(problem) => return (Count::Failed, Some(problem.to_string())),
        };
        let mut worst = (Count::Stored, None);
        for request in requests {
            worst = worst.max(match self.warm_request(Arc::new(request)).await {
                Ok(count) => (count, None),
                Err((count, reason)) => (count, Some(reason)),
            });
        }
        worst
    }

    async fn warm_request(&self, request: Arc<CacheRequest>) -> Result<Count, (Count, String)> {
        if request.kind != Kind::Read {
            let reason =
                if request.route.settings.cache { Reason::Request } else { Reason::CacheOff };
            return Err((Count::Skipped, reason.describe(None)));
        }
        let deadline = self.cache.clock.now() + QUEUE_PATIENCE;
        loop {
            let fetched = self.cache.fetch_own(request.clone()).await;
            let pause = match fetched {
                Err(Error::RateLimit | Error::ConcurrencyLimit) => REPORT_EVERY,
                Err(Error::OriginPaused { retry_after }) => Duration::from_secs(retry_after.into()),
                _ => return stored_or_why_not(fetched),
            };
            if self.cache.clock.now() > deadline {
                return stored_or_why_not(fetched);
            }
            tokio::time::sleep(pause).await;
        }
    }

    /// Errors are written once each, under the number of the first, so a report stays small.
    async fn report(&self, job: &WarmJob, listed: &mut usize) -> Result<(), StoreError> {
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

    pub async fn progress(&self, id: &str) -> Result<Progress, WarmError> {
        if let Some(job) = self.find(id) {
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
    pub async fn cancel(&self, id: &str) -> Result<Progress, WarmError> {
        let mut progress = self.progress(id).await?;
        if matches!(progress.state, WarmState::Done | WarmState::Interrupted) {
            return Err(WarmError::Ended);
        }
        match self.find(id) {
            Some(job) => job.cancel.cancel(),
            None => {
                self.store.write(&cancel_table(id), "asked", String::new(), REPORTS_KEPT).await?
            }
        }
        let deadline = self.cache.clock.now() + SILENT_FOR;
        while progress.state == WarmState::Running && self.cache.clock.now() < deadline {
            tokio::time::sleep(REPORT_EVERY / 10).await;
            progress = self.progress(id).await?;
        }
        Ok(progress)
    }

    pub fn interrupt(&self) {
        self.stopping.cancel();
    }
}

/// Leaves out repeats and comments.
fn distinct(mut urls: Vec<String>) -> Vec<String> {
    let mut seen = HashSet::new();
    urls.retain(|url| {
        !url.starts_with('#') && seen.insert(xxhash_rust::xxh3::xxh3_128(url.trim().as_bytes()))
    });
    urls
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("counts and strings always serialise")
}
