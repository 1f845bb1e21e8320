//! Reads a selector in one pass, by recursive descent to a limited depth.

use super::expression::{Expression, LabelTest};
use crate::limits::{MAX_LABEL_BYTES, MAX_SELECTOR_BYTES, MAX_SELECTOR_DEPTH, MAX_SELECTOR_TESTS};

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

type Parsed<T> = Result<T, SelectorError>;

const BLANKS: [char; 2] = [' ', '\t'];

pub(super) fn parse(text: &str) -> Parsed<Expression> {
    if text.len() > MAX_SELECTOR_BYTES {
        return Err(SelectorError::TooLong);
    }
    let mut parser = Parser { length: text.len(), rest: text.trim_start_matches(BLANKS), tests: 0 };
    let node = if parser.rest.is_empty() { Expression::All } else { parser.or(0)? };
    if parser.rest.is_empty() { Ok(node) } else { Err(parser.expected("the end")) }
}

struct Parser<'a> {
    length: usize,
    /// Never starts with a blank.
    rest: &'a str,
    tests: usize,
}

impl<'a> Parser<'a> {
    fn or(&mut self, depth: usize) -> Parsed<Expression> {
        self.chain("||", Expression::Or, |parser| parser.chain("&&", Expression::And, |parser| parser.term(depth)))
    }

    fn chain(
        &mut self,
        operator: &str,
        join: fn(Box<[Expression]>) -> Expression,
        operand: impl Fn(&mut Self) -> Parsed<Expression>,
    ) -> Parsed<Expression> {
        let mut nodes = vec![operand(self)?];
        while self.take(operator) {
            nodes.push(operand(self)?);
        }
        Ok(if nodes.len() == 1 { nodes.remove(0) } else { join(nodes.into()) })
    }

    fn term(&mut self, depth: usize) -> Parsed<Expression> {
        let mut negated = false;
        while self.take("!") {
            negated = !negated;
        }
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

    fn test(&mut self) -> Parsed<Expression> {
        self.tests += 1;
        if self.tests > MAX_SELECTOR_TESTS {
            return Err(SelectorError::TooManyTests);
        }
        let node = if self.take("all(") || self.take("global(") {
            Expression::All
        } else if self.take("has(") {
            Expression::Label(self.label()?, LabelTest::Present)
        } else {
            return self.comparison();
        };
        self.require(")")?;
        Ok(node)
    }

    fn comparison(&mut self) -> Parsed<Expression> {
        let label = self.label()?;
        let negated = self.rest.starts_with("!=") || self.rest.starts_with("not");
        let test = if self.take("==") || self.take("!=") {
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
        let node = Expression::Label(label, test);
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

fn not(node: Expression) -> Expression {
    match node {
        Expression::Not(inner) => *inner,
        node => Expression::Not(node.into()),
    }
}

fn is_in_label(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '.' | '/' | '-')
}
