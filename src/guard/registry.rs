//! The guards of the running configuration, and the task that keeps them current.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::RwLock;
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::judge::Guard;

const POLL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Guards {
    by_key: RwLock<HashMap<u64, Arc<Guard>>>,
    changed: Notify,
}

impl Guards {
    pub fn replace(&self, guards: impl Iterator<Item = Arc<Guard>>) {
        *self.by_key.write() = guards.map(|guard| (guard.key, guard)).collect();
        self.changed.notify_one();
    }

    fn all(&self) -> Vec<Arc<Guard>> {
        self.by_key.read().values().cloned().collect()
    }

    /// Another node has learned an id.
    pub fn learned(&self, guard: u64, id: u64) {
        if let Some(guard) = self.by_key.read().get(&guard) {
            guard.shared.known.add(&[id], guard.shared.store.unix_now());
        }
    }

    /// A filter has changed in Redis.
    pub fn look_again(&self) {
        self.changed.notify_one();
    }

    /// Events may have been missed, so Redis and this node may each lack ids that the other has.
    pub fn resync(&self) {
        for guard in self.all() {
            guard.shared.known.diverged.store(true, Relaxed);
        }
        self.changed.notify_one();
    }

    /// Keeps every guard in step with Redis and with its source for as long as it is polled.
    pub async fn run(&self) {
        // By address, since a reload makes new guards. Each task keeps its guard's address taken.
        let mut sources = HashMap::new();
        loop {
            let guards = self.all();
            let address = |guard: &Arc<Guard>| Arc::as_ptr(guard).addr();
            sources.retain(|known, _| guards.iter().any(|guard| address(guard) == *known));
            for guard in guards {
                if let Err(cause) = guard.shared.sync().await {
                    tracing::debug!(route = guard.shared.route, %cause, "cannot sync the guard");
                }
                sources.entry(address(&guard)).or_insert_with(|| {
                    let follow = async move {
                        guard.follow_source().await;
                        std::future::pending::<()>().await;
                    };
                    AbortOnDropHandle::new(tokio::spawn(follow))
                });
            }
            let _ = timeout(POLL, self.changed.notified()).await;
        }
    }
}
