//! The rules by which a host refuses the quarantined hosts or, if it is one, everybody.
//!
//! A refusal has only denials, so it opens nothing. It asks for the source of what comes in and the destination of what
//! goes out, so a host that is later given a refused address is not cut off by its own rules.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::IpNet;
use serde_json::{Value, json};
use serval_calico::{Direction, Protocol, failsafe::Failsafe};
use serval_quarantine::{Quarantine, QuarantineList};
use serval_report::{TunnelNeeds, has_unknown_resolvers};

const DNS_PORT: u16 = 53;

/// What the cluster's list means for one host.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct QuarantineRules {
    /// The host's own quarantine.
    own: Option<Quarantine>,
    others: Vec<Quarantine>,
    /// What the host may still reach, so that it hears when a quarantine is lifted.
    pub(super) needed: Vec<Failsafe>,
    /// Whether the operator has an endpoint for loopback, whose traffic then meets these rules.
    filters_loopback: bool,
}

/// Those of `networks` that have this version of IP. Felix leaves out a rule with a list that has only the other.
fn of_version(networks: impl Iterator<Item = IpNet>, is_ipv6: bool) -> BTreeSet<IpNet> {
    networks.filter(|network| network.addr().is_ipv6() == is_ipv6).collect()
}

impl QuarantineRules {
    /// `None` for an empty list. `outbound` are the host's failsafes.
    pub(super) fn new(
        host: &str,
        list: &QuarantineList,
        needs: &TunnelNeeds,
        outbound: &[Failsafe],
        filters_loopback: bool,
    ) -> Option<Self> {
        list.0.first_key_value()?;
        let own = list.of(host).cloned();
        let to =
            |protocol, address: Option<IpAddr>, port| Failsafe { protocol, network: address.map(Into::into), port };
        let is_cut = |address: &IpAddr| !address.is_loopback() && (own.is_some() || list.refuses(host, *address));
        let servers = needs.servers.iter().filter(|server| is_cut(&server.ip()));
        let mut needed = Vec::from_iter(servers.map(|server| to(Protocol::TCP, Some(server.ip()), server.port())));

        // A quarantined DNS server is asked only by a host that has no other.
        let remote = needs.resolvers.iter().copied().filter(|address| !address.is_loopback());
        let (refused, sound): (Vec<_>, Vec<_>) = remote.partition(|address| list.refuses(host, *address));
        let resolvers = match has_unknown_resolvers(&needs.resolvers) {
            true => vec![None],
            false => if sound.is_empty() { refused } else { sound }.into_iter().filter(is_cut).map(Some).collect(),
        };
        needed
            .extend(resolvers.iter().flat_map(|it| [Protocol::UDP, Protocol::TCP].map(|over| to(over, *it, DNS_PORT))));
        // Nothing else says where a proxy on the host itself connects to.
        if own.is_some() && needs.servers.iter().any(|server| server.ip().is_loopback()) {
            needed.extend_from_slice(outbound);
        }
        Some(Self { own, others: list.of_others(host).cloned().collect(), needed, filters_loopback })
    }

    pub(super) fn is_isolated(&self) -> bool {
        self.own.is_some()
    }

    pub(super) fn concerns_ipv6(&self) -> bool {
        self.is_isolated() || !self.refused(true).is_empty()
    }

    fn refused(&self, is_ipv6: bool) -> BTreeSet<IpNet> {
        of_version(self.others.iter().flat_map(Quarantine::refused), is_ipv6)
    }

    /// The rules that let the named sources in to a quarantined host, unless they are quarantined too.
    pub(super) fn ssh(&self) -> impl Iterator<Item = Value> {
        self.own.iter().flat_map(Quarantine::ssh).map(|(source, port)| {
            let mut rule = json!({"action": "allow", "protocol": "tcp", "src_nets": [source], "dst_ports": [port]});
            let mut refused = self.refused(source.addr().is_ipv6());
            refused.retain(|other| source.contains(other) || other.contains(&source));
            if !refused.is_empty() {
                rule["!src_nets"] = json!(refused);
            }
            rule
        })
    }

    /// The rules that match what is refused.
    pub(super) fn refusals(&self, direction: Direction, action: &str) -> Vec<Value> {
        let mut rules = match (self.is_isolated(), self.filters_loopback) {
            (true, false) => vec![json!({})],
            (true, true) => all_but_loopback(direction),
            (false, _) => [false, true].into_iter().flat_map(|is_ipv6| self.of_peers(direction, is_ipv6)).collect(),
        };
        rules.iter_mut().for_each(|rule| rule["action"] = json!(action));
        rules
    }

    /// SSH from a named source is left to the policy of the host that has that source, or forwards for it.
    fn of_peers(&self, direction: Direction, is_ipv6: bool) -> Vec<Value> {
        let (mut rules, mut wholly) = (Vec::new(), BTreeSet::new());
        for quarantine in &self.others {
            let refused = of_version(quarantine.refused(), is_ipv6);
            let sources = of_version(quarantine.ssh().map(|(source, _)| source), is_ipv6);
            if direction == Direction::Ingress || refused.is_empty() || sources.is_empty() {
                wholly.extend(refused);
                continue;
            }
            let ports = BTreeSet::from_iter(quarantine.ssh().map(|(_, port)| port));
            rules.push(json!({"dst_nets": refused, "!protocol": "tcp"}));
            rules.push(json!({"dst_nets": refused, "protocol": "tcp", "!dst_ports": ports}));
            // Felix takes no negation of every address.
            if sources.iter().all(|source| source.prefix_len() > 0) {
                rules.push(json!({"dst_nets": refused, "!src_nets": sources}));
            }
        }
        let field = if direction == Direction::Ingress { "src_nets" } else { "dst_nets" };
        (!wholly.is_empty()).then(|| json!({field: wholly})).into_iter().chain(rules).collect()
    }
}

fn all_but_loopback(direction: Direction) -> Vec<Value> {
    let field = if direction == Direction::Ingress { "!src_nets" } else { "!dst_nets" };
    let loopback = [IpNet::new_assert(Ipv4Addr::LOCALHOST.into(), 8).trunc(), IpAddr::from(Ipv6Addr::LOCALHOST).into()];
    loopback.map(|network| json!({field: [network]})).into()
}
