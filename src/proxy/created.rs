//! Finding a new thing's id in the body of a 201, since many APIs send no `Location`.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use crate::cache::CacheRequest;
use crate::config::GuardId;
use crate::guard::{Guard, Ids, hash_id};
use crate::model::SMALL_BODY;
use crate::origin::{Buffered, OriginResponse};
use crate::policy::coding::Coding;
use crate::policy::url;
use crate::routes::{Route, Routes};

/// The write's answer waits for its body, which has nearly always come with its head.
const PATIENCE: Duration = Duration::from_secs(1);
const USUAL_FIELDS: [&str; 5] = ["id", "_id", "pk", "uuid", "slug"];

/// The ids for each guard of the collection that `request` wrote to. A wrong guess only lets one
/// more id pass. The body stays in `response`.
pub async fn ids_in_body(
    routes: &Routes,
    request: &CacheRequest,
    response: &mut OriginResponse,
) -> Vec<(Arc<Guard>, Ids)> {
    let path = url::normal_path(url::split(request.url()).0);
    let is_of_collection = |route: &&Arc<Route>| {
        route.settings.origin == request.route.settings.origin
            && collection_of(route) == Some(last_segment(&path))
    };
    let guards: Vec<_> = routes
        .all()
        .iter()
        .filter(is_of_collection)
        .filter_map(|route| route.guard.clone())
        .collect();
    if guards.is_empty() {
        return Vec::new();
    }
    let Some(created) = read_json(response).await else { return Vec::new() };
    let ids = |guard: &Guard| {
        let (GuardId::Parameter(name) | GuardId::Query(name)) = &guard.id;
        // The thing may be wrapped, as in `{"data": {…}}` or `{"user": {…}}`.
        let objects = std::iter::once(&created)
            .chain(created.as_object().into_iter().flat_map(|it| it.values()));
        let fields = objects.flat_map(|object| {
            USUAL_FIELDS.into_iter().chain([name.as_str()]).filter_map(|field| object.get(field))
        });
        let mut ids: Ids = fields.filter_map(id_text).map(|id| hash_id(id.as_bytes())).collect();
        ids.sort_unstable();
        ids.dedup();
        ids
    };
    guards.iter().map(|guard| (guard.clone(), ids(guard))).collect()
}

fn last_segment(path: &str) -> &str {
    let last = path.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    last.strip_suffix(".json").unwrap_or(last)
}

/// `items` for a guard on `/api/items/{id}`, and for one on `/api/items?sku=`.
fn collection_of(route: &Route) -> Option<&str> {
    let path = route.settings.path.as_str();
    Some(last_segment(match &route.guard.as_ref()?.id {
        GuardId::Parameter(name) => {
            path[..path.find(&format!("{name}}}"))?].trim_end_matches(['{', '*'])
        }
        GuardId::Query(_) => path,
    }))
}

async fn read_json(response: &mut OriginResponse) -> Option<Value> {
    let coding = Coding::of(&response.head.headers)?;
    let read = tokio::time::timeout(PATIENCE, response.body.buffer(SMALL_BODY)).await;
    if !matches!(read, Ok(Ok(Buffered::Complete))) {
        return None;
    }
    serde_json::from_slice(&coding.decode(response.body.buffered(), 4 * SMALL_BODY)?).ok()
}

fn id_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}
