//! Choosing among an origin's addresses, and staying away from those that are dead or have asked
//! for a pause.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::model::Error;
use crate::model::time::{self, LONG_AGO, Millis, SECOND};

const SKIPPED_FOR: Millis = 3 * SECOND;

/// This many different URLs or callers in a row, each refused with `Retry-After`, speak for the whole origin.
const URLS_TO_PAUSE: usize = 3;

/// Whom the origin sees as the caller, which decides whom its 429 concerns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnBehalfOf {
    /// The gateway signs in with its own secret.
    Gateway,
    /// A read with no credentials. The origin may be limiting one visitor's address, or ours.
    Visitor,
    Caller,
}

/// The URLs, or the callers if they have credentials, that have been refused since the last one that was not.
#[derive(Default)]
struct Refusals {
    urls: Mutex<Vec<u64>>,
    /// Spares every other call the lock.
    is_running: AtomicBool,
}

impl Refusals {
    /// Gives true if there are enough to pause for.
    fn add(&self, url: u64) -> bool {
        let mut urls = self.urls.lock();
        if urls.len() < URLS_TO_PAUSE && !urls.contains(&url) {
            urls.push(url);
        }
        self.is_running.store(true, Relaxed);
        urls.len() == URLS_TO_PAUSE
    }

    fn end(&self) {
        if self.is_running.load(Relaxed) {
            self.is_running.store(false, Relaxed);
            self.urls.lock().clear();
        }
    }
}

struct MemberHealth {
    unavailable: Refusals,
    dead_until: AtomicI64,
    paused_until: AtomicI64,
}

pub struct Members {
    members: Box<[MemberHealth]>,
    turn: AtomicUsize,
    too_many: Refusals,
    /// After 429s. It holds back no call that is made for a caller with credentials of their own.
    throttled_until: AtomicI64,
}

impl Members {
    pub fn new(count: usize) -> Self {
        let member = |_| MemberHealth {
            unavailable: Refusals::default(),
            dead_until: LONG_AGO.into(),
            paused_until: LONG_AGO.into(),
        };
        Self {
            members: (0..count).map(member).collect(),
            turn: fastrand::usize(..count).into(),
            too_many: Refusals::default(),
            throttled_until: LONG_AGO.into(),
        }
    }

    /// Refuses a call that no member wants now.
    pub fn check_pause(&self, behalf: OnBehalfOf, now: Millis) -> Result<(), Error> {
        let paused = self.members.iter().map(|member| member.paused_until.load(Relaxed)).min();
        let until =
            paused.max((behalf != OnBehalfOf::Caller).then(|| self.throttled_until.load(Relaxed)));
        match until.filter(|&until| until > now) {
            Some(until) => {
                Err(Error::OriginPaused { retry_after: time::retry_seconds(until - now) })
            }
            None => Ok(()),
        }
    }

    /// The next live member in turn. If all seem dead, one is tried anyway.
    pub fn choose(&self, now: Millis) -> usize {
        if self.members.len() == 1 {
            return 0;
        }
        let turn = self.turn.fetch_add(1, Relaxed);
        let live: smallvec::SmallVec<[usize; 16]> = self.live(now).collect();
        if let Some(index) = turn.checked_rem(live.len()).map(|at| live[at]) {
            // A member that was dead gets one call to prove itself, not a full share of them.
            let dead_until = &self.members[index].dead_until;
            if dead_until.load(Relaxed) != LONG_AGO {
                dead_until.store(now + SKIPPED_FOR, Relaxed);
            }
            return index;
        }
        let rank = |&index: &usize| {
            let member = &self.members[index];
            (member.paused_until.load(Relaxed) > now, member.dead_until.load(Relaxed))
        };
        (0..self.members.len()).min_by_key(rank).unwrap_or(0)
    }

    pub fn live(&self, now: Millis) -> impl Iterator<Item = usize> {
        let away = |member: &MemberHealth| {
            member.dead_until.load(Relaxed).max(member.paused_until.load(Relaxed))
        };
        (0..self.members.len()).filter(move |&index| away(&self.members[index]) <= now)
    }

    /// Gives true if a member that was thought to be alive has failed.
    pub fn report(&self, index: usize, answered: bool, now: Millis) -> bool {
        let dead_until = &self.members[index].dead_until;
        let (was, until) =
            (dead_until.load(Relaxed), if answered { LONG_AGO } else { now + SKIPPED_FOR });
        if was != until {
            dead_until.store(until, Relaxed);
        }
        was == LONG_AGO && !answered
    }

    /// Takes note of a member's answer. `until` is from its `Retry-After`, if it has one.
    ///
    /// One refusal may concern one URL or one client, and must not silence the origin for all.
    pub fn heed(
        &self,
        index: usize,
        url: u64,
        status: u16,
        until: Option<Millis>,
        behalf: OnBehalfOf,
    ) {
        let member = &self.members[index];
        match (status, until, behalf) {
            (503, Some(until), _) if member.unavailable.add(url) => {
                member.paused_until.fetch_max(until, Relaxed);
            }
            (429, Some(until), OnBehalfOf::Gateway | OnBehalfOf::Visitor)
                if behalf == OnBehalfOf::Gateway || self.too_many.add(url) =>
            {
                self.throttled_until.fetch_max(until, Relaxed);
            }
            (429 | 503, ..) => {}
            _ => {
                member.unavailable.end();
                if behalf != OnBehalfOf::Caller {
                    self.too_many.end();
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn share(members: &Members, now: Millis) -> [usize; 3] {
        let mut calls = [0; 3];
        (0..60).for_each(|_| calls[members.choose(now)] += 1);
        calls
    }

    #[test]
    fn a_dead_member_is_skipped_and_then_tried_once() {
        let members = Members::new(3);
        assert_eq!(share(&members, 0), [20, 20, 20]);
        members.report(1, false, 0);
        assert_eq!(share(&members, 1), [30, 0, 30]);
        assert_eq!(share(&members, SKIPPED_FOR)[1], 1);
        members.report(1, true, SKIPPED_FOR);
        assert_eq!(share(&members, SKIPPED_FOR), [20, 20, 20]);
    }

    #[test]
    fn calls_are_refused_only_while_every_member_is_paused() {
        let (members, caller) = (Members::new(2), OnBehalfOf::Caller);
        let pause = |index, until| {
            (0..3).for_each(|url| members.heed(index, url, 503, Some(until), caller))
        };
        pause(0, 5000);
        assert_eq!((members.check_pause(caller, 0), members.choose(0)), (Ok(()), 1));
        pause(1, 2000);
        assert_eq!(members.check_pause(caller, 0), Err(Error::OriginPaused { retry_after: 2 }));
        assert_eq!(members.check_pause(caller, 2000), Ok(()));
    }

    #[test]
    fn refusals_between_other_answers_or_of_one_url_pause_nothing() {
        let (members, visitor) = (Members::new(1), OnBehalfOf::Visitor);
        for status in [429, 503] {
            for url in 0..10 {
                (0..5).for_each(|_| members.heed(0, url, status, Some(5000), visitor));
                members.heed(0, 99, 200, None, visitor);
            }
        }
        assert_eq!(members.check_pause(visitor, 0), Ok(()));
    }
}
