//! Gathering a connection's small writes into one `send`.
//!
//! In HTTP/2, and after a response that had to be waited for, the send is also put off until the
//! other ready connections have had their turn. Several streams can then share it, and a busy
//! thread makes its sends back to back, which keeps the processor's caches warm and wakes local
//! peers less often. On a quiet thread the turn comes round at once.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::activity::Activity;

/// An HTTP/2 frame and a head. Copying more would cost more than it saves.
const LARGEST_HELD_WRITE: usize = 18 * 1024;
const MOST_HELD: usize = 64 * 1024;

pub struct Gathering<S: AsyncWrite + Unpin> {
    stream: S,
    activity: Arc<Activity>,
    /// Has no memory while it is empty, so that an idle connection costs nothing.
    held: Vec<u8>,
    /// The turn in which a flush was put off, until it has been made.
    put_off_in: Option<u32>,
}

impl<S: AsyncWrite + Unpin> Gathering<S> {
    pub fn new(stream: S, activity: Arc<Activity>) -> Self {
        Self { stream, activity, held: Vec::new(), put_off_in: None }
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.held.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, &self.held))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                sent if sent == self.held.len() => self.held = Vec::new(),
                sent => drop(self.held.drain(..sent)),
            }
        }
        Poll::Ready(Ok(()))
    }

    fn poll_send_and_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(cx))?;
        ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
        self.put_off_in = None;
        Poll::Ready(Ok(()))
    }

    /// h2 flushes after each frame and waits for the result, so it is told that the flush is done.
    /// It also reads in each turn, and the flush is made then.
    fn flushes_on_read(&self) -> bool {
        self.activity.is_http2.load(Relaxed)
    }
}

/// hyper gives up on a connection at an error without waiting for what it has written.
impl<S: AsyncWrite + Unpin> Drop for Gathering<S> {
    fn drop(&mut self) {
        let _ = self.poll_send(&mut Context::from_waker(Waker::noop()));
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Gathering<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let is_due = |turn| this.flushes_on_read() && turn != this.activity.turns.load(Relaxed);
        if this.put_off_in.is_some_and(is_due) {
            // A client that is slow to read may still be heard.
            let _ = this.poll_send_and_flush(cx)?;
        }
        Pin::new(&mut this.stream).poll_read(cx, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Gathering<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        let size = pieces.iter().map(|piece| piece.len()).sum();
        if size > LARGEST_HELD_WRITE || this.held.len() + size > MOST_HELD {
            ready!(this.poll_send(cx))?;
        }
        if size > LARGEST_HELD_WRITE {
            return Pin::new(&mut this.stream).poll_write_vectored(cx, pieces);
        }
        this.held.reserve(size);
        pieces.iter().for_each(|piece| this.held.extend_from_slice(piece));
        Poll::Ready(Ok(size))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let is_worth_holding = this.flushes_on_read() || this.activity.has_waited.load(Relaxed);
        let is_first_ask = is_worth_holding && this.put_off_in.is_none() && !this.held.is_empty();
        if is_first_ask {
            this.put_off_in = Some(this.activity.turns.load(Relaxed));
            cx.waker().wake_by_ref();
        }
        match this.put_off_in {
            Some(_) if this.flushes_on_read() => Poll::Ready(Ok(())),
            _ if is_first_ask => Poll::Pending,
            _ => this.poll_send_and_flush(cx),
        }
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        ready!(this.poll_send(cx))?;
        Pin::new(&mut this.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    /// Takes as many bytes at each write as its script says, and is blocked at a zero.
    struct Wire<'a> {
        appetite: std::iter::Cycle<std::slice::Iter<'a, usize>>,
        sends: &'a mut Vec<Vec<u8>>,
    }

    impl AsyncWrite for Wire<'_> {
        fn poll_write(
            mut self: Pin<&mut Self>,
            _: &mut Context<'_>,
            bytes: &[u8],
        ) -> Poll<io::Result<usize>> {
            match bytes.len().min(*self.appetite.next().unwrap()) {
                0 => Poll::Pending,
                taken => {
                    self.sends.push(bytes[..taken].into());
                    Poll::Ready(Ok(taken))
                }
            }
        }

        fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
            Poll::Ready(Ok(()))
        }

        fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
            Poll::Ready(Ok(()))
        }
    }

    impl AsyncRead for Wire<'_> {
        fn poll_read(
            self: Pin<&mut Self>,
            _: &mut Context<'_>,
            _: &mut ReadBuf<'_>,
        ) -> Poll<io::Result<()>> {
            Poll::Pending
        }
    }

    /// Writes and flushes each message as hyper does, then polls for reads as an idle connection does.
    fn sends(
        [is_http2, has_waited]: [bool; 2],
        messages: &[Vec<u8>],
        appetite: &[usize],
    ) -> Vec<Vec<u8>> {
        let (mut sends, activity) = (Vec::new(), Arc::<Activity>::default());
        activity.is_http2.store(is_http2, Relaxed);
        activity.has_waited.store(has_waited, Relaxed);
        let wire = Wire { appetite: appetite.iter().cycle(), sends: &mut sends };
        let mut gathering = Gathering::new(wire, activity.clone());
        let cx = &mut Context::from_waker(Waker::noop());
        let read = |gathering: &mut Gathering<Wire>, cx: &mut Context| {
            assert!(Pin::new(gathering).poll_read(cx, &mut ReadBuf::new(&mut [0])).is_pending());
        };
        for mut rest in messages.iter().map(Vec::as_slice) {
            read(&mut gathering, cx);
            while !rest.is_empty() {
                if let Poll::Ready(written) = Pin::new(&mut gathering).poll_write(cx, rest) {
                    rest = &rest[written.unwrap()..];
                }
                assert!(gathering.held.len() <= MOST_HELD);
            }
            while Pin::new(&mut gathering).poll_flush(cx).is_pending() {}
        }
        while gathering.put_off_in.is_some() {
            activity.turns.fetch_add(1, Relaxed);
            read(&mut gathering, cx);
        }
        assert_eq!(gathering.held.capacity(), 0);
        drop(gathering);
        sends
    }

    #[test]
    fn http2_frames_of_one_turn_share_a_send() {
        assert_eq!(sends([true, false], &[vec![1], vec![2], vec![3]], &[usize::MAX]), [[1, 2, 3]]);
    }

    #[test]
    fn what_is_held_is_sent_when_the_connection_is_dropped() {
        let mut sends = Vec::new();
        let wire = Wire { appetite: [usize::MAX].iter().cycle(), sends: &mut sends };
        let mut gathering = Gathering::new(wire, Arc::default());
        let written =
            Pin::new(&mut gathering).poll_write(&mut Context::from_waker(Waker::noop()), b"last");
        drop(gathering);
        assert!(written.is_ready() && sends == [b"last"]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_byte_arrives_in_order(
            sizes in prop::collection::vec(prop_oneof![1..100usize, 15_000..21_000usize], 0..12),
            appetite in prop::collection::vec(prop_oneof![Just(0), 500..90_000usize], 0..5),
            is_http2: bool,
            has_waited: bool,
        ) {
            let messages: Vec<_> = sizes.iter().zip(0..).map(|(&size, mark)| vec![mark; size]).collect();
            let appetite = [&appetite[..], &[700]].concat();
            prop_assert!(sends([is_http2, has_waited], &messages, &appetite).concat() == messages.concat());
        }
    }
}
