//! Reading what clients send, with stated limits and errors that name the field.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequestParts, Path};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use http_body::Body as _;
use serde::de::DeserializeOwned;

use super::problem::Problem;
use crate::policy::{fields, lines};

const MAX_BODY: usize = 128 << 20;
const MAX_HEADERS: usize = 100;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

/// A body's chunks, ending in an error if the client falls silent.
pub fn chunks(body: Body) -> impl Stream<Item = io::Result<Bytes>> + Send + Unpin + 'static {
    Box::pin(stream::unfold(body.into_data_stream(), |mut body| async move {
        let chunk = match tokio::time::timeout(BODY_TIMEOUT, body.next()).await {
            Ok(chunk) => chunk?.map_err(|_| io::Error::other("the body was cut short")),
            Err(_) => Err(io::Error::other("the body stopped arriving")),
        };
        Some((chunk, body))
    }))
}

pub async fn bytes(body: Body) -> Result<Vec<u8>, Problem> {
    let too_large =
        || Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "the body is over 128 MiB; split the call");
    if body.size_hint().lower() > MAX_BODY as u64 {
        return Err(too_large());
    }
    let (mut chunks, mut bytes) = (chunks(body), Vec::new());
    while let Some(chunk) = chunks.next().await {
        bytes.extend_from_slice(
            &chunk.map_err(|error| Problem::new(StatusCode::BAD_REQUEST, error))?,
        );
        if bytes.len() > MAX_BODY {
            return Err(too_large());
        }
    }
    Ok(bytes)
}

/// Parsing a large body would hold up the requests that share its thread.
async fn parse_aside<T: Send + 'static>(
    bytes: Vec<u8>,
    parse: impl FnOnce(&[u8]) -> Result<T, Problem> + Send + 'static,
) -> Result<T, Problem> {
    if bytes.len() < 64 * 1024 {
        return parse(&bytes);
    }
    let parsed = tokio::task::spawn_blocking(move || parse(&bytes)).await;
    parsed.map_err(|error| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, error))?
}

/// Whatever its `Content-Type`, since `curl -d` sends a wrong one.
pub async fn json<T: DeserializeOwned + Send + 'static>(body: Body) -> Result<T, Problem> {
    parse_aside(bytes(body).await?, |bytes| {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let malformed = |detail: &dyn std::fmt::Display| {
            Problem::new(
                StatusCode::BAD_REQUEST,
                format!("the body must be a JSON object: {detail}"),
            )
        };
        // serde would also take an array for a struct.
        if !bytes.trim_ascii_start().starts_with(b"{") {
            return Err(malformed(&"it does not start with {"));
        }
        let mut reader = serde_json::Deserializer::from_slice(bytes);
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

pub fn is_text(request: &HeaderMap) -> bool {
    request
        .get(header::CONTENT_TYPE)
        .is_some_and(|value| fields::is_media_type(value.as_bytes(), "text/plain"))
}

pub async fn list(body: Body, limit: usize) -> Result<Vec<String>, Problem> {
    parse_aside(bytes(body).await?, move |text| {
        lines::collect(text, limit).map_err(Problem::invalid)
    })
    .await
}

pub fn within(count: usize, limit: usize, what: &str) -> Result<(), Problem> {
    match count <= limit {
        true => Ok(()),
        false => {
            Err(Problem::invalid(format!("{count} {what} are more than the limit of {limit}")))
        }
    }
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
        within(headers.len(), MAX_HEADERS, "headers")?;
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

/// The one parameter in a call's path.
pub struct Name(pub String);

impl<S: Send + Sync> FromRequestParts<S> for Name {
    type Rejection = Problem;

    async fn from_request_parts(request: &mut Parts, state: &S) -> Result<Self, Problem> {
        let name = Path::from_request_parts(request, state).await;
        name.map(|Path(name)| Self(name)).map_err(|_| Problem::not_found("nothing has this name"))
    }
}
