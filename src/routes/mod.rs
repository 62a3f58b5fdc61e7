//! The configured routes, and what they make of the things that people ask to purge.

mod fingerprint;
mod table;
mod targets;

pub use table::{CurrentRoutes, Route, Routes};
pub use targets::{BadTarget, Selection, UrlText};
