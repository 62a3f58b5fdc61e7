//! The small tables of a node that has no Redis.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use parking_lot::Mutex;

pub type Fields = BTreeMap<String, String>;

/// Each table with the moment that it expires, if it does.
#[derive(Default)]
pub struct Memory(Mutex<HashMap<String, (Fields, Option<Instant>)>>);

impl Memory {
    pub fn edit<T>(
        &self,
        table: &str,
        change: impl FnOnce(&mut Fields, &mut Option<Instant>) -> T,
    ) -> T {
        let (mut tables, now) = (self.0.lock(), Instant::now());
        tables.retain(|_, (fields, expiry)| expiry.is_none_or(|at| at > now) && !fields.is_empty());
        let (fields, expiry) = tables.entry(table.into()).or_default();
        change(fields, expiry)
    }
}
