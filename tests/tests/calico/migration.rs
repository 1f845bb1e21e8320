//! Calico's migration to its v3 CRDs, in the steps that its migration controller takes.

use std::{net::SocketAddr, thread, time::Duration};

use serde_json::{Value, json};
use serval_tests::{
    installed::{
        calico::{CALICO_V3, V1, V3, object},
        sandbox::Sandbox,
        stage::{Host, Stage, assert_has},
        world::{LEGACY, RESOURCE, items, text, variables},
    },
    network::{GATEWAY, felix_command},
    process::{Process, eventually, run},
    proxies::haproxy,
};

use crate::{
    metal::{Metal, Watch},
    site::{self, PORTS},
};

fn lock(stage: &Stage, group: &str, is_ready: bool) {
    let spec = json!({"spec": {"datastoreReady": is_ready}});
    stage.world.apply(vec![object(group, "ClusterInformation", None, "default", spec)]);
}

fn begin(stage: &Stage) {
    CALICO_V3.install(&stage.world);
    lock(stage, V3, false);
    lock(stage, V1, false);
}

fn finish(stage: &Stage) {
    for plural in ["tiers", "felixconfigurations", "hostendpoints", "globalnetworkpolicies"] {
        for stored in items(&stage.world.get(&format!("/apis/{V1}/{plural}"))["items"]) {
            let mut body = json!({"metadata": {"labels": stored["metadata"]["labels"]}, "spec": stored["spec"]});
            if plural == "felixconfigurations" {
                // The v3 CRD refuses the lower-case spelling.
                body["spec"] = body["spec"].to_string().replace("tcp", "TCP").replace("udp", "UDP").parse().unwrap();
            }
            let name = text(&stored["metadata"]["name"]).trim_start_matches("default.");
            stage.world.apply(vec![object(V3, text(&stored["kind"]), None, name, body)]);
        }
    }
    lock(stage, V3, true);
    let variable = format!("CALICO_API_GROUP={V3}");
    stage.world.cluster.kubectl(&["set", "env", "-n", "calico-system", "deployment/calico-typha", &variable]).unwrap();
}

fn allow_only(stage: &Stage, port: u16) {
    let ingress = json!([{"action": "Allow", "protocol": "TCP", "destination": {"ports": [port]}}, {"action": "Deny"}]);
    stage.world.send("PATCH", &format!("/apis/{V3}/globalnetworkpolicies/db"), json!({"spec": {"ingress": ingress}}));
}

#[needs::test(calico)]
fn policy_keeps_flowing_through_the_gateway() {
    let (stage, typha, _gateway) = site::running("3.32");
    stage.world.run_pods("serval", GATEWAY);
    site::allow_only(&stage, PORTS[0]);
    let mut metal = Metal::join("3.32", &stage.enroll(&["db-1", "--interface=*", "--label=role=db"]));
    let _agent = metal.agent();
    metal.wait_for_open(&PORTS[..1]);
    let (watch, group) = (Watch::start(&metal.machine, PORTS[2]), stage.group(&["create", "web", "--cidr=10.0.0.0/8"]));

    begin(&stage);
    metal.until("Felix waits", |metal| metal.host.status()["faults"][0]["name"] == "DatastoreNotReady");
    assert_has(&run(&mut stage.servalctl(&["enroll", "db-2", "--interface=*"])).unwrap_err(), "Calico is migrating");
    finish(&stage);
    drop(typha);
    let _typha = Process::spawn("calico-typha", site::typha_command(&stage, "3.32", 5473).env("CALICO_API_GROUP", V3));
    allow_only(&stage, PORTS[1]);
    metal.wait_for_open(&PORTS[1..2]);
    assert_has(&metal.run(&["doctor"]).unwrap(), "ok    firewall");
    watch.was_never_open();

    stage.enroll(&["db-2", "--interface=*"]);
    Host::new().run(&["join", &group, "--hostname=web-1", "--address=10.0.0.1"]).unwrap();
    let names = |group: &str| {
        let all = stage.world.get(&format!("/apis/{group}/hostendpoints"));
        Vec::from_iter(items(&all["items"]).iter().map(|endpoint| endpoint["metadata"]["name"].clone()))
    };
    assert_eq!([names(V1), names(V3)].map(Value::from), [json!(["db-1"]), json!(["db-1", "db-2", "web-1"])]);
    stage.world.until(RESOURCE, "it counts the hosts in v3", |resource| resource["status"]["hosts"] == 3);
    stage.world.until(
        &format!("/apis/{V3}/namespaces/calico-system/networkpolicies/default.serval"),
        "it exists",
        Value::is_object,
    );
    stage.world.run_pods("serval", GATEWAY);
    assert_has(&stage.ctl(&["hosts"]), "web-1");
    stage.world.healthy();
}

#[needs::test(calico, "haproxy")]
fn a_felix_that_reads_the_api_itself_is_told_the_group() {
    let stage = site::cluster("3.32");
    let world = &stage.world;
    let grant =
        "create clusterrolebinding typha --clusterrole=cluster-admin --serviceaccount=calico-system:calico-typha";
    world.cluster.kubectl(&Vec::from_iter(grant.split(' '))).unwrap();
    world.declare(json!({"typhaEndpoint": format!("{GATEWAY}:5473")}));
    let start_typha = || {
        let mut sandbox = Sandbox::new(world, &world.child("deployments", LEGACY), [127, 0, 0, 53].into(), &[]);
        (Process::spawn(LEGACY, &mut sandbox.enter_typha("3.32")).unwrap(), sandbox)
    };
    let typha = start_typha();
    let _front =
        haproxy(&[(SocketAddr::from((GATEWAY, 443)), world.cluster.url["https://".len()..].parse().unwrap(), "")]);
    let enroll =
        |name: &str| stage.enroll(&[name, "--interface=*", "--label=role=db", &format!("--server=https://{GATEWAY}")]);
    let mut metal = Metal::join("3.32", &enroll("db-1"));
    let _agent = metal.agent();
    site::allow_only(&stage, PORTS[0]);
    metal.wait_for_open(&PORTS[..1]);
    let watch = Watch::start(&metal.machine, PORTS[2]);

    begin(&stage);
    eventually("Felix has exited", || !metal.felix.as_mut().unwrap().is_running());
    // Left to itself, as this one is, Felix picks the locked group.
    let mut untold = felix_command("3.32");
    untold.envs(metal.host.felix_env()).env("FELIX_EARLYLOGSEVERITYSCREEN", "info");
    let untold = metal.machine.inside(|| Process::spawn("calico-felix", &mut untold).unwrap());
    thread::scope(|scope| {
        scope.spawn(|| metal.supervise());
        thread::sleep(Duration::from_secs(2));
        finish(&stage);
    });
    let path = world.path("deployments", LEGACY);
    world.until(&path, "it has Typha's variable", |it| variables(it).contains_key("CALICO_API_GROUP"));
    drop(typha);
    let _typha = start_typha();
    allow_only(&stage, PORTS[1]);
    metal.wait_for_open(&PORTS[1..2]);
    let waits = || untold.log().matches("Waiting for datastore to be initialized").count();
    let so_far = waits();
    eventually("the other still waits", || waits() > so_far);
    watch.was_never_open();

    // The signer finds an endpoint that only v3 has.
    Host::new().run(&["join", &enroll(&format!("{0}.{0}", "a".repeat(60)))]).unwrap();
}
