//! L1: the entries in this node's memory.

mod entry;
mod heat;
mod lookup;
mod pinned;
mod shortcuts;
mod store;

pub use entry::{Entry, Placing};
pub use lookup::{L1, Lookup, usability_if_valid};
