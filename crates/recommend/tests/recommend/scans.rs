//! What never becomes a rule.

use serval_flows::*;

use crate::fleet::*;

const DB: &str = "10.0.0.1";
const MONITOR: &str = "10.0.0.2";
const STRANGER: &str = "10.9.9.9";

fn two() -> Fleet {
    Fleet::of(&[("db-1", "role=db"), ("mon-1", "role=mon")])
}

fn on_day(day: u64, flow: Flow) -> Flow {
    with(flow, |flow| (flow.tally.first, flow.tally.last) = (START + day * DAY, START + day * DAY))
}

#[test]
fn refused_and_denied_attempts_are_only_listed() {
    let mut fleet = two();
    fleet.see(unanswered(tcp(MONITOR, DB, 8080, 5000)));
    fleet.see(unanswered(udp(tcp(MONITOR, DB, 161, 5000))));
    fleet.claim("db-1", with(unanswered(udp(tcp(STRANGER, DB, 137, 1))), |stray| stray.tally.was_open = true));
    fleet.see(with(tcp(MONITOR, DB, 25, 2), |flow| flow.key.allowed = false));
    fleet.see(with(tcp("0.0.0.0/0", DB, 443, 90_000), |flow| flow.key.breadth = FlowBreadth::Flood));
    assert!(fleet.rules("db").is_empty() && fleet.rules("mon").is_empty());
    assert_has(&fleet.comments(), "refused or unanswered: TCP 8080 to db-1, UDP 161 to db-1.");
    assert_has(&fleet.comments(), "denied: TCP 25 from mon-1.");
}

#[test]
fn a_scan_earns_nothing_at_either_end_and_the_scanners_real_traffic_stays() {
    for is_summarized in [false, true] {
        let mut fleet = two();
        for scanner in [MONITOR, STRANGER] {
            match is_summarized {
                true => fleet.see(with(unanswered(tcp(scanner, DB, 0, 4000)), |scan| {
                    (scan.key.ports, scan.key.breadth) = (FlowPorts::Range(1, 4000), FlowBreadth::Scan);
                })),
                false => (1..30).for_each(|port| fleet.see(unanswered(tcp(scanner, DB, port, 1)))),
            }
            fleet.see(tcp(scanner, DB, 5432, 2));
            fleet.see(unanswered(udp(tcp(scanner, DB, 500, 1))));
        }
        fleet.watched = 30 * DAY;
        fleet.see(with(tcp(MONITOR, DB, 9100, 6), |checks| checks.tally.last += DAY));
        fleet.see(with(tcp(MONITOR, DB, 9250, 1), |pool| pool.tally.last += 120));
        fleet.see(with(tcp(MONITOR, DB, 9200, 1), |pool| pool.tally.was_open = true));
        fleet
            .see(with(tcp(MONITOR, DB, 9300, 1), |job| (job.tally.first, job.tally.last) = (START + DAY, START + DAY)));
        fleet.see(udp(tcp(MONITOR, "10.9.0.123", 123, 1)));
        assert_eq!(fleet.rules("db"), ["in TCP role == 'mon' > 9100,9200,9250,9300"]);
        assert_eq!(fleet.rules("mon"), ["out TCP > role == 'db' 9100,9200,9250,9300", "out UDP > 10.9.0.123/32 123"]);
        assert_has(&fleet.comments(), "open ports: TCP 5432 from 10.9.9.9, TCP 5432 from mon-1.");
    }
}

#[test]
fn a_nightly_scan_is_still_a_scan_and_checks_of_dead_ports_are_none() {
    let all_month = |flow| with(flow, |flow| flow.tally.last += 30 * DAY);
    let mut fleet = Fleet { watched: 30 * DAY, ..two() };
    for port in 1..20 {
        fleet.see(all_month(unanswered(tcp(STRANGER, DB, port, 30))));
        fleet.see(all_month(unanswered(tcp(MONITOR, DB, port, 40_000))));
    }
    fleet.see(all_month(tcp(STRANGER, DB, 5432, 90)));
    fleet.see(tcp(MONITOR, DB, 873, 1));
    assert_eq!(fleet.rules("db"), ["in TCP role == 'mon' > 873"]);
}

#[test]
fn a_sweep_of_one_port_shows_only_across_the_fleet() {
    let names = Vec::from_iter((0..10).map(|number| format!("web-{number}")));
    let webs = names.iter().map(|name| (&**name, "role=web"));
    let mut fleet = Fleet::of(&Vec::from_iter([("db-1", "role=db"), ("mon-1", "role=mon")].into_iter().chain(webs)));
    for sweeper in [MONITOR, STRANGER] {
        (3..13).for_each(|last| fleet.see(unanswered(tcp(sweeper, &format!("10.0.0.{last}"), 5432, 1))));
        fleet.see(tcp(sweeper, DB, 5432, 1));
    }
    fleet.watched = 9 * DAY;
    fleet.see(on_day(8, unanswered(tcp(STRANGER, "10.0.0.3", 80, 1))));
    fleet.see(tcp(MONITOR, DB, 873, 1));
    fleet.see(tcp("10.0.0.3", DB, 5432, 1));
    assert_eq!(fleet.rules("db"), ["in TCP role == 'mon' > 873", "in TCP role == 'web' > 5432"]);
    assert_eq!(fleet.rules("mon"), ["out TCP > role == 'db' 873"]);
}

#[test]
fn a_mistake_on_another_day_neither_hides_a_scan_nor_stretches_it() {
    for ports in [100, 1000] {
        let mut fleet = Fleet { watched: 30 * DAY, ..two() };
        fleet.see(unanswered(tcp(MONITOR, DB, 8080, 1)));
        fleet.see(on_day(7, tcp(MONITOR, DB, 8730, 1)));
        (1..ports).for_each(|port| fleet.see(on_day(20, unanswered(tcp(MONITOR, DB, port, 1)))));
        fleet.see(on_day(20, tcp(MONITOR, DB, 5432, 1)));
        assert_eq!(fleet.rules("db"), ["in TCP role == 'mon' > 8730"]);
    }
}

#[test]
fn a_scanner_that_examines_an_open_port_loses_its_rule_once_it_has_left() {
    for days in [0, 20] {
        let mut fleet = Fleet { watched: days * DAY + 60, ..two() };
        let repeated = |flow| with(flow, |flow| flow.tally.last += days * DAY);
        (1..30).for_each(|port| fleet.see(repeated(unanswered(tcp(STRANGER, DB, port, 1 + days)))));
        fleet.see(repeated(tcp(STRANGER, DB, 5432, 5000)));
        assert_has(&fleet.comments(), "REVIEW: a source has also made a scan");
        fleet.watched += DAY / 8;
        assert!(fleet.rules("db").is_empty());
    }
}

#[test]
fn dead_servers_and_streams_that_need_no_answer_are_no_scan() {
    let mut fleet = two();
    for number in 0..30 {
        let mail = tcp(DB, &format!("20.0.{number}.1"), 25, 1);
        fleet.see(if number < 10 { unanswered(mail) } else { mail });
    }
    let stream = |port| with(unanswered(udp(tcp(MONITOR, "10.9.0.14", port, 1))), |flow| flow.tally.last += 60);
    (510..520).for_each(|port| fleet.see(stream(port)));
    assert_eq!(fleet.rules("db"), ["out TCP > 25"]);
    assert_eq!(fleet.rules("mon"), ["out UDP > 10.9.0.14/32 510:519"]);
}

#[test]
fn a_rule_for_what_has_been_denied_since_says_so() {
    let mut fleet = Fleet { watched: DAY, ..two() };
    fleet.see(tcp(STRANGER, DB, 5432, 9));
    assert!(!fleet.comments().contains("REVIEW"));
    fleet.see(on_day(1, with(unanswered(tcp(STRANGER, DB, 5432, 9)), |flow| flow.key.allowed = false)));
    assert_has(&fleet.comments(), "REVIEW: some of these connections have been denied since");
}
