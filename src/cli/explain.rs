//! `levee explain`.

use clap::Args;
use http::{HeaderName, Method};

use super::client::{self, Fleets, Report};
use super::output::{Exit, printable};
use crate::jobs::Explanation;

#[derive(Args)]
pub struct Explain {
    /// A path with its query, or an absolute URL
    url: String,
    /// A header of the request to explain
    #[arg(long = "header", short = 'H', value_name = "NAME: VALUE", value_parser = client::header)]
    headers: Vec<(HeaderName, String)>,
    #[command(flatten)]
    fleets: Fleets,
}

impl Explain {
    pub(super) async fn run(self) -> anyhow::Result<Exit> {
        let headers =
            self.headers.iter().map(|(name, value)| ("header", format!("{name}: {value}")));
        let query: Vec<_> = headers.chain([("url", self.url.clone())]).collect();
        let explained = self.fleets.each(async |api| {
            let (_, explanation) =
                api.send(api.request(Method::GET, &["entries"]).query(&query)).await?;
            Ok(Report::new(Exit::Done, describe(&explanation), &explanation))
        });
        explained.await
    }
}

fn describe(explanation: &Explanation) -> String {
    let Explanation { route, key, tiers, entry, summary, mend, .. } = explanation;
    let mut rows = vec![
        ("fix", mend.clone().unwrap_or_default()),
        ("route", route.clone()),
        ("key", format!("{}{}", key.host, key.url)),
        ("keyed on", key.headers.join(", ")),
        ("stored in", tiers.join(", ")),
    ];
    if let Some(entry) = entry {
        let later = |until: &String| {
            Some(until.clone()).filter(|until| *until != entry.fresh_until).unwrap_or_default()
        };
        rows.extend([
            ("response", format!("{}, {} bytes, {} s old", entry.status, entry.bytes, entry.age)),
            ("fresh until", entry.fresh_until.clone()),
            ("stale until", later(&entry.stale_until)),
            ("on errors", later(&entry.stale_if_error_until)),
            ("varies on", entry.vary.join(", ")),
            ("tags", entry.tags.join(" ")),
        ]);
    }
    let rows = rows.iter().filter(|(_, value)| !value.is_empty());
    rows.fold(summary.clone(), |text, (name, value)| {
        format!("{text}\n  {name:<12} {}", printable(value))
    })
}
