//! Lists with one item a line, as people save them.

use std::io::{BufRead, Read};

const MAX_LINE: u64 = 64 * 1024;

/// Hands `each` every line that is not blank, without spaces around it or a byte-order mark.
/// An error names the line.
pub fn read(
    mut text: impl BufRead,
    mut each: impl FnMut(&str) -> Result<(), String>,
) -> Result<(), String> {
    const NOT_UTF8: &str = "is not UTF-8 text; save the list as UTF-8";
    let mut line = String::new();
    for number in 1u64.. {
        let at_line = |problem: &dyn std::fmt::Display| format!("line {number}: {problem}");
        line.clear();
        match text.by_ref().take(MAX_LINE).read_line(&mut line) {
            Ok(0) => break,
            Ok(length) if length as u64 == MAX_LINE => {
                return Err(at_line(&"is longer than 64 KiB; put one item on each line"));
            }
            // UTF-16 without a byte-order mark would pass for UTF-8.
            Ok(_) if line.contains('\0') => return Err(at_line(&NOT_UTF8)),
            Ok(_) => {}
            Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
                return Err(at_line(&NOT_UTF8));
            }
            Err(error) => return Err(at_line(&error)),
        }
        let items = line.split('\r').map(|item| item.trim_start_matches('\u{feff}').trim());
        for item in items.filter(|item| !item.is_empty()) {
            each(item).map_err(|problem| at_line(&problem))?;
        }
    }
    Ok(())
}

/// All of a list's items, if there are at most `limit`.
pub fn collect(text: impl BufRead, limit: usize) -> Result<Vec<String>, String> {
    let mut items = Vec::new();
    read(text, |item| {
        items.push(item.to_owned());
        (items.len() <= limit)
            .then_some(())
            .ok_or_else(|| format!("is past the limit of {limit} items; split the list"))
    })?;
    Ok(items)
}

#[cfg(test)]
mod tests {
    use super::collect;

    #[test]
    fn a_list_reads_the_same_however_it_was_saved() {
        for saved in
            ["a\nb c", "\u{feff}a\r\n\r\n b c\t\r\n", "a\rb c\r", "\n\na\u{a0}\n\u{feff}b c\n"]
        {
            assert_eq!(collect(saved.as_bytes(), 2).unwrap(), ["a", "b c"], "{saved:?}");
        }
    }

    #[test]
    fn what_cannot_be_read_names_its_line_and_cause() {
        let error = |bytes: &[u8]| collect(bytes, 2).unwrap_err();
        assert!(error(b"a\ncaf\xe9").starts_with("line 2: is not UTF-8"));
        assert!(error(b"a\0\n\0").starts_with("line 1: is not UTF-8"));
        assert!(error(&[b'a'; 70_000]).starts_with("line 1: is longer than"));
        assert!(error(b"a\nb\nc").starts_with("line 3: is past the limit"));
    }
}
