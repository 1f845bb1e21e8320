//! The JSON answer. It may list millions of flows, so they are written straight into text, and passed on as they come.

use std::{
    collections::BTreeMap,
    fmt::{Display, Write},
    mem,
};

use ipnet::IpNet;
use serde_json::{Value, json};
use serval_calico::Protocol;
use serval_flows::{
    Decider, Decision, Flow, FlowBreadth, FlowOwner, FlowPorts, ListeningPort, address::is_one_address,
};

use crate::{
    fold::{FlowLine, NamedFlow},
    parties::{FlowEnd, PartyBook},
    wording::{rule_text, services_text},
    words::{clipped, timestamp},
};

/// A list of up to this size is held back, and comes in the order of the hosts' names. That is some 75,000 flows.
const MAX_HELD_BYTES: usize = 32 << 20;
/// It stands before each item, and JSON has it nowhere else.
const SEPARATOR: &str = ",\n";
const USUAL_FLOW_BYTES: usize = 512;

/// The long list of an answer. Where a method's `name` is `None`, the answer is JSON lines, and else one document.
#[derive(Debug, Default)]
pub(crate) struct JsonList {
    held: BTreeMap<String, String>,
    bytes: usize,
    has_begun: bool,
}

impl JsonList {
    /// Returns what to print now.
    pub fn add(&mut self, name: Option<&str>, host: &str, items: String) -> String {
        self.bytes = self.bytes.saturating_add(items.len());
        if self.has_begun && name.is_some() || items.is_empty() {
            return items;
        }
        self.held.entry(host.to_owned()).or_default().push_str(&items);
        if self.bytes > MAX_HELD_BYTES { self.release(name) } else { String::new() }
    }

    fn release(&mut self, name: Option<&str>) -> String {
        let items = String::from_iter(mem::take(&mut self.held).into_values());
        match name {
            None => items.split(SEPARATOR).skip(1).flat_map(|item| [item, "\n"]).collect(),
            Some(_) if mem::replace(&mut self.has_begun, true) => items,
            Some(name) => format!("{{\n  \"{name}\": [{}", items.strip_prefix(',').unwrap_or_default()),
        }
    }

    /// The rest of the answer. A document also gets `fields`, an object that is not empty.
    pub fn close(&mut self, name: Option<&str>, fields: &Value) -> String {
        let rest = self.release(name);
        if name.is_none() { rest } else { format!("{rest}\n  ],{}", &serval_cli::ascii_json(fields)[1..]) }
    }
}

/// Writes one object's fields.
struct JsonFields<'a> {
    text: &'a mut String,
    has_field: bool,
}

/// In ASCII alone, since JSON itself lets C1 controls and direction marks through.
fn push_escaped(out: &mut String, text: &str, is_plain: impl Fn(u8) -> bool) {
    // With no early end, the compiler checks many bytes at once.
    if text.bytes().fold(true, |all, byte| all & is_plain(byte)) {
        return out.push_str(text);
    }
    for unit in text.encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte) if is_plain(byte) => out.push(byte.into()),
            _ => out.push_str(&format!("\\u{unit:04x}")),
        }
    }
}

impl<'a> JsonFields<'a> {
    fn object(text: &'a mut String, fill: impl FnOnce(&mut JsonFields)) {
        text.push('{');
        fill(&mut JsonFields { text, has_field: false });
        text.push('}');
    }

    #[inline(always)]
    fn key(&mut self, key: &str) -> &mut String {
        if mem::replace(&mut self.has_field, true) {
            self.text.push(',');
        }
        self.text.push('"');
        self.text.push_str(key);
        self.text.push_str("\":");
        self.text
    }

    fn number(&mut self, key: &str, value: impl itoa::Integer) {
        self.key(key).push_str(itoa::Buffer::new().format(value));
    }

    fn flag(&mut self, key: &str, value: bool) {
        self.key(key).push_str(if value { "true" } else { "false" });
    }

    /// Text of our own, which needs no escapes.
    fn quoted(&mut self, key: &str, value: impl Display) {
        write!(self.key(key), "\"{value}\"").expect("a string has room");
    }

    fn text(&mut self, key: &str, value: &str) {
        let out = self.key(key);
        out.push('"');
        push_escaped(out, &clipped(value), |byte| (b' '..=b'~').contains(&byte) && byte != b'"' && byte != b'\\');
        out.push('"');
    }

    fn network(&mut self, key: &str, network: IpNet) {
        match is_one_address(network) {
            true => self.quoted(key, network.addr()),
            false => self.quoted(key, network),
        }
    }

    fn protocol(&mut self, protocol: Protocol) {
        match protocol {
            Protocol::TCP | Protocol::UDP => self.quoted("protocol", protocol),
            // One that has no name is its bare number.
            _ => self.text("protocol", protocol.to_string().trim_start_matches("protocol ")),
        }
    }

    fn owner(&mut self, owner: Option<&FlowOwner>) {
        let Some(FlowOwner { unit, user }) = owner else { return };
        for (key, value) in [("unit", unit), ("user", user)] {
            if let Some(value) = value {
                self.text(key, value);
            }
        }
    }

    fn decision(&mut self, key: &str, decision: Option<&Decision>) {
        let Some(Decision { outcome, decider }) = decision else { return };
        JsonFields::object(self.key(key), |fields| {
            fields.quoted("outcome", outcome);
            match decider {
                Decider::Rule(place) => {
                    fields.text("by", "rule");
                    fields.text("tier", &place.tier);
                    fields.text("policy", &place.policy);
                    fields.flag("egress", place.is_egress);
                    fields.number("rule", place.rule);
                }
                Decider::EndOfTier { tier, policy } => {
                    fields.text("by", "endOfTier");
                    fields.text("tier", tier);
                    fields.text("policy", policy);
                }
                Decider::Profile { name, rule } => {
                    fields.text("by", "profile");
                    fields.text("profile", name);
                    fields.number("rule", *rule);
                }
                Decider::EndOfProfiles => fields.text("by", "endOfProfiles"),
                Decider::Failsafe => fields.text("by", "failsafe"),
                Decider::Unfiltered => fields.text("by", "unfiltered"),
                Decider::BreakGlass => fields.text("by", "breakGlass"),
                Decider::Other(detail) => {
                    fields.text("by", "other");
                    fields.text("detail", detail);
                }
            }
        });
    }
}

/// Items for a [`JsonList`].
pub(crate) fn flows(parties: &PartyBook, flows: &[NamedFlow]) -> String {
    let mut items = String::with_capacity(flows.len() * USUAL_FLOW_BYTES);
    for named in flows {
        flow(&mut items, parties, named);
    }
    items
}

fn flow(items: &mut String, parties: &PartyBook, named: &NamedFlow) {
    let NamedFlow { flow: Flow { key, tally, owner, decision, staged }, fate, reporter, .. } = named;
    items.push_str(SEPARATOR);
    JsonFields::object(items, |fields| {
        fields.text("host", &parties.party(*reporter).name);
        fields.quoted("direction", key.direction);
        fields.network("from", key.from);
        fields.network("to", key.to);
        fields.protocol(key.protocol);
        fields.number("port", key.ports.range().map_or(0, |(first, _)| first));
        match key.ports {
            FlowPorts::Range(_, last) => fields.number("lastPort", last),
            FlowPorts::Icmp { kind, code } => {
                fields.number("icmpType", kind);
                fields.number("icmpCode", code);
            }
            FlowPorts::None | FlowPorts::One(_) => {}
        }
        fields.number("count", tally.count);
        fields.flag("allowed", key.allowed);
        fields.number("answered", tally.answered);
        fields.quoted("first", timestamp(tally.first));
        fields.quoted("last", timestamp(tally.last));
        let keys = [["fromName", "fromKind"], ["toName", "toKind"]];
        for ([name, kind], party) in keys.into_iter().zip(named.parties) {
            if let Some(party) = party.map(|id| parties.party(id)) {
                fields.text(name, &party.name);
                fields.quoted(kind, party.kind);
            }
        }
        if let Some(to) = key.translated {
            fields.quoted("translatedTo", to.ip());
            fields.number("translatedPort", to.port());
        }
        if key.breadth != FlowBreadth::Single {
            fields.quoted("breadth", key.breadth);
        }
        if tally.was_open {
            fields.flag("wasOpen", true);
        }
        fields.owner(owner.as_deref());
        fields.decision("decision", decision.as_deref());
        if fate.is_staged() {
            fields.decision("staged", staged.as_deref());
            fields.text("change", fate.words());
        } else {
            fields.flag("disagrees", decision.as_ref().is_some_and(|it| it.disagrees_with(key.allowed)));
        }
    });
}

/// Adds an item for a [`JsonList`].
pub(crate) fn listening_port(items: &mut String, host: &str, port: &ListeningPort) {
    items.push_str(SEPARATOR);
    JsonFields::object(items, |fields| {
        fields.text("host", host);
        fields.protocol(port.protocol);
        fields.quoted("address", port.address);
        fields.number("port", port.port);
        fields.owner(port.owner.as_deref());
    });
}

/// A line of the table.
pub(crate) fn line(parties: &PartyBook, FlowLine { ends, services, breadth, fate, sum }: &FlowLine) -> Value {
    let end = |end: usize| {
        let members = (!matches!(ends[end], FlowEnd::Network(_))).then(|| sum.members[end].len());
        json!({"name": parties.name(ends[end]), "kind": parties.kind(ends[end]), "members": members})
    };
    json!({
        "from": end(0),
        "to": end(1),
        "service": services_text(services, |_| true),
        "breadth": breadth,
        "outcome": fate.words(),
        "count": sum.count,
        "last": timestamp(sum.last).to_string(),
        "rule": rule_text(parties, sum),
        "disagrees": sum.ruling.disagrees,
    })
}

pub(crate) fn one_line(value: &Value) -> String {
    let mut line = String::new();
    push_escaped(&mut line, &value.to_string(), |byte| byte < 0x7f);
    line + "\n"
}
