//! Deciding whether an entry has been purged.
//!
//! A purge leaves a *mark* on what it names, and an entry is valid while no mark that covers it is
//! newer than the entry. Nothing is searched for or deleted, so a purge costs the same for one
//! entry or a million. `fleet` brings the marks to every node.

mod marks;
mod trust;

pub use marks::{Marks, Moment, Purged, Subject};
pub use trust::Trust;
