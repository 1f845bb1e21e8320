//! What the agent adds to a host's policy, as keys and values in Typha's spelling.
//!
//! Felix accepts its failsafe ports outright, past the host's own firewall. What a policy allows must still pass that
//! firewall. So Felix gets no failsafes, and gets these policies in a first and a last tier instead.
//!
//! The policies' keys are in the older format, which every Felix reads.

mod break_glass;
mod quarantine;

use serde_json::{Value, json};
use serval_calico::{
    ADDED_TIERS, Direction, Key, Labels,
    failsafe::{self, Failsafe},
    key,
    policy::amend_early,
    value::{EndpointOutline, object},
};
use serval_enrollment::{FLOATING_LABEL_PREFIX, FORWARDING_CLOSED, FORWARDING_LABEL};
use serval_quarantine::QuarantineList;
use serval_report::Opening;

pub use self::break_glass::OPENING_MARK;
use self::quarantine::QuarantineRules;
use crate::HostFacts;

/// The policy that denies whatever a quarantine forbids.
pub const QUARANTINE_POLICY: &str = "Serval.quarantine";
/// The policy that leaves the interfaces of [`UNCOVERED_ENDPOINT`] as open as they were.
pub const UNCOVERED_POLICY: &str = "Serval.uncovered";
/// The HostEndpoint that takes loopback out of one on `*`. No object of Kubernetes can have a capital in its name.
const LOOPBACK_ENDPOINT: &str = "Serval-loopback";
/// The HostEndpoint that brings a quarantine to the interfaces that have no other.
const UNCOVERED_ENDPOINT: &str = "Serval-uncovered";
/// No policy of the operator's decides anything on these.
pub const ADDED_ENDPOINTS: [&str; 2] = [LOOPBACK_ENDPOINT, UNCOVERED_ENDPOINT];
const LOOPBACK_LABEL: &str = "serval/loopback";
const UNCOVERED_LABEL: &str = "serval/uncovered";
/// Felix takes this value and Kubernetes does not, so no label that a user sets can earn those endpoints' rules.
const OWN_VALUE: &str = "-own";
/// Every pod has both of these labels.
const NO_POD: &str = "!(has(projectcalico.org/namespace) && has(projectcalico.org/orchestrator))";
const VRRP: u8 = 112;
const IGMP: u8 = 2;
/// Multicast listeners' queries and reports, and the discovery of routers and neighbours.
const NEIGHBOUR_TYPES: [u8; 8] = [130, 131, 132, 133, 134, 135, 136, 143];
/// Linux takes the ports of its own connections from within this range.
const EPHEMERAL_PORTS: &str = "32768:65535";

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Additions {
    host: String,
    /// Inbound, then outbound.
    failsafes: [Vec<Failsafe>; 2],
    /// Whether the operator has an endpoint for `*`, and one for loopback.
    covers_everything: bool,
    filters_loopback: bool,
    accepts_outright: bool,
    closes_forwarding: bool,
    has_floating_address: bool,
    /// `None` while no host is quarantined.
    quarantine: Option<QuarantineRules>,
    /// Of the break-glasses that stand. A quarantined host has none.
    openings: Vec<Opening>,
}

/// A key and its value.
type AddedEntry = (String, Value);

fn policy(tier: &str, name: &str, order: f64, selector: &str, mut value: Value) -> AddedEntry {
    (value["tier"], value["order"]) = (json!(tier), json!(order));
    value["selector"] = json!(format!("{selector} && {NO_POD}"));
    (key::legacy_policy(tier, name), value)
}

/// A policy with one rule for each direction, which matches everything.
fn both(inbound: &str, outbound: &str) -> Value {
    json!({"inbound_rules": [{"action": inbound}], "outbound_rules": [{"action": outbound}]})
}

/// Such a policy applies to the host's own traffic too.
fn also_forwarded(mut policy: Value) -> Value {
    policy["apply_on_forward"] = json!(true);
    policy
}

impl Additions {
    /// `endpoints` are the values of the host's own HostEndpoints. The host's network has no part in the result.
    pub fn new<'v>(
        host: &str,
        facts: &HostFacts,
        endpoints: impl Iterator<Item = &'v [u8]>,
        quarantines: &QuarantineList,
    ) -> Self {
        let read = |value| Some((object::<Value>(value)?["name"].take(), object::<EndpointOutline>(value)?.labels));
        let endpoints: Vec<(Value, Labels)> = endpoints.filter_map(read).collect();
        let is_for = |interface: &str| endpoints.iter().any(|(name, _)| name == interface);
        let labels = || endpoints.iter().flat_map(|(_, labels)| labels.iter());
        let list = |text: &String| failsafe::split(text).iter().filter_map(|entry| Failsafe::parse(entry)).collect();
        let failsafes: [Vec<_>; 2] = facts.failsafes.as_ref().map(|both| both.each_ref().map(list)).unwrap_or_default();
        let quarantine = QuarantineRules::new(host, quarantines, &facts.needs, &failsafes[1], is_for("lo"));
        let is_isolated = quarantine.as_ref().is_some_and(QuarantineRules::is_isolated);
        Self {
            host: host.to_owned(),
            quarantine,
            openings: if is_isolated { Vec::new() } else { facts.openings.clone() },
            failsafes,
            covers_everything: is_for("*"),
            filters_loopback: is_for("lo"),
            accepts_outright: facts.accepts_outright,
            closes_forwarding: labels().any(|label| label == (FORWARDING_LABEL, FORWARDING_CLOSED)),
            has_floating_address: labels().any(|(name, _)| name.starts_with(FLOATING_LABEL_PREFIX)),
        }
    }

    /// Whether any host is quarantined.
    pub fn has_quarantine(&self) -> bool {
        self.quarantine.is_some()
    }

    /// Whether the host itself is.
    pub fn is_isolated(&self) -> bool {
        self.quarantine.as_ref().is_some_and(QuarantineRules::is_isolated)
    }

    /// Whether some packet that a quarantine forbids meets none of its rules.
    pub fn has_gap_in_quarantine(&self, filters_ipv6: bool) -> bool {
        let has_gap = |rules: &QuarantineRules| !self.can_cover_everything() || !filters_ipv6 && rules.concerns_ipv6();
        self.quarantine.as_ref().is_some_and(has_gap)
    }

    /// Where an Allow skips the host's own firewall, an endpoint for the interfaces that have none would open those.
    fn can_cover_everything(&self) -> bool {
        self.covers_everything || !self.accepts_outright || self.is_isolated()
    }

    /// It is equal for hosts that get the same policies.
    pub(crate) fn nameless(&self) -> Self {
        Self { host: String::new(), ..self.clone() }
    }

    pub(crate) fn without_quarantines(&self) -> Self {
        Self { quarantine: None, ..self.clone() }
    }

    /// Each comes after those that it refers to, and is safe with only those before it. Felix writes `stamp`, a name and a
    /// value, into the kernel as a comment.
    pub fn entries(&self, stamp: Option<(&str, &str)>) -> Vec<(String, String)> {
        let first = ADDED_TIERS[0];
        let mut outbound = self.essentials(Direction::Egress, "allow");
        if let Some((name, value)) = stamp {
            // In its nftables mode, Felix rewrites no rule for a comment alone. So the stamp also picks two ports for the
            // rule to leave out, which it does not match anyway.
            let hash = value.bytes().fold(0u32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
            // These two are DHCP's, one for each version of IP.
            for rule in &mut outbound[..2] {
                rule["metadata"] = json!({"annotations": {name: value}});
                rule["!src_ports"] = json!([0x8000 + hash % 0x4000, 0xc000 + hash / 0x4000 % 0x4000]);
            }
        }
        let essentials =
            json!({"inbound_rules": self.essentials(Direction::Ingress, "allow"), "outbound_rules": outbound});
        let mut entries = vec![
            (key::tier(first), json!({"order": f64::MIN, "defaultAction": "Pass"})),
            policy(first, "Serval.essentials", 2.0, "all()", essentials),
        ];
        entries.extend(self.forwarding());
        let covers_the_rest = self.quarantine.is_some() && !self.covers_everything && self.can_cover_everything();
        if (self.covers_everything || covers_the_rest) && !self.filters_loopback {
            let loopback = format!("{LOOPBACK_LABEL} == '{OWN_VALUE}'");
            // An interface with no preDNAT policy of its own would get those of `*`.
            let early = json!({"pre_dnat": true, "types": ["ingress"], "inbound_rules": [{"action": "allow"}]});
            entries.extend([
                policy(first, "Serval.loopback", 1.0, &loopback, both("allow", "allow")),
                policy(first, "Serval.loopback-early", 1.0, &loopback, also_forwarded(early)),
                self.endpoint(LOOPBACK_ENDPOINT, "lo", LOOPBACK_LABEL),
            ]);
        }
        entries.extend(self.quarantine.iter().flat_map(quarantine_policies));
        if covers_the_rest {
            let uncovered = format!("{UNCOVERED_LABEL} == '{OWN_VALUE}'");
            entries.extend([
                policy(first, UNCOVERED_POLICY, 1.6, &uncovered, also_forwarded(both("allow", "allow"))),
                self.endpoint(UNCOVERED_ENDPOINT, "*", UNCOVERED_LABEL),
            ]);
        }
        if !self.openings.is_empty() {
            entries.push(policy(first, "Serval.break-glass", 3.0, "all()", break_glass::own(&self.openings)));
        }
        if let Some(rules) = break_glass::forwarded(&self.openings) {
            entries.push(policy(first, "Serval.break-glass-forwarded", 4.0, "all()", also_forwarded(rules)));
        }
        entries.into_iter().map(|(key, value)| (key, value.to_string())).collect()
    }

    fn endpoint(&self, name: &str, interface: &str, label: &str) -> AddedEntry {
        (key::host_endpoints_prefix(&self.host) + name, json!({"name": interface, "labels": {label: OWN_VALUE}}))
    }

    /// The last tier, which decides the forwarded packets that no other has.
    ///
    /// Whatever is forwarded comes in first, and is judged there. Once any policy applies to forwarded traffic, Felix would
    /// hold a translated packet to the rules for the host's own traffic, unless it has an Allow on its way out.
    fn forwarding(&self) -> Vec<AddedEntry> {
        let judges_forwarded = self.quarantine.is_some() || break_glass::forwarded(&self.openings).is_some();
        if !self.closes_forwarding && !judges_forwarded {
            return Vec::new();
        }
        let last = ADDED_TIERS[1];
        let mut entries = vec![
            // A tier that has no order comes after all that have one.
            (key::tier(last), json!({"defaultAction": "Pass"})),
            // The host's own traffic belongs to its profiles.
            policy(last, "Serval.not-forwarded", 1.0, "all()", both("next-tier", "next-tier")),
        ];
        if self.closes_forwarding {
            let closed = format!("{FORWARDING_LABEL} == '{FORWARDING_CLOSED}'");
            entries.push(policy(last, "Serval.forwarded", 2.0, &closed, also_forwarded(both("deny", "allow"))));
        }
        if judges_forwarded {
            entries.push(policy(last, "Serval.still-forwarded", 3.0, "all()", also_forwarded(both("allow", "allow"))));
        }
        entries
    }

    /// The value that a doNotTrack or preDNAT policy must have to leave the essentials, the quarantines, the openings and
    /// the added endpoints alone. Those run before any tier of ordinary policies. `None` for any other key.
    pub fn sparing(&self, key: &[u8], value: &[u8]) -> Option<String> {
        if !key.starts_with(key::POLICY_PREFIX.as_bytes()) || !matches!(Key::parse(key), Key::Policy(_)) {
            return None;
        }
        let not_added = format!("{LOOPBACK_LABEL} != '{OWN_VALUE}' && {UNCOVERED_LABEL} != '{OWN_VALUE}'");
        amend_early(value, &not_added, |direction, is_untracked| self.spared(direction, is_untracked))
    }

    /// The rules that pass packets on, past a doNotTrack or preDNAT policy. The first kind meets replies too.
    pub(crate) fn spared(&self, direction: Direction, with_replies: bool) -> Vec<Value> {
        let answered = self.failsafes[direction.opposite() as usize].iter().filter(|_| with_replies);
        let replies = answered.map(|failsafe| failsafe_rule(failsafe, "next-tier", direction, true));
        let refused = self.quarantine.iter().flat_map(|quarantine| quarantine.refusals(direction, "next-tier"));
        let opened = break_glass::spared(&self.openings, direction);
        self.essentials(direction, "next-tier").into_iter().chain(replies).chain(refused).chain(opened).collect()
    }

    fn essentials(&self, direction: Direction, action: &str) -> Vec<Value> {
        let floating = [json!({"protocol": VRRP}), json!({"ip_version": 4, "protocol": IGMP})];
        let mut rules = link_rules(direction);
        rules.extend(floating.into_iter().filter(|_| self.has_floating_address));
        rules.iter_mut().for_each(|rule| rule["action"] = json!(action));
        let failsafes = self.failsafes[direction as usize].iter();
        rules.extend(failsafes.map(|failsafe| failsafe_rule(failsafe, action, direction, false)));
        rules
    }
}

/// The rules for DHCP and then for neighbours, with which a host keeps its addresses and routes. They have no action.
fn link_rules(direction: Direction) -> Vec<Value> {
    // The server's port alone would let any packet that claims it reach any service.
    let dhcp = [(4, 67, 68), (6, 547, 546)].map(|(version, server, client)| {
        let (from, to) = if direction == Direction::Ingress { (server, client) } else { (client, server) };
        json!({"ip_version": version, "protocol": "udp", "src_ports": [from], "dst_ports": [to]})
    });
    let neighbours = NEIGHBOUR_TYPES.map(|kind| json!({"ip_version": 6, "protocol": "icmpv6", "icmp_type": kind}));
    [&dhcp[..], &neighbours].concat()
}

/// What a quarantine leaves open, which is for the host's own traffic alone, and then what it denies.
fn quarantine_policies(quarantine: &QuarantineRules) -> [AddedEntry; 2] {
    let [mut inbound, mut outbound] = [Direction::Ingress, Direction::Egress].map(link_rules);
    inbound.iter_mut().chain(&mut outbound).for_each(|rule| rule["action"] = json!("allow"));
    inbound.extend(quarantine.ssh());
    outbound.extend(quarantine.needed.iter().map(|needed| failsafe_rule(needed, "allow", Direction::Egress, false)));
    let kept = json!({"inbound_rules": inbound, "outbound_rules": outbound});
    let [inbound, outbound] = [Direction::Ingress, Direction::Egress].map(|way| quarantine.refusals(way, "deny"));
    let denied = json!({"inbound_rules": inbound, "outbound_rules": outbound});
    [
        policy(ADDED_TIERS[0], "Serval.tunnel", 1.2, "all()", kept),
        policy(ADDED_TIERS[0], QUARANTINE_POLICY, 1.4, "all()", also_forwarded(denied)),
    ]
}

/// A policy's rule for the packets that go to a failsafe's port or, `as_reply`, come from there.
fn failsafe_rule(failsafe: &Failsafe, action: &str, direction: Direction, as_reply: bool) -> Value {
    let mut rule = json!({"action": action, "protocol": failsafe.protocol.to_string().to_lowercase()});
    rule[if as_reply { "src_ports" } else { "dst_ports" }] = json!([failsafe.port]);
    if let Some(network) = failsafe.network {
        rule[if direction == Direction::Ingress { "src_nets" } else { "dst_nets" }] = json!([network.trunc()]);
    } else if as_reply && direction == Direction::Ingress {
        // Anybody can claim a source port, so this must lead to no service.
        rule["dst_ports"] = json!([EPHEMERAL_PORTS]);
    }
    rule
}
