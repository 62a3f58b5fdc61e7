//! Lists of names in which `*` stands for any run of characters.

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Patterns(Vec<String>);

impl Patterns {
    pub fn new(patterns: Vec<String>) -> Self {
        Self(patterns)
    }

    pub fn as_slice(&self) -> &[String] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, name: &str) -> bool {
        self.0.iter().any(|pattern| matches(pattern, name))
    }

    /// Whether `name` is written out in full, with no wildcard.
    pub fn names(&self, name: &str) -> bool {
        !name.contains('*') && self.0.iter().any(|pattern| pattern == name)
    }
}

pub fn matches(pattern: &str, name: &str) -> bool {
    let Some((first, tail)) = pattern.split_once('*') else { return pattern == name };
    let (middle, last) = tail.rsplit_once('*').unwrap_or(("", tail));
    let inner = name.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    let found = inner.and_then(|inner| {
        middle.split('*').try_fold(inner, |rest, piece| Some(rest.split_once(piece)?.1))
    });
    found.is_some()
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn a_star_matches_any_run_of_characters() {
        for (pattern, name) in [("a", "a"), ("a*", "a"), ("*z", "az"), ("a*m*z", "abmyz")] {
            assert!(matches(pattern, name), "{pattern} {name}");
        }
        for (pattern, name) in [("a", "ab"), ("a*", "ba"), ("a*a", "a"), ("a*m*z", "az")] {
            assert!(!matches(pattern, name), "{pattern} {name}");
        }
    }
}
