//! Enrolling, joining, rotating and revoking.

use std::{fs, os::unix::fs::PermissionsExt};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde_json::{Value, json};
use serval_tests::{
    host::felix,
    installed::{
        calico::{self, V1, object},
        stage::{ENDPOINTS, Host, Stage, assert_has},
    },
    process::{Process, eventually, run},
    proofs, tools,
};

#[needs::test(install)]
fn a_host_joins_once_and_a_bad_string_changes_nothing() {
    let (stage, gateway) = Stage::with_gateway();
    let _link = gateway.typha().serve(&[("/a", "1")]);
    let replaced = stage.enroll(&["DB-1", "--interface=eth0", "--address=192.0.2.7", "--label=role=db"]);
    let string = stage.enroll(&["db-1"]);
    let endpoint = stage.world.get(&format!("{ENDPOINTS}/db-1"));
    assert_eq!(
        endpoint["metadata"]["labels"],
        json!({"role": "db", "hostendpoint.projectcalico.org/type": "nonclusterhost"})
    );
    assert_eq!(
        endpoint["spec"],
        json!({"node": "db-1", "interfaceName": "eth0", "expectedIPs": ["192.0.2.7"], "profiles": ["projectcalico-default-allow"]})
    );

    let expired = stage.enroll(&["late", "--ttl=1s"]);
    eventually("the controller has removed the expired join", || stage.objects_of("late").len() == 2);
    let other_ca = gateway.setup.pki.ca_path();
    let misled = stage.enroll(&["misled", "--ca-file", other_ca.to_str().unwrap()]);
    let host = Host::new();
    for (bad, cause) in [
        (&string[..string.len() - 40], "mistyped or cut short"),
        (&string.replacen("serval1.W", "serval1.X", 1), "mistyped"),
        ("hello", "mistyped"),
        (&expired, "expired on"),
        (&replaced, "already been used, or was replaced"),
        (&misled, "no CA in the bundle signed it"),
    ] {
        assert_has(&host.run(&["join", bad]).unwrap_err(), cause);
        assert!(host.snapshot().is_empty(), "{cause}");
    }

    // Stopped at its last write, on a host with a kubeconfig of its own.
    fs::create_dir(host.path("etc")).and_then(|()| fs::write(host.path("etc/kubeconfig"), "precious")).unwrap();
    fs::create_dir_all(host.path("state/felix.env")).unwrap();
    assert_has(&host.run(&["join", &string]).unwrap_err(), "cannot write");
    fs::remove_dir(host.path("state/felix.env")).unwrap();
    assert_has(&host.run(&["join", &string]).unwrap(), "as db-1");
    for file in ["etc/kubeconfig", "etc/kubeconfig.token", "state/felix.env"] {
        assert_eq!(fs::metadata(host.path(file)).unwrap().permissions().mode() & 0o077, 0, "{file}");
    }
    let (before, thief) = (host.snapshot(), Host::new());
    assert_eq!(before.values().flatten().filter(|content| *content == b"precious").count(), 1);
    assert_has(&host.run(&["join", &string]).unwrap(), "already, and keeps its credential");
    assert_has(&thief.run(&["join", &string]).unwrap_err(), "already been used");
    assert!(host.snapshot() == before && thief.snapshot().is_empty());
    let fields: Vec<_> = string.split('.').collect();
    eventually("the string's own token is dead", || !stage.accepts(&fields[3..6].join(".")));

    // No expiry, though the cluster caps tokens at an hour.
    let token = host.read("etc/kubeconfig.token");
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1).unwrap()).unwrap();
    let claims: Value = serde_json::from_slice(&claims).unwrap();
    assert_eq!((&claims["sub"], &claims["exp"]), (&json!("system:serviceaccount:serval-hosts:db-1"), &Value::Null));
    let agent = host.agent(&[]);
    agent.felix(felix()).converge(&[("/a", "1")]);
    assert_eq!(agent.felix_env["FELIX_FELIXHOSTNAME"], "db-1");
    assert_eq!(agent.felix_env["FELIX_FAILSAFEOUTBOUNDHOSTPORTS"], "none");

    for forbidden in ["get configmaps", "get secrets", "create token misled", "create token tigera-noncluster-host"] {
        let mut kubectl = stage.world.cluster.kubectl_command(&host.path("etc/kubeconfig")).unwrap();
        assert_has(&run(kubectl.args(["-n", "serval-hosts"]).args(forbidden.split(' '))).unwrap_err(), "forbidden");
    }
    lists(&stage);
}

fn lists(stage: &Stage) {
    let file = stage.world.cluster.dir().join("hosts.csv");
    let enroll = |list: &str| {
        fs::write(&file, list).unwrap();
        run(stage.servalctl(&["enroll", "--file"]).arg(&file))
    };
    stage.world.apply(vec![object("v1", "Node", None, "a-node", json!({})), calico::host_endpoint(V1, "taken", false)]);
    stage.world.send("PATCH", &format!("{ENDPOINTS}/taken"), json!({"spec": {"node": "other"}}));
    for (list, cause) in [
        ("host,ip\nweb-1,192.0.2.1\nweb-2,192.0.2.300\n", "row 3: \"192.0.2.300\" is not an IP address"),
        ("web-1\na-node\n", "row 2 (a-node): the cluster has a Node"),
        ("host,nic\nweb-1,*\n\ntaken,*\n", "row 4 (taken): the HostEndpoint taken exists"),
    ] {
        assert_has(&enroll(list).unwrap_err(), cause);
    }
    assert!(stage.objects_of("web-1").is_empty());

    stage.veto_endpoint("vetoed");
    assert_has(&enroll("host,nic\nweb-1,*\nvetoed,*\n").unwrap_err(), "row 3 (vetoed): cannot make its HostEndpoint");
    eventually("nothing of it is left", || stage.objects_of("vetoed").is_empty());

    let printed = enroll("\u{feff}Host name;NIC;Deny\r\nweb-1;*;no\r\nweb-2;*;yes\r\n").unwrap();
    assert_eq!(printed.lines().map(|line| &line[..14]).collect::<Vec<_>>(), ["web-1,serval1.", "web-2,serval1."]);
    assert_eq!(stage.world.get(&format!("{ENDPOINTS}/web-2"))["spec"], json!({"node": "web-2", "interfaceName": "*"}));
    fs::write(&file, printed.lines().last().unwrap()).unwrap();
    let host = Host::new();
    assert_has(&run(host.command(&["join", "-"]).stdin(fs::File::open(&file).unwrap())).unwrap(), "as web-2");
}

#[needs::test(install)]
fn a_credential_is_rotated_and_then_revoked() {
    let (stage, gateway) = Stage::with_gateway();
    let link = gateway.typha().serve(&[("/a", "1")]);
    let host = stage.joined(&["db-1", "--interface=*"]);
    let token = || host.read("etc/kubeconfig.token");
    let first = token();
    assert_has(&host.run(&["rotate"]).unwrap(), "no new credential");

    // The gateway cannot see a Secret go, so a command that dooms one also ends its proofs.
    let ends_proofs = |command: &[&str]| {
        let (token, proof) = (token(), proofs::obtain(&gateway, "db-1", &token()).unwrap());
        eventually("the proof counts", || proofs::show(&gateway, &token, &proof) == (101, "accepted"));
        stage.ctl(command);
        eventually("it takes a review", || proofs::show(&gateway, &token, &proof) == (101, "withdrawn"));
    };

    // Twice, as after an interruption. Then the host's side is stopped before the token, and after it.
    ends_proofs(&["rotate", "db-1"]);
    stage.ctl(&["rotate", "--all"]);
    let objects = stage.objects_of("db-1");
    assert_eq!(objects.iter().filter(|name| name.starts_with("secret/")).count(), 2);
    fs::create_dir(host.path("etc/kubeconfig.spent")).unwrap();
    assert_has(&host.run(&["rotate"]).unwrap_err(), "cannot write");
    assert!(token() == first && stage.accepts(&first));
    fs::remove_dir(host.path("etc/kubeconfig.spent")).unwrap();
    let set_verbs = |verbs: Value| {
        let role = "/apis/rbac.authorization.k8s.io/v1/namespaces/serval-hosts/roles/serval-envelopes";
        stage.world.send(
            "PATCH",
            role,
            json!({"rules": [{"apiGroups": [""], "resources": ["configmaps"], "verbs": verbs}]}),
        );
        let can_i = [
            "auth",
            "can-i",
            "delete",
            "configmaps",
            "-n=serval-hosts",
            "--as=system:serviceaccount:serval-hosts:db-1",
        ];
        eventually("the role holds", || stage.world.cluster.kubectl(&can_i).is_ok() == verbs[1].is_string());
    };
    set_verbs(json!(["get"]));
    assert_has(&host.run(&["rotate"]).unwrap_err(), "cannot spend the old credential");
    let second = token();
    assert!(second != first && stage.accepts(&first) && stage.accepts(&second));
    set_verbs(json!(["get", "delete"]));
    assert_has(&host.run(&["rotate"]).unwrap(), "Took up");
    eventually("the old credential is dead", || !stage.accepts(&first));

    // A running agent needs no command, and its client notices nothing.
    let agent = host.agent(&["--rotation-check=500ms"]);
    let mut client = agent.felix(felix());
    client.converge(&[("/a", "1")]);
    stage.ctl(&["rotate", "db-1"]);
    agent.process.wait_for_output("took up a new credential").unwrap();
    eventually("only the account and one credential are left", || stage.objects_of("db-1").len() == 2);
    assert_ne!(token(), second);
    link.send(&[("/a", "2")]);
    client.converge(&[("/a", "2")]);
    ends_proofs(&["enroll", "db-1", "--new-credential"]);

    let kubectl = |path: &str| {
        let mut command = stage.world.cluster.kubectl_command(&host.path("etc/kubeconfig")).unwrap();
        command.args(["get", "-v=6", "--raw", path]);
        command
    };
    let mut watch =
        Process::spawn("kubectl", &mut kubectl("/apis/certificates.k8s.io/v1/certificatesigningrequests?watch=1"))
            .unwrap();
    watch.wait_for_output("200 OK").unwrap();
    let (pending, revoked) = (stage.enroll(&["db-1"]), std::time::Instant::now());
    stage.ctl(&["revoke", "db-1"]);
    watch.wait().unwrap();
    eventually("the tunnel is closed", || host.status()["inSync"] == false);
    println!("the watch and the tunnel closed within {:.1?} of revoke", revoked.elapsed());
    assert_has(&run(&mut kubectl("/version")).unwrap_err(), "401");
    assert_has(&Host::new().run(&["join", &pending]).unwrap_err(), "revoked");
    eventually("nothing of it is left", || stage.objects_of("db-1").is_empty());

    assert_has(&run(&mut stage.servalctl(&["revoke", "db-1"])).unwrap_err(), "db-1 is not enrolled");
    assert_has(&stage.ctl(&["revoke", "db-1", "--delete-endpoint"]), "Deleted HostEndpoint db-1");
    // The same name again: the agent comes back by itself once the host has joined.
    host.run(&["join", &stage.enroll(&["db-1"])]).unwrap();
    host.wait_until_ready();
}

#[test]
fn every_program_has_a_version_and_two_have_completions() {
    for program in ["serval-gateway", "serval-agent", "serval-controller", "servalctl", "serval-loadtest"] {
        let version = run(tools::serval(program).arg("--version")).unwrap();
        assert_eq!(version, format!("{program} {}\n", env!("CARGO_PKG_VERSION")));
    }
    for (program, typed, offered) in [("servalctl", "enr", "enroll"), ("serval-agent", "doc", "doctor")] {
        let script = run(tools::serval(program).args(["completions", "bash"])).unwrap();
        let function = script.split('(').next().unwrap();
        let complete =
            format!("COMP_WORDS=({program} {typed}) COMP_CWORD=1; {function} {program} {typed}; echo $COMPREPLY");
        let answer = run(std::process::Command::new("bash").arg("-c").arg(format!("{script}\n{complete}")));
        assert_eq!(answer.unwrap().trim(), offered);
    }
}
