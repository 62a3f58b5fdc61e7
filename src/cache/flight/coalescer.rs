//! Lets many callers share one piece of work. It knows nothing about caches, and runs nothing.
//!
//! The first caller for a key gets a guard, and sees to it that the work is done. However that
//! ends, even in a panic, dropping the guard takes the flight off the list and wakes every waiter.

use std::hash::Hash;
use std::sync::Arc;

use dashmap::{DashMap, Entry};
use tokio::sync::SetOnce;

type List<K, S, T> = DashMap<K, Arc<Flight<S, T>>, foldhash::fast::RandomState>;

/// `S` is what callers can see of work in progress, and `T` is its result.
pub struct Coalescer<K, S, T>(Arc<List<K, S, T>>);

pub struct Flight<S, T> {
    pub state: S,
    result: SetOnce<Option<T>>,
}

pub struct FlightGuard<K: Hash + Eq, S, T> {
    list: Arc<List<K, S, T>>,
    key: K,
    flight: Arc<Flight<S, T>>,
    is_listed: bool,
}

pub enum Joined<K: Hash + Eq, S, T> {
    Started(FlightGuard<K, S, T>),
    Running(Arc<Flight<S, T>>),
}

impl<K: Hash + Eq + Clone, S, T> Coalescer<K, S, T> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    /// A running flight that is not `joinable` goes on unlisted, and a new one takes its place.
    pub fn get_or_start(
        &self,
        key: K,
        joinable: impl FnOnce(&Flight<S, T>) -> bool,
        state: impl FnOnce() -> S,
    ) -> Joined<K, S, T> {
        let listed = self.0.entry(key.clone());
        if let Entry::Occupied(running) = &listed
            && joinable(running.get())
        {
            return Joined::Running(running.get().clone());
        }
        let flight =
            listed.insert(Arc::new(Flight { state: state(), result: SetOnce::new() })).clone();
        Joined::Started(FlightGuard { list: self.0.clone(), key, flight, is_listed: true })
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn min_of<M: Ord>(&self, measure: impl Fn(&S) -> M) -> Option<M> {
        self.0.iter().map(|flight| measure(&flight.state)).min()
    }
}

impl<S, T> Flight<S, T> {
    /// Nothing if the work was abandoned.
    pub async fn result(&self) -> Option<&T> {
        self.result.wait().await.as_ref()
    }

    pub fn result_so_far(&self) -> Option<&T> {
        self.result.get()?.as_ref()
    }
}

impl<K: Hash + Eq, S, T> FlightGuard<K, S, T> {
    pub fn flight(&self) -> &Arc<Flight<S, T>> {
        &self.flight
    }

    /// Later callers start a flight of their own.
    pub fn unlist(&mut self) {
        if std::mem::take(&mut self.is_listed) {
            self.list.remove_if(&self.key, |_, listed| Arc::ptr_eq(listed, &self.flight));
        }
    }

    /// Wakes the waiters. While the flight is listed, later callers get the result too.
    pub fn publish(&self, result: T) {
        let _ = self.flight.result.set(Some(result));
    }
}

impl<K: Hash + Eq, S, T> Drop for FlightGuard<K, S, T> {
    fn drop(&mut self) {
        self.unlist();
        let _ = self.flight.result.set(None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::FutureExt;

    type Texts = Coalescer<u8, (), &'static str>;

    fn start(flights: &Texts, joinable: bool) -> FlightGuard<u8, (), &'static str> {
        match flights.get_or_start(1, |_| joinable, || ()) {
            Joined::Started(guard) => guard,
            Joined::Running(_) => panic!("it joined a running flight"),
        }
    }

    fn join(flights: &Texts) -> Arc<Flight<(), &'static str>> {
        match flights.get_or_start(1, |_| true, || ()) {
            Joined::Started(_) => panic!("it started a flight"),
            Joined::Running(flight) => flight,
        }
    }

    #[test]
    fn callers_share_a_result_until_its_flight_is_unlisted() {
        let flights = Texts::new();
        let (mut guard, early) = (start(&flights, true), join(&flights));
        assert_eq!(early.result().now_or_never(), None);
        guard.publish("done");
        for flight in [early, join(&flights)] {
            assert_eq!(flight.result().now_or_never(), Some(Some(&"done")));
        }
        guard.unlist();
        start(&flights, true);
    }

    #[test]
    fn an_abandoned_flight_wakes_its_waiters_and_leaves_the_list() {
        let flights = Texts::new();
        let (guard, waiter) = (start(&flights, true), join(&flights));
        drop(guard);
        assert_eq!((waiter.result().now_or_never(), flights.len()), (Some(None), 0));
    }

    #[test]
    fn a_replaced_flight_keeps_its_waiters_and_does_not_unlist_its_successor() {
        let flights = Texts::new();
        let (old, waiter) = (start(&flights, true), join(&flights));
        let new = start(&flights, false);
        old.publish("old");
        drop(old);
        assert_eq!(waiter.result_so_far(), Some(&"old"));
        assert!(Arc::ptr_eq(&join(&flights), new.flight()));
    }
}
