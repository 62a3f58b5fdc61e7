//! Sending events to every node, and waiting until each has applied them.

use std::time::Duration;

use foldhash::HashSet;
use futures_util::future::try_join_all;
use tokio::time::{Instant, timeout_at};

use super::{Fleet, Node};
use crate::model::{Event, Target, time};
use crate::store::{Mailbox, Redis, StoreError, random};

/// The most that one record holds.
pub const MAX_EVENTS: usize = 10_000;
const GENERATIONS_AT_ONCE: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    /// Whether the events are in the log. If not, they were applied here and will be resent.
    pub recorded: bool,
    pub nodes: usize,
    pub acknowledged: usize,
}

impl Receipt {
    pub fn is_final(&self) -> bool {
        self.recorded && self.acknowledged == self.nodes
    }

    fn result(&self) -> usize {
        usize::from(!self.is_final()) + usize::from(!self.recorded)
    }

    /// The receipt for two announcements taken together.
    pub fn and(self, other: Self) -> Self {
        if other.result() > self.result() { other } else { self }
    }
}

impl Fleet {
    /// Waits `patience` for Redis, and as long again for the other nodes. However it ends, this
    /// node has applied the events. The caller must not drop it half way.
    pub async fn announce(&self, events: &[Event], patience: Duration) -> Receipt {
        let mut receipt =
            self.announce_record(&events[..events.len().min(MAX_EVENTS)], patience).await;
        for record in events.chunks(MAX_EVENTS).skip(1) {
            receipt = receipt.and(self.announce_record(record, patience).await);
        }
        receipt
    }

    async fn announce_record(&self, events: &[Event], patience: Duration) -> Receipt {
        let (started, epoch) = (Instant::now(), self.marks.now().stamp.epoch);
        let receipt = match self.store.configured() {
            None => {
                self.apply_here(events);
                Receipt { recorded: true, nodes: 1, acknowledged: 1 }
            }
            Some(redis) => match timeout_at(started + patience, self.record(redis, events)).await {
                Ok(Ok(mailbox)) => {
                    self.collect(mailbox, events, epoch, Instant::now() + patience).await
                }
                _ => {
                    self.apply_here(events);
                    self.outbox.lock().add_unsent(events.iter().copied());
                    redis.nudge_follower();
                    Receipt { recorded: false, nodes: self.nodes().len(), acknowledged: 1 }
                }
            },
        };
        self.results[receipt.result()].increment(1);
        self.duration.record(started.elapsed());
        receipt
    }

    fn apply_here(&self, events: &[Event]) {
        self.marks.apply_here(events);
        self.tell_observer(events);
    }

    async fn record(&self, redis: &Redis, events: &[Event]) -> Result<Mailbox, StoreError> {
        if !redis.is_online() {
            return Err(StoreError::Offline);
        }
        let link = random();
        let mailbox = redis.mailbox(link);
        if !self.append(redis, link, events).await? {
            // Redis has only just lost the log. Joining the new one is quick.
            self.catch_up(redis).await?;
            self.append(redis, link, events).await?.then_some(()).ok_or(StoreError::Offline)?;
        }
        Ok(mailbox)
    }

    /// Gives false if the log is not the one that this node has been following.
    pub(super) async fn append(
        &self,
        redis: &Redis,
        link: u64,
        events: &[Event],
    ) -> Result<bool, StoreError> {
        // Generations end first, so that any node that has the record finds L2 purged already.
        end_generations(redis, events).await?;
        let Some(members) = redis.append(self.marks.now().stamp, link, events).await? else {
            return Ok(false);
        };
        redis.nudge_follower();
        self.members.lock().update(&members, time::now(), self.trust.span());
        Ok(true)
    }

    async fn collect(
        &self,
        mut mailbox: Mailbox,
        events: &[Event],
        epoch: u64,
        deadline: Instant,
    ) -> Receipt {
        let nodes = self.nodes();
        let mut applied = HashSet::default();
        let awaited =
            |node: &Node, applied: &HashSet<u64>| node.live && !applied.contains(&node.id);
        while nodes.iter().any(|node| awaited(node, &applied)) {
            let Ok(node) = timeout_at(deadline, mailbox.next()).await else { break };
            applied.insert(node);
        }
        if applied.insert(self.store.node) {
            self.apply_here(events);
        }
        let acknowledged = nodes.iter().filter(|node| applied.contains(&node.id)).count();
        if acknowledged < nodes.len() {
            let mut outbox = self.outbox.lock();
            outbox.add_unacknowledged(events, time::now());
            // The log may have been lost during the wait, and the others resent without these.
            if self.marks.now().stamp.epoch != epoch {
                outbox.add_unsent(events.iter().copied());
            }
        }
        Receipt { recorded: true, nodes: nodes.len(), acknowledged }
    }
}

pub(super) async fn end_generations(redis: &Redis, events: &[Event]) -> Result<(), StoreError> {
    let mut slots: Vec<_> = (events.iter())
        .filter_map(|event| match *event {
            Event::Purge { target: Target::Url { slot, .. }, soft } => Some((slot, soft)),
            _ => None,
        })
        .collect();
    slots.sort_unstable();
    slots.dedup();
    for slots in slots.chunks(GENERATIONS_AT_ONCE) {
        try_join_all(slots.iter().map(|&(slot, soft)| redis.end_generation(slot, soft))).await?;
    }
    Ok(())
}
