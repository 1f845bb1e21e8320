//! The log on a real disk. The suite `calico` sends it to fluent-bit.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, sync::Arc, time::Instant};

use http::StatusCode;
use ipnet::IpNet;
use serde_json::{Value, json};
use serval_calico::Protocol;
use serval_enrollment::FlowLogging;
use serval_explain::{FlowJudge, HostFacts};
use serval_flows::{
    Decider, Decision, Flow, FlowBreadth, FlowDirection, FlowKey, FlowOwner, FlowPeer, FlowPorts, FlowTally, PeerKind,
    PolicyOutcome, RuleHits, RulePlace,
};
use tempfile::TempDir;

use super::{
    log::{BATCHES_PER_WINDOW, FlowLog, JudgedReading, OWN_FLOWS_WAIT},
    meaning,
    pace::{BatchFate, BatchPace},
    spool::{MAX_SPOOL_BYTES, RecordKind},
    window::MAX_WINDOW_RECORDS,
};
use crate::{config::Failsafes, store::StoreView};

const GATEWAY: ([u8; 4], u16) = ([192, 0, 2, 1], 443);

fn place(tier: &str) -> RulePlace {
    RulePlace { tier: tier.to_owned(), policy: "db".to_owned(), is_egress: false, rule: 2 }
}

fn flow(port: u16, allowed: bool) -> Flow {
    let key = FlowKey {
        direction: FlowDirection::In,
        protocol: Protocol::TCP,
        from: "10.0.0.1/32".parse().unwrap(),
        to: "10.0.0.2/32".parse().unwrap(),
        ports: FlowPorts::One(port),
        translated: None,
        allowed,
        breadth: FlowBreadth::Single,
    };
    Flow::new(key, FlowTally { count: 1, answered: allowed.into(), first: 100, last: 110, was_open: false })
}

fn peer(end: IpNet) -> Option<FlowPeer> {
    let (kind, name) = match end.to_string().as_str() {
        "10.0.0.1/32" => (PeerKind::Pod, "shop/web-0"),
        "10.0.0.2/32" => (PeerKind::Host, "db-1"),
        _ => return None,
    };
    Some(FlowPeer { kind, name: name.to_owned(), labels: [("app".to_owned(), "shop".to_owned())].into() })
}

fn reopen(dir: &Path) -> FlowLog {
    FlowLog::open("db-1", dir.join("logs"), MAX_SPOOL_BYTES)
}

fn logging(label: &str, limit: u64) -> (TempDir, FlowLog) {
    let dir = TempDir::new().unwrap();
    let mut log = FlowLog::open("db-1", dir.path().join("logs"), limit);
    log.follow(FlowLogging::parse(label).unwrap());
    (dir, log)
}

fn add(log: &mut FlowLog, flows: &[Flow], hits: &[RuleHits]) {
    let way = Failsafes { servers: vec![GATEWAY.into()], ..Failsafes::default() };
    log.add(&JudgedReading { from: 100, until: 110, flows, hits, peer: &peer }, &way, Instant::now());
}

/// Ends the interval, and takes out all that can be sent.
fn drain(log: &mut FlowLog, kind: RecordKind) -> Vec<Value> {
    log.end_interval(Instant::now());
    let mut records = Vec::new();
    while let Some(batch) = log.spool.oldest(kind, 200_000) {
        assert!(batch.lines.len() <= 200_000);
        records.extend(batch.lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
        log.spool.finish(&batch);
    }
    records
}

fn ports(log: &mut FlowLog) -> Vec<u64> {
    drain(log, RecordKind::Flows).iter().map(|record| record["dest_port"].as_u64().unwrap()).collect()
}

/// The two records that the manual shows.
fn examples() -> [Value; 2] {
    let page = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/reference/flows.md")).unwrap();
    let mut blocks = page.split_once("\n## Logs\n").unwrap().1.split("```json").skip(1);
    [(); 2].map(|()| serde_json::from_str(blocks.next().unwrap().split("```").next().unwrap()).unwrap())
}

#[test]
fn the_readings_of_an_interval_add_up_to_the_records_that_the_manual_shows() {
    let (_dir, mut log) = logging("All", MAX_SPOOL_BYTES);
    let mut allowed = Flow {
        decision: Some(Arc::new(Decision {
            outcome: PolicyOutcome::Allowed,
            decider: Decider::Rule(place("default")),
        })),
        owner: Some(Arc::new(FlowOwner { unit: Some("postgresql.service".into()), user: Some("postgres".into()) })),
        ..flow(5432, true)
    };
    let hits = |tier, count| RuleHits { place: place(tier), action: "allow".to_owned(), count, is_uncertain: false };
    let hits = [hits("default", 1), hits("unused", 0), hits(serval_calico::ADDED_TIERS[0], 1)];
    let still_open = Flow { tally: FlowTally::default(), ..flow(22, true) };
    for (first, last) in [(1_800_000_000, 1_800_000_010), (1_800_000_020, 1_800_000_030)] {
        allowed.tally = FlowTally { first: last, last, ..allowed.tally };
        let flows = &[allowed.clone(), still_open.clone()];
        let reading = JudgedReading { from: first, until: last, flows, hits: &hits, peer: &peer };
        log.add(&reading, &Failsafes::default(), Instant::now());
    }
    assert!(log.spool.oldest(RecordKind::Flows, 1).is_none(), "an open window may still change");
    assert_eq!(RecordKind::ALL.map(|kind| drain(&mut log, kind)), examples().map(|record| vec![record]));
}

#[test]
fn a_summary_a_translation_and_a_ping_have_no_made_up_fields() {
    let end_of_tier = Decider::EndOfTier { tier: "default".to_owned(), policy: "default.db".to_owned() };
    let decision = Some(Arc::new(Decision { outcome: PolicyOutcome::Denied, decider: end_of_tier }));
    let Flow { key, tally, .. } = flow(80, false);
    let from = "0.0.0.0/0".parse().unwrap();
    let translated = Some(([172, 17, 0, 2], 8080).into());
    let icmp = FlowPorts::Icmp { kind: 8, code: 0 };
    for (key, fields) in [
        (
            FlowKey { from, ports: FlowPorts::Range(1, 999), breadth: FlowBreadth::Flood, ..key },
            json!({"/source_ip": null, "/dest_port": null, "/source_name_aggr": "pub", "/serval/source_net": "0.0.0.0/0",
                "/serval/dest_ports": [1, 999], "/policies/enforced_policies": ["0|default|default.db|deny|-1"]}),
        ),
        (
            FlowKey { direction: FlowDirection::Forward, translated, allowed: true, ..key },
            json!({"/dest_ip": "172.17.0.2", "/dest_port": 8080, "/dest_type": "net", "/dest_name_aggr": "pvt",
                "/reporter": "fwd", "/serval/original_dest_ip": "10.0.0.2", "/serval/original_dest_port": 80,
                "/action": "allow", "/serval/disagrees": true, "/policies/transit_policies/0": "0|default|default.db|deny|-1"}),
        ),
        (
            FlowKey { protocol: Protocol::ICMP, ports: icmp, direction: FlowDirection::Out, ..key },
            json!({"/proto": "icmp", "/dest_port": null, "/reporter": "src", "/serval/icmp_type": 8}),
        ),
        (FlowKey { protocol: Protocol(47), ports: FlowPorts::None, ..key }, json!({"/proto": "47", "/action": "deny"})),
    ] {
        let (_dir, mut log) = logging("All", MAX_SPOOL_BYTES);
        add(&mut log, &[Flow { decision: decision.clone(), ..Flow::new(key, tally) }], &[]);
        let record = drain(&mut log, RecordKind::Flows).remove(0);
        for (path, value) in fields.as_object().unwrap() {
            assert_eq!(record.pointer(path), Some(value), "{path} of {record}");
        }
    }
}

#[test]
fn a_rule_that_only_logs_is_hit_too_and_no_rule_is_hit_by_what_came_before_it() {
    let policy =
        r#"{"selector": "all()", "types": ["ingress"], "inbound_rules": [{"action": "log"}, {"action": "allow"}]}"#;
    let view = StoreView::holding(&[
        ("/calico/v1/host/db-1/endpoint/db-1", r#"{"name": "*"}"#),
        ("/calico/v1/policy/GlobalNetworkPolicy//new", policy),
    ]);
    let judge = FlowJudge::new(&view.cluster(), "db-1", &HostFacts { adds_rules: true, ..HostFacts::default() }, None);
    let mut flows = [flow(80, true), flow(81, false), flow(80, true)];
    let before = Decision { outcome: PolicyOutcome::Denied, decider: Decider::Rule(place("default")) };
    flows[0].decision = Some(judge.decide(&flows[0].key).into());
    flows[1].decision = Some(before.into());
    flows[2] = Flow { tally: FlowTally::default(), ..flows[0].clone() };
    let describe = |hits: RuleHits| format!("{} {} {} {}", hits.place.policy, hits.place.rule, hits.action, hits.count);
    let hits = Vec::from_iter(meaning::rule_hits(&flows, Some(&judge)).into_iter().map(describe));
    assert_eq!(hits, ["db 2 deny 1", "new 1 log 1", "new 2 allow 1"]);
}

#[test]
fn the_setting_picks_the_flows_and_outlives_the_agent_and_turning_it_off_leaves_nothing() {
    let (dir, log) = logging("Denied-60", MAX_SPOOL_BYTES);
    drop(log);
    let mut log = reopen(dir.path());
    assert_eq!(log.setting().to_string(), "Denied-60");
    add(&mut log, &[flow(1, true), flow(2, false)], &[]);
    assert_eq!(ports(&mut log), [2]);

    add(&mut log, &[flow(3, false)], &[]);
    for path in [dir.path().join("logs"), dir.path().join("logs/1.flows")] {
        assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o077, 0);
    }
    log.follow(FlowLogging::default());
    add(&mut log, &[flow(4, false)], &[]);
    assert!(ports(&mut log).is_empty() && !dir.path().join("logs").exists());
}

#[test]
fn sending_alone_causes_no_further_batch_for_an_hour() {
    let (_dir, mut log) = logging("All", MAX_SPOOL_BYTES);
    let own = [GATEWAY.1, 53].map(|port| {
        let Flow { key, tally, .. } = flow(port, true);
        Flow::new(
            FlowKey { direction: FlowDirection::Out, to: IpNet::from(std::net::IpAddr::from(GATEWAY.0)), ..key },
            tally,
        )
    });
    add(&mut log, &own, &[]);
    assert!(ports(&mut log).is_empty());
    add(&mut log, &[flow(80, true)], &[]);
    assert_eq!(ports(&mut log), [80, 53, 443]);
    add(&mut log, &own, &[]);
    log.end_interval(Instant::now() + OWN_FLOWS_WAIT);
    assert_eq!(ports(&mut log), [53, 443]);
}

#[test]
fn an_agent_that_is_killed_loses_no_reading() {
    let (dir, mut log) = logging("All", MAX_SPOOL_BYTES);
    let last = MAX_WINDOW_RECORDS as u16 + 10;
    add(&mut log, &Vec::from_iter((1..last).map(|port| flow(port, true))), &[]);
    add(&mut log, &[flow(last, true)], &[]);
    // It dies with a batch on the wire, and in the middle of a write.
    assert!(log.spool.oldest(RecordKind::Flows, 1).is_some());
    fs::write(dir.path().join("logs/1.flows.unfinished"), "torn").unwrap();

    let mut log = reopen(dir.path());
    assert_eq!(ports(&mut log), Vec::from_iter(1..=u64::from(last)));
    assert_eq!((log.count_losses(0), fs::read_dir(dir.path().join("logs")).unwrap().count()), (0, 1));
}

#[test]
fn a_busy_interval_earns_more_batches() {
    let (_dir, mut log) = logging("All", MAX_SPOOL_BYTES);
    add(&mut log, &Vec::from_iter((0..=MAX_WINDOW_RECORDS as u16).map(|port| flow(port, true))), &[]);
    assert_eq!([(); 2].map(|()| log.end_interval(Instant::now())), [2 * BATCHES_PER_WINDOW, BATCHES_PER_WINDOW]);
}

#[test]
fn beyond_the_bound_the_oldest_records_go_and_are_counted() {
    let (dir, mut log) = logging("All", 3 * 4096);
    for window in 0..5 {
        add(&mut log, &Vec::from_iter((0..100).map(|port| flow(window * 100 + port, true))), &[]);
        log.end_interval(Instant::now());
    }
    assert_eq!(log.count_losses(0), 200);
    fs::write(dir.path().join("logs/3.flows"), "damaged").unwrap();

    let mut log = reopen(dir.path());
    assert_eq!(ports(&mut log), Vec::from_iter((200..300).chain(400..500)));
    log.count_losses(0);
    assert_eq!(log.status().unwrap().lost_records, 201);
}

#[test]
fn a_folder_that_cannot_be_written_stops_no_record() {
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join("logs"), "a file is in the way").unwrap();
    let mut log = reopen(dir.path());
    log.follow(FlowLogging::parse("All").unwrap());
    add(&mut log, &[flow(1, true)], &[]);
    assert_eq!(ports(&mut log), [1]);
}

#[test]
fn a_batch_is_split_until_it_fits_and_only_its_own_fault_gives_it_up() {
    let (_dir, mut log) = logging("All", MAX_SPOOL_BYTES);
    add(&mut log, &Vec::from_iter((0..300).map(|port| flow(port, true))), &[]);
    log.end_interval(Instant::now());
    let whole = log.spool.oldest(RecordKind::Flows, usize::MAX).unwrap();
    let single = log.spool.oldest(RecordKind::Flows, 1).unwrap();
    let fate = |batch, status: u16| BatchPace::default().judge(batch, StatusCode::from_u16(status).ok());
    assert_eq!([fate(&whole, 400), fate(&whole, 422), fate(&single, 413)], [BatchFate::Refused; 3]);
    assert_eq!([0, 302, 401, 403, 404, 408, 429, 503].map(|status| fate(&whole, status)), [BatchFate::Failed; 8]);

    let (mut pace, mut delivered, mut splits) = (BatchPace::default(), String::new(), 0);
    while let Some(batch) = log.spool.oldest(RecordKind::Flows, pace.bytes) {
        let status = if batch.lines.len() > 30_000 { StatusCode::PAYLOAD_TOO_LARGE } else { StatusCode::CREATED };
        if pace.judge(&batch, Some(status)) == BatchFate::Delivered {
            delivered += &batch.lines;
            log.spool.finish(&batch);
        } else {
            splits += 1;
            assert!(splits < 5);
        }
    }
    assert!(splits > 0 && delivered == whole.lines);
}

#[test]
fn the_first_version_of_the_spool_opens() {
    let dir = TempDir::new().unwrap();
    fs::create_dir(dir.path().join("logs")).unwrap();
    for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/logs-1")).unwrap().flatten() {
        fs::copy(file.path(), dir.path().join("logs").join(file.file_name())).unwrap();
    }
    let mut log = reopen(dir.path());
    assert_eq!((log.setting().to_string(), log.status().unwrap().lost_records), ("All-30".to_owned(), 7));
    assert_eq!(drain(&mut log, RecordKind::Rules)[0]["policy"], "default.db");
    assert_eq!(ports(&mut log), [5432]);
}
