//! `levee warm`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use http::{HeaderName, Method};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use serde_json::json;

use super::client::{self, Api, Fleets, Report};
use super::output::{Exit, printable};
use crate::admin::WarmStarted;
use crate::jobs::{MAX_WARM_URLS, Progress, WarmState};
use crate::policy::lists::Items;

const POLL: Duration = Duration::from_millis(200);

#[derive(Args)]
pub struct Warm {
    /// A path with its query, or an absolute URL
    #[arg(value_name = "URL", required_unless_present = "file")]
    urls: Vec<String>,
    /// A file of URLs (one on each line, CSV or a sitemap), or - for standard input
    #[arg(long, short)]
    file: Option<PathBuf>,
    /// The name or number of the column that holds them, in a file that has several
    #[arg(long, value_name = "NAME", requires = "file")]
    column: Option<String>,
    /// Fetch even what is fresh in the cache
    #[arg(long)]
    refresh: bool,
    /// A request header to fetch with
    #[arg(long = "header", short = 'H', value_name = "NAME: VALUE", value_parser = client::header)]
    headers: Vec<(HeaderName, String)>,
    #[command(flatten)]
    fleets: Fleets,
}

impl Warm {
    pub(super) async fn run(self) -> anyhow::Result<Exit> {
        let urls = client::with_listed(
            self.urls,
            self.file.as_deref(),
            Items::Urls,
            self.column.as_deref(),
            MAX_WARM_URLS,
        )?;
        let headers: BTreeMap<_, _> =
            self.headers.iter().map(|(name, value)| (name.as_str(), value)).collect();
        let job = json!({ "urls": urls, "headers": headers, "refresh": self.refresh });
        let style =
            ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len} {per_sec} {eta}")?;
        let bars = MultiProgress::new();
        let warmed = self.fleets.each(async |api| {
            let (_, WarmStarted { id }) = api.send(api.request(Method::POST, &["warm"]).json(&job)).await?;
            let bar = ProgressBar::new(urls.len() as u64).with_style(style.clone());
            let bar = bars.add(bar.with_prefix(api.url.authority().to_owned()));
            let progress = tokio::select! {
                progress = follow(api, &id, &bar) => progress,
                _ = tokio::signal::ctrl_c() => api.send(api.request(Method::DELETE, &["warm", &id])).await.map(|(_, stopped)| stopped),
            };
            bar.finish_and_clear();
            progress.map(|progress| report(&progress))
        });
        warmed.await
    }
}

async fn follow(api: &Api, id: &str, bar: &ProgressBar) -> anyhow::Result<Progress> {
    let mut pause = POLL / 32;
    loop {
        tokio::time::sleep(pause).await;
        pause = POLL.min(pause * 2);
        let (_, progress): (_, Progress) =
            api.send(api.request(Method::GET, &["warm", id])).await?;
        bar.set_length(progress.total as u64);
        bar.set_position((progress.stored + progress.skipped + progress.failed) as u64);
        if progress.state != WarmState::Running {
            return Ok(progress);
        }
    }
}

fn report(progress: &Progress) -> Report {
    let Progress { state, total, stored, skipped, failed, errors } = progress;
    let state_name = format!("{state:?}").to_lowercase();
    let mut text =
        format!("{state_name}: {stored} stored, {skipped} skipped and {failed} failed, of {total}");
    for unstored in errors {
        text += &format!("\n  {}: {}", printable(&unstored.url), unstored.reason);
    }
    let exit = match state {
        WarmState::Done if errors.is_empty() => Exit::Done,
        WarmState::Done if failed < total => Exit::InPart,
        _ => Exit::Failed,
    };
    Report::new(exit, text, progress)
}
