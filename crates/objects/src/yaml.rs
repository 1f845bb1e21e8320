//! YAML and JSON as kubectl reads them, with the line of each value. Words such as `yes` have their meaning of YAML 1.1.

use std::collections::HashMap;

use granit_parser::{Event, Parser, ScalarStyle, StrInput, Tag};
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::findings::quoted;

/// It bounds all recursion. A policy nests 9 deep, and the `managedFields` of a pod about 15.
const MAX_DEPTH: usize = 64;
/// The most keys and values in one document, which is in memory as a whole. A list of 50,000 HostEndpoints has fewer.
const MAX_VALUES: usize = 2_000_000;
/// How much memory the copies for anchors and aliases may take, in all files together.
const MAX_COPIED_BYTES: usize = 32 << 20;

#[derive(Debug, Clone)]
pub(crate) struct YamlNode {
    /// In a map, that of its key.
    pub(crate) line: u32,
    pub(crate) value: YamlValue,
}

#[derive(Debug, Clone)]
pub(crate) enum YamlValue {
    Null,
    Flag(bool),
    Number(f64),
    Text(Box<str>),
    List(Vec<YamlNode>),
    /// Sorted by key.
    Map(Vec<(Box<str>, YamlNode)>),
}

impl YamlNode {
    pub(crate) fn get(&self, name: &str) -> Option<&Self> {
        let YamlValue::Map(members) = &self.value else { return None };
        members.binary_search_by(|(key, _)| (**key).cmp(name)).ok().map(|at| &members[at].1)
    }

    pub(crate) fn json(&self) -> Value {
        match &self.value {
            YamlValue::Null => Value::Null,
            YamlValue::Flag(flag) => (*flag).into(),
            YamlValue::Number(number) if *number == (*number as i64) as f64 => (*number as i64).into(),
            YamlValue::Number(number) => (*number).into(),
            YamlValue::Text(text) => (**text).into(),
            YamlValue::List(items) => items.iter().map(Self::json).collect(),
            YamlValue::Map(members) => members.iter().map(|(key, member)| (&**key, member.json())).collect(),
        }
    }

    /// The length of its texts with `each` more for every key and value, and its depth.
    pub(crate) fn size(&self, each: usize) -> (usize, usize) {
        let add = |(bytes, depth): (usize, usize), key: usize, child: &Self| {
            let (more, below) = child.size(each);
            (bytes + key + more, depth.max(below + 1))
        };
        match &self.value {
            YamlValue::Text(text) => (each + text.len(), 0),
            YamlValue::List(items) => items.iter().fold((each, 0), |sum, item| add(sum, 0, item)),
            YamlValue::Map(members) => members.iter().fold((each, 0), |sum, (key, it)| add(sum, each + key.len(), it)),
            _ => (each, 0),
        }
    }
}

/// A line, and why the text cannot be read from there on.
pub(crate) type Unreadable = (u32, String);

/// Hands each document to `take`. `copied_bytes` carries over from one file to the next.
pub(crate) fn read(text: &str, copied_bytes: &mut usize, mut take: impl FnMut(YamlNode)) -> Result<(), Unreadable> {
    let mut lines_before = 0;
    for part in json_values(text).map_or_else(|| check_line_breaks(text).map(|()| vec![text]), Ok)? {
        let parser = Parser::new_from_str(part);
        let mut builder = TreeBuilder { parser, lines_before, anchors: HashMap::new(), values: 0, copied_bytes };
        loop {
            match builder.next()? {
                (Event::StreamEnd { .. }, _) => break,
                (event, line) if event.is_node() => take(builder.node(event, line, 0)?),
                _ => {
                    builder.anchors.clear();
                    builder.values = 0;
                }
            }
        }
        lines_before += part.matches('\n').count();
    }
    Ok(())
}

/// To kubectl these characters end a line, and so what looks like the rest of a comment can be a rule.
fn check_line_breaks(text: &str) -> Result<(), Unreadable> {
    let Some((at, found)) = text.match_indices(['\u{85}', '\u{2028}', '\u{2029}']).next() else { return Ok(()) };
    Err((text[..at].matches('\n').count() as u32 + 1, format!("tools differ on whether {} ends a line", quoted(found))))
}

/// JSON objects that follow each other, as `jq` prints them, are no YAML until they are parted.
fn json_values(text: &str) -> Option<Vec<&str>> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    let (mut parts, mut start) = (Vec::new(), 0);
    while text[start..].trim_start().starts_with('{') {
        values.next()?.ok()?;
        parts.push(&text[start..values.byte_offset()]);
        start = values.byte_offset();
    }
    text[start..].trim_start().is_empty().then_some(parts)
}

struct TreeBuilder<'a> {
    parser: Parser<'a, StrInput<'a>>,
    lines_before: usize,
    anchors: HashMap<usize, YamlNode>,
    values: usize,
    copied_bytes: &'a mut usize,
}

impl<'a> TreeBuilder<'a> {
    fn next(&mut self) -> Result<(Event<'a>, u32), Unreadable> {
        let line = |own: usize| (self.lines_before + own) as u32;
        match self.parser.next() {
            Some(Ok((event, span))) => Ok((event, line(span.start.line()))),
            Some(Err(error)) => {
                Err((line(error.marker().line()), format!("this is not YAML or JSON: {}", error.info())))
            }
            None => Err((0, "the file ends within a document".into())),
        }
    }

    fn node(&mut self, event: Event<'a>, line: u32, depth: usize) -> Result<YamlNode, Unreadable> {
        self.values += 1;
        if self.values > MAX_VALUES {
            return Err((line, format!("the document has more than {MAX_VALUES} keys and values; split it")));
        }
        check_depth(depth, line)?;
        let is_text = event.tag().map_or(Ok(false), |tag| is_text_tag(tag).map_err(|message| (line, message)))?;
        let anchor = event.anchor_id();
        let value = match event {
            Event::Scalar { value, style: ScalarStyle::Plain { .. }, .. } if !is_text => plain(&value),
            Event::Scalar { value, .. } => YamlValue::Text(value.into()),
            Event::SequenceStart { .. } => self.list(depth)?,
            Event::MappingStart { .. } => self.map(depth)?,
            _ => {
                let anchored = event.alias_id().and_then(|id| self.anchors.get(&id));
                let anchored = anchored.ok_or((line, "this alias has no finished anchor in its document".into()))?;
                copy(anchored, line, depth, self.copied_bytes)?.value
            }
        };
        let node = YamlNode { line, value };
        if let Some(id) = anchor {
            self.anchors.insert(id, copy(&node, line, depth, self.copied_bytes)?);
        }
        Ok(node)
    }

    fn list(&mut self, depth: usize) -> Result<YamlValue, Unreadable> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd { .. }, _) => break,
                (event, line) => items.push(self.node(event, line, depth + 1)?),
            }
        }
        items.shrink_to_fit();
        Ok(YamlValue::List(items))
    }

    fn map(&mut self, depth: usize) -> Result<YamlValue, Unreadable> {
        let (mut members, mut merged) = (Vec::<(Box<str>, YamlNode)>::new(), Vec::new());
        let mut before_merge = None;
        loop {
            let (event, line) = self.next()?;
            if matches!(event, Event::MappingEnd { .. }) {
                break;
            }
            let is_merge = matches!(event.scalar(), Some(("<<", ScalarStyle::Plain { .. })));
            let key = match self.node(event, line, depth + 1)?.value {
                YamlValue::Text(text) => text,
                YamlValue::Flag(flag) => flag.to_string().into(),
                YamlValue::Number(number) => number.to_string().into(),
                _ => return Err((line, "a key must be a text; a template must be rendered first".into())),
            };
            let (event, _) = self.next()?;
            let member = self.node(event, line, depth + 1)?;
            if !is_merge {
                members.push((key, member));
            } else if before_merge.replace(members.len()).is_none() {
                merged = merged_members(member)?;
            } else {
                return Err((line, "\"<<\" is given twice; give it a list".into()));
            }
        }
        // kubectl lets a merge replace the keys before it, and kustomize does not.
        let is_merged = |key: &str| merged.binary_search_by(|(other, _)| (**other).cmp(key)).is_ok();
        if let Some((key, member)) = members[..before_merge.unwrap_or(0)].iter().find(|(key, _)| is_merged(key)) {
            return Err((
                member.line,
                format!("tools differ on whether the later \"<<\" replaces {}; put it first", quoted(key)),
            ));
        }
        members.sort_by(|a, b| a.0.cmp(&b.0));
        if let Some([(key, first), (_, second)]) = members.array_windows().find(|[a, b]| a.0 == b.0) {
            return Err((second.line, format!("{} is given twice, first in line {}", quoted(key), first.line)));
        }
        members.append(&mut merged);
        Ok(YamlValue::Map(first_of_each(members)))
    }
}

/// The members of the map, or of the list of maps, that `<<` is given.
fn merged_members(merge: YamlNode) -> Result<Vec<(Box<str>, YamlNode)>, Unreadable> {
    let (line, mut members) = (merge.line, Vec::new());
    for map in if let YamlValue::List(maps) = merge.value { maps } else { vec![merge] } {
        let YamlValue::Map(more) = map.value else { return Err((line, "\"<<\" takes only maps".into())) };
        members.extend(more);
    }
    Ok(first_of_each(members))
}

fn first_of_each(mut members: Vec<(Box<str>, YamlNode)>) -> Vec<(Box<str>, YamlNode)> {
    members.sort_by(|a, b| a.0.cmp(&b.0));
    members.dedup_by(|a, b| a.0 == b.0);
    members.shrink_to_fit();
    members
}

fn copy(node: &YamlNode, line: u32, depth: usize, copied_bytes: &mut usize) -> Result<YamlNode, Unreadable> {
    let (bytes, below) = node.size(size_of::<YamlNode>());
    check_depth(depth + below, line)?;
    *copied_bytes += bytes;
    if *copied_bytes > MAX_COPIED_BYTES {
        return Err((line, format!("anchors and aliases stand for more than {} MiB", MAX_COPIED_BYTES >> 20)));
    }
    Ok(node.clone())
}

fn check_depth(depth: usize, line: u32) -> Result<(), Unreadable> {
    if depth > MAX_DEPTH { Err((line, format!("the document nests more than {MAX_DEPTH} levels"))) } else { Ok(()) }
}

/// kubectl drops a tag that it does not know, and so turns `selector: !has(a)` into a selector of everything.
fn is_text_tag(tag: &Tag) -> Result<bool, String> {
    match tag.core_suffix() {
        Some("str") => Ok(true),
        Some("int" | "float" | "bool" | "null" | "seq" | "map") => Ok(false),
        _ => Err(format!("YAML takes {} for a tag; put a text that starts with ! in quotes", quoted(&tag.original()))),
    }
}

/// What a scalar without quotes stands for.
fn plain(text: &str) -> YamlValue {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => YamlValue::Null,
        "true" | "True" | "TRUE" | "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" => YamlValue::Flag(true),
        "false" | "False" | "FALSE" | "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" => YamlValue::Flag(false),
        _ => plain_number(text).map_or_else(|| YamlValue::Text(text.into()), YamlValue::Number),
    }
}

/// A zero in front makes a number octal.
fn plain_number(text: &str) -> Option<f64> {
    if !text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) {
        return None;
    }
    let text = text.replace('_', "").to_ascii_lowercase();
    let digits = text.strip_prefix(['+', '-']).unwrap_or(&text);
    let in_base = |(mark, base)| {
        let digits = digits.strip_prefix(mark).filter(|digits: &&str| !digits.starts_with('+'))?;
        u64::from_str_radix(digits, base)
            .ok()
            .map(|whole| if text.starts_with('-') { -(whole as f64) } else { whole as f64 })
    };
    let whole = [("0x", 16), ("0o", 8), ("0b", 2), ("0", 8)].into_iter().find_map(in_base);
    whole.or_else(|| text.parse().ok().filter(|number: &f64| number.is_finite()))
}
