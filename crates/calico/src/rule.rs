//! One rule of a policy or a profile. A rule with any field that is not named here is not understood.

use std::ops::RangeInclusive;

use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

use crate::{Protocol, Selector, SelectorError, value::or_empty};

/// Why a rule is not understood.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum RuleError {
    #[error("it is no rule")]
    NoObject,
    /// The field is unknown, or its value is unreadable.
    #[error("its field {0} is not understood")]
    Field(String),
    #[error("a selector is not understood: {0}")]
    Selector(SelectorError),
}

/// Typha has folded the `orig_` fields into the selectors, Felix ignores tags, and only Istio's proxy matches on HTTP.
fn is_inert(field: &str) -> bool {
    match field.strip_prefix("orig_src_").or(field.strip_prefix("orig_dst_")) {
        Some(rest) => ["selector", "namespace_selector", "service_acct_names", "service_acct_selector"].contains(&rest),
        None => ["http", "metadata", "log_prefix", "src_tag", "dst_tag"].contains(&field),
    }
}

/// The fields that say which packets a rule matches, as Felix gets them.
pub fn conditions(rule: &Value) -> impl Iterator<Item = (&String, &Value)> {
    rule.as_object()
        .into_iter()
        .flatten()
        .filter(|(name, _)| *name != "action" && !is_inert(name.trim_start_matches('!')))
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Action {
    #[default]
    #[serde(alias = "")]
    Allow,
    Deny,
    #[serde(alias = "next-tier")]
    Pass,
    Log,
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
    /// The first field that [`Self::parse_leniently`] left out.
    left_out: Option<String>,
}

/// What a rule asks of one end of a packet. The second of each pair is the negated one.
#[derive(Debug, Default)]
pub struct Criteria {
    pub nets: [Vec<IpNet>; 2],
    pub selector: [Option<Selector>; 2],
    pub ports: [Vec<PortMatch>; 2],
    /// Why a selector is unreadable. A positive or a lone one then counts as `all()`, and any other is left out.
    pub selector_error: Option<SelectorError>,
    service_name: String,
    service_namespace: String,
}

impl PolicyRule {
    pub fn parse(json: &Value) -> Result<Self, RuleError> {
        let rule = Self::parse_leniently(json)?;
        match (&rule.left_out, rule.source.selector_error.or(rule.destination.selector_error)) {
            (Some(field), _) => Err(RuleError::Field(field.clone())),
            (None, Some(error)) => Err(RuleError::Selector(error)),
            (None, None) => Ok(rule),
        }
    }

    /// Enough to tell which keys the rule may refer to, and not what it does. It bears with an unreadable selector, and
    /// leaves out an unreadable value that refers to no key.
    pub fn parse_leniently(json: &Value) -> Result<Self, RuleError> {
        let mut rule = Self::default();
        for (name, value) in json.as_object().ok_or(RuleError::NoObject)? {
            let bare = name.strip_prefix('!').unwrap_or(name);
            let not = usize::from(bare != name);
            match rule.read_plain(bare, not, value) {
                Ok(true) => {}
                Ok(false) => {
                    rule.end_of(bare).read_reference(bare, not, value).ok_or_else(|| RuleError::Field(name.clone()))?
                }
                Err(_) => _ = rule.left_out.get_or_insert_with(|| name.clone()),
            }
        }
        // Felix goes by the protocol's name here, and not by its number.
        let implied = [("icmp", false), ("icmpv6", true)].into_iter().find(|(name, _)| json["protocol"] == *name);
        rule.is_ipv6 = rule.is_ipv6.or(implied.map(|(_, is_ipv6)| is_ipv6));
        Ok(rule)
    }

    /// Returns whether the field is one that refers to no key. `not` is 1 if it is negated, and otherwise 0.
    fn read_plain(&mut self, field: &str, not: usize, value: &Value) -> serde_json::Result<bool> {
        match (field, not) {
            ("action", 0) => self.action = or_empty(value)?,
            ("ip_version", 0) => self.is_ipv6 = Option::<u8>::deserialize(value)?.map(|version| version == 6),
            ("protocol", _) => self.protocol[not] = Option::deserialize(value)?,
            ("icmp_type", _) => self.icmp_type[not] = Option::deserialize(value)?,
            ("icmp_code", _) => self.icmp_code[not] = Option::deserialize(value)?,
            ("src_net" | "dst_net", _) => self.end_of(field).nets[not].extend(Option::<IpNet>::deserialize(value)?),
            ("src_nets" | "dst_nets", _) => self.end_of(field).nets[not].append(&mut or_empty(value)?),
            _ => return Ok(is_inert(field)),
        }
        Ok(true)
    }

    fn end_of(&mut self, field: &str) -> &mut Criteria {
        if field.starts_with("dst_") { &mut self.destination } else { &mut self.source }
    }
}

impl Criteria {
    /// As `namespace/name`.
    pub fn service(&self) -> Option<String> {
        (!self.service_name.is_empty()).then(|| format!("{}/{}", self.service_namespace, self.service_name))
    }

    /// `None` if the field is unknown, or its value is unreadable.
    fn read_reference(&mut self, field: &str, not: usize, value: &Value) -> Option<()> {
        let text = || if value.is_null() { Some("") } else { value.as_str() };
        match (field, not) {
            ("src_selector" | "dst_selector", _) => self.read_selector(not, text()?),
            ("src_ports" | "dst_ports", _) if value.is_null() => {}
            ("src_ports" | "dst_ports", _) => {
                self.ports[not] = value.as_array()?.iter().map(PortMatch::read).collect::<Option<_>>()?
            }
            ("src_service" | "dst_service", 0) => self.service_name = text()?.into(),
            ("src_service_ns" | "dst_service_ns", 0) => self.service_namespace = text()?.into(),
            _ => return None,
        }
        Some(())
    }

    fn read_selector(&mut self, not: usize, text: &str) {
        match Selector::parse(text) {
            _ if text.is_empty() => {}
            Ok(selector) => self.selector[not] = Some(selector),
            Err(error) => {
                self.selector_error.get_or_insert(error);
                self.selector[0].get_or_insert(Selector::All);
            }
        }
    }
}
