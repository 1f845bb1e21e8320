//! The tree of a parsed selector.

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Expression {
    All,
    /// True if the label is there and passes the test.
    Label(Box<str>, LabelTest),
    Not(Box<Expression>),
    And(Box<[Expression]>),
    Or(Box<[Expression]>),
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

impl Expression {
    pub(super) fn matches<'a>(&self, label: &impl Fn(&str) -> Option<&'a str>) -> bool {
        match self {
            Self::All => true,
            Self::Label(name, test) => label(name).is_some_and(|value| test.passes(value)),
            Self::Not(node) => !node.matches(label),
            Self::And(nodes) => nodes.iter().all(|node| node.matches(label)),
            Self::Or(nodes) => nodes.iter().any(|node| node.matches(label)),
        }
    }

    pub(super) fn tests(&self) -> u64 {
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
