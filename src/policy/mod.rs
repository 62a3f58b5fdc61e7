//! HTTP's caching rules as pure functions: no I/O, and time and chance are arguments.

/// A `const fn` of a byte as a table, for the scans that every request makes.
macro_rules! byte_table {
    ($test:ident) => {{
        let (mut table, mut byte) = ([false; 256], 0);
        while byte < 256 {
            table[byte] = $test(byte as u8);
            byte += 1;
        }
        table
    }};
}

pub mod caller;
pub mod classify;
pub mod coding;
pub mod conditional;
pub mod cookies;
pub mod credentials;
pub mod directives;
pub mod fields;
pub mod forwarding;
pub mod freshness;
pub mod lists;
pub mod location;
pub mod negotiation;
pub mod pattern;
pub mod range;
pub mod routing;
pub mod secrets;
pub mod storage;
pub mod tags;
pub mod url;
pub mod vary;

#[cfg(test)]
pub fn headers(lines: &[&str]) -> http::HeaderMap {
    let parse = |line: &&str| {
        let (name, value) = line.split_once(':').unwrap();
        (name.parse::<http::HeaderName>().unwrap(), value.trim().parse().unwrap())
    };
    lines.iter().map(parse).collect()
}
