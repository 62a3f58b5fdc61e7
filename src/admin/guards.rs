//! Loading guards, and adding to them.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use http::{HeaderMap, StatusCode, header};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::{Instant, sleep};
use utoipa::ToSchema;

use super::cache::{Acknowledged, PATIENCE, respond};
use super::input::{self, Name};
use super::openapi::{IdLines, Lines};
use super::problem::Problem;
use super::{Admin, Shared};
use crate::guard::{Guard, GuardStatus, hash_id};
use crate::model::Event;
use crate::policy::fields;
use crate::purge::Receipt;

const MAX_ADDED: usize = 1_000_000;
/// Ids go out in batches that each node acknowledges, so that none falls behind the log.
const ADDED_AT_ONCE: usize = 1000;
/// How long the other nodes are given to download a filter.
const DOWNLOAD_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize, ToSchema)]
pub struct GuardChange {
    /// The ids in this call.
    pub ids: u64,
    #[serde(flatten)]
    pub fleet: Acknowledged,
    #[serde(flatten)]
    pub guard: GuardStatus,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AddRequest {
    #[schema(schema_with = super::openapi::ids)]
    ids: Vec<Id>,
}

/// Given as text or as a whole number, and kept as its hash.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct Id(u64);

impl TryFrom<Value> for Id {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let as_float = || {
            value
                .as_f64()
                .filter(|n| n.fract() == 0.0 && n.abs() < i64::MAX as f64)
                .map(|n| n as i64)
        };
        let text = value
            .as_str()
            .map(String::from)
            .or_else(|| Some(value.as_i64().or_else(as_float)?.to_string()));
        text.map(|text| Self(hash_id(text.as_bytes())))
            .ok_or("an id must be text, or a whole number that fits in 64 bits")
    }
}

fn guard_of(admin: &Admin, name: &str) -> Result<Arc<Guard>, Problem> {
    let routes = admin.engine.routes();
    let route = routes
        .named(name)
        .ok_or_else(|| Problem::not_found(format!("no route is called {name:?}")))?;
    route
        .guard
        .clone()
        .ok_or_else(|| Problem::not_found("this route has no guard; add a [routes.guard] table"))
}

fn changed(admin: &Admin, guard: &Guard, ids: u64, receipt: Receipt) -> Response {
    let (status, fleet) = Acknowledged::of_lasting(receipt, admin);
    respond(status, GuardChange { ids, fleet, guard: guard.status() })
}

/// Read a guard's fill and estimated false-positive rate
#[utoipa::path(get, path = "/v1/guards/{route}", operation_id = "guard_status", params(("route" = String, Path)),
    responses((status = 200, description = "The guard on this node.", body = GuardStatus)))]
pub async fn status(State(admin): Shared, Name(route): Name) -> Result<Json<GuardStatus>, Problem> {
    Ok(Json(guard_of(&admin, &route)?.status()))
}

/// Replace a guard's ids
///
/// The list is streamed, and may be of any length. Ids that are added meanwhile are kept.
#[utoipa::path(put, path = "/v1/guards/{route}", operation_id = "load_guard", params(("route" = String, Path)),
    request_body(content = IdLines, content_type = "text/plain"),
    responses(
        (status = 200, description = "Every node has the new filter.", body = GuardChange),
        (status = 202, description = "Recorded, but a node has not answered.", body = GuardChange),
        (status = 503, description = "Not recorded. Applied here, and sent when Redis returns.", body = GuardChange),
    ),
)]
pub async fn load(
    State(admin): Shared,
    Name(route): Name,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Problem> {
    let guard = guard_of(&admin, &route)?;
    // Taken for a list, a JSON document would become one id, and every real one would be refused.
    if headers
        .get(header::CONTENT_TYPE)
        .is_some_and(|value| fields::is_media_type(value.as_bytes(), "application/json"))
    {
        return Err(Problem::new(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "send text/plain, with an id on each line",
        ));
    }
    let loaded = guard.load(input::chunks(body)).await.map_err(Problem::invalid)?;
    let fleet = &admin.engine.fleet;
    let mut receipt = fleet.announce(&[Event::Changed], PATIENCE).await;
    receipt.recorded &= loaded.shared;
    // Those who heard of it are downloading it.
    let (deadline, heard) = (Instant::now() + DOWNLOAD_PATIENCE, receipt.acknowledged);
    while receipt.recorded {
        let ready = guard.nodes_with(loaded.version).await;
        receipt.acknowledged =
            fleet.nodes().iter().filter(|node| ready.contains(&node.id)).count().min(receipt.nodes);
        if receipt.acknowledged >= heard || Instant::now() > deadline {
            break;
        }
        sleep(Duration::from_millis(10)).await;
    }
    Ok(changed(&admin, &guard, loaded.ids, receipt))
}

/// Add ids to a guard
#[utoipa::path(post, path = "/v1/guards/{route}/ids", operation_id = "add_to_guard", params(("route" = String, Path)),
    request_body(content((AddRequest = "application/json"), (Lines = "text/plain"))),
    responses(
        (status = 200, description = "Every node has the ids.", body = GuardChange),
        (status = 202, description = "Recorded, but a node has not answered.", body = GuardChange),
        (status = 503, description = "Not recorded. Applied here, and sent when Redis returns.", body = GuardChange),
    ),
)]
pub async fn add(
    State(admin): Shared,
    Name(route): Name,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Problem> {
    let guard = guard_of(&admin, &route)?;
    let ids = match input::is_text(&headers) {
        true => input::list(body, MAX_ADDED)
            .await?
            .iter()
            .map(|id| Id(hash_id(id.as_bytes())))
            .collect(),
        false => input::json::<AddRequest>(body).await?.ids,
    };
    input::within(ids.len(), MAX_ADDED, "ids")?;
    let nodes = admin.engine.fleet.nodes().len();
    let mut receipt = Receipt { recorded: true, nodes, acknowledged: nodes };
    for batch in ids.chunks(ADDED_AT_ONCE) {
        let events = guard.learn(&batch.iter().map(|id| id.0).collect::<Vec<_>>()).await;
        receipt = receipt.and(admin.engine.fleet.announce(&events, PATIENCE).await);
        tokio::task::yield_now().await;
    }
    Ok(changed(&admin, &guard, ids.len() as u64, receipt))
}
