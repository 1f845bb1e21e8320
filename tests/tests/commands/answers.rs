//! `explain`, `exposure`, `policies` and `wait` through a real API server. The test is Typha, so that it can hold one watch back.

use std::{
    net::SocketAddr,
    process::Output,
    sync::Arc,
    thread,
    time::{Duration, Instant, SystemTime},
};

use http::Method;
use serde_json::{Value, json};
use serval_loadtest::fleet::{DUE_LABEL, FleetPlan, FleetTarget, KeyCatalog, SimulatedFleet, micros};
use serval_tests::{
    gateway::Gateway,
    host::felix,
    installed::{
        calico::{self, V1, object},
        keys::Pair,
        stage::{ENDPOINTS, Stage, assert_has},
        world::{items, text},
    },
    network::{self, GATEWAY},
    process::{eventually, run, wait_for},
    typha::Link,
};
use serval_tls::{Bundle, Verifier};

const ADDRESS: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(GATEWAY), 8449);
const POLICIES: &str = "/apis/crd.projectcalico.org/v1/globalnetworkpolicies";
const KEY: &str = "/calico/v1/policy/GlobalNetworkPolicy//db";

pub struct PolicySite {
    pub link: Link,
    gateway: Gateway,
    pub stage: Stage,
}

impl PolicySite {
    fn new(scope: &str) -> Self {
        Self::with_flags(scope, &[])
    }

    /// `flags` go to the API server.
    fn with_flags(scope: &str, flags: &[&str]) -> Self {
        network::become_cluster();
        let stage = Stage::new(calico::CALICO_3_32, flags);
        stage.world.declare(json!({"endpoint": format!("https://{ADDRESS}"), "scaling": {"maxReplicas": 1}}));
        let gateway = stage.replica(ADDRESS).set("SCOPE", scope).start();
        stage.world.run_pods("serval", GATEWAY);
        let site = Self { link: gateway.typha().serve(&[("/calico/v1/Ready", "true")]), gateway, stage };
        let own = "/calico/v1/policy/NetworkPolicy/calico-system/default.serval";
        site.pass_on(
            &site.stage.world.child("networkpolicies", "default.serval"),
            own,
            json!({"selector": "has(k8s-app)"}),
        );
        site
    }

    fn pass_on(&self, stored: &Value, key: &str, value: Value) {
        self.link.send_at(text(&stored["metadata"]["resourceVersion"]), &[(key, &value.to_string())]);
    }

    /// Runs `servalctl wait`, and passes its mark on as Typha would.
    fn wait(&self, args: &[&str]) -> Output {
        let account = || self.stage.world.get("/api/v1/namespaces/serval-system/serviceaccounts/serval-inspector");
        let (before, mut command) = (account(), self.stage.servalctl(&[&["wait"], args].concat()));
        let waiting = thread::spawn(move || command.output().unwrap());
        let marked = wait_for("the mark is written", || Some(account()).filter(|now| *now != before));
        let revision = format!("1/{}", text(&marked["metadata"]["resourceVersion"]));
        let key = "/calico/v1/policy/profile/ksa.serval-system.serval-inspector/labels";
        self.link.send_at(&revision, &[(key, &marked["metadata"]["labels"].to_string())]);
        waiting.join().unwrap()
    }

    /// A busy machine may use a short wait up before the command has seen the reason.
    #[track_caller]
    fn times_out(&self, reason: &str) -> String {
        let mut outputs = ["--timeout=3s", "--timeout=20s"].into_iter().map(|limit| printed(self.wait(&[limit]), 1));
        outputs.find(|output| output.contains(reason)).unwrap_or_else(|| panic!("wait never said {reason:?}"))
    }
}

/// Checks the exit code, and returns all that was printed.
#[track_caller]
pub fn printed(output: Output, code: i32) -> String {
    let all = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(code), "{all}");
    assert!(!all.contains(['\x1b', '\u{202e}']), "{all}");
    all
}

fn allowing(port: u16) -> Value {
    let rule = json!({"action": "allow", "protocol": "tcp", "dst_ports": [port], "src_selector": "role != '\u{202e}'"});
    json!({"selector": "role == 'db'", "types": ["ingress"], "inbound_rules": [rule]})
}

/// It is a part of the next test, whose cluster takes longer to start than all of this.
fn an_auditor_sees_who_reaches_what(site: &PolicySite) {
    let exposure = |args: &str, code| {
        let output = printed(site.stage.servalctl(&["exposure"]).args(args.split(' ')).output().unwrap(), code);
        Vec::from_iter(output.split_whitespace()).join(" ")
    };
    let today = exposure("-l role=db", 0);
    assert_has(&today, "UDP 68 from port 67 any IPv4 address failsafe");
    assert_has(&today, "TCP 5432 all 3 hosts: db-1, off, web-1 policy db, rule 1");
    assert_has(&today, "Warning: off is not connected");
    assert_has(&today, "Warning: db-1 is not enforcing its policy: AddressMissing.");
    assert_has(&exposure("off --port=5432 --staged", 0), "Nothing gets in on port 5432.");
    assert_has(&exposure("db-2", 1), "did you mean db-1?");

    let rule = json!({"action": "Allow", "protocol": "TCP", "source": {"selector": "role == 'web'"}});
    let spec = json!({"spec": {"selector": "role == 'db'", "ingress": [rule]}});
    let file = site.gateway.setup.file("db.json", &object(V1, "GlobalNetworkPolicy", None, "db", spec).to_string());
    let answer: Value = exposure(&format!("db-1 --port=5432 --json -f {}", file.display()), 0).parse().unwrap();
    let [row] = items(&answer["groups"][0]["sections"][0]["rows"]) else { panic!("{answer}") };
    let from = &answer["addressSets"][row["from"]["set"].as_u64().unwrap() as usize];
    assert_eq!([&from["ranges"], &from["hosts"]], [&json!(["198.51.100.2"]), &json!(["web-1"])]);
    assert_has(text(&row["by"][0]), "db.json:1)");

    let assertion = json!({"name": "it", "from": "web-1", "to": "db-1", "ports": 5432, "expect": "only"});
    let document = json!({"apiVersion": "serval/v1", "kind": "PolicyTest", "assertions": [assertion]});
    let assertions = site.gateway.setup.file("db.assert", &document.to_string());
    let test = |args: &[&str], code| {
        printed(site.stage.servalctl(&["test", "-f"]).arg(&assertions).args(args).output().unwrap(), code)
    };
    assert_has(&test(&[], 1), "no host or pod is named web-1");
    assert_has(&test(&["--live"], 3), "from off (198.51.100.3) to db-1 (198.51.100.1) must be denied");
    let mended = test(&["--live", "-f", file.to_str().unwrap()], 0);
    assert_has(&mended, "(db-1, web-1) is not enforcing its policy");
}

#[needs::test(install, crds, root)]
fn an_operator_asks_why_what_and_whether_it_has_arrived() {
    let site = PolicySite::new("host");
    let (stage, world) = (&site.stage, &site.stage.world);
    let hosts = [("db-1", "db", 1), ("web-1", "web", 2), ("off", "db", 3)].map(|(name, role, number)| {
        let address = format!("198.51.100.{number}");
        let host = stage.joined(&[name, "--interface=*", "--address", &address, "--label", &format!("role={role}")]);
        let profiles = ["projectcalico-default-allow"];
        let value =
            json!({"name": "*", "expected_ipv4_addrs": [address], "labels": {"role": role}, "profile_ids": profiles});
        site.pass_on(
            &world.get(&format!("{ENDPOINTS}/{name}")),
            &format!("/calico/v1/host/{name}/endpoint/{name}"),
            value,
        );
        host
    });
    let write = |kind: &str, plural: &str, spec: Value| {
        world.apply(vec![object(V1, kind, None, "db", json!({"spec": spec}))]);
        world.get(&format!("/apis/{V1}/{plural}/db"))
    };
    let policy = |order: u32| write("GlobalNetworkPolicy", "globalnetworkpolicies", json!({"order": order}));
    let staged = |action: &str| {
        write("StagedGlobalNetworkPolicy", "stagedglobalnetworkpolicies", json!({"stagedAction": action}))
    };
    let all = json!([{"action": "allow"}]);
    let profile = json!({"inbound_rules": all, "outbound_rules": all}).to_string();
    site.link.send(&[("/calico/v1/policy/profile/projectcalico-default-allow/rules", &profile)]);
    let tier = json!({"order": 1_000_000, "defaultAction": "Deny"});
    world.apply(vec![object(V1, "Tier", None, "default", json!({"spec": tier}))]);
    site.pass_on(&world.get(&format!("/apis/{V1}/tiers/default")), "/calico/v1/policy/tier/default/metadata", tier);
    site.pass_on(&policy(1), KEY, allowing(5432));
    let staged_key = KEY.replace("Global", "StagedGlobal");
    site.pass_on(&staged("Set"), &staged_key, allowing(80));
    let agents = [hosts[0].agent(&[]), hosts[1].agent(&[])];

    // Only a Felix that reads confirms. The change is none of web-1's business, and it confirms all the same.
    let [mut stalled, mut reading] = agents.each_ref().map(|agent| agent.felix(felix()));
    [&mut stalled, &mut reading].into_iter().for_each(|felix| felix.read_until(|felix| felix.view.in_sync));
    thread::spawn(move || while reading.step().is_ok() {});
    assert_has(&printed(site.wait(&["-l", "role=web"]), 0), "1 of 1 connected hosts have everything");
    let late = site.times_out("Behind: db-1: its Felix has not taken everything from the agent");
    assert_has(&late, "Gone: off.");
    thread::spawn(move || while stalled.step().is_ok() {});
    let report: Value = serde_json::from_slice(&site.wait(&["--json"]).stdout).unwrap();
    assert_eq!(
        report,
        json!({"delivered": 2, "behind": {}, "gone": ["off"], "unchecked": ["db-1", "web-1"], "error": null})
    );
    assert_has(&printed(site.wait(&["-l", "role=dbs"]), 1), "the selector matches no HostEndpoint");

    let explain =
        |args: &str, code| printed(stage.servalctl(&["explain"]).args(args.split(' ')).output().unwrap(), code);
    let allowed = explain("--from web-1 --to db-1 --port 5432", 0);
    assert_has(&allowed, "allow   tier default, policy db, rule 1: ");
    assert_has(&allowed, "Warning: db-1 is not enforcing its policy: AddressMissing.");
    assert_has(&explain("--from 198.51.100.2 --to off --port 80", 3), "Warning: off is not connected");
    assert_has(&explain("--from web-1 --to db-1 --port 80 --staged", 0), "policy db (staged), rule 1");
    let (_, sample) = include_str!("../../../docs/guide/policy.md").split_once("$ servalctl explain ").unwrap();
    let mut sample = sample.lines().take_while(|line| *line != "```");
    let denied = explain(sample.next().unwrap(), 3);
    sample.for_each(|line| assert_has(&denied, line));
    assert_has(&explain("--from web-1 --to db-2 --port 80", 1), "did you mean db-1?");
    let answer: Value = explain("--from web-1 --to db-1 --port 5432 --staged --json", 3).parse().unwrap();
    assert_eq!([&answer["allowed"], &answer["egress"]["verdict"]], [&json!(false), &json!("allowed")]);
    let listed = stage.ctl(&["policies", "db-1"]);
    assert_has(&listed, "Serval.essentials");
    let users = listed.lines().filter(|line| !line.contains("Serval"));
    let kinds = Vec::from_iter(users.filter_map(|line| line.split_whitespace().nth(5)));
    assert_eq!(kinds, ["KIND", "GlobalNetworkPolicy", "StagedGlobalNetworkPolicy", "Profile"], "{listed}");
    let governed: Value = stage.ctl(&["hosts", "--policy=staged:db", "--json"]).parse().unwrap();
    assert_eq!(Vec::from_iter(items(&governed["hosts"]).iter().map(|row| text(&row["host"]))), ["db-1", "off"]);
    assert_has(&run(&mut stage.servalctl(&["hosts", "--policy=dc"])).unwrap_err(), "did you mean db?");

    an_auditor_sees_who_reaches_what(&site);

    let kubeconfig = hosts[0].path("etc/kubeconfig");
    crate::quarantining::an_absent_host_is_quarantined_and_let_go(stage, &site.link, &kubeconfig);

    // A host may not ask a replica, and nor may the controller's viewer.
    let viewer = site
        .gateway
        .setup
        .file("viewer", &std::fs::read_to_string(&kubeconfig).unwrap().replace("kubeconfig.token", "viewer"));
    std::fs::write(hosts[0].path("etc/viewer"), world.cluster.token("serval-system", "serval-viewer").unwrap())
        .unwrap();
    for (kubeconfig, route) in
        [(&kubeconfig, "/explain"), (&kubeconfig, "/policies"), (&kubeconfig, "/progress"), (&viewer, "/delivery")]
    {
        let refusal = run(world.cluster.kubectl_command(kubeconfig).unwrap().args(["get", "--raw", route]));
        assert_has(&refusal.unwrap_err(), "nonclusterhosts/policy");
    }

    let revisions =
        |kubeconfig| run(world.cluster.kubectl_command(kubeconfig).unwrap().args(["get", "--raw", "/revisions"]));
    assert_has(&revisions(&kubeconfig).unwrap_err(), "nonclusterhosts/hosts");
    assert!(!revisions(&viewer).unwrap().contains("role"), "a viewer gets names, and no content");

    // The mark overtakes a write and a deletion, but a write that changes nothing holds nobody up.
    let edited = policy(2);
    site.times_out("GlobalNetworkPolicy db has not reached it");
    site.pass_on(
        &edited,
        KEY,
        json!({"selector": "role == 'db'", "inbound_rules": [{"action": "allow", "moon": "full"}]}),
    );
    world.send("PATCH", &format!("{POLICIES}/db"), json!({"metadata": {"labels": {"note": "x"}}}));
    staged("Delete");
    site.link.send(&[(&staged_key, "")]);
    printed(site.wait(&[]), 0);
    assert_has(&explain("--from web-1 --to db-1 --port 80", 4), "its field moon is not understood");
    explain("--from web-1 --to db-1 --port 80 --staged", 0);
    world.delete(&format!("{POLICIES}/db"));
    site.times_out("the deletion of GlobalNetworkPolicy db has not reached it");

    site.gateway.process.signal(rustix::process::Signal::STOP).unwrap();
    site.times_out("not every replica has answered (serval-");
    let own = |args: &str, code| printed(hosts[0].command(&["explain"]).args(args.split(' ')).output().unwrap(), code);
    assert_has(&own("--from 203.0.113.1 --to db-1 --port 22", 0), "Serval.essentials");
    assert_has(&own("--from 203.0.113.1 --to 203.0.113.2 --port 22", 1), "a host answers only for itself");
    eventually("the copy is on disk", || hosts[0].path("state/policy").exists());
    drop(agents);
    assert_has(
        &own("--from db-1 --to 203.0.113.1 --port 80", 3),
        "no agent runs, so this is the policy that was stored",
    );
}

#[needs::test(install, crds, root)]
fn a_discarded_edit_leaves_the_last_good_version_and_is_named_until_it_is_taken_back_and_flows_are_listed() {
    let site = PolicySite::new("cluster");
    let (stage, world) = (&site.stage, &site.stage.world);
    world.suspend_admission();
    let write = |selector: &str| {
        world.apply(vec![object(V1, "GlobalNetworkPolicy", None, "db", json!({"spec": {"selector": selector}}))]);
        world.get(&format!("{POLICIES}/db"))
    };
    let is_named = || {
        let printed = stage.servalctl(&["status"]).output().unwrap().stdout;
        String::from_utf8_lossy(&printed).contains("GlobalNetworkPolicy db is invalid")
    };
    site.pass_on(&write("role == 'db'"), KEY, allowing(5432));
    site.link.discard_at(text(&write("role = 'db'")["metadata"]["resourceVersion"]), KEY);
    eventually("status names it", is_named);
    assert_has(&printed(site.wait(&[]), 1), "mend or delete GlobalNetworkPolicy db");
    assert_eq!(site.gateway.metric("updates_skipped_total{syncer=\"felix\"}"), 1);

    site.pass_on(&write("role == 'db'"), KEY, allowing(5432));
    printed(site.wait(&[]), 0);
    eventually("status no longer names it", || !is_named());
    crate::flows::an_operator_sees_who_talks_to_whom(&site);
}

#[needs::test(install, crds, root)]
fn wait_names_an_object_that_never_came_after_later_writes_and_compaction() {
    let site = PolicySite::with_flags("cluster", &["--etcd-compaction-interval=1s"]);
    let world = &site.stage.world;
    let [lost, later] = ["lost", "db"].map(|name| {
        world.apply(vec![object(V1, "GlobalNetworkPolicy", None, name, json!({"spec": {}}))]);
        world.get(&format!("{POLICIES}/{name}"))
    });
    site.pass_on(&later, KEY, allowing(5432));
    let version = text(&lost["metadata"]["resourceVersion"]);
    let history = format!("{POLICIES}?resourceVersionMatch=Exact&resourceVersion={version}");
    eventually("the write is compacted", || world.try_send("GET", &history, &Value::Null).0 == 410);
    site.times_out("GlobalNetworkPolicy lost has not reached it");
    world.delete(&format!("{POLICIES}/lost"));
    printed(site.wait(&[]), 0);
}

/// Run it with release builds. It prints the figures of `docs/reference/performance.md`.
#[needs::test(install, crds, root)]
#[ignore = "it takes minutes"]
fn ten_thousand_hosts_and_a_hundred_thousand_pods() {
    const HOSTS: usize = 10_000;
    serval_loadtest::machine::make_room_for(HOSTS).unwrap();
    let site = PolicySite::new("host");
    let (stage, api) = (&site.stage, &site.stage.world.cluster.api);
    let address = |first: u8, number: usize| std::net::Ipv4Addr::from((u32::from(first) << 24) + number as u32);
    for page in Vec::from_iter(0..HOSTS).chunks(50) {
        let create =
            |host| api.spawn(Method::POST, ENDPOINTS, calico::host_endpoint(V1, &format!("host-{host}"), true));
        for (host, stored) in page.iter().zip(api.finish(page.iter().map(create)).unwrap()) {
            let value = json!({"name": "eth0", "expected_ipv4_addrs": [address(172, *host)], "labels": {"role": "db"}});
            site.pass_on(&stored.parse().unwrap(), &format!("/calico/v1/host/host-{host}/endpoint/host-{host}"), value);
        }
    }
    for pod in 0..100_000 {
        let labels = json!({"app": format!("app-{}", pod % 500), "projectcalico.org/namespace": "team", "projectcalico.org/orchestrator": "k8s"});
        let ports = json!([{"name": "http", "protocol": "tcp", "port": 8080}]);
        let value = json!({"state": "active", "name": "cali0", "profile_ids": ["kns.team"], "ipv4_nets": [format!("{}/32", address(10, pod))], "labels": labels, "ports": ports});
        site.link.send_at(
            "1",
            &[(
                &format!("/calico/v1/host/node-{}/workload/k8s/team%2fpod-{pod}/endpoint/eth0", pod % 100),
                &value.to_string(),
            )],
        );
    }
    for number in 0..1000 {
        let stored = api.call(
            Method::POST,
            POLICIES,
            object(V1, "GlobalNetworkPolicy", None, &format!("p{number}"), json!({"spec": {}})),
        );
        let value = json!({"selector": format!("app == 'app-{number}'"), "outbound_rules": [{"action": "allow"}]});
        site.pass_on(
            &stored.unwrap().parse().unwrap(),
            &format!("/calico/v1/policy/GlobalNetworkPolicy//p{number}"),
            value,
        );
    }
    let ca = Bundle::from_pem(&Pair::of(&stage.world.get("/api/v1/namespaces/serval-system/secrets/serval-ca")).cert)
        .unwrap();
    let tls = serval_tls::client_config(Verifier::host_name(ca), None);
    let target = FleetTarget::new(format!("https://{ADDRESS}").parse().unwrap(), GATEWAY.into(), tls, None);
    let target = target.with_tokens(&[stage.world.cluster.token("serval-hosts", "tigera-noncluster-host").unwrap()]);
    let fleet =
        SimulatedFleet::start(target.unwrap(), Arc::new(KeyCatalog::learning()), FleetPlan::new(HOSTS)).unwrap();
    eventually("every host is in sync", || fleet.synced().unwrap() == HOSTS as u64);

    for turn in 0..5 {
        stage.world.apply(vec![object(V1, "GlobalNetworkPolicy", None, "db", json!({"spec": {"order": turn}}))]);
        let (stored, due) = (stage.world.get(&format!("{POLICIES}/db")), SystemTime::now());
        let rule = json!({"action": "allow", "src_selector": "app == 'app-7'"});
        let value = json!({"selector": "role == 'db'", "inbound_rules": [rule], "annotations": {DUE_LABEL: micros(due).to_string()}});
        // In every other turn the change comes late, so that the command's own start is no part of the figure.
        let delay = Duration::from_secs(turn % 2 * 4);
        let (output, delivered) = thread::scope(|scope| {
            let waiting = scope.spawn(|| (site.wait(&[]), Instant::now()));
            thread::sleep(delay);
            site.pass_on(&stored, KEY, value);
            eventually("every host has it", || fleet.reached(due).unwrap() == HOSTS as u64);
            let delivered = Instant::now();
            (waiting.join().unwrap(), delivered)
        });
        assert_has(&printed(output.0, 0), "10000 of 10000 connected hosts");
        let started = Instant::now();
        stage.ctl(&["explain", "--from", &address(10, 507).to_string(), "--to=host-9999", "--port=80"]);
        println!(
            "delay {delay:?}: wait returned {:?} after the last delivery; explain took {:?}",
            output.1.saturating_duration_since(delivered),
            started.elapsed()
        );
    }
}
