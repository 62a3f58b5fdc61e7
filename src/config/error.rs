//! Saying what is wrong with a configuration.

/// Everything that is wrong with a configuration, a line each.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.join("\n"))]
pub struct ConfigError(pub Vec<String>);

impl ConfigError {
    pub fn at(key: &str, problem: impl std::fmt::Display) -> Self {
        Self(vec![format!("{key}: {problem}")])
    }
}

pub(super) fn suggestion(unknown: &str, known: &[&str]) -> String {
    let likeness = |name: &&str| strsim::jaro_winkler(&unknown.to_lowercase(), name);
    let closest = known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    match closest.filter(|name| likeness(name) > 0.8) {
        Some(name) => format!("did you mean {name}?"),
        None => format!("use one of: {}", known.join(", ")),
    }
}
