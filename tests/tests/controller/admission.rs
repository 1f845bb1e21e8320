//! The admission policies that refuse what Typha would discard, against Serval's own parser.

use serde_json::{Value, json};
use serval_calico::Selector;
use serval_tests::installed::{
    admission::{ENDPOINT, POLICY, REFUSAL, await_policies, refusal},
    admission_cases::Cases,
    calico::{V1, V3, minimal_crd, object},
    world::{World, items},
};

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
    let (world, mut cases) = (lax_world(), Cases::seeded());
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
