//! A client's request body on its way to an origin.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::model::Error;

struct State {
    body: Incoming,
    started: bool,
    awaiting_client: bool,
    broke: bool,
    progress: Instant,
}

/// Shared between the call and the connection that sends it, so that the call can tell whose fault
/// a delay or a failure is, and can send an untouched body elsewhere.
#[derive(Clone)]
pub struct Upload {
    state: Arc<Mutex<State>>,
    client_timeout: Duration,
}

impl Upload {
    pub fn new(body: Incoming, client_timeout: Duration) -> Self {
        let progress = Instant::now();
        let state = State { body, started: false, awaiting_client: false, broke: false, progress };
        Self { state: Arc::new(Mutex::new(state)), client_timeout }
    }

    pub(super) fn is_untouched(&self) -> bool {
        !self.state.lock().started
    }

    pub(super) fn client_broke(&self) -> bool {
        self.state.lock().broke
    }

    /// When to give up on a call that was sent at `sent`, and on whom. Time counts from the last
    /// piece that moved, so a long upload is not cut short.
    pub(super) fn deadline(&self, sent: Instant, origin_timeout: Duration) -> (Instant, Error) {
        let state = self.state.lock();
        let since = state.progress.max(sent);
        match state.awaiting_client {
            true => (since + self.client_timeout, Error::SlowRequest),
            false => (since + origin_timeout, Error::OriginTimeout),
        }
    }

    /// The deadline can move closer, so it is looked at again at least this often.
    pub(super) fn check_every(&self, origin_timeout: Duration) -> Duration {
        self.client_timeout.min(origin_timeout)
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        let mut state = self.state.lock();
        let frame = Pin::new(&mut state.body).poll_frame(cx);
        if frame.is_ready() || !state.awaiting_client {
            state.progress = Instant::now();
        }
        state.started = true;
        state.awaiting_client = frame.is_pending();
        state.broke |= matches!(frame, Poll::Ready(Some(Err(_))));
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.state.lock().body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.state.lock().body.size_hint()
    }
}
