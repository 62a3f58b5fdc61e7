//! Lists of ids and URLs as people save them: one on each line, as CSV, or as a sitemap.
//!
//! A list that is misread turns real ids into 404s. So what is ambiguous is refused, with its line.

use std::io::{BufReader, Read};

use quick_xml::events::Event;

/// How much of a list is looked at to tell its form.
const START: u64 = 64 * 1024;
/// An export may have a title above its header.
const HEADER_WITHIN: usize = 20;
/// A quote that is never closed would otherwise make the rest of the list one row in memory.
const MAX_ROW: u64 = 1 << 20;
const MAX_ITEM: usize = 64 * 1024;
const NOT_UTF8: &str = "is not UTF-8 text; save the list as UTF-8";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Items {
    Ids,
    Urls,
}

/// Where a list's items are.
struct Layout {
    delimiter: u8,
    /// The rows before the first item, not counting empty lines.
    skipped: usize,
    /// Nothing if a row must have just one value.
    column: Option<usize>,
}

/// Hands `each` every item, without spaces around it. `column` is the name or the number of the
/// column that holds them, in a list that has several.
pub fn read(
    mut text: impl Read,
    items: Items,
    column: Option<&str>,
    mut each: impl FnMut(&str) -> Result<(), String>,
) -> Result<(), String> {
    let mut start = Vec::new();
    text.by_ref().take(START).read_to_end(&mut start).map_err(|error| error.to_string())?;
    let start = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&start);
    match (start.trim_ascii_start(), items) {
        ([0x1f, 0x8b, ..], _) => return Err("is compressed with gzip; unpack it first".into()),
        // UTF-16 without a byte-order mark would pass for UTF-8.
        _ if start.contains(&0) => return Err(format!("line 1: {NOT_UTF8}")),
        ([b'<', ..], Items::Urls) => return read_sitemap(start.chain(text), each),
        ([b'<', ..], Items::Ids) => {
            return Err(
                "line 1: looks like a web page, such as a sign-in form, and not a list".into()
            );
        }
        ([b'[', ..] | [b'{', b'"' | b' ' | b'\r' | b'\n' | b'}', ..], _) => {
            return Err("line 1: looks like JSON; put one item on each line".into());
        }
        _ => {}
    }
    let layout = layout(start, items, column)?;
    let mut rows = csv_reader(start.chain(text).take(MAX_ROW), layout.delimiter);
    let (mut row, mut is_empty) = (csv::StringRecord::new(), true);
    for index in 0.. {
        let line = rows.position().line();
        let has_row = rows.read_record(&mut row);
        let at_line = |problem: &dyn std::fmt::Display| format!("line {line}: {problem}");
        if rows.get_ref().limit() == 0 {
            return Err(at_line(&"is longer than 1 MiB; is a quote left open?"));
        }
        rows.get_mut().set_limit(MAX_ROW);
        match has_row {
            Ok(true) if index < layout.skipped => continue,
            Ok(true) => {}
            Ok(false) => break,
            Err(error) if error.is_io_error() => return Err(at_line(&error)),
            Err(_) => return Err(at_line(&NOT_UTF8)),
        }
        let item = item_in(&row, layout.column, items).map_err(|problem| at_line(&problem))?;
        if !item.is_empty() {
            is_empty = false;
            each(item).map_err(|problem| at_line(&problem))?;
        }
    }
    if is_empty && layout.skipped > 0 {
        return Err("has a header row and nothing under it".into());
    }
    Ok(())
}

/// All of a list's items, if there are at most `limit`.
pub fn collect(
    text: impl Read,
    items: Items,
    column: Option<&str>,
    limit: usize,
) -> Result<Vec<String>, String> {
    let mut collected = Vec::new();
    read(text, items, column, |item| {
        if collected.len() == limit {
            return Err(format!("is past the limit of {limit} items; split the list"));
        }
        collected.push(item.to_owned());
        Ok(())
    })?;
    Ok(collected)
}

fn csv_reader<R: Read>(text: R, delimiter: u8) -> csv::Reader<R> {
    csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter)
        .from_reader(text)
}

/// Files that are joined end to end have a byte-order mark in the middle.
fn trimmed(value: &str) -> &str {
    value.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

fn values(row: &csv::StringRecord) -> impl Iterator<Item = &str> {
    row.iter().map(trimmed).filter(|value| !value.is_empty())
}

fn layout(start: &[u8], items: Items, column: Option<&str>) -> Result<Layout, String> {
    let first_rows = |delimiter| -> Vec<_> {
        csv_reader(start, delimiter)
            .into_records()
            .take(HEADER_WITHIN)
            .map_while(Result::ok)
            .collect()
    };
    let is_url = |value: &str| value.starts_with(['/', '#']) || value.contains("://");
    let first_line = first_rows(b'\t').into_iter().find(|row| values(row).next().is_some());
    let first_line = first_line.as_ref().and_then(|row| values(row).next()).unwrap_or_default();
    // Such as `/a,12` and `/b,3`: every row has columns, and no query explains them.
    let is_table = |&delimiter: &u8| {
        let rows = first_rows(delimiter);
        rows.len() > 1
            && rows
                .iter()
                .all(|row| row.len() > 1 && row.len() == rows[0].len() && !row[0].contains('?'))
    };
    let candidates: &[u8] = match items {
        _ if column.is_some() || first_line.split('|').next().is_some_and(is_header) => b",;\t|",
        // Commas and semicolons are common inside URLs, and bars inside ids.
        Items::Urls
            if is_url(first_line)
                && !first_line.ends_with([',', ';'])
                && !b",;".iter().any(is_table) =>
        {
            b"\t"
        }
        _ => b",;\t",
    };
    let width = |&delimiter: &u8| first_rows(delimiter).first().map_or(0, csv::StringRecord::len);

    let Some(column) = column else {
        let splits = |&delimiter: &u8| first_rows(delimiter).iter().any(|row| row.len() > 1);
        let delimiter = candidates.iter().copied().rev().max_by_key(width).unwrap_or(b',');
        let delimiter = match items {
            _ if width(&delimiter) > 1 => delimiter,
            Items::Urls if is_header(first_line) => b'\t',
            _ => candidates
                .iter()
                .copied()
                .find(|it| *it != b'|' && splits(it))
                .unwrap_or(candidates[0]),
        };
        let rows = first_rows(delimiter);
        let first = rows.iter().position(|row| values(row).next().is_some()).unwrap_or(0);
        let has_header = rows.get(first).is_some_and(
            |row| matches!(Vec::from_iter(values(row))[..], [only] if is_header(only)),
        );
        return Ok(Layout { delimiter, skipped: first + usize::from(has_header), column: None });
    };
    for &delimiter in candidates {
        for (index, row) in first_rows(delimiter).iter().enumerate() {
            let found = row.iter().position(|name| trimmed(name).eq_ignore_ascii_case(column));
            if found.is_some() && column.parse::<usize>().is_err() {
                return Ok(Layout { delimiter, skipped: index + 1, column: found });
            }
        }
    }
    let delimiter = candidates.iter().copied().rev().max_by_key(width).unwrap_or(b',');
    match column.parse::<usize>() {
        Ok(number @ 1..) if number <= width(&delimiter) => {
            Ok(Layout { delimiter, skipped: 0, column: Some(number - 1) })
        }
        _ => {
            let names = first_rows(delimiter).first().map(named).unwrap_or_default();
            Err(format!("line 1: has no column {column:?}; its columns are {names}"))
        }
    }
}

/// Whether the first line of a list with one column names it. Any other name is taken for an item,
/// which does no harm.
fn is_header(value: &str) -> bool {
    let name = value.to_ascii_lowercase();
    matches!(
        name.as_str(),
        "id" | "ids"
            | "pk"
            | "sku"
            | "uuid"
            | "url"
            | "urls"
            | "loc"
            | "path"
            | "address"
            | "link"
            | "page"
    ) || name.ends_with("_id") && !name.contains('/')
}

fn named(row: &csv::StringRecord) -> String {
    const SHOWN: usize = 12;
    let mut names: Vec<_> =
        row.iter().take(SHOWN).map(|name| format!("{:.40?}", trimmed(name))).collect();
    names.extend((row.len() > SHOWN).then(|| "…".into()));
    names.join(", ")
}

/// Empty if the row has none.
fn item_in(row: &csv::StringRecord, column: Option<usize>, items: Items) -> Result<&str, String> {
    let mut filled = values(row);
    let item = match (column, filled.next(), filled.next()) {
        (_, None, _) => "",
        (Some(column), ..) => {
            trimmed(row.get(column).ok_or(format!("has no column number {}", column + 1))?)
        }
        (None, Some(only), None) => only,
        (None, ..) => {
            return Err(format!(
                "has several columns: {}; choose one by its name or number with --column \
                 (guard.column, for a source), or put quotes around an item that holds a separator",
                named(row)
            ));
        }
    };
    if item.len() > MAX_ITEM {
        Err("is longer than 64 KiB; put one item on each line".into())
    } else if item.contains(['\n', '\r']) {
        Err("has a quote that is not closed on the same line".into())
    } else if item.contains('\0') {
        Err(NOT_UTF8.into())
    } else if items == Items::Ids && is_rounded(item) {
        Err(format!("{item} is a number that a spreadsheet has rounded; export the ids as text"))
    } else if items == Items::Ids && column.is_none() && is_printout(item) {
        Err(format!(
            "{item:.40?} looks like a program's printout, and not an id alone; export the ids as CSV, or say with --column that it is the id"
        ))
    } else {
        Ok(item)
    }
}

/// Such as the rows of sqlite3, psql, mysql or redis-cli, an item of YAML or SQL, or a path.
fn is_printout(id: &str) -> bool {
    let after_digits = id.trim_start_matches(|c: char| c.is_ascii_digit());
    ["+-", "--", "| ", "- ", "/"].iter().any(|start| id.starts_with(start))
        || id.contains(" | ")
        || after_digits.len() < id.len()
            && (after_digits.starts_with('|') || after_digits.starts_with(") "))
        || id.len() > 2 && id.starts_with('\'') && id.ends_with('\'')
}

/// Such as `1.23457E+15`.
fn is_rounded(id: &str) -> bool {
    (id.contains("E+") || id.contains("e+")) && id.replace(',', ".").parse::<f64>().is_ok()
}

/// The whole number that a spreadsheet or a data frame has dressed up as `id`, if it has: `11.0`,
/// `1,234`, `="007"` or `'007`. The id may also be meant as it is written.
pub fn plain_number(id: &str) -> Option<String> {
    let is_digits = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    if is_digits(id) || !id.ends_with(|last: char| last.is_ascii_digit() || last == '"') {
        return None;
    }
    let number = id.trim_start_matches(['=', '\'']).trim_matches('"');
    let whole = [".00", ",00", ".0", ",0"].iter().find_map(|zeros| number.strip_suffix(zeros));
    let mut groups = whole.unwrap_or(number).split([',', '.', ' ', '\u{a0}', '\u{202f}', '\'']);
    let first = groups.next().filter(|first| is_digits(first))?;
    groups.try_fold(first.to_owned(), |digits, group| {
        (group.len() == 3 && is_digits(group)).then(|| digits + group)
    })
}

fn read_sitemap(
    text: impl Read,
    mut each: impl FnMut(&str) -> Result<(), String>,
) -> Result<(), String> {
    let mut xml = quick_xml::Reader::from_reader(BufReader::new(text.take(MAX_ROW)));
    let (mut buffer, mut depth, mut location) = (Vec::new(), 0, None::<String>);
    loop {
        buffer.clear();
        xml.get_mut().get_mut().set_limit(MAX_ROW);
        let event = xml.read_event_into(&mut buffer).map_err(invalid_xml)?;
        match (event, &mut location) {
            (Event::Start(element), _) => {
                depth += 1;
                match (depth, element.local_name().as_ref()) {
                    (1, "urlset") => {}
                    (1, "sitemapindex") => {
                        return Err(
                            "is an index of sitemaps; give each sitemap that it lists".into()
                        );
                    }
                    (1, _) => return Err("looks like a web page, and not a sitemap".into()),
                    // An image's or a video's own address lies deeper.
                    (3, "loc") => location = Some(String::new()),
                    _ => {}
                }
            }
            (Event::Text(text), Some(url)) => url.push_str(&text),
            (Event::CData(text), Some(url)) => url.push_str(&text),
            (Event::GeneralRef(name), Some(url)) => {
                let reference = format!("&{};", &*name);
                url.push_str(&quick_xml::escape::unescape(&reference).map_err(invalid_xml)?);
            }
            (Event::End(_), _) => {
                depth -= 1;
                if let Some(url) = location.take() {
                    each(url.trim())?;
                }
            }
            (Event::Eof, _) if depth > 0 => return Err("the sitemap breaks off".into()),
            (Event::Eof, _) => return Ok(()),
            _ => {}
        }
    }
}

fn invalid_xml(error: impl std::fmt::Display) -> String {
    format!("is not a valid sitemap: {error}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(text: impl AsRef<[u8]>, column: Option<&str>) -> Result<Vec<String>, String> {
        collect(text.as_ref(), Items::Ids, column, 2)
    }

    fn urls(text: &str) -> Result<Vec<String>, String> {
        collect(text.as_bytes(), Items::Urls, None, 9)
    }

    #[test]
    fn a_list_reads_the_same_however_it_was_saved() {
        for saved in [
            "a\nb c",
            "\u{feff}a\r\n\r\n b c\t\r\n",
            "a\rb c\r",
            "\n\na\u{a0}\n\u{feff}b c\n",
            "\"id\"\n\"a\"\n\"b c\"\n",
            "user_id;;\na;;\n;;\nb c;;",
        ] {
            assert_eq!(ids(saved, None).unwrap(), ["a", "b c"], "{saved:?}");
        }
    }

    #[test]
    fn a_column_is_chosen_by_its_name_or_number() {
        for (saved, column) in [
            ("id,name\n11,Ann\n12,\"Lee,\nJo\"", "id"),
            ("Users, 2027\n\nname;ID\nAnn, Jr;11\nJo;12", "id"),
            ("sep=|\nid|name\n11|Ann\n12|Jo", "id"),
            ("Ann\t11\nJo\t12", "2"),
        ] {
            assert_eq!(ids(saved, Some(column)).unwrap(), ["11", "12"], "{saved:?}");
        }
    }

    #[test]
    fn what_cannot_be_read_names_its_line_and_cause() {
        for (saved, expected) in [
            (&b"a\ncaf\xe9"[..], "line 2: is not UTF-8"),
            (b"a\0\n\0", "line 1: is not UTF-8"),
            (&[b'a'; 70_000], "line 1: is longer than 64"),
            (&[b'a'; 2_000_000], "line 1: is longer than 1 MiB"),
            (b"a\nb\nc", "line 3: is past the limit"),
            (b"id,name\n11,Ann", "line 1: has several columns: \"id\", \"name\";"),
            (b"id|name\n11|Ann", "line 1: has several columns"),
            (b"Export\nid;name\n11;Ann", "line 2: has several columns"),
            (b"11,12,13", "line 1: has several columns"),
            (b"a\n\"b\nc", "line 2: has a quote"),
            (b"1.23457E+15", "line 1: 1.23457E+15 is a number"),
            (b"1060|al", "line 1: \"1060|al\" looks like a program's"),
            (b"+----+\n| id |", "line 1: \"+----+\" looks like"),
            (b"1) \"7\"", "line 1: \"1) "),
            (b"id\n", "has a header row and nothing"),
            (b"\x1f\x8b\x08\0", "is compressed"),
            (b"\n<!DOCTYPE html>", "line 1: looks like a web page"),
            (b"{\"error\": 1}", "line 1: looks like JSON"),
        ] {
            let error = ids(saved, None).unwrap_err();
            assert!(error.starts_with(expected), "{error}");
        }
        assert!(ids("a,b\n1,2", Some("id")).unwrap_err().ends_with("columns are \"a\", \"b\""));
    }

    #[test]
    fn separators_inside_urls_and_ids_are_kept() {
        for saved in ["/a?b=1,2\n/c;d", "url\n/a?b=1,2\n/c;d", "\"/a?b=1,2\"\n/c;d"] {
            assert_eq!(urls(saved).unwrap(), ["/a?b=1,2", "/c;d"], "{saved:?}");
        }
        assert!(urls("/a,12\n/b,3").unwrap_err().contains("several columns"));
        assert_eq!(urls("\"/a,12\"\n\"/b,3\"").unwrap(), ["/a,12", "/b,3"]);
        assert_eq!(ids("auth0|7\n\"a,b\"", None).unwrap(), ["auth0|7", "a,b"]);
    }

    #[test]
    fn a_number_is_recovered_from_a_spreadsheets_dress() {
        for (written, plain) in [("11.0", "11"), ("1,234,567", "1234567"), ("=\"007\"", "007")] {
            assert_eq!(plain_number(written).as_deref(), Some(plain));
        }
        assert_eq!(["11", "1.5", "a.0", "1,23"].map(plain_number), [None, None, None, None]);
    }

    #[test]
    fn a_sitemap_gives_its_pages_alone() {
        let sitemap = "<?xml version=\"1.0\"?><urlset xmlns=\"x\"><url><loc>\n http://a/?b=1&amp;c=2 </loc>\
            <image:image><image:loc>http://a/i.png</image:loc></image:image></url>\
            <url><loc><![CDATA[http://a/d]]></loc></url></urlset>";
        assert_eq!(urls(sitemap).unwrap(), ["http://a/?b=1&c=2", "http://a/d"]);
        assert!(urls("<sitemapindex></sitemapindex>").unwrap_err().contains("index"));
        assert!(urls("<urlset><url>").is_err());
    }
}
