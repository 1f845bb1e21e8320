//! Tables that fit a terminal, whatever text their cells hold.

use serval_cli::printable;
use unicode_width::UnicodeWidthStr;

use crate::words::{COLUMNS, shortened};

const GAP: &str = "  ";
/// One long name must not push every other row's columns off the screen.
const MAX_PADDING: usize = 64;
/// The columns that hold numbers.
const RIGHT_ALIGNED: [&str; 3] = ["COUNT", "LAST", "HOSTS"];

pub(crate) struct TextTable {
    /// The first is the header.
    rows: Vec<Vec<String>>,
    widths: Vec<usize>,
}

/// Text that is padded to `width`.
pub fn padded(text: &str, width: usize) -> String {
    format!("{text}{}", " ".repeat(width.saturating_sub(text.width())))
}

impl TextTable {
    /// A column in which every cell is empty is left out.
    pub fn new<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Self {
        let cells = Vec::from_iter(rows);
        let filled = Vec::from_iter((0..N).filter(|column| cells.iter().any(|row| !row[*column].is_empty())));
        let shown = |cell: &str| if cell.is_empty() { "-".to_owned() } else { printable(cell) };
        let row = |row: &[String; N]| Vec::from_iter(filled.iter().map(|column| shown(&row[*column])));
        let rows = Vec::from_iter([header.map(str::to_owned)].iter().chain(&cells).map(row));
        let width = |column: usize| rows.iter().map(|row| row[column].width()).max().unwrap_or(0).min(MAX_PADDING);
        Self { widths: (0..filled.len()).map(width).collect(), rows }
    }

    /// Narrows the widest columns until the table fits.
    fn fitted_widths(&self) -> Vec<usize> {
        let mut widths = self.widths.clone();
        while widths.iter().map(|width| width + GAP.len()).sum::<usize>() > COLUMNS + GAP.len() {
            *widths.iter_mut().max().expect("a table that is too wide has columns") -= 1;
        }
        widths
    }

    /// Leaves the last column out if it has this title, and leaves another column less than `enough`.
    pub fn sparing(mut self, title: &str, enough: usize) -> Self {
        let is_short = |(fitted, full): (usize, &usize)| fitted < enough.min(*full);
        let others = self.widths.len().saturating_sub(1);
        let is_crowded = self.fitted_widths().into_iter().zip(&self.widths).take(others).any(is_short);
        if is_crowded && self.rows[0][others] == title {
            self.widths.pop();
        }
        self
    }

    /// Empty if there are no rows.
    pub fn text(&self, is_whole: bool) -> String {
        let widths = if is_whole { self.widths.clone() } else { self.fitted_widths() };
        let line = |row: &Vec<String>| {
            let cells = row.iter().zip(&widths).zip(&self.rows[0]).map(|((cell, width), title)| {
                let cell = if is_whole { cell.clone() } else { shortened(cell, *width) };
                if RIGHT_ALIGNED.contains(&&**title) { format!("{cell:>width$}") } else { padded(&cell, *width) }
            });
            format!("{}\n", Vec::from_iter(cells).join(GAP).trim_end())
        };
        self.rows.iter().filter(|row| !row.is_empty()).map(line).collect()
    }
}
