//! The histories of a synthetic cluster's hosts. The same host always has the same one.

use std::{
    net::{IpAddr, Ipv6Addr},
    sync::Arc,
};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use serval_calico::Protocol;
use serval_flows::{
    Decider, Decision, Flow, FlowBreadth, FlowDirection, FlowKey, FlowOwner, FlowPorts, FlowTally, HistoryCoverage,
    HostFlows, PolicyOutcome, RulePlace,
};

use crate::layout::{APPS, GROUP, host_address, pod_address};

const NOW: u64 = 1_800_000_000;
const MONTH: u64 = 30 * 86_400;
/// Each with the unit that listens there.
const SERVICES: [(u16, &str); 6] =
    [(22, "sshd"), (443, "nginx"), (5432, "postgresql"), (6379, "redis"), (8080, "app"), (9100, "node-exporter")];

/// Most peers are hosts of three groups, a fifth are pods of ten apps, and the rest are strangers, of whom a third are denied.
pub fn history(host: usize, hosts: usize, pods: usize, flows: usize) -> HostFlows {
    let mut rng = StdRng::seed_from_u64(host as u64);
    let group = host / GROUP;
    let owners = SERVICES.map(|(_, unit)| Arc::new(FlowOwner { unit: Some(format!("{unit}.service")), user: None }));
    let by_rule = |rule| {
        let policy = format!("default.group-{group}-hosts");
        let place = RulePlace { tier: "default".into(), policy, is_egress: false, rule };
        Arc::new(Decision { outcome: PolicyOutcome::Allowed, decider: Decider::Rule(place) })
    };
    let rules = [1, 2, 3, 4, 5, 6].map(by_rule);
    let denial = Arc::new(Decision { outcome: PolicyOutcome::Denied, decider: Decider::EndOfProfiles });
    let own_ipv6 = IpAddr::from(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, (host >> 16) as u16, host as u16));

    let flow = |_| {
        let kind = rng.random_range(0..100);
        let peer: IpAddr = match kind {
            0..65 => host_address((group * GROUP + rng.random_range(0..3 * GROUP)) % hosts).into(),
            65..85 => pod_address((group + rng.random_range(0..10) + APPS * rng.random_range(0..pods)) % pods).into(),
            85..90 => Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, rng.random(), rng.random()).into(),
            _ => [198, 18 + rng.random_range(0..2), rng.random(), rng.random()].into(),
        };
        let own = if peer.is_ipv6() { own_ipv6 } else { host_address(host).into() };
        let (direction, from, to) =
            if kind < 25 { (FlowDirection::Out, own, peer) } else { (FlowDirection::In, peer, own) };
        let allowed = kind < 95;
        let service = rng.random_range(0..SERVICES.len());
        let key = FlowKey {
            direction,
            protocol: Protocol::TCP,
            from: from.into(),
            to: to.into(),
            ports: FlowPorts::One(if allowed { SERVICES[service].0 } else { rng.random_range(1..1024) }),
            translated: None,
            allowed,
            breadth: FlowBreadth::Single,
        };
        let count = rng.random_range(1..100_000);
        let first = rng.random_range(NOW - MONTH..NOW);
        let last = rng.random_range(first..NOW);
        let tally = FlowTally { count, answered: if allowed { count } else { 0 }, first, last, was_open: false };
        Flow {
            owner: allowed.then(|| owners[service].clone()),
            decision: Some(if allowed { &rules[service] } else { &denial }.clone()),
            ..Flow::new(key, tally)
        }
    };
    let coverage = HistoryCoverage { now: NOW, since: Some(NOW - MONTH), ..HistoryCoverage::default() };
    HostFlows { coverage: Some(coverage), flows: (0..flows).map(flow).collect(), ..HostFlows::default() }
}
