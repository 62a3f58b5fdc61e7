//! Numbered steps of the Redis keyspace.
//!
//! A step runs in one script with the check and the raising of the version. Redis runs scripts one
//! at a time, which is the lock: of several nodes that start at once, exactly one applies it.

use std::sync::LazyLock;

use super::redis::Patience::Patient;
use super::script::{Script, args};
use super::{Redis, StoreError};

const STEPS: [&str; 1] = [include_str!("../../migrations/0001_baseline.lua")];

/// The schema that this release reads and writes.
pub const SCHEMA: i64 = STEPS.len() as i64;

static SCRIPTS: LazyLock<[Script; STEPS.len()]> = LazyLock::new(|| {
    STEPS.map(|step| {
        Script::new(&format!(
            "local found = tonumber(heal('HGET', KEYS[1], 'version')) or 0\n\
             if found >= tonumber(ARGV[1]) then return {{ found }} end\n\
             -- A removal, even of nothing, lets the writes after it through a full Redis.\n\
             redis.call('HDEL', KEYS[1], '')\n\
             do\n{step}\nend\n\
             redis.call('HSET', KEYS[1], 'version', ARGV[1])\n\
             return {{ found }}"
        ))
    })
});

impl Redis {
    /// Brings the keyspace up to [`SCHEMA`], and gives the number of steps that this call applied.
    pub async fn migrate(&self) -> Result<usize, StoreError> {
        let mut applied = 0;
        for (number, script) in (1i64..).zip(&*SCRIPTS) {
            let keys = std::slice::from_ref(&self.fleet_keys.schema);
            let found = self.run(script, keys, args![number], Patient).await?.number()?;
            if found > SCHEMA {
                return Err(StoreError::NewerSchema { found, known: SCHEMA });
            }
            applied += usize::from(found < number);
        }
        Ok(applied)
    }
}
