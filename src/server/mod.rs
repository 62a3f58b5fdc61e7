//! Listeners, connections, and what happens to a request before and after the cache.

mod activity;
mod client_limit;
mod connection;
mod cors;
mod finishing;
mod gateway;
mod gathering;
mod head;
mod listener;
mod socket;
mod workers;

pub use connection::{Handled, Handler, Peer};
pub use gateway::Gateway;
pub use listener::{Listener, bind};
pub use workers::Workers;
