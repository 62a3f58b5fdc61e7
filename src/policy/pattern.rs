//! Lists of names in which `*` stands for any run of characters.

/// No name holds a NUL, so nothing stands for a single character.
type Pattern = wildmatch::WildMatchPattern<'*', '\0'>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Patterns(Vec<(String, Pattern)>);

impl Patterns {
    pub fn new(patterns: Vec<String>) -> Self {
        Self(patterns.into_iter().map(|text| (text.clone(), Pattern::new(&text))).collect())
    }

    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(text, _)| text.as_str())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The patterns that match `name`, as they were written.
    pub fn matching(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(|(_, pattern)| pattern.matches(name)).map(|(text, _)| text.as_str())
    }

    pub fn matches(&self, name: &str) -> bool {
        self.matching(name).next().is_some()
    }

    /// Whether `name` is written out in full, with no wildcard.
    pub fn names(&self, name: &str) -> bool {
        !name.contains('*') && self.texts().any(|text| text == name)
    }
}

#[cfg(test)]
mod tests {
    use super::Patterns;

    #[test]
    fn a_star_matches_any_run_of_characters() {
        let matches = |pattern: &str, name| Patterns::new(vec![pattern.into()]).matches(name);
        for (pattern, name) in [("a", "a"), ("a*", "a"), ("*z", "az"), ("a*m*z", "abmyz")] {
            assert!(matches(pattern, name), "{pattern} {name}");
        }
        for (pattern, name) in [("a", "ab"), ("a*", "ba"), ("a*a", "a"), ("a?", "ab")] {
            assert!(!matches(pattern, name), "{pattern} {name}");
        }
    }
}
