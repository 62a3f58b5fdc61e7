//! `levee pin`.

use clap::{Args, Subcommand};
use http::Method;
use serde_json::{Value, json};

use super::client::{Api, Fleets, Report};
use super::output::{Exit, printable};
use crate::admin::{Acknowledged, PinList};

/// With a URL and no subcommand it adds a pin, and with neither it lists them.
#[derive(Args)]
pub struct Pin {
    #[command(subcommand)]
    action: Option<Action>,
    /// A URL to pin
    url: Option<String>,
    /// The time between refreshes
    #[arg(long, global = true, value_name = "DURATION", default_value = "1m")]
    every: String,
    #[command(flatten)]
    fleets: Fleets,
}

#[derive(Subcommand)]
enum Action {
    /// Pin a URL, or change its interval
    Add { url: String },
    /// Unpin a URL
    #[command(alias = "rm")]
    Remove { url: String },
    /// List the pins
    #[command(alias = "ls")]
    List,
}

impl Pin {
    pub(super) async fn run(self) -> anyhow::Result<Exit> {
        let action =
            self.action.or(self.url.map(|url| Action::Add { url })).unwrap_or(Action::List);
        let done = self.fleets.each(async |api| match &action {
            Action::Add { url } => {
                change(api, Method::PUT, json!({ "url": url, "every": self.every }), "pinned").await
            }
            Action::Remove { url } => {
                change(api, Method::DELETE, json!({ "url": url }), "unpinned").await
            }
            Action::List => list(api).await,
        });
        done.await
    }
}

async fn change(api: &Api, method: Method, pin: Value, done: &str) -> anyhow::Result<Report> {
    let (status, fleet): (_, Acknowledged) =
        api.send(api.request(method, &["pins"]).json(&pin)).await?;
    Ok(Report::of_change(status, &fleet, done, &fleet))
}

async fn list(api: &Api) -> anyhow::Result<Report> {
    let (_, list): (_, PinList) = api.send(api.request(Method::GET, &["pins"])).await?;
    let text = list.pins.iter().fold(format!("pins: {}", list.pins.len()), |text, pin| {
        let problem =
            pin.problem.as_ref().map(|problem| format!("; failing: {problem}")).unwrap_or_default();
        format!("{text}\n  {} every {}{problem}", printable(&pin.url), pin.every)
    });
    Ok(Report::new(Exit::Done, text, &list))
}
