//! Text that somebody else wrote.

/// Text from another machine, made safe for a terminal or a log: whatever is not printable is escaped.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if "\"'\\".contains(c) { c.to_string() } else { c.escape_debug().to_string() }).collect()
}

/// The same as the content of an XML element. XML has no spelling for most control characters.
pub fn xml_text(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[test]
fn control_characters_and_direction_marks_are_escaped() {
    assert_eq!(printable("é \"a\"\x1b[2J\r\n\u{9b}\u{202e}"), r#"é "a"\u{1b}[2J\r\n\u{9b}\u{202e}"#);
}
