//! Layering a file, the environment and flags into one checked [`Config`].

use std::path::{Path, PathBuf};

use config::{File, FileFormat};

use super::error::{ConfigError, suggestion};
use super::{Config, validate};

const ENVIRONMENT_PREFIX: &str = "LEVEE__";

/// Where settings come from. Later fields override earlier ones.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    pub file: Option<PathBuf>,
    /// Only names that start with `LEVEE__` count.
    pub environment: Vec<(String, String)>,
    /// Keys such as `routes[0].ttl`, with their values.
    pub flags: Vec<(String, String)>,
}

impl Sources {
    pub fn load(&self) -> Result<Config, ConfigError> {
        let mut builder = config::Config::builder();
        if let Some(path) = &self.file {
            builder = builder.add_source(read(path)?);
        }
        let mut from_environment: Vec<_> = (self.environment.iter())
            .filter_map(|(name, value)| {
                Some((key_of(name.strip_prefix(ENVIRONMENT_PREFIX)?), value))
            })
            .collect();
        from_environment.sort_by(|a, b| a.0.cmp(&b.0));
        let flags = self.flags.iter().map(|(key, value)| (key.clone(), value));
        for (key, value) in from_environment.into_iter().chain(flags) {
            let set = builder.set_override(&key, value.as_str());
            builder = set.map_err(|_| ConfigError::at(&key, "is not the name of a setting"))?;
        }
        let layered = builder.build().map_err(|error| self.syntax_error(&error))?;
        // Through JSON values, because `config` would round `0.4` to a count and echo secrets.
        let values: serde_json::Value =
            layered.try_deserialize().map_err(|error| self.syntax_error(&error))?;
        let mut config = serde_path_to_error::deserialize(values).map_err(|error| {
            ConfigError::at(&error.path().to_string(), explain(&error.inner().to_string()))
        })?;
        validate::normalise(&mut config);
        validate::check(&config).map(|()| config)
    }

    fn syntax_error(&self, error: &config::ConfigError) -> ConfigError {
        // The TOML parser quotes the faulty line, which may hold a secret.
        let message = error.to_string();
        let is_quotation = |line: &&str| {
            line.trim_start_matches(|c: char| c.is_ascii_digit() || c == ' ').starts_with('|')
        };
        let lines: Vec<_> = message.lines().filter(|line| !is_quotation(line)).collect();
        let file = self.file.as_deref().unwrap_or(Path::new("configuration"));
        ConfigError::at(&file.display().to_string(), lines.join(": "))
    }
}

fn read(path: &Path) -> Result<File<config::FileSourceString, FileFormat>, ConfigError> {
    let fail =
        |problem: &dyn std::fmt::Display| ConfigError::at(&path.display().to_string(), problem);
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    let format = match extension.to_str() {
        Some("toml") => FileFormat::Toml,
        Some("yaml" | "yml") => FileFormat::Yaml,
        _ => return Err(fail(&"the format is not known; end the name in .toml, .yaml or .yml")),
    };
    let text = std::fs::read_to_string(path).map_err(|error| match error.kind() {
        std::io::ErrorKind::InvalidData => fail(&"is not UTF-8 text; save it as UTF-8"),
        _ => fail(&error),
    })?;
    Ok(File::from_str(text.trim_start_matches('\u{feff}'), format))
}

/// `ROUTES__0__TTL` is `routes[0].ttl`.
fn key_of(variable: &str) -> String {
    let part = |part: &str| match part.parse::<u16>() {
        Ok(index) => format!("[{index}]"),
        Err(_) => format!(".{}", part.to_ascii_lowercase()),
    };
    variable.split("__").map(part).collect::<String>().trim_start_matches('.').to_owned()
}

/// Turns serde's stock messages into ones that say what to do, and that echo no values.
fn explain(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    if message.starts_with("unknown field") {
        let unknown = quoted.next().unwrap_or_default();
        let fix = match unknown {
            "ignore_query" | "sort_query" | "ignore_headers" | "ignore_cookies" => {
                format!("it belongs in a route, as key.{unknown}")
            }
            "listen" | "workers" | "trusted_proxies" | "credential_headers" => {
                "it belongs at the top of the file, before any table".into()
            }
            _ => suggestion(unknown, &quoted.collect::<Vec<_>>()),
        };
        return format!("unknown key; {fix}");
    }
    if message.starts_with("missing field") {
        return format!("{} is missing; add it", quoted.next().unwrap_or_default());
    }
    if !message.starts_with("invalid ") {
        return message.into();
    }
    match message.rsplit_once(", expected ") {
        Some((_, "a sequence")) => {
            "must be a list; start each item with [[…]] in TOML, or with a dash in YAML".into()
        }
        Some((_, expected)) => format!("must be {expected}"),
        None => message.into(),
    }
}
