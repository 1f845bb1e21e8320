//! A rule as people write it.

use ipnet::IpNet;
use serde_json::{Value, json};

use super::json::without_empty;
use crate::{
    Protocol, Selector, SelectorError,
    api::{ACCOUNT_LABEL, ACCOUNT_LABEL_PREFIX, NAMESPACE_LABEL_PREFIX},
    namespace::NAMESPACE_LABEL,
    rule::PortMatch,
};

/// The second of each pair is the negated one.
#[derive(Debug, Clone, Default)]
pub struct RuleSpec {
    pub action: String,
    pub ip_version: Option<u8>,
    pub protocol: [Option<RuleProtocol>; 2],
    pub icmp_type: [Option<u8>; 2],
    pub icmp_code: [Option<u8>; 2],
    pub source: EntitySpec,
    pub destination: EntitySpec,
    /// It is passed on as it is, and so is the next.
    pub http: Option<Value>,
    pub metadata: Option<Value>,
}

/// Felix takes a rule's IP version from the name of ICMP, and not from its number.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RuleProtocol {
    pub protocol: Protocol,
    pub is_named: bool,
}

/// A rule's source or destination. The second of each pair is the negated one.
#[derive(Debug, Clone, Default)]
pub struct EntitySpec {
    pub nets: [Vec<IpNet>; 2],
    pub ports: [Vec<PortMatch>; 2],
    pub selector: [String; 2],
    pub namespace_selector: String,
    pub account_names: Vec<String>,
    pub account_selector: String,
    pub service_name: String,
    pub service_namespace: String,
}

impl RuleSpec {
    /// `namespace` is the policy's, and empty for a global one.
    pub(super) fn value(&self, namespace: &str) -> Result<Value, SelectorError> {
        let action = if self.action == "Pass" { "next-tier".into() } else { self.action.to_lowercase() };
        let mut rule =
            json!({"action": action, "ip_version": self.ip_version, "http": self.http, "metadata": self.metadata});
        let ends = [("src", &self.source), ("dst", &self.destination)];
        for (at, not) in ["", "!"].into_iter().enumerate() {
            rule[format!("{not}protocol")] = self.protocol[at].map(RuleProtocol::value).into();
            rule[format!("{not}icmp_type")] = self.icmp_type[at].into();
            rule[format!("{not}icmp_code")] = self.icmp_code[at].into();
            for (end, entity) in ends {
                rule[format!("{not}{end}_nets")] = json!(entity.nets[at]);
                rule[format!("{not}{end}_ports")] = entity.ports[at].iter().map(port_value).collect();
                rule[format!("{not}orig_{end}_selector")] = json!(entity.selector[at]);
            }
        }
        for (end, entity) in ends {
            rule[format!("{end}_selector")] = valid(entity.whole_selector(namespace)?)?.into();
            rule[format!("!{end}_selector")] = json!(entity.selector[1]);
            rule[format!("{end}_service")] = json!(entity.service_name);
            rule[format!("{end}_service_ns")] = json!(entity.service_namespace);
            rule[format!("orig_{end}_namespace_selector")] = json!(entity.namespace_selector);
            rule[format!("orig_{end}_service_acct_names")] = json!(entity.account_names);
            rule[format!("orig_{end}_service_acct_selector")] = json!(entity.account_selector);
        }
        Ok(without_empty(rule))
    }
}

impl RuleProtocol {
    pub(super) fn value(self) -> Value {
        if self.is_named { self.protocol.to_string().to_lowercase().into() } else { self.protocol.0.into() }
    }
}

fn port_value(port: &PortMatch) -> Value {
    match port {
        PortMatch::Named(name) => json!(name),
        PortMatch::Range(range) if range.start() == range.end() => json!(range.start()),
        PortMatch::Range(range) => format!("{}:{}", range.start(), range.end()).into(),
    }
}

impl EntitySpec {
    /// The selector, with the tests of the namespace and of the ServiceAccount folded in.
    fn whole_selector(&self, namespace: &str) -> Result<String, SelectorError> {
        let names = match &self.account_names[..] {
            [] => String::new(),
            names => prefixed(&format!("{ACCOUNT_LABEL} in {{'{}'}}", names.join("','")), "")?,
        };
        let accounts = both(&prefixed(&self.account_selector, ACCOUNT_LABEL_PREFIX)?, &names);
        let endpoints = both(&accounts, &self.selector[0]);
        // A rule that selects nothing is about addresses, and so is not kept to the policy's namespace.
        let selects = !endpoints.is_empty() || !self.selector[1].is_empty();
        let namespaces = if self.namespace_selector.is_empty() && !namespace.is_empty() && selects {
            in_namespace(namespace)
        } else {
            let has_one = format!("has({NAMESPACE_LABEL})");
            let written = prefixed(&self.namespace_selector, NAMESPACE_LABEL_PREFIX)?;
            written.replace("all()", &has_one).replace("global()", &format!("!{has_one}"))
        };
        Ok(both(&namespaces, &endpoints))
    }
}

fn both(first: &str, second: &str) -> String {
    if first.is_empty() || second.is_empty() { [first, second].concat() } else { format!("({first}) && ({second})") }
}

pub(super) fn in_namespace(namespace: &str) -> String {
    format!("{NAMESPACE_LABEL} == '{namespace}'")
}

/// An empty selector stays empty.
pub(super) fn prefixed(selector: &str, prefix: &str) -> Result<String, SelectorError> {
    if selector.is_empty() { Ok(String::new()) } else { Selector::prefixed(selector, prefix) }
}

/// Typha checks a selector once it has joined the parts.
pub(super) fn valid(selector: String) -> Result<String, SelectorError> {
    Selector::parse(&selector).err().filter(|error| error.is_invalid()).map_or(Ok(selector), Err)
}
