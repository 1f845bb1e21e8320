use serde_json::json;

use super::*;

#[test]
fn json_has_each_hosts_own_flows() {
    let mut site = TestFleet::new(&[("db", 1), ("web", 2)]);
    site.report("web-1", ["web-1", "db-1"], 5432, 10).owner = unit("shop.service");
    let published = site.report("db-1", ["2001:db8::1", "2001:db8::2"], 8080, 1);
    (published.key.translated, published.key.allowed) = ("[fd00::2]:80".parse().ok(), false);
    let ping = site.report("db-1", ["web-1", "db-1"], 0, 1);
    (ping.key.protocol, ping.key.ports) = (Protocol::ICMP, FlowPorts::Icmp { kind: 8, code: 0 });
    let flood = &mut site.report("db-1", ["web-1", "db-1"], 0, 1).key;
    (flood.from, flood.ports, flood.breadth) = (IpNet::default(), FlowPorts::Range(1, 9), FlowBreadth::Flood);
    site.coverage("db-1").gaps = vec![(NOW - 60, NOW)];
    site.fail("web-2", "it is not connected");
    let answer = site.json("");
    let expected = json!({
        "host": "web-1", "direction": "out", "from": "10.0.0.2", "to": "10.0.0.1", "protocol": "TCP", "port": 5432,
        "count": 10, "allowed": true, "answered": 10, "first": "2027-01-14T08:00:00Z", "last": "2027-01-15T07:59:55Z",
        "fromName": "web-1", "fromKind": "host", "toName": "db-1", "toKind": "host", "unit": "shop.service",
        "decision": {"outcome": "allowed", "by": "rule", "tier": "default", "policy": "web", "egress": false, "rule": 1},
        "disagrees": false,
    });
    assert_eq!(answer["flows"][3], expected);
    let fields =
        |flow: usize, names: &[&str]| Value::from_iter(names.iter().map(|name| answer["flows"][flow][name].clone()));
    assert_eq!(
        fields(0, &["from", "translatedTo", "translatedPort", "disagrees"]),
        json!(["2001:db8::1", "fd00::2", 80, true])
    );
    assert_eq!(fields(1, &["protocol", "port", "icmpType"]), json!(["ICMP", 0, 8]));
    assert_eq!(fields(2, &["from", "port", "lastPort", "breadth"]), json!(["0.0.0.0/0", 1, 9, "flood"]));
    assert_eq!(answer["unanswered"], json!([{"host": "web-2", "why": "it is not connected"}]));
    assert_eq!(answer["hosts"][0]["gaps"], json!([{"from": "2027-01-15T07:59:00Z", "until": "2027-01-15T08:00:00Z"}]));
    assert_eq!(answer["complete"], false);
    let empty = TestFleet::new(&[("db", 1)]).json("");
    assert_eq!((&empty["flows"], &empty["complete"]), (&json!([]), &json!(true)));
}

#[test]
fn long_json_is_passed_on_as_it_comes_and_is_no_document_until_its_end() {
    let mut list = crate::json::JsonList::default();
    let item = format!(",\n\"{}\"", "x".repeat(1 << 20));
    let parts = Vec::from_iter((0..40).map(|host| list.add(Some("flows"), &host.to_string(), item.clone())));
    assert!(parts[..31].iter().all(String::is_empty) && parts[32..].iter().all(|part| *part == item));
    let begun = parts.concat().replace(&item[3..item.len() - 1], "x");
    assert!(serde_json::from_str::<Value>(&begun).is_err());
    let whole: Value = serde_json::from_str(&(begun + &list.close(Some("flows"), &json!({"complete": true})))).unwrap();
    assert_eq!(whole, json!({"flows": vec!["x"; 40], "complete": true}));
}

#[test]
fn an_answer_is_complete_if_no_gap_or_loss_is_in_its_time() {
    let mut site = TestFleet::new(&[("db", 1)]);
    let complete =
        |site: &TestFleet| ["", "--since 3h", "--since 1h", "--listening"].map(|it| site.json(it)["complete"] == true);
    site.coverage("db-1").gaps = vec![(NOW - DAY, NOW - 7200)];
    assert_eq!(complete(&site), [false, false, true, true]);
    (site.coverage("db-1").lost, site.coverage("db-1").last_loss) = (1, Some(NOW - 60));
    assert_eq!(complete(&site), [false, false, false, true]);
}
