//! A client's socket, reporting what it does to the connection's [`Activity`].

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::activity::{Activity, bump};
use super::occupancy::Occupant;
use crate::model::{Body, CACHE_STATUS, Error, Outcome};

pub struct Socket<S> {
    pub stream: S,
    pub activity: Arc<Activity>,
    /// Here, so that a WebSocket keeps its place under the limit after its upgrade.
    pub _occupant: Occupant,
}

/// An error as HTTP/1.1 text, for a client whose request hyper has not read.
pub fn raw_refusal(error: Error) -> Vec<u8> {
    let (mut head, body) = error.to_response().into_parts();
    let body = if let Body::Whole(bytes) = body { bytes } else { Default::default() };
    head.headers.insert(CACHE_STATUS, Outcome::Failed { why: None, error }.cache_status());
    let mut text = format!(
        "HTTP/1.1 {}\r\nconnection: close\r\ncontent-length: {}\r\n",
        head.status,
        body.len()
    );
    for (name, value) in &head.headers {
        text += &format!("{name}: {}\r\n", value.to_str().unwrap_or_default());
    }
    [text.as_bytes(), b"\r\n", &body].concat()
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Socket<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { stream, activity, .. } = self.get_mut();
        if activity.head_is_late.load(Relaxed) {
            // One try: a client that is not reading gets nothing more.
            let _ = Pin::new(stream).poll_write(cx, &raw_refusal(Error::SlowRequest));
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        ready!(Pin::new(stream).poll_read(cx, buffer))?;
        let is_first_read = activity.requests.load(Relaxed) == 0 && !activity.in_head.load(Relaxed);
        if is_first_read && buffer.filled().starts_with(b"PRI * HTTP/2") {
            activity.is_http2.store(true, Relaxed);
        }
        activity.in_head.store(activity.unfinished.load(Relaxed) == 0, Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl<S> Socket<S> {
    fn note_blocked(&self, is_blocked: bool, cx: &Context<'_>) {
        if self.activity.write_is_blocked.load(Relaxed) != is_blocked {
            self.activity.write_is_blocked.store(is_blocked, Relaxed);
            if !is_blocked {
                // A streamed body has been waiting for this.
                cx.waker().wake_by_ref();
            }
        }
    }

    fn note_write(
        &self,
        written: Poll<io::Result<usize>>,
        cx: &Context<'_>,
    ) -> Poll<io::Result<usize>> {
        self.note_blocked(written.is_pending(), cx);
        if written.is_ready() {
            bump(&self.activity.writes);
        }
        written
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Socket<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(cx, bytes);
        self.note_write(written, cx)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(cx, pieces);
        self.note_write(written, cx)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // TLS takes bytes into its own buffer, and blocks only here.
        let flushed = Pin::new(&mut self.stream).poll_flush(cx);
        self.note_blocked(flushed.is_pending(), cx);
        flushed
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
