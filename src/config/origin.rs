//! An `[origins.NAME]` table.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;
use url::Url;

use super::Secret;
use super::values::{FromValue, parsed};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table with a url")]
pub struct Origin {
    #[serde(deserialize_with = "parsed")]
    pub url: Vec<Url>,
    #[serde(deserialize_with = "parsed")]
    pub timeout: Duration,
    #[serde(deserialize_with = "parsed")]
    pub connect_timeout: Duration,
    #[serde(deserialize_with = "parsed")]
    pub max_concurrency: usize,
    #[serde(deserialize_with = "parsed")]
    pub rate: Option<f64>,
    #[serde(deserialize_with = "parsed")]
    pub max_wait: Duration,
    #[serde(deserialize_with = "parsed")]
    pub max_retry_after: Duration,
    #[serde(deserialize_with = "parsed")]
    pub max_streams: usize,
    #[serde(deserialize_with = "parsed")]
    pub stream_idle_timeout: Duration,
    pub breaker: Breaker,
    pub quota: Option<Quota>,
    #[serde(deserialize_with = "parsed")]
    pub set_headers: BTreeMap<String, Secret>,
    #[serde(deserialize_with = "parsed")]
    pub set_query: BTreeMap<String, Secret>,
    pub ca_file: Option<PathBuf>,
}

impl Default for Origin {
    fn default() -> Self {
        Self {
            url: Vec::new(),
            timeout: Duration::from_secs(30),
            connect_timeout: Duration::from_secs(3),
            max_concurrency: 256,
            rate: None,
            max_wait: Duration::from_secs(2),
            max_retry_after: Duration::from_mins(1),
            max_streams: 10_000,
            stream_idle_timeout: Duration::from_mins(10),
            breaker: Breaker::default(),
            quota: None,
            set_headers: BTreeMap::new(),
            set_query: BTreeMap::new(),
            ca_file: None,
        }
    }
}

impl Origin {
    /// Whether the gateway calls this origin with credentials of its own.
    pub fn has_secrets(&self) -> bool {
        !self.set_headers.is_empty() || !self.set_query.is_empty()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table with failures, window and open_for")]
pub struct Breaker {
    #[serde(deserialize_with = "parsed")]
    pub failures: usize,
    #[serde(deserialize_with = "parsed")]
    pub window: usize,
    #[serde(deserialize_with = "parsed")]
    pub open_for: Duration,
}

impl Default for Breaker {
    fn default() -> Self {
        Self { failures: 20, window: 40, open_for: Duration::from_secs(5) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with limit and per")]
pub struct Quota {
    #[serde(deserialize_with = "parsed")]
    pub limit: usize,
    #[serde(deserialize_with = "parsed")]
    pub per: Duration,
}

/// The text is never echoed, since it may hold a password or a key.
impl FromValue for Url {
    fn from_value(value: &Value) -> Result<Self, String> {
        let url = value.as_str().and_then(|text| Url::parse(text.trim()).ok());
        let url = url.filter(|url| matches!(url.scheme(), "http" | "https") && url.has_host());
        let url =
            url.ok_or("must start with http:// or https://, as in \"http://127.0.0.1:9000\"")?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err("must not hold a user or password; send them with set_headers".into());
        }
        Ok(url)
    }
}
