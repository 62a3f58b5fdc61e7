//! A bounded queue for permits, served by priority and then in order of arrival.

use std::collections::VecDeque;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

/// From first served to last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// A client waits for something that is known to exist.
    Known,
    Refresh,
    /// A client waits for something never seen, which may be junk.
    Unknown,
    Warm,
}

#[derive(Default)]
struct State {
    free: usize,
    lines: [VecDeque<oneshot::Sender<()>>; 4],
}

impl State {
    /// Waiters give up in the order that they came, so those who have left are at the front.
    fn line(&mut self, index: usize) -> &mut VecDeque<oneshot::Sender<()>> {
        while self.lines[index].pop_front_if(|waiter| waiter.is_closed()).is_some() {}
        &mut self.lines[index]
    }
}

pub struct Queue {
    state: Mutex<State>,
    /// For each priority, so that a flood of one leaves room for the others.
    line_length: usize,
    /// Whether a permit that nobody is waiting for is kept.
    keeps_spare: bool,
}

impl Queue {
    /// For permits that come back after use.
    pub fn of_slots(slots: usize, line_length: usize) -> Self {
        let state = Mutex::new(State { free: slots, ..State::default() });
        Self { state, line_length, keeps_spare: true }
    }

    /// For permits that are used up.
    pub fn of_tokens(line_length: usize) -> Self {
        Self { state: Mutex::default(), line_length, keeps_spare: false }
    }

    /// Nothing if the line is full.
    pub fn join(&self, priority: Priority) -> Option<Place<'_>> {
        let mut state = self.state.lock();
        if state.free > 0 {
            state.free -= 1;
            return Some(Place { queue: self, turn: None, holds: true });
        }
        let line = state.line(priority as usize);
        (line.len() < self.line_length).then(|| {
            let (sender, turn) = oneshot::channel();
            line.push_back(sender);
            Place { queue: self, turn: Some(turn), holds: false }
        })
    }

    pub fn give(&self, mut permits: usize) {
        let mut state = self.state.lock();
        while permits > 0 {
            let Some(waiter) = state.lines.iter_mut().find_map(VecDeque::pop_front) else { break };
            permits -= usize::from(waiter.send(()).is_ok());
        }
        state.free += if self.keeps_spare { permits } else { 0 };
    }

    /// The number waiting at each priority.
    pub fn waiting(&self) -> [usize; 4] {
        let mut state = self.state.lock();
        std::array::from_fn(|index| state.line(index).len())
    }

    pub fn free(&self) -> usize {
        self.state.lock().free
    }
}

/// A place in the queue. A permit that comes as it is abandoned goes to the next in line.
pub struct Place<'a> {
    queue: &'a Queue,
    turn: Option<oneshot::Receiver<()>>,
    holds: bool,
}

impl Place<'_> {
    /// Whether the caller got a permit, which is then its own to give back.
    pub async fn wait(mut self, deadline: impl FnOnce() -> Instant) -> bool {
        if let Some(turn) = &mut self.turn {
            self.holds =
                Box::pin(timeout_at(deadline(), turn)).await.is_ok_and(|sent| sent.is_ok());
        }
        std::mem::take(&mut self.holds)
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let came_late = self.turn.as_mut().is_some_and(|turn| {
            turn.close();
            turn.try_recv().is_ok()
        });
        if came_late || self.holds {
            self.queue.give(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_known_key_overtakes_a_full_line_of_unknown_ones() {
        let queue = Queue::of_slots(0, 1);
        let unknown = queue.join(Priority::Unknown).unwrap();
        assert!(queue.join(Priority::Unknown).is_none());
        let known = queue.join(Priority::Known).unwrap();
        queue.give(1);
        assert!(known.wait(Instant::now).await);
        assert!(!unknown.wait(Instant::now).await);
        assert_eq!((queue.waiting(), queue.free()), ([0; 4], 0));
    }

    #[test]
    fn a_permit_is_not_lost_with_a_waiter_that_leaves() {
        let queue = Queue::of_slots(1, 5);
        let [first, second] = [(); 2].map(|()| queue.join(Priority::Known).unwrap());
        drop(first);
        drop(second);
        assert_eq!(queue.free(), 1);
    }
}
