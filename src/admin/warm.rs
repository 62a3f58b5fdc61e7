//! Warm jobs.

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use http::{HeaderMap, StatusCode, Uri, header};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::input::{self, MAX_HEADERS, Name};
use super::problem::Problem;
use super::schemas::{ColumnParameter, Lines, header_table};
use super::state::Shared;
use crate::jobs::{MAX_WARM_URLS, Progress, WarmError};
use crate::model::bounded;
use crate::policy::lists::Items;

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct WarmRequest {
    /// One that is not valid fails alone, and is listed with its reason.
    #[schema(max_items = 1_000_000, example = json!(["/users/1", "/users/2"]))]
    #[serde(deserialize_with = "bounded::list::<MAX_WARM_URLS, _, _>")]
    urls: Vec<String>,
    #[serde(default, deserialize_with = "bounded::pairs::<MAX_HEADERS, _>")]
    #[schema(schema_with = header_table)]
    headers: Vec<(String, String)>,
    /// Fetch even what is fresh in the cache.
    #[serde(default)]
    refresh: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct WarmStarted {
    pub id: String,
}

impl From<WarmError> for Problem {
    fn from(error: WarmError) -> Self {
        let status = match error {
            WarmError::Busy => StatusCode::TOO_MANY_REQUESTS,
            WarmError::Ended => StatusCode::CONFLICT,
            WarmError::NoSuchJob => StatusCode::NOT_FOUND,
            WarmError::Store(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self::new(status, error)
    }
}

/// Start to fetch a list of URLs into the cache
#[utoipa::path(post, path = "/v1/warm", operation_id = "warm", params(ColumnParameter),
    request_body(content((WarmRequest = "application/json"), (Lines = "text/plain"))),
    responses(
        (status = 202, description = "The job has started.", body = WarmStarted),
        (status = 429, description = "This node is running too many jobs.", body = Problem, content_type = "application/problem+json"),
    ),
)]
pub async fn start(
    State(admin): Shared,
    uri: Uri,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Problem> {
    let column = input::last(&input::query(&uri, &["column"])?, "column");
    let request = match input::is_list(&headers) {
        true => WarmRequest {
            urls: input::list(body, Items::Urls, column, MAX_WARM_URLS).await?,
            ..WarmRequest::default()
        },
        false => input::json(body, input::LARGE_BODY).await?,
    };
    let headers = input::headers(
        request.headers.iter().map(|(name, value)| (name.as_str(), value.as_str())),
    )?;
    let id = admin.engine.warm_jobs.start(request.urls, headers, request.refresh).await?;
    Ok((
        StatusCode::ACCEPTED,
        [(header::LOCATION, format!("/v1/warm/{id}"))],
        Json(WarmStarted { id }),
    )
        .into_response())
}

/// Read a warm job's progress, from any node
#[utoipa::path(get, path = "/v1/warm/{id}", operation_id = "warm_progress", params(("id" = String, Path)), responses(
    (status = 200, description = "The progress so far.", body = Progress),
    (status = 503, description = "The job is not on this node, and Redis is down.", body = Problem, content_type = "application/problem+json"),
))]
pub async fn progress(State(admin): Shared, Name(id): Name) -> Result<Json<Progress>, Problem> {
    Ok(Json(admin.engine.warm_jobs.progress(&id).await?))
}

/// Cancel a warm job, from any node
#[utoipa::path(delete, path = "/v1/warm/{id}", operation_id = "cancel_warm", params(("id" = String, Path)), responses(
    (status = 200, description = "The progress at which it stopped.", body = Progress),
    (status = 409, description = "The job has ended already.", body = Problem, content_type = "application/problem+json"),
    (status = 503, description = "The job is not on this node, and Redis is down.", body = Problem, content_type = "application/problem+json"),
))]
pub async fn cancel(State(admin): Shared, Name(id): Name) -> Result<Json<Progress>, Problem> {
    Ok(Json(admin.engine.warm_jobs.cancel(&id).await?))
}
