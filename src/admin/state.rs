//! What every call of the admin API can reach.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use arc_swap::ArcSwap;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::config::{ConfigError, Secret};
use crate::engine::Engine;
use crate::server::Workers;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Reloaded {
    pub routes: usize,
    /// Settings that have changed, and that take effect only at a restart.
    pub needs_restart: Vec<String>,
}

pub type Reload = Box<dyn Fn() -> Result<Reloaded, ConfigError> + Send + Sync>;

pub struct Admin {
    pub engine: Arc<Engine>,
    pub workers: Arc<Workers>,
    pub token: Arc<ArcSwap<Secret>>,
    pub ready: AtomicBool,
    pub reload: Reload,
    pub started: Instant,
}

pub type Shared = State<Arc<Admin>>;
