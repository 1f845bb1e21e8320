//! `GET /flows`: whom a replica asks, what it passes on, and what bad hosts and slow readers cost it.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::Write,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread::{self, sleep},
    time::Duration,
};

use serval_flows::{
    FlowTopic, HistoryCoverage, HostFlows, MAX_PAGE_BYTES, MAX_PAGES, PeerKind, RuleHits, RulePlace, SurveyEvent,
};
use serval_loadtest::synthetic_flows::history;
use serval_protocol::message::{ClientHello, SyncerType};
use serval_survey::SurveyRequest;
use serval_tests::{
    flow_hosts::{answer, answer_with, dated, join, reader, request, survey},
    gateway::{ADMIN, Gateway, Setup, TOKEN},
    host::{Host, felix},
    http,
    typha::Link,
};

const RESERVED: &str = r#"memory_reserved_bytes{share="flows""#;

/// `web` has two endpoints, with a label each. The first addresses of a synthetic history are theirs.
fn start(setup: Setup) -> (Gateway, Link) {
    let gateway = setup.with_admin().start();
    let endpoints = [("db", "a", "db", 1), ("web", "a", "web", 2), ("web", "b", "edge", 3), ("off", "a", "db", 4)];
    let pairs = endpoints.map(|(host, name, role, number)| {
        let labels = serde_json::json!({"hostendpoint.projectcalico.org/type": "nonclusterhost", "role": role});
        let value = serde_json::json!({"expected_ipv4_addrs": [format!("10.0.0.{number}")], "labels": labels});
        (format!("/calico/v1/host/{host}/endpoint/{host}-{name}"), value.to_string())
    });
    let link = gateway.typha().serve(&pairs.each_ref().map(|(key, value)| (&**key, &**value)));
    (gateway, link)
}

/// An answer whose pages are each `bytes` long and take no time to read.
fn padded(pages: usize, bytes: usize) -> HostFlows {
    let place = |rule| RulePlace { tier: String::new(), policy: String::new(), is_egress: false, rule: rule as u32 };
    let rule = |rule| RuleHits { place: place(rule), action: "x".repeat(bytes), count: 0, is_uncertain: false };
    HostFlows { rules: (0..pages).map(rule).collect(), ..HostFlows::default() }
}

#[test]
fn the_selected_hosts_answer_once_each_and_their_peers_are_named() {
    let (gateway, _link) = start(Setup::new());
    let long = history(0, 2, 1, 2000);
    assert!(long.pages().len() > 1);
    answer_with(join(&gateway, "db", TOKEN), &long);
    let _replaced = join(&gateway, "web", TOKEN);
    answer_with(join(&gateway, "web", TOKEN), &dated(1));
    answer_with(join(&gateway, "bare", TOKEN), &dated(2));
    let reader = reader(&gateway, ADMIN);

    let everyone =
        [("bare", Ok(dated(2))), ("db", Ok(long)), ("off", Err("it is not connected".into())), ("web", Ok(dated(1)))];
    let everyone = BTreeMap::from(everyone.map(|(host, answer)| (host.to_owned(), answer)));
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| assert!(survey(&reader, &request(&[])).unwrap() == everyone));
        }
    });

    let asked = |hosts: &[&str], selector: Option<&str>| {
        let request = SurveyRequest { selector: selector.map(str::to_owned), ..request(hosts) };
        survey(&reader, &request).map_or_else(|error| error, |answers| Vec::from_iter(answers.into_keys()).join(" "))
    };
    assert_eq!(asked(&["bare", "web"], None), "bare web");
    assert_eq!(asked(&[], Some("role == 'edge'")), "web");
    assert_eq!(asked(&["off", "web"], Some("role == 'db'")), "off");
    assert_eq!(asked(&[], Some("!has(role)")), "the selector matches no host");
    assert_eq!(asked(&["web", "wbe"], None), "there is no such host, with a HostEndpoint or connected: wbe");
    assert!(asked(&[], Some("role ==")).contains("the selector cannot be read"));

    let mut named = BTreeMap::new();
    let note = |event| match event {
        SurveyEvent::Peers(peers) => {
            for (end, peer) in peers {
                assert_eq!((peer.kind, named.insert(end.to_string(), peer.name)), (PeerKind::Host, None));
            }
        }
        SurveyEvent::Page { .. } => assert_eq!(Vec::from_iter(named.values()), ["db", "web"]),
        _ => {}
    };
    reader.survey(&request(&["db"]), note).unwrap();

    gateway.request("GET /flows?question=!", ADMIN, "", b"").expect(400, "not in base64");
    gateway.request("GET /flows", TOKEN, "", b"").expect(403, "nonclusterhosts/flows");
}

#[test]
fn a_preview_tells_hosts_of_a_policy_whose_staged_version_selects_others() {
    let gateway = Setup::new().with_admin().start();
    let (old, new) = (r#"{"selector": "all()"}"#, r#"{"selector": "has(db)"}"#);
    let _link = gateway.typha().serve(&[
        ("/calico/v1/policy/GlobalNetworkPolicy//ignored", old),
        ("/calico/v1/policy/GlobalNetworkPolicy//narrowed", old),
        ("/calico/v1/policy/GlobalNetworkPolicy//same", old),
        ("/calico/v1/policy/StagedGlobalNetworkPolicy//added", new),
        (
            "/calico/v1/policy/StagedGlobalNetworkPolicy//ignored",
            r#"{"selector": "has(db)", "staged_action": "Ignore"}"#,
        ),
        ("/calico/v1/policy/StagedGlobalNetworkPolicy//narrowed", new),
        ("/calico/v1/policy/StagedGlobalNetworkPolicy//same", old),
    ]);
    let (asked, topics) = std::sync::mpsc::channel();
    answer(join(&gateway, "web", TOKEN), move |question| {
        asked.send(question.query.topic).unwrap();
        dated(1).pages().pop()
    });
    let mut request = request(&["web"]);
    request.query.topic = FlowTopic::Staged { deletions: Vec::new() };
    survey(&reader(&gateway, ADMIN), &request).unwrap();
    let Ok(FlowTopic::Staged { deletions }) = topics.try_recv() else { panic!("the host was not asked") };
    assert_eq!(Vec::from_iter(deletions.iter().map(ToString::to_string)), ["narrowed"]);
}

#[test]
fn each_host_without_a_whole_answer_is_named_with_the_reason_and_keeps_its_policy() {
    let (gateway, link) = start(Setup::new());
    let hellos =
        [ClientHello::relay("old", "", SyncerType::Felix), ClientHello { hostname: "felix".into(), ..felix() }];
    let mut others = hellos.map(|hello| Host::through_tunnel(gateway.connect(), TOKEN, hello));
    others.iter_mut().for_each(|host| host.read_until(|host| host.view.in_sync));
    // A rule that fits no page leaves an empty one before it.
    let [endless, oversized] = padded(1, MAX_PAGE_BYTES).pages().try_into().unwrap();
    for (name, page) in [
        ("endless", Some(endless.clone())),
        ("garbled", Some(vec![1, 7])),
        ("large", Some(oversized)),
        ("leaves", None),
    ] {
        answer(join(&gateway, name, TOKEN), move |_| page.clone());
    }
    let problem = HistoryCoverage { problem: Some("no more".into()), ..HistoryCoverage::default() };
    let cut = [endless, HostFlows { coverage: Some(problem), ..HostFlows::default() }.pages().remove(0)];
    answer(join(&gateway, "cut", TOKEN), move |question| cut.get(usize::from(question.page)).cloned());
    let reader = reader(&gateway, ADMIN);
    let reasons = [
        ("cut", "broke its answer off: no more"),
        ("endless", &format!("over {MAX_PAGES} pages")),
        ("felix", "no agent"),
        ("garbled", "malformed"),
        ("large", &format!("over {MAX_PAGE_BYTES} bytes")),
        ("leaves", "lost its connection"),
        ("old", "too old"),
    ];
    let answers = survey(&reader, &request(&reasons.map(|(host, _)| host))).unwrap();
    for (host, reason) in reasons {
        assert!(answers[host].as_ref().is_err_and(|why| why.contains(reason)), "{host}: {:?}", answers[host]);
    }

    // It wakes up too late for one question, gets its policy, and answers the next.
    let mut sleeper = join(&gateway, "sleeper", TOKEN);
    let hasty = SurveyRequest { patience: Duration::from_millis(1), ..request(&["sleeper"]) };
    assert_eq!(survey(&reader, &hasty).unwrap()["sleeper"], Err("it did not answer within 1ms".into()));
    link.send(&[("/a", "1")]);
    sleeper.read_until(|host| host.view.content.contains_key("/a"));
    answer_with(sleeper, &dated(1));
    assert_eq!(survey(&reader, &request(&["sleeper"])).unwrap()["sleeper"], Ok(dated(1)));
    gateway.wait_for_metric("streams_closed_total", 1);
}

#[test]
fn a_reader_that_stalls_stops_the_questions_and_then_gets_every_page_once() {
    // That has room for 8 pages, and all hosts' answers are on their way when the reader's socket fills.
    const HOSTS: usize = 24;
    const PAGES: usize = 8;
    let (gateway, _link) = start(Setup::new().set("MEMORY_BUDGET_BYTES", (32 << 20).to_string()));
    let pages = Arc::new(padded(PAGES, MAX_PAGE_BYTES - 100).pages());
    let questions = Arc::new(AtomicUsize::new(0));
    for number in 0..HOSTS {
        let (pages, questions) = (pages.clone(), questions.clone());
        // A page that found no room is asked for again, the more often the busier the machine is.
        let mut asked = BTreeSet::new();
        answer(join(&gateway, &format!("host-{number}"), TOKEN), move |question| {
            questions.fetch_add(asked.insert(question.page).into(), SeqCst);
            sleep(Duration::from_millis(20));
            Some(pages[usize::from(question.page)].clone())
        });
    }
    let mut read = BTreeMap::<String, Vec<u32>>::new();
    let note = |event| match event {
        SurveyEvent::Fleet(_) => {
            let mut before = None;
            while before.replace(questions.load(SeqCst)) != before {
                sleep(Duration::from_millis(200));
            }
            assert!(before < Some(HOSTS * PAGES), "{before:?} pages were asked for");
        }
        SurveyEvent::Page { host, page, .. } => read.entry(host).or_default().push(page.rules[0].place.rule),
        _ => {}
    };
    reader(&gateway, ADMIN).survey(&request(&[]), note).unwrap();
    assert_eq!(Vec::from_iter(read.into_values()), vec![Vec::from_iter(0..PAGES as u32); HOSTS]);
    gateway.wait_for_metric(RESERVED, 0);
}

#[test]
fn surveys_are_limited_by_number_and_by_memory_and_end_with_their_readers() {
    for (budget_mib, most, status, text) in [(1024, 8, 429, "8 questions about flows"), (32, 1, 503, "no memory")] {
        let (gateway, _link) = start(Setup::new().set("MEMORY_BUDGET_BYTES", (budget_mib << 20).to_string()));
        let _silent = join(&gateway, "db", TOKEN);
        let get = format!("GET {}", request(&["db"]).path().unwrap());
        let open = |_| {
            let mut stream = gateway.connect();
            stream.write_all(http::head(&get, ADMIN, "").as_bytes()).unwrap();
            assert!(http::read_head(&mut stream).unwrap().starts_with("HTTP/1.1 200"));
            stream
        };
        let readers = Vec::from_iter((0..most).map(open));
        gateway.request(&get, ADMIN, "", b"").expect(status, text);
        drop(readers);
        gateway.wait_for_metric(RESERVED, 0);
    }
}
