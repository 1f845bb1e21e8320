//! What the agent adds to a host's policy, as keys and values in Typha's spelling.
//!
//! Felix accepts its failsafe ports outright, past the host's own firewall. What a policy allows must still pass that
//! firewall. So Felix gets no failsafes, and gets these policies in a first and a last tier instead.
//!
//! The policies' keys are in the older format, which every Felix reads.

use serde_json::{Value, json};
use serval_calico::{
    ADDED_TIERS, Direction, Key, Labels,
    failsafe::{self, Failsafe},
    key,
    policy::amend_early,
    value::{EndpointOutline, object},
};
use serval_enrollment::{FLOATING_LABEL_PREFIX, FORWARDING_CLOSED, FORWARDING_LABEL};

/// The HostEndpoint that takes loopback out of one on `*`. No object of Kubernetes can have a capital in its name.
pub const LOOPBACK_ENDPOINT: &str = "Serval-loopback";
const LOOPBACK_LABEL: &str = "serval/loopback";
/// Felix takes this value and Kubernetes does not, so no label that a user sets can earn loopback's rules.
const LOOPBACK_VALUE: &str = "-own";
/// Every pod has both of these labels.
const NO_POD: &str = "!(has(projectcalico.org/namespace) && has(projectcalico.org/orchestrator))";
const VRRP: u8 = 112;
const IGMP: u8 = 2;
/// Multicast listeners' queries and reports, and the discovery of routers and neighbours.
const NEIGHBOUR_TYPES: [u8; 8] = [130, 131, 132, 133, 134, 135, 136, 143];
/// Linux takes the ports of its own connections from within this range.
const EPHEMERAL_PORTS: &str = "32768:65535";

#[derive(Debug, Clone, PartialEq)]
pub struct Additions {
    host: String,
    /// Inbound, then outbound.
    failsafes: [Vec<Failsafe>; 2],
    frees_loopback: bool,
    closes_forwarding: bool,
    has_floating_address: bool,
}

impl Additions {
    /// `failsafes` are in Felix's spelling, and `endpoints` are the values of the host's own HostEndpoints.
    pub fn new<'v>(host: &str, failsafes: &[String; 2], endpoints: impl Iterator<Item = &'v [u8]>) -> Self {
        let read = |value| Some((object::<Value>(value)?["name"].take(), object::<EndpointOutline>(value)?.labels));
        let endpoints: Vec<(Value, Labels)> = endpoints.filter_map(read).collect();
        let is_for = |interface: &str| endpoints.iter().any(|(name, _)| name == interface);
        let labels = || endpoints.iter().flat_map(|(_, labels)| labels.iter());
        let list = |text: &String| failsafe::split(text).iter().filter_map(|entry| Failsafe::parse(entry)).collect();
        Self {
            host: host.to_owned(),
            failsafes: failsafes.each_ref().map(list),
            frees_loopback: is_for("*") && !is_for("lo"),
            closes_forwarding: labels().any(|label| label == (FORWARDING_LABEL, FORWARDING_CLOSED)),
            has_floating_address: labels().any(|(name, _)| name.starts_with(FLOATING_LABEL_PREFIX)),
        }
    }

    /// Each comes after those that it refers to. Felix writes `stamp`, a name and a value, into the kernel as a comment.
    pub fn entries(&self, stamp: Option<(&str, &str)>) -> Vec<(String, String)> {
        let [first, last] = ADDED_TIERS;
        let tier = |name: &str, value: Value| (key::tier(name), value);
        let policy = |tier: &str, name: &str, order: u8, selector: &str, mut value: Value| {
            (value["tier"], value["order"]) = (json!(tier), json!(order));
            value["selector"] = json!(format!("{selector} && {NO_POD}"));
            (key::legacy_policy(tier, &format!("Serval.{name}")), value)
        };
        let both = |inbound: &str, outbound: &str| json!({"inbound_rules": [{"action": inbound}], "outbound_rules": [{"action": outbound}]});

        let mut outbound = self.essentials(Direction::Egress, "allow");
        if let Some((name, value)) = stamp {
            // These two are DHCP's, one for each version of IP.
            outbound[..2].iter_mut().for_each(|rule| rule["metadata"] = json!({"annotations": {name: value}}));
        }
        let essentials =
            json!({"inbound_rules": self.essentials(Direction::Ingress, "allow"), "outbound_rules": outbound});
        let mut entries = vec![
            tier(first, json!({"order": f64::MIN, "defaultAction": "Pass"})),
            policy(first, "essentials", 2, "all()", essentials),
        ];
        if self.closes_forwarding {
            let closed = format!("{FORWARDING_LABEL} == '{FORWARDING_CLOSED}'");
            // Whatever is forwarded comes in first, and is judged there. Without an Allow on its way out, Felix would
            // hold a translated packet to the rules for the host's own traffic.
            let mut forwarded = both("deny", "allow");
            forwarded["apply_on_forward"] = json!(true);
            entries.extend([
                // A tier that has no order comes after all that have one.
                tier(last, json!({"defaultAction": "Pass"})),
                // A policy for forwarded traffic applies to the host's own too, which belongs to its profiles.
                policy(last, "not-forwarded", 1, &closed, both("next-tier", "next-tier")),
                policy(last, "forwarded", 2, &closed, forwarded),
            ]);
        }
        if self.frees_loopback {
            let loopback = format!("{LOOPBACK_LABEL} == '{LOOPBACK_VALUE}'");
            // An interface with no preDNAT policy of its own would get those of `*`.
            let early = json!({
                "pre_dnat": true, "apply_on_forward": true, "types": ["ingress"], "inbound_rules": [{"action": "allow"}],
            });
            entries.extend([
                policy(first, "loopback", 1, &loopback, both("allow", "allow")),
                policy(first, "loopback-early", 1, &loopback, early),
                (
                    key::host_endpoints_prefix(&self.host) + LOOPBACK_ENDPOINT,
                    json!({"name": "lo", "labels": {LOOPBACK_LABEL: LOOPBACK_VALUE}}),
                ),
            ]);
        }
        entries.into_iter().map(|(key, value)| (key, value.to_string())).collect()
    }

    /// The value that a doNotTrack or preDNAT policy must have to leave the essentials and loopback alone. Those run before
    /// any tier of ordinary policies. `None` for any other key.
    pub fn sparing(&self, key: &[u8], value: &[u8]) -> Option<String> {
        if !key.starts_with(key::POLICY_PREFIX.as_bytes()) || !matches!(Key::parse(key), Key::Policy(_)) {
            return None;
        }
        let not_loopback = format!("{LOOPBACK_LABEL} != '{LOOPBACK_VALUE}'");
        amend_early(value, &not_loopback, |direction, is_untracked| self.spared(direction, is_untracked))
    }

    /// The rules that pass packets on, past a doNotTrack or preDNAT policy. The first kind meets replies too.
    pub(crate) fn spared(&self, direction: Direction, with_replies: bool) -> Vec<Value> {
        let answered = self.failsafes[direction.opposite() as usize].iter().filter(|_| with_replies);
        let replies = answered.map(|failsafe| failsafe_rule(failsafe, "next-tier", direction, true));
        self.essentials(direction, "next-tier").into_iter().chain(replies).collect()
    }

    fn essentials(&self, direction: Direction, action: &str) -> Vec<Value> {
        // The server's port alone would let any packet that claims it reach any service.
        let dhcp = [(4, 67, 68), (6, 547, 546)].map(|(version, server, client)| {
            let (from, to) = if direction == Direction::Ingress { (server, client) } else { (client, server) };
            json!({"ip_version": version, "protocol": "udp", "src_ports": [from], "dst_ports": [to]})
        });
        let neighbours = NEIGHBOUR_TYPES.map(|kind| json!({"ip_version": 6, "protocol": "icmpv6", "icmp_type": kind}));
        let floating = [json!({"protocol": VRRP}), json!({"ip_version": 4, "protocol": IGMP})];
        let mut rules = [&dhcp[..], &neighbours, if self.has_floating_address { &floating } else { &[] }].concat();
        rules.iter_mut().for_each(|rule| rule["action"] = json!(action));
        let failsafes = self.failsafes[direction as usize].iter();
        rules.extend(failsafes.map(|failsafe| failsafe_rule(failsafe, action, direction, false)));
        rules
    }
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
