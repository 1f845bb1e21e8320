//! A new endpoint and a new CA under running agents. The test is Typha, and passes the beacon's labels on.

use std::{fs, net::SocketAddr, process::Command};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use serval_beacon::Beacon;
use serval_enrollment::Directions;
use serval_tests::{
    installed::{
        calico,
        keys::Pair,
        kubelet,
        stage::{Host, Stage, assert_has},
        world::{RESOURCE, text},
    },
    network::{self, GATEWAY},
    process::{eventually, run},
    proxies::haproxy,
};

const CA: &str = "/api/v1/namespaces/serval-system/secrets/serval-ca";
const OLD: &str = "https://192.0.2.1:8449";
const NEW: &str = "https://192.0.2.2:8443";
const BEACON: &str = "/api/v1/namespaces/serval-system/serviceaccounts/serval-beacon";

fn with_fleet(test: impl FnOnce(&Stage)) {
    network::become_cluster();
    network::sh("ip address add 192.0.2.2/24 dev bridge0");
    let stage = Stage::with_groups(calico::CALICO_3_32, &[]);
    stage.world.declare(json!({"endpoint": OLD, "scaling": {"maxReplicas": 1}}));
    let gateway = stage.replica((GATEWAY, 8449).into()).start();
    let link = gateway.typha().serve(&[("/calico/v1/Ready", "true")]);
    let announce = || {
        let label = &stage.world.get(BEACON)["metadata"]["labels"][Directions::LABEL];
        let labels = json!({format!("pcsa.{}", Directions::LABEL): label});
        link.send(&[(str::from_utf8(Beacon::KEY).unwrap(), &labels.to_string())]);
    };
    kubelet::during(&stage.world, gateway.setup.dir.path(), announce, || test(&stage));
}

/// The endpoint and the CAs in a host's kubeconfig.
fn kept(host: &Host) -> (String, String) {
    let kubeconfig = host.read("etc/kubeconfig");
    let field =
        |name| kubeconfig.lines().find_map(|line| line.trim().strip_prefix(name)).unwrap_or_default().trim_matches('"');
    let authorities = BASE64_STANDARD.decode(field("certificate-authority-data: ")).unwrap();
    (field("server: ").to_owned(), String::from_utf8(authorities).unwrap())
}

#[track_caller]
fn comes_to_trust(host: &Host, cas: &[&str]) {
    eventually("the host trusts exactly those CAs", || kept(host).1 == cas.concat());
}

fn status(stage: &Stage) -> Value {
    serde_json::from_slice(&stage.servalctl(&["status", "--json"]).output().unwrap().stdout).unwrap()
}

#[track_caller]
fn refused(stage: &Stage, command: &[&str], causes: &[&str]) {
    eventually(&format!("{command:?} is refused for {causes:?}"), || {
        let error = run(stage.servalctl(command).arg("--timeout=1s")).unwrap_err();
        causes.iter().all(|cause| error.contains(cause))
    });
}

fn kubectl_gets_in(stage: &Stage, host: &Host) {
    let kubectl = stage.world.cluster.kubectl_command(&host.path("etc/kubeconfig"));
    run(kubectl.unwrap().args(["get", "--raw", "/version"])).unwrap();
}

#[needs::test(install, crds, root, "haproxy")]
fn hosts_move_to_a_new_endpoint_and_a_new_ca_and_none_is_stranded() {
    with_fleet(|stage| {
        let group = stage.group(&["create", "web", "--cidr=192.0.2.0/24"]);
        let [host, off] = [Host::new(), stage.joined(&["off"])];
        let join = ["join", &group, "--hostname=web-1"];
        host.run(&join).unwrap();
        let _agent = host.agent(&["--log-level=debug"]);
        host.wait_until_ready();
        let first = off.agent(&[]);
        eventually("the controller has seen it", || stage.ctl(&["hosts", "off"]).contains("Connected"));
        off.wait_until_ready();
        drop(first);

        // Nothing answers at the new endpoint yet.
        stage.world.send("PATCH", RESOURCE, json!({"spec": {"endpoint": NEW}}));
        let stays = format!("web-1: it leads to {OLD}: {NEW} does not work: connecting to");
        refused(
            stage,
            &["endpoint", "drop", OLD],
            &[&stays, "off: it is not connected", "the string of the group web"],
        );
        assert_eq!((kept(&host).0.as_str(), &host.status()["inSync"]), (OLD, &json!(true)));
        let balancer = || haproxy(&[(NEW[8..].parse().unwrap(), SocketAddr::from((GATEWAY, 8449)), "")]);
        let front = balancer();
        eventually("it has moved", || host.status()["server"] == format!("{NEW}/"));
        assert_has(&host.read("etc/kubeconfig.host"), "192.0.2.2:8443");
        drop(front);
        eventually("it has fallen back", || kept(&host).0 == OLD && host.status()["inSync"] == true);
        let _front = balancer();
        eventually("it has moved again", || kept(&host).0 == NEW);

        let old_ca = Pair::of(&stage.world.get(CA)).cert;
        let unused = stage.enroll(&["later"]);
        stage.ctl(&["ca", "rotate"]);
        assert_has(&run(&mut stage.servalctl(&["ca", "rotate"])).unwrap_err(), "a change is under way");
        let new_ca = Pair::of(&stage.world.get(&format!("{CA}-rotation"))).cert;
        comes_to_trust(&host, &[&old_ca, &new_ca]);
        refused(
            stage,
            &["ca", "advance"],
            &["off: it is not connected", "the join string of later: it does not trust"],
        );
        stage.group(&["string", "web"]);
        eventually("only those two are not ready", || {
            let status = status(stage);
            let names = Vec::from_iter(status["notReady"].as_object().unwrap().keys().map(String::as_str));
            status["caRotation"] == "TrustBoth" && names == ["off", "the join string of later"]
        });

        // Even a forced stage lets them in, since the old CA has signed the new one.
        stage.ctl(&["ca", "advance", "--force"]);
        refused(stage, &["ca", "advance"], &["off: it is not connected"]);
        let served = Pair::of(&stage.world.child("secrets", "serval-key-pair"));
        assert!(served.verifies(&new_ca, &[]) && !served.verifies(&old_ca, &[]));
        kubectl_gets_in(stage, &host);
        let later = Host::new();
        later.run(&["join", &unused]).unwrap();
        let _agents = [off.agent(&[]), later.agent(&[])];
        stage.ctl(&["endpoint", "drop", "192.0.2.1"]);
        assert_has(&stage.ctl(&["ca", "advance"]), "The change is done");
        for host in [&host, &off, &later] {
            comes_to_trust(host, &[&new_ca]);
            assert_eq!(kept(host).0, NEW);
            kubectl_gets_in(stage, host);
        }
        assert_eq!(Pair::of(&stage.world.get(CA)).cert, new_ca);
        assert!(!Pair::of(&stage.world.child("secrets", "serval-key-pair")).names().contains("192.0.2.1"));
        assert_has(&run(&mut stage.servalctl(&["ca", "undo"])).unwrap_err(), "cannot be undone");
        assert_has(&host.run(&join).unwrap(), "already, and keeps its credential");
        stage.world.healthy();
    });
}

#[needs::test(install, crds, root)]
#[ignore = "slow: it changes the CA five times"]
fn the_ca_moves_to_and_from_the_users_own_secret_is_undone_and_outlives_its_loss() {
    with_fleet(|stage| {
        let (world, host) = (&stage.world, stage.joined(&["db-1"]));
        let [own, public] = ["own", "public"].map(Pair::ca);
        let (mut supplied, leaf) =
            (own.issue("a", &["192.0.2.1"], 90).secret("calico-system", "own"), public.issue("b", &["192.0.2.1"], 90));
        supplied["data"]["ca.crt"] = BASE64_STANDARD.encode(&own.cert).into();
        let stranger = own.issue("c", &["elsewhere.example"], 90).secret("calico-system", "stranger");
        world.apply(vec![
            supplied,
            stranger,
            Pair { cert: leaf.cert + &public.cert, ..leaf }.secret("calico-system", "public"),
        ]);
        fs::write(host.path("system.crt"), &own.cert).unwrap();
        let trusting = |mut command: Command| {
            command.env("SSL_CERT_FILE", host.path("system.crt"));
            command
        };
        let _agent = serval_tests::agent::Agent::start(
            &mut trusting(host.command(&["run", "--listen=127.0.0.1:0"])),
            &host.path("state"),
        );
        let servals = || Pair::of(&world.get(CA)).cert;
        let change = |options: &[&str]| {
            stage.ctl(&[&["ca", "rotate"], options].concat());
            stage.ctl(&["ca", "advance"]);
            stage.ctl(&["ca", "advance"])
        };
        for (options, cause) in [
            ("--to-secret=public", "give --public-ca"),
            ("--to-secret=stranger --public-ca", "does not name 192.0.2.1"),
        ] {
            assert_has(&run(stage.servalctl(&["ca", "rotate"]).args(options.split(' '))).unwrap_err(), cause);
        }

        for command in ["rotate --to-secret=own", "advance", "undo", "undo"] {
            run(stage.servalctl(&["ca"]).args(command.split(' '))).unwrap();
        }
        comes_to_trust(&host, &[&servals()]);
        kubectl_gets_in(stage, &host);

        assert_has(&change(&["--to-secret=own"]), "spec.servingSecretName is now own");
        comes_to_trust(&host, &[&own.cert]);
        stage.ctl(&["ca", "rotate", "--to-secret=public", "--public-ca"]);
        stage.ctl(&["ca", "advance"]);
        assert_has(&kept(&host).1, "public CAs follow");
        refused(stage, &["ca", "advance"], &["db-1: it cannot do without the pinned CAs", "no CA in the bundle"]);
        fs::write(host.path("system.crt"), &public.cert).unwrap();
        stage.ctl(&["ca", "advance"]);
        comes_to_trust(&host, &[]);
        assert_has(&change(&[]), "spec.servingSecretName is now unset");
        comes_to_trust(&host, &[&servals()]);

        world.delete(CA);
        world.degraded("CertificateError", "it has vanished");
        change(&[]);
        comes_to_trust(&host, &[&servals()]);
        kubectl_gets_in(stage, &host);
        world.healthy();
    });
}

#[needs::test(install, crds, root)]
#[ignore = "slow: it needs a cluster of its own"]
fn a_ca_that_does_not_work_never_replaces_one_that_does() {
    with_fleet(|stage| {
        let host = stage.joined(&["db-1"]);
        let (_agent, before) = (host.agent(&[]), kept(&host));
        eventually("it has the directions", || host.path("etc/kubeconfig.directions").exists());
        let sound = Directions::parse(text(&stage.world.get(Directions::PATH)["data"][Directions::KEY])).unwrap();
        stage.controller.process.signal(rustix::process::Signal::STOP).unwrap();
        let stranger = serval_tls::certificates(&Pair::ca("stranger").cert).unwrap()[0].to_vec();
        for (authority, cause) in [(stranger, "no CA in the bundle signed it"), (b"junk".to_vec(), "not valid X.509")] {
            let (authorities, retired) = (serval_enrollment::Trust(vec![authority]), sound.authorities.fingerprints());
            let wrong = Directions { authorities, retired, ..sound.clone() };
            stage.world.send("PATCH", Directions::PATH, json!({"data": {Directions::KEY: wrong.text()}}));
            let label = Directions::announcement(&wrong.hash(), 0);
            stage.world.send("PATCH", BEACON, json!({"metadata": {"labels": {Directions::LABEL: label}}}));
            eventually("it says why it stays", || text(&host.status()["notFollowing"]).contains(cause));
            eventually("the operator sees it", || text(&status(stage)["notReady"]["db-1"]).contains(cause));
            assert_eq!(kept(&host), before);
        }
    });
}
