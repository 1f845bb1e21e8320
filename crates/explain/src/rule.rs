//! One rule of a policy or a profile, and whether a packet matches it.

use std::ops::RangeInclusive;

use ipnet::IpNet;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use serval_calico::Selector;

use crate::{
    Cluster, Protocol,
    endpoint::Endpoint,
    packet::{End, Match, Packet, UNKNOWN_ADDRESS},
    peer::listed,
};

/// What is shown of a rule.
const MAX_SHOWN_CHARS: usize = 300;
/// Ports that one iptables rule can hold. A range takes two.
const PORTS_PER_RULE: usize = 15;
const THIRD_LIST: &str =
    "it has three or more long lists of ports and nets, and Felix's rules check only the first two";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Action {
    #[default]
    #[serde(alias = "")]
    Allow,
    Deny,
    #[serde(alias = "next-tier")]
    Pass,
    Log,
}

impl Action {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Deny => "deny",
            Self::Pass => "pass",
            Self::Log => "log",
        }
    }
}

/// A name or a number.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub(crate) struct WireProtocol(pub(crate) Protocol);

impl TryFrom<Value> for WireProtocol {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        value.as_str().map_or_else(|| value.to_string().parse(), str::parse).map(Self)
    }
}

#[derive(Debug, Deserialize)]
#[serde(from = "WirePort")]
enum Port {
    Range(RangeInclusive<u16>),
    Named(String),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum WirePort {
    Number(u16),
    Text(String),
}

impl From<WirePort> for Port {
    fn from(port: WirePort) -> Self {
        let text = match port {
            WirePort::Number(number) => return Self::Range(number..=number),
            WirePort::Text(text) => text,
        };
        let (first, last) = text.split_once(':').unwrap_or((&text, &text));
        first.parse().ok().zip(last.parse().ok()).map_or(Self::Named(text), |(first, last)| Self::Range(first..=last))
    }
}

#[derive(Debug)]
pub(crate) struct Rule {
    pub(crate) action: Action,
    is_ipv6: Option<bool>,
    /// In this and the next two, the second is the negated one.
    protocol: [Option<Protocol>; 2],
    icmp_type: [Option<u8>; 2],
    icmp_code: [Option<u8>; 2],
    source: Criteria,
    destination: Criteria,
}

/// What a rule asks of one end of a packet. The second of each pair is the negated one.
#[derive(Debug)]
struct Criteria {
    nets: [Vec<IpNet>; 2],
    selector: [Option<Selector>; 2],
    ports: [Vec<Port>; 2],
    /// As `namespace/name`.
    service: Option<String>,
}

/// The fields of a rule that are yet to be read.
struct Fields(Map<String, Value>);

impl Fields {
    fn take<T: DeserializeOwned + Default>(&mut self, name: &str) -> Result<T, String> {
        let value = self.0.remove(name).filter(|value| !value.is_null());
        let read = value.map(serde_json::from_value).transpose().map(Option::unwrap_or_default);
        read.map_err(|_| format!("its field {name} is not understood"))
    }

    fn both<T: DeserializeOwned + Default>(&mut self, name: &str) -> Result<[T; 2], String> {
        Ok([self.take(name)?, self.take(&format!("!{name}"))?])
    }

    fn criteria(&mut self, side: &str) -> Result<Criteria, String> {
        let mut nets = self.both::<Vec<IpNet>>(&format!("{side}_nets"))?;
        let single = self.both::<Option<IpNet>>(&format!("{side}_net"))?;
        nets.iter_mut().zip(single).for_each(|(list, net)| list.extend(net));
        let [wanted, unwanted] = self.both::<String>(&format!("{side}_selector"))?.map(|text| {
            let parsed = (!text.is_empty()).then(|| Selector::parse(&text)).transpose();
            parsed.map_err(|error| format!("a selector is not understood: {error}"))
        });
        let name: String = self.take(&format!("{side}_service"))?;
        let namespace: String = self.take(&format!("{side}_service_ns"))?;
        Ok(Criteria {
            nets,
            selector: [wanted?, unwanted?],
            ports: self.both(&format!("{side}_ports"))?,
            service: (!name.is_empty()).then(|| format!("{namespace}/{name}")),
        })
    }
}

/// Whether a field has no effect on the firewall. Typha has folded the `orig_` fields into the selectors, and only Istio's
/// proxy matches on HTTP.
fn is_inert(field: &str) -> bool {
    let field = field.trim_start_matches('!');
    field.starts_with("orig_") || ["http", "metadata", "log_prefix", "src_tag", "dst_tag"].contains(&field)
}

/// What a rule asks for, as Felix gets it.
pub(crate) fn describe(rule: &Value) -> String {
    let shown = rule.as_object().into_iter().flatten().filter(|(field, _)| *field != "action" && !is_inert(field));
    let terms = Vec::from_iter(shown.map(|(field, value)| format!("{field}={value}")));
    if terms.is_empty() {
        "it matches everything".to_owned()
    } else {
        terms.join(" ").chars().take(MAX_SHOWN_CHARS).collect()
    }
}

impl Rule {
    /// The error says what is not understood.
    pub(crate) fn parse(rule: &Value) -> Result<Self, String> {
        let mut fields = Fields(rule.as_object().ok_or("it is no rule")?.clone());
        let version = fields.take::<Option<u8>>("ip_version")?;
        // Felix goes by the protocol's name here, and not by its number.
        let implied = [("icmp", false), ("icmpv6", true)].into_iter().find(|(name, _)| rule["protocol"] == *name);
        let parsed = Self {
            action: fields.take("action")?,
            is_ipv6: version.map(|version| version == 6).or(implied.map(|(_, is_ipv6)| is_ipv6)),
            protocol: fields.both::<Option<WireProtocol>>("protocol")?.map(|it| it.map(|it| it.0)),
            icmp_type: fields.both("icmp_type")?,
            icmp_code: fields.both("icmp_code")?,
            source: fields.criteria("src")?,
            destination: fields.criteria("dst")?,
        };
        if let Some(field) = fields.0.keys().find(|field| !is_inert(field)) {
            return Err(format!("its field {field} is not understood"));
        }
        // iptables refuses such a rule, and Felix then changes nothing at all.
        if parsed.icmp_type != [None; 2] && !parsed.protocol[0].is_some_and(Protocol::is_icmp) {
            return Err("it has an ICMP type, and its protocol is not ICMP".to_owned());
        }
        if parsed.protocol.iter().all(Option::is_some) {
            return Err("it has both a protocol and a negated one, which iptables refuses".to_owned());
        }
        Ok(parsed)
    }

    pub(crate) fn matches(&self, packet: &Packet<'_>, cluster: &Cluster<'_>) -> Match {
        let is_icmp = |negated: usize| {
            let (kind, code) = (self.icmp_type[negated]?, self.icmp_code[negated]);
            Some(packet.icmp.is_some_and(|own| own.0 == kind && code.is_none_or(|code| own.1 == code)))
        };
        let sides = [(&self.source, &packet.source), (&self.destination, &packet.destination)];
        let fits = self.is_ipv6.is_none_or(|is_ipv6| is_ipv6 == packet.is_ipv6)
            && self.protocol[0].is_none_or(|protocol| protocol == packet.protocol)
            && self.protocol[1] != Some(packet.protocol)
            && is_icmp(0) != Some(false)
            && is_icmp(1) != Some(true)
            && sides.iter().all(|(criteria, _)| criteria.is_for_version(packet.is_ipv6));
        if !fits {
            return Match::No;
        }

        // In the order in which Felix renders them. Each says whether it takes several iptables rules.
        let ports = sides.map(|(criteria, end)| criteria.on_ports(end, packet.protocol));
        let nets = sides.map(|(criteria, end)| criteria.on_nets(end, packet.is_ipv6));
        let (long, short): (Vec<_>, Vec<_>) = ports.into_iter().chain(nets).partition(|(_, is_long)| *is_long);
        let mut long = long.into_iter().map(|(found, _)| found);
        let checked = Match::all(long.by_ref().take(2).chain(short.into_iter().map(|(found, _)| found)));
        let unchecked =
            Some(Match::all(long)).filter(|found| *found != Match::No).unwrap_or(Match::Unknown(THIRD_LIST));
        let rest =
            sides.map(|(criteria, end)| Match::all([criteria.on_selectors(end), criteria.on_negations(end, packet)]));
        Match::all([checked, unchecked, self.on_services(packet, cluster)].into_iter().chain(rest))
    }

    /// The objects by which a packet that matches has passed the rule's selectors.
    pub(crate) fn selected(&self, packet: &Packet<'_>) -> String {
        let ends = [("source", &self.source, &packet.source), ("destination", &self.destination, &packet.destination)];
        let named = ends.into_iter().filter_map(|(name, criteria, end)| {
            let members = end.members.iter().filter(|member| criteria.selects(member));
            let members = listed(members.map(|member| format!("the {} {}", member.kind, member.name)));
            (!members.is_empty()).then(|| format!("; the {name}'s selector matches {members}"))
        });
        named.collect()
    }

    fn on_services(&self, packet: &Packet<'_>, cluster: &Cluster<'_>) -> Match {
        let certain = |end: &End<'_>, found| match found {
            Match::Yes if end.address.is_none() => Match::Unknown(UNKNOWN_ADDRESS),
            found => found,
        };
        let from = self.source.service.as_ref().map(|service| {
            certain(&packet.source, (!cluster.slices_of(service, packet.source.address).is_empty()).into())
        });
        let to = self.destination.service.as_ref().map(|service| {
            let slices = cluster.slices_of(service, packet.destination.address);
            let ports = slices.iter().flat_map(|slice| slice.ports.iter().flatten());
            let ports = ports.filter(|port| port.protocol.as_deref().unwrap_or("TCP").parse() == Ok(packet.protocol));
            let tests = ports.filter_map(|port| port.port).map(|port| packet.destination.has_port_in(&(port..=port)));
            certain(&packet.destination, Match::any(tests))
        });
        Match::all(from.into_iter().chain(to))
    }
}

fn of_version(nets: &[IpNet], is_ipv6: bool) -> impl Iterator<Item = &IpNet> {
    nets.iter().filter(move |net| net.addr().is_ipv6() == is_ipv6)
}

impl Criteria {
    /// Felix leaves a rule out of one IP version's table if any of its lists, negated or not, has only the other's nets.
    fn is_for_version(&self, is_ipv6: bool) -> bool {
        self.nets.iter().all(|nets| nets.is_empty() || of_version(nets, is_ipv6).next().is_some())
    }

    fn on_nets(&self, end: &End<'_>, is_ipv6: bool) -> (Match, bool) {
        let tests = Vec::from_iter(of_version(&self.nets[0], is_ipv6).map(|net| end.is_in(net)));
        let is_long = tests.len() > 1;
        (if tests.is_empty() { Match::Yes } else { Match::any(tests) }, is_long)
    }

    fn on_ports(&self, end: &End<'_>, protocol: Protocol) -> (Match, bool) {
        let ports = &self.ports[0];
        let slots = |port: &Port| match port {
            Port::Range(range) => range.len().min(2),
            Port::Named(_) => PORTS_PER_RULE,
        };
        let found = if ports.is_empty() { Match::Yes } else { self.has_any_port(ports, end, protocol) };
        (found, ports.iter().map(slots).sum::<usize>() > PORTS_PER_RULE)
    }

    /// A name stands for the ports of the endpoints that have the address, and that the positive selector selects.
    fn has_any_port(&self, ports: &[Port], end: &End<'_>, protocol: Protocol) -> Match {
        Match::any(ports.iter().map(|port| match port {
            Port::Range(range) => end.has_port_in(range),
            Port::Named(name) => {
                let owners = end.members.iter().filter(|member| self.selector[0].is_none() || self.selects(member));
                let numbers = owners.flat_map(|owner| owner.ports_named(name, protocol));
                Match::any(numbers.map(|number| end.has_port_in(&(number..=number))))
            }
        }))
    }

    fn selects(&self, member: &Endpoint) -> bool {
        let [wanted, unwanted] = self.selector.each_ref().map(|it| it.as_ref().map(|it| member.is_selected_by(it)));
        wanted == Some(true) && unwanted != Some(true)
    }

    /// With both selectors, one member must pass both. A negated one alone must select no member that has the address.
    fn on_selectors(&self, end: &End<'_>) -> Match {
        let any = |is_in: &dyn Fn(&Endpoint) -> bool| match end.members.iter().any(is_in) {
            true if end.address.is_none() => Match::Unknown(UNKNOWN_ADDRESS),
            found => found.into(),
        };
        match &self.selector {
            [None, None] => Match::Yes,
            [None, Some(unwanted)] => !any(&|member| member.is_selected_by(unwanted)),
            [Some(_), _] => any(&|member| self.selects(member)),
        }
    }

    fn on_negations(&self, end: &End<'_>, packet: &Packet<'_>) -> Match {
        let nets = of_version(&self.nets[1], packet.is_ipv6).map(|net| end.is_in(net));
        !Match::any(nets.chain([self.has_any_port(&self.ports[1], end, packet.protocol)]))
    }
}
