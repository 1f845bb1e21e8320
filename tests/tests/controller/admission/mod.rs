//! The admission policies that refuse what Typha would discard, against Serval's own parser and against real Typha.

mod cases;

use std::net::TcpStream;

use cases::Cases;
use http::Method;
use serde_json::{Value, json};
use serval_calico::Selector;
use serval_tests::{
    host::{Host, felix},
    process::{Process, eventually, free_port, wait_for},
    tools,
};

use crate::{
    calico::{self, V1, V3, minimal_crd, object},
    world::{World, items},
};

const POLICY: (&str, &str) = ("GlobalNetworkPolicy", "globalnetworkpolicies");
const ENDPOINT: (&str, &str) = ("HostEndpoint", "hostendpoints");
const REFUSAL: &str = "so Typha would discard this object";

/// What the admission policy says against an object, which is not stored. A refusal by the CRD is an error.
fn refusal(world: &World, group: &str, (kind, plural): (&str, &str), spec: &Value) -> Result<Option<String>, String> {
    let body = object(group, kind, None, "trial", json!({"spec": spec}));
    match world.cluster.api.call(Method::POST, &format!("/apis/{group}/{plural}?dryRun=All"), body) {
        Ok(_) => Ok(None),
        Err(error) => {
            let error = error.to_string();
            let status: Value = error[error.find('{').unwrap()..].parse().unwrap();
            let message = status["message"].as_str().unwrap().to_owned();
            if message.contains("serval-valid-") { Ok(Some(message)) } else { Err(message) }
        }
    }
}

fn await_policies(world: &World, group: &str) {
    let endpoint = json!({"node": "a", "interfaceName": "a b"});
    for (kind, spec) in [(POLICY, json!({"selector": "="})), (ENDPOINT, endpoint)] {
        eventually("the admission policy is in force", || matches!(refusal(world, group, kind, &spec), Ok(Some(_))));
    }
}

/// With CRDs that check nothing.
fn lax_world() -> World {
    let world = World::start("calico-system", &[], &[]);
    let crds =
        [V1, V3].map(|group| [POLICY, ENDPOINT].map(|(kind, plural)| minimal_crd(group, kind, plural, "Cluster")));
    world.install_crds(crds.concat());
    await_policies(&world, V1);
    await_policies(&world, V3);
    world
}

#[needs::test(install)]
fn exactly_the_selectors_that_cannot_be_parsed_are_refused() {
    let (world, mut cases) = (lax_world(), Cases::new());
    let nested = |open: usize, close: usize| format!("{}has(a){}", "(".repeat(open), ")".repeat(close));
    let long = format!("a in {{{}}}", "'host.example.com', ".repeat(1000));
    let fixed = [
        nested(30, 30),
        nested(30, 29),
        nested(29, 30),
        long.clone() + " &",
        long,
        format!("has({})", "x".repeat(512)),
    ];
    let mut refused = 0;
    for selector in fixed.into_iter().chain((0..1500).map(|_| cases.selector(2))) {
        let refusal = refusal(&world, V1, POLICY, &json!({"selector": selector})).unwrap();
        assert_eq!(refusal.is_some(), Selector::parse(&selector).is_err(), "{selector:?}: {refusal:?}");
        assert!(refusal.as_ref().is_none_or(|message| message.ends_with(REFUSAL)), "{refusal:?}");
        refused += usize::from(refusal.is_some());
    }
    assert!((400..1100).contains(&refused), "{refused}");
}

#[needs::test(install)]
fn a_refusal_names_the_field_and_the_value_and_an_invalid_object_can_still_be_annotated() {
    let world = lax_world();
    let rule = |rule: Value| json!({"egress": [{"action": "Deny"}, rule]});
    let port = |port: Value| rule(json!({"protocol": "TCP", "destination": {"ports": [22, port]}}));
    let policies = [
        (json!({"selector": "role = 'db'"}), r#"spec.selector: "role = 'db'" is not a valid selector"#),
        (json!({"selector": "has(a)\n"}), r#"spec.selector: "has(a)\n""#),
        (
            json!({"ingress": [{"source": {"serviceAccounts": {"selector": "a"}}}]}),
            r#"spec.ingress[*].source.serviceAccounts.selector: "a""#,
        ),
        (rule(json!({"protocol": 300})), r#"spec.egress[*].protocol: "300""#),
        (rule(json!({"source": {"notPorts": [22]}})), r#"source.notPorts: "22" is in a rule whose protocol"#),
        (rule(json!({"ipVersion": 5})), r#"ipVersion: "5""#),
        (rule(json!({"notICMP": {"type": 255}})), r#"notICMP.type: "255""#),
        (rule(json!({"icmp": {"type": 3, "code": 256}})), r#"icmp.code: "256""#),
        (port(json!(65536)), r#"spec.egress[*].destination.ports: "65536""#),
        (port(json!("90:80")), r#"ports: "90:80""#),
        (port(json!("80-90")), r#"ports: "80-90""#),
        (port(json!("9".repeat(30))), "is not a port"),
        (json!({"performanceHints": ["Fast"]}), r#"spec.performanceHints: "Fast""#),
    ];
    let ports =
        |protocol: &str, port: u32| json!({"node": "a", "ports": [{"name": "a", "protocol": protocol, "port": port}]});
    let endpoints = [
        (json!({}), r#"spec.node: "" names no host"#),
        (json!({"node": "a", "interfaceName": "eth*"}), r#"spec.interfaceName: "eth*""#),
        (json!({"node": "a", "profiles": ["a b"]}), r#"spec.profiles[*]: "a b""#),
        (ports("ICMP", 1), r#"spec.ports[*].protocol: "ICMP""#),
        (ports("TCP", 0), r#"spec.ports[*].port: "0""#),
    ];
    for group in [V1, V3] {
        let all = policies.iter().map(|case| (POLICY, case)).chain(endpoints.iter().map(|case| (ENDPOINT, case)));
        for (kind, (spec, expected)) in all {
            let message = refusal(&world, group, kind, spec).unwrap().unwrap_or_default();
            assert!(message.contains(expected), "{spec}: {message}");
        }
    }

    // A check that costs too much, or meets a shape that it does not know, refuses nothing.
    let huge = json!({"selector": format!("a in {{{}}}", "'host.example.com', ".repeat(50_000))});
    for spec in [huge, json!({"ingress": "none"}), Value::Null] {
        assert_eq!(refusal(&world, V1, POLICY, &spec), Ok(None));
    }

    let (binding, path) = (remove_policies(&world), format!("/apis/{V1}/{}/old", POLICY.1));
    world.apply(vec![object(V1, POLICY.0, None, "old", json!({"spec": {"selector": "role = 'db'"}}))]);
    world.apply(binding);
    await_policies(&world, V1);
    world.send("PATCH", &path, json!({"metadata": {"annotations": {"a": "b"}, "finalizers": []}}));
    assert_eq!(world.try_send("PATCH", &path, &json!({"spec": {"order": 1}})).0, 422);
    world.send("PATCH", &path, json!({"spec": {"selector": "role == 'db'"}}));

    let own = r#"{"uid":"a","creationTimestamp":null,"generation":1,"annotations":{"b":"{\"c\": \"é\"}\n"}}"#;
    for (metadata, code) in [(own, 200), ("{uid: a}", 422), (&own[..20], 422), ("", 422), ("{}", 200)] {
        let patch = json!({"metadata": {"annotations": {"projectcalico.org/metadata": metadata}}});
        assert_eq!(world.try_send("PATCH", &path, &patch).0, code, "{metadata}");
    }
}

/// Returns the bindings that it has deleted.
fn remove_policies(world: &World) -> Vec<Value> {
    let api = "admissionregistration.k8s.io/v1";
    let listed = world.get(&format!("/apis/{api}/validatingadmissionpolicybindings"));
    world.suspend_admission();
    let bare = |stored: &Value| {
        let name = stored["metadata"]["name"].as_str().unwrap();
        object(api, "ValidatingAdmissionPolicyBinding", None, name, json!({"spec": stored["spec"]}))
    };
    items(&listed["items"]).iter().map(bare).collect()
}

#[needs::test(calico)]
fn what_typha_3_30_discards_is_refused_and_nothing_else() {
    compare_with_typha("3.30", calico::CALICO_3_30);
}

#[needs::test(calico)]
fn what_typha_3_32_discards_is_refused_and_nothing_else() {
    compare_with_typha("3.32", calico::CALICO_3_32);
}

#[needs::test(calico)]
fn what_typha_3_33_discards_is_refused_and_nothing_else() {
    compare_with_typha("3.33", calico::CALICO_3_33);
}

/// Only Typha 3.30 discards such a policy.
fn has_port_without_protocol(spec: &Value) -> bool {
    let has_ports = |end: &Value| end["ports"].is_array() || end["notPorts"].is_array();
    let mut rules = items(&spec["ingress"]).iter().chain(items(&spec["egress"]));
    rules.any(|rule| rule["protocol"].is_null() && (has_ports(&rule["source"]) || has_ports(&rule["destination"])))
}

fn compare_with_typha(version: &str, crds: calico::Crds) {
    let (world, mut cases) = (World::start("calico-system", &[crds], &[]), Cases::new());
    await_policies(&world, V1);
    let specs = (0..800).map(|n| if n % 4 == 0 { (ENDPOINT, cases.endpoint()) } else { (POLICY, cases.policy()) });
    let judged = specs.filter_map(|(kind, spec)| Some((kind, refusal(&world, V1, kind, &spec).ok()?, spec)));
    // Typha checks nothing in these, which is why they have no admission policy.
    let unchecked = [
        (("GlobalNetworkSet", "globalnetworksets"), None, json!({"nets": ["office", "10.0.0.0/33", ""]})),
        (("Tier", "tiers"), None, json!({"order": -1})),
    ];
    let judged = Vec::from_iter(judged.chain(unchecked));

    world.suspend_admission();
    let hidden = json!({"projectcalico.org/metadata": json!({"labels": {"not a key": "nor a value"}}).to_string()});
    for (number, ((kind, plural), _, spec)) in judged.iter().enumerate() {
        let body = json!({"metadata": {"annotations": hidden}, "spec": spec});
        let body = object(V1, kind, None, &format!("case-{number}"), body);
        world.cluster.api.call(Method::POST, &format!("/apis/{V1}/{plural}"), body).unwrap();
    }
    let (mut command, port) = (tools::calico(version, "typha"), free_port());
    command.env("KUBECONFIG", &world.cluster.kubeconfig).env("TYPHA_SERVERPORT", port.to_string());
    command.envs([("TYPHA_DATASTORETYPE", "kubernetes"), ("TYPHA_SERVERHOST", "127.0.0.1")]);
    command.envs([
        ("TYPHA_LOGFILEPATH", "none"),
        ("TYPHA_LOGSEVERITYSYS", "none"),
        ("TYPHA_LOGSEVERITYSCREEN", "error"),
    ]);
    let _typha = Process::spawn("calico-typha", &mut command).unwrap();
    let connect = || TcpStream::connect(("127.0.0.1", port)).ok();
    let mut client = Host::on(wait_for("Typha listens", connect), felix());
    // Until Typha is in sync, it sends each invalid object as a new key with no value.
    client.view.takes_any_type = true;
    client.read_until(|client| client.view.in_sync);

    let mut refused = 0;
    for (number, (_, refusal, spec)) in judged.iter().enumerate() {
        let name = format!("case-{number}");
        let is_served = client.view.content.keys().any(|key| key.split('/').any(|part| part == name));
        match refusal {
            Some(message) => assert!(!is_served && message.ends_with(REFUSAL), "{spec}: {message}"),
            None => assert!(is_served || version == "3.30" && has_port_without_protocol(spec), "not refused: {spec}"),
        }
        refused += usize::from(refusal.is_some());
    }
    println!("Typha {version}: {refused} of {} objects were refused", judged.len());
    assert!(refused > 100 && judged.len() - refused > 100);
}
