//! One rule of a policy or a profile. `RuleField::named` lists every field, and a rule with any other is not understood.

use std::ops::RangeInclusive;

use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

use crate::{Protocol, Selector, SelectorError};

/// Why a rule is not understood.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum RuleError {
    #[error("it is no rule")]
    NoObject,
    /// The field is unknown, or its value is unreadable.
    #[error("its field {0} is not understood")]
    Field(String),
    #[error("a selector is not understood: {0}")]
    Selector(#[from] SelectorError),
}

/// The number is 0 for a packet's source, and 1 for its destination.
#[derive(Clone, Copy)]
enum RuleField {
    Action,
    IpVersion,
    Protocol,
    IcmpType,
    IcmpCode,
    Net(usize),
    Nets(usize),
    Selector(usize),
    Ports(usize),
    Service(usize),
    ServiceNamespace(usize),
    /// Typha has folded the `orig_` fields into the selectors, Felix ignores tags, and only Istio's proxy matches on HTTP.
    Inert,
}

impl RuleField {
    /// Also says whether the name is the negated one.
    fn named(name: &str) -> Option<(Self, bool)> {
        let bare = name.strip_prefix('!').unwrap_or(name);
        let is_negated = bare != name;
        let end = usize::from(bare.starts_with("dst_"));
        let field = match bare {
            "action" if !is_negated => Self::Action,
            "ip_version" if !is_negated => Self::IpVersion,
            "protocol" => Self::Protocol,
            "icmp_type" => Self::IcmpType,
            "icmp_code" => Self::IcmpCode,
            "src_net" | "dst_net" => Self::Net(end),
            "src_nets" | "dst_nets" => Self::Nets(end),
            "src_selector" | "dst_selector" => Self::Selector(end),
            "src_ports" | "dst_ports" => Self::Ports(end),
            "src_service" | "dst_service" if !is_negated => Self::Service(end),
            "src_service_ns" | "dst_service_ns" if !is_negated => Self::ServiceNamespace(end),
            "http" | "metadata" | "log_prefix" | "src_tag" | "dst_tag" => Self::Inert,
            _ => match bare.strip_prefix("orig_src_").or(bare.strip_prefix("orig_dst_"))? {
                "selector" | "namespace_selector" | "service_acct_names" | "service_acct_selector" => Self::Inert,
                _ => return None,
            },
        };
        Some((field, is_negated))
    }
}

/// Hands `read` each field that is not `null`, with 1 if it is negated and 0 if not. `None` means an unreadable value.
fn read_fields<'v>(
    rule: &'v Value,
    mut read: impl FnMut(RuleField, usize, &'v Value) -> Option<()>,
) -> Result<(), RuleError> {
    for (name, value) in rule.as_object().ok_or(RuleError::NoObject)? {
        let fault = || RuleError::Field(name.clone());
        let (field, is_negated) = RuleField::named(name).ok_or_else(fault)?;
        if !value.is_null() {
            read(field, is_negated.into(), value).ok_or_else(fault)?;
        }
    }
    Ok(())
}

/// The fields that say which packets a rule matches, as Felix gets them.
pub fn conditions(rule: &Value) -> impl Iterator<Item = (&String, &Value)> {
    let fields = rule.as_object().into_iter().flatten();
    fields.filter(|(name, _)| !matches!(RuleField::named(name), Some((RuleField::Action | RuleField::Inert, _))))
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    #[default]
    #[serde(alias = "")]
    Allow,
    Deny,
    #[serde(alias = "next-tier")]
    Pass,
    Log,
}

impl Action {
    pub fn name(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Deny => "deny",
            Self::Pass => "pass",
            Self::Log => "log",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PortMatch {
    Range(RangeInclusive<u16>),
    Named(String),
}

impl PortMatch {
    fn read(port: &Value) -> Option<Self> {
        let Some(text) = port.as_str() else { return u16::deserialize(port).ok().map(|port| Self::Range(port..=port)) };
        // No name has a plus, and Calico does not take one for a sign, as `parse` would.
        if text.contains('+') {
            return None;
        }
        let (first, last) = text.split_once(':').unwrap_or((text, text));
        let range = first.parse().ok().zip(last.parse().ok());
        Some(range.map_or_else(|| Self::Named(text.into()), |(first, last)| Self::Range(first..=last)))
    }
}

/// The fields of one end of a rule that can refer to other keys. The second of each pair is the negated one.
#[derive(Debug, Default)]
pub struct References<'v> {
    /// Empty where there is none.
    pub selectors: [&'v str; 2],
    pub ports: [Vec<PortMatch>; 2],
    service_name: &'v str,
    service_namespace: &'v str,
}

impl<'v> References<'v> {
    /// Those of the source, and those of the destination. The values of the other fields are not looked at.
    pub fn of(rule: &'v Value) -> Result<[Self; 2], RuleError> {
        let mut ends = <[Self; 2]>::default();
        read_fields(rule, |field, not, value| {
            match field {
                RuleField::Selector(end) => ends[end].selectors[not] = value.as_str()?,
                RuleField::Ports(end) => {
                    ends[end].ports[not] = value.as_array()?.iter().map(PortMatch::read).collect::<Option<_>>()?
                }
                RuleField::Service(end) => ends[end].service_name = value.as_str()?,
                RuleField::ServiceNamespace(end) => ends[end].service_namespace = value.as_str()?,
                RuleField::Action
                | RuleField::IpVersion
                | RuleField::Protocol
                | RuleField::IcmpType
                | RuleField::IcmpCode => {}
                RuleField::Net(_) | RuleField::Nets(_) | RuleField::Inert => {}
            }
            Some(())
        })?;
        Ok(ends)
    }

    /// As `namespace/name`.
    pub fn service(&self) -> Option<String> {
        (!self.service_name.is_empty()).then(|| format!("{}/{}", self.service_namespace, self.service_name))
    }
}

/// The second of each pair is the negated one.
#[derive(Debug, Default)]
pub struct PolicyRule {
    pub action: Action,
    pub is_ipv6: Option<bool>,
    pub protocol: [Option<Protocol>; 2],
    pub icmp_type: [Option<u8>; 2],
    pub icmp_code: [Option<u8>; 2],
    pub source: Criteria,
    pub destination: Criteria,
}

/// What a rule asks of one end of a packet. The second of each pair is the negated one.
#[derive(Debug, Default)]
pub struct Criteria {
    pub nets: [Vec<IpNet>; 2],
    pub selector: [Option<Selector>; 2],
    pub ports: [Vec<PortMatch>; 2],
    /// As `namespace/name`.
    pub service: Option<String>,
}

impl Criteria {
    fn new(references: References<'_>, nets: [Vec<IpNet>; 2]) -> Result<Self, SelectorError> {
        let [wanted, unwanted] =
            references.selectors.map(|text| (!text.is_empty()).then(|| Selector::parse(text)).transpose());
        Ok(Self { nets, selector: [wanted?, unwanted?], service: references.service(), ports: references.ports })
    }
}

impl PolicyRule {
    pub fn parse(json: &Value) -> Result<Self, RuleError> {
        // Felix goes by the protocol's name here, and not by its number.
        let implied = [("icmp", false), ("icmpv6", true)].into_iter().find(|(name, _)| json["protocol"] == *name);
        let mut rule = Self::default();
        let mut nets = <[[Vec<IpNet>; 2]; 2]>::default();
        read_fields(json, |field, not, value| {
            match field {
                RuleField::Action => rule.action = Action::deserialize(value).ok()?,
                RuleField::IpVersion => rule.is_ipv6 = Some(u8::deserialize(value).ok()? == 6),
                RuleField::Protocol => rule.protocol[not] = Some(Protocol::deserialize(value).ok()?),
                RuleField::IcmpType => rule.icmp_type[not] = Some(u8::deserialize(value).ok()?),
                RuleField::IcmpCode => rule.icmp_code[not] = Some(u8::deserialize(value).ok()?),
                RuleField::Net(end) => nets[end][not].push(IpNet::deserialize(value).ok()?),
                RuleField::Nets(end) => nets[end][not].extend(Vec::<IpNet>::deserialize(value).ok()?),
                RuleField::Selector(_)
                | RuleField::Ports(_)
                | RuleField::Service(_)
                | RuleField::ServiceNamespace(_)
                | RuleField::Inert => {}
            }
            Some(())
        })?;
        let [source, destination] = References::of(json)?;
        let [source_nets, destination_nets] = nets;
        Ok(Self {
            is_ipv6: rule.is_ipv6.or(implied.map(|(_, is_ipv6)| is_ipv6)),
            source: Criteria::new(source, source_nets)?,
            destination: Criteria::new(destination, destination_nets)?,
            ..rule
        })
    }
}
