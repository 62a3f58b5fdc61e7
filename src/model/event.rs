//! What one node tells the whole fleet through the log, and positions in that log.

use serde::{Deserialize, Serialize};

/// The position in the fleet's log that a node had applied when a fetch began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    /// Names one unbroken run of the log. Zero until the node has joined one.
    pub epoch: u64,
    pub position: u64,
}

/// Stored in Redis: add variants only at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Event {
    Purge {
        target: Target,
        soft: bool,
    },
    /// An id now exists. Both fields are hashes.
    Learn {
        guard: u64,
        id: u64,
    },
    /// The pins or a guard changed in Redis, and nodes should read them again.
    Changed,
}

/// What a purge covers, as a hash. A collision can only purge too much.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Target {
    /// One URL. `slot` names the generation that all of its entries share in Redis.
    Url { slot: u64, mark: u64 },
    /// A prefix, a tag, a group, a route or everything.
    Wide(u64),
}

impl Target {
    /// `url` is in its purge form. `site` narrows the purge to one host's entries.
    pub fn url(site: Option<&str>, url: &str) -> Self {
        let slot = mark::url(url);
        Self::Url { slot, mark: site.map_or(slot, |site| mark::on_site(slot, site)) }
    }

    pub fn prefix(site: Option<&str>, path: &str) -> Self {
        let anywhere = mark::prefix(path);
        Self::Wide(site.map_or(anywhere, |site| mark::on_site(anywhere, site)))
    }

    pub fn tag(tag: &[u8]) -> Self {
        Self::Wide(mark::tag(tag))
    }

    /// A tag among the entries of one origin, which is what an origin's own purge may reach.
    pub fn group(origin: &str, site: Option<&str>, tag: &[u8]) -> Self {
        let anywhere = mark::group(mark::origin(origin), tag);
        Self::Wide(site.map_or(anywhere, |site| mark::on_site(anywhere, site)))
    }

    pub fn route(name: &str) -> Self {
        Self::Wide(mark::route(name))
    }

    pub const fn everything() -> Self {
        Self::Wide(mark::EVERYTHING)
    }
}

/// The hashes under which purges are recorded. They are part of the stored format.
pub mod mark {
    use xxhash_rust::xxh3::xxh3_64_with_seed as hash;

    pub const EVERYTHING: u64 = 0;

    pub fn url(url: &str) -> u64 {
        hash(url.as_bytes(), 1)
    }

    /// A trailing slash makes no difference to a prefix.
    pub fn prefix(path: &str) -> u64 {
        hash(path.trim_end_matches('/').as_bytes(), 2)
    }

    pub fn tag(tag: &[u8]) -> u64 {
        hash(tag, 3)
    }

    pub fn route(name: &str) -> u64 {
        hash(name.as_bytes(), 4)
    }

    pub fn origin(name: &str) -> u64 {
        hash(name.as_bytes(), 5)
    }

    pub fn group(origin: u64, tag: &[u8]) -> u64 {
        hash(tag, origin)
    }

    pub fn on_site(mark: u64, site: &str) -> u64 {
        hash(site.as_bytes(), mark)
    }
}
