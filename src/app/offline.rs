//! What can be done with a configuration without serving it.

use anyhow::{Context, bail};
use futures_util::FutureExt;

use crate::admin::token;
use crate::config::{Config, ConfigError};
use crate::engine::Engine;
use crate::server::Gateway;
use crate::store::{SCHEMA, Store};
use crate::telemetry::Metrics;

/// Everything that `levee serve` would refuse, short of opening a socket.
pub fn check(config: &Config) -> Result<(), ConfigError> {
    token::configured(&config.admin)?;
    Gateway::new(Engine::new(config)?, config).map(drop)
}

/// Brings Redis up to this release's schema. Gives the schema, and the steps that were needed.
pub async fn migrate(settings: &crate::config::Redis) -> anyhow::Result<(i64, usize)> {
    let store = Store::new(Some(settings), &Metrics::default())?;
    let redis = store.configured().context("Redis is not configured")?;
    tokio::select! {
        () = store.run() => bail!("the connection to Redis ended"),
        cause = redis.first_failure() => bail!("cannot connect to Redis: {cause}"),
        steps = redis.log_changed().then(|()| redis.migrate()) => Ok((SCHEMA, steps?)),
    }
}
