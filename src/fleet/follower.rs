//! Following the log: the heartbeat, applying records, and recovering from whatever Redis lost.

use std::time::Duration;

use foldhash::HashMap;
use tokio::time::timeout;

use super::state::{Fleet, Following, MAX_EVENTS, News, end_generations};
use crate::model::time::{MINUTE, Millis};
use crate::model::{Event, Stamp, Target};
use crate::store::{Record, Redis, StoreError, random};

const HEARTBEAT: Duration = Duration::from_millis(250);
/// How far behind its primary a replica is assumed to be at worst.
const REPLICATION_LAG: Millis = MINUTE;
const MAX_RECENT: usize = 500_000;

/// Puts events back in the outbox unless they were sent, even if the sending is cancelled.
struct Sending<'a>(&'a Fleet, Vec<Event>);

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        self.0.outbox.lock().add_unsent(self.1.drain(..));
    }
}

impl Fleet {
    /// Follows the log for as long as it is polled.
    pub async fn follow(&self) {
        let Some(redis) = &self.redis else { return };
        let mut complaint = None;
        loop {
            match self.catch_up(redis).await {
                Ok(()) if complaint.take().is_some() => tracing::info!("sharing through Redis"),
                Ok(()) => {}
                Err(error) => {
                    redis.set_online(false);
                    let cause = error.to_string();
                    // A missing connection has been reported already, with its own cause.
                    if complaint.as_ref() != Some(&cause) && redis.is_connected() {
                        tracing::warn!(cause, "serving without Redis");
                    }
                    complaint = Some(cause);
                }
            }
            let _ = timeout(HEARTBEAT, redis.log_changed()).await;
        }
    }

    /// Sends what is unsent and tells the fleet that this node is gone. Following must have ended.
    pub async fn leave(&self) {
        let Some(redis) = &self.redis else { return };
        if self.unsent() > 0 && self.catch_up(redis).await.is_err() {
            tracing::warn!(purges = self.unsent(), "stopping with purges that Redis never got");
        }
        let _ = redis.leave().await;
    }

    /// Returns once this node has applied the whole log, and has sent what was unsent.
    pub(super) async fn catch_up(&self, redis: &Redis) -> Result<(), StoreError> {
        let state = &mut *self.follower.lock().await;
        let incarnation = redis.incarnation();
        let mut was_away = !redis.is_online() || incarnation != state.incarnation;
        // Only what is unsent by now, or steady writes would keep this node offline for good.
        let mut batches = self.unsent().div_ceil(MAX_EVENTS);
        loop {
            let asked = self.clock.now();
            let followed = redis.follow(state.cursor, self.trust.span()).await?;
            self.store.set_clock(followed.redis_time);
            self.members.lock().update(&followed.members, self.clock.now(), self.trust.span());
            if !followed.continues {
                self.restart(state, followed.records.first().ok_or(StoreError::Garbled)?);
                (was_away, batches) = (true, self.unsent().div_ceil(MAX_EVENTS));
            }
            self.apply(redis, state, followed.records);
            if state.cursor.stamp.position < followed.head {
                continue;
            }
            if batches > 0 {
                batches -= 1;
                self.resend(redis).await?;
                continue;
            }
            self.trust.confirm(asked);
            break;
        }
        if incarnation != state.incarnation {
            redis.set_online(false);
            let recent: Vec<_> = state.recent.iter().map(|&(_, event)| event).collect();
            end_generations(redis, &recent).await?;
            state.incarnation = incarnation;
        }
        self.outbox.lock().expire(self.clock.now(), self.trust.span());
        let settled = self.clock.now() - REPLICATION_LAG;
        while state.recent.pop_front_if(|(at, _)| *at < settled).is_some() {}

        let nodes = self.nodes();
        self.store.set_fleet_size(nodes.iter().filter(|node| node.live).count(), nodes.len());
        if was_away {
            redis.set_online(true);
            (self.observer)(News::Resync);
            self.joined.send_replace(true);
        }
        Ok(())
    }

    /// Starts again at `first`: the log is new to this node, or has been trimmed past its cursor.
    fn restart(&self, state: &Following, first: &Record) {
        let (known, now) = (state.cursor.stamp, self.clock.now());
        let Stamp { epoch, position } = first.cursor.stamp;
        if known.epoch != epoch && known.epoch != 0 {
            tracing::warn!("Redis lost purges; keeping L1 and distrusting what L2 held");
            self.trust.log_was_lost(now);
        }
        let position = position.saturating_sub(first.events.len().max(1) as u64);
        if position > 0 && known.epoch != 0 {
            tracing::warn!("this node missed purges that the log no longer holds; emptying L1");
        }
        self.marks.restart(Stamp { epoch, position }, first.wide_before);
        if known.epoch != epoch {
            self.outbox.lock().resend_unacknowledged();
        }
    }

    fn apply(&self, redis: &Redis, state: &mut Following, records: Vec<Record>) {
        let now = self.clock.now();
        let mut links_by_sender = HashMap::<u64, Vec<u64>>::default();
        for record in records {
            self.marks.apply(record.cursor.stamp, &record.events);
            self.tell_observer(&record.events);
            state.cursor = record.cursor;
            // A node that is joining replays old records, whose generations have long been ended.
            if redis.is_cluster() && state.incarnation != 0 {
                let is_url = |event: &Event| {
                    matches!(event, Event::Purge { target: Target::Url { .. }, .. })
                };
                state
                    .recent
                    .extend(record.events.into_iter().filter(is_url).map(|event| (now, event)));
            }
            links_by_sender.entry(record.sender).or_default().push(record.cursor.link);
        }
        state.recent.drain(..state.recent.len().saturating_sub(MAX_RECENT));
        for (sender, links) in links_by_sender {
            redis.acknowledge(sender, links, self.purge_rules());
        }
    }

    async fn resend(&self, redis: &Redis) -> Result<(), StoreError> {
        let events = self.outbox.lock().take_unsent(MAX_EVENTS);
        if events.is_empty() {
            return Ok(());
        }
        let mut sending = Sending(self, events);
        if self.append(redis, random(), &sending.1).await? {
            let sent = std::mem::take(&mut sending.1);
            self.outbox.lock().add_unacknowledged(&sent, self.clock.now());
        }
        Ok(())
    }
}
