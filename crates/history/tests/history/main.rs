//! The history's bounds, its time, its signal of denials and its stored format.

mod bounds;
mod denials;
mod stored;
mod time;

use std::net::{IpAddr, Ipv4Addr};

use serval_calico::Protocol;
use serval_flows::{
    Decider, Decision, Flow, FlowBreadth, FlowDirection, FlowKey, FlowPorts, FlowTally, HistoryCoverage, KernelCounts,
    PolicyOutcome, RulePlace,
};
use serval_history::{FlowHistory, HostClock};

const DAY: u64 = 24 * 3600;
const START: u64 = 1_800_000_000;

struct Host {
    history: FlowHistory,
    clock: HostClock,
    /// Where the next reading begins.
    counted_from: u64,
    /// What the latest policy says of every flow.
    denies: bool,
}

impl Host {
    fn new() -> Self {
        let clock = HostClock { boot: 1, uptime: 100, wall: START };
        Self { history: FlowHistory::default(), clock, counted_from: START, denies: true }
    }

    fn wait(&mut self, seconds: u64) {
        self.clock.uptime += seconds;
        self.clock.wall += seconds;
    }

    /// A reading 10 s from now.
    fn read(&mut self, flows: impl IntoIterator<Item = Flow>) {
        self.wait(10);
        let until = self.clock.wall;
        let dated = |flow: Flow| Flow { tally: FlowTally { first: until, last: until, ..flow.tally }, ..flow };
        let flows = flows.into_iter().map(dated).collect();
        let from = std::mem::replace(&mut self.counted_from, until);
        self.history
            .record(&KernelCounts { from, until, flows, ..KernelCounts::default() }, self.clock, |_| self.denies);
    }

    /// It comes up with its clock at `wall`, and counts from 5 s later.
    fn reboot(&mut self, wall: u64) {
        self.history = FlowHistory::from_bytes(&self.history.to_bytes().unwrap()).unwrap();
        self.clock = HostClock { boot: self.clock.boot + 1, uptime: 5, wall: wall + 5 };
        self.counted_from = self.clock.wall;
    }

    fn flows(&self) -> Vec<Flow> {
        self.history.flows(self.clock).collect()
    }

    fn find(&self, wanted: &Flow) -> Option<Flow> {
        self.history.flows(self.clock).find(|flow| flow.key == wanted.key)
    }

    fn coverage(&self) -> HistoryCoverage {
        self.history.coverage(self.clock, true)
    }
}

fn private(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(0x0a01_0000 + number)
}

/// They are spread over the internet.
fn public(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(0x2000_0000 + number.wrapping_mul(2_654_435_761) % 0x4000_0000)
}

/// One connection to this host, which was answered.
fn answered(from: impl Into<IpAddr>, port: u16) -> Flow {
    let key = FlowKey {
        direction: FlowDirection::In,
        protocol: Protocol::TCP,
        from: from.into().into(),
        to: "10.0.0.1/32".parse().unwrap(),
        ports: FlowPorts::One(port),
        translated: None,
        allowed: true,
        breadth: FlowBreadth::Single,
    };
    Flow::new(key, FlowTally { count: 1, answered: 1, ..FlowTally::default() })
}

fn unanswered(mut flow: Flow) -> Flow {
    flow.tally.answered = 0;
    flow
}

fn outbound(mut flow: Flow) -> Flow {
    flow.key = FlowKey { direction: FlowDirection::Out, from: flow.key.to, to: flow.key.from, ..flow.key };
    flow
}

fn denied_by(policy: &str, mut flow: Flow) -> Flow {
    let place = RulePlace { tier: "default".into(), policy: policy.into(), is_egress: false, rule: 1 };
    flow.key.allowed = false;
    flow.decision = Some(Decision { outcome: PolicyOutcome::Denied, decider: Decider::Rule(place) }.into());
    unanswered(flow)
}

fn denied(flow: Flow) -> Flow {
    denied_by("db", flow)
}

fn times(count: u64, mut flow: Flow) -> Flow {
    flow.tally.count *= count;
    flow.tally.answered *= count;
    flow
}
