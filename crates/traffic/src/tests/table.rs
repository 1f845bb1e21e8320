use super::*;

#[test]
fn a_connection_is_one_line_whichever_hosts_report_it() {
    let mut site = TestFleet::new(&[("db", 1), ("router", 1), ("web", 1)]);
    let ends = ["web-1", "db-1"];
    site.report("web-1", ends, 5432, 10).owner = unit("shop.service");
    site.report("router-1", ends, 5432, 10);
    site.report("db-1", ends, 5432, 10).owner = unit("postgresql.service");
    // The receiver counts each retry of what it denies.
    site.report("web-1", ends, 6379, 2).tally.answered = 0;
    deny(site.report("db-1", ends, 6379, 6));
    site.report("web-1", ends, 81, 3).tally.answered = 0;
    site.report("db-1", ends, 81, 3).tally.answered = 0;
    // It worked seven times, and was then denied.
    site.report("web-1", ends, 9000, 10).tally.answered = 7;
    site.report("db-1", ends, 9000, 7);
    deny(site.report("db-1", ends, 9000, 9));
    // These never arrived.
    site.report("web-1", ends, 82, 4).tally.answered = 0;
    deny(site.report("web-1", ends, 83, 5));
    site.report("web-1", ends, 84, 1).tally.answered = 0;
    deny(site.report("router-1", ends, 84, 3));
    // Another firewall drops this.
    site.report("db-1", ["192.0.2.7", "db-1"], 9100, 8).key.allowed = false;
    let expected = [
        "FROM TO PORT OUTCOME COUNT LAST RULE UNITS",
        "web-1 db-1 TCP 81 refused 3 5s db, rule 1 -",
        "web-1 db-1 TCP 82 no answer 4 5s web, rule 1 -",
        "web-1 db-1 TCP 83 denied 5 5s egress: end of tier default -",
        "web-1 db-1 TCP 84 denied 3 5s end of tier default at router-1 -",
        "web-1 db-1 TCP 5432 answered 10 5s db, rule 1 shop → postgresql",
        "web-1 db-1 TCP 6379 denied 6 5s end of tier default -",
        "web-1 db-1 TCP 9000 answered 7 5s db, rule 1 -",
        "web-1 db-1 TCP 9000 denied 9 5s end of tier default -",
        "192.0.2.7 db-1 TCP 9100 denied ! 8 5s policy allows: db, rule 1 -",
        "",
        "A ! means that the kernel did otherwise than policy says. Another firewall usually did it.",
        "3 hosts answered, and have counted for 3d.",
    ];
    assert_eq!(site.text(""), expected);
}

#[test]
fn groups_count_each_connection_once_although_only_some_of_their_hosts_are_asked() {
    let mut site = TestFleet::new(&[("db", 2), ("web", 2)]);
    for (host, is_asked) in site.fleet.iter_mut().filter(|(host, _)| host.name.ends_with('2')) {
        *is_asked = false;
        site.answers.remove(&host.name);
    }
    for ends in [["web-1", "db-1"], ["web-1", "db-2"], ["web-2", "db-1"]] {
        site.connect(ends, 5432, 5);
    }
    for (kind, name) in [(PeerKind::Pod, "shop/api-1"), (PeerKind::Pod, "shop/api-2"), (PeerKind::NetworkSet, "office")]
    {
        site.peer(kind, name, ("app", "api"));
        site.connect([name, "db-1"], 5432, 1);
    }
    let expected = [
        "role=web (2) role=db (2) TCP 5432 answered 15 5s db, rule 1 +",
        "shop/app=api (2) role=db (1) TCP 5432 answered 2 5s db, rule 1",
        "set office role=db (1) TCP 5432 answered 1 5s db, rule 1",
    ];
    assert_eq!(rows(&site.text("--group-by role")), expected);
    assert_eq!(site.json("--group-by role")["groups"][0]["count"], 15);
    assert_says(&site.text("--group-by rol"), "No host has the label rol.");
}

#[test]
fn a_scan_is_one_line_and_hides_no_denial_of_what_was_in_use() {
    let mut site = TestFleet::new(&[("db", 2), ("web", 1)]);
    for host in ["db-1", "db-2"] {
        // The last few are on a page of their own.
        for port in 1..=1003 {
            site.report("web-1", ["web-1", host], port, 1).tally.answered = 0;
            deny(site.report(host, ["web-1", host], port, if (host, port) == ("db-1", 700) { 500 } else { 1 }));
        }
    }
    site.report("db-2", ["web-1", "db-2"], 1, 1);
    site.answer("db-2").flows.rotate_right(1);
    let text = site.text("");
    let scans = Vec::from_iter(rows(&text).into_iter().filter(|row| row.contains("scan")));
    assert!(matches!(scans[..], [scan] if scan.starts_with("web-1 2 targets scan TCP 1-1003 ")), "{text:#?}");
    assert_says(&text, "web-1 db-1 TCP 700 denied 500");
    assert_says(&text, "web-1 db-2 TCP 1 denied 1");
    assert_eq!(rows(&text).len(), 4, "{text:#?}");
    assert_eq!(rows(&site.text("--all")).len(), 2007);
}

#[test]
fn a_scan_has_all_of_its_targets_whoever_saw_each() {
    let mut site = TestFleet::new(&[("db", 1), ("router", 1)]);
    for port in 1..=20 {
        site.report("router-1", ["192.0.2.7", "db-1"], port, 1).tally.answered = 0;
        deny(site.report("db-1", ["192.0.2.7", "db-1"], port, 1));
        deny(site.report("router-1", ["192.0.2.7", "172.17.0.2"], port, 2));
    }
    assert_says(&site.text(""), "192.0.2.7 2 targets scan TCP 1-20 denied 60 ");
}

#[test]
fn a_flow_between_others_names_the_host_that_claims_it() {
    let mut site = TestFleet::new(&[("db", 1), ("router", 1), ("web", 1)]);
    site.report("router-1", ["web-1", "db-1"], 22, 1).decision = None;
    assert_eq!(rows(&site.text("")), ["web-1 db-1 TCP 22 answered 1 5s at router-1"]);
}

#[test]
fn a_fleet_is_grouped_by_role_and_a_crowd_of_addresses_is_joined() {
    let mut site = TestFleet::new(&[("db", 2), ("web", 50)]);
    for number in 1..=50 {
        let web = format!("web-{number}");
        site.connect([&web, "db-1"], 5432, 100);
        site.connect([&format!("8.0.0.{number}"), &web], 443, 1);
        site.connect(["192.168.0.9", &web], 9100, 2);
    }
    let expected = [
        "role=web (50) db-1 TCP 5432 answered 5,000 5s db, rule 1",
        "50 public addresses role=web (50) TCP 443 answered 50 5s web, rule 1",
        "192.168.0.9 role=web (50) TCP 9100 answered 100 5s web, rule 1",
    ];
    assert_eq!(rows(&site.text("")), expected);
    assert_eq!(rows(&site.text("--all")).len(), 150);
}

#[test]
fn a_long_table_is_cut_without_losing_a_rare_denial() {
    let names = Vec::from_iter((0..16).map(|number| format!("r{number}")));
    let mut site = TestFleet::new(&Vec::from_iter(names.iter().map(|name| (&**name, 1))));
    for (from, to) in names.iter().flat_map(|from| names.iter().filter(move |to| *to != from).map(move |to| (from, to)))
    {
        for port in [80, 443] {
            site.connect([&format!("{from}-1"), &format!("{to}-1")], port, 1000);
        }
    }
    deny(site.report("r9-1", ["r8-1", "r9-1"], 22, 1));
    let text = site.text("");
    assert_eq!(rows(&text).len(), 200);
    for words in ["TCP 80, 443 answered 2,000", "r8-1 r9-1 TCP 22 denied", "leaves out 41 more lines"] {
        assert_says(&text, words);
    }
}

#[test]
fn a_flood_that_overfills_the_fold_takes_no_detail_from_what_is_in_use() {
    let mut site = TestFleet::new(&[("db", 1)]);
    site.connect(["192.0.2.7", "db-1"], 9100, 3);
    let mut flood = site.answers["db-1"].flows[0].clone();
    deny(&mut flood);
    let mut view = view("");
    let mut events = site.events(false);
    for page in 0..=crate::fold::MAX_ROWS as u32 / 1000 {
        let from = |number: u32| IpAddr::from((0x0800_0000 + page * 1000 + number).to_be_bytes()).into();
        let flows = (0..1000).map(|number| Flow { key: FlowKey { from: from(number), ..flood.key }, ..flood.clone() });
        events.push(SurveyEvent::Page {
            host: "db-1".into(),
            is_last: false,
            page: HostFlows { flows: flows.collect(), ..HostFlows::default() },
        });
    }
    assert!(events.into_iter().all(|event| view.take(event).is_empty()));
    let text = squeezed(&view.finish().output);
    assert_says(&text, "public addresses db-1 TCP 9100 denied 303,000");
    assert_says(&text, "192.0.2.7 db-1 TCP 9100 answered 3");
    assert_says(&text, "to tell the addresses of failed attempts apart");
}

#[test]
fn an_answer_names_absent_hosts_gaps_and_losses_in_a_few_lines() {
    let mut site = TestFleet::new(&[("db", 10), ("web", 990)]);
    (1..=900).for_each(|number| site.fail(&format!("web-{number}"), "it is not connected"));
    site.fail("db-3", "it timed out");
    (901..=990).for_each(|number| site.coverage(&format!("web-{number}")).gaps = vec![(NOW - number, NOW - 60)]);
    (site.coverage("db-1").lost, site.coverage("db-1").last_loss) = (1200, Some(NOW));
    site.coverage("db-2").problem = Some("counting is turned off".into());
    let text = site.text("");
    assert!(text.len() < 15, "{text:#?}");
    for words in [
        "99 of 1,000 hosts answered, and have counted for 2d to 3d.",
        "No answer from web-1 to web-900: it is not connected. No answer from db-3: it timed out.",
        "Flows may be missing on db-2: counting is turned off.",
        "Gap in the history of web-990: 15m in 1 gap, until 2027-01-15T07:59:00Z.",
        "Gap in the history of web-901 to web-985",
        "Overflow on db-1: no room for 1,200 of its connections, last at 2027-01-15T08:00:00Z.",
    ] {
        assert_says(&text, words);
    }
    assert!(site.printout("").outcome.is_ok());
    site.answers.clear();
    let nobody = site.printout("--map m");
    assert_eq!((nobody.outcome.unwrap_err().to_string(), nobody.map), ("no host answered".into(), None));
    assert!(nobody.output.starts_with("0 of 1,000 hosts answered."), "{}", nobody.output);
}
