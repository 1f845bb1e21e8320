//! What a fault looks like.

use serval_calico::CalicoVersion::{V3_30, V3_32, V3_33};
use serval_objects::ObjectFiles;

use crate::{faults, files, object, of_crds, policy};

#[test]
fn all_faults_are_named_at_once_by_their_lines() {
    let text = "\
apiVersion: projectcalico.org/v3
kind: GlobalNetworkPolicy
metadata:
  name: db
  labels: {managed: yes}
spec:
  selector: role = 'db'
  ingres: []
  egress:
    - action: allow
      destination:
        ports: [80-90, 443]
---
apiVersion: projectcalico.org/v3
kind: GlobalNetworkPolcy
";
    let wanted = r#"a.yaml:5: GlobalNetworkPolicy db: labels: expected a text, and found true, as YAML reads this word; put it in quotes
a.yaml:7: GlobalNetworkPolicy db: selector: "role = 'db'" is not a selector: expected an operator at byte 5
a.yaml:8: GlobalNetworkPolicy db: spec: unknown field "ingres"; did you mean ingress?
a.yaml:10: GlobalNetworkPolicy db: action: "allow" is not one of Allow, Deny, Log, Pass
a.yaml:12: GlobalNetworkPolicy db: ports: "80-90" is not a port from 1 to 65535, a range such as 8000:8080, or the name of a port
a.yaml:12: GlobalNetworkPolicy db: ports: the rule needs the protocol TCP, UDP or SCTP
a.yaml:15: kind: unknown kind "GlobalNetworkPolcy" of "projectcalico.org/v3"; did you mean GlobalNetworkPolicy?"#;
    assert_eq!(faults(text), wanted);
    let many = faults(&String::from_iter((0..200).map(|at| policy(&format!("p{at}"), "x: 1"))));
    assert_eq!((many.lines().count(), many.ends_with("only the first 50 faults are shown")), (51, true));
}

#[test]
fn what_tools_would_misread_is_refused() {
    let rule = |rule: &str| of_crds(&policy("a", &format!("ingress: [{{action: Allow, {rule}}}]")));
    for (text, message) in [
        ("a: [\n\tb: }".into(), "a.yaml:2: this is not YAML"),
        ("just some words".into(), "this is no object"),
        ("spec:\n  selector: !has(a)".into(), "a.yaml:2: YAML takes \"!has(a)\" for a tag"),
        ("spec:\n  selector: ! has(a)".into(), "for a tag"),
        ("a: 1\nb: 2\na: 3".into(), "a.yaml:3: \"a\" is given twice, first in line 1"),
        ("a: 1\n<<: {a: 2}".into(), "tools differ"),
        ("a: 1\nb: 2 # c\u{2028}selector: all()".into(), r#"a.yaml:2: tools differ on whether "\u{2028}" ends"#),
        ("name: {{ .Values.name }}".into(), "a template must be rendered first"),
        (rule("source: {nets: [10.0.0.0/33]}"), "expected a network"),
        (of_crds(&policy("a", "namespaceSelector: a = 'b'")), "is not a selector"),
        (
            policy("a", "") + &of_crds(&policy("a", "")),
            "a.yaml:2: GlobalNetworkPolicy a: it is also defined at a.yaml:1",
        ),
        (policy("a", "tier: kube-admn"), "there is no tier \"kube-admn\"; did you mean kube-admin?"),
        (object("Profile", "name: a", ""), "takes no Profile"),
        (
            object("FelixConfiguration", "name: default", "failsafeInboundHostPort: []"),
            "did you mean failsafeInboundHostPorts?",
        ),
        (
            "apiVersion: policy.networking.k8s.io/v1alpha2\nkind: ClusterNetworkPolicy".into(),
            "judged only in the cluster",
        ),
        (policy("a", r#""\e[2J\n": 1"#), r#"unknown field "\u{1b}[2J\n""#),
    ] {
        assert!(faults(&text).contains(message), "{message}: {}", faults(&text));
    }
    let error = ObjectFiles::parse("\x1b.yaml", "a").unwrap_err().to_string();
    assert!(error.starts_with(r"\u{1b}.yaml:1: "), "{error}");
}

#[test]
fn each_version_and_group_has_its_own_checks() {
    let ports = Vec::from_iter((1..=51).map(|port: u16| port.to_string())).join(",");
    let long = policy("a", &format!("ingress: [{{action: Allow, protocol: TCP, destination: {{ports: [{ports}]}}}}]"));
    for (text, accepted) in [
        (long, [true, true, false]),
        (object("Tier", "name: t", "") + &policy("a", "tier: t"), [false, true, true]),
        (object("Tier", "name: default", "order: 5"), [false; 3]),
        (
            object("IPPool", "name: a", "cidr: 10.0.0.0/8") + &object("IPPool", "name: b", "cidr: 10.1.0.0/16"),
            [false; 3],
        ),
        (policy("a", "") + &policy("default.a", ""), [false, true, true]),
        (of_crds(&policy("a", "ingress: [{action: allow}]")), [true, false, false]),
        (of_crds(&policy("a", "ingress: [{action: Allow, protocol: tcp, source: {nets: [10.0.0.1]}}]")), [true; 3]),
    ] {
        assert_eq!([V3_30, V3_32, V3_33].map(|version| files(&text).alone_in(version).is_ok()), accepted, "{text}");
    }
}
