//! The headers of the hot entries that a thread is serving most, kept ready to be cloned.
//!
//! Cloning a map costs half of what filling one does. The kept map shares no memory with its entry,
//! so threads that serve one key do not contend for its reference counts.

use std::cell::RefCell;

use http::{HeaderMap, HeaderName, HeaderValue};

use crate::model::Outcome;
use crate::model::time::Millis;
use crate::policy::coding::Coding;

/// A shape that goes unused this long gives up its slot.
const PATIENCE: Millis = 100;
const SLOTS: usize = 256;
const LARGEST_HEAD: usize = 4096;

/// All that decides a response's headers.
#[derive(Clone, PartialEq, Eq)]
pub struct Shape {
    /// The entry's own number, which no other has.
    pub serial: u64,
    pub coding: Option<Coding>,
    /// In seconds.
    pub age: i64,
    pub outcome: Outcome,
}

impl Shape {
    fn follows(&self, earlier: &Self) -> bool {
        (self.serial, self.coding) == (earlier.serial, earlier.coding) && self != earlier
    }
}

struct Kept {
    shape: Shape,
    used: Millis,
    /// Nothing if they are too large to keep.
    headers: Option<HeaderMap>,
}

thread_local! {
    static KEPT: RefCell<Vec<Option<Kept>>> = RefCell::new((0..SLOTS).map(|_| None).collect());
}

/// A slot goes to the first shape that asks once it is free, which is most often the busiest.
pub fn get(shape: &Shape, now: Millis, build: impl FnOnce() -> HeaderMap) -> HeaderMap {
    let place = shape.serial as usize + shape.coding.map_or(0, |coding| coding as usize * 61);
    KEPT.with_borrow_mut(|slots| match &mut slots[place % SLOTS] {
        Some(Kept { shape: kept, used, headers: Some(headers) }) if kept == shape => {
            *used = now;
            headers.clone()
        }
        Some(kept) if now - kept.used < PATIENCE && !shape.follows(&kept.shape) => build(),
        slot => {
            let built = build();
            *slot = Some(Kept { shape: shape.clone(), used: now, headers: own_copy(&built) });
            built
        }
    })
}

fn own_copy(headers: &HeaderMap) -> Option<HeaderMap> {
    if headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum::<usize>()
        > LARGEST_HEAD
    {
        return None;
    }
    let mut copy = HeaderMap::with_capacity(headers.len());
    for (name, value) in headers {
        let name: HeaderName = name.as_str().parse().ok()?;
        copy.append(name, HeaderValue::from_bytes(value.as_bytes()).ok()?);
    }
    Some(copy)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn headers_of(Shape { serial, coding, age, .. }: &Shape) -> HeaderMap {
        let padding = "x".repeat(*serial as usize % 3 * LARGEST_HEAD / 2);
        let lines = [format!("{serial} {coding:?} {age}"), padding];
        lines.into_iter().map(|line| (http::header::LINK, line.parse().unwrap())).collect()
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn shapes_that_share_a_slot_never_get_each_others_headers(
            asks in prop::collection::vec((0..4u64, 0..5usize, 0..2i64, 0..3 * PATIENCE), 0..40),
        ) {
            for (serial, coding, age, now) in asks {
                let coding = Coding::ALL.get(coding).copied();
                let shape = &Shape { serial: serial * SLOTS as u64, coding, age, outcome: Outcome::Revalidated };
                prop_assert_eq!(get(shape, now, || headers_of(shape)), headers_of(shape));
            }
        }
    }

    #[test]
    fn a_shape_is_built_once_while_it_lasts() {
        let shape = &Shape { serial: 3, coding: None, age: 0, outcome: Outcome::Revalidated };
        get(shape, 0, || headers_of(shape));
        assert_eq!(get(shape, 1, HeaderMap::new), headers_of(shape));
    }
}
