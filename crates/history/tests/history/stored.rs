use serval_flows::{FlowOwner, ListeningPort};
use serval_history::UnreadableHistory;

use super::*;

/// It has every kind of value that the format has.
fn varied() -> Host {
    let mut host = Host::new();
    host.history = FlowHistory::replacing("the one before was damaged".into());
    let owner = Some(FlowOwner { unit: Some("db.service".into()), user: Some("postgres".into()) }.into());
    let deciders = [
        Decider::EndOfTier { tier: "default".into(), policy: "web".into() },
        Decider::Profile { name: "open".into(), rule: 2 },
        Decider::EndOfProfiles,
        Decider::Failsafe,
        Decider::Unfiltered,
        Decider::Other("why".into()),
    ];
    host.read(deciders.into_iter().enumerate().map(|(at, decider)| {
        let mut flow = answered(private(at as u32), 5432);
        let ports = [flow.key.ports, FlowPorts::None, FlowPorts::Range(1, 9), FlowPorts::Icmp { kind: 8, code: 0 }];
        flow.key.ports = ports[at % 4];
        flow.key.breadth = [FlowBreadth::Single, FlowBreadth::Merged, FlowBreadth::Scan, FlowBreadth::Flood][at % 4];
        flow.key.direction = [FlowDirection::In, FlowDirection::Out, FlowDirection::Forward][at % 3];
        flow.key.translated = (at == 5).then(|| "[2001:db8::1]:80".parse().unwrap());
        let outcome = [PolicyOutcome::Allowed, PolicyOutcome::Unknown][at % 2];
        Flow { owner: owner.clone(), decision: Some(Decision { outcome, decider }.into()), ..flow }
    }));
    host.reboot(START + 100);
    host.read([denied(answered(private(0), 5432))]);
    let listening = vec![ListeningPort { protocol: Protocol::UDP, address: private(0).into(), port: 53, owner }];
    let (from, until) = (host.clock.wall, host.clock.wall);
    host.history
        .record(&KernelCounts { from, until, listening, uncounted: 7, flows: Vec::new() }, host.clock, |_| true);
    host
}

/// The file is never written again. A new version of the format gets one of its own.
#[test]
fn version_1_still_opens_and_so_does_what_is_written_today() {
    let Host { history, clock, .. } = varied();
    let content = |it: &FlowHistory| {
        (Vec::from_iter(it.flows(clock)), it.coverage(clock, true), it.listening().to_vec(), it.newly_denied(clock))
    };
    let (flows, coverage, listening, signal) = content(&history);
    assert_eq!((flows.len(), coverage.lost, coverage.gaps.len(), listening.len(), signal.0.len()), (7, 7, 1, 1, 1));
    for bytes in [&include_bytes!("../data/version-1")[..], &history.to_bytes().unwrap()] {
        assert_eq!(content(&FlowHistory::from_bytes(bytes).unwrap()), content(&history));
    }
}

#[test]
fn a_file_that_is_cut_changed_or_of_a_later_version_is_refused() {
    let Host { history, clock, .. } = varied();
    let bytes = history.to_bytes().unwrap();
    assert!((0..bytes.len()).all(|end| FlowHistory::from_bytes(&bytes[..end]).is_err()));
    for at in 0..bytes.len() {
        let mut changed = bytes.clone();
        changed[at] ^= 3;
        match FlowHistory::from_bytes(&changed) {
            // A few bits of a frame mean nothing.
            Ok(read) => assert!(read.flows(clock).eq(history.flows(clock))),
            Err(error) => assert_eq!(error == UnreadableHistory::Version(2), at == "serval flows\n".len()),
        }
    }
}
