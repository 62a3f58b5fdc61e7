//! Noticing clients that are too slow.
//!
//! A timer for each read, write or request would be a large part of a hit's cost. Instead the
//! connection counts what happens, and a watchdog looks at the counts a few times in each timeout.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Frame, SizeHint};

use super::streams::{InPieces, PIECE};
use crate::config::Limits;
use crate::model::{Body, BoxError};

#[derive(Default)]
pub struct Activity {
    pub requests: AtomicU32,
    pub writes: AtomicU32,
    /// The times that the connection has been polled.
    pub turns: AtomicU32,
    pub is_http2: AtomicBool,
    /// The latest request could not be answered at once.
    pub has_waited: AtomicBool,
    /// Bytes have come since the last request, and are not a whole head yet.
    pub in_head: AtomicBool,
    pub write_is_blocked: AtomicBool,
    /// Tells the socket to refuse the unfinished head.
    pub head_is_late: AtomicBool,
    pub draining: AtomicBool,
    /// Requests that are waiting for their response, or streaming it.
    pub unfinished: AtomicU32,
}

impl Activity {
    /// Whether hyper will have to come back for more of `body`.
    pub fn sends_in_steps(&self, body: &Body) -> bool {
        match body {
            Body::Whole(bytes) => bytes.len() > PIECE && self.is_http2.load(Relaxed),
            Body::Stream(_) => true,
        }
    }
}

/// Cheaper than an atomic addition. The watchdog only asks whether a count has changed.
pub fn bump(count: &AtomicU32) {
    count.store(count.load(Relaxed).wrapping_add(1), Relaxed);
}

/// Counts a request as unfinished until it is dropped.
pub struct Unfinished(Arc<Activity>);

impl Unfinished {
    pub fn new(activity: &Arc<Activity>) -> Self {
        activity.unfinished.fetch_add(1, Relaxed);
        Self(activity.clone())
    }

    pub fn activity(&self) -> &Activity {
        &self.0
    }

    pub fn until_end_of(self, body: Body) -> Body {
        if !self.0.sends_in_steps(&body) {
            body
        } else if self.0.is_http2.load(Relaxed) {
            Body::stream(Watched { body: InPieces::new(body), request: self })
        } else {
            Body::stream(Watched { body, request: self })
        }
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        self.0.unfinished.fetch_sub(1, Relaxed);
    }
}

struct Watched<B> {
    body: B,
    request: Unfinished,
}

impl<B: http_body::Body<Data = Bytes, Error = BoxError> + Unpin> http_body::Body for Watched<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let activity = self.request.activity();
        // hyper would queue several more frames for a slow reader. The socket wakes the task.
        if activity.write_is_blocked.load(Relaxed) && !activity.is_http2.load(Relaxed) {
            return Poll::Pending;
        }
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimedOut {
    SlowHead,
    SlowReader,
    Idle,
}

/// How long something has been so while a count stood still.
#[derive(Default)]
struct Streak(Option<(u32, Duration)>);

impl Streak {
    fn extend(&mut self, holds: bool, count: &AtomicU32, tick: Duration) -> Duration {
        let count = count.load(Relaxed);
        let lasted = self
            .0
            .filter(|&(then, _)| then == count)
            .map_or(Duration::ZERO, |(_, lasted)| lasted + tick);
        self.0 = holds.then_some((count, lasted));
        if holds { lasted } else { Duration::ZERO }
    }
}

pub struct Watchdog {
    pub tick: Duration,
    head_timeout: Duration,
    send_timeout: Duration,
    idle_timeout: Duration,
    head: Streak,
    blocked: Streak,
    idle: Streak,
}

impl Watchdog {
    pub fn new(limits: &Limits) -> Self {
        let Limits { head_timeout, send_timeout, idle_timeout, .. } = *limits;
        let tick = head_timeout.min(send_timeout).min(idle_timeout) / 5;
        let [blocked, idle] = Default::default();
        // The first head is awaited from the moment of connecting.
        Self {
            tick,
            head_timeout,
            send_timeout,
            idle_timeout,
            head: Streak(Some((0, Duration::ZERO))),
            blocked,
            idle,
        }
    }

    /// Call it once a tick. `is_closing` is whether the connection has been asked to close.
    pub fn inspect(&mut self, activity: &Activity, is_closing: bool) -> Option<TimedOut> {
        let (tick, is_http2) = (self.tick, activity.is_http2.load(Relaxed));
        let is_quiet = activity.unfinished.load(Relaxed) == 0;
        let awaits_head = !is_http2
            && is_quiet
            && (activity.in_head.load(Relaxed) || activity.requests.load(Relaxed) == 0);
        let is_blocked = activity.write_is_blocked.load(Relaxed) || (is_closing && is_quiet);

        let head = self.head.extend(awaits_head, &activity.requests, tick);
        let blocked = self.blocked.extend(is_blocked, &activity.writes, tick);
        let idle = self.idle.extend(is_quiet, &activity.requests, tick);
        if blocked >= self.send_timeout {
            Some(TimedOut::SlowReader)
        } else if head >= self.head_timeout {
            Some(TimedOut::SlowHead)
        } else {
            (idle >= self.idle_timeout).then_some(TimedOut::Idle)
        }
    }
}
