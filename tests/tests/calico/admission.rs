//! The admission policies refuse what real Typha discards, and nothing else.

use std::net::TcpStream;

use http::Method;
use serde_json::{Value, json};
use serval_tests::{
    host::{Host, felix},
    installed::{
        admission::{ENDPOINT, POLICY, REFUSAL, await_policies, refusal},
        admission_cases::Cases,
        calico::{self, V1, object},
        world::{World, items},
    },
    process::{Process, free_port, wait_for},
    tools,
};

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
    let (world, mut cases) = (World::start("calico-system", &[crds], &[]), Cases::seeded());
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
