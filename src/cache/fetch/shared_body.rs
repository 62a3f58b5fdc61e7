//! A body that one task writes while any number of readers follow, each at its own pace.
//!
//! While the body may yet be stored, all of it is kept and the writer never waits. If it turns out
//! not to be storable, it becomes a window: the writer keeps just ahead of the quickest reader, and
//! what every reader has passed is dropped. A reader that falls out of the window is told so.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::model::{Budget, Buffer, BufferPermit, Error, SMALL_BODY};

/// The most that a reader is given at once.
const PIECE: usize = SMALL_BODY;
/// The part of the window that needs no room in the budget, so that one reader is always served.
const FREE_WINDOW: usize = 4 * PIECE;

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    grew: Notify,
    was_read: Notify,
}

#[derive(Default)]
struct State {
    /// The whole body so far, while it may yet be stored.
    filling: Option<Buffer>,
    /// Otherwise what is kept of it, each chunk with its offset.
    chunks: VecDeque<(u64, Bytes)>,
    size: u64,
    end: Option<Result<(), Error>>,
    /// Each reader's offset.
    readers: HashMap<u64, u64>,
    readers_made: u64,
}

impl State {
    fn freeze(&mut self) -> Bytes {
        let whole = self.filling.take().unwrap_or_default().freeze();
        self.chunks.extend((!whole.is_empty()).then(|| (0, whole.clone())));
        whole
    }

    /// Nothing if the bytes at `offset`, which is below `size`, have been dropped.
    fn piece_at(&self, offset: u64) -> Option<Bytes> {
        let piece = |start: usize, length: usize| start..length.min(start + PIECE);
        if let Some(filling) = self.filling.as_ref().map(Buffer::as_slice) {
            return Some(Bytes::copy_from_slice(&filling[piece(offset as usize, filling.len())]));
        }
        let index = self.chunks.partition_point(|(start, _)| *start <= offset).checked_sub(1)?;
        let (start, chunk) = &self.chunks[index];
        Some(chunk.slice(piece((offset - start) as usize, chunk.len())))
    }
}

/// Dropped before its end, it breaks the body for its readers.
pub struct BodyWriter {
    shared: Arc<Shared>,
    /// Where the body stopped being storable, and the bytes in the chunks from there on. The chunk
    /// before that counts in the budget by itself.
    window_start: u64,
    window: usize,
}

pub struct BodyReader {
    shared: Arc<Shared>,
    id: u64,
    offset: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum ReadError {
    Broke(Error),
    /// Others have read so far ahead that the next bytes are gone.
    FellBehind,
}

/// Starts with what has been read already.
pub fn channel(start: Buffer) -> (BodyWriter, BodyReader) {
    let size = start.as_slice().len() as u64;
    let state = Mutex::new(State { filling: Some(start), size, ..State::default() });
    let shared = Arc::new(Shared { state, ..Shared::default() });
    (BodyWriter { shared: shared.clone(), window_start: 0, window: 0 }, BodyReader::at(shared, 0))
}

impl BodyWriter {
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.shared.state.lock());
        self.shared.grew.notify_waiters();
        result
    }

    /// Adds to a body that may yet be stored, and gives its size.
    pub fn append(&self, chunk: &[u8]) -> usize {
        self.change(|state| {
            state.filling.get_or_insert_default().extend(chunk);
            state.size += chunk.len() as u64;
            state.size as usize
        })
    }

    /// Whether the budget has room for what has been appended.
    pub fn try_reserve(&self, budget: &Arc<Budget>) -> bool {
        let state = &mut *self.shared.state.lock();
        state
            .filling
            .as_mut()
            .is_some_and(|all| all.try_reserve(state.size as usize, false, budget))
    }

    /// Ends a body that is to be stored, and gives all of it.
    pub fn into_whole(self, budget: &Arc<Budget>) -> Bytes {
        self.change(|state| {
            state.end = Some(Ok(()));
            let whole = state.freeze();
            state.chunks.iter_mut().for_each(|(_, chunk)| *chunk = budget.lend(chunk));
            whole
        })
    }

    pub fn end(&self, result: Result<(), Error>) {
        self.change(|state| state.end = Some(result));
    }

    /// The body will not be stored. From here on it takes only [`Self::slide`].
    pub fn become_window(&mut self) {
        self.window_start = self.change(State::freeze).len() as u64;
    }

    /// Returns once `holds` is true of the quickest reader's distance from the end, which is
    /// nothing if every reader has left.
    async fn until(&self, holds: impl Fn(Option<u64>) -> bool) -> Option<u64> {
        loop {
            let was_read = self.shared.was_read.notified();
            let distance = {
                let state = &mut *self.shared.state.lock();
                let slowest = state.readers.values().min().copied().unwrap_or(state.size);
                // The first chunk is the largest by far, and need not wait for the next to come.
                state.chunks.pop_front_if(|(start, _)| {
                    *start < self.window_start && self.window_start <= slowest
                });
                state.readers.values().max().map(|quickest| state.size - quickest)
            };
            if holds(distance) {
                return distance;
            }
            was_read.await;
        }
    }

    /// Returns once a reader is near the end. Gives false if every reader has left.
    pub async fn is_wanted(&self) -> bool {
        self.until(|distance| distance.is_none_or(|distance| distance < PIECE as u64))
            .await
            .is_some()
    }

    pub async fn is_abandoned(&self) {
        self.until(|distance| distance.is_none()).await;
    }

    /// Adds to the window. Slower readers keep their place while they lag by at most `limit`, and
    /// while `permit` can grow to hold what they have yet to read.
    pub fn slide(&mut self, chunk: &[u8], limit: usize, permit: &mut BufferPermit) {
        let cost = |chunk: &[u8]| chunk.len() + size_of::<(u64, Bytes)>();
        let (window_start, mut window) = (self.window_start, self.window + cost(chunk));
        self.change(|state| {
            // A copy, so that the window pins none of a connection's buffers.
            state.chunks.push_back((state.size, Bytes::copy_from_slice(chunk)));
            state.size += chunk.len() as u64;
            let offsets = || state.readers.values().copied();
            let (slowest, quickest) =
                (offsets().min().unwrap_or(state.size), offsets().max().unwrap_or(state.size));
            while let Some((start, oldest)) = state.chunks.front() {
                let (end, counted) =
                    (start + oldest.len() as u64, window.saturating_sub(FREE_WINDOW));
                let has_room = counted <= limit && permit.try_resize(counted);
                if end > slowest && has_room || end > quickest {
                    break;
                }
                if *start >= window_start {
                    window -= cost(oldest);
                }
                state.chunks.pop_front();
            }
        });
        self.window = window;
    }
}

impl Drop for BodyWriter {
    fn drop(&mut self) {
        self.change(|state| _ = state.end.get_or_insert(Err(Error::OriginBroke)));
    }
}

impl BodyReader {
    fn at(shared: Arc<Shared>, offset: u64) -> Self {
        let id = {
            let state = &mut *shared.state.lock();
            state.readers_made += 1;
            state.readers.insert(state.readers_made, offset);
            state.readers_made
        };
        Self { shared, id, offset }
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>, ReadError> {
        loop {
            let grew = self.shared.grew.notified();
            {
                let state = &mut *self.shared.state.lock();
                if self.offset < state.size {
                    let piece = state.piece_at(self.offset).ok_or(ReadError::FellBehind)?;
                    self.offset += piece.len() as u64;
                    state.readers.insert(self.id, self.offset);
                    self.shared.was_read.notify_waiters();
                    return Ok(Some(piece));
                }
                if let Some(end) = state.end {
                    return end.map(|()| None).map_err(ReadError::Broke);
                }
            }
            grew.await;
        }
    }
}

impl Clone for BodyReader {
    fn clone(&self) -> Self {
        Self::at(self.shared.clone(), self.offset)
    }
}

impl Drop for BodyReader {
    fn drop(&mut self) {
        self.shared.state.lock().readers.remove(&self.id);
        self.shared.was_read.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Use;
    use futures_util::FutureExt;
    use proptest::prelude::*;

    fn next(reader: &mut BodyReader) -> Option<Result<Option<Bytes>, ReadError>> {
        reader.next().now_or_never()
    }

    #[test]
    fn a_late_reader_starts_at_the_beginning_and_each_sees_a_break() {
        let (writer, mut early) = channel(Buffer::default());
        let mut late = early.clone();
        assert_eq!(next(&mut early), None);
        writer.append(b"one ");
        assert_eq!(next(&mut early), Some(Ok(Some("one ".into()))));
        writer.append(b"two");
        drop(writer);
        assert_eq!(next(&mut early), Some(Ok(Some("two".into()))));
        assert_eq!(next(&mut late), Some(Ok(Some("one two".into()))));
        for reader in [&mut early, &mut late] {
            assert_eq!(next(reader), Some(Err(ReadError::Broke(Error::OriginBroke))));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        /// Each step writes a chunk of some size if one is wanted, or has one of three readers read.
        #[test]
        fn a_window_is_bounded_and_its_readers_get_every_byte_or_are_told(
            steps in prop::collection::vec((0..5usize, 1..2 * PIECE), 0..60), start in 0..3 * PIECE,
        ) {
            const LIMIT: usize = 2 * PIECE;
            static BODY: std::sync::LazyLock<Vec<u8>> =
                std::sync::LazyLock::new(|| (0..130 * PIECE).map(|at| (at % 251) as u8).collect());
            let (mut writer, first) = channel(Buffer::default());
            let mut permit = Budget::new(0, 0).count(Use::Held, 0);
            let (mut readers, mut written) = ([first.clone(), first.clone(), first], start);
            writer.append(&BODY[..start]);
            writer.become_window();
            for (actor, size) in steps {
                let quickest = readers.iter().map(|reader| reader.offset).max().unwrap();
                if let Some(reader) = readers.get_mut(actor) {
                    let at = reader.offset as usize;
                    match next(reader) {
                        Some(Ok(Some(piece))) => prop_assert!(!piece.is_empty() && piece == BODY[at..at + piece.len()]),
                        Some(Err(ReadError::FellBehind)) => {
                            prop_assert!((at as u64) < quickest && written - at > LIMIT);
                        }
                        other => prop_assert!(other.is_none() && at == written),
                    }
                } else if writer.is_wanted().now_or_never().is_some() {
                    writer.slide(&BODY[written..written + size], LIMIT, &mut permit);
                    written += size;
                    prop_assert!(writer.window <= LIMIT + FREE_WINDOW);
                }
            }
        }
    }
}
