//! The engine: answering a request from L1, L2 or the origin.
//!
//! A request is an [`CacheRequest`]. `lookup` finds what L1 has for it, and a hit ends there. Otherwise
//! `resolve` has it wait on a `flight`, which reads L2 or takes the lease (`shared`), and lets
//! `fill` fetch and store. `rescue` covers failures, and `respond` shapes the result for the client.

mod ask;
mod entry;
mod explain;
mod fill;
mod fingerprint;
mod flight;
mod forward;
mod heads;
mod heat;
mod job;
mod keep;
mod l1;
mod lookup;
mod notes;
mod pins;
mod plan;
mod rescue;
mod resolve;
mod respond;
mod routes;
mod shared;
mod shortcuts;
mod targets;
mod tunnel;
mod upkeep;
mod warm;
mod writes;

use std::sync::Arc;

use arc_swap::ArcSwap;
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

pub use ask::{CacheRequest, Head};
pub use explain::Explanation;
pub use heat::HotKey;
pub use lookup::Lookup;
pub use pins::Pin;
pub use respond::Answer;
pub use routes::{Route, Routes};
pub use targets::{BadTarget, Selection, UrlText};
pub use warm::{MAX_WARM_URLS, Progress, Unstored, WarmError, WarmState};

use crate::config::{self, Config, ConfigError};
use crate::guard::Guards;
use crate::model::time;
use crate::origin::Buffers;
use crate::purge::{Fleet, News};
use crate::store::Store;
use crate::telemetry::Metrics;

pub struct Engine {
    pub store: Arc<Store>,
    pub fleet: Fleet,
    pub guards: Arc<Guards>,
    pub metrics: Arc<Metrics>,
    /// Work that outlives the request that began it, and that a graceful stop waits for.
    pub tasks: TaskTracker,
    routes: ArcSwap<Routes>,
    l1: l1::L1,
    flights: flight::Flights,
    notes: notes::Notes,
    hot_keys: heat::HotKeys,
    pins: Arc<pins::Pins>,
    warm_jobs: warm::Jobs,
    buffers: Arc<Buffers>,
    refreshes: Arc<Semaphore>,
    /// Bounds the threads that compress, and with them the memory that they work in.
    workers: Arc<Semaphore>,
}

impl Engine {
    /// Opens no connection and starts no task.
    pub fn new(config: &Config) -> Result<Arc<Self>, ConfigError> {
        let metrics = Arc::new(Metrics::default());
        let store = Arc::new(Store::new(config.redis.as_ref(), &metrics)?);
        let (guards, pins) = (Arc::<Guards>::default(), Arc::<pins::Pins>::default());
        let observer = {
            let (guards, pins) = (guards.clone(), pins.clone());
            move |news| match news {
                News::Learned { guard, id } => guards.learned(guard, id),
                News::Changed | News::Resync => {
                    if matches!(news, News::Resync) {
                        guards.resync()
                    } else {
                        guards.look_again()
                    }
                    pins.look_again();
                }
            }
        };
        let engine = Self {
            fleet: Fleet::new(
                store.clone(),
                time::millis(config.l1.trust_offline),
                &metrics,
                observer,
            ),
            tasks: TaskTracker::new(),
            routes: ArcSwap::default(),
            l1: l1::L1::new(config.l1.max_size.as_u64(), config.threads()),
            flights: flight::Flights::default(),
            notes: notes::Notes::default(),
            hot_keys: heat::HotKeys::new(&config.hot_keys),
            warm_jobs: warm::Jobs::default(),
            buffers: Arc::new(Buffers::new(config.limits.max_buffered.as_u64())),
            refreshes: Arc::new(Semaphore::new(config.limits.max_refreshes)),
            workers: Arc::new(Semaphore::new(config::cores())),
            store,
            guards,
            pins,
            metrics,
        };
        engine.install(engine.build_routes(config)?);
        Ok(Arc::new(engine))
    }

    /// Does `work` off the request threads if it `is_slow`. Once begun, it is carried through.
    async fn aside_if<T: Send + 'static>(
        &self,
        is_slow: bool,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        if !is_slow {
            return Some(work());
        }
        let turn = self.workers.clone().acquire_owned().await;
        tokio::task::spawn_blocking(move || (work(), turn).0).await.ok()
    }

    pub fn routes(&self) -> Arc<Routes> {
        self.routes.load_full()
    }

    /// Puts routes from [`Self::build_routes`] into service.
    pub fn install(&self, routes: Arc<Routes>) {
        self.guards.replace(routes.all().iter().filter_map(|route| route.guard.clone()));
        self.routes.store(routes);
        self.set_timers();
    }
}
