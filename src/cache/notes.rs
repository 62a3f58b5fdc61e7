//! What recent fetches have taught about keys that have no entry to show for it.

use std::hash::BuildHasher;

use dashmap::DashMap;
use serde::{Deserialize, Serialize};

use super::CacheRequest;
use super::entry::Entry;
use crate::model::time::{MINUTE, Millis, SECOND};
use crate::model::{Audience, Error, Reason, Variant};
use crate::purge::{Marks, Purged};

const CAPACITY: usize = 50_000;
/// How long requests skip the queue after an unstorable reply. Each further one renews it.
pub const UNSHARED_FOR: Millis = 10 * SECOND;
const FIRST_BACK_OFF: Millis = 250;
const LONGEST_BACK_OFF: Millis = 5 * SECOND;
/// Failures further apart than this are not in a row.
pub const FAILURE_MEMORY: Millis = 30 * SECOND;
/// How long a note is kept for `explain`, while there is room.
const REMEMBERED: Millis = 10 * MINUTE;

/// Stored in Redis: add variants only at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// Requests should go to the origin side by side, since they could not share its reply.
    Unshared {
        reason: Reason,
    },
    Failed {
        error: Error,
        in_a_row: u32,
    },
}

impl Kind {
    /// How long the note governs requests.
    pub fn span(self) -> Millis {
        match self {
            Self::Unshared { .. } => UNSHARED_FOR,
            Self::Failed { in_a_row: ..2, .. } => 0,
            Self::Failed { in_a_row, .. } => {
                LONGEST_BACK_OFF.min(FIRST_BACK_OFF << (in_a_row - 2).min(8))
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Note {
    pub kind: Kind,
    /// What the request that met it needed. It says nothing about requests that need less, since
    /// the cause may have been that request's own credentials.
    pub needs: Audience,
    pub written: Millis,
    /// When its fetch began. A purge since then voids it.
    pub tick: u64,
}

impl Note {
    pub fn until(&self) -> Millis {
        self.written + self.kind.span()
    }

    pub fn concerns(&self, ask: &CacheRequest) -> bool {
        ask.caller.needs >= self.needs
    }
}

#[derive(Default)]
pub struct Notes(DashMap<u64, Note, foldhash::fast::RandomState>);

impl Notes {
    /// A hash with a secret seed will do, since a note never decides whose response a request gets.
    fn name(&self, ask: &CacheRequest, variant: Variant) -> u64 {
        self.0.hasher().hash_one((ask.key.as_bytes(), variant))
    }

    /// Whoever's request it came from.
    pub fn any(&self, ask: &CacheRequest, variant: Variant) -> Option<Note> {
        self.0.get(&self.name(ask, variant)).map(|note| *note)
    }

    fn latest(&self, ask: &CacheRequest, variant: Variant) -> Option<Note> {
        self.any(ask, variant).filter(|note| note.concerns(ask))
    }

    pub fn active(
        &self,
        ask: &CacheRequest,
        variant: Variant,
        marks: &Marks,
        now: Millis,
    ) -> Option<Note> {
        let is_void = |note: &Note| {
            note.tick != marks.tick() && marks.since(note.tick, &ask.subject(&[])) != Purged::No
        };
        self.latest(ask, variant).filter(|note| now < note.until() && !is_void(note))
    }

    pub fn failures_in_a_row(&self, ask: &CacheRequest, variant: Variant, now: Millis) -> u32 {
        match self.latest(ask, variant) {
            Some(Note { kind: Kind::Failed { in_a_row, .. }, written, .. })
                if now - written < FAILURE_MEMORY =>
            {
                in_a_row
            }
            _ => 0,
        }
    }

    /// When full, a new key goes without: its requests then queue, which is slower but right.
    pub fn write(&self, ask: &CacheRequest, variant: Variant, mut note: Note) {
        let name = self.name(ask, variant);
        if let Some(mut old) = self.0.get_mut(&name) {
            if old.kind == note.kind && note.written < old.until() && old.needs < note.needs {
                // It stands for more callers, and only they may renew it.
                note = *old;
            }
            *old = note;
        } else if self.0.len() < CAPACITY {
            self.0.insert(name, note);
        }
    }

    pub fn clear(&self, ask: &CacheRequest, variant: Variant) {
        self.0.remove_if(&self.name(ask, variant), |_, note| note.concerns(ask));
    }

    /// A new entry also settles the matter for every caller who may read it.
    pub fn clear_for(&self, entry: &Entry, ask: &CacheRequest, variant: Variant) {
        self.0.remove_if(&self.name(ask, variant), |_, note| {
            note.needs <= entry.envelope.terms.audience
        });
    }

    pub fn prune(&self, now: Millis) {
        let crowded = self.0.len() > CAPACITY / 2;
        self.0
            .retain(|_, note| now < if crowded { note.until() } else { note.written + REMEMBERED });
    }
}
