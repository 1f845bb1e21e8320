use serval_report::NewlyDenied;

use super::*;

impl Host {
    fn signal(&self) -> String {
        let names = self.history.newly_denied(self.clock).0.into_iter();
        Vec::from_iter(names.map(|(name, flows)| format!("{name} {flows}"))).join(", ")
    }
}

fn judged(outcome: PolicyOutcome, decider: Decider, flow: Flow) -> Flow {
    Flow { decision: Some(Decision { outcome, decider }.into()), ..denied(flow) }
}

#[test]
fn only_what_used_to_succeed_is_a_signal_and_its_cause_is_named() {
    let mut host = Host::new();
    let flow = |port| answered(private(1), port);
    let mut published = flow(5);
    published.key.direction = FlowDirection::Forward;
    published.key.translated = Some("172.17.0.2:80".parse().unwrap());
    let mut one_way = unanswered(outbound(flow(4)));
    one_way.key.protocol = Protocol::UDP;
    host.read([flow(1), flow(2), flow(3), one_way.clone(), published, unanswered(flow(6)), flow(8)]);
    let end_of_tier = Decider::EndOfTier { tier: "default".into(), policy: "db".into() };
    host.read([
        judged(PolicyOutcome::Denied, end_of_tier, flow(1)),
        judged(PolicyOutcome::Denied, Decider::EndOfProfiles, flow(2)),
        judged(PolicyOutcome::Allowed, Decider::Failsafe, flow(3)),
        judged(PolicyOutcome::Denied, Decider::Other(Decider::CLOSED_FORWARDING.into()), flow(8)),
        denied(one_way),
        denied(flow(5)),
        denied_by("never-answered", flow(6)),
        denied_by("never-seen", flow(7)),
    ]);
    assert_eq!(host.signal(), "(forwarding) 1, (other firewall) 1, (profiles) 1, db 3");
}

#[test]
fn it_ends_with_a_new_success_or_with_quiet_and_can_come_again() {
    let mut host = Host::new();
    let flow = answered(private(1), 5432);
    let mut after = |pause, denies, flows: &[&Flow]| {
        host.wait(pause);
        host.denies = denies;
        host.read(flows.iter().copied().cloned());
        host.signal() == "db 1"
    };
    let (denial, still_open) = (denied(flow.clone()), times(0, flow.clone()));
    assert!(after(0, true, &[&flow, &denial]), "the change came within the reading");
    assert!(after(0, true, &[&still_open, &denial]));
    assert!(!after(0, false, &[&flow, &denial]), "so did its repair");
    assert!(after(DAY, true, &[&flow, &denial]));
    assert!(after(280, true, &[]));
    assert!(!after(0, true, &[]));
}

#[test]
fn letting_a_client_in_is_no_signal() {
    let mut host = Host::new();
    let flow = answered(private(1), 5432);
    host.read([denied(flow.clone())]);
    host.denies = false;
    for pause in [0, DAY] {
        host.wait(pause);
        host.read([denied(flow.clone()), flow.clone()]);
        assert_eq!(host.signal(), "");
    }
    host.read([judged(PolicyOutcome::Allowed, Decider::Failsafe, flow)]);
    assert_eq!(host.signal(), "(other firewall) 1");
}

#[test]
fn a_denial_that_goes_on_is_taken_to_be_meant_even_across_a_reboot() {
    let mut host = Host::new();
    host.read([answered(private(1), 5432)]);
    for minute in 0..70 {
        host.read([denied(answered(private(1), 5432))]);
        assert_eq!(host.signal().is_empty(), minute >= 60, "{minute}");
        host.wait(50);
    }
    host.reboot(host.clock.wall + DAY);
    host.read([denied(answered(private(1), 5432))]);
    assert_eq!(host.signal(), "");
}

#[test]
fn a_host_that_scans_signals_only_the_loss_of_its_regular_traffic() {
    let mut host = Host::new();
    let to = |port| outbound(answered(private(1), port));
    host.read((100..200).map(|port| unanswered(to(port))).chain([to(22), times(50, to(9100))]));
    host.read((100..200).chain([22]).map(|port| denied_by("scan", to(port))).chain([denied_by("regular", to(9100))]));
    assert_eq!(host.signal(), "regular 1");
}

#[test]
fn scanners_passers_by_and_banned_clients_page_nobody() {
    let mut host = Host::new();
    for _night in 0..5 {
        let closed = (100..200).flat_map(|port| [1, 2].map(|source| unanswered(answered(private(source), port))));
        host.read(closed.chain([answered(private(1), 22), times(50, answered(private(2), 22))]));
    }
    host.read([answered(public(1), 22), times(3, answered(public(2), 22)), times(9, answered(public(3), 22))]);
    let mut late_answer = answered(public(1), 22);
    late_answer.tally.count = 0;
    host.read([late_answer]);
    host.read([
        denied_by("scanner", answered(private(1), 22)),
        denied_by("scanning-client", answered(private(2), 22)),
        denied_by("passer-by", answered(public(1), 22)),
        denied_by("partner", answered(public(2), 22)),
        judged(PolicyOutcome::Allowed, Decider::Failsafe, answered(public(3), 22)),
    ]);
    assert_eq!(host.signal(), "partner 1, scanning-client 1");
}

#[test]
fn closing_a_port_to_merged_public_clients_is_one_event() {
    let mut host = Host::new();
    let clients = |numbers: std::ops::Range<u32>| numbers.map(|client| answered(public(client), 443));
    host.read(clients(0..17_000));
    host.read(clients(0..20).map(denied).chain(clients(20..21)));
    assert_eq!(host.signal(), "", "the port is still open to others");
    host.read(clients(100..120).map(denied));
    assert_eq!(host.signal(), "db 20");
    host.wait(DAY);
    host.read(clients(200..220).map(denied));
    assert_eq!(host.signal(), "");
}

#[test]
fn the_signal_has_few_and_short_names() {
    let mut host = Host::new();
    host.read((0..10).map(|port| answered(private(1), port)));
    host.read((0..10).map(|port| denied_by(&format!("{port}\"\n{}", "x".repeat(500)), answered(private(1), port))));
    let signal = host.history.newly_denied(host.clock).0;
    assert_eq!((signal.len(), signal[NewlyDenied::OTHERS]), (5, 6));
    assert_eq!(signal[&format!("0{}", "x".repeat(NewlyDenied::MAX_NAME_BYTES - 1))], 1);
}
