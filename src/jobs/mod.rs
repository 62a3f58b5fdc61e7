//! What the gateway does for its operator, or for itself. It all runs on the control thread.

mod explain;
mod hot_keys;
mod pin_list;
mod pins;
mod sweep;
mod unstored;
mod warm;

pub use explain::{Explanation, explain};
pub use hot_keys::{HotKey, hot_keys};
pub use pins::{Pin, Pins};
pub use sweep::sweep;
pub use warm::{MAX_WARM_URLS, Progress, WarmError, WarmJobs, WarmState};
