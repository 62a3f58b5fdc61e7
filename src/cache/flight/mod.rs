//! The client's side of a miss: sharing one fetch, a *flight*, among the requests that want it.

mod coalescer;
pub mod markers;
mod sharing;
mod waiter;

pub use waiter::Flights;
