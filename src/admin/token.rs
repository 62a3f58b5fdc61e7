//! The admin token: the configured one, or one generated into a file that only its owner can read.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::config::{self, ConfigError, Secret};

/// Where a generated token is kept, by the XDG base directory rules.
pub fn default_file() -> Option<PathBuf> {
    let absolute =
        |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let state =
        absolute("XDG_STATE_HOME").or_else(|| Some(absolute("HOME")?.join(".local/state")))?;
    Some(state.join("levee/admin-token"))
}

/// Nothing if the settings name no token.
pub fn configured(settings: &config::Admin) -> Result<Option<Secret>, ConfigError> {
    match &settings.token_file {
        Some(path) => Secret::from_file(path)
            .map(Some)
            .map_err(|problem| ConfigError::at("admin.token_file", problem)),
        None => Ok(settings.token.clone()),
    }
}

/// The token that all of this user's nodes and client commands share. If it cannot be saved, it is
/// one that nobody knows: the API is then closed, never open.
pub fn generated() -> Secret {
    let mut random = [0; 32];
    getrandom::fill(&mut random).expect("the system has no randomness");
    let fresh = blake3::Hash::from(random).to_hex();
    let saved = default_file().ok_or("there is no home directory".into()).and_then(|path| {
        create(&path, &fresh)
            .map_err(|error| format!("cannot write {}: {error}", path.display()))?;
        let token = Secret::from_file(&path)?;
        tracing::info!(file = %path.display(), "the admin token is in a file");
        Ok::<_, String>(token)
    });
    saved.unwrap_or_else(|cause| {
        tracing::warn!(cause, "the admin API under /v1 is closed; set admin.token to use it");
        fresh.as_str().into()
    })
}

/// Leaves an existing file alone. Of nodes that start at once, one wins and none reads half a token.
fn create(path: &Path, token: &str) -> io::Result<()> {
    if path.exists() {
        return Ok(());
    }
    DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
    let draft = path.with_extension(format!("{:x}", fastrand::u64(..)));
    writeln!(OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?, "{token}")?;
    let linked = fs::hard_link(&draft, path);
    fs::remove_file(&draft)?;
    linked.or_else(|error| if path.exists() { Ok(()) } else { Err(error) })
}
