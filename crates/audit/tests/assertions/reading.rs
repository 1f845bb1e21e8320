//! Each mistake in an assertion is an error that names its line.

use super::{HEAD, assert_has, assertion, run};

const FIELDS: [&str; 5] = ["name: it", "from: web-1", "to: db-1", "ports: 5432", "expect: allowed"];

#[test]
fn a_bad_field_is_named_with_its_line() {
    for (field, message) in [
        ("name: ' '", "name: it is empty"),
        ("from:", "from: it is empty"),
        ("from: []", "from: it is empty"),
        ("from: {}", "a peer has one of hosts"),
        ("from: {hosts: ''}", "hosts: it is empty"),
        ("from: {host: web-1}", "unknown field \"host\"; did you mean hosts"),
        ("from: {hosts: role = 'web'}", "\"role = 'web'\" is not a selector"),
        ("from: {hosts: role == 'wbe'}", "role == 'wbe' selects no host"),
        ("from: {hosts: app == 'api'}", "selects no host"),
        ("from: {hosts: all(), namespace: shop}", "only pods have a namespace"),
        ("from: {namespace: shpo}", "selects no pod in the namespace shpo"),
        ("from: {networkSet: ofice}", "no network set is named ofice; did you mean office?"),
        ("from: {networkSets: role == 'web'}", "selects no network set"),
        ("from: role == 'web'", "put a selector after hosts: or pods:"),
        ("from: [web-1, wbe-2]", "no host or pod is named wbe-2; did you mean web-"),
        ("from: 192.0.2.256", "no host or pod is named"),
        ("from: 192.0.2.11/24", "is either 192.0.2.11 or 192.0.2.0/24"),
        ("from: 192.0.2.0/33", "does not fit its address"),
        ("from: 192.0.2.9-192.0.2.1", "must go up"),
        ("notFrom: web-3", "no host or pod is named web-3"),
        ("notTo:", "notTo: it is empty"),
        ("ports: []", "ports: it is empty"),
        ("ports: 65536", "\"65536\" is not like 5432"),
        ("ports: 90-80", "is not like"),
        ("ports: 6/17", "is not like"),
        ("ports: icmp/8", "is not like"),
        ("ports: 80, 443", "is not like"),
        ("ports: {tcp: 80}", "expected a text"),
        ("port: 22", "unknown field \"port\"; did you mean ports"),
        ("expect: allow", "\"allow\" is none of allowed, denied and only"),
        ("expect: yes", "expect: "),
    ] {
        let others = FIELDS.iter().filter(|other| other.split(':').next() != field.split(':').next());
        let lines = Vec::from_iter(others.chain([&field]).copied());
        let error = run(&format!("{HEAD}  - {}\n", lines.join("\n    "))).expect_err(field);
        assert_has(&error, message);
        assert!(error.starts_with(&format!("db.assert:{}: ", 3 + lines.len())), "{error}");
    }
}

#[test]
fn an_assertion_that_is_empty_or_covers_nothing_is_an_error() {
    for missing in FIELDS {
        let fields = Vec::from_iter(FIELDS.into_iter().filter(|field| *field != missing)).join(", ");
        let message = format!("db.assert:4: assertions: the field {} is missing", missing.split(':').next().unwrap());
        assert_eq!(run(&format!("{HEAD}  - {{{fields}}}")).unwrap_err(), message);
    }
    for fields in [
        "from: web-1, to: db-1, ports: 22, notPorts: tcp, expect: denied",
        "from: web-1, notFrom: {hosts: all()}, to: db-1, ports: 22, expect: denied",
        "from: db-1, to: {hosts: role == 'db'}, ports: all, expect: denied",
        "from: db-1, to: 192.0.2.1, ports: all, expect: allowed",
        "from: web-1, to: db-1, ports: icmpv6, expect: allowed",
        "from: anyone, to: db-1, ports: 443, expect: only",
    ] {
        assert_eq!(run(&assertion(fields)).expect_err(fields), "db.assert:4: the assertion covers no connection");
    }
    let apart = assertion("from: 2001:db8::/32, to: [db-1, 2001:db8::1], ports: 22, expect: allowed");
    assert_has(&run(&apart).unwrap_err(), "the list of addresses and db-1 have no version of IP in common");

    let valid = format!("  - {{{}}}\n", FIELDS.join(", "));
    for (text, message) in [
        (HEAD.to_owned(), "db.assert:3: assertions: it is empty"),
        (format!("{HEAD}  - {{}}"), "db.assert:4: assertions: the field expect is missing"),
        (format!("{HEAD}{valid}  -\n"), "assertions: expected a map of name, from"),
        (format!("{HEAD}{valid}{valid}"), "db.assert:5: assertions: the one at db.assert:4 has the same name"),
        (format!("{HEAD}{valid}spec: 1"), "db.assert:5: PolicyTest: unknown field \"spec\""),
        (HEAD.replace("v1", "v2") + &valid, "db.assert:1: apiVersion: this servalctl reads only serval/v1"),
    ] {
        assert_has(&run(&text).unwrap_err(), message);
    }
}
