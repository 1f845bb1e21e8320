//! Text in a picture whose viewer chooses the font.

use serval_cli::printable;

/// The room for text in a box.
pub(super) const BOX_TEXT_WIDTH: f64 = 180.0;
pub(super) const CAPTION_SIZE: f64 = 10.5;
const MAX_CAPTION_LINES: usize = 4;

/// Such as `from web, api`, in lines that fit a box. The last ends with how many more there are.
pub(super) fn caption(lead: &str, names: &[&str]) -> Vec<String> {
    let mut lines = vec![lead.to_owned()];
    for (place, name) in names.iter().enumerate() {
        let (count, left) = (lines.len(), names.len() - place);
        let name = if left > 1 { format!("{name},") } else { name.to_string() };
        let more = if count == MAX_CAPTION_LINES && left > 1 { " +99" } else { "" };
        let line = &mut lines[count - 1];
        if width(&format!("{line} {name}{more}"), CAPTION_SIZE, false) <= BOX_TEXT_WIDTH {
            *line = format!("{line} {name}");
        } else if count < MAX_CAPTION_LINES {
            lines.push(name);
        } else {
            *line = format!("{line} +{left}");
            break;
        }
    }
    lines
}

/// At least as wide as DejaVu Sans, which is the widest of the common fonts.
pub(crate) fn width(text: &str, size: f64, is_bold: bool) -> f64 {
    let em = |c: char| match c {
        'i' | 'j' | 'l' | '.' | ',' | ':' | ';' | '\'' | ' ' | '/' | '\\' | 'I' | '|' => 0.34,
        'f' | 't' | 'r' | '-' | '(' | ')' | '!' => 0.42,
        'm' | 'w' | 'M' | 'W' | '@' | '%' => 1.0,
        'a'..='z' | '0'..='9' | '_' | '{' | '}' => 0.64,
        ' '..='~' => 0.8,
        _ => 1.1,
    };
    text.chars().map(em).sum::<f64>() * size * if is_bold { 1.13 } else { 1.0 }
}

/// Anybody's text, made printable, and cut in its middle to fit `room`.
pub(super) fn fitted(text: &str, size: f64, is_bold: bool, room: f64) -> String {
    let text = printable(text);
    let mut shorter = (1..=text.len().min(room as usize)).rev().map(|columns| crate::words::shortened(&text, columns));
    shorter.find(|text| width(text, size, is_bold) <= room).unwrap_or_default()
}
