//! HTTP/2 streams, each with a deadline of its own.
//!
//! A client can pause one stream by flow control while its socket stays busy. hyper then stops
//! polling that body, so the body can notice nothing. Instead it leaves word of its last frame with
//! the stream's task, which resets the stream if no more is asked for within `send_timeout`.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http_body::{Body as _, Frame, SizeHint};
use metrics::Counter;
use tokio::time::{Instant, sleep};

use crate::model::{Body, BoxError};

/// hyper takes a frame whole if the client has room for one byte, so no frame is larger than this.
pub const PIECE: usize = 64 * 1024;

tokio::task_local! {
    /// Since when the stream has waited for its client. Nothing while it waits for the gateway.
    static AWAITS_CLIENT: Cell<Option<Instant>>;
}

/// Tells the stream's task, if there is one, whether hyper got what it asked the gateway for.
pub fn report<T>(polled: Poll<T>) -> Poll<T> {
    let _ = AWAITS_CLIENT.try_with(|since| since.set(polled.is_ready().then(Instant::now)));
    polled
}

/// Runs a connection's streams. One that is answered at once, as a hit is, needs no task.
#[derive(Clone)]
pub struct Streams {
    pub send_timeout: Duration,
    pub resets: Counter,
}

impl Streams {
    async fn run(self, mut stream: Pin<Box<impl Future<Output = ()>>>) {
        // Set for the earliest time that the deadline could be, and moved on when it rings.
        let mut alarm = pin!(sleep(self.send_timeout));
        let has_ended = poll_fn(|cx| {
            if stream.as_mut().poll(cx).is_ready() {
                return Poll::Ready(true);
            }
            loop {
                let Some(since) = AWAITS_CLIENT.with(Cell::get) else { return Poll::Pending };
                ready!(alarm.as_mut().poll(cx));
                if since.elapsed() >= self.send_timeout {
                    return Poll::Ready(false);
                }
                alarm.as_mut().reset(since + self.send_timeout);
            }
        });
        if !has_ended.await {
            self.resets.increment(1);
        }
    }
}

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Streams {
    fn execute(&self, stream: F) {
        let mut stream = Box::pin(stream);
        if stream.as_mut().now_or_never().is_none() {
            let since = Cell::new(Some(Instant::now()));
            tokio::spawn(AWAITS_CLIENT.scope(since, self.clone().run(stream)));
        }
    }
}

/// A body that hyper is given a piece at a time.
pub struct InPieces {
    body: Body,
    /// What is left of the body's latest frame.
    rest: Bytes,
}

impl InPieces {
    pub fn new(body: Body) -> Self {
        Self { body, rest: Bytes::new() }
    }

    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if self.rest.is_empty() {
            match ready!(Pin::new(&mut self.body).poll_frame(cx)) {
                Some(Ok(frame)) if frame.data_ref().is_some_and(|data| data.len() > PIECE) => {
                    self.rest = frame.into_data().unwrap_or_default();
                }
                other => return Poll::Ready(other),
            }
        }
        let piece = match self.rest.len() > PIECE {
            true => self.rest.split_to(PIECE),
            // The last piece can outlive the task. As a slice it would keep the whole body alive.
            false => Bytes::copy_from_slice(&std::mem::take(&mut self.rest)),
        };
        Poll::Ready(Some(Ok(Frame::data(piece))))
    }
}

impl http_body::Body for InPieces {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        report(self.get_mut().poll_piece(cx))
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_empty() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let left = self.body.size_hint().exact();
        left.map(|left| SizeHint::with_exact(left + self.rest.len() as u64)).unwrap_or_default()
    }
}
