//! The memory that running fetches hold.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

/// The unit of [`Buffers`]. A body smaller than this is not counted.
pub(super) const BLOCK: usize = 16 * 1024;
const ROOM_PATIENCE: Duration = Duration::from_secs(2);
/// A connection's read buffer grows with its bodies up to this, and reqwest has no setting for it.
pub(super) const READ_BUFFER: usize = 512 * 1024;

/// The cap on the bytes that all running fetches have buffered.
pub struct Buffers {
    blocks: Arc<Semaphore>,
    total: usize,
    /// The bytes in the read buffers of the fetches that hold room or wait for it.
    read_buffers: Arc<AtomicUsize>,
}

impl Buffers {
    pub fn new(bytes: u64) -> Self {
        let total = (bytes as usize / BLOCK).clamp(1, u32::MAX as usize);
        Self { blocks: Arc::new(Semaphore::new(total)), total, read_buffers: Arc::default() }
    }

    /// The buffered bodies, half as much again for their copies on the way to Redis, and the
    /// connections' own buffers.
    pub fn footprint(&self) -> u64 {
        let buffered = (self.total - self.blocks.available_permits()) * BLOCK;
        (buffered * 3 / 2 + self.read_buffers.load(Relaxed)) as u64
    }
}

/// A share of [`Buffers`], given back when dropped.
#[derive(Default)]
pub struct Room {
    blocks: Option<OwnedSemaphorePermit>,
    read_buffer: Option<Counted>,
}

struct Counted {
    bytes: usize,
    total: Arc<AtomicUsize>,
}

impl Counted {
    fn new(bytes: usize, total: &Arc<AtomicUsize>) -> Self {
        total.fetch_add(bytes, Relaxed);
        Self { bytes, total: total.clone() }
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Relaxed);
    }
}

impl Room {
    /// Whether it now holds `bytes`. A body may have all the room there is, however large it is.
    pub(super) async fn grow_to(&mut self, bytes: usize, buffers: &Buffers) -> bool {
        let held = self.blocks.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
        let shortfall = (bytes / BLOCK).min(buffers.total).saturating_sub(held) as u32;
        if shortfall == 0 {
            return true;
        }
        self.read_buffer = Some(Counted::new(READ_BUFFER.min(2 * bytes), &buffers.read_buffers));
        // Only a body that holds no room yet may wait for some, or all could wait for each other.
        let patience = if held == 0 { ROOM_PATIENCE } else { Duration::ZERO };
        let blocks = buffers.blocks.clone().acquire_many_owned(shortfall);
        let Ok(Ok(blocks)) = Box::pin(timeout(patience, blocks)).await else { return false };
        match &mut self.blocks {
            Some(held) => held.merge(blocks),
            none => *none = Some(blocks),
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_footprint_is_that_of_running_fetches_alone() {
        const MIB: usize = 1 << 20;
        let buffers = Buffers::new(8 << 20);
        let [mut small, mut large] = [Room::default(), Room::default()];
        assert!(small.grow_to(BLOCK - 1, &buffers).await);
        assert_eq!(buffers.footprint(), 0);
        assert!(large.grow_to(MIB, &buffers).await && large.grow_to(2 * MIB, &buffers).await);
        assert_eq!(buffers.footprint() as usize, 3 * MIB + READ_BUFFER);
        drop(large);
        assert_eq!(buffers.footprint(), 0);
    }
}
