//! Machines that enroll themselves through a group, and are removed when they are gone.

use std::{
    collections::BTreeSet,
    fs,
    net::{Ipv4Addr, SocketAddr},
    thread,
    time::{Duration, Instant},
};

use rustix::process::Signal;
use serde_json::{Value, json};
use serval_tests::{
    cluster::write_kubeconfig,
    events,
    gateway::Gateway,
    installed::{
        calico::{self, V1, object},
        stage::{ENDPOINTS, Host, Stage, assert_has},
        world::{is_write, items, text},
    },
    network::{self, GATEWAY},
    process::{Process, eventually, free_port, run, wait_for},
    typha::Link,
};

const CLAIMS: &str = "/apis/serval.internal/v1/hostclaims";
const GROUPS: &str = "/apis/serval.internal/v1/hostgroups";
const READY: (&str, &str) = ("/calico/v1/Ready", "true");
const BEACON_KEY: &str = "/calico/v1/policy/profile/ksa.serval-system.serval-beacon/labels";

fn start(address: SocketAddr) -> (Stage, Gateway, Link) {
    let stage = Stage::with_groups(calico::CALICO_3_32, &[]);
    stage.declare(address);
    let gateway = stage.replica(address).start();
    let link = gateway.typha().serve(&[READY]);
    (stage, gateway, link)
}

fn join(host: &Host, string: &str, name: &str, address: &str) -> Result<String, String> {
    host.run(&["join", string, "--hostname", name, "--address", address])
}

#[needs::test(install)]
fn a_group_grants_only_what_is_within_its_bounds() {
    let (stage, _gateway, _link) = start((Ipv4Addr::LOCALHOST, free_port()).into());
    let create = ["create", "web", "--cidr=10.0.0.0/24", "--label=role=web", "--name-pattern=web-*", "--max-hosts=3"];
    let string = stage.group(&create);
    assert_eq!(stage.group(&create), string);
    for span in ["--expires=90d", "--expires=91d"] {
        stage.group(&["create", "later", "--cidr=10.2.0.0/24", span]);
    }
    let differing = run(&mut stage.servalctl(&["group", "create", "web", "--cidr=10.0.0.0/16", "--deny"]));
    assert_has(
        &differing.unwrap_err(),
        "cidrs: 10.0.0.0/24 -> 10.0.0.0/16, profiles: projectcalico-default-allow -> none",
    );

    let first = Host::new();
    assert_has(&join(&first, &string, "WEB-1", "10.0.0.1").unwrap(), "as web-1");
    let endpoint = stage.world.get(&format!("{ENDPOINTS}/web-1"));
    let labels = json!({"role": "web", "serval/group": "web", "hostendpoint.projectcalico.org/type": "nonclusterhost"});
    let spec = json!({"node": "web-1", "interfaceName": "*", "expectedIPs": ["10.0.0.1"], "profiles": ["projectcalico-default-allow"]});
    assert_eq!((&endpoint["metadata"]["labels"], &endpoint["spec"]), (&labels, &spec));
    let joined = first.snapshot();
    assert_has(&join(&first, &string, "web-1", "10.0.0.1").unwrap(), "has joined");
    assert_has(&join(&first, &string, "web-1", "10.0.0.9").unwrap(), "Warning: it joined with the addresses 10.0.0.1");
    assert!(first.snapshot() == joined);

    let status = json!({"status": {"addresses": [{"type": "InternalIP", "address": "10.0.0.200"}]}});
    stage.world.send("POST", "/api/v1/nodes", object("v1", "Node", None, "web-node", status));
    stage.enroll(&["web-static", "--address=10.0.0.100"]);
    let refused = |string: &str, name: &str, address: &str, cause: &str| {
        let host = Host::new();
        assert_has(&join(&host, string, name, address).unwrap_err(), cause);
        assert!(host.snapshot().is_empty(), "{cause}");
    };
    for (name, address, cause) in [
        ("db-1", "10.0.0.2", "the name db-1 does not match web-*"),
        ("web-2", "10.0.1.2", "the address 10.0.1.2 is outside the ranges of the group web"),
        ("web-1", "10.0.0.2", "the name web-1 is taken by another host"),
        ("web-2", "10.0.0.1", "the address 10.0.0.1 is taken by another host"),
        ("web-static", "10.0.0.2", "the name web-static is taken"),
        ("web-2", "10.0.0.100", "the address 10.0.0.100 is taken"),
        ("web-node", "10.0.0.2", "the name web-node is taken by a Node"),
        ("web-2", "10.0.0.200", "the address 10.0.0.200 is taken by a Node"),
    ] {
        refused(&string, name, address, cause);
    }

    // Stopped at its last write, after the cluster has made everything.
    let second = Host::new();
    fs::create_dir_all(second.path("state/felix.env")).unwrap();
    assert_has(&join(&second, &string, "web-2", "10.0.0.2").unwrap_err(), "cannot write");
    fs::remove_dir(second.path("state/felix.env")).unwrap();
    let snapshot = second.clone_disk();
    assert_has(&join(&second, &string, "web-2", "10.0.0.2").unwrap(), "Joined");
    assert!(!second.path("etc/kubeconfig.claim").exists() && stage.objects_of("web-2").len() == 2);
    second.run(&["join", &stage.enroll(&["web-2", "--new-credential"])]).unwrap();
    assert_has(&join(&snapshot, &string, "web-2", "10.0.0.2").unwrap_err(), "has had a new credential");
    assert_has(&join(&second, &string, "web-2", "10.0.0.2").unwrap(), "has joined");

    stage.veto_endpoint("web-vetoed");
    assert_has(&join(&Host::new(), &string, "web-vetoed", "10.0.0.3").unwrap_err(), "cannot make its HostEndpoint");
    eventually("nothing of it is left", || stage.objects_of("web-vetoed").is_empty());

    // Six machines race for one address, which is also the last place.
    let racer = |number| join(&Host::new(), &string, &format!("web-racer-{number}"), "10.0.0.3").is_ok();
    let winners =
        thread::scope(|scope| [0, 1, 2, 3, 4, 5].map(|n| scope.spawn(move || racer(n))).map(|it| it.join().unwrap()));
    assert_eq!(winners.iter().filter(|won| **won).count(), 1);
    refused(&string, "web-4", "10.0.0.4", "the group web is full");
    assert_eq!(stage.members("web").unwrap().len(), 3);
    assert_eq!(stage.world.get(CLAIMS)["items"], json!([]));
    assert_eq!(events::of_hosts(&stage.world)[0], "Enrolled web-1 (by its claim on the group web)");
    let enrollments = ["web-1", "web-2", "web-vetoed"].map(|host| events::of_host(&stage.world, host).len());
    assert_eq!(enrollments, [1, 2, 0], "web-2 was given a new credential");
    a_string_opens_nothing_else(&stage, &string, &first);

    stage.group(&["create", "web", "--cidr=10.0.0.0/24", "--max-hosts=9", "--expires=2020-01-01", "--update"]);
    refused(&string, "web-4", "10.0.0.4", "the group web expired on 2020-01-01");
    assert_has(&stage.ctl(&["group", "list"]), "Expired");

    // As from Git: the file has no secret, and the string is asked for afterwards.
    let file = stage.ctl(&["group", "create", "db", "--cidr=10.1.0.0/24", "--deny", "--dry-run"]);
    stage.world.cluster.apply(&file).unwrap();
    let old = stage.group(&["string", "db"]);
    join(&Host::new(), &old, "db-1", "10.1.0.1").unwrap();
    let spec = json!({"node": "db-1", "interfaceName": "*", "expectedIPs": ["10.1.0.1"]});
    assert_eq!(stage.world.get(&format!("{ENDPOINTS}/db-1"))["spec"], spec);
    let forwarding =
        |host: &str| stage.world.get(&format!("{ENDPOINTS}/{host}"))["metadata"]["labels"]["serval/forwarding"].take();
    assert_eq!(forwarding("db-1"), "closed");
    stage.group(&["create", "db", "--cidr=10.1.0.0/24", "--interface=*", "--no-router"]);
    let routers = stage.group(&["create", "edge", "--cidr=10.3.0.0/24", "--deny", "--router"]);
    join(&Host::new(), &routers, "edge-1", "10.3.0.1").unwrap();
    assert_eq!(forwarding("edge-1"), "open");
    for (spec, cause) in [(json!({"removeAfter": "59s"}), "at least 1m"), (json!({"cidrs": ["10.0.0.1"]}), "a range")] {
        assert_has(
            &stage.world.try_send("PATCH", &format!("{GROUPS}/db"), &json!({"spec": spec})).1.to_string(),
            cause,
        );
    }
    let new = stage.group(&["rotate", "db"]);
    eventually("the old string is dead", || !stage.accepts(&token_of(&old)));
    refused(&old, "db-2", "10.1.0.2", "`servalctl group rotate` has replaced this string");
    join(&Host::new(), &new, "db-2", "10.1.0.2").unwrap();

    stage.ctl(&["group", "delete", "db"]);
    stage.ctl(&["group", "delete", "db", "--ignore-not-found"]);
    refused(&new, "db-3", "10.1.0.3", "the group db was deleted");
    assert_eq!(stage.members("db").unwrap().len(), 2);
    stage.ctl(&["revoke", "-l", "serval/group=db", "--delete-endpoint"]);
    assert_eq!(stage.members("db"), Some(BTreeSet::new()));
}

fn token_of(string: &str) -> String {
    Vec::from_iter(string.split('.'))[3..6].join(".")
}

/// As a thief, both at the gateway and straight at the API server.
fn a_string_opens_nothing_else(stage: &Stage, string: &str, joined: &Host) {
    let (cluster, thief) = (&stage.world.cluster, Host::new());
    let direct = thief.path("direct");
    write_kubeconfig(&direct, &cluster.url, &cluster.ca(), &token_of(string)).unwrap();
    let relayed = thief.path("relayed");
    let own_token = joined.path("etc/kubeconfig.token");
    fs::write(thief.path("token"), token_of(string)).unwrap();
    let stolen =
        joined.read("etc/kubeconfig").replace(own_token.to_str().unwrap(), thief.path("token").to_str().unwrap());
    fs::write(&relayed, stolen).unwrap();
    let post = |kubeconfig: &std::path::Path, metadata: Value| {
        let spec = json!({"host": "x", "addresses": [], "publicKey": ""});
        let claim =
            json!({"apiVersion": "serval.internal/v1", "kind": "HostClaim", "metadata": metadata, "spec": spec});
        fs::write(thief.path("claim"), claim.to_string()).unwrap();
        run(cluster
            .kubectl_command(kubeconfig)
            .unwrap()
            .args(["create", "--raw", CLAIMS, "-f"])
            .arg(thief.path("claim")))
    };
    for kubeconfig in [&direct, &relayed] {
        let get = |path: &str| run(cluster.kubectl_command(kubeconfig).unwrap().args(["get", "--raw", path]));
        for path in
            [CLAIMS, GROUPS, "/api/v1/nodes/a", "/api/v1/namespaces/serval-hosts/configmaps/a", "/typha", "/hosts"]
        {
            assert_has(&get(path).unwrap_err(), "Forbidden");
        }
        for name in ["web.00", "web.z", "web", "db.0", "web.0.0"] {
            assert_has(&post(kubeconfig, json!({"name": name})).unwrap_err(), "only that group's claims");
        }
        assert_has(&post(kubeconfig, json!({"generateName": "web.a"})).unwrap_err(), "only that group's claims");
        assert_has(&post(kubeconfig, json!({"name": "web.0", "finalizers": ["a/b"]})).unwrap_err(), "no metadata");
    }
    let padded = json!({"name": "web.0", "managedFields": [{"manager": "x".repeat(9000)}]});
    assert_has(&post(&relayed, padded).unwrap_err(), "8192");
    post(&relayed, json!({"name": "web.0"})).unwrap();
    assert_has(&post(&joined.path("etc/kubeconfig"), json!({"name": "web.1"})).unwrap_err(), "Forbidden");
    stage.world.until(&format!("{CLAIMS}/web.0"), "it is refused", |claim| claim["status"]["refusal"].is_object());
}

/// The pod proxy refuses loopback, so this has a network of its own.
#[needs::test(install, root)]
fn hosts_that_vanish_are_removed_but_an_outage_removes_nobody() {
    const REMOVE_AFTER: Duration = Duration::from_secs(60);
    network::become_cluster();
    let (stage, mut gateway, link) = start((GATEWAY, 8449).into());
    stage.world.run_pods("serval", GATEWAY);
    let string = stage.group(&["create", "web", "--cidr=10.0.0.0/24", "--label=role=web", "--ephemeral=1m"]);
    let name = |number: usize| format!("web-{number:02}");
    let hosts = Vec::from_iter((0..20).map(|_| Host::new()));
    let mut agents: Vec<Process> = thread::scope(|scope| {
        let boot = |number: usize| {
            join(&hosts[number], &string, &name(number), &format!("10.0.0.{number}")).unwrap();
            hosts[number].agent(&[]).process
        };
        let booting = Vec::from_iter((0..20).map(|number| scope.spawn(move || boot(number))));
        booting.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    stage.enroll(&["waiting", "--interface=*", "--label=role=web"]);
    stage.enroll(&["bare", "--no-endpoint"]);
    let list = |flags: &[&str]| {
        let printed = stage.servalctl(&[&["hosts", "--json"], flags].concat()).output().unwrap().stdout;
        items(&serde_json::from_slice::<Value>(&printed).unwrap()["hosts"]).to_vec()
    };
    let names = |flags: &[&str]| Vec::from_iter(list(flags).iter().map(|row| text(&row["host"]).to_owned()));
    let recorded =
        || stage.world.get("/api/v1/namespaces/serval-system/configmaps").to_string().matches(":null").count();
    eventually("the controller has seen all twenty", || recorded() == 20);
    assert_eq!(names(&["--state=never-joined"]), ["bare", "waiting"]);
    assert_eq!(list(&["web-07"])[0]["addresses"], json!(["10.0.0.7"]));
    assert_has(&run(&mut stage.servalctl(&["hosts", "web-07", "typo"])).unwrap_err(), "no such host: typo");

    agents.truncate(10);
    let vanished = Instant::now();
    let gone = || list(&["-l", "role=web", "--state=Gone"]);
    eventually("ten are gone, since a known time", || {
        gone().iter().filter(|row| row["goneSince"].is_string()).count() == 10
    });
    assert_eq!(names(&["--state=Gone"]), Vec::from_iter((10..20).map(name)));
    clones_are_named(&stage, &hosts[0], &link, &list);
    let left = wait_for("a host is removed", || {
        stage.members("web").filter(|left| left.len() < 20).map(|_| vanished.elapsed())
    });
    assert!(left >= REMOVE_AFTER, "{left:?}");
    let survivors = Some(BTreeSet::from_iter((0..10).map(name)));
    eventually("the ten have lost their identities and endpoints", || stage.members("web") == survivors);
    println!("they were removed {:.0?} after they vanished", vanished.elapsed());
    assert_eq!(events::of_host(&stage.world, "web-19"), ["Enrolled", "Revoked"]);
    join(&hosts[19], &string, "web-new", "10.0.0.19").unwrap();
    stage.ctl(&["revoke", "web-new", "--delete-endpoint"]);

    let writes = || stage.world.requests().into_iter().filter(is_write).count();
    let before = writes();
    gateway.process.signal(Signal::KILL).unwrap();
    thread::sleep(REMOVE_AFTER + Duration::from_secs(25));
    assert_eq!(stage.members("web"), survivors);
    assert_has(&stage.ctl(&["group", "list"]), "removal is paused");
    assert!(writes() - before <= 2 * 16, "{} writes", writes() - before);

    // One host stays away, and its time outlives the gateway's process.
    agents.pop();
    gateway.start_again();
    let _link = gateway.typha().serve(&[READY]);
    eventually("the others are back", || names(&["--state=Gone"]) == ["web-09"]);
    let since = text(&gone()[0]["goneSince"]).to_owned();
    let ago =
        run(std::process::Command::new("sh").args(["-c", "echo $(($(date +%s) - $(date +%s -d \"$0\")))", &since]));
    assert!(ago.unwrap().trim().parse::<u64>().unwrap() >= 60, "{since}");
    assert_eq!(stage.members("web"), survivors);
}

fn clones_are_named(stage: &Stage, original: &Host, link: &Link, list: &impl Fn(&[&str]) -> Vec<Value>) {
    let copy = original.clone_disk();
    let agent = copy.agent(&[]);
    eventually("the cluster names both", || list(&["--state=SharedCredential"]).len() == 2);
    // As Typha passes the beacon's labels on.
    let pass_on = || {
        let labels =
            stage.world.get("/api/v1/namespaces/serval-system/serviceaccounts/serval-beacon")["metadata"]["labels"]
                .take();
        let labels: Value =
            labels.as_object().unwrap().iter().map(|(name, value)| (format!("pcsa.{name}"), value.clone())).collect();
        link.send(&[(BEACON_KEY, &labels.to_string())]);
    };
    let knows = |host: &Host| items(&host.status()["faults"]).iter().any(|fault| fault["name"] == "SharedCredential");
    eventually("both machines know", || (pass_on(), knows(original) && knows(&copy)).1);
    drop(agent);
    eventually("the original is cleared", || (pass_on(), !knows(original)).1);
}

/// It prints figures, which mean most for release builds.
#[test]
#[ignore = "slow: joins 1,000 hosts and lists 10,000, and needs root"]
fn a_thousand_hosts_join_and_ten_thousand_are_listed() {
    use serval_loadtest::fleet::{FleetPlan, FleetTarget, KeyCatalog, SimulatedFleet};

    network::become_cluster();
    serval_loadtest::machine::make_room_for(10_000).unwrap();
    let (mut stage, gateway, _link) = start((GATEWAY, 8449).into());
    stage.world.run_pods("serval", GATEWAY);
    let string = stage.group(&[
        "create",
        "web",
        "--cidr=10.0.0.0/16",
        "--label=role=web",
        "--max-hosts=10000",
        "--ephemeral=1h",
    ]);
    let requests = |stage: &Stage| {
        let metrics = stage.world.cluster.kubectl(&["get", "--raw", "/metrics"]).unwrap();
        let counts = metrics.lines().filter(|line| line.starts_with("apiserver_request_total"));
        counts.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum::<f64>()
    };
    let in_parallel = |threads: usize, numbers: std::ops::Range<usize>, work: &(dyn Fn(usize) + Sync)| {
        thread::scope(|scope| {
            for first in 0..threads {
                let own = numbers.clone().skip(first).step_by(threads);
                scope.spawn(move || own.for_each(work));
            }
        })
    };
    let address = |number: usize| format!("10.0.{}.{}", number / 256, number % 256);
    let (before, own_before, started) = (requests(&stage), stage.world.requests().len(), Instant::now());
    in_parallel(50, 0..1000, &|number| {
        _ = join(&Host::new(), &string, &format!("host-{number}"), &address(number)).unwrap()
    });
    println!(
        "1,000 hosts joined in {:.0?}, with {:.1} requests each, {:.1} of them the controller's",
        started.elapsed(),
        (requests(&stage) - before) / 1000.0,
        (stage.world.requests().len() - own_before) as f64 / 1000.0,
    );
    assert_eq!(stage.members("web").unwrap().len(), 1000);

    // The rest get the same objects, but for a credential.
    let accounts = "/api/v1/namespaces/serval-hosts/serviceaccounts";
    let [account, endpoint] =
        [accounts, ENDPOINTS].map(|path| stage.world.get(&format!("{path}/host-0"))["metadata"].take());
    in_parallel(4, 1000..10_000, &|number| {
        let (name, mut labels) = (format!("host-{number}"), account["labels"].clone());
        labels["serval/host"] = json!(name);
        stage.world.send(
            "POST",
            accounts,
            json!({"metadata": {"name": name, "labels": labels, "annotations": account["annotations"]}}),
        );
        let spec = json!({"node": name, "expectedIPs": [address(number)], "profiles": ["projectcalico-default-allow"]});
        let body = json!({"metadata": {"labels": endpoint["labels"]}, "spec": spec});
        stage.world.send("POST", ENDPOINTS, object(V1, "HostEndpoint", None, &name, body));
    });
    let token = stage.world.cluster.token("serval-hosts", "tigera-noncluster-host").unwrap();
    let connect = |hosts| {
        // Simulated hosts expect a certificate for loopback.
        let tls = serval_tls::client_config(serval_tls::Verifier::insecure(), None);
        let target = FleetTarget::direct([gateway.https], tls)
            .and_then(|target| target.with_tokens(std::slice::from_ref(&token)));
        let fleet = SimulatedFleet::start(
            target.unwrap(),
            KeyCatalog::learning().into(),
            FleetPlan { joining: 100, ..FleetPlan::new(hosts) },
        )
        .unwrap();
        eventually("the hosts are in sync", || fleet.synced().unwrap() == hosts as u64);
        fleet
    };
    let recorded = |stage: &Stage| {
        stage.world.get("/api/v1/namespaces/serval-system/configmaps").to_string().matches(":null").count()
    };
    let fleet = connect(10_000);
    eventually("the controller has seen all", || recorded(&stage) == 10_000);
    let writes = stage.world.requests().into_iter().filter(is_write).count();
    drop(fleet);
    eventually("the controller has seen all go", || recorded(&stage) == 0);
    println!(
        "10,000 hosts dropped for {} writes",
        stage.world.requests().into_iter().filter(is_write).count() - writes
    );
    let _fleet = connect(9000);
    for _ in 0..5 {
        let started = Instant::now();
        let printed = stage.ctl(&["hosts", "-l", "role=web", "--state", "Gone"]);
        println!("the gone hosts were listed in {:.2?}", started.elapsed());
        assert_eq!(printed.lines().filter(|line| line.contains("Gone") && line.contains('Z')).count(), 1000);
    }
    for when in ["as the hosts came", "from a list at its start"] {
        eventually("the controller is up to date", || recorded(&stage) == 9000);
        thread::sleep(Duration::from_secs(35));
        let peak = stage.controller.peak_kib();
        println!("the controller's peak RSS {when}: {peak} KiB");
        assert!(peak < 64 * 1024);
        stage.controller.process.signal(Signal::TERM).unwrap();
        stage.controller = stage.world.controller();
    }
}
