//! Tables that fit a terminal by wrapping their cells, whatever text those hold.

use serval_cli::printable;
use serval_traffic::{COLUMNS, padded, wrapped};
use unicode_width::UnicodeWidthStr;

const GAP: &str = "  ";

/// Each text of a cell starts a line. A column in which every cell is empty is left out. Empty if there are no rows.
pub fn wrapped_table<const N: usize>(
    indent: usize,
    header: [&str; N],
    rows: impl IntoIterator<Item = [Vec<String>; N]>,
) -> String {
    let mut rows = Vec::from_iter(rows);
    let filled = Vec::from_iter((0..N).filter(|column| rows.iter().any(|row| !row[*column].is_empty())));
    rows.insert(0, header.map(|title| vec![title.to_owned()]));
    let width = |column: &usize| rows.iter().flat_map(|row| &row[*column]).map(|text| printable(text).width()).max();
    let mut widths = Vec::from_iter(filled.iter().map(|column| width(column).unwrap_or(0).min(COLUMNS)));
    while indent + widths.iter().map(|width| width + GAP.len()).sum::<usize>() > COLUMNS + GAP.len() {
        *widths.iter_mut().max().expect("a table that is too wide has columns") -= 1;
    }
    let mut table = String::new();
    for row in &rows {
        let lines = |(column, width): (&usize, &usize)| {
            let fitted = |text: &String| match printable(text) {
                whole if whole.width() <= *width => vec![whole],
                _ => wrapped(text, *width),
            };
            Vec::from_iter(row[*column].iter().flat_map(fitted))
        };
        let cells = Vec::from_iter(filled.iter().zip(&widths).map(lines));
        for at in 0..cells.iter().map(Vec::len).max().unwrap_or(0) {
            let cells =
                cells.iter().zip(&widths).map(|(lines, width)| padded(lines.get(at).map_or("", |it| it), *width));
            table += &format!("{:indent$}{}\n", "", Vec::from_iter(cells).join(GAP).trim_end());
        }
    }
    table
}
