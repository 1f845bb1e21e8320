//! One connection that breaks an assertion, and what decides it.

use std::{collections::BTreeMap, net::IpAddr};

use serde::Serialize;
use serval_calico::{Direction, PolicyName, Protocol};
use serval_explain::{
    ClusterPolicy, ConnectionArgs, FirewallStep, HostFacts, Party, Question, SideExplanation, StepCause, Unanswerable,
    Verdict,
    exact::{FleetPeer, SingleConnection},
};
use serval_objects::{Overlay, Place};

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BreakingConnection {
    pub from: Party,
    pub to: Party,
    pub ip_version: u8,
    pub protocol: String,
    pub port: Option<u16>,
    pub source_port: Option<u16>,
    /// The type and the code.
    pub icmp: Option<(u8, u8)>,
    /// One for each end that has the connection's verdict.
    pub decisions: Vec<EndDecision>,
    /// The flags with which `explain` answers for this connection.
    pub explain: Vec<String>,
    /// Such as `TCP port 22`.
    #[serde(skip)]
    pub(super) traffic: String,
}

#[derive(Debug, Serialize)]
pub struct EndDecision {
    /// `egress` at the sender, or `ingress` at the receiver.
    pub end: &'static str,
    #[serde(flatten)]
    pub step: FirewallStep,
    /// Of the rule, or of the last policy of a tier whose end decides. `None` for what the files do not have.
    pub place: Option<Place>,
}

/// What `explain` goes by.
pub(super) struct BreachExplainer<'a> {
    pub cluster: &'a ClusterPolicy<'a>,
    pub overlay: &'a Overlay<'a>,
    pub facts: &'a BTreeMap<String, HostFacts>,
    pub staged_deletions: Option<&'a [PolicyName]>,
}

/// A host that an address does not identify, with that address if it is known.
pub(super) type MeantHost<'p> = Option<(&'p FleetPeer, Option<IpAddr>)>;

fn flags(args: &ConnectionArgs) -> Vec<String> {
    let flag = |name: &str, value: Option<String>| value.map(|value| format!("--{name}={value}"));
    let protocol = Some(args.protocol).filter(|it| *it != Protocol::TCP);
    let all = [
        flag("from", Some(args.from.clone())),
        flag("to", Some(args.to.clone())),
        flag("protocol", protocol.map(|it| it.to_string().replace("protocol ", ""))),
        flag("port", args.port.map(|it| it.to_string())),
        flag("source-port", args.source_port.map(|it| it.to_string())),
        flag("icmp-type", args.icmp_type.map(|it| it.to_string())),
        flag("icmp-code", (args.icmp_code != 0).then(|| args.icmp_code.to_string())),
        args.ipv6.then(|| "--ipv6".to_owned()),
        args.staged.then(|| "--staged".to_owned()),
    ];
    all.into_iter().flatten().collect()
}

impl BreachExplainer<'_> {
    /// Returns `explain`'s verdict too. The connection has no decisions if there is none.
    pub fn explain(
        &self,
        connection: &SingleConnection,
        hosts: [MeantHost<'_>; 2],
    ) -> (BreakingConnection, Result<Verdict, Unanswerable>) {
        let mut args = ConnectionArgs { staged: self.staged_deletions.is_some(), ..connection.args() };
        let mut parties = [connection.from, connection.to].map(|it| Party { address: Some(it), ..Party::default() });
        let mut facts = self.facts.clone();
        for ((given, party), host) in [&mut args.from, &mut args.to].into_iter().zip(&mut parties).zip(hosts) {
            let Some((peer, address)) = host else { continue };
            *party = Party { host: Some(peer.name.clone()), pod: None, address };
            match address.filter(|address| !peer.networks.contains(&(*address).into())) {
                None => given.clone_from(&peer.name),
                // Its name stands for other addresses, so the others that have this one must not say so.
                Some(address) => {
                    let others = facts.iter_mut().filter(|(name, _)| **name != peer.name);
                    for network in others.filter_map(|(_, facts)| facts.network.as_mut()) {
                        network.addresses.remove(&address);
                    }
                }
            }
        }
        let [from, to] = parties;
        let mut breaking = BreakingConnection {
            from,
            to,
            ip_version: if args.ipv6 { 6 } else { 4 },
            protocol: connection.protocol.to_string(),
            port: connection.port,
            source_port: connection.source_port,
            icmp: connection.icmp,
            decisions: Vec::new(),
            explain: flags(&args),
            traffic: "a connection".to_owned(),
        };
        let staged_deletions = self.staged_deletions.unwrap_or_default().to_vec();
        let answer = self.cluster.explain(&Question { hosts: facts, staged_deletions, ..Question::new(args) });
        let verdict = answer.map(|answer| {
            let sides = [(Direction::Egress, &answer.egress), (Direction::Ingress, &answer.ingress)];
            let decided = sides.into_iter().filter_map(|(direction, side)| {
                self.decision(direction, side.as_ref().filter(|side| side.verdict == answer.verdict)?)
            });
            breaking.decisions = decided.collect();
            // For a host that is given by its name, `explain` shows the first of its addresses.
            breaking.from = Party { address: breaking.from.address, ..answer.from };
            breaking.to = Party { address: breaking.to.address, ..answer.to };
            breaking.traffic = answer.traffic;
            answer.verdict
        });
        (breaking, verdict)
    }

    fn decision(&self, direction: Direction, side: &SideExplanation) -> Option<EndDecision> {
        let action = match side.verdict {
            Verdict::Allowed => "allow",
            Verdict::Denied => "deny",
            Verdict::Unknown => "unknown",
        };
        let at = side.steps.iter().position(|step| step.action.as_deref() == Some(action))?;
        let step = side.steps[at].clone();
        let place = match step.cause {
            StepCause::EndOfTier => {
                let mut of_tier = side.steps[..at].iter().rev().filter(|earlier| earlier.tier == step.tier);
                of_tier.find_map(|earlier| self.place(direction, &FirewallStep { rule: None, ..earlier.clone() }))
            }
            _ => self.place(direction, &step),
        };
        Some(EndDecision { end: if direction == Direction::Egress { "egress" } else { "ingress" }, step, place })
    }

    fn place(&self, direction: Direction, step: &FirewallStep) -> Option<Place> {
        let (title, kind) = (step.policy.as_deref()?, step.policy_kind.clone()?);
        let whole = title.trim_end_matches(" (staged)");
        let (namespace, name) = whole.split_once('/').unwrap_or(("", whole));
        let name = PolicyName { kind, namespace: namespace.to_owned(), name: name.to_owned() };
        let origin = self.overlay.titled(title).or_else(|| self.overlay.policy(&name, whole != title))?;
        let direction = if step.reply { direction.opposite() } else { direction };
        Some(step.rule.map_or(&origin.place, |number| origin.rule(direction, number)).clone())
    }
}
