//! Policies as YAML, with their evidence in comments. Nothing here depends on the present time.

use ipnet::IpNet;
use serval_flows::{FlowPorts, address::is_one_address};
use serval_traffic::{amount, timestamp, wrapped};

use crate::{
    evidence::RuleEvidence,
    existing::PolicyPlacement,
    kind::{HostPassage, IpService},
    policy::RecommendedPolicy,
    ports::EPHEMERAL,
    rules::{RecommendedRule, RulePeers},
    tally::{Omission, OmittedFlow, RoleTally},
};

const COLUMNS: usize = 120;
/// A rule with more ports has one line of evidence for all of them.
const MAX_EVIDENCE_LINES: usize = 8;

/// The day of a time in seconds since 1970.
pub(crate) fn day(seconds: u64) -> String {
    timestamp(seconds).to_string().chars().take_while(|c| *c != 'T').collect()
}

#[derive(Default)]
pub(crate) struct YamlText(pub(crate) String);

impl YamlText {
    pub(crate) fn line(&mut self, indent: usize, line: &str) {
        self.0 += &format!("{:indent$}{line}\n", "");
    }

    /// It may hold anybody's text, which is escaped.
    pub(crate) fn comment(&mut self, indent: usize, text: &str) {
        wrapped(text, COLUMNS - indent - 2).iter().for_each(|line| self.line(indent, &format!("# {line}")));
    }

    pub(crate) fn policy(&mut self, api_version: &str, policy: &RecommendedPolicy, placement: &PolicyPlacement) {
        let RecommendedPolicy { name, selector: [role, guard], is_for_forwarded, rules } = policy;
        self.line(0, &format!("apiVersion: {api_version}\nkind: StagedGlobalNetworkPolicy"));
        self.line(0, &format!("metadata:\n  name: {name}\nspec:\n  tier: default"));
        if let Some((order, wall)) = placement.order.zip(placement.before.as_ref()) {
            self.comment(2, &format!("Just before {wall}, which lets nothing reach a later policy."));
            self.line(2, &format!("order: {order}"));
        }
        self.line(2, &format!("selector: >-\n    {role}\n    && {guard}"));
        if *is_for_forwarded {
            self.line(2, "applyOnForward: true");
        }
        self.line(2, "types: [Ingress, Egress]");
        for (field, way) in [("ingress", HostPassage::In), ("egress", HostPassage::Out)] {
            let rules = Vec::from_iter(rules.iter().filter(|rule| *is_for_forwarded || rule.way == way));
            self.line(2, &format!("{field}:{}", if rules.is_empty() { " []" } else { "" }));
            let is_repeated = *is_for_forwarded && way == HostPassage::Out;
            if is_repeated {
                self.comment(4, "What is forwarded goes out again, so it needs the same rules here.");
            }
            for rule in rules {
                if !is_repeated {
                    evidence_for(rule).iter().for_each(|line| self.comment(4, line));
                }
                self.rule(rule);
            }
        }
    }

    fn rule(&mut self, RecommendedRule { way, protocol, peers, ports }: &RecommendedRule) {
        self.line(4, "- action: Allow");
        self.line(6, &format!("protocol: {}", protocol.to_string().trim_start_matches("protocol ")));
        if let Some(FlowPorts::Icmp { kind, .. }) = ports.keys().next() {
            self.line(6, &format!("icmp: {{type: {kind}}}"));
        }
        let mut far = Vec::from_iter(peers.selector().map(|selector| format!("selector: \"{selector}\"")));
        far.extend(match peers {
            RulePeers::Hosts(_) => Some("namespaceSelector: global()".to_owned()),
            RulePeers::Pods(pods) => {
                Some(format!("namespaceSelector: \"projectcalico.org/name == '{}'\"", pods.namespace))
            }
            RulePeers::Networks(networks) => Some(nets(networks)),
            RulePeers::Anywhere => None,
        });
        let near = Vec::from_iter(way.inner().map(|inner| nets(&[inner])));
        let [source, mut destination] = if way.is_inbound() { [far, near] } else { [near, far] };
        let spell = |(first, last)| if first == last { format!("{first}") } else { format!("\"{first}:{last}\"") };
        let ranges = Vec::from_iter(ports.keys().filter_map(|ports| ports.range()).map(spell));
        destination.extend((!ranges.is_empty()).then(|| format!("ports: [{}]", ranges.join(", "))));
        for (end, fields) in [("source:", source), ("destination:", destination)] {
            if !fields.is_empty() {
                self.line(6, end);
                fields.iter().for_each(|field| self.line(8, field));
            }
        }
    }

    pub(crate) fn omissions(&mut self, tally: &RoleTally) {
        let show = |OmittedFlow { service, preposition, peer }: &OmittedFlow| match service {
            Some(service) => format!("{service} {preposition} {peer}"),
            None => format!("{preposition} {peer}"),
        };
        for (why, flows) in &tally.omitted {
            let why = match why {
                Omission::Scan => "scans",
                Omission::FoundByScan => "a scan's connections to open ports",
                Omission::Refused => "refused or unanswered",
                Omission::BreakGlass => "allowed only by a break-glass",
                Omission::Denied => "denied",
                Omission::GonePod => "addresses of pods that are gone, whose labels are not known",
                Omission::Summary => "summaries of more connections than a host could tell apart",
            };
            self.comment(0, &format!("Left out, as {why}: {}.", flows.listed(show).unwrap_or_default()));
        }
        if tally.is_routing {
            self.comment(
                0,
                "Left out: what routers forward, which neither these policies nor `servalctl close` filter.",
            );
        }
    }
}

/// An IPv6 address may be something else to YAML, unless it is quoted.
fn nets(networks: &[IpNet]) -> String {
    let spell = |network: &IpNet| if network.addr().is_ipv6() { format!("\"{network}\"") } else { network.to_string() };
    format!("nets: [{}]", Vec::from_iter(networks.iter().map(spell)).join(", "))
}

fn evidence_for(RecommendedRule { way, protocol, peers, ports }: &RecommendedRule) -> Vec<String> {
    let Some(all) = ports.values().cloned().reduce(RuleEvidence::plus) else { return Vec::new() };
    let of_port = |(ports, evidence): (&FlowPorts, _)| {
        sentence(&IpService { protocol: *protocol, ports: *ports }.to_string(), *way, evidence)
    };
    let mut lines = match ports.len() {
        ..=MAX_EVIDENCE_LINES => ports.iter().map(of_port).collect(),
        many => vec![sentence(&format!("{many} {protocol} ports"), *way, &all)],
    };
    let is_listed = matches!(peers, RulePeers::Networks(_));
    let is_wide = matches!(peers, RulePeers::Networks(networks) if !networks.iter().all(|it| is_one_address(*it)));
    let (is_anywhere, is_inbound) = (*peers == RulePeers::Anywhere, way.is_inbound());
    let remarks = [
        (is_anywhere, "its peers are all over the internet, so this allows any address."),
        (is_anywhere && is_inbound, "scanners of one port look the same, so delete this unless the port is public."),
        (is_wide, "its networks may hold more addresses than were seen."),
        (
            ports.keys().any(|ports| ports.range() == Some(EPHEMERAL)),
            "its ports are picked at random, so this allows all ephemeral ones.",
        ),
        (all.has_scanned, "a source has also made a scan, but these connections are more than that explains."),
        (all.is_cut, "some of these connections have been denied since, and this may allow them again."),
        (
            is_listed && all.has_nodes && is_inbound,
            "masqueraded pods come from their node's address, so this admits every pod there, and none on other nodes.",
        ),
        (
            is_listed && all.is_public && is_inbound,
            "these addresses are on the internet. Delete any scanner's, or the whole source if the port is public.",
        ),
        (is_listed && all.is_public && !is_inbound, "if these addresses come from a name in DNS, they may change."),
    ];
    lines.extend(remarks.into_iter().filter(|(applies, _)| *applies).map(|(_, remark)| format!("REVIEW: {remark}")));
    lines
}

fn sentence(subject: &str, way: HostPassage, evidence: &RuleEvidence) -> String {
    // A count is rounded, so that the texts of two weeks differ only where the traffic does.
    let count = match evidence.count {
        0 | 1 => "1 connection".to_owned(),
        count @ 2..10 => format!("{count} connections"),
        count => format!("{}+ connections", amount(10u64.pow(count.ilog10().min(5)))),
    };
    let peers = evidence.peers.listed(ToString::to_string).map(|peers| format!(" {} {peers}", way.preposition()));
    let hosts = evidence.hosts.listed(ToString::to_string).unwrap_or_default();
    let owners = evidence.owners.listed(ToString::to_string).map(|owners| format!(" ({owners})"));
    let policies = evidence.policies.listed(ToString::to_string).map(|policies| format!(" Allowed by {policies} too."));
    format!(
        "{subject}{}: {count} on {hosts}{} since {}{}{}.{}",
        peers.unwrap_or_default(),
        owners.unwrap_or_default(),
        day(evidence.first),
        if evidence.activity.was_open { ", and open before that" } else { "" },
        if evidence.is_answered { "" } else { ", with no reply" },
        policies.unwrap_or_default(),
    )
}
