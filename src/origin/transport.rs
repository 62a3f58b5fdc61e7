//! One origin: its members, its limits, and a single exchange with one of its members.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use http::{HeaderMap, HeaderValue, Method, Request, Response, Uri, header};
use http_body::Body;
use http_body_util::{Either, Empty};
use hyper::body::Incoming;
use metrics::{Counter, Histogram};
use tokio::time::{Instant, timeout_at};
use url::{Position, Url};

use super::admission::Admission;
use super::dial::Dial;
use super::health::{Members, OnBehalfOf};
use super::pool::{Connection, Pool, RequestBody};
use super::queue::Priority;
use super::secrets::Secrets;
use super::upload::Upload;
use crate::config::{self, ConfigError};
use crate::model::time::Clock;
use crate::model::{BoxError, Budget, Error, Meaning, Offload, Sightings, descriptors};
use crate::store::Store;
use crate::telemetry::Metrics;

const REMEMBERED_URLS: usize = 1 << 18;
const RESULTS: [&str; 6] = ["success", "not_found", "failure", "other", "timeout", "unreachable"];

/// What all of a node's origins and routes share.
#[derive(Clone)]
pub struct Surroundings {
    pub clock: Clock,
    pub dial: Arc<dyn Dial>,
    pub store: Arc<Store>,
    pub budget: Arc<Budget>,
    pub offload: Arc<Offload>,
    pub metrics: Arc<Metrics>,
}

pub struct Origin {
    pub name: String,
    pub settings: config::Origin,
    /// Whether the gateway signs in to it.
    pub has_credentials: bool,
    pub(super) admission: Arc<Admission>,
    pub(super) members: Members,
    pub(super) secrets: Secrets,
    /// Each member's connections, and its `Host`.
    pools: Vec<(Pool, HeaderValue)>,
    tls: Arc<rustls::ClientConfig>,
    clock: Clock,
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
        Surroundings { clock, dial, store, metrics, .. }: &Surroundings,
    ) -> Result<Self, ConfigError> {
        let key = format!("origins.{name}");
        let tls = config::client_tls(&format!("{key}.ca_file"), settings.ca_file.as_deref())?;
        let tls = Arc::new(tls);
        let pools = settings.url.iter().map(|url| {
            let host = url[Position::BeforeHost..Position::AfterPort].parse()?;
            Ok::<_, BoxError>((Pool::new(url, settings, &tls, dial.clone(), *clock)?, host))
        });
        let pools = pools.collect::<Result<_, _>>();
        let label = ("origin", name);
        Ok(Self {
            name: name.into(),
            has_credentials: settings.has_credentials(),
            admission: Arc::new(Admission::new(name, settings, store.clone())),
            members: Members::new(settings.url.len()),
            secrets: Secrets::new(settings),
            pools: pools.map_err(|error| ConfigError::at(&format!("{key}.url"), error))?,
            tls,
            clock: *clock,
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

    pub(super) fn request(
        &self,
        member: usize,
        method: Method,
        mut target: String,
        mut headers: HeaderMap,
        upload: Option<&Upload>,
    ) -> Result<Request<RequestBody>, Error> {
        headers.entry(header::HOST).or_insert_with(|| self.pools[member].1.clone());
        // So that requests with none and with this one, which share entries, get the same answer.
        headers.entry(header::ACCEPT).or_insert(const { HeaderValue::from_static("*/*") });
        self.secrets.add_to(&mut target, &mut headers);
        match upload {
            // hyper would otherwise drop a GET's body of unknown length.
            Some(upload) if upload.size_hint().exact().is_none() => {
                headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
            }
            // A length with no body behind it would have the origin read on into the next request.
            None if let Some(length) = headers.get_mut(header::CONTENT_LENGTH) => {
                *length = HeaderValue::from_static("0");
            }
            _ => {}
        }
        let mut request =
            Request::new(upload.cloned().map_or(Either::Left(Empty::new()), Either::Right));
        *request.uri_mut() = Uri::try_from(target).map_err(|_| Error::BadTarget)?;
        (*request.method_mut(), *request.headers_mut()) = (method, headers);
        Ok(request)
    }

    /// Sends a request and waits for its response's head, which is timed from `sent`.
    pub(super) async fn exchange(
        &self,
        member: usize,
        request: Request<RequestBody>,
        upload: Option<&Upload>,
        sent: Instant,
    ) -> Result<(Response<Incoming>, Connection), Error> {
        let timeout = self.settings.timeout;
        let mut pending = pin!(self.send(&self.pools[member].0, request, sent));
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
        match result {
            Err(_) if upload.is_some_and(Upload::client_broke) => Err(Error::BrokenRequest),
            result => result,
        }
    }

    async fn send(
        &self,
        pool: &Pool,
        mut request: Request<RequestBody>,
        sent: Instant,
    ) -> Result<(Response<Incoming>, Connection), Error> {
        loop {
            let idle = pool.take_idle(self.clock.at(sent));
            let was_idle = idle.is_some();
            let mut connection = match idle {
                Some(connection) => connection,
                None => match Box::pin(pool.connect()).await {
                    Ok(connection) => connection,
                    Err(cause) if descriptors::explains(&*cause) => {
                        return Err(Error::OutOfDescriptors);
                    }
                    Err(cause) => return Err(self.failed(&*cause, Error::OriginUnreachable)),
                },
            };
            match connection.sender.try_send_request(request).await {
                Ok(response) => return Ok((response, connection)),
                Err(mut error) => match error.take_message() {
                    // The origin closed an idle connection before anything was sent on it.
                    Some(unsent) if was_idle => request = unsent,
                    _ => return Err(self.failed(&error.into_error(), Error::OriginBroke)),
                },
            }
        }
    }

    fn failed(&self, cause: &(dyn std::error::Error + 'static), error: Error) -> Error {
        let root = std::iter::successors(Some(cause), |&cause| cause.source()).last();
        tracing::debug!(origin = self.name, cause = %root.unwrap_or(cause), "a call failed");
        error
    }

    /// Fetches a list from `url`. If that is one of this origin's addresses, its limits and secrets
    /// apply.
    pub async fn download(
        &self,
        url: &Url,
    ) -> Result<impl Stream<Item = io::Result<Bytes>> + Send + Unpin + use<>, String> {
        let (mut target, mut headers, mut permit) =
            (url[..Position::AfterQuery].into(), HeaderMap::new(), None);
        if self.settings.url.iter().any(|own| own.origin() == url.origin()) {
            let admitted = async {
                self.members.check_pause(OnBehalfOf::Gateway, self.clock.now())?;
                let permit = self.admission.admit(Priority::Refresh).await?;
                self.admission.spend_quota(Priority::Refresh).await.map(|()| permit)
            };
            permit = Some(admitted.await.map_err(|error| error.to_string())?);
            self.secrets.add_to(&mut target, &mut headers);
        }
        // reqwest's errors print the URL's query.
        let cause =
            |error: reqwest::Error| format!("{:#}", anyhow::Error::new(error.without_url()));
        let client = reqwest::Client::builder()
            .tls_backend_preconfigured((*self.tls).clone())
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(self.settings.connect_timeout)
            .read_timeout(self.settings.timeout);
        let response = client.build().map_err(cause)?.get(target).headers(headers).send();
        let response = response.await.map_err(cause)?;
        if response.status() != http::StatusCode::OK {
            return Err(format!("the source answered {}", response.status()));
        }
        Ok(response.bytes_stream().map_err(move |error| {
            let _held_until_the_end = &permit;
            io::Error::other(cause(error))
        }))
    }

    pub fn close_idle_connections(&self) {
        for (pool, _) in &self.pools {
            pool.close_idle(self.clock.now());
        }
    }

    pub async fn sync_quota(&self) {
        self.admission.sync_quota().await;
    }

    /// What is left of the quota, and its limit.
    pub fn quota(&self) -> Option<(u64, u64)> {
        self.admission.quota()
    }

    pub fn calls(&self) -> u64 {
        self.calls.load(Relaxed)
    }

    pub fn in_flight(&self) -> usize {
        self.admission.in_flight()
    }

    pub fn queued(&self) -> usize {
        self.admission.queued()
    }

    pub fn members_up(&self) -> usize {
        self.members.live(self.clock.now()).count()
    }
}
