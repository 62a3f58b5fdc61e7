//! Text that must never reach a log or an error message.

use std::fmt;
use std::path::Path;

use serde_json::Value;

use super::values::FromValue;

#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }

    pub fn from_file(path: &Path) -> Result<Self, String> {
        let shown = path.display();
        let text = std::fs::read_to_string(path)
            .map_err(|error| format!("cannot read {shown} as UTF-8 text: {error}"))?;
        Self::trimmed(&text).ok_or_else(|| format!("{shown} is empty; put the secret in it"))
    }

    /// Editors and shells add byte-order marks and line ends, which are never part of a secret.
    pub fn trimmed(text: &str) -> Option<Self> {
        let text = text.trim_start_matches('\u{feff}').trim();
        (!text.is_empty()).then(|| text.into())
    }
}

impl From<&str> for Secret {
    fn from(text: &str) -> Self {
        Self(text.to_owned())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("<secret>")
    }
}

impl FromValue for Secret {
    fn from_value(value: &Value) -> Result<Self, String> {
        let source = value.as_object().filter(|table| table.len() == 1).and_then(|table| {
            table.iter().next().and_then(|(kind, name)| Some((kind.as_str(), name.as_str()?)))
        });
        match (value, source) {
            (Value::String(text), _) if text.contains("${") && text.contains('}') => {
                Err("variables are not expanded in text; write { env = \"NAME\" }".into())
            }
            (Value::String(text), _) => {
                Self::trimmed(text).ok_or("is empty; give it a value".into())
            }
            (_, Some(("file", path))) => Self::from_file(Path::new(path)),
            (_, Some(("env", name))) => {
                (std::env::var(name).ok().as_deref().and_then(Self::trimmed))
                    .ok_or_else(|| format!("the environment variable {name} is not set; set it"))
            }
            _ => Err("must be quoted text, { env = \"NAME\" } or { file = \"PATH\" }".into()),
        }
    }
}

/// A value in `set_headers` or `set_query`: a secret, or `{ plain = "…" }`.
#[derive(Clone, Debug, PartialEq)]
pub struct SetValue {
    pub value: Secret,
    pub is_plain: bool,
}

impl FromValue for SetValue {
    fn from_value(value: &Value) -> Result<Self, String> {
        let table = value.as_object().filter(|table| table.len() == 1);
        Ok(match table.and_then(|table| table.get("plain")) {
            Some(plain) => {
                Self { value: String::from_value(plain)?.as_str().into(), is_plain: true }
            }
            None => Self { value: Secret::from_value(value)?, is_plain: false },
        })
    }
}
