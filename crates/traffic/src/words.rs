//! Numbers, times and names as a person reads them.

use std::{
    borrow::Cow,
    fmt::Display,
    time::{Duration, UNIX_EPOCH},
};

use serval_cli::printable;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// No line of text is wider.
pub const COLUMNS: usize = 120;
/// The end of the year 9999, after which RFC 3339 has no spelling.
const LAST_SECOND: u64 = 253_402_300_799;
/// Above any name of a policy, with its kind and its namespace.
const MAX_CLAIM_BYTES: usize = 512;

/// A host's text, cut to a length that may be repeated. A page has a text once, however many flows refer to it.
pub(crate) fn clipped(text: &str) -> Cow<'_, str> {
    match text.len() {
        ..=MAX_CLAIM_BYTES => text.into(),
        _ => format!("{}…", &text[..text.floor_char_boundary(MAX_CLAIM_BYTES)]).into(),
    }
}

/// Seconds in their largest unit, such as `40s` or `3d`, rounded down.
pub fn span(seconds: u64) -> String {
    match seconds {
        ..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        172_800..86_400_000 => format!("{}d", seconds / 86_400),
        _ => ">999d".to_owned(),
    }
}

/// `3d`, or `2h to 3d`.
pub(crate) fn spans((shortest, longest): (u64, u64)) -> String {
    let [shortest, longest] = [shortest, longest].map(span);
    if shortest == longest { longest } else { format!("{shortest} to {longest}") }
}

/// Seconds since 1970 in RFC 3339.
pub fn timestamp(seconds: u64) -> impl Display {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(seconds.min(LAST_SECOND)))
}

/// Exact below a million, such as `12,345`, and from there on like `1.2M`.
pub fn amount(count: u64) -> String {
    match count {
        ..1000 => count.to_string(),
        1000..1_000_000 => format!("{},{:03}", count / 1000, count % 1000),
        1_000_000..1_000_000_000 => format!("{}.{}M", count / 1_000_000, count / 100_000 % 10),
        1_000_000_000..1_000_000_000_000 => format!("{}.{}G", count / 1_000_000_000, count / 100_000_000 % 10),
        _ => ">999G".to_owned(),
    }
}

/// `1 host`, or `2 hosts`.
pub fn counted(count: usize, noun: &str) -> String {
    let ending = match count {
        1 => "",
        _ if noun.ends_with('s') => "es",
        _ => "s",
    };
    format!("{} {noun}{ending}", amount(count as u64))
}

/// A name around its last number. As a key, it sorts `web-2` before `web-10`.
pub(crate) fn numbered(name: &str) -> (&str, &str, Option<u64>) {
    let head = name.trim_end_matches(|c: char| !c.is_ascii_digit());
    let stem = head.trim_end_matches(|c: char| c.is_ascii_digit());
    match head[stem.len()..].parse() {
        Ok(number) => (stem, &name[head.len()..], Some(number)),
        Err(_) => (name, "", None),
    }
}

/// Names in order, with a run as `web-1 to web-40`. After `most` names or runs, it says how many names are left.
pub fn name_list<'a>(names: impl IntoIterator<Item = &'a str>, most: usize) -> String {
    let mut names = Vec::from_iter(names.into_iter().map(|name| (numbered(name), name)));
    names.sort();
    let runs = names.chunk_by(|((stem, tail, number), _), (next, _)| {
        number.and_then(|number| number.checked_add(1)).is_some_and(|after| *next == (*stem, *tail, Some(after)))
    });
    let mut items = runs.flat_map(|run| run.chunks(if run.len() > 3 { run.len() } else { 1 }));
    let shown = Vec::from_iter(items.by_ref().take(most).map(|run| match run {
        [(_, first), .., (_, last)] => format!("{first} to {last}"),
        _ => run[0].1.to_owned(),
    }));
    match items.map(<[_]>::len).sum::<usize>() {
        0 => shown.join(", "),
        more => format!("{} and {} more", shown.join(", "), amount(more as u64)),
    }
}

/// The longest start of `chars` that takes at most `columns` in a terminal.
fn within(chars: impl Iterator<Item = char>, mut columns: usize) -> impl Iterator<Item = char> {
    chars.take_while(move |c| columns.checked_sub(c.width().unwrap_or(1).max(1)).map(|left| columns = left).is_some())
}

/// Printable text that is cut in its middle to fit, since names differ at either end.
pub(crate) fn shortened(text: &str, columns: usize) -> String {
    if text.width() <= columns {
        return text.to_owned();
    }
    let tail = Vec::from_iter(within(text.chars().rev(), columns.saturating_sub(1) / 2));
    within(text.chars(), columns / 2).chain(['…']).chain(tail.into_iter().rev()).collect()
}

/// Anybody's text as printable lines of at most `columns`, of which the later ones are indented.
pub fn wrapped(text: &str, columns: usize) -> Vec<String> {
    let mut lines = Vec::<String>::new();
    for word in printable(text).split(' ').map(|word| shortened(word, columns.saturating_sub(2))) {
        match lines.last_mut() {
            Some(line) if line.width() + 1 + word.width() <= columns => line.extend([" ", &word]),
            Some(_) => lines.push(format!("  {word}")),
            None => lines.push(word),
        }
    }
    lines
}

/// Each sentence on lines of its own, for a terminal.
pub fn paragraphs(sentences: &[String]) -> String {
    sentences.iter().flat_map(|sentence| wrapped(sentence, COLUMNS)).map(|line| line + "\n").collect()
}

#[test]
fn runs_of_names_are_joined_and_the_rest_is_counted() {
    let web = Vec::from_iter((1..=400).filter(|n| *n != 398).map(|n| format!("web-{n}.example")));
    let names = || web.iter().map(String::as_str).chain(["db", "x99999999999999999999", "y18446744073709551615"]);
    assert_eq!(name_list(names(), 3), "db, web-1.example to web-397.example, web-399.example and 3 more");
    assert!(name_list(names(), 6).ends_with("web-400.example, x99999999999999999999, y18446744073709551615"));
}
