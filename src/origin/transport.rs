//! One origin: its connections, its secrets, and a single exchange with one of its members.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use http::{HeaderMap, HeaderName, HeaderValue, Method, header};
use http_body::Body;
use metrics::{Counter, Histogram};
use tokio::time::{Instant, timeout_at};
use url::{Position, Url};

use super::aliases::Aliases;
use super::limits::Limits;
use super::members::Members;
use super::pools::Pools;
use super::{OriginBody, Priority, Upload};
use crate::config::{self, ConfigError};
use crate::model::{Error, Meaning, Sightings, time};
use crate::store::Store;
use crate::telemetry::Metrics;

const REMEMBERED_URLS: usize = 1 << 18;
const RESULTS: [&str; 6] = ["success", "not_found", "failure", "other", "timeout", "unreachable"];

pub struct Origin {
    pub name: String,
    pub settings: config::Origin,
    pub(super) limits: Arc<Limits>,
    pub(super) members: Members,
    pub(super) pools: Pools,
    pub(super) aliases: Aliases,
    /// Each member's `Host`.
    hosts: Vec<HeaderValue>,
    set_headers: Vec<(HeaderName, HeaderValue)>,
    /// The URLs that have answered with success.
    known: Sightings,
    results: [Counter; RESULTS.len()],
    calls: AtomicU64,
    duration: Histogram,
}

impl Origin {
    pub fn new(
        name: &str,
        settings: &config::Origin,
        threads: usize,
        store: Arc<Store>,
        metrics: &Metrics,
    ) -> Result<Self, ConfigError> {
        let key = format!("origins.{name}");
        let tls = config::client_tls(&format!("{key}.ca_file"), settings.ca_file.as_deref())?;
        let aliases = Aliases::new(&settings.url);
        let pools = Pools::new(settings, &aliases, &tls, threads)
            .map_err(|error| ConfigError::at(&key, error))?;
        let set_headers = settings.set_headers.iter().filter_map(|(name, secret)| {
            let mut value = HeaderValue::from_str(secret.value.expose()).ok()?;
            value.set_sensitive(true);
            Some((name.parse().ok()?, value))
        });
        let hosts =
            settings.url.iter().map(|url| url[Position::BeforeHost..Position::AfterPort].parse());
        let label = ("origin", name);
        Ok(Self {
            name: name.into(),
            limits: Arc::new(Limits::new(name, settings, store)),
            members: Members::new(settings.url.len()),
            pools,
            aliases,
            hosts: hosts.collect::<Result<_, _>>().map_err(|error| ConfigError::at(&key, error))?,
            set_headers: set_headers.collect(),
            known: Sightings::new(REMEMBERED_URLS),
            results: RESULTS.map(|result| {
                metrics.counter("levee_origin_calls_total", &[label, ("result", result)])
            }),
            duration: metrics.histogram("levee_origin_duration_seconds", &[label]),
            calls: AtomicU64::new(0),
            settings: settings.clone(),
        })
    }

    /// Whether the URL with this hash has answered with success lately.
    pub fn knows(&self, url: u64) -> bool {
        self.known.contains(url)
    }

    pub(super) fn record(&self, url: u64, result: Result<Meaning, Error>) {
        let index = match result {
            Ok(meaning) => meaning as usize,
            Err(Error::OriginTimeout) => 4,
            Err(_) => 5,
        };
        self.results[index].increment(1);
        self.calls.fetch_add(1, Relaxed);
        if result == Ok(Meaning::Success) {
            self.known.insert(url);
        }
    }

    /// Adds the gateway's secrets at the last moment, so that nothing else ever holds them.
    pub(super) fn request(
        &self,
        member: usize,
        method: Method,
        mut url: Url,
        mut headers: HeaderMap,
    ) -> reqwest::Request {
        headers.entry(header::HOST).or_insert_with(|| self.hosts[member].clone());
        for (name, secret) in &self.settings.set_query {
            url.query_pairs_mut().append_pair(name, secret.value.expose());
        }
        for (name, value) in &self.set_headers {
            headers.insert(name.clone(), value.clone());
        }
        let mut request = reqwest::Request::new(method, url);
        *request.headers_mut() = headers;
        request
    }

    /// Sends a request and waits for its response's head, which is timed from `sent`. reqwest's
    /// errors stop here, since they print the URL's query.
    pub(super) async fn exchange(
        &self,
        client: &reqwest::Client,
        mut request: reqwest::Request,
        upload: Option<&Upload>,
        sent: Instant,
    ) -> Result<http::Response<reqwest::Body>, Error> {
        if let Some(upload) = upload {
            if upload.size_hint().exact().is_none() {
                // hyper would otherwise drop a GET's body of unknown length.
                request
                    .headers_mut()
                    .insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
            }
            *request.body_mut() = Some(reqwest::Body::wrap(upload.clone()));
        } else if let Some(length) = request.headers_mut().get_mut(header::CONTENT_LENGTH) {
            // A length with no body behind it would have the origin read on into the next request.
            *length = HeaderValue::from_static("0");
        }
        let timeout = self.settings.timeout;
        let mut pending = std::pin::pin!(client.execute(request));
        let mut check = sent + upload.map_or(timeout, |upload| upload.check_every(timeout));
        let result = loop {
            if let Ok(result) = timeout_at(check, &mut pending).await {
                break result;
            }
            let upload = upload.ok_or(Error::OriginTimeout)?;
            let (deadline, error) = upload.deadline(sent, timeout);
            if deadline <= Instant::now() {
                return Err(error);
            }
            check = deadline.min(Instant::now() + upload.check_every(timeout));
        };
        self.duration.record(sent.elapsed());
        result.map(Into::into).map_err(|error| {
            let unreachable = error.is_connect();
            let cause = anyhow::Error::new(error.without_url());
            tracing::debug!(origin = self.name, cause = %cause.root_cause(), "a call failed");
            match upload {
                Some(upload) if upload.client_broke() => Error::BrokenRequest,
                _ if unreachable => Error::OriginUnreachable,
                _ => Error::OriginBroke,
            }
        })
    }

    /// Fetches a list from `url`. If that is one of this origin's addresses, its limits and secrets
    /// apply.
    pub async fn download(&self, url: &Url) -> Result<OriginBody, Error> {
        let mut permit = None;
        let mut request = reqwest::Request::new(Method::GET, url.clone());
        if let Some(member) = self.settings.url.iter().position(|own| own.origin() == url.origin())
        {
            self.members.check_pause(true, time::now())?;
            permit = Some(self.limits.admit(Priority::Refresh).await?);
            self.limits.spend_quota(Priority::Refresh).await?;
            let mut address = self.aliases.blank(member);
            address.set_path(url.path());
            address.set_query(url.query());
            request = self.request(member, Method::GET, address, HeaderMap::new());
        }
        let (client, seat) = self.pools.choose(time::now());
        let permit = permit.map(|permit| permit.with(seat));
        let response = self.exchange(client, request, None, Instant::now()).await?;
        match response.status().as_u16() {
            200 => Ok(OriginBody::new(response.into_body(), permit, self.settings.timeout)),
            status => Err(Error::OriginFailed { status }),
        }
    }

    pub async fn sync_quota(&self) {
        self.limits.sync_quota().await;
    }

    /// What is left of the quota, and its limit.
    pub fn quota(&self) -> Option<(u64, u64)> {
        self.limits.quota()
    }

    pub fn calls(&self) -> u64 {
        self.calls.load(Relaxed)
    }

    pub fn in_flight(&self) -> usize {
        self.limits.in_flight()
    }

    pub fn queued(&self) -> usize {
        self.limits.queued()
    }

    pub fn members_up(&self) -> usize {
        self.members.live(time::now()).count()
    }
}
