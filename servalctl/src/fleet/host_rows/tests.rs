use serde_json::json;
use serval_fleet::endpoints::EndpointConfig;
use serval_k8s::api::ApiFailure;
use serval_listing::TunnelId;
use serval_plan::names;

use super::*;
use crate::fleet::stored_hosts;

fn account(name: &str) -> Option<String> {
    Some(format!("system:serviceaccount:serval-hosts:{name}"))
}

/// The tunnel of a host that is in sync.
fn host(name: &str, faults: Option<&[&str]>) -> ListedStream {
    ListedStream {
        hostname: name.into(),
        identity: account(name),
        syncer: "felix".into(),
        in_sync: true,
        faults: faults.map(|faults| faults.iter().map(|fault| fault.to_string()).collect()),
        ..ListedStream::default()
    }
}

pub fn stored(labelled: &[&str]) -> StoredHosts {
    let labels = BTreeMap::from([(names::HOST_SELECTOR.0.to_owned(), names::HOST_SELECTOR.1.to_owned())]);
    let endpoint =
        |node: &&str| EndpointConfig { node: node.to_string(), labels: labels.clone(), ..EndpointConfig::default() };
    stored_hosts::of(labelled.iter().map(endpoint).collect(), HashSet::new())
}

pub fn rows(replicas: Vec<Vec<ListedStream>>, labelled: &[&str]) -> Vec<HostRow> {
    let listing = |(number, hosts)| (format!("replica-{number}"), Listing { replica: String::new(), hosts });
    let survey = Survey { answers: replicas.into_iter().enumerate().map(listing).collect(), failures: vec![] };
    merge(&survey, &stored(labelled))
}

fn brief(rows: &[HostRow]) -> Vec<String> {
    let enforcing = |row: &HostRow| format!("{:?}", row.enforcing).to_lowercase();
    rows.iter().map(|row| format!("{} {} {}", row.host, row.state.name(), enforcing(row))).collect()
}

#[test]
fn a_host_enforces_only_when_its_own_agent_says_so() {
    let connections = vec![
        host("a", Some(&[])),
        host("b", Some(&["InterfaceMissing", "FelixDown"])),
        host("c", None),
        ListedStream { in_sync: false, ..host("d", Some(&[])) },
        ListedStream { identity: account("a"), ..host("e", Some(&[])) },
        ListedStream { identity: account("a"), ..host("f", Some(&["NoHostEndpoint"])) },
        host("g", Some(&[])),
        host("h", None),
        host("i", Some(&["NoPolicy"])),
    ];
    assert_eq!(
        brief(&rows(vec![connections], &["a", "b", "c", "d", "e"])),
        [
            "a InSync yes",
            "b InterfaceMissing no",
            "c InSync unknown",
            "d Syncing yes",
            "e WrongIdentity unknown",
            "e NotConnected unknown",
            "f WrongIdentity no",
            "g NoHostEndpoint no",
            "h NoHostEndpoint unknown",
            "i NoPolicy no",
        ]
    );
}

#[test]
fn json_has_the_faults_and_the_replica() {
    let rows = json!(rows(vec![vec![host("a", Some(&["FelixDown", "AddressMissing"]))]], &["a", "b"]));
    let fields = ["state", "enforcing", "faults", "replica"].map(|field| &rows[0][field]);
    assert_eq!(json!(fields), json!(["FelixDown", "no", ["FelixDown", "AddressMissing"], "replica-0"]));
    let absent = json!({
        "host": "b", "state": "NotConnected", "enforcing": "unknown", "presence": "NeverJoined", "labels": {}, "addresses": [],
        "exposure": null, "uncovered": [],
    });
    assert_eq!(rows[1], absent);
}

#[test]
fn faults_are_bounded_and_never_pass_for_health() {
    let long = "é".repeat(1000);
    let rows = rows(vec![vec![host("a", Some(&[long.as_str(); 1000])), host("b", Some(&["InSync", ""]))]], &["a", "b"]);
    assert_eq!(rows[0].faults(), vec!["é".repeat(MAX_FAULT_CHARS); MAX_FAULTS]);
    assert_eq!(brief(&rows[1..]), ["b Other no"]);
    assert_eq!(rows[1].faults(), ["Other", "Other"]);
}

#[test]
fn a_replaced_tunnel_is_no_row_but_a_second_machine_is() {
    let tunnel = |agent, serial| ListedStream { tunnel: Some(TunnelId { agent, serial }), ..host("a", Some(&[])) };
    let replicas = |connections: [ListedStream; 2]| -> Vec<_> {
        rows(connections.map(|one| vec![one]).into(), &["a"]).into_iter().filter_map(|row| row.replica).collect()
    };
    assert_eq!(replicas([tunnel(7, 1), tunnel(7, 2)]), ["replica-1"]);
    assert_eq!(replicas([tunnel(7, 2), tunnel(7, 1)]), ["replica-0"]);
    for other in [
        tunnel(8, 2),
        host("a", None),
        ListedStream { syncer: "bgp".into(), ..tunnel(7, 2) },
        ListedStream { identity: account("b"), ..tunnel(7, 2) },
        ListedStream { hostname: "b".into(), ..tunnel(7, 2) },
    ] {
        assert_eq!(replicas([tunnel(7, 1), other.clone()]).len(), 2, "{other:?}");
    }
    assert_eq!(replicas([host("a", None), host("a", None)]).len(), 2);
}

#[test]
fn problems_name_each_unhealthy_state_and_fault_with_a_few_hosts() {
    let healthy = vec![host("a", None), ListedStream { in_sync: false, ..host("b", Some(&[])) }];
    assert_eq!(problems(&rows(vec![healthy.clone()], &["a", "b"]), &QuarantineList::default()), [""; 0]);

    let faulty = vec![host("c", Some(&["FelixDown", "AddressMissing"])), host("d", Some(&["FelixDown"]))];
    assert_eq!(
        problems(
            &rows(vec![healthy, faulty], &["a", "b", "c", "d", "e", "f", "g", "h", "i"]),
            &QuarantineList::default()
        ),
        ["AddressMissing: 1 host (c)", "FelixDown: 2 hosts (c, d)", "NotConnected: 5 hosts (e, f, g and 2 more)"]
    );
}

#[test]
fn a_host_is_unknown_while_a_replica_is_silent() {
    let survey = Survey { answers: vec![], failures: vec![ApiFailure { code: None, message: "silent".into() }] };
    let mut stored = stored(&["a"]);
    stored.entry("a-node".into()).or_default().endpoints.push(EndpointConfig::default());
    let rows = merge(&survey, &stored);
    assert_eq!(
        (problems(&rows, &QuarantineList::default()), rows[0].presence),
        (vec!["Unknown: 1 host (a)".to_owned()], HostPresence::Unknown)
    );
}

#[test]
fn a_host_that_is_gone_is_told_from_one_that_never_joined() {
    let mut stored = stored(&["a", "b", "c", "d"]);
    for (host, awaits_join, record) in [
        ("a", true, None),
        ("b", false, None),
        ("c", true, Some(LastSeen::GoneSince(60))),
        ("d", false, Some(LastSeen::Connected)),
        ("e", true, None),
    ] {
        let entry = stored.entry(host.into()).or_default();
        (entry.is_enrolled, entry.awaits_join, entry.record) = (true, awaits_join, record);
    }
    let describe = |row: &HostRow| format!("{} {:?} {:?}", row.state.name(), row.presence, row.gone_since);
    assert_eq!(
        Vec::from_iter(merge(&Survey::default(), &stored).iter().map(describe)),
        [
            "NotConnected NeverJoined None",
            "NotConnected Gone None",
            "NotConnected Gone Some(\"1970-01-01T00:01:00Z\")",
            "NotConnected Gone None",
            "NoHostEndpoint NeverJoined None",
        ]
    );
}

#[test]
fn a_host_that_newly_denies_or_does_not_count_is_found_and_is_no_problem() {
    let reporting =
        |name, report| ListedStream { report: serde_json::from_value(report).unwrap(), ..host(name, Some(&[])) };
    let hosts =
        vec![reporting("a", json!({"newlyDenied": {"default.db": 2}})), reporting("b", json!({"notCounting": true}))];
    let rows = rows(vec![hosts], &["a", "b"]);
    let found = ["NewlyDenying", "NotCounting"].map(|state| Vec::from_iter(rows.iter().map(|row| row.is_in(state))));
    assert_eq!(found, [[true, false], [false, true]]);
    assert!(problems(&rows, &QuarantineList::default()).is_empty());
}

#[test]
fn the_quarantined_are_named_and_so_are_those_who_lag_or_have_a_refused_address() {
    let list = QuarantineList::in_labels([("v1.quarantine.serval/tag.192.0.2.7_32", "listed")].into_iter());
    let reporting = |name, quarantines| ListedStream {
        report: Some(serval_report::HostReport { quarantines, ..Default::default() }),
        ..host(name, Some(&[]))
    };
    let hosts = vec![
        reporting("heir", QuarantineProgress::InForce(list.edition().unwrap())),
        reporting("late", QuarantineProgress::Pending),
        host("old", Some(&[])),
        host("stolen", Some(&[])),
    ];
    let mut stored = stored(&["heir", "late", "old", "stolen"]);
    stored.get_mut("heir").unwrap().endpoints[0].addresses.push([192, 0, 2, 7].into());
    ["removed", "stolen"].into_iter().for_each(|name| stored.entry(name.into()).or_default().is_quarantined = true);
    let survey =
        Survey { answers: vec![("replica".into(), Listing { hosts, ..Listing::default() })], failures: vec![] };
    assert_eq!(
        problems(&merge(&survey, &stored), &list),
        [
            "Quarantined: 2 hosts (removed, stolen)",
            "With an address that a quarantine refuses: 1 host (heir)",
            "Yet to confirm a quarantine: 2 hosts (late, old)",
        ]
    );
}
