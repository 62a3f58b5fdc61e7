//! Header values that many responses in a row have in common, built once on each thread.

use std::cell::RefCell;

use http::HeaderValue;

const SLOTS: usize = 256;

pub struct Recent(RefCell<[Option<(i64, HeaderValue)>; SLOTS]>);

impl Recent {
    #[expect(clippy::new_without_default, reason = "a thread-local needs it to be const")]
    pub const fn new() -> Self {
        Self(RefCell::new([const { None }; SLOTS]))
    }

    /// `build` must give the same value whenever `number` is the same.
    pub fn get(&self, number: i64, build: impl FnOnce() -> HeaderValue) -> HeaderValue {
        match &mut self.0.borrow_mut()[number as usize % SLOTS] {
            Some((known, value)) if *known == number => value.clone(),
            slot => slot.insert((number, build())).1.clone(),
        }
    }
}
