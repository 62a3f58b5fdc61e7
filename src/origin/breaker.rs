//! A route's circuit breaker, as a state machine that is told the time.

use std::collections::VecDeque;

use parking_lot::Mutex;

use crate::config;
use crate::model::Error;
use crate::model::time::{self, Millis};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BreakerState {
    Closed,
    HalfOpen,
    Open,
}

#[derive(Default)]
struct State {
    /// Rises at each opening and closing, so that older calls' results can be told apart.
    era: u64,
    open_until: Option<Millis>,
    /// A probe that is held up, by a slow upload say, makes way for another at this time.
    probe_until: Option<Millis>,
    calls: u64,
    /// Those in the window.
    failures: VecDeque<FailedCall>,
    /// Callers that it is open to while it is closed to the rest, and until when.
    shut_out: Vec<(u64, Millis)>,
}

struct FailedCall {
    call: u64,
    key: u64,
    caller: Option<u64>,
}

/// A digest of a call's credentials, if it has any. It is worked out only when calls are failing.
pub type Caller<'a> = &'a (dyn Fn() -> Option<u64> + Sync);

/// What a call's result has done to the breaker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transition {
    Opened,
    OpenedToCaller,
    Closed,
}

pub struct Breaker {
    settings: config::Breaker,
    probe_time: Millis,
    state: Mutex<State>,
}

/// Permission to make one call. Dropped without a result, it counts for nothing.
pub struct Ticket<'a> {
    breaker: &'a Breaker,
    caller: Caller<'a>,
    era: u64,
    is_probe: bool,
}

impl State {
    /// The caller who has made over half of the failures, if one has.
    fn chief_caller(&self) -> Option<u64> {
        let mut callers = Vec::from_iter(self.failures.iter().map(|failure| failure.caller));
        callers.sort_unstable();
        let mut runs = callers.chunk_by(|one, next| one == next);
        runs.find(|run| 2 * run.len() > callers.len())?[0]
    }
}

impl Breaker {
    pub fn new(settings: config::Breaker, probe_time: Millis) -> Self {
        Self { settings, probe_time, state: Mutex::default() }
    }

    pub fn state(&self, now: Millis) -> BreakerState {
        match self.state.lock().open_until {
            None => BreakerState::Closed,
            Some(until) if now < until => BreakerState::Open,
            Some(_) => BreakerState::HalfOpen,
        }
    }

    pub fn admit<'a>(&'a self, caller: Caller<'a>, now: Millis) -> Result<Ticket<'a>, Error> {
        let mut state = self.state.lock();
        state.shut_out.retain(|&(_, until)| now < until);
        if !state.shut_out.is_empty()
            && let Some(caller) = caller()
            && let Some((_, until)) = state.shut_out.iter().find(|(shut, _)| *shut == caller)
        {
            return Err(Error::BreakerOpen { retry_after: time::retry_seconds(until - now) });
        }
        if let Some(until) = state.open_until {
            if now < until.max(state.probe_until.unwrap_or(until)) {
                return Err(Error::BreakerOpen { retry_after: time::retry_seconds(until - now) });
            }
            state.probe_until = Some(now + self.probe_time);
        }
        Ok(Ticket { breaker: self, caller, era: state.era, is_probe: state.open_until.is_some() })
    }
}

impl Ticket<'_> {
    /// Renews the ticket if the breaker has opened or closed since it was given.
    pub fn confirm(self, now: Millis) -> Result<Self, Error> {
        let current = self.breaker.state.lock().era == self.era;
        if current { Ok(self) } else { self.breaker.admit(self.caller, now) }
    }

    pub fn record(self, key: u64, failed: bool, now: Millis) -> Option<Transition> {
        let settings = &self.breaker.settings;
        let mut state = self.breaker.state.lock();
        if state.era != self.era {
            return None;
        }
        if !self.is_probe {
            // One bad URL must not shut a route, so a key's failures count once in the window.
            if failed && state.failures.iter().any(|known| known.key == key) {
                return None;
            }
            state.calls += 1;
            let call = state.calls;
            state.failures.pop_front_if(|first| call - first.call >= settings.window as u64);
            state.failures.extend(failed.then(|| FailedCall {
                call,
                key,
                caller: (self.caller)(),
            }));
            if state.failures.len() < settings.failures {
                return None;
            }
            // Nor must one caller, whose account may be all that is broken.
            if let Some(caller) = state.chief_caller() {
                state.failures.retain(|failure| failure.caller != Some(caller));
                state.shut_out.push((caller, now + time::millis(settings.open_for)));
                return Some(Transition::OpenedToCaller);
            }
        }
        let open_until = failed.then(|| now + time::millis(settings.open_for));
        *state = State { era: state.era + 1, open_until, ..State::default() };
        Some(if failed { Transition::Opened } else { Transition::Closed })
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        if self.is_probe {
            let mut state = self.breaker.state.lock();
            if state.era == self.era {
                state.probe_until = None;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const VISITOR: Caller = &|| None;

    fn breaker() -> Breaker {
        Breaker::new(
            config::Breaker { failures: 3, window: 5, open_for: time::duration(100) },
            1000,
        )
    }

    fn call(breaker: &Breaker, key: u64, failed: bool) -> Option<Transition> {
        breaker.admit(VISITOR, 0).unwrap().record(key, failed, 0)
    }

    fn opened() -> Breaker {
        let breaker = breaker();
        assert_eq!([1, 2, 3].map(|key| call(&breaker, key, true))[2], Some(Transition::Opened));
        breaker
    }

    #[test]
    fn one_failing_key_never_opens_it() {
        let breaker = breaker();
        assert!((0..100).all(|_| call(&breaker, 7, true).is_none()));
    }

    #[test]
    fn one_callers_failures_open_it_to_that_caller_alone() {
        let (breaker, alice, bob): (_, Caller, Caller) = (breaker(), &|| Some(1), &|| Some(2));
        let fail = |caller, key| breaker.admit(caller, 0).unwrap().record(key, true, 0);
        assert_eq!(
            [fail(alice, 1), fail(bob, 2), fail(alice, 3)][2],
            Some(Transition::OpenedToCaller)
        );
        assert!(breaker.admit(alice, 99).is_err() && breaker.admit(VISITOR, 99).is_ok());
        assert!(breaker.admit(bob, 99).is_ok() && breaker.admit(alice, 100).is_ok());
        assert_eq!([fail(alice, 4), fail(VISITOR, 5)][1], Some(Transition::Opened));
    }

    #[test]
    fn half_open_admits_one_probe_whose_result_decides() {
        let breaker = opened();
        assert!(breaker.admit(VISITOR, 99).is_err());
        let probe = breaker.admit(VISITOR, 100).unwrap();
        assert!(breaker.admit(VISITOR, 100).is_err());
        assert_eq!(probe.record(1, true, 100), Some(Transition::Opened));
        assert!(breaker.admit(VISITOR, 199).is_err());
        assert_eq!(
            breaker.admit(VISITOR, 200).unwrap().record(1, false, 200),
            Some(Transition::Closed)
        );
        assert_eq!(call(&breaker, 1, true), None);
    }

    #[test]
    fn an_abandoned_or_endless_probe_makes_way_for_another() {
        let breaker = opened();
        drop(breaker.admit(VISITOR, 100).unwrap());
        let _endless = breaker.admit(VISITOR, 100).unwrap();
        assert!(breaker.admit(VISITOR, 1099).is_err() && breaker.admit(VISITOR, 1100).is_ok());
    }

    #[test]
    fn calls_begun_before_it_opened_count_for_nothing() {
        let breaker = breaker();
        let [late, queued] = [(); 2].map(|()| breaker.admit(VISITOR, 0).unwrap());
        (1..=3).for_each(|key| _ = call(&breaker, key, true));
        assert!(queued.confirm(1).is_err());
        assert_eq!(late.record(9, false, 150), None);
        assert_eq!(breaker.state(150), BreakerState::HalfOpen);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_opens_exactly_when_the_window_holds_enough_failures(results: Vec<bool>) {
            let breaker = breaker();
            for (index, &failed) in results.iter().enumerate() {
                let in_window = results[index.saturating_sub(4)..=index].iter().filter(|f| **f).count();
                let opened = call(&breaker, index as u64, failed).is_some();
                prop_assert_eq!(opened, in_window >= 3);
                if opened {
                    break;
                }
            }
        }
    }
}
