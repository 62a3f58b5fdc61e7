//! `levee guard`.

use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::{Args, Subcommand};
use http::{Method, header};
use reqwest::RequestBuilder;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tokio_util::io::ReaderStream;

use super::client::{self, Api, Fleets, Report};
use super::output::Exit;
use crate::admin::GuardChange;
use crate::guard::GuardStatus;
use crate::policy::lists::Items;

const CHUNK: usize = 256 * 1024;

#[derive(Args)]
pub struct Guard {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    fleets: Fleets,
}

#[derive(Subcommand)]
enum Action {
    /// Replace the ids of a route's guard with those in a file
    Load {
        route: String,
        /// A file of ids (one on each line, or CSV), or - for standard input
        file: PathBuf,
        /// The name or number of the column that holds them, in a file that has several
        #[arg(long, value_name = "NAME")]
        column: Option<String>,
        /// Load it even if it lacks most of the ids that the origin has lately served
        #[arg(long)]
        force: bool,
    },
    /// Add ids to a route's guard
    Add {
        route: String,
        #[arg(required_unless_present = "file")]
        ids: Vec<String>,
        /// A file of ids (one on each line, or CSV), or - for standard input
        #[arg(long, short)]
        file: Option<PathBuf>,
        /// The name or number of the column that holds them, in a file that has several
        #[arg(long, value_name = "NAME", requires = "file")]
        column: Option<String>,
    },
    /// Show a guard's fill and its estimated false-positive rate
    Status { route: String },
}

impl Guard {
    pub(super) async fn run(self) -> anyhow::Result<Exit> {
        let fleets = &self.fleets;
        match self.action {
            Action::Load { route, file, column, force } => {
                ensure!(
                    fleets.count() == 1 || file != Path::new("-"),
                    "standard input can go to only one --admin; give a file"
                );
                let loaded = fleets.each(async |api| {
                    let request = api
                        .request(Method::PUT, &["guards", &route])
                        .query(&[("column", column.as_deref()), ("force", force.then_some("true"))])
                        .header(header::CONTENT_TYPE, "text/plain");
                    change(api, request.body(stream(&file).await?), "loaded").await
                });
                loaded.await
            }
            Action::Add { route, ids, file, column } => {
                let ids = client::with_listed(
                    ids,
                    file.as_deref(),
                    Items::Ids,
                    column.as_deref(),
                    usize::MAX,
                )?;
                let ids = json!({ "ids": ids });
                let request =
                    |api: &Api| api.request(Method::POST, &["guards", &route, "ids"]).json(&ids);
                fleets.each(async |api| change(api, request(api), "added").await).await
            }
            Action::Status { route } => {
                let shown = fleets.each(async |api| {
                    let (_, status) =
                        api.send(api.request(Method::GET, &["guards", &route])).await?;
                    Ok(Report::new(Exit::Done, describe(&status), &status))
                });
                shown.await
            }
        }
    }
}

async fn stream(path: &Path) -> anyhow::Result<reqwest::Body> {
    let source: Pin<Box<dyn AsyncRead + Send>> = match path.to_str() {
        Some("-") => Box::pin(tokio::io::stdin()),
        _ => {
            Box::pin(tokio::fs::File::open(path).await.with_context(|| path.display().to_string())?)
        }
    };
    let mut source = BufReader::with_capacity(CHUNK, source);
    // An export that failed leaves an empty list, which would have the guard refuse every id.
    ensure!(!source.fill_buf().await?.is_empty(), "{} is empty", path.display());
    Ok(reqwest::Body::wrap_stream(ReaderStream::with_capacity(source, CHUNK)))
}

async fn change(api: &Api, request: RequestBuilder, done: &str) -> anyhow::Result<Report> {
    let (status, change): (_, GuardChange) =
        api.send(request.timeout(Duration::from_hours(1))).await?;
    let mut report =
        Report::of_change(status, &change.fleet, &format!("{done} {} ids", change.ids), &change);
    report.text += &format!("\n  {}", describe(&change.guard));
    Ok(report)
}

pub fn describe(guard: &GuardStatus) -> String {
    if !guard.loaded {
        return "the guard is not loaded, so every id passes".into();
    }
    format!(
        "the guard holds about {} ids in {}; it is {:.1}% full, and passes about {:.4}% of unknown ids",
        guard.estimated_ids,
        bytesize::ByteSize(guard.bytes as u64),
        guard.fill * 100.0,
        guard.estimated_false_positive_rate * 100.0,
    )
}
