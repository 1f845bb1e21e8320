//! Puts protocols, ports and ICMP types into words.

use std::{fmt, ops::RangeInclusive};

use serde::Serialize;
use serval_calico::Protocol;
use serval_explain::exact::{BlockPorts, ConnectionBlock, ConnectionSet, ConnectionSpace, TooComplex};

/// Ports, ranges or protocols that a text lists in a row. The JSON has all of them.
const MAX_LISTED: usize = 24;
const ALL_PORTS: [RangeInclusive<u16>; 1] = [0..=u16::MAX];

/// Some protocols of one IP version. Each range is a pair of the first and the last.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TrafficPart {
    pub ip_version: u8,
    pub protocols: Vec<(u8, u8)>,
    /// `None` is any, here and below.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ports: Option<Vec<(u16, u16)>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_ports: Option<Vec<(u16, u16)>>,
    /// Each end is a type and a code.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub icmp: Option<Vec<(IcmpMessage, IcmpMessage)>>,
}

type IcmpMessage = (u8, u8);

/// Connections of any addresses. They are sorted by protocol and port, with the widest last.
#[derive(Debug, Clone, Serialize)]
pub struct WordedTraffic {
    pub text: String,
    pub parts: Vec<TrafficPart>,
    #[serde(skip)]
    pub set: ConnectionSet,
}

fn pairs<T: Copy>(ranges: &[RangeInclusive<T>]) -> Vec<(T, T)> {
    ranges.iter().map(|range| (*range.start(), *range.end())).collect()
}

fn has<T: Ord + Copy>(ranges: &[(T, T)], value: T) -> bool {
    ranges.iter().any(|(first, last)| (*first..=*last).contains(&value))
}

impl TrafficPart {
    pub(crate) fn of(block: &ConnectionBlock) -> Self {
        let unless_all = |ports: &[RangeInclusive<u16>]| (ports != ALL_PORTS).then(|| pairs(ports));
        let (ports, source_ports, icmp) = match &block.ports {
            BlockPorts::Any => (None, None, None),
            BlockPorts::Ports { to, from } => (unless_all(to), unless_all(from), None),
            BlockPorts::Icmp(messages) => (None, None, Some(pairs(messages))),
        };
        Self {
            ip_version: if block.is_ipv6 { 6 } else { 4 },
            protocols: pairs(&block.protocols),
            ports,
            source_ports,
            icmp,
        }
    }

    /// Whether it has some connection to this port.
    pub fn reaches(&self, protocol: Protocol, port: u16) -> bool {
        has(&self.protocols, protocol.0) && self.ports.as_ref().is_none_or(|ports| has(ports, port))
    }

    /// No rule can name the protocol 0.
    fn each_protocol(&self) -> impl Iterator<Item = Protocol> {
        self.protocols.iter().flat_map(|(first, last)| *first.max(&1)..=*last).map(Protocol)
    }

    /// Whether it has most protocols.
    pub(crate) fn is_wide(&self) -> bool {
        self.each_protocol().count() > usize::from(u8::MAX / 2)
    }

    fn set(&self, space: &ConnectionSpace) -> ConnectionSet {
        let is_ipv6 = self.ip_version == 6;
        let protocols = self.protocols.iter().flat_map(|(first, last)| *first..=*last);
        let messages = |&(first, last): &(IcmpMessage, IcmpMessage)| {
            (first.0..=last.0).map(move |kind| {
                let codes = if kind == first.0 { first.1 } else { 0 }..=if kind == last.0 { last.1 } else { u8::MAX };
                match codes == (0..=u8::MAX) {
                    true => space.icmp(is_ipv6, kind, None),
                    false => ConnectionSet::union_of(codes.map(|code| space.icmp(is_ipv6, kind, Some(code)))),
                }
            })
        };
        let limits = [
            Some(ConnectionSet::union_of(protocols.map(|number| space.protocol(Protocol(number))))),
            self.ports.as_ref().map(|all| ConnectionSet::union_of(all.iter().map(|it| space.ports(it.0..=it.1)))),
            (self.source_ports.as_ref())
                .map(|all| ConnectionSet::union_of(all.iter().map(|it| space.source_ports(it.0..=it.1)))),
            self.icmp.as_ref().map(|all| ConnectionSet::union_of(all.iter().flat_map(messages))),
        ];
        limits.iter().flatten().fold(space.version(is_ipv6), |set, limit| set.intersection(limit))
    }

    /// ICMP needs no types if it has all that open a connection.
    fn text(&self, space: &ConnectionSpace) -> String {
        let protocols = Vec::from_iter(self.each_protocol());
        let names = listed(protocols.iter().map(ToString::to_string), "/");
        if let Some(messages) = &self.icmp {
            let all = Self { icmp: None, ..self.clone() }.set(space).intersection(&space.openers());
            return if all.difference(&self.set(space)).is_empty() { names } else { names + &self.icmp_text(messages) };
        }
        let source = self.source_ports.as_ref().map(|ports| match ports[..] {
            [(first, last)] if first == last => format!(" from port {first}"),
            _ => format!(" from ports {}", ports_text(ports)),
        });
        match &self.ports {
            Some(ports) => format!("{names} {}{}", ports_text(ports), source.unwrap_or_default()),
            None if protocols.iter().any(|it| it.has_ports()) => format!("all {names}{}", source.unwrap_or_default()),
            None => names,
        }
    }

    fn icmp_text(&self, messages: &[(IcmpMessage, IcmpMessage)]) -> String {
        let echo = if self.ip_version == 6 { 128 } else { 8 };
        let range = |&(first, last): &(IcmpMessage, IcmpMessage)| match (first, last) {
            ((first, 0), (last, u8::MAX)) => range_text((first, last)),
            _ if first.0 == last.0 => format!("{} code {}", first.0, range_text((first.1, last.1))),
            _ => format!("{} code {} to {} code {}", first.0, first.1, last.0, last.1),
        };
        match messages {
            [(first, last)] if (*first, *last) == ((echo, 0), (echo, u8::MAX)) => " ping".to_owned(),
            _ => format!(" type {}", listed(messages.iter().map(range), ", ")),
        }
    }
}

fn listed(items: impl ExactSizeIterator<Item = String>, separator: &str) -> String {
    let more = items.len().checked_sub(MAX_LISTED).filter(|more| *more > 0).map(|more| format!(" and {more} more"));
    Vec::from_iter(items.take(MAX_LISTED)).join(separator) + &more.unwrap_or_default()
}

pub(crate) fn range_text<T: PartialEq + fmt::Display>((first, last): (T, T)) -> String {
    if first == last { first.to_string() } else { format!("{first}-{last}") }
}

fn ports_text(ports: &[(u16, u16)]) -> String {
    if let [(0, _), .., (_, u16::MAX)] = ports {
        let gaps = ports.windows(2).map(|pair| range_text((pair[0].1 + 1, pair[1].0 - 1)));
        return format!("except {}", listed(gaps, ", "));
    }
    listed(ports.iter().copied().map(range_text), ", ")
}

impl WordedTraffic {
    /// `parts` are of one IP version.
    pub(crate) fn new(space: &ConnectionSpace, parts: Vec<TrafficPart>) -> Result<Self, TooComplex> {
        let set = ConnectionSet::union_of(parts.iter().map(|part| part.set(space)));
        let list = |parts: &[TrafficPart]| {
            let texts = Vec::from_iter(parts.iter().map(|part| part.text(space)).filter(|text| !text.is_empty()));
            listed(texts.into_iter(), "; ")
        };
        let text = match parts.iter().find(|part| part.is_wide()) {
            Some(wide) => {
                let missing = space.version(wide.ip_version == 6).intersection(&space.openers()).difference(&set);
                match list(&Vec::from_iter(missing.blocks()?.iter().map(TrafficPart::of))) {
                    missing if missing.is_empty() => "anything".to_owned(),
                    missing => format!("anything but {missing}"),
                }
            }
            None => list(&parts),
        };
        if set.is_too_complex() { Err(TooComplex) } else { Ok(Self { text, parts, set }) }
    }

    /// Whether it has most protocols.
    pub(crate) fn is_wide(&self) -> bool {
        self.parts.iter().any(TrafficPart::is_wide)
    }

    fn order(&self) -> impl Ord {
        let first = |part: &TrafficPart| {
            let port = part.ports.as_ref().and_then(|ports| ports.first().copied());
            (!part.each_protocol().any(Protocol::has_ports), part.protocols.first().map(|it| it.0), port)
        };
        (self.is_wide(), self.parts.first().map(first), &self.parts)
    }
}

impl PartialEq for WordedTraffic {
    fn eq(&self, other: &Self) -> bool {
        self.parts == other.parts
    }
}

impl Eq for WordedTraffic {}

impl PartialOrd for WordedTraffic {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for WordedTraffic {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.order().cmp(&other.order())
    }
}

impl fmt::Display for WordedTraffic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}
