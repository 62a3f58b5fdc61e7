//! Finding the gateway's own secrets in what an origin sends back.

use aho_corasick::AhoCorasick;
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode, utf8_percent_encode};

use super::credentials;

/// Ordinary text holds a shorter value by chance, and masking it there would spoil the answer.
const LEAST_HUNTED: usize = 8;
const MASK: u8 = b'*';

/// Whether a name and value that the gateway sends sign it in.
pub fn is_credential(name: &str, value: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let says_so = credentials::names_a_caller(&name) && !name.contains("user");
    says_so || name == "appid" || value.len() >= LEAST_HUNTED && !is_setting(value)
}

/// Whether a value that the gateway sends is looked for in responses.
pub fn is_hunted(name: &str, value: &str) -> bool {
    value.len() >= LEAST_HUNTED && is_credential(name, value)
}

/// Whether a value reads as a word, a date, a version, a media type or a list of those.
fn is_setting(value: &str) -> bool {
    let is_word = |run: &str| {
        let is_uniform = run.bytes().all(|byte| byte.is_ascii_digit())
            || run.bytes().skip(1).all(|byte| byte.is_ascii_lowercase());
        run.len() <= 4 || run.len() < 16 && is_uniform
    };
    let is_passphrase = value.len() >= 16
        && !value.starts_with(|first: char| first.is_ascii_digit())
        && !value.contains(['/', ' ', ',', '.']);
    value.split(|c: char| !c.is_ascii_alphanumeric()).all(is_word) && !is_passphrase
}

/// The ways in which a value turns up in a response.
fn spellings(secret: &str) -> Vec<Vec<u8>> {
    let mut all = Vec::from_iter(escapes(secret).into_iter().map(Vec::from));
    // UTF-16 in either byte order: a zero between each two letters.
    all.push(Vec::from_iter(secret.as_bytes().chunks(1)).join(&0));
    // A paging cursor is often the request's own URL in base64.
    for text in
        [secret.to_owned(), url::form_urlencoded::byte_serialize(secret.as_bytes()).collect()]
    {
        for (before, alphabet) in (0..3).flat_map(|before| [(before, STANDARD), (before, URL_SAFE)])
        {
            let coded = alphabet.encode([&[0; 2][..before], text.as_bytes()].concat());
            // Only the letters whose six bits all come from the secret are always the same.
            all.push(coded[(8 * before).div_ceil(6)..8 * (before + text.len()) / 6].into());
        }
    }
    all
}

/// The ways in which URLs, JSON and HTML write a value.
fn escapes(secret: &str) -> Vec<String> {
    let in_form = |text: &str| url::form_urlencoded::byte_serialize(text.as_bytes()).collect();
    let mut in_urls: Vec<String> = vec![
        in_form(secret),
        utf8_percent_encode(secret, NON_ALPHANUMERIC).to_string(),
        // Python's `quote` and JavaScript's `encodeURIComponent`, near enough.
        in_form(secret).replace('+', "%20").replace("%7E", "~"),
        in_form(secret).replace('+', "%20").replace("%2F", "/"),
    ];
    // A URL inside a URL.
    in_urls.extend(in_urls.clone().iter().map(|once| in_form(once)));
    let json = secret.replace('\\', "\\\\").replace('"', "\\\"");
    let escaped = |signs: &str, escape: fn(u32) -> String| -> String {
        let write = |c: char| if signs.contains(c) { escape(c.into()) } else { c.into() };
        json.chars().map(write).collect()
    };
    let in_text = [
        secret.to_owned(),
        json.replace('/', "\\/"),
        // Go and Rails, .NET, and Gson.
        escaped("&<>", |code| format!("\\u{code:04x}")),
        escaped("&<>+'", |code| format!("\\u{code:04x}")),
        escaped("&<>='", |code| format!("\\u{code:04x}")),
        secret.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"),
    ];
    in_urls.into_iter().chain(in_text).chain([json]).collect()
}

pub struct Scrubber {
    spellings: Vec<Vec<u8>>,
    search: AhoCorasick,
}

impl Scrubber {
    /// Nothing if there are no secrets.
    pub fn new<'a>(secrets: impl Iterator<Item = &'a str>) -> Option<Self> {
        // An origin may repeat the token of `Bearer TOKEN` without its scheme.
        let tokens = secrets.map(|secret| match secret.split_once(' ') {
            Some((_, token)) if token.len() >= LEAST_HUNTED => token,
            _ => secret,
        });
        let mut spellings: Vec<Vec<u8>> = tokens.flat_map(spellings).collect();
        spellings.sort_unstable();
        spellings.dedup();
        // Escapes come in either case.
        let search = AhoCorasick::builder().ascii_case_insensitive(true).build(&spellings);
        let search = search.expect("a configuration is far too small to overflow the automaton");
        (!spellings.is_empty()).then_some(Self { spellings, search })
    }

    pub fn finds_in(&self, text: &[u8]) -> bool {
        self.search.is_match(text)
    }

    /// A header is short, so it is also searched with its escapes undone, whichever they are.
    pub fn finds_in_header(&self, value: &[u8]) -> bool {
        self.finds_in(value) || self.finds_in(&Vec::from_iter(percent_decode(value)))
    }

    /// Overwrites each secret in place, so that a `Content-Length` stays true. Gives true if
    /// there was one.
    pub fn mask(&self, text: &mut [u8]) -> bool {
        let found: Vec<_> = self.search.find_overlapping_iter(&*text).collect();
        for secret in &found {
            text[secret.range()].fill(MASK);
        }
        !found.is_empty()
    }

    /// How many bytes at the end of `text` may be the start of a secret. A stream holds back only
    /// those, so that its events are not delayed.
    pub fn undecided(&self, text: &[u8]) -> usize {
        let started = |spelling: &Vec<u8>| {
            (1..spelling.len().min(text.len() + 1)).rfind(|&length| {
                text[text.len() - length..].eq_ignore_ascii_case(&spelling[..length])
            })
        };
        self.spellings.iter().filter_map(started).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn settings_and_short_values_are_not_hunted() {
        for (name, value) in [
            ("api-version", "2024-02-01"),
            ("api-version", "2024-02-01-preview"),
            ("accept", "application/vnd.github.v3+json"),
            ("user-agent", "Weather/1.0 (ops@example.com)"),
            ("units", "imperial"),
            ("x-api-key", "short"),
        ] {
            assert!(!is_hunted(name, value), "{value}");
        }
        for (name, value) in
            [("x-api-key", "password"), ("id", "hunter2&id"), ("x-vendor", "correct-horse-battery")]
        {
            assert!(is_hunted(name, value), "{value}");
        }
    }

    #[test]
    fn a_secret_is_masked_however_it_is_escaped() {
        let scrubber = Scrubber::new(["Bearer k3y/a+b&c"].into_iter()).unwrap();
        for spelled in [
            "k3y/a+b&c",
            "k3y%2fa%2bb%26c",
            "k3y%252Fa%252Bb%2526c",
            r"k3y\/a+b&c",
            r"k3y/a\u002Bb\u0026c",
            "k3y/a+b&amp;c",
        ] {
            let mut text = format!("<{spelled}>").into_bytes();
            assert!(scrubber.mask(&mut text));
            assert_eq!(text, format!("<{}>", "*".repeat(spelled.len())).into_bytes());
        }
    }

    #[test]
    fn a_secret_is_masked_in_utf16_and_in_base64_at_any_offset() {
        let (secret, scrubber) =
            ("k3y/a+b&c???", Scrubber::new(["k3y/a+b&c???"].into_iter()).unwrap());
        for order in [u16::to_le_bytes, u16::to_be_bytes] {
            assert!(scrubber.mask(&mut Vec::from_iter(secret.encode_utf16().flat_map(order))));
        }
        for before in ["?k=", "/?k=", "/a?k="] {
            for (alphabet, value) in
                [(STANDARD, secret), (URL_SAFE, secret), (URL_SAFE, "k3y%2Fa%2Bb%26c%3F%3F%3F")]
            {
                let mut cursor = alphabet.encode(format!("{before}{value}&p=2")).into_bytes();
                scrubber.mask(&mut cursor);
                assert!(
                    cursor.iter().filter(|&&byte| byte == MASK).count() >= 15,
                    "{before}{value}"
                );
            }
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_stream_is_masked_wherever_it_is_cut(
            text in "(s3cr3t-value|s3cr|3t-|[a-z ]){0,12}", size in 1..20usize,
        ) {
            let scrubber = Scrubber::new(["s3cr3t-value"].into_iter()).unwrap();
            let (mut sent, mut held) = (Vec::new(), Vec::new());
            for chunk in text.as_bytes().chunks(size) {
                held.extend(chunk);
                scrubber.mask(&mut held);
                sent.extend(held.drain(..held.len() - scrubber.undecided(&held)));
            }
            sent.extend(held);
            prop_assert_eq!(sent, text.replace("s3cr3t-value", "************").into_bytes());
        }
    }
}
