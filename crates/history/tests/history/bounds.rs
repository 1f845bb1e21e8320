use serval_flows::FlowOwner;
use serval_history::{MAX_TEXT_BYTES, RecentReadings};

use super::*;

fn total(flows: &[Flow]) -> u64 {
    flows.iter().map(|flow| flow.tally.count).sum()
}

fn with_breadth(host: &Host, breadth: FlowBreadth) -> Vec<Flow> {
    host.flows().into_iter().filter(|flow| flow.key.breadth == breadth).collect()
}

#[test]
fn a_thousand_ports_and_ten_thousand_clients_stay_one_by_one_whatever_their_outcome() {
    for outcome in [|flow| flow, unanswered, denied] {
        let mut host = Host::new();
        for _ in 0..2 {
            let ports = (40_000..41_000).map(|port| answered(public(1), port));
            host.read(ports.chain((0..10_000).map(|client| answered(private(client), 5432))).map(outcome));
        }
        let flows = with_breadth(&host, FlowBreadth::Single);
        assert_eq!(flows.len(), 11_000);
        assert!(flows.iter().all(|flow| flow.tally.count == 2));
    }
}

#[test]
fn public_clients_and_ephemeral_ports_are_merged_before_private_clients() {
    let mut host = Host::new();
    host.read((0..10_000).map(|client| answered(private(client), 5432)));
    host.read((0..5).map(|partner| answered(public(partner), 22)));
    host.read((0..7000).map(|client| answered(public(client), 443)));
    host.read((40_000..47_000).map(|port| answered(private(1), port)));
    assert_eq!(with_breadth(&host, FlowBreadth::Single).len(), 10_005);
    let merged = with_breadth(&host, FlowBreadth::Merged);
    let merged = Vec::from_iter(merged.iter().map(|it| (it.key.from.to_string(), it.key.ports, it.tally.answered)));
    let ephemeral = FlowPorts::Range(40_000, 46_999);
    assert_eq!(merged, [("0.0.0.0/1".into(), FlowPorts::One(443), 7000), ("10.1.0.1/32".into(), ephemeral, 7000)]);
}

#[test]
fn too_many_private_clients_keep_their_subnets_and_the_regulars_their_addresses() {
    let mut host = Host::new();
    let regular = times(2, answered(private(7), 53));
    host.read([regular.clone()]);
    host.read((100..20_000).map(|client| answered(private(client), 53)));
    assert_eq!(host.find(&regular).unwrap().tally.count, 2);
    assert!(with_breadth(&host, FlowBreadth::Merged).iter().all(|flow| flow.key.from.prefix_len() >= 24));
    assert_eq!((total(&host.flows()), host.coverage().lost), (19_902, 0));
}

#[test]
fn a_scan_and_a_flood_become_summaries_and_neither_evict_history_nor_hide_a_denial() {
    let mut host = Host::new();
    let real = [answered(private(1), 443), unanswered(outbound(answered(private(2), 514)))];
    host.read(real.clone());
    // One used to succeed, one is of a known peer at the flooded port, and one is a stranger's.
    let denials = [answered(private(1), 443), answered(private(1), 25), answered(public(0), 8080)].map(denied);
    let scan = (1..=14_000).map(|port| unanswered(answered(private(9), port)));
    let floods = (100..13_100).flat_map(|source| [public(source), private(source)]).map(|it| denied(answered(it, 25)));
    host.read(denials.iter().cloned().chain(scan).chain(floods));

    assert!(real.iter().chain(&denials).all(|flow| host.find(flow).is_some_and(|it| it.tally.count == 1)));
    let scans = with_breadth(&host, FlowBreadth::Scan);
    assert_eq!((scans[0].key.ports, total(&scans)), (FlowPorts::Range(1, 14_000), 14_000));
    assert_eq!(total(&with_breadth(&host, FlowBreadth::Flood)), 26_000);
    assert!(host.flows().len() < 1000 && host.coverage().lost == 0);
}

#[test]
fn a_month_of_the_internets_background_stays_in_its_budget() {
    let mut host = Host::new();
    let monthly = answered(private(1), 873);
    host.read([monthly.clone()]);
    for day in 0..30 {
        host.wait(DAY);
        let probes = Vec::from_iter((day * 400..(day + 1) * 400).map(|n| denied(answered(public(n), n as u16))));
        host.read(probes.clone());
        assert!(host.find(&probes[0]).is_some() && host.history.flow_count() <= 4097);
    }
    assert!(host.find(&monthly).is_some());
    assert_eq!((total(&host.flows()), host.coverage().lost), (12_001, 0));
}

#[test]
fn what_cannot_be_merged_is_evicted_oldest_first_and_counted_as_lost() {
    let mut host = Host::new();
    let unrelated = |number: u32| answered(private(number), number as u16);
    host.read((0..10_000).map(unrelated));
    host.read((10_000..17_000).map(unrelated));
    let (flows, coverage) = (host.flows(), host.coverage());
    assert!(flows.len() <= 16_384 && host.find(&unrelated(10_000)).is_some());
    assert_eq!((total(&flows) + coverage.lost, coverage.last_loss), (17_000, Some(host.clock.wall)));
}

#[test]
fn long_text_is_cut_between_characters() {
    let mut host = Host::new();
    let long = "€".repeat(1000);
    let owner = FlowOwner { unit: Some(long.clone()), user: None };
    host.read([Flow { owner: Some(owner.into()), ..denied_by(&long, answered(private(1), 1)) }]);
    let cut = "€".repeat(MAX_TEXT_BYTES / 3);
    let flow = host.flows().remove(0);
    assert_eq!(flow.owner.unwrap().unit, Some(cut.clone()));
    assert_eq!(flow.decision, denied_by(&cut, answered(private(1), 1)).decision);
}

#[test]
fn recent_readings_last_a_minute_and_the_oldest_make_room() {
    let (mut host, mut recent) = (Host::new(), RecentReadings::default());
    let mut read = |host: &mut Host, flows: u32| {
        host.wait(25);
        recent.add((0..flows).map(|client| answered(private(client), 80)).collect(), host.clock);
        let mut readings = Vec::from_iter(recent.flows(host.clock).map(|flow| flow.tally.last - START));
        readings.dedup();
        readings
    };
    let seen = [1, 1, 1, 1, 16_383].map(|flows| read(&mut host, flows));
    assert_eq!(seen[3..], [vec![50, 75, 100], vec![100, 125]]);
}
