//! Seeing through APIs that report errors inside a 200.

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use crate::model::Meaning;

/// Values are compared as text, so `404` and `"404"` are the same code.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Classifier {
    /// The segments of a JSON pointer (RFC 6901), unescaped.
    pub pointer: Vec<String>,
    pub ok: Vec<String>,
    pub not_found: Vec<String>,
    /// Definite answers, such as "bad request", that must not count against the origin.
    pub rejected: Vec<String>,
}

impl Classifier {
    /// A body that is not JSON, or has no such field, is what its status says.
    pub fn meaning(&self, body: &[u8]) -> Meaning {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let found =
            Find(&self.pointer).deserialize(&mut serde_json::Deserializer::from_slice(body));
        let code = match found {
            Ok(Some(Value::String(text))) => text,
            Ok(Some(Value::Null) | None) | Err(_) => return Meaning::Success,
            Ok(Some(other)) => other.to_string(),
        };
        match code {
            _ if self.ok.contains(&code) => Meaning::Success,
            _ if self.not_found.contains(&code) => Meaning::NotFound,
            _ if self.rejected.contains(&code) => Meaning::Other,
            _ => Meaning::Failure,
        }
    }
}

/// Walks a document to one value without building the rest of it.
struct Find<'a>(&'a [String]);

impl<'de> DeserializeSeed<'de> for Find<'_> {
    type Value = Option<Value>;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Self::Value, D::Error> {
        match self.0 {
            [] => serde::Deserialize::deserialize(json).map(Some),
            _ => json.deserialize_any(self),
        }
    }
}

impl<'de> Visitor<'de> for Find<'_> {
    type Value = Option<Value>;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("an object or an array")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut found = None;
        while let Some(name) = map.next_key::<String>()? {
            if name == self.0[0] {
                found = map.next_value_seed(Find(&self.0[1..]))?;
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(found)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let mut found = None;
        if let Ok(index) = self.0[0].parse::<usize>() {
            let mut skipped = 0;
            while skipped < index && items.next_element::<IgnoredAny>()?.is_some() {
                skipped += 1;
            }
            found = items.next_element_seed(Find(&self.0[1..]))?.flatten();
        }
        while items.next_element::<IgnoredAny>()?.is_some() {}
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn meaning(pointer: &[&str], body: &str) -> Meaning {
        let texts = |items: &[&str]| items.iter().map(|item| item.to_string()).collect();
        let classifier = Classifier {
            pointer: texts(pointer),
            ok: texts(&["0", "true"]),
            not_found: texts(&["404"]),
            rejected: texts(&["400"]),
        };
        classifier.meaning(body.as_bytes())
    }

    #[test]
    fn the_code_decides_and_any_unlisted_one_is_a_failure() {
        for (body, expected) in [
            (r#"{"data": {"code": 500}, "code": 0}"#, Meaning::Success),
            (r#"{"code": true}"#, Meaning::Success),
            ("\u{feff}{\"code\": \"404\"}", Meaning::NotFound),
            (r#"{"code": 400}"#, Meaning::Other),
            (r#"{"code": 500}"#, Meaning::Failure),
        ] {
            assert_eq!(meaning(&["code"], body), expected, "{body}");
        }
        let nested = r#"{"errors": [1, {"code": 404}, 3]}"#;
        assert_eq!(meaning(&["errors", "1", "code"], nested), Meaning::NotFound);
    }

    #[test]
    fn a_body_without_the_field_is_a_success() {
        for body in ["<html>", "", "[1]", "7", r#"{"other": 500}"#, r#"{"code": null}"#] {
            assert_eq!(meaning(&["code"], body), Meaning::Success, "{body}");
        }
    }
}
