//! The origin's side of a miss: one fetch, from reading L2 to storing the response.

mod body;
mod commit;
mod input;
mod result;
mod run;
mod shared_body;
mod storability;
mod unstored;
mod upstream;

pub use body::{Growing, NotStored};
pub use input::{Fetch, FlightState, Sharing};
pub use result::{FetchResult, Source};
pub use run::Fetcher;
pub use unstored::Unstored;
pub use upstream::Upstream;
