//! An origin's response body, which can be buffered, streamed, or the one and then the other.

use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use http_body::{Body, Frame, SizeHint};
use http_body_util::StreamBody;
use tokio::time::{Instant, Sleep, sleep};

use super::buffers::{BLOCK, Buffers, READ_BUFFER, Room};
use super::limits::Permit;
use crate::model::{self, Error};

pub enum Step {
    Chunk(Bytes),
    Complete,
    TooLarge,
    NoRoom,
}

/// Gives up on an origin that falls silent, and holds its permit until the body has been read.
pub struct OriginBody {
    /// A copy, so that it pins none of the connection's buffers.
    buffered: Vec<u8>,
    room: Room,
    rest: Option<reqwest::Body>,
    permit: Option<Permit>,
    idle_timeout: Duration,
    timer: Option<Pin<Box<Sleep>>>,
    timer_is_set: bool,
}

impl OriginBody {
    pub(super) fn new(body: reqwest::Body, permit: Option<Permit>, idle_timeout: Duration) -> Self {
        Self {
            buffered: Vec::new(),
            room: Room::default(),
            rest: Some(body),
            permit,
            idle_timeout,
            timer: None,
            timer_is_set: false,
        }
    }

    pub fn idle_timeout(&self) -> Duration {
        self.idle_timeout
    }

    pub fn buffered(&self) -> &[u8] {
        &self.buffered
    }

    pub fn discard_buffered(&mut self) {
        (self.buffered, self.room) = Default::default();
    }

    /// For a client. A small body has usually come with its head, and needs no stream.
    pub fn into_body(mut self) -> model::Body {
        let is_small = self.size_hint().exact().is_some_and(|length| length < BLOCK as u64);
        if let Some(rest) = self.rest.as_mut().filter(|_| is_small && self.buffered.is_empty()) {
            match Pin::new(&mut *rest).poll_frame(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(Some(Ok(frame))) => match frame.into_data() {
                    Ok(whole) if rest.is_end_stream() => return model::Body::Whole(whole),
                    first => self.buffered = first.unwrap_or_default().into(),
                },
                Poll::Ready(Some(Err(_))) => {
                    return model::Body::stream(StreamBody::new(stream::iter([Err(
                        Error::OriginBroke,
                    )])));
                }
                Poll::Ready(None) | Poll::Pending => {}
            }
        }
        model::Body::stream(self)
    }

    /// Takes what is buffered, with the room that it occupies.
    pub fn take_buffered(&mut self) -> (Bytes, Room) {
        let mut bytes = std::mem::take(&mut self.buffered);
        if bytes.capacity() > bytes.len() {
            // Allocators may shrink in place and keep the slack, which L1 would not count.
            bytes = bytes.as_slice().to_vec();
        }
        (bytes.into(), std::mem::take(&mut self.room))
    }

    /// Buffers one more chunk, unless the body is complete or cannot be held. Safe to cancel.
    pub async fn step(&mut self, limit: usize, buffers: &Buffers) -> Result<Step, Error> {
        let known = self.size_hint().exact().map(|length| length as usize);
        let size = known.unwrap_or(self.buffered.len());
        if size > limit {
            return Ok(Step::TooLarge);
        }
        if !self.room.grow_to(size, buffers).await {
            return Ok(Step::NoRoom);
        }
        self.buffered.reserve_exact(size - self.buffered.len());
        while let Some(frame) = std::future::poll_fn(|cx| self.poll_rest(cx)).await {
            if let Ok(chunk) = frame?.into_data() {
                let needed = self.buffered.len() + chunk.len();
                if needed > self.buffered.capacity().max(8 * BLOCK) {
                    // In few steps, since the allocator holds on to each smaller copy for a while.
                    let room = if needed < limit / 8 { 4 * needed } else { limit + READ_BUFFER }
                        .max(needed);
                    self.buffered.reserve_exact(room - self.buffered.len());
                }
                self.buffered.extend_from_slice(&chunk);
                return Ok(Step::Chunk(chunk));
            }
        }
        Ok(Step::Complete)
    }

    /// Buffers as much as it can, and gives the step that stopped it. Safe to cancel.
    pub async fn buffer(&mut self, limit: usize, buffers: &Buffers) -> Result<Step, Error> {
        loop {
            match self.step(limit, buffers).await? {
                Step::Chunk(_) => {}
                last => return Ok(last),
            }
        }
    }

    fn poll_rest(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let Some(rest) = &mut self.rest else { return Poll::Ready(None) };
        if let Poll::Ready(frame) = Pin::new(&mut *rest).poll_frame(cx) {
            self.timer_is_set = false;
            if frame.as_ref().is_none_or(|frame| frame.is_ok() && rest.is_end_stream()) {
                (self.rest, self.permit) = (None, None);
            }
            return Poll::Ready(frame.map(|frame| frame.map_err(|_| Error::OriginBroke)));
        }
        // The clock runs only while the origin is awaited, never while a slow client is.
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep(self.idle_timeout)));
        if !std::mem::replace(&mut self.timer_is_set, true) {
            timer.as_mut().reset(Instant::now() + self.idle_timeout);
        }
        ready!(timer.as_mut().poll(cx));
        Poll::Ready(Some(Err(Error::OriginTimeout)))
    }
}

impl Body for OriginBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        if !self.buffered.is_empty() {
            let buffered = std::mem::take(&mut self.buffered);
            return Poll::Ready(Some(Ok(Frame::data(buffered.into()))));
        }
        // Being polled again means that the buffered part has left.
        self.room = Room::default();
        self.poll_rest(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.buffered.is_empty() && self.rest.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let unread = self.rest.as_ref().map_or(Some(0), |rest| rest.size_hint().exact());
        let length = unread.and_then(|unread| unread.checked_add(self.buffered.len() as u64));
        length.map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}
