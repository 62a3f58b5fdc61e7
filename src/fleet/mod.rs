//! This node among the others: sending purges to all of them, and applying theirs.
//!
//! A purge is a record in one log in Redis. Each node follows the log, folds it into its marks, and
//! acknowledges each record to its sender.

mod announce;
mod follower;
mod members;
mod outbox;
mod state;

pub use announce::Receipt;
pub use members::Node;
pub use state::{Fleet, MAX_EVENTS, News};
