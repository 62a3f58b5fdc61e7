//! Names for nodes, leases and records.

/// A name that no other node will pick. It is not a secret.
pub fn random() -> u64 {
    thread_local! {
        static SOURCE: std::cell::RefCell<fastrand::Rng> = std::cell::RefCell::new(
            fastrand::Rng::with_seed(getrandom::u64().expect("the system has no randomness")),
        );
    }
    SOURCE.with_borrow_mut(|source| source.u64(1..))
}
