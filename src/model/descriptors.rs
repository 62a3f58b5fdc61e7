//! Running out of file descriptors, which is this node's trouble and no origin's.

use std::error::Error;
use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::time::{self, LONG_AGO, Millis, SECOND};

const SPARES: usize = 8;
const WARNING_PAUSE: Millis = 10 * SECOND;

fn spare() -> io::Result<File> {
    File::open("/dev/null")
}

fn is_exhaustion(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// Whether `error` came of having no descriptor left, in which case the log says so.
pub fn explains(error: &(dyn Error + 'static)) -> bool {
    static WARNED: AtomicI64 = AtomicI64::new(LONG_AGO);
    let mut causes = std::iter::successors(Some(error), |&error| error.source());
    // A name look-up does not say why it failed, so the state of things is asked too.
    let ran_out = causes.any(|cause| cause.downcast_ref().is_some_and(is_exhaustion))
        || spare().is_err_and(|error| is_exhaustion(&error));
    let now = time::unix_now();
    if ran_out && now - WARNED.load(Relaxed) > WARNING_PAUSE {
        WARNED.store(now, Relaxed);
        tracing::error!(
            limit = rlimit::Resource::NOFILE.get_soft().unwrap_or_default(),
            "out of file descriptors; raise the limit (ulimit -n), or lower limits.max_connections"
        );
    }
    ran_out
}

/// Descriptors that are held only to be given up, so that the admin listener can still accept.
#[derive(Default)]
pub struct Reserve(Mutex<Vec<File>>);

impl Reserve {
    /// Takes back what was given up, if it is free.
    pub fn refill(&self) {
        let mut spares = self.0.lock();
        let lacking = SPARES - spares.len();
        spares.extend(std::iter::repeat_with(spare).take(lacking).map_while(Result::ok));
    }

    /// Frees one descriptor for `take` to use, and does not let it be refilled meanwhile.
    pub fn lend<T>(&self, take: impl FnOnce() -> T) -> T {
        let mut spares = self.0.lock();
        spares.pop();
        take()
    }
}
