//! Listeners, connections, and what happens to a request before and after the cache.

mod activity;
mod client_limit;
mod connection;
mod cors;
mod finishing;
mod gateway;
mod gathering;
mod handler;
mod head;
mod listener;
mod occupancy;
mod socket;
mod streams;
mod workers;

pub use gateway::Gateway;
pub use handler::{Handled, Handler, Peer};
pub use listener::{Listener, bind};
pub use workers::{Workers, start_thread};
