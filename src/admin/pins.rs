//! Pins.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use http::Uri;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::cache::{Acknowledged, respond};
use super::input;
use super::problem::Problem;
use super::state::{Admin, Shared};
use crate::config::parse_duration;
use crate::jobs::Pin;
use crate::routes::UrlText;

/// At least daily, since Redis keeps a pinned entry for only two days.
const EVERY: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(100)..=Duration::from_hours(24);

#[derive(Serialize, Deserialize, ToSchema)]
pub struct PinList {
    pub pins: Vec<Pin>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PinRequest {
    #[schema(value_type = UrlText)]
    url: String,
    #[serde(default = "a_minute")]
    #[schema(schema_with = super::schemas::interval)]
    every: Interval,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "every must be a duration such as \"30s\", or a number of seconds")]
enum Interval {
    Seconds(f64),
    Text(String),
}

fn a_minute() -> Interval {
    Interval::Seconds(60.0)
}

/// List the pinned URLs
#[utoipa::path(get, path = "/v1/pins", operation_id = "list_pins", responses((status = 200, description = "The pins.", body = PinList)))]
pub async fn list(State(admin): Shared) -> Json<PinList> {
    admin.engine.pins.load().await;
    Json(PinList { pins: admin.engine.pins.describe() })
}

/// Pin a URL: it never expires, and one node refreshes it on a timer
#[utoipa::path(put, path = "/v1/pins", request_body = PinRequest, responses(
    (status = 200, description = "Pinned.", body = Acknowledged),
    (status = 202, description = "Recorded, but a node has not answered.", body = Acknowledged),
    (status = 503, description = "Not recorded. Applied here, and sent when Redis returns.", body = Acknowledged),
))]
pub async fn pin(State(admin): Shared, body: Body) -> Result<Response, Problem> {
    let (url, every) = read(body).await?;
    change(&admin, &url, Some(every)).await
}

/// Unpin a URL: its entry goes back to its usual lifetime
///
/// The URL may be in the body, as for pinning, or in a `url` parameter.
#[utoipa::path(delete, path = "/v1/pins", request_body = PinRequest, responses(
    (status = 200, description = "Unpinned.", body = Acknowledged),
    (status = 202, description = "Recorded, but a node has not answered.", body = Acknowledged),
    (status = 503, description = "Not recorded. Applied here, and sent when Redis returns.", body = Acknowledged),
))]
pub async fn unpin(State(admin): Shared, uri: Uri, body: Body) -> Result<Response, Problem> {
    let url = match input::last(&input::query(&uri, &["url"])?, "url") {
        Some(url) => url,
        None => read(body).await?.0,
    };
    change(&admin, &url, None).await
}

async fn read(body: Body) -> Result<(String, Duration), Problem> {
    let PinRequest { url, every } = input::json(body, input::SMALL_BODY).await?;
    let every = match every {
        Interval::Seconds(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Interval::Text(text) => parse_duration(&text),
    };
    let every = every.filter(|every| EVERY.contains(every));
    Ok((
        url,
        every.ok_or(Problem::invalid(
            "every must be a duration from 100ms to 1 day, such as \"30s\"",
        ))?,
    ))
}

async fn change(admin: &Admin, url: &str, every: Option<Duration>) -> Result<Response, Problem> {
    let (status, answer) =
        Acknowledged::of_lasting(admin.engine.pins.set(url, every).await?, admin);
    Ok(respond(status, answer))
}
