//! Output that holds text from hosts, none of which may reach a terminal as a command.

pub use serval_cli::ascii_json as json;
use serval_cli::printable;

/// One long name must not push every other row's columns off the screen.
const MAX_PADDING: usize = 64;

pub fn of<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let shown = rows.map(|row| row.map(|cell| if cell.is_empty() { "-".to_owned() } else { printable(&cell) }));
    let rows: Vec<_> = [header.map(str::to_owned)].into_iter().chain(shown).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(MAX_PADDING);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let padded: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        format!("{}\n", padded.trim_end())
    };
    rows.iter().map(line).collect()
}

#[test]
fn a_hosts_text_stays_text() {
    let name = "a\x1b[2J\n\u{9b}\u{202e}😀";
    assert_eq!(
        of(["HOST", "X"], [[name.into(), String::new()]].into_iter()).lines().nth(1),
        Some(r"a\u{1b}[2J\n\u{9b}\u{202e}😀  -")
    );
    let printed = json(&name);
    assert!(printed.trim_end().bytes().all(|byte| byte.is_ascii_graphic()));
    assert_eq!(serde_json::from_str::<String>(&printed).unwrap(), name);
}
