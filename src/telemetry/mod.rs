//! Metrics, logs and traces.

mod access;
mod finished;
pub mod logs;
mod metrics;
mod observe;
mod stats;
mod traces;

pub use metrics::Metrics;
pub use observe::{Observed, Observers};
pub use stats::{RouteStats, StatsByRoute};
