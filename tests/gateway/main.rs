//! End-to-end tests: real sockets and real Redis, all started by the test on loopback.

mod support;

mod admin;
mod chaos;
mod codings;
mod commands;
mod connections;
mod expiry;
mod failures;
mod fleet;
mod formats;
mod guards;
mod history;
mod hot_keys;
mod limits;
mod lists;
mod origins;
mod outages;
mod privacy;
mod proxying;
mod purges;
mod recipes;
mod reloads;
mod semantics;
mod streaming;
mod topologies;
mod warming;
