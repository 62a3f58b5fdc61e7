//! Bloom guards: refusing ids that do not exist without asking the origin.
//!
//! A false 404 is a wrong answer. So a guard passes everything until it is loaded, only ever gains
//! ids between loads, and refuses an unknown id only when the probes for this second are used up.

mod filter;
mod judge;
mod known;
mod load;
mod probes;
mod registry;
mod seen;
mod sync;

pub use filter::{Ids, hash_id, listed_ids};
pub use judge::{Guard, GuardStatus, Passed};
pub use load::{LoadOptions, Loaded};
pub use registry::Guards;
