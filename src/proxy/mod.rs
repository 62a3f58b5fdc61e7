//! The requests that the cache has no part in: they go straight to the origin.

mod created;
mod relay;
mod websocket;
mod write;

pub use relay::relay;
pub use websocket::upgrade;
pub use write::write;
