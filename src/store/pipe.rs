//! The way to Redis: calls go in batches, behind a short timeout and a breaker.
//!
//! Calls of one script that are made at about the same time share one command. No call waits for
//! others to join it, so a quiet node pays nothing for this.
//!
//! The breaker opens when calls stop getting through. Only the log's follower closes it, once it
//! has caught up, so that requests never probe Redis and never read it ahead of a purge.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use fred::prelude::{Client, ClientLike, ErrorKind, Options, Value};
use fred::types::{ClusterHash, CustomCommand};
use metrics::{Counter, Histogram};
use parking_lot::Mutex;
use smallvec::SmallVec;
use thread_local::ThreadLocal;
use tokio::sync::oneshot;

use super::StoreError;
use super::script::{Arguments, Reply, Script};
use crate::telemetry::Metrics;

const FAILURES_TO_OPEN: u32 = 3;
/// fred's own queue has no bound.
const MAX_IN_FLIGHT: usize = 16_384;
/// Redis does nothing else while it runs a batch.
const BATCH_CALLS: usize = 64;
const BATCH_BYTES: usize = 256 * 1024;

/// Only calls that agree in all of this can share a command.
#[derive(Clone, Copy)]
pub struct Lane {
    pub script: &'static Script,
    pub timeout: Duration,
    /// The Cluster slot. Always zero for a single server.
    pub slot: u16,
    pub keys: usize,
}

struct ScriptCall {
    keys: SmallVec<[Bytes; 3]>,
    arguments: Bytes,
    caller: oneshot::Sender<Result<Reply, StoreError>>,
}

struct Batch {
    lane: Lane,
    calls: Vec<ScriptCall>,
    bytes: usize,
}

impl Batch {
    fn takes(&self, lane: &Lane) -> bool {
        std::ptr::eq(self.lane.script, lane.script)
            && (self.lane.slot, self.lane.keys, self.lane.timeout)
                == (lane.slot, lane.keys, lane.timeout)
            && self.calls.len() < BATCH_CALLS
            && self.bytes < BATCH_BYTES
    }

    /// The script, all the keys, the number to echo, and each call's arguments.
    fn command(&self, script: &Bytes, echo: i64) -> Vec<Value> {
        let keys = self.calls.iter().flat_map(|call| &call.keys);
        let key_count = keys.clone().count();
        let mut command = Vec::with_capacity(3 + key_count + self.calls.len());
        command.extend([Value::Bytes(script.clone()), Value::Integer(key_count as i64)]);
        command.extend(keys.cloned().map(Value::Bytes).chain([Value::Integer(echo)]));
        command.extend(self.calls.iter().map(|call| Value::Bytes(call.arguments.clone())));
        command
    }
}

pub struct Pipe {
    pub client: ArcSwapOption<Client>,
    /// Set by any call that does not get through, and cleared by the watchdog.
    pub troubled: AtomicBool,
    online: AtomicBool,
    failures: AtomicU32,
    in_flight: AtomicUsize,
    /// The batches that have not left yet. Each thread has its own, so that a reply wakes one
    /// thread once, and not once for each call.
    filling: ThreadLocal<Arc<Mutex<Vec<Batch>>>>,
    duration: Histogram,
    silences: Counter,
    refusals: Counter,
}

impl Pipe {
    pub fn new(metrics: &Metrics) -> Self {
        let errors = |kind| metrics.counter("levee_redis_errors_total", &[("kind", kind)]);
        Self {
            client: ArcSwapOption::empty(),
            troubled: AtomicBool::new(false),
            online: AtomicBool::new(false),
            failures: AtomicU32::new(0),
            in_flight: AtomicUsize::new(0),
            filling: ThreadLocal::new(),
            duration: metrics.histogram("levee_redis_duration_seconds", &[]),
            silences: errors("silent"),
            refusals: errors("refused"),
        }
    }

    pub fn is_online(&self) -> bool {
        self.online.load(Relaxed)
    }

    pub fn set_online(&self, online: bool) {
        self.failures.store(0, Relaxed);
        self.online.store(online, Relaxed);
    }

    /// The call is made even if the future is dropped.
    pub fn call(
        self: &Arc<Self>,
        lane: Lane,
        keys: &[Bytes],
        arguments: Arguments,
    ) -> impl Future<Output = Result<Reply, StoreError>> + use<> {
        let (caller, reply) = oneshot::channel();
        if self.in_flight.load(Relaxed) < MAX_IN_FLIGHT {
            self.in_flight.fetch_add(1, Relaxed);
            self.enqueue(
                lane,
                ScriptCall { keys: keys.into(), arguments: arguments.into_packed(), caller },
            );
        }
        async { reply.await.unwrap_or(Err(StoreError::Offline)) }
    }

    fn enqueue(self: &Arc<Self>, lane: Lane, call: ScriptCall) {
        let own = self.filling.get_or_default();
        let mut filling = own.lock();
        let (is_first, bytes) = (filling.is_empty(), call.arguments.len());
        match filling.iter_mut().rev().take(8).find(|batch| batch.takes(&lane)) {
            Some(batch) => {
                batch.calls.push(call);
                batch.bytes += bytes;
            }
            None => filling.push(Batch { lane, calls: vec![call], bytes }),
        }
        drop(filling);
        if is_first {
            tokio::spawn(self.clone().flush(own.clone()));
        }
    }

    async fn flush(self: Arc<Self>, filling: Arc<Mutex<Vec<Batch>>>) {
        // Lets the tasks that are ready to run make their calls first.
        tokio::task::yield_now().await;
        let batches = std::mem::take(&mut *filling.lock());
        // Polled in order, so that Redis gets a node's calls in about the order that it made them.
        futures_util::future::join_all(
            batches.into_iter().map(|batch| Box::pin(self.deliver(batch))),
        )
        .await;
    }

    async fn deliver(&self, batch: Batch) {
        let started = Instant::now();
        let mut replies = self.send(&batch).await;
        self.duration.record_many(started.elapsed(), batch.calls.len());
        self.in_flight.fetch_sub(batch.calls.len(), Relaxed);
        self.judge(replies.as_ref().err());
        for call in batch.calls {
            let reply =
                replies.as_mut().map_err(|error| error.clone()).and_then(Reply::call_result);
            if let Err(StoreError::Refused(reason)) = &reply {
                self.refusals.increment(1);
                tracing::debug!(reason, "Redis refused a command");
            }
            let _ = call.caller.send(reply);
        }
    }

    async fn send(&self, batch: &Batch) -> Result<Reply, StoreError> {
        let Lane { script, timeout, slot, .. } = batch.lane;
        let client = self.client.load_full().ok_or(StoreError::Offline)?;
        // fred's own timeout also keeps a command that is still queued from being sent later.
        let client = client.with_options(&Options { timeout: Some(timeout), ..Options::default() });
        let echo = i64::from(fastrand::u32(..));
        let mut way = ("EVALSHA", &script.sha);
        let value = loop {
            let command = CustomCommand::new_static(way.0, ClusterHash::Custom(slot), false);
            match client.custom(command, batch.command(way.1, echo)).await {
                Err(error) if way.0 == "EVALSHA" && error.details().starts_with("NOSCRIPT") => {
                    way = ("EVAL", &script.source)
                }
                result => break result.map_err(classify)?,
            }
        };
        let mut replies = Reply::of(value)?;
        if replies.number()? == echo { Ok(replies) } else { Err(StoreError::Garbled) }
    }

    fn judge(&self, error: Option<&StoreError>) {
        match error {
            None => self.failures.store(0, Relaxed),
            Some(StoreError::Refused(_) | StoreError::Offline) => {}
            Some(_) => {
                self.silences.increment(1);
                self.troubled.store(true, Relaxed);
                if self.failures.fetch_add(1, Relaxed) + 1 >= FAILURES_TO_OPEN {
                    self.online.store(false, Relaxed);
                }
            }
        }
    }
}

fn classify(error: fred::error::Error) -> StoreError {
    use ErrorKind::{Backpressure, Canceled, Cluster, IO, Protocol, Routing, Timeout};
    match error.kind() {
        Timeout | IO | Canceled | Routing | Cluster | Protocol | Backpressure => {
            StoreError::Silent(error.to_string())
        }
        _ => StoreError::Refused(error.details().to_owned()),
    }
}
