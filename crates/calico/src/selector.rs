//! Calico's label selectors.
//!
//! ```text
//! or   = and {"||" and}
//! and  = term {"&&" term}
//! term = {"!"} ( "(" or ")" | "all()" | "global()" | "has(" label ")"
//!      | label ("==" | "!=" | "contains" | "starts with" | "ends with") string
//!      | label ("in" | "not in") "{" [string {"," string} [","]] "}" )
//! ```
//!
//! A selector that passes a limit is refused. A scope then takes it to select everything.

/// The longest selector, which has room for a set of a thousand host names.
const MAX_SELECTOR_BYTES: usize = 64 << 10;
/// How deep a selector's parentheses may nest, which bounds all recursion. Typha adds a few levels to what a person
/// wrote.
const MAX_SELECTOR_DEPTH: usize = 32;
/// The most tests in a selector. `has(a)` is one test, and so is `a in {...}`, whatever the size of the set.
const MAX_SELECTOR_TESTS: usize = 512;
/// The longest name of a label in a selector. This limit is Calico's.
const MAX_LABEL_BYTES: usize = 512;

/// A parsed selector. Two that differ only in spelling, such as in blanks or quotes, are equal.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Selector {
    All,
    /// True if the label is there and passes the test.
    Label(Box<str>, LabelTest),
    Not(Box<Selector>),
    And(Box<[Selector]>),
    Or(Box<[Selector]>),
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum LabelTest {
    Present,
    /// Sorted, with no value twice.
    In(Box<[Box<str>]>),
    Contains(Box<str>),
    StartsWith(Box<str>),
    EndsWith(Box<str>),
}

impl Selector {
    /// A text that is empty or blank selects everything.
    pub fn parse(text: &str) -> Result<Self, SelectorError> {
        Parser::new(text, None).whole()
    }

    /// The text as Calico prints it, with `prefix` before the name of each label.
    pub fn prefixed(text: &str, prefix: &str) -> Result<String, SelectorError> {
        let mut parser = Parser::new(text, Some(prefix));
        parser.whole()?;
        Ok(if parser.printed.is_empty() { "all()".into() } else { parser.printed })
    }

    /// Whether it selects an endpoint whose labels `label` looks up by name.
    pub fn matches<'a>(&self, label: impl Fn(&str) -> Option<&'a str> + Copy) -> bool {
        self.decide(|name| Some(label(name))) == Some(true)
    }

    /// The same, where `label` gives `None` for a label of which nothing is known. `None` if the answer may depend on one.
    pub fn decide<'a>(&self, label: impl Fn(&str) -> Option<Option<&'a str>> + Copy) -> Option<bool> {
        match self {
            Self::All => Some(true),
            Self::Label(name, test) => Some(label(name)?.is_some_and(|value| test.passes(value))),
            Self::Not(node) => node.decide(label).map(|verdict| !verdict),
            Self::And(nodes) | Self::Or(nodes) => {
                let decisive = matches!(self, Self::Or(_));
                let mut otherwise = Some(!decisive);
                for node in nodes {
                    match node.decide(label) {
                        Some(verdict) if verdict == decisive => return Some(verdict),
                        Some(_) => {}
                        None => otherwise = None,
                    }
                }
                otherwise
            }
        }
    }

    /// Adds the name of each label that it tests, once for each test.
    pub fn list_labels<'a>(&'a self, names: &mut Vec<&'a str>) {
        match self {
            Self::All => {}
            Self::Label(name, _) => names.push(name),
            Self::Not(node) => node.list_labels(names),
            Self::And(nodes) | Self::Or(nodes) => nodes.iter().for_each(|node| node.list_labels(names)),
        }
    }

    /// About what it takes in memory.
    pub fn bytes(&self) -> usize {
        let of_text = |text: &str| text.len().next_multiple_of(16);
        let heap = match self {
            Self::All => 0,
            Self::Label(name, LabelTest::Present) => of_text(name),
            Self::Label(name, LabelTest::In(values)) => {
                of_text(name) + size_of_val(&**values) + values.iter().map(|value| of_text(value)).sum::<usize>()
            }
            Self::Label(name, LabelTest::Contains(part) | LabelTest::StartsWith(part) | LabelTest::EndsWith(part)) => {
                of_text(name) + of_text(part)
            }
            Self::Not(node) => node.bytes(),
            Self::And(nodes) | Self::Or(nodes) => nodes.iter().map(Self::bytes).sum(),
        };
        size_of::<Self>() + heap
    }

    /// Selects what `self` does and `other` does not.
    pub fn without(self, other: Self) -> Self {
        Self::And([self, Self::Not(other.into())].into())
    }

    pub fn tests(&self) -> u64 {
        match self {
            Self::All | Self::Label(..) => 1,
            Self::Not(node) => node.tests(),
            Self::And(nodes) | Self::Or(nodes) => nodes.iter().map(Self::tests).sum(),
        }
    }
}

impl LabelTest {
    fn passes(&self, value: &str) -> bool {
        match self {
            Self::Present => true,
            Self::In(values) => values.binary_search_by(|other| (**other).cmp(value)).is_ok(),
            Self::Contains(part) => value.contains(&**part),
            Self::StartsWith(start) => value.starts_with(&**start),
            Self::EndsWith(end) => value.ends_with(&**end),
        }
    }
}

/// Why a text was not taken as a selector. It never quotes the text.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SelectorError {
    #[error("expected {expected} at byte {at}")]
    Syntax { expected: &'static str, at: usize },
    #[error("a label's name is longer than {MAX_LABEL_BYTES} bytes")]
    LabelTooLong,
    #[error("the selector is longer than {MAX_SELECTOR_BYTES} bytes")]
    TooLong,
    #[error("the selector nests more than {MAX_SELECTOR_DEPTH} parentheses")]
    TooDeep,
    #[error("the selector has more than {MAX_SELECTOR_TESTS} tests")]
    TooManyTests,
}

impl SelectorError {
    /// Whether Calico refuses the text too. It has none of the other limits.
    pub fn is_invalid(self) -> bool {
        matches!(self, Self::Syntax { .. } | Self::LabelTooLong)
    }
}

type Parsed<T> = Result<T, SelectorError>;

const BLANKS: [char; 2] = [' ', '\t'];

/// Reads a selector in one pass, by recursive descent to a limited depth.
struct Parser<'a> {
    length: usize,
    /// Never starts with a blank.
    rest: &'a str,
    tests: usize,
    /// What goes before each label in `printed`. Without it, nothing is printed.
    prefix: Option<&'a str>,
    printed: String,
}

impl<'a> Parser<'a> {
    fn new(text: &'a str, prefix: Option<&'a str>) -> Self {
        Self { length: text.len(), rest: text.trim_start_matches(BLANKS), tests: 0, prefix, printed: String::new() }
    }

    fn whole(&mut self) -> Parsed<Selector> {
        if self.length > MAX_SELECTOR_BYTES {
            return Err(SelectorError::TooLong);
        }
        let node = if self.rest.is_empty() { Selector::All } else { self.or(0)? };
        if self.rest.is_empty() { Ok(node) } else { Err(self.expected("the end")) }
    }

    /// `text` is given the prefix.
    fn print(&mut self, text: impl FnOnce(&str) -> String) {
        self.printed.extend(self.prefix.map(text));
    }

    fn or(&mut self, depth: usize) -> Parsed<Selector> {
        self.chain("||", Selector::Or, |parser| parser.chain("&&", Selector::And, |parser| parser.term(depth)))
    }

    fn chain(
        &mut self,
        operator: &str,
        join: fn(Box<[Selector]>) -> Selector,
        operand: impl Fn(&mut Self) -> Parsed<Selector>,
    ) -> Parsed<Selector> {
        let start = self.printed.len();
        let mut nodes = vec![operand(self)?];
        while self.take(operator) {
            self.print(|_| format!(" {operator} "));
            nodes.push(operand(self)?);
        }
        if nodes.len() > 1 && self.prefix.is_some() {
            self.printed.insert(start, '(');
            self.printed.push(')');
        }
        Ok(if nodes.len() == 1 { nodes.remove(0) } else { join(nodes.into()) })
    }

    fn term(&mut self, depth: usize) -> Parsed<Selector> {
        let mut negated = false;
        while self.take("!") {
            negated = !negated;
        }
        self.print(|_| "!".repeat(negated.into()));
        let node = if !self.take("(") {
            self.test()?
        } else if depth < MAX_SELECTOR_DEPTH {
            let node = self.or(depth + 1)?;
            self.require(")")?;
            node
        } else {
            return Err(SelectorError::TooDeep);
        };
        Ok(if negated { not(node) } else { node })
    }

    fn test(&mut self) -> Parsed<Selector> {
        self.tests += 1;
        if self.tests > MAX_SELECTOR_TESTS {
            return Err(SelectorError::TooManyTests);
        }
        let node = if let Some(call) = ["all(", "global("].into_iter().find(|call| self.take(call)) {
            self.print(|_| format!("{call})"));
            Selector::All
        } else if self.take("has(") {
            let label = self.label()?;
            self.print(|prefix| format!("has({prefix}{label})"));
            Selector::Label(label, LabelTest::Present)
        } else {
            return self.comparison();
        };
        self.require(")")?;
        Ok(node)
    }

    fn comparison(&mut self) -> Parsed<Selector> {
        let label = self.label()?;
        let negated = self.rest.starts_with("!=") || self.rest.starts_with("not");
        let is_equation = self.take("==") || self.take("!=");
        let test = if is_equation {
            LabelTest::In([self.string()?].into())
        } else if self.take_words(&["in"]) || self.take_words(&["not", "in"]) {
            LabelTest::In(self.set()?)
        } else if self.take_words(&["contains"]) {
            LabelTest::Contains(self.string()?)
        } else if self.take_words(&["starts", "with"]) {
            LabelTest::StartsWith(self.string()?)
        } else if self.take_words(&["ends", "with"]) {
            LabelTest::EndsWith(self.string()?)
        } else {
            return Err(self.expected("an operator"));
        };
        self.print(|prefix| format!("{prefix}{label} {}", printed_test(&test, is_equation, negated)));
        let node = Selector::Label(label, test);
        Ok(if negated { not(node) } else { node })
    }

    fn set(&mut self) -> Parsed<Box<[Box<str>]>> {
        self.require("{")?;
        let mut values = Vec::new();
        while self.rest.starts_with(['\'', '"']) {
            values.push(self.string()?);
            if !self.take(",") {
                break;
            }
        }
        self.require("}")?;
        values.sort_unstable();
        values.dedup();
        Ok(values.into())
    }

    fn label(&mut self) -> Parsed<Box<str>> {
        let (label, rest) = self.rest.split_at(self.rest.find(|c| !is_in_label(c)).unwrap_or(self.rest.len()));
        match label.len() {
            0 => Err(self.expected("a label")),
            1..=MAX_LABEL_BYTES => {
                self.advance_to(rest);
                Ok(label.into())
            }
            _ => Err(SelectorError::LabelTooLong),
        }
    }

    fn string(&mut self) -> Parsed<Box<str>> {
        let quoted = ['\'', '"'].into_iter().find_map(|quote| self.rest.strip_prefix(quote)?.split_once(quote));
        let (value, rest) = quoted.ok_or(self.expected("a string in quotes"))?;
        self.advance_to(rest);
        Ok(value.into())
    }

    /// The blanks between the words may be left out.
    fn take_words(&mut self, words: &[&str]) -> bool {
        let rest = words.iter().try_fold(self.rest, |rest, word| rest.trim_start_matches(BLANKS).strip_prefix(word));
        let Some(rest) = rest.filter(|rest| !rest.starts_with(is_in_label)) else { return false };
        self.advance_to(rest);
        true
    }

    fn take(&mut self, symbol: &str) -> bool {
        let Some(rest) = self.rest.strip_prefix(symbol) else { return false };
        self.advance_to(rest);
        true
    }

    fn require(&mut self, symbol: &'static str) -> Parsed<()> {
        if self.take(symbol) { Ok(()) } else { Err(self.expected(symbol)) }
    }

    fn advance_to(&mut self, rest: &'a str) {
        self.rest = rest.trim_start_matches(BLANKS);
    }

    fn expected(&self, expected: &'static str) -> SelectorError {
        SelectorError::Syntax { expected, at: self.length - self.rest.len() }
    }
}

fn printed_test(test: &LabelTest, is_equation: bool, negated: bool) -> String {
    let quoted = |text: &str| if text.contains('"') { format!("'{text}'") } else { format!("\"{text}\"") };
    match test {
        LabelTest::Present => String::new(),
        LabelTest::In(values) => {
            let values = Vec::from_iter(values.iter().map(|value| quoted(value))).join(", ");
            match (is_equation, negated) {
                (true, false) => format!("== {values}"),
                (true, true) => format!("!= {values}"),
                (false, false) => format!("in {{{values}}}"),
                (false, true) => format!("not in {{{values}}}"),
            }
        }
        LabelTest::Contains(part) => format!("contains {}", quoted(part)),
        LabelTest::StartsWith(start) => format!("starts with {}", quoted(start)),
        LabelTest::EndsWith(end) => format!("ends with {}", quoted(end)),
    }
}

fn not(node: Selector) -> Selector {
    match node {
        Selector::Not(inner) => *inner,
        node => Selector::Not(node.into()),
    }
}

fn is_in_label(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '.' | '/' | '-')
}

#[cfg(test)]
mod tests {
    use super::*;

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
    fn an_unknown_label_leaves_open_only_what_depends_on_it() {
        let decide = |text| Selector::parse(text).unwrap().decide(|name| (name == "known").then_some(Some("1")));
        assert_eq!(["has(x) && known == '2'", "!(has(x) || known == '1')"].map(decide), [Some(false); 2]);
        assert_eq!(["has(x) && known == '1'", "!has(x) || known == '2'"].map(decide), [None; 2]);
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
