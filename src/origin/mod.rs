//! Calling origins. Every call, for whatever purpose, passes the same limits here.

mod aliases;
mod body;
mod breaker;
mod buffers;
mod endpoint;
mod limits;
mod members;
mod pools;
mod queue;
mod transport;
mod upload;

pub use body::{OriginBody, Step};
pub use breaker::BreakerState;
pub use buffers::{Buffers, Room};
pub use endpoint::{Call, Endpoint, Reply};
pub use queue::Priority;
pub use transport::Origin;
pub use upload::Upload;
