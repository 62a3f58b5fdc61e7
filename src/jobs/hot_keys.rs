//! Listing the keys that are hot on this node.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::cache::Cache;
use crate::routes::Routes;

#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct HotKey {
    pub route: String,
    /// Empty if every host shares the entry.
    pub host: String,
    pub url: String,
    /// Requests a second on this node.
    pub rate: f64,
    /// Requests that had to wait for the origin.
    pub misses: u64,
    /// Those of the misses that waited on another request's fetch.
    pub waiters: u64,
}

/// Hottest first.
pub fn hot_keys(cache: &Cache, routes: &Routes) -> Vec<HotKey> {
    let names: HashMap<_, _> =
        routes.all().iter().map(|route| (route.mark, &route.settings.name)).collect();
    let describe = |key: bytes::Bytes| {
        let slot = cache.l1.store.get(&key)?;
        let subject = slot.entries()[0].subject();
        let sum =
            |index: usize| slot.entries().iter().map(|it| it.hit_rate.counts()[index]).sum::<u64>();
        Some(HotKey {
            route: (*names.get(&subject.route)?).clone(),
            host: subject.key.host().into(),
            url: subject.key.url.into(),
            rate: (sum(0) as f64 / 6.0).round() / 10.0,
            misses: sum(1),
            waiters: sum(2),
        })
    };
    let mut hot: Vec<_> = cache.l1.hot_keys.keys().into_iter().filter_map(describe).collect();
    hot.sort_by(|a, b| b.rate.total_cmp(&a.rate));
    hot
}
