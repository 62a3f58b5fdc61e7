//! One client connection, in HTTP/1.1 or HTTP/2, from its first byte to its close.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::{HeaderValue, StatusCode, header};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use hyper_util::server::conn::auto;
use metrics::Counter;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::activity::{Activity, TimedOut, Unfinished, Watchdog, bump};
use super::gathering::Gathering;
use super::handler::{Handled, Handler, Peer};
use super::occupancy::Occupant;
use super::socket::Socket;
use super::streams::{self, Streams};
use crate::config::Limits;
use crate::model::Response;

/// In a drain, how long an idle HTTP/1.1 connection stays open. A request that is already on its
/// way is then answered, with `Connection: close`, and not lost.
const DRAIN_GRACE: Duration = Duration::from_millis(500);

/// An HTTP/2 upload that its origin is not reading holds this much of the connection's window.
const STREAM_WINDOW: u32 = 512 * 1024;
const CONNECTION_WINDOW: u32 = 32 * STREAM_WINDOW;

/// What all of a listener's connections have in common.
pub struct Connections<H> {
    pub handler: H,
    pub drain: CancellationToken,
    pub slow_heads: Counter,
    pub slow_readers: Counter,
}

enum Responding {
    Ready(Option<Response>),
    Waiting(BoxFuture<'static, Response>, Option<Unfinished>),
}

impl Future for Responding {
    type Output = Result<Response, Infallible>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let finished = "a future is not polled after it has finished";
        Poll::Ready(Ok(match self.get_mut() {
            Self::Ready(response) => response.take().expect(finished),
            Self::Waiting(response, request) => {
                let mut response = ready!(streams::report(response.as_mut().poll(cx)));
                let request = request.take().expect(finished);
                announce_close(&mut response, request.activity());
                response.map(|body| request.until_end_of(body))
            }
        }))
    }
}

fn announce_close(response: &mut Response, activity: &Activity) {
    let closes = activity.draining.load(Relaxed) && !activity.is_http2.load(Relaxed);
    if closes && response.status() != StatusCode::SWITCHING_PROTOCOLS {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
}

fn builder(limits: &Limits, resets: Counter) -> auto::Builder<Streams> {
    // Twice the limit, so that a head which is a little too large gets a refusal that says why.
    let largest_head = 2 * (limits.max_head.as_u64() + limits.max_url.as_u64());
    let mut builder = auto::Builder::new(Streams { send_timeout: limits.send_timeout, resets });
    builder.http1().max_buf_size(largest_head as usize).header_read_timeout(None);
    builder
        .http2()
        .max_header_list_size(largest_head as u32)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW);
    builder
}

pub async fn serve<H: Handler, S: AsyncRead + AsyncWrite + Unpin + Send + 'static>(
    listener: Arc<Connections<H>>,
    stream: S,
    peer: Peer,
    occupant: Occupant,
    limits: Limits,
) {
    let activity = Arc::new(Activity::default());
    let service = service_fn(|request| {
        bump(&activity.requests);
        activity.in_head.store(false, Relaxed);
        let handled = listener.handler.handle(request, peer);
        activity.has_waited.store(matches!(handled, Handled::Later(_)), Relaxed);
        match handled {
            Handled::Now(mut response) => {
                announce_close(&mut response, &activity);
                if activity.sends_in_steps(response.body()) {
                    response = response.map(|body| Unfinished::new(&activity).until_end_of(body));
                }
                Responding::Ready(Some(response))
            }
            Handled::Later(response) => {
                Responding::Waiting(response, Some(Unfinished::new(&activity)))
            }
        }
    });
    let socket = Socket { stream, activity: activity.clone(), _occupant: occupant };
    let socket = TokioIo::new(Gathering::new(socket, activity.clone()));
    let builder = builder(&limits, listener.slow_readers.clone());
    let mut connection = pin!(builder.serve_connection_with_upgrades(socket, service));
    let mut watchdog = Watchdog::new(&limits);
    // A token of its own, since waiting on the shared one would take a shared lock.
    let drain = listener.drain.child_token();
    let mut is_closing = false;
    loop {
        let mut pause = watchdog.tick;
        let mut alarm = pin!(async {
            if !activity.draining.load(Relaxed) {
                if drain.run_until_cancelled(sleep(pause)).await.is_some() {
                    return;
                }
                activity.draining.store(true, Relaxed);
                pause = if activity.is_http2.load(Relaxed) { Duration::ZERO } else { DRAIN_GRACE };
            }
            sleep(pause).await;
        });
        let has_ended = poll_fn(|cx| {
            bump(&activity.turns);
            match connection.as_mut().poll(cx) {
                Poll::Ready(_) => Poll::Ready(true),
                Poll::Pending => alarm.as_mut().poll(cx).map(|()| false),
            }
        });
        if has_ended.await {
            return;
        }
        let timed_out = watchdog.inspect(&activity, is_closing);
        match timed_out {
            Some(TimedOut::SlowReader) => return listener.slow_readers.increment(1),
            Some(TimedOut::SlowHead) if !activity.in_head.load(Relaxed) => return,
            Some(TimedOut::SlowHead) => {
                listener.slow_heads.increment(1);
                activity.head_is_late.store(true, Relaxed);
            }
            Some(TimedOut::Idle) | None => {}
        }
        let should_close = activity.draining.load(Relaxed) || timed_out == Some(TimedOut::Idle);
        if should_close && !std::mem::replace(&mut is_closing, true) {
            connection.as_mut().graceful_shutdown();
        }
    }
}
