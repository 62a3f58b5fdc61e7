//! The values that every other layer passes around.

mod body;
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
