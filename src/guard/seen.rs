//! A sample of the ids that the origin has lately served, by which a new list is checked.
//!
//! A list of the wrong column, or of the wrong table, is well formed. Only this can tell.

use std::collections::{HashSet, VecDeque};

use parking_lot::Mutex;

use crate::model::time::{self, HOUR, Millis};
use crate::store::{Store, StoreError};

const SAMPLE: usize = 64;
const LATELY: Millis = HOUR;

#[derive(Default)]
struct Sample {
    /// With the fleet's time of each, oldest first.
    ids: VecDeque<(Millis, u64)>,
    is_published: bool,
}

pub struct Seen {
    /// Has a field for each node, since a list may be given to a node that has had no traffic.
    table: String,
    sample: Mutex<Sample>,
}

impl Seen {
    pub fn new(route: &str) -> Self {
        Self { table: format!("guard-seen:{route}"), sample: Mutex::default() }
    }

    pub fn add(&self, id: u64, now: Millis) {
        // It is only a sample, so no request waits for its turn.
        let Some(mut sample) = self.sample.try_lock() else { return };
        sample.ids.retain(|&(_, known)| known != id);
        sample.ids.push_back((now, id));
        if sample.ids.len() > SAMPLE {
            sample.ids.pop_front();
        }
        sample.is_published = false;
    }

    pub async fn publish(&self, store: &Store) -> Result<(), StoreError> {
        let json = {
            let mut sample = self.sample.lock();
            if std::mem::replace(&mut sample.is_published, true) || sample.ids.is_empty() {
                return Ok(());
            }
            serde_json::to_string(&sample.ids).expect("numbers always serialise")
        };
        // Nodes come and go, so they share a fixed number of fields.
        store.write(&self.table, &(store.node % 16).to_string(), json, time::duration(LATELY)).await
    }

    /// This node's sample and, as far as Redis can tell, the others'.
    pub async fn in_fleet(&self, store: &Store) -> HashSet<u64> {
        let published = store.read(&self.table).await.unwrap_or_default();
        let others =
            published.values().filter_map(|json| serde_json::from_str::<Vec<_>>(json).ok());
        let (own, now) = (self.sample.lock().ids.clone(), store.unix_now());
        others.flatten().chain(own).filter(|(at, _)| now - at < LATELY).map(|(_, id)| id).collect()
    }
}
