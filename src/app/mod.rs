//! One running node: its threads, reloading it and stopping it.

mod node;
mod offline;
mod process;
mod reload;

pub use node::Node;
pub use offline::{check, migrate};
pub use process::run;
