//! Calling origins. Every call, for whatever purpose, passes the same limits here.

mod admission;
mod body;
mod breaker;
mod dial;
mod endpoint;
mod health;
mod pool;
mod queue;
mod secrets;
mod transport;
mod upload;

pub use body::{Buffered, OriginBody};
pub use breaker::BreakerState;
pub use dial::{Dial, Io, Tcp};
pub use endpoint::{Call, Endpoint, OriginResponse};
pub use health::OnBehalfOf;
pub use queue::Priority;
pub use transport::{Origin, Surroundings};
pub use upload::Upload;
