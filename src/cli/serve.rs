//! The commands that read a configuration: `serve`, `check` and `migrate`.

use std::path::PathBuf;

use anyhow::Context;
use clap::Args;

use super::output::{Exit, say};
use crate::app;
use crate::config::{Config, ConfigError, Sources};

#[derive(Args, Default)]
pub struct Serve {
    /// A TOML or YAML file. LEVEE__SECTION__KEY overrides a value in it, and flags override both
    #[arg(long, short, value_name = "FILE", conflicts_with_all = ["origin", "ttl", "ignore_cookies"])]
    pub config: Option<PathBuf>,
    /// The API to stand in front of. Repeat it to spread the load over several addresses
    #[arg(long, value_name = "URL", required_unless_present = "config")]
    pub origin: Vec<String>,
    /// The lifetime of successful responses that state none, such as 60s
    #[arg(long, value_name = "DURATION")]
    pub ttl: Option<String>,
    /// Cookies that never change a response, such as '_ga*,_fbp'. With no list, all of them
    #[arg(long, value_name = "PATTERNS", num_args = 0.., default_missing_value = "true")]
    pub ignore_cookies: Vec<String>,
    /// Share the cache with other nodes through this Redis
    #[arg(long, value_name = "URL")]
    pub redis: Option<String>,
    /// Where clients connect [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<String>,
    /// Where the admin API and the metrics are [default: 127.0.0.1:9080]
    #[arg(long, value_name = "ADDR")]
    pub admin_listen: Option<String>,
}

fn sources(file: Option<PathBuf>, flags: Vec<(String, String)>) -> Sources {
    let as_text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        Some((name.into_string().ok()?, value.into_string().ok()?))
    };
    Sources { file, environment: std::env::vars_os().filter_map(as_text).collect(), flags }
}

impl Serve {
    pub(super) fn run(self) -> anyhow::Result<Exit> {
        let (config, sources) = self.load()?;
        app::run(config, sources, |_| ()).map(|()| Exit::Done)
    }

    pub(super) fn load(self) -> Result<(Config, Sources), ConfigError> {
        let joined = |values: Vec<String>| (!values.is_empty()).then(|| values.join(","));
        let given = [
            ("--origin", "origins.default.url", joined(self.origin)),
            ("--ttl", "routes[0].ttl", self.ttl),
            ("--ignore-cookies", "routes[0].key.ignore_cookies", joined(self.ignore_cookies)),
            ("--redis", "redis.url", self.redis),
            ("--listen", "listen", self.listen),
            ("--admin-listen", "admin.listen", self.admin_listen),
        ];
        let given: Vec<_> =
            given.into_iter().filter_map(|(flag, key, value)| Some((flag, key, value?))).collect();
        let only_route = [
            ("routes[0].name", "default"),
            ("routes[0].path", "/{*rest}"),
            ("routes[0].origin", "default"),
        ];
        let implied = if self.config.is_none() { &only_route[..] } else { &[] };
        let flags = implied
            .iter()
            .copied()
            .chain(given.iter().map(|(_, key, value)| (*key, value.as_str())))
            .map(|(key, value)| (key.to_owned(), value.to_owned()));
        let sources = sources(self.config.clone(), flags.collect());
        // A value that came from a flag is named by that flag.
        let rename = |problem: String| {
            let renamed = given.iter().find_map(|(flag, key, _)| {
                Some(format!("{flag}:{}", problem.strip_prefix(key)?.strip_prefix(':')?))
            });
            renamed.unwrap_or(problem)
        };
        let mut config = sources
            .load()
            .map_err(|error| ConfigError(error.0.into_iter().map(rename).collect()))?;
        if config.admin.token.is_none() && config.admin.token_file.is_none() {
            config.admin.token = super::client::token_in_environment();
        }
        Ok((config, sources))
    }
}

#[derive(Args)]
pub struct Check {
    /// A TOML or YAML file
    #[arg(long, short, value_name = "FILE")]
    config: PathBuf,
}

impl Check {
    pub(super) fn run(self) -> anyhow::Result<Exit> {
        let config = sources(Some(self.config.clone()), Vec::new()).load()?;
        app::check(&config)?;
        say(format_args!("{} is valid", self.config.display()));
        for route in &config.routes {
            let host = route.host.as_deref().unwrap_or_default();
            say(format_args!("  {}: {host}{} -> {}", route.name, route.path, route.origin));
        }
        Ok(Exit::Done)
    }
}

#[derive(Args)]
pub struct Migrate {
    /// A configuration with a [redis] table
    #[arg(long, short, value_name = "FILE", required_unless_present = "redis")]
    config: Option<PathBuf>,
    /// The Redis to migrate, in place of the configuration's
    #[arg(long, value_name = "URL")]
    redis: Option<String>,
}

impl Migrate {
    pub(super) async fn run(self) -> anyhow::Result<Exit> {
        // Without a file, any origin makes a whole configuration, and none is called.
        let origin =
            self.config.is_none().then(|| "http://unused.invalid".into()).into_iter().collect();
        let (config, _) =
            Serve { config: self.config, redis: self.redis, origin, ..Serve::default() }.load()?;
        let redis = config
            .redis
            .context("the configuration has no [redis] table, so there is nothing to migrate")?;
        let (schema, steps) = app::migrate(&redis).await?;
        say(format_args!("Redis is at schema {schema}; steps applied: {steps}"));
        Ok(Exit::Done)
    }
}
