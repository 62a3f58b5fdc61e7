//! Choosing among an origin's addresses, and staying away from those that are dead or have asked
//! for a pause.

use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering::Relaxed};

use crate::model::Error;
use crate::model::time::{self, LONG_AGO, Millis, SECOND};

const SKIPPED_FOR: Millis = 3 * SECOND;

struct Member {
    dead_until: AtomicI64,
    paused_until: AtomicI64,
}

pub struct Members {
    members: Box<[Member]>,
    turn: AtomicUsize,
    /// After a 429. It holds back only calls made in the gateway's own name.
    throttled_until: AtomicI64,
}

impl Members {
    pub fn new(count: usize) -> Self {
        let member = |_| Member { dead_until: LONG_AGO.into(), paused_until: LONG_AGO.into() };
        Self {
            members: (0..count).map(member).collect(),
            turn: fastrand::usize(..count).into(),
            throttled_until: LONG_AGO.into(),
        }
    }

    /// Refuses a call that no member wants now.
    pub fn check_pause(&self, in_own_name: bool, now: Millis) -> Result<(), Error> {
        let paused = self.members.iter().map(|member| member.paused_until.load(Relaxed)).min();
        let until = paused.max(in_own_name.then(|| self.throttled_until.load(Relaxed)));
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
        let away = |member: &Member| {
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

    pub fn pause(&self, index: usize, until: Millis) {
        self.members[index].paused_until.fetch_max(until, Relaxed);
    }

    pub fn throttle(&self, until: Millis) {
        self.throttled_until.fetch_max(until, Relaxed);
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
        let members = Members::new(2);
        members.pause(0, 5000);
        assert_eq!((members.check_pause(false, 0), members.choose(0)), (Ok(()), 1));
        members.pause(1, 2000);
        assert_eq!(members.check_pause(false, 0), Err(Error::OriginPaused { retry_after: 2 }));
        assert_eq!(members.check_pause(false, 2000), Ok(()));
    }
}
