//! Keeping each guard's filter the same here and in Redis.
//!
//! The later version wins, and two copies of one version are merged. So any node can put back what
//! Redis has lost, and several can do it at once.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::filter::Filter;
use super::known::Known;
use super::seen::Seen;
use crate::store::{Redis, Store, StoreError};

/// More ids than this are cheaper to share by merging whole filters.
const SHARED_ONE_BY_ONE: usize = 1000;
const REPORTS_KEPT: Duration = Duration::from_mins(5);

/// What a guard knows. It outlives a reload.
pub struct SharedFilter {
    pub route: String,
    pub known: Known,
    pub seen: Seen,
    pub store: Arc<Store>,
}

impl SharedFilter {
    pub fn new(route: &str, store: Arc<Store>) -> Self {
        Self { route: route.into(), known: Known::default(), seen: Seen::new(route), store }
    }

    pub async fn share(&self, ids: &[u64]) {
        let (Some(filter), [_, ..]) = (self.known.filter.load_full(), ids) else { return };
        let shared = match self.store.online() {
            Some(redis) if ids.len() <= SHARED_ONE_BY_ONE => {
                let bits: Vec<u64> = ids.iter().flat_map(|&id| filter.bits_of(id)).collect();
                redis.set_filter_bits(&self.route, filter.meta.version, bits.into_iter()).await
            }
            _ => Ok(false),
        };
        self.known.diverged.fetch_or(!shared.unwrap_or(false), Relaxed);
    }

    pub async fn sync(&self) -> Result<(), StoreError> {
        let Some(redis) = self.store.configured() else { return Ok(()) };
        let _syncing = self.known.syncing.lock().await;
        if !redis.is_online() {
            return Err(StoreError::Offline);
        }
        let diverged = self.known.diverged.swap(false, Relaxed);
        let synced = self.reconcile(redis, diverged).await;
        self.known.diverged.fetch_or(diverged && synced.is_err(), Relaxed);
        synced?;
        let version = self.known.version();
        if self.known.reported.load(Relaxed) != version {
            let node = self.store.node.to_string();
            self.store.write(&self.reports(), &node, version.to_string(), REPORTS_KEPT).await?;
            self.known.reported.store(version, Relaxed);
        }
        self.seen.publish(&self.store).await
    }

    async fn reconcile(&self, redis: &Redis, diverged: bool) -> Result<(), StoreError> {
        let theirs = redis.filter_meta(&self.route).await?;
        let ours = self.known.filter.load_full();
        if let Some(meta) = theirs.filter(|meta| meta.version > self.known.version()) {
            let filter = Arc::new(Filter::empty(meta));
            redis
                .download_filter(&self.route, meta, |at, piece| _ = filter.merge(at, piece))
                .await?;
            self.share(&self.known.install(filter)).await;
            return Ok(());
        }
        let Some(ours) = ours else { return Ok(()) };
        let mut redis_lacks = theirs != Some(ours.meta);
        if diverged && !redis_lacks {
            let merge = |at, piece: &[u8]| redis_lacks |= ours.merge(at, piece);
            redis.download_filter(&self.route, ours.meta, merge).await?;
        }
        if redis_lacks {
            let started = self.store.unix_now();
            redis.upload_filter(&self.route, ours.meta, |range| ours.bytes(range)).await?;
            if theirs != Some(ours.meta) {
                // An id that was added during the upload may belong to a piece that had been sent already.
                self.share(&self.known.added_since(started)).await;
            }
        }
        Ok(())
    }

    fn reports(&self) -> String {
        format!("guard:{}", self.route)
    }

    /// The nodes that have `version` or a later one.
    pub async fn nodes_with(&self, version: i64) -> Vec<u64> {
        let reports = self.store.read(&self.reports()).await.unwrap_or_default();
        let current =
            reports.iter().filter(|(_, has)| has.parse().is_ok_and(|has: i64| has >= version));
        current.filter_map(|(node, _)| node.parse().ok()).chain([self.store.node]).collect()
    }
}
