//! Single byte ranges (RFC 9110 §14).

use std::ops::Range;

use http::{HeaderMap, HeaderValue, header};

use super::fields;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Slice {
    /// Also for several ranges or an invalid one, which a server may ignore.
    Whole,
    Part(Range<usize>),
    Unsatisfiable,
}

fn is_in_bytes(range: &HeaderValue) -> bool {
    matches!(fields::split_pair(range.as_bytes(), b'='), (unit, Some(_)) if unit.eq_ignore_ascii_case(b"bytes"))
}

/// A request's `Range`, if it asks for bytes of the body.
pub fn of_bytes(request: &HeaderMap) -> Option<&HeaderValue> {
    request.get(header::RANGE).filter(|range| is_in_bytes(range))
}

/// A request's `Range` of any other kind. APIs page with those, so each names another response.
pub fn of_items(request: &HeaderMap) -> Option<&HeaderValue> {
    request.get(header::RANGE).filter(|range| !is_in_bytes(range))
}

/// The part of a body of `length` bytes that a `Range` value asks for.
pub fn slice(value: &[u8], length: usize) -> Slice {
    let wanted = || {
        let (unit, list) = fields::split_pair(value, b'=');
        let mut ranges = fields::split(list?, b',');
        let (first, last) = fields::split_pair(ranges.next()?, b'-');
        if !unit.eq_ignore_ascii_case(b"bytes") || ranges.next().is_some() || length == 0 {
            return None;
        }
        let length = length as u64;
        match (first, last?) {
            (b"", suffix) => Some(length.saturating_sub(fields::number(suffix)?)..length),
            (first, b"") => Some(fields::number(first)?..length),
            (first, last) => {
                let (first, last) = (fields::number(first)?, fields::number(last)?);
                (first <= last).then(|| first..length.min(last.saturating_add(1)))
            }
        }
    };
    match wanted() {
        None => Slice::Whole,
        Some(range) if range.is_empty() => Slice::Unsatisfiable,
        Some(range) => Slice::Part(range.start as usize..range.end as usize),
    }
}

/// The whole body's length, from a `Content-Range` value.
pub fn complete_length(content_range: &[u8]) -> Option<u64> {
    fields::number(fields::split_pair(content_range, b'/').1?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn each_form_of_range_is_understood() {
        for (value, expected) in [
            ("bytes=0-3", Slice::Part(0..4)),
            ("Bytes=7-", Slice::Part(7..10)),
            ("bytes=-3", Slice::Part(7..10)),
            ("bytes=-30", Slice::Part(0..10)),
            ("bytes=8-99999999999999999999999", Slice::Part(8..10)),
            ("bytes=10-", Slice::Unsatisfiable),
            ("bytes=-0", Slice::Unsatisfiable),
            ("bytes=3-1", Slice::Whole),
            ("bytes=0-1,4-5", Slice::Whole),
            ("items=0-1", Slice::Whole),
        ] {
            assert_eq!(slice(value.as_bytes(), 10), expected, "{value}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_part_lies_within_the_body(value in "bytes=[0-9]{0,3}-[0-9]{0,3}", length in 0..200usize) {
            if let Slice::Part(part) = slice(value.as_bytes(), length) {
                prop_assert!(part.start < part.end && part.end <= length);
            }
        }
    }
}
