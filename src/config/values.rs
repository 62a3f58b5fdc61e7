//! How single values are read. Each may arrive as text, since the environment has nothing else.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use bytesize::ByteSize;
use http::{HeaderName, HeaderValue, Method, StatusCode};
use ipnet::IpNet;
use serde::de::{Deserialize, Deserializer, Error};
use serde_json::Value;

use crate::policy::cookies::IgnoredCookies;
use crate::policy::freshness::{ByHeat, Strategy};
use crate::policy::pattern::Patterns;
use crate::policy::storage::Ignorable;
use crate::policy::tags::Template;

#[derive(Clone, Debug, Default, PartialEq)]
pub enum ClientKey {
    #[default]
    Address,
    Header(HeaderName),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
    Trace,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

const LONGEST: Duration = Duration::from_hours(24 * 366);
const LARGEST_COUNT: f64 = 4e9;

/// An error says what is wrong with the value and how to fix it.
pub trait FromValue: Sized {
    fn from_value(value: &Value) -> Result<Self, String>;
}

pub fn parsed<'de, D: Deserializer<'de>, T: FromValue>(source: D) -> Result<T, D::Error> {
    T::from_value(&Value::deserialize(source)?).map_err(D::Error::custom)
}

pub fn count_or_zero<'de, D: Deserializer<'de>>(source: D) -> Result<usize, D::Error> {
    count(&Value::deserialize(source)?, 0.0).map_err(D::Error::custom)
}

pub fn share<'de, D: Deserializer<'de>>(source: D) -> Result<f64, D::Error> {
    let parse = |text: &str| text.parse().ok().filter(|share| (0.0..=1.0).contains(share));
    scalar(&Value::deserialize(source)?, "a number from 0 to 1", parse).map_err(D::Error::custom)
}

/// Reads a scalar with `parse`, and otherwise says what was `expected`.
pub fn scalar<T>(
    value: &Value,
    expected: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<T, String> {
    let text = match value {
        Value::String(text) => text.trim().to_owned(),
        Value::Number(_) | Value::Bool(_) => value.to_string(),
        Value::Object(_) => {
            return Err(format!("must be {expected}; in YAML, put quotes around text with braces"));
        }
        _ => return Err(format!("must be {expected}")),
    };
    parse(&text).ok_or_else(|| format!("{text:?} is not valid; write {expected}"))
}

fn count(value: &Value, least: f64) -> Result<usize, String> {
    scalar(value, &format!("a whole number, {least} or more"), |text| {
        let number: f64 = text.parse().ok()?;
        (number.fract() == 0.0 && (least..=LARGEST_COUNT).contains(&number))
            .then_some(number as usize)
    })
}

fn one_of<T: Copy>(value: &Value, choices: &[(&str, T)]) -> Result<T, String> {
    let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
    scalar(value, &format!("one of {}", names.join(", ")), |text| {
        choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|&(_, choice)| choice)
    })
}

/// `60s`, `1 min` or a bare number of seconds, up to a year.
pub fn parse_duration(text: &str) -> Option<Duration> {
    let duration = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text.trim()).ok(),
    };
    // To humantime `1M` is a month, but people mean a minute as often.
    let is_ambiguous = text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M");
    duration.filter(|duration| *duration <= LONGEST && !is_ambiguous)
}

/// A number from 0 up to, but not including, 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fraction(pub f64);

macro_rules! scalars {
    ($($type:ty: $expected:literal, $parse:expr;)*) => {$(
        impl FromValue for $type {
            fn from_value(value: &Value) -> Result<Self, String> {
                scalar(value, $expected, $parse)
            }
        }
    )*};
}

scalars! {
    String: "text that is not empty", |text| (!text.is_empty()).then(|| text.to_owned());
    bool: "true or false", |text| text.to_ascii_lowercase().parse().ok();
    f64: "a number above 0", |text| text.parse().ok().filter(|n| (1e-6..=1e9).contains(n));
    Fraction: "a number that is at least 0 and below 1, such as 0.1",
        |text| text.parse().ok().filter(|n| (0.0..1.0).contains(n)).map(Fraction);
    Duration: "a duration of at most a year, such as \"60s\", \"5m\" or a number of seconds",
        parse_duration;
    ByteSize: "a size such as \"256MiB\", or a number of bytes",
        |text| text.parse().ok().filter(|size| *size <= ByteSize::tib(64));
    SocketAddr: "an address and a port, such as \"127.0.0.1:8080\" or \"0.0.0.0:8080\"",
        |text| text.to_socket_addrs().ok()?.min();
    IpNet: "an address or a network, such as \"10.0.0.0/8\"",
        |text| text.parse().ok().or(text.parse::<IpAddr>().ok().map(IpNet::from));
    HeaderName: "a header's name, such as \"x-api-key\"", |text| text.parse().ok();
    HeaderValue: "text on one line", |text| text.parse().ok();
    Method: "a method, such as \"GET\"", |text| text.to_ascii_uppercase().parse().ok();
    StatusCode: "a status from 200 to 599",
        |text| text.parse().ok().filter(|s: &StatusCode| (200..600).contains(&s.as_u16()));
    ClientKey: "\"ip\" or \"header:NAME\"", |text| match text.strip_prefix("header:") {
        Some(name) => name.trim().parse().ok().map(ClientKey::Header),
        None => (text == "ip").then_some(ClientKey::Address),
    };
}

macro_rules! choices {
    ($($type:ident: $($name:literal => $choice:ident),*;)*) => {$(
        impl FromValue for $type {
            fn from_value(value: &Value) -> Result<Self, String> {
                one_of(value, &[$(($name, $type::$choice)),*])
            }
        }
    )*};
}

choices! {
    Strategy: "auto" => Auto, "logical" => Logical, "mutex" => Mutex;
    LogLevel: "error" => Error, "warn" => Warn, "info" => Info, "debug" => Debug, "trace" => Trace;
    LogFormat: "text" => Text, "json" => Json;
}

impl FromValue for Ignorable {
    fn from_value(value: &Value) -> Result<Self, String> {
        one_of(value, &Self::ALL.map(|header| (header.name(), header)))
    }
}

impl FromValue for usize {
    fn from_value(value: &Value) -> Result<Self, String> {
        count(value, 1.0)
    }
}

impl FromValue for Template {
    fn from_value(value: &Value) -> Result<Self, String> {
        let text = String::from_value(value)?;
        text.parse().map_err(|problem| format!("{text:?} {problem}"))
    }
}

impl FromValue for Patterns {
    fn from_value(value: &Value) -> Result<Self, String> {
        Vec::from_value(value).map(Self::new)
    }
}

impl FromValue for IgnoredCookies {
    fn from_value(value: &Value) -> Result<Self, String> {
        Ok(match bool::from_value(value) {
            Ok(true) => Self::All,
            Ok(false) => Self::None,
            Err(_) => Self::Named(Patterns::from_value(value)?),
        })
    }
}

impl<T: FromValue> FromValue for Option<T> {
    fn from_value(value: &Value) -> Result<Self, String> {
        if value.is_null() { Ok(None) } else { T::from_value(value).map(Some) }
    }
}

/// A list, a single value, or text with commas between the values.
impl<T: FromValue> FromValue for Vec<T> {
    fn from_value(value: &Value) -> Result<Self, String> {
        match value {
            Value::Null => Ok(Vec::new()),
            Value::Array(items) => items.iter().map(T::from_value).collect(),
            Value::String(text) => (text.split(',').filter(|item| !item.trim().is_empty()))
                .map(|item| T::from_value(&item.into()))
                .collect(),
            single => Ok(vec![T::from_value(single)?]),
        }
    }
}

impl<T: FromValue> FromValue for BTreeMap<String, T> {
    fn from_value(value: &Value) -> Result<Self, String> {
        let table = value.as_object().ok_or("must be a table of names and values")?;
        let entry = |(name, value): (&String, _)| match T::from_value(value) {
            Ok(value) => Ok((name.clone(), value)),
            Err(problem) => Err(format!("{name}: {problem}")),
        };
        table.iter().map(entry).collect()
    }
}

impl<T: FromValue + Copy> FromValue for ByHeat<T> {
    fn from_value(value: &Value) -> Result<Self, String> {
        if !value.is_object() {
            return T::from_value(value).map(Self::same);
        }
        let table = BTreeMap::<String, T>::from_value(value)?;
        match (table.get("hot"), table.get("warm"), table.get("cold"), table.len()) {
            (Some(&hot), Some(&warm), Some(&cold), 3) => Ok(Self { hot, warm, cold }),
            _ => Err("must be one value, or a table with exactly hot, warm and cold".into()),
        }
    }
}
