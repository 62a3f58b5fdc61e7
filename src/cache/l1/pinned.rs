//! The keys whose entries never expire. `jobs::pins` keeps them current.

use std::collections::HashMap;
use std::sync::Arc;

use arc_swap::ArcSwap;

use crate::cache::request::CacheRequest;

/// Each key with the request that refreshes it.
#[derive(Default)]
pub struct PinnedKeys(ArcSwap<HashMap<Vec<u8>, Arc<CacheRequest>>>);

impl PinnedKeys {
    pub fn replace(&self, requests: impl Iterator<Item = Arc<CacheRequest>>) {
        let by_key = requests.map(|request| (request.key.as_bytes().to_vec(), request));
        self.0.store(Arc::new(by_key.collect()));
    }

    pub fn request_for(&self, key: &[u8]) -> Option<Arc<CacheRequest>> {
        self.0.load().get(key).cloned()
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        self.0.load().contains_key(key)
    }
}
