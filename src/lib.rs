//! Levee, an HTTP read-through cache gateway.
//!
//! Modules are listed from the top layer down, and each imports only those below it.

pub mod cli;

pub mod app;

pub mod admin;
pub mod server;

pub mod engine;

pub mod jobs;
pub mod proxy;

pub mod cache;

pub mod routes;

pub mod fleet;
pub mod guard;

pub mod purge;

pub mod origin;
pub mod store;

pub mod config;
pub mod telemetry;

pub mod policy;

pub mod model;

/// Property tests run from a fixed seed, so that a failure repeats.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(9111),
        failure_persistence: None,
        cases: 512,
        ..Default::default()
    }
}
