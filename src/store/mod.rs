//! What the fleet shares. This is the only module that names fred.
//!
//! Nothing here is needed to answer a request: every call has a deadline and may fail.

mod address;
mod backend;
mod entries;
mod error;
mod filters;
mod log;
mod memory;
mod migrations;
mod pipe;
mod random;
mod rates;
mod records;
mod redis;
mod script;
mod session;
mod signals;
mod tallies;

pub use backend::Store;
pub use entries::{Acquired, Address, Attempt, Commit, Lease, Stored};
pub use error::StoreError;
pub use filters::FilterMeta;
pub use log::{Cursor, Followed, Member, Record};
pub use memory::Fields;
pub use migrations::SCHEMA;
pub use random::random;
pub use rates::{FleetRate, Tally};
pub use redis::Redis;
pub use signals::{Acknowledgement, Mailbox};
