//! The values that every other layer passes around.

mod body;
pub mod bounded;
mod budget;
pub mod descriptors;
mod envelope;
mod error;
mod event;
mod key;
mod offload;
mod outcome;
mod sightings;
pub mod time;

pub use body::{Body, BoxError, Response};
pub use budget::{Budget, Buffer, BufferPermit, SMALL_BODY, Use};
pub use envelope::{Audience, Envelope, Header, Lifetime, Meaning, Terms};
pub use error::{Error, problem};
pub use event::{Event, Stamp, Target, mark};
pub use key::{Key, KeyParts, Negotiated, Variant, Vary};
pub use offload::Offload;
pub use outcome::{CACHE_STATUS, Forward, Outcome, Reason, Tier};
pub use sightings::Sightings;

/// A small value in the form that nodes exchange.
pub fn packed(value: &impl serde::Serialize) -> Vec<u8> {
    postcard::to_extend(value, Vec::with_capacity(64)).expect("a Vec accepts any bytes")
}
