//! Work that takes too long for a request thread, such as compressing a body.

use std::sync::Arc;

use tokio::sync::Semaphore;

/// Work on more bytes than this takes milliseconds.
const LARGE: usize = 256 * 1024;

/// Bounds the threads that do such work, and with them the memory that they work in. Small and
/// large jobs queue apart, so that a small one never waits for a large one.
pub struct Offload {
    small: Arc<Semaphore>,
    large: Arc<Semaphore>,
}

impl Offload {
    /// Large jobs get half of the cores, and leave the rest to requests.
    pub fn new(cores: usize) -> Self {
        let lane = |threads| Arc::new(Semaphore::new(threads));
        Self { small: lane(cores), large: lane(cores.div_ceil(2)) }
    }

    /// `bytes` is about how much `work` goes through. Once begun, it is carried through. Gives
    /// nothing if it panics.
    pub async fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let lane = if bytes > LARGE { &self.large } else { &self.small };
        let turn = lane.clone().acquire_owned().await;
        tokio::task::spawn_blocking(move || (work(), turn).0).await.ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_small_job_passes_a_queue_of_large_ones() {
        let offload = Offload::new(2);
        let (open, gate) = std::sync::mpsc::channel::<()>();
        let first = offload.run(LARGE + 1, move || gate.recv());
        let queued = futures_util::future::join_all((0..5).map(|_| offload.run(LARGE + 1, || ())));
        let small = async { offload.run(LARGE, move || open.send(())).await };
        assert_eq!(tokio::join!(biased; first, queued, small).0, Some(Ok(())));
    }
}
