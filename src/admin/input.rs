//! Reading what clients send, with stated limits and errors that name the field.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read};
use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequestParts, Path};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use http_body::Body as _;
use http_body_util::{LengthLimitError, Limited};
use serde::de::DeserializeOwned;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::problem::Problem;
use crate::policy::fields;
use crate::policy::lists::{self, Items};

/// For a call that takes up to a million items.
pub const LARGE_BODY: usize = 128 << 20;
/// For any other.
pub const SMALL_BODY: usize = 16 << 20;
/// A body up to this size is parsed quicker than another thread could be woken for it.
const PARSED_INLINE: u64 = 64 * 1024;
pub const MAX_HEADERS: usize = 100;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

/// A body's chunks, ending in an error if the client falls silent.
pub fn chunks(body: Body) -> impl Stream<Item = io::Result<Bytes>> + Send + Unpin + 'static {
    Box::pin(stream::unfold(body.into_data_stream(), |mut body| async move {
        let chunk = match tokio::time::timeout(BODY_TIMEOUT, body.next()).await {
            Ok(chunk) => {
                chunk?.map_err(|error| match error.into_inner().is::<LengthLimitError>() {
                    true => io::ErrorKind::FileTooLarge.into(),
                    false => io::Error::other("the body was cut short"),
                })
            }
            Err(_) => Err(io::Error::other("the body stopped arriving")),
        };
        Some((chunk, body))
    }))
}

/// Reads a refused body in the background, since a client that is still sending would lose the
/// answer if the connection closed.
fn discard(body: Body) {
    let mut body = StreamReader::new(chunks(Body::new(Limited::new(body, 2 * LARGE_BODY))));
    tokio::spawn(async move { tokio::io::copy_buf(&mut body, &mut tokio::io::sink()).await });
}

/// Remembers why a body could not be read, which a parser would report as its own error.
struct Remembering<R> {
    body: R,
    failure: Option<io::Error>,
}

impl<R: Read> Read for Remembering<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.body.read(buffer).map_err(|error| self.failure.insert(error).kind().into())
    }
}

/// Parses a body of at most `limit` bytes as it arrives, so that one with too many items is refused
/// before the rest of it takes any memory.
async fn parse<T: Send + 'static>(
    body: Body,
    limit: usize,
    parse: impl FnOnce(&mut dyn Read) -> Result<T, Problem> + Send + 'static,
) -> Result<T, Problem> {
    let unreadable = move |error: io::Error| match error.kind() {
        io::ErrorKind::FileTooLarge => {
            let detail = format!("the body is over {} MiB; split the call", limit >> 20);
            Problem::new(StatusCode::PAYLOAD_TOO_LARGE, detail)
        }
        _ => Problem::new(StatusCode::BAD_REQUEST, error),
    };
    let size = body.size_hint();
    if size.lower() > limit as u64 {
        discard(body);
        return Err(unreadable(io::ErrorKind::FileTooLarge.into()));
    }
    let mut body = StreamReader::new(chunks(Body::new(Limited::new(body, limit))));
    if size.upper().is_some_and(|size| size <= PARSED_INLINE) {
        let mut bytes = Vec::new();
        tokio::io::copy_buf(&mut body, &mut bytes).await.map_err(unreadable)?;
        return parse(&mut &bytes[..]);
    }
    let mut body = Remembering { body: SyncIoBridge::new(body), failure: None };
    let parsed = tokio::task::spawn_blocking(move || {
        let parsed = parse(&mut body);
        if let Some(failure) = body.failure {
            return Err(unreadable(failure));
        }
        let _ = io::copy(&mut body, &mut io::sink());
        parsed
    });
    parsed.await.map_err(|error| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, error))?
}

/// Whatever its `Content-Type`, since `curl -d` sends a wrong one.
pub async fn json<T: DeserializeOwned + Send + 'static>(
    body: Body,
    limit: usize,
) -> Result<T, Problem> {
    parse(body, limit, |body| {
        let malformed = |detail: &dyn std::fmt::Display| {
            Problem::new(
                StatusCode::BAD_REQUEST,
                format!("the body must be a JSON object: {detail}"),
            )
        };
        let mut body = BufReader::new(body);
        // serde would take an array for a struct, and no byte-order mark.
        let mut lead = Vec::new();
        let _ = body.by_ref().take(PARSED_INLINE).read_until(b'{', &mut lead);
        if lead.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&lead).trim_ascii_start() != b"{" {
            return Err(malformed(&"it does not start with {"));
        }
        let mut reader = serde_json::Deserializer::from_reader(BufReader::new(b"{".chain(body)));
        let value = serde_path_to_error::deserialize(&mut reader).map_err(|error| {
            match error.inner().is_data() {
                true => Problem::invalid(error),
                false => malformed(error.inner()),
            }
        })?;
        reader.end().map(|()| value).map_err(|error| malformed(&error))
    })
    .await
}

/// Whether a body is a list in text, CSV or XML, and not JSON.
pub fn is_list(request: &HeaderMap) -> bool {
    request.get(header::CONTENT_TYPE).is_some_and(|value| {
        ["text/plain", "text/csv", "text/xml", "application/xml"]
            .iter()
            .any(|expected| fields::is_media_type(value.as_bytes(), expected))
    })
}

pub async fn list(
    body: Body,
    items: Items,
    column: Option<String>,
    limit: usize,
) -> Result<Vec<String>, Problem> {
    parse(body, LARGE_BODY, move |text| {
        lists::collect(text, items, column.as_deref(), limit).map_err(Problem::invalid)
    })
    .await
}

/// Errors name a header and never its value, which may be a credential.
pub fn headers<'a>(
    pairs: impl IntoIterator<Item = (&'a str, &'a str)>,
) -> Result<HeaderMap, Problem> {
    let mut headers = HeaderMap::new();
    for (name, value) in pairs {
        let name: HeaderName =
            name.parse().map_err(|_| Problem::invalid("a header's name is not valid"))?;
        let invalid = |_| Problem::invalid(format!("the value of {name} is not valid"));
        let value =
            HeaderValue::from_bytes(value.trim_matches([' ', '\t']).as_bytes()).map_err(invalid)?;
        headers.append(name, value);
        if headers.len() > MAX_HEADERS {
            return Err(Problem::invalid(format!("there are over {MAX_HEADERS} headers")));
        }
    }
    Ok(headers)
}

/// Each parameter's values. One that is not `allowed` is an error.
pub fn query(uri: &http::Uri, allowed: &[&str]) -> Result<BTreeMap<String, Vec<String>>, Problem> {
    let mut parameters = BTreeMap::<_, Vec<_>>::new();
    for (name, value) in url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()) {
        if !allowed.contains(&&*name) {
            return Err(Problem::invalid(format!(
                "unknown parameter {name:?}; percent-encode the URL's own query"
            )));
        }
        parameters.entry(name.into_owned()).or_default().push(value.into_owned());
    }
    Ok(parameters)
}

/// The last value of a parameter from [`query`].
pub fn last(query: &BTreeMap<String, Vec<String>>, name: &str) -> Option<String> {
    query.get(name)?.last().cloned()
}

/// The one parameter in a call's path.
pub struct Name(pub String);

impl<S: Send + Sync> FromRequestParts<S> for Name {
    type Rejection = Problem;

    async fn from_request_parts(request: &mut Parts, state: &S) -> Result<Self, Problem> {
        let name = Path::from_request_parts(request, state).await;
        name.map(|Path(name)| Self(name)).map_err(|_| Problem::not_found("nothing has this name"))
    }
}
