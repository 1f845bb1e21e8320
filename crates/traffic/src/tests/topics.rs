use PolicyOutcome::{Allowed, Denied, Unknown};

use super::*;

#[test]
fn staged_changes_tell_what_is_in_use_from_what_led_nowhere() {
    let mut site = TestFleet::new(&[("db", 1)]);
    assert_says(&site.text("--staged"), "The staged policies would change nothing for any recorded connection.");
    let mut nothing =
        view_with("--staged", FlowLookups { has_nothing_staged: true, ..FlowLookups::default() }).unwrap();
    assert!(site.survey(&mut nothing, false).output.starts_with("No policy is staged"));

    let inward = ["192.0.2.7", "db-1"];
    let refused = site.report("db-1", inward, 81, 1);
    (refused.tally.answered, refused.staged) = (0, rule(Denied, "next", 2));
    site.report("db-1", inward, 82, 1).staged = rule(Allowed, "next", 1);
    let denied = site.report("db-1", inward, 83, 1);
    deny(denied);
    denied.staged = rule(Allowed, "next", 1);
    let scan = site.report("db-1", inward, 1, 900);
    (scan.key.breadth, scan.tally.answered, scan.staged) =
        (serval_flows::FlowBreadth::Scan, 0, rule(Unknown, "next", 3));
    assert_says(&site.text("--staged"), "would cut no recorded connection that was in use.");

    site.report("db-1", inward, 84, 1).staged = rule(Unknown, "next", 3);
    site.report("db-1", inward, 9100, 5).staged = rule(Denied, "next", 2);
    let syslog = site.report("db-1", ["db-1", "192.0.2.9"], 514, 2);
    (syslog.key.protocol, syslog.tally.answered, syslog.staged) = (Protocol::UDP, 0, rule(Denied, "next", 4));
    let expected = [
        "192.0.2.7 db-1 TCP 9100 would cut 5 5s next, rule 2",
        "db-1 192.0.2.9 UDP 514 would cut 2 5s next, rule 4",
        "192.0.2.7 db-1 TCP 84 cannot tell 1 5s unknown: next, rule 3",
        "192.0.2.7 db-1 TCP 83 would allow 1 5s next, rule 1",
        "192.0.2.7 db-1 TCP 81 would deny 1 5s next, rule 2",
    ];
    assert_eq!(rows(&site.text("--staged")), expected);
    assert_says(&site.text("--staged"), "would cut connections that were in use.");
    assert_eq!(site.json("--staged")["flows"][3]["change"], "would cut");

    let mut part = TestFleet::new(&[("db", 2)]);
    part.fleet[1].1 = false;
    part.answers.remove("db-2");
    assert_says(&part.text("--staged"), "on hosts that were not asked was not judged.");
}

#[test]
fn a_rule_is_unused_only_if_no_host_has_a_hit_or_a_doubt() {
    let mut site = TestFleet::new(&[("db", 4)]);
    site.fleet[3].1 = false;
    site.answers.remove("db-4");
    site.coverage("db-2").since = Some(NOW - 30 * DAY);
    site.coverage("db-3").since = None;
    let hits = [
        ("db-1", 1, 0),
        ("db-2", 1, 0),
        ("db-1", 2, 0),
        ("db-2", 2, 7),
        ("db-1", 3, 0),
        ("db-2", 3, 0),
        ("db-3", 4, 0),
    ];
    for (host, rule, count) in hits {
        let place = RulePlace { tier: "default".into(), policy: "db".into(), is_egress: false, rule };
        let is_uncertain = (host, rule) == ("db-1", 3);
        site.answer(host).rules.push(RuleHits { place, action: "allow".into(), count, is_uncertain });
    }
    let text = site.text("--unused-rules");
    assert_eq!(rows(&text), ["default db ingress 1 allow 2 3d to 30d"]);
    for words in
        ["Of 4 rules, 1 matched no", "For 2 rules, that cannot be told", "1 host more, which may use these rules"]
    {
        assert_says(&text, words);
    }
    let json = site.json("--unused-rules");
    assert_eq!([&json["unusedRules"][0]["rule"], &json["uncertainRules"][0]["rule"]], [1, 3]);
}

#[test]
fn json_says_when_rules_found_no_room() {
    let mut site = TestFleet::new(&[("db", 1)]);
    assert_eq!(site.json("--unused-rules")["notes"], serde_json::json!([]));
    let place = |rule| RulePlace { tier: String::new(), policy: String::new(), is_egress: false, rule };
    let hits = |rule| RuleHits { place: place(rule), action: String::new(), count: 1, is_uncertain: false };
    site.answer("db-1").rules.extend((0..=crate::fold::MAX_ROWS as u32).map(hits));
    assert!(site.survey(&mut view("--unused-rules --json"), false).output.contains("Only the first 100,000 rules"));
}

#[test]
fn the_listening_ports_of_many_hosts_are_grouped() {
    let mut site = TestFleet::new(&[("web", 11)]);
    for (host, answer) in &mut site.answers {
        let port =
            |address, port| ListeningPort { protocol: Protocol::TCP, address, port, owner: unit("nginx.service") };
        answer.listening = vec![port([0; 4].into(), 443), port(site.addresses[host].addr(), 80)];
    }
    let expected = ["role=web (11) TCP 80 its own nginx.service", "role=web (11) TCP 443 0.0.0.0 nginx.service"];
    assert_eq!(rows(&site.text("--listening")), expected);
    assert_eq!(rows(&site.text("--listening --all"))[0], "web-1 TCP 80 10.0.0.1 nginx.service");
    assert_eq!(site.json("--listening")["listening"].as_array().unwrap().len(), 22);
}

#[test]
fn following_prints_each_reading_once_even_if_a_clock_goes_back() {
    let mut site = TestFleet::new(&[("db", 1), ("web", 1)]);
    site.fail("web-1", "it is not connected");
    let (mut text, mut json) = (view("--follow"), view("--follow --json"));
    let mut round = |port: u16, time: u64| {
        site.report("db-1", ["web-1", "db-1"], port, 1).tally.last = time;
        site.coverage("db-1").now = time;
        let lines = site.survey(&mut json, false).output;
        let ports =
            Vec::from_iter(lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["port"].clone()));
        assert_eq!(ports, [port]);
        let printout = site.survey(&mut text, false);
        (squeezed(&printout.output), printout.remarks)
    };
    let (first, remarks) = round(1, NOW);
    assert_eq!(first, ["UTC FROM TO PORT OUTCOME COUNT RULE", "08:00:00 web-1 db-1 TCP 1 answered 1 db, rule 1"]);
    assert_eq!(remarks, "No answer from web-1: it is not connected.\n");
    assert_eq!(round(2, NOW - 3600), (vec!["07:00:00 web-1 db-1 TCP 2 answered 1 db, rule 1".into()], String::new()));
    assert!(round(3, NOW + 9).1.starts_with("Over a minute lay between two answers from db-1"));
}

#[test]
fn following_says_a_fault_once_and_repeats_no_flow_after_it() {
    let mut site = TestFleet::new(&[("db", 1)]);
    site.report("db-1", ["192.0.2.7", "db-1"], 22, 1);
    let reboot = (NOW - DAY, NOW - DAY + 90);
    site.coverage("db-1").gaps = vec![reboot];
    let mut view = view("--follow");
    let mut round = |site: &TestFleet| {
        let FlowPrintout { output, remarks, .. } = site.survey(&mut view, false);
        (output.lines().count(), remarks)
    };
    assert_eq!(round(&site), (2, String::new()));

    let mut failing = site.clone();
    failing.answer("db-1").flows.clear();
    failing.coverage("db-1").problem = Some("it does not count".into());
    for (now, said) in [(NOW + 2, "Flows may be missing on db-1: it does not count.\n"), (NOW + 4, "")] {
        (failing.coverage("db-1").now, failing.coverage("db-1").gaps) = (now, vec![reboot, (NOW, now)]);
        assert_eq!(round(&failing), (0, said.to_owned()));
    }
    assert_eq!(round(&site), (0, "Every host answers and counts again.\n".to_owned()));
}
