//! Calico's label selectors.
//!
//! ```text
//! or   = and {"||" and}
//! and  = term {"&&" term}
//! term = {"!"} ( "(" or ")" | "all()" | "global()" | "has(" label ")"
//!      | label ("==" | "!=" | "contains" | "starts with" | "ends with") string
//!      | label ("in" | "not in") "{" [string {"," string} [","]] "}" )
//! ```

mod expression;
mod parse;

pub use expression::{Expression, LabelTest};
pub use parse::SelectorError;

/// A parsed selector. Two that differ only in spelling, such as in blanks or quotes, are equal.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Selector(pub Expression);

impl Selector {
    pub const ALL: Self = Self(Expression::All);

    /// A text that is empty or blank selects everything.
    pub fn parse(text: &str) -> Result<Self, SelectorError> {
        parse::parse(text).map(Self)
    }

    /// Whether it selects an endpoint whose labels `label` looks up by name.
    pub fn matches<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.0.matches(&label)
    }

    /// Selects what `self` does and `other` does not.
    pub fn without(self, other: Self) -> Self {
        Self(Expression::And([self.0, Expression::Not(other.0.into())].into()))
    }

    pub fn tests(&self) -> u64 {
        self.0.tests()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limits::{MAX_LABEL_BYTES, MAX_SELECTOR_BYTES, MAX_SELECTOR_DEPTH, MAX_SELECTOR_TESTS};

    fn selects(text: &str) -> bool {
        let labels = [("role", "web-1"), ("in", "it's"), ("has", ""), ("a.b/c_d-e", "é")];
        let selector = Selector::parse(text).unwrap_or_else(|error| panic!("{text}: {error}"));
        selector.matches(|name| labels.iter().find(|label| label.0 == name).map(|label| label.1))
    }

    #[test]
    fn each_operator_on_a_label_that_is_there() {
        for (yes, no) in [
            ("role == 'web-1'", "role == 'Web-1'"),
            ("role != 'web'", "role != \"web-1\""),
            ("role contains 'b-'", "role contains 'x'"),
            ("role starts with 'web'", "role startswith '1'"),
            ("role endswith'1'", "role ends \t with 'web'"),
            ("role in {'z', 'web-1', 'a',}", "role in {}"),
            ("role notin{}", "role not in {'web-1'}"),
            ("has( a.b/c_d-e )", "has(Role)"),
            ("in in {\"it's\"}", "has != ''"),
        ] {
            assert!(selects(yes), "{yes}");
            assert!(!selects(no), "{no}");
        }
    }

    #[test]
    fn only_the_negative_operators_pass_a_missing_label() {
        assert!(selects("x != 'a' && x not in {'a'}"));
        assert!(!selects("x == '' || x in {''} || x contains '' || x starts with '' || x ends with '' || has(x)"));
    }

    #[test]
    fn precedence_and_the_selectors_that_are_always_true() {
        for text in ["", " \t", "all( )", "global()", "! !all()", "all() || all() && !all()", "!has(x) && has(role)"] {
            assert!(selects(text), "{text}");
        }
        assert!(!selects("(all() || all()) && !all()"));
    }

    #[test]
    fn an_error_says_what_was_expected_and_where() {
        for (text, message) in [
            ("a", "expected an operator at byte 1"),
            ("has (a)", "expected an operator at byte 4"),
            ("a inside {}", "expected an operator at byte 2"),
            ("a == b", "expected a string in quotes at byte 5"),
            ("a == 'b", "expected a string in quotes at byte 5"),
            ("a in {,}", "expected } at byte 6"),
            ("a in 'b'", "expected { at byte 5"),
            ("(all()", "expected ) at byte 6"),
            ("()", "expected a label at byte 1"),
            ("all() &&", "expected a label at byte 8"),
            ("all()\n", "expected the end at byte 5"),
            ("é == ''", "expected a label at byte 0"),
        ] {
            assert_eq!(Selector::parse(text).unwrap_err().to_string(), message, "{text}");
        }
    }

    #[test]
    fn each_limit_is_exact() {
        let check = |limit: usize, text: &dyn Fn(usize) -> String, error| {
            assert!(Selector::parse(&text(limit)).is_ok(), "{error}");
            assert_eq!(Selector::parse(&text(limit + 1)), Err(error));
        };
        check(MAX_SELECTOR_BYTES, &|n| "!".repeat(n - 5) + "all()", SelectorError::TooLong);
        check(MAX_SELECTOR_DEPTH, &|n| "!(".repeat(n) + "all()" + &")".repeat(n), SelectorError::TooDeep);
        check(MAX_SELECTOR_TESTS, &|n| vec!["has(a)"; n].join("||"), SelectorError::TooManyTests);
        check(MAX_LABEL_BYTES, &|n| "a".repeat(n) + "==''", SelectorError::LabelTooLong);
        assert_eq!(Selector::parse(&"(".repeat(MAX_SELECTOR_BYTES)), Err(SelectorError::TooDeep));
    }
}
