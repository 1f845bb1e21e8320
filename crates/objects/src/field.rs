//! One field of an object. Reading it as what it is not records a fault and gives an empty value, so that one pass
//! finds all faults.

use std::{cell::RefCell, collections::HashSet, fmt::Display, net::IpAddr, ops::RangeInclusive};

use ipnet::IpNet;
use serde_json::Value;
use serval_calico::{Selector, spec::LabelMap};

use crate::{
    findings::{ALL, CheckedBy, Findings, VersionFaults, quoted, suggestion},
    place::Place,
    syntax,
    yaml::{YamlNode, YamlValue},
};

/// The object that fields belong to.
pub(crate) struct FieldOwner<'a> {
    pub(crate) findings: &'a Findings,
    pub(crate) file: &'a Place,
    /// What each message starts with.
    pub(crate) title: String,
    /// Whether it goes through Calico's API server, and not straight to a CRD.
    pub(crate) is_api: bool,
    pub(crate) version_faults: RefCell<VersionFaults>,
}

#[derive(Clone, Copy)]
pub(crate) struct YamlField<'a> {
    pub(crate) owner: &'a FieldOwner<'a>,
    /// An item of a list has the list's name.
    name: &'a str,
    /// A field that is absent has its parent's.
    pub(crate) line: u32,
    /// `None` if it is absent or null.
    pub(crate) node: Option<&'a YamlNode>,
}

impl<'a> YamlField<'a> {
    pub(crate) fn root(owner: &'a FieldOwner<'a>, node: &'a YamlNode) -> Self {
        Self { owner, name: "", line: node.line, node: Some(node) }
    }

    fn child(self, name: &'a str, node: Option<&'a YamlNode>) -> Self {
        let line = node.map_or(self.line, |node| node.line);
        Self { name, line, node: node.filter(|node| !matches!(node.value, YamlValue::Null)), ..self }
    }

    pub(crate) fn get(self, name: &'a str) -> Self {
        self.child(name, self.node.and_then(|node| node.get(name)))
    }

    pub(crate) fn is_set(self) -> bool {
        self.node.is_some()
    }

    /// Whether it is set to more than an empty text, an empty list or false.
    pub(crate) fn is_filled(self) -> bool {
        match self.value() {
            YamlValue::Null | YamlValue::Flag(false) => false,
            YamlValue::Text(text) => !text.is_empty(),
            YamlValue::List(items) => !items.is_empty(),
            _ => true,
        }
    }

    pub(crate) fn value(self) -> &'a YamlValue {
        self.node.map_or(&YamlValue::Null, |node| &node.value)
    }

    pub(crate) fn json(self) -> Option<Value> {
        self.node.map(YamlNode::json)
    }

    pub(crate) fn place(self) -> Place {
        self.owner.file.at(self.line)
    }

    fn titled(self, message: impl Display) -> String {
        let titles = [&*self.owner.title, self.name].into_iter().filter(|title| !title.is_empty());
        String::from_iter(titles.flat_map(|title| [title, ": "])) + &message.to_string()
    }

    pub(crate) fn refuse(self, message: impl Display) {
        self.refuse_if(true, ALL, message);
    }

    pub(crate) fn refuse_if(self, is_wrong: bool, by: CheckedBy, message: impl Display) {
        let FieldOwner { findings, is_api, version_faults, .. } = self.owner;
        if is_wrong && by.has_every_version(*is_api) {
            findings.refuse(self.place(), self.titled(message));
        } else if is_wrong {
            version_faults.borrow_mut().add(by, *is_api, self.place(), self.titled(message));
        }
    }

    pub(crate) fn note(self, message: impl Display) {
        self.owner.findings.note(self.place(), self.titled(message));
    }

    pub(crate) fn required(self) -> Self {
        let is_blank = matches!(self.value(), YamlValue::Text(text) if text.is_empty());
        self.refuse_if(!self.is_set() || is_blank, ALL, "it is required");
        self
    }

    fn expected<T: Default>(self, what: &str) -> T {
        let found = match self.value() {
            YamlValue::Null => return T::default(),
            YamlValue::Flag(flag) if what == "a text" => format!("{flag}, as YAML reads this word; put it in quotes"),
            YamlValue::Number(_) if what == "a text" => "a number; put it in quotes".into(),
            YamlValue::Flag(flag) => flag.to_string(),
            YamlValue::Number(number) => format!("{number:?}").trim_end_matches(".0").into(),
            YamlValue::Text(text) => format!("the text {}", quoted(text)),
            YamlValue::List(_) => "a list".into(),
            YamlValue::Map(_) => "a map".into(),
        };
        self.refuse(format_args!("expected {what}, and found {found}"));
        T::default()
    }

    pub(crate) fn members(self) -> impl Iterator<Item = (&'a str, Self)> {
        let members: &[_] = if let YamlValue::Map(members) = self.value() { members } else { self.expected("a map") };
        members.iter().map(move |(key, node)| (&**key, self.child(self.name, Some(node))))
    }

    /// A map with no fields but `known`, which has spaces between the names.
    pub(crate) fn with(self, known: &str) -> Self {
        for (key, member) in self.members() {
            if !known.split_whitespace().any(|name| name == key) && !self.owner.findings.is_full() {
                member.refuse(format_args!(
                    "unknown field {}{}",
                    quoted(key),
                    suggestion(key, known.split_whitespace())
                ));
            }
        }
        self
    }

    pub(crate) fn items(self) -> impl Iterator<Item = Self> {
        let items: &[_] = if let YamlValue::List(items) = self.value() { items } else { self.expected("a list") };
        let items = items.iter().take_while(move |_| !self.owner.findings.is_full());
        let items = items.map(move |node| self.child(self.name, Some(node)));
        items.inspect(|item| item.refuse_if(!item.is_set(), ALL, "an item is empty")).filter(|item| item.is_set())
    }

    /// A list or a text of no more than `limit` items or characters.
    pub(crate) fn at_most(self, limit: usize, by: CheckedBy) -> Self {
        let (length, unit) = match self.value() {
            YamlValue::Text(text) => (text.chars().count(), "characters"),
            YamlValue::List(items) => (items.len(), "items"),
            _ => return self,
        };
        self.refuse_if(length > limit, by.as_limit(), format_args!("it has more than {limit} {unit}"));
        self
    }

    /// A list of texts that has none twice.
    pub(crate) fn distinct(self, by: CheckedBy) -> Self {
        let mut seen = HashSet::new();
        for item in self.items().filter(|item| !seen.insert(item.text())) {
            item.refuse_if(true, by.as_limit(), format_args!("{} is listed twice", quoted(item.text())));
        }
        self
    }

    pub(crate) fn text(self) -> &'a str {
        if let YamlValue::Text(text) = self.value() { text } else { self.expected("a text") }
    }

    /// A text that is empty or passes `test`.
    pub(crate) fn text_that(self, test: impl Fn(&str) -> bool, by: CheckedBy, what: &str) -> &'a str {
        let text = self.text();
        if !text.is_empty() && !test(text) {
            self.refuse_if(true, by, format_args!("{} is not {what}", quoted(text)));
        }
        text
    }

    pub(crate) fn object_name(self, by: CheckedBy) -> &'a str {
        self.text_that(syntax::is_name, by, "a name of up to 253 lower-case letters, digits, dashes and dots")
    }

    pub(crate) fn short_name(self, by: CheckedBy) -> &'a str {
        self.text_that(syntax::is_short_name, by, "a name of up to 63 lower-case letters, digits and dashes")
    }

    /// One of `choices`, or empty if it is absent. `exact` says who minds the case of its letters.
    pub(crate) fn one_of(self, choices: &[&'static str], exact: CheckedBy) -> &'static str {
        let text = self.text();
        let choice = choices.iter().find(|choice| choice.eq_ignore_ascii_case(text)).copied();
        if matches!(self.value(), YamlValue::Text(_)) && choice != Some(text) {
            let message = format!("{} is not one of {}", quoted(text), choices.join(", "));
            self.refuse_if(true, if choice.is_some() { exact } else { ALL }, message);
        }
        choice.unwrap_or_default()
    }

    pub(crate) fn flag(self) -> bool {
        if let YamlValue::Flag(flag) = self.value() { *flag } else { self.expected("true or false") }
    }

    pub(crate) fn number(self) -> Option<f64> {
        if let YamlValue::Number(number) = self.value() { Some(*number) } else { self.expected("a number") }
    }

    pub(crate) fn whole<T: TryFrom<u16>>(self, range: RangeInclusive<u16>) -> Option<T> {
        match *self.value() {
            YamlValue::Number(number) if f64::from(number as u16) == number && range.contains(&(number as u16)) => {
                T::try_from(number as u16).ok()
            }
            YamlValue::Null => None,
            _ => self.expected(&format!("a whole number from {} to {}", range.start(), range.end())),
        }
    }

    /// One that is too complex for Serval passes, and makes verdicts unknown.
    pub(crate) fn selector(self) -> &'a str {
        let text = self.text();
        if let Some(error) = Selector::parse(text).err().filter(|error| error.is_invalid()) {
            let hint = if text.contains('\n') { "; to fold a selector over lines, start it with >-" } else { "" };
            self.refuse(format_args!("{} is not a selector: {error}{hint}", quoted(text)));
        }
        text
    }

    fn parsed<T>(self, parse: fn(&str) -> Option<T>, what: &str) -> Option<T> {
        let YamlValue::Text(text) = self.value() else { return self.expected(what) };
        parse(text).or_else(|| self.expected(what))
    }

    pub(crate) fn address(self) -> Option<IpAddr> {
        self.parsed(syntax::address, "an IP address")
    }

    /// Without the bits after its prefix. `with_prefix` says who wants a prefix, and `masked` who minds such bits.
    pub(crate) fn network(self, with_prefix: Option<CheckedBy>, masked: Option<CheckedBy>) -> Option<IpNet> {
        let written = self.parsed(syntax::network, "a network such as 192.0.2.0/24")?;
        let network = written.trunc();
        for (is_wrong, by) in [(!self.text().contains('/'), with_prefix), (written != network, masked)] {
            if let Some(by) = by.filter(|_| is_wrong) {
                self.refuse_if(true, by, format_args!("{} must be written as {network}", quoted(self.text())));
            }
        }
        Some(network)
    }

    pub(crate) fn labels(self) -> LabelMap {
        let label = |(name, value): (&str, Self)| {
            if !syntax::is_label_name(name) {
                value.refuse(format_args!("{} is not the name of a label", quoted(name)));
            }
            value.refuse_if(!value.is_set(), ALL, "a label has no value; write \"\" for an empty one");
            (name.to_owned(), value.label_value().to_owned())
        };
        self.members().map(label).collect()
    }

    pub(crate) fn label_value(self) -> &'a str {
        self.text_that(
            syntax::is_label_value,
            ALL,
            "a label's value of up to 63 letters and digits, with - _ or . inside",
        )
    }

    pub(crate) fn annotations(self, by: CheckedBy) -> Self {
        let mut bytes = 0;
        for (name, value) in self.members() {
            bytes += name.len() + value.text().len();
            if !syntax::is_label_name(&name.to_lowercase()) {
                value.refuse_if(true, by, format_args!("{} is not the name of an annotation", quoted(name)));
            }
        }
        self.refuse_if(bytes > 256 << 10, by, "they have more than 256 KiB");
        self
    }
}
