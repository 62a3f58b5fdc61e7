//! The values that every other layer passes around.

mod body;
pub mod bounded;
mod envelope;
mod error;
mod event;
mod key;
mod outcome;
mod recent;
mod sightings;
pub mod time;

pub use body::{Body, BoxError};
pub use envelope::{Audience, Envelope, Header, Lifetime, Meaning, Terms};
pub use error::{Error, problem};
pub use event::{Event, Stamp, Target, mark};
pub use key::{Key, KeyParts, Variant, Vary, hex};
pub use outcome::{CACHE_STATUS, Forward, Outcome, Reason, Tier};
pub use recent::Recent;
pub use sightings::Sightings;

/// What the gateway sends to a client.
pub type Response = http::Response<Body>;

/// A small value in the form that nodes exchange.
pub fn packed(value: &impl serde::Serialize) -> Vec<u8> {
    postcard::to_extend(value, Vec::with_capacity(64)).expect("a Vec accepts any bytes")
}
