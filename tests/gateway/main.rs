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
mod http2;
mod imports;
mod isolation;
mod limits;
mod lists;
mod negotiation;
mod origins;
mod outages;
mod privacy;
mod proxying;
mod purge_reach;
mod purges;
mod recipes;
mod reloads;
mod secrets;
mod semantics;
mod sharing;
mod streaming;
mod topologies;
mod transparency;
mod warming;
