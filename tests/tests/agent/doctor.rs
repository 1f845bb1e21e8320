//! The doctor names the cause of each fault.

use std::{fs, net::TcpStream, process::Command};

use serde_json::json;
use serval_tests::{
    installed::{
        calico::{CALICO_3_32, V1, object},
        stage::{Host, Stage, assert_has},
    },
    nginx,
    process::{eventually, free_port, run},
    tools,
};

const ENDPOINT: &str = "/calico/v1/host/db-1/endpoint/db-1";

/// Checks that the doctor stops at `check`, with this cause and this advice.
#[track_caller]
fn finds(doctor: &mut Command, check: &str, cause: &str, advice: &str) {
    let output = doctor.output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    let (report, remedy) = printed.split_once("\n\n").unwrap_or_else(|| panic!("no fault in:\n{printed}"));
    assert_has(report.lines().last().unwrap(), &format!("FAIL  {check} "));
    assert_has(report.lines().last().unwrap(), cause);
    assert_has(remedy, advice);
    assert_eq!(output.status.code(), Some(1));
}

#[needs::test(install)]
fn a_host_that_gives_another_name_for_its_scope_is_told_both_names() {
    let (stage, address) = (Stage::new(CALICO_3_32, &[]), ([127, 0, 0, 1], free_port()).into());
    stage.declare(address);
    let gateway = stage.replica(address).start();
    let _link = gateway.typha().serve(&[("/calico/v1/Ready", "true")]);
    let (host, names) = (stage.joined(&["db-1"]), r#"enrolled as "db-1", not as "db-2""#);
    finds(&mut host.command(&["doctor", "--hostname=db-2"]), "sync", names, "--hostname");
    let _agent = host.agent(&["--hostname=db-2"]);
    eventually("the status says so", || {
        host.status()["state"] == format!("refused: the server refuses this host: {names}")
    });
}

#[needs::test(install, "nginx", "faketime")]
fn each_fault_is_named_with_its_remedy() {
    let faketime = tools::program("faketime");
    let (stage, gateway) = Stage::with_gateway();
    let (host, world) = (stage.joined(&["db-1"]), &stage.world);
    let doctor = || host.command(&["doctor"]);
    let edited = |from: &str, to: &str| {
        let (original, path) = (host.read("etc/kubeconfig"), host.path("edited"));
        assert_has(&original, from);
        fs::write(&path, original.replace(from, to)).unwrap();
        host.command(&["doctor", "--hostname=db-1", "--kubeconfig", path.to_str().unwrap()])
    };
    let (address, closed) = (gateway.https.to_string(), format!("127.0.0.1:{}", free_port()));

    finds(&mut Host::new().command(&["doctor"]), "kubeconfig", "No such file", "serval-agent join");
    // A label over 63 bytes fails in the resolver, so no query leaves this machine.
    finds(
        &mut edited(&address, &format!("{}.invalid\"\n    tls-server-name: \"a", "a".repeat(64))),
        "name",
        "cannot resolve",
        "DNS",
    );
    finds(&mut edited(&address, &closed), "route", "refused", "load balancer");
    let through = |proxy: &str| edited("server:", &format!("proxy-url: http://{proxy}\n    server:"));
    finds(&mut through(&closed), "route", "refused", "proxy runs");
    finds(&mut edited("127.0.0.1", "localhost"), "certificate", "names someone else", "spec.endpoint");
    finds(&mut edited(&address, &gateway.health.to_string()), "certificate", "TLS handshake", "leads to the gateway");
    finds(
        &mut edited(&address, &world.cluster.url["https://".len()..]),
        "certificate",
        "no CA in the bundle",
        "--ca-file",
    );
    let mut skewed = Command::new(faketime);
    skewed.args(["-f", "-3d"]).arg(doctor().get_program()).arg("doctor").env("DONT_FAKE_MONOTONIC", "1");
    finds(skewed.envs(doctor().get_envs().map(|(k, v)| (k, v.unwrap()))), "clock", "behind the server's", "set-ntp");

    // nginx refuses CONNECT, and by default drops an upgrade.
    let (plain, tls, dir) = (free_port(), free_port(), gateway.setup.dir.path());
    let server = format!(
        "listen 127.0.0.1:{plain}; listen 127.0.0.1:{tls} ssl; ssl_certificate tls.crt; ssl_certificate_key tls.key;
        location / {{ proxy_pass {}; }}",
        gateway.url(),
    );
    let _nginx = nginx::start(dir, &server);
    eventually("nginx listens", || TcpStream::connect(("127.0.0.1", tls)).is_ok());
    finds(&mut through(&format!("127.0.0.1:{plain}")), "proxy", "asking the proxy", "allow CONNECT");
    finds(&mut edited(&address, &format!("127.0.0.1:{tls}")), "tunnel", "426", "WebSocket upgrades");

    let link = gateway.typha().accept();
    finds(&mut doctor(), "sync", "not in sync", "calico-typha");
    link.send(&[("/calico/v1/host/db-10/endpoint/db-10", "{}")]);
    link.in_sync();
    gateway.wait_for_metric("upstream_in_sync", 1);
    finds(&mut doctor(), "datastore", "DatastoreNotReady", "datastoreReady");
    link.send(&[("/calico/v1/Ready", "true")]);
    gateway.wait_for_metric("store_keys", 2);
    finds(&mut doctor(), "HostEndpoint", "has the node db-1,", "servalctl enroll db-1");
    link.send(&[(&format!("{ENDPOINT}-a"), r#"{"name": "absent0"}"#)]);
    gateway.wait_for_metric("store_keys", 3);
    finds(&mut doctor(), "HostEndpoint", "InterfaceMissing", "spec.interfaceName");
    link.send(&[(&format!("{ENDPOINT}-a"), ""), (ENDPOINT, r#"{"name": "*"}"#), ("/other", "1")]);
    gateway.wait_for_metric("store_keys", 4);

    // A kubeconfig that did not come from a join, and then a change in the cluster, with no agent to take it up.
    finds(&mut edited("kind", "kind"), "failsafes", &format!("{address} is not among"), "serval-agent failsafes");
    let ports = json!({"spec": {"failsafeInboundHostPorts": [{"protocol": "TCP", "port": 2222}]}});
    world.apply(vec![object(V1, "FelixConfiguration", None, "node.db-1", ports)]);
    link.send(&[("/calico/v1/host/db-1/config/FailsafeInboundHostPorts", "tcp:2222")]);
    finds(&mut doctor(), "failsafes", "have changed", "serval-agent failsafes");
    assert_has(&host.run(&["failsafes"]).unwrap(), "Noted new failsafe ports");
    assert_has(&host.read("etc/kubeconfig.host"), "tcp:2222");

    finds(&mut doctor(), "agent", "no agent answers", "systemctl enable --now serval-agent");
    assert_has(&host.run(&["status"]).unwrap_err(), "no agent answers");
    let _agent = host.agent(&[]);
    host.wait_until_ready();
    assert_has(&host.run(&["status"]).unwrap_err(), "FelixDown");
    let status = host.status();
    assert_eq!((&status["host"], &status["keys"], &status["clients"]), (&json!("db-1"), &json!(4), &json!(0)));
    assert_has(&run(&mut doctor()).unwrap_err(), "the Felix check failed");

    world.delete("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/tigera-noncluster-host");
    eventually("the rights are gone", || run(&mut doctor()).is_err_and(|error| error.contains("rights")));
    finds(&mut doctor(), "rights", "403", "servalctl manifests");
    stage.ctl(&["revoke", "db-1"]);
    eventually("the token is dead", || run(&mut doctor()).is_err_and(|error| error.contains("token")));
    finds(&mut doctor(), "token", "revoked", "servalctl enroll db-1");
}
