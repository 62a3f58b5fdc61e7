//! What the commands that call the admin API share: finding it, calling it and reporting.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use clap::Args;
use futures_util::future::join_all;
use http::{HeaderName, Method, StatusCode};
use reqwest::RequestBuilder;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use url::{Host, Url};

use super::output::{Exit, printable, say};
use crate::admin::{Acknowledged, token};
use crate::config::{self, Secret};
use crate::policy::lists::{self, Items};

pub const DEFAULT_ADMIN: &str = "http://127.0.0.1:9080";
const TOKEN_VARIABLE: &str = "LEVEE_ADMIN_TOKEN";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const CALL_TIMEOUT: Duration = Duration::from_mins(1);

#[derive(Args)]
pub struct Fleets {
    /// A node's admin address. Repeat it for one fleet in each region. The token comes from
    /// LEVEE_ADMIN_TOKEN or, on the node's own machine, from the file that it generated
    #[arg(long, global = true, value_name = "URL", default_value = DEFAULT_ADMIN, value_parser = admin_url)]
    admin: Vec<Url>,
    /// Print the answer as JSON: an object, or a list for several --admin addresses
    #[arg(long, global = true)]
    pub json: bool,
}

/// One fleet's admin API.
pub struct Api {
    pub url: Url,
    http: reqwest::Client,
    token: Secret,
}

/// What one fleet answered.
pub struct Report {
    pub exit: Exit,
    pub text: String,
    pub json: Value,
}

impl Report {
    pub fn new(exit: Exit, text: String, answer: &impl Serialize) -> Self {
        Self { exit, text, json: json!(answer) }
    }

    /// For a change that the nodes acknowledge. `done` says what was done.
    pub fn of_change(
        status: StatusCode,
        fleet: &Acknowledged,
        done: &str,
        answer: &impl Serialize,
    ) -> Self {
        let exit = match status {
            StatusCode::OK => Exit::Done,
            StatusCode::ACCEPTED => Exit::InPart,
            _ => Exit::Failed,
        };
        let note = fleet.note.as_ref().map(|note| format!(" ({note})")).unwrap_or_default();
        Self::new(
            exit,
            format!("{done} on {} of {} nodes{note}", fleet.acknowledged, fleet.nodes),
            answer,
        )
    }
}

pub fn block_on(command: impl Future<Output = anyhow::Result<Exit>>) -> anyhow::Result<Exit> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let exit = runtime.block_on(command);
    // A read of standard input cannot be cancelled, and must not hold up the exit.
    runtime.shutdown_background();
    exit
}

fn admin_url(text: &str) -> Result<Url, String> {
    let url = if text.contains("://") { text.parse() } else { format!("http://{text}").parse() };
    let is_http = |url: &Url| matches!(url.scheme(), "http" | "https");
    url.ok().filter(is_http).ok_or(format!("write it like {DEFAULT_ADMIN}"))
}

pub fn header(text: &str) -> Result<(HeaderName, String), String> {
    let parsed = text
        .split_once(':')
        .and_then(|(name, value)| Some((name.trim().parse().ok()?, value.trim().into())));
    parsed.ok_or("write it as 'Name: value'".into())
}

pub fn token_in_environment() -> Option<Secret> {
    Secret::trimmed(&std::env::var(TOKEN_VARIABLE).ok()?)
}

/// The items given as arguments, then those in a file. `-` is standard input.
pub fn with_listed(
    mut items: Vec<String>,
    file: Option<&Path>,
    kind: Items,
    column: Option<&str>,
    limit: usize,
) -> anyhow::Result<Vec<String>> {
    let Some(path) = file else { return Ok(items) };
    let listed = match path.to_str() {
        Some("-") => lists::collect(std::io::stdin().lock(), kind, column, limit),
        _ => (std::fs::File::open(path).map_err(|error| error.to_string()))
            .and_then(|file| lists::collect(file, kind, column, limit)),
    };
    items.extend(listed.map_err(|problem| anyhow!("{}: {problem}", path.display()))?);
    if items.is_empty() {
        bail!("{} is empty", path.display());
    }
    Ok(items)
}

impl Fleets {
    pub fn count(&self) -> usize {
        self.admin.len()
    }

    /// Runs `command` on every fleet at once, and reports on each. One's failure stops no other.
    pub async fn each(
        &self,
        command: impl AsyncFn(&Api) -> anyhow::Result<Report>,
    ) -> anyhow::Result<Exit> {
        let results =
            join_all(self.admin.iter().map(async |url| command(&Api::new(url)?).await)).await;
        let (mut exit, mut answers) = (Exit::Done, Vec::new());
        for (url, result) in self.admin.iter().zip(results) {
            let name = url.origin().ascii_serialization();
            let label = if self.count() > 1 { format!("{name}: ") } else { String::new() };
            exit = exit.max(result.as_ref().map_or(Exit::Failed, |report| report.exit));
            let mut answer = match result {
                Ok(report) if self.json => report.json,
                Ok(report) => {
                    say(format_args!("{label}{}", report.text));
                    continue;
                }
                Err(error) => {
                    eprintln!("error: {label}{}", printable(&format!("{error:#}")));
                    json!({ "error": format!("{error:#}") })
                }
            };
            answer["admin"] = name.into();
            answers.push(answer);
        }
        if self.json {
            say(format_args!(
                "{:#}",
                if self.count() == 1 { answers.remove(0) } else { answers.into() }
            ));
        }
        Ok(exit)
    }
}

impl Api {
    fn new(url: &Url) -> anyhow::Result<Self> {
        let is_local = match url.host() {
            Some(Host::Ipv4(address)) => address.is_loopback() || address.is_unspecified(),
            Some(Host::Ipv6(address)) => address.is_loopback() || address.is_unspecified(),
            host => host == Some(Host::Domain("localhost")),
        };
        // The generated token opens this machine's nodes, so it is never sent to another.
        let generated =
            || if is_local { Secret::from_file(&token::default_file()?).ok() } else { None };
        let token = token_in_environment().or_else(generated);
        let token = token.with_context(|| {
            format!("no admin token was found; start the gateway, or set {TOKEN_VARIABLE}")
        })?;
        let tls = if url.scheme() == "https" {
            config::client_tls("--admin", None)?
        } else {
            config::unused_tls()
        };
        let http = reqwest::Client::builder()
            .tls_backend_preconfigured(tls)
            .no_proxy()
            .connect_timeout(CONNECT_TIMEOUT);
        Ok(Self {
            url: url.clone(),
            http: http.redirect(reqwest::redirect::Policy::none()).build()?,
            token,
        })
    }

    /// `path` is the segments after `/v1`.
    pub fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.url.clone();
        url.path_segments_mut()
            .expect("an HTTP URL has a path")
            .pop_if_empty()
            .push("v1")
            .extend(path);
        self.http.request(method, url).bearer_auth(self.token.expose()).timeout(CALL_TIMEOUT)
    }

    /// A problem becomes an error. Any other answer is given with its status.
    pub async fn send<T: DeserializeOwned>(
        &self,
        request: RequestBuilder,
    ) -> anyhow::Result<(StatusCode, T)> {
        let name = self.url.origin().ascii_serialization();
        let unreachable = |error: reqwest::Error| {
            let error = anyhow::Error::new(error.without_url());
            anyhow!(
                "cannot reach {name}: {}; is Levee running, and is --admin its admin address?",
                error.root_cause()
            )
        };
        let response = request.send().await.map_err(unreachable)?;
        let (status, is_proxy) =
            (response.status(), response.headers().contains_key("cache-status"));
        let body = response.bytes().await.map_err(unreachable)?;
        let detail = || {
            serde_json::from_slice::<Value>(&body).ok()?.get("detail")?.as_str().map(String::from)
        };
        match serde_json::from_slice(&body) {
            _ if is_proxy => {
                bail!("{name} is the gateway's own address; give --admin its admin address")
            }
            _ if status == StatusCode::UNAUTHORIZED => {
                bail!("the admin token is wrong; set {TOKEN_VARIABLE} to the node's admin.token")
            }
            Ok(answer) => Ok((status, answer)),
            Err(_) => {
                bail!(detail().unwrap_or(format!(
                    "{name} answered {status}, and not as Levee's admin API does"
                )))
            }
        }
    }
}
