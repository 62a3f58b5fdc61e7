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
    /// The failures in the window: the number of each call, and its key.
    failures: VecDeque<(u64, u64)>,
}

pub struct Breaker {
    settings: config::Breaker,
    probe_time: Millis,
    state: Mutex<State>,
}

/// Leave to make one call. Dropped without a result, it counts for nothing.
pub struct Ticket<'a> {
    breaker: &'a Breaker,
    era: u64,
    is_probe: bool,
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

    pub fn admit(&self, now: Millis) -> Result<Ticket<'_>, Error> {
        let mut state = self.state.lock();
        if let Some(until) = state.open_until {
            if now < until.max(state.probe_until.unwrap_or(until)) {
                return Err(Error::BreakerOpen { retry_after: time::retry_seconds(until - now) });
            }
            state.probe_until = Some(now + self.probe_time);
        }
        Ok(Ticket { breaker: self, era: state.era, is_probe: state.open_until.is_some() })
    }
}

impl Ticket<'_> {
    /// Renews the ticket if the breaker has opened or closed since it was given.
    pub fn confirm(self, now: Millis) -> Result<Self, Error> {
        let current = self.breaker.state.lock().era == self.era;
        if current { Ok(self) } else { self.breaker.admit(now) }
    }

    /// Gives the state that this result has moved the breaker to, if any.
    pub fn record(self, key: u64, failed: bool, now: Millis) -> Option<BreakerState> {
        let settings = &self.breaker.settings;
        let mut state = self.breaker.state.lock();
        if state.era != self.era {
            return None;
        }
        if !self.is_probe {
            // One bad URL must not shut a route, so a key's failures count once in the window.
            if failed && state.failures.iter().any(|&(_, known)| known == key) {
                return None;
            }
            state.calls += 1;
            let call = state.calls;
            state.failures.pop_front_if(|(then, _)| call - *then >= settings.window as u64);
            state.failures.extend(failed.then_some((call, key)));
            if state.failures.len() < settings.failures {
                return None;
            }
        }
        let open_until = failed.then(|| now + time::millis(settings.open_for));
        *state = State { era: state.era + 1, open_until, ..State::default() };
        Some(if failed { BreakerState::Open } else { BreakerState::Closed })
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

    fn breaker() -> Breaker {
        Breaker::new(
            config::Breaker { failures: 3, window: 5, open_for: time::duration(100) },
            1000,
        )
    }

    fn call(breaker: &Breaker, key: u64, failed: bool) -> Option<BreakerState> {
        breaker.admit(0).unwrap().record(key, failed, 0)
    }

    fn opened() -> Breaker {
        let breaker = breaker();
        assert_eq!([1, 2, 3].map(|key| call(&breaker, key, true))[2], Some(BreakerState::Open));
        breaker
    }

    #[test]
    fn one_failing_key_never_opens_it() {
        let breaker = breaker();
        assert!((0..100).all(|_| call(&breaker, 7, true).is_none()));
    }

    #[test]
    fn half_open_admits_one_probe_whose_result_decides() {
        let breaker = opened();
        assert!(breaker.admit(99).is_err());
        let probe = breaker.admit(100).unwrap();
        assert!(breaker.admit(100).is_err());
        assert_eq!(probe.record(1, true, 100), Some(BreakerState::Open));
        assert!(breaker.admit(199).is_err());
        assert_eq!(breaker.admit(200).unwrap().record(1, false, 200), Some(BreakerState::Closed));
        assert_eq!(call(&breaker, 1, true), None);
    }

    #[test]
    fn an_abandoned_or_endless_probe_makes_way_for_another() {
        let breaker = opened();
        drop(breaker.admit(100).unwrap());
        let _endless = breaker.admit(100).unwrap();
        assert!(breaker.admit(1099).is_err() && breaker.admit(1100).is_ok());
    }

    #[test]
    fn calls_begun_before_it_opened_count_for_nothing() {
        let breaker = breaker();
        let [late, queued] = [(); 2].map(|()| breaker.admit(0).unwrap());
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
