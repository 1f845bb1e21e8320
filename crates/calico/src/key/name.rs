//! A name within a key.

use std::borrow::Cow;

/// A name as a key spells it, with `%2f` for a slash and `%25` for a percent sign. Felix compares the unescaped name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct EscapedName<'a>(pub(super) &'a str);

impl<'a> EscapedName<'a> {
    pub fn unescaped(self) -> Cow<'a, str> {
        if self.0.contains('%') { self.0.replace("%2f", "/").replace("%25", "%").into() } else { self.0.into() }
    }

    pub fn is(self, name: &str) -> bool {
        self.unescaped() == name
    }

    /// Whether it is `namespace/name`.
    pub(super) fn has_namespace(self) -> bool {
        self.0.contains("%2f")
    }
}

#[test]
fn names_are_unescaped_once() {
    assert_eq!(EscapedName("a%2fb%252f").unescaped(), "a/b%2f");
}
