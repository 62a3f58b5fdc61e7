//! `levee purge`.

use clap::{ArgGroup, Args};
use http::Method;

use super::client::{Fleets, Report};
use super::output::Exit;
use crate::admin::Acknowledged;
use crate::routes::Selection;

#[derive(Args)]
#[command(group = ArgGroup::new("targets").required(true).multiple(true))]
pub struct Purge {
    /// A path with its query, which covers every host, or an absolute URL
    #[arg(value_name = "URL", group = "targets")]
    urls: Vec<String>,
    /// Everything under a path, by whole segments
    #[arg(long, value_name = "PATH", group = "targets")]
    prefix: Vec<String>,
    /// Everything with a tag
    #[arg(long, group = "targets")]
    tag: Vec<String>,
    /// Everything of a route
    #[arg(long, value_name = "NAME", group = "targets")]
    route: Vec<String>,
    /// Everything
    #[arg(long, group = "targets")]
    all: bool,
    /// Only end freshness, so that stale copies can still be served where they are allowed
    #[arg(long)]
    soft: bool,
    #[command(flatten)]
    fleets: Fleets,
}

impl Purge {
    pub(super) async fn run(self) -> anyhow::Result<Exit> {
        let Self { urls, prefix: prefixes, tag: tags, route: routes, all, soft, fleets } = self;
        let selection = Selection { urls, prefixes, tags, routes, all, soft };
        let purged = fleets.each(async |api| {
            let request = api.request(Method::POST, &["purge"]).json(&selection);
            let (status, fleet): (_, Acknowledged) = api.send(request).await?;
            Ok(Report::of_change(status, &fleet, "purged", &fleet))
        });
        purged.await
    }
}
