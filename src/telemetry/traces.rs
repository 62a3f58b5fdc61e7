//! One span for each sampled request, sent to a collector as OTLP over HTTP with JSON.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use http::{HeaderMap, HeaderName};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::finished::Finished;
use crate::config::{self, ConfigError};

const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
/// Spans past this are dropped, so a slow collector costs requests nothing.
const BACKLOG: usize = 4096;
const BATCH: usize = 512;
const BATCH_PAUSE: Duration = Duration::from_millis(250);
const EXPORT_TIMEOUT: Duration = Duration::from_secs(5);
const KIND_SERVER: u8 = 2;
const STATUS_ERROR: u8 = 2;

pub struct Tracer {
    sample: f64,
    spans: mpsc::Sender<Value>,
}

pub struct Span {
    trace: u128,
    id: u64,
    parent: Option<u64>,
}

/// The trace, the parent and whether it is sampled, from W3C Trace Context's header.
fn parse_parent(header: &str) -> Option<(u128, u64, bool)> {
    let mut fields = header.split('-');
    let mut hex = |digits: usize| {
        let field = fields
            .next()
            .filter(|f| f.len() == digits && f.bytes().all(|b| b.is_ascii_hexdigit()))?;
        u128::from_str_radix(field, 16).ok()
    };
    let (version, trace, parent, flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)?);
    (version != 0xff && trace != 0 && parent != 0).then_some((trace, parent as u64, flags & 1 == 1))
}

impl Tracer {
    /// The exporting thread ends when this is dropped.
    pub fn new(settings: &config::Tracing) -> Result<Self, ConfigError> {
        let key = "tracing.otlp_endpoint";
        let tls = config::client_tls(key, None)?;
        let client = reqwest::Client::builder()
            .tls_backend_preconfigured(tls)
            .no_proxy()
            .timeout(EXPORT_TIMEOUT)
            .build();
        let client = client.map_err(|error| ConfigError::at(key, error))?;
        let mut url = settings.otlp_endpoint.clone();
        if url.path() == "/" {
            url.set_path("/v1/traces");
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| ConfigError::at(key, error))?;
        let (spans, queue) = mpsc::channel(BACKLOG);
        std::thread::spawn(move || runtime.block_on(export(queue, client, url)));
        Ok(Self { sample: settings.sample, spans })
    }

    /// Follows the caller's choice of sampling, and makes this span the origin's parent.
    pub fn begin(&self, request: &mut HeaderMap) -> Option<Span> {
        let inherited =
            request.get(TRACEPARENT).and_then(|header| parse_parent(header.to_str().ok()?));
        let (trace, parent) = match inherited {
            Some((trace, parent, sampled)) => sampled.then_some((trace, Some(parent)))?,
            None => (fastrand::f64() < self.sample).then(|| (fastrand::u128(1..), None))?,
        };
        let span = Span { trace, id: fastrand::u64(1..), parent };
        request
            .insert(TRACEPARENT, format!("00-{trace:032x}-{:016x}-01", span.id).try_into().ok()?);
        Some(span)
    }

    pub(super) fn end(&self, span: &Span, finished: &Finished) {
        let Ok(place) = self.spans.try_reserve() else { return };
        let request = &finished.request;
        let nanos = |time: SystemTime| {
            time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().to_string()
        };
        let route = request.route.as_deref().unwrap_or_default();
        place.send(json!({
            "traceId": format!("{:032x}", span.trace),
            "spanId": format!("{:016x}", span.id),
            "parentSpanId": span.parent.map(|parent| format!("{parent:016x}")).unwrap_or_default(),
            "name": format!("{} {route}", request.method).trim_end(),
            "kind": KIND_SERVER,
            "startTimeUnixNano": nanos(request.began),
            "endTimeUnixNano": nanos(request.began + finished.took),
            "status": { "code": if finished.status.is_server_error() { STATUS_ERROR } else { 0 } },
            "attributes": [
                text_attribute("http.request.method", request.method.as_str()),
                text_attribute("url.path", &request.path),
                text_attribute("levee.route", route),
                text_attribute("levee.cache_status", finished.cache_status.to_str().unwrap_or_default()),
                { "key": "http.response.status_code", "value": { "intValue": finished.status.as_str() } },
            ],
        }));
    }
}

fn text_attribute(key: &str, value: &str) -> Value {
    json!({ "key": key, "value": { "stringValue": value } })
}

async fn export(mut queue: mpsc::Receiver<Value>, client: reqwest::Client, url: url::Url) {
    let (mut spans, mut was_failing) = (Vec::new(), false);
    while queue.recv_many(&mut spans, BATCH).await > 0 {
        let is_full = spans.len() == BATCH;
        let batch = json!({ "resourceSpans": [{
            "resource": { "attributes": [text_attribute("service.name", "levee")] },
            "scopeSpans": [{ "scope": { "name": "levee" }, "spans": std::mem::take(&mut spans) }],
        }]});
        let sent = client
            .post(url.clone())
            .json(&batch)
            .send()
            .await
            .and_then(reqwest::Response::error_for_status);
        let is_new_failure = !std::mem::replace(&mut was_failing, sent.is_err());
        if let (Err(error), true) = (sent, is_new_failure) {
            tracing::warn!(error = %error.without_url(), "cannot export traces");
        }
        if !is_full {
            tokio::time::sleep(BATCH_PAUSE).await;
        }
    }
}
