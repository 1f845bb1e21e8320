//! The whole host as the default, floating addresses, and `servalctl close`, `open` and `label`.

use std::fs;

use serde_json::{Value, json};
use serval_tests::{
    events,
    installed::{
        calico::{self, Crds, V1, V3, object},
        stage::{Stage, assert_has, report},
        world::{items, text},
    },
    process::run,
};

const HOST_TYPE: &str = "hostendpoint.projectcalico.org/type";

struct Cluster {
    stage: Stage,
    api_version: &'static str,
}

impl Cluster {
    fn new(crds: Crds, api_version: &'static str) -> Self {
        let stage = Stage::new(crds, &[]);
        stage.declare(([127, 0, 0, 1], 8449).into());
        Self { stage, api_version }
    }

    fn stored(&self, name: &str) -> Value {
        self.stage.world.get(&format!("/apis/{}/hostendpoints/{name}", self.api_version))
    }

    /// Its interface, whether it has a profile, and its labels but for the one that every host has.
    fn brief(&self, name: &str) -> String {
        let stored = self.stored(name);
        let labels =
            stored["metadata"]["labels"].as_object().into_iter().flatten().filter(|(key, _)| *key != HOST_TYPE);
        let mut words = Vec::from_iter(labels.map(|(key, value)| format!("{key}={}", text(value))));
        words.sort();
        let state = if items(&stored["spec"]["profiles"]).is_empty() { "deny" } else { "allow" };
        format!("{} {state} {}", text(&stored["spec"]["interfaceName"]), words.join(" ")).trim_end().to_owned()
    }

    fn apply(&self, kind: &str, name: &str, body: Value) {
        self.stage.world.apply(vec![object(self.api_version, kind, None, name, body)]);
    }

    fn endpoint(&self, name: &str, node: &str, interface: &str, mut labels: Value, profiles: &[&str]) {
        labels[HOST_TYPE] = json!("nonclusterhost");
        let spec = json!({"node": node, "interfaceName": interface, "profiles": profiles});
        self.apply("HostEndpoint", name, json!({"metadata": {"labels": labels}, "spec": spec}));
    }

    /// Runs a command that must succeed, and returns its JSON and its standard error.
    #[track_caller]
    fn run(&self, args: &str) -> (Value, String) {
        let (printed, complaint) = report(&self.stage, args);
        assert!(printed["error"].is_null(), "{args}: {complaint}");
        (printed, complaint)
    }

    /// Runs a command twice. Only the first run may change something.
    #[track_caller]
    fn change(&self, args: &str) -> Value {
        let [first, second] = [0, 1].map(|_| self.run(args).0);
        assert_eq!([&first["changed"], &second["changed"]], [true, false], "{args}");
        first
    }

    #[track_caller]
    fn refuses(&self, args: &str, cause: &str) {
        assert_has(&run(&mut self.stage.servalctl(&Vec::from_iter(args.split(' ')))).unwrap_err(), cause);
    }
}

#[needs::test(install)]
fn enroll_covers_the_whole_host_and_a_repeat_cuts_nothing() {
    let cluster = Cluster::new(calico::CALICO_3_32, V1);
    for (name, flags, expected) in [
        ("bare", "", "* allow"),
        ("addressed", " --address=192.0.2.1", "* allow"),
        ("labelled", " --label=role=db", "* allow role=db"),
        ("denied", " --deny", "* deny serval/forwarding=closed"),
        ("router", " --deny --router --interface=eth0", "eth0 deny serval/forwarding=open"),
    ] {
        cluster.run(&format!("enroll {name}{flags}"));
        assert_eq!(cluster.brief(name), expected);
    }
    cluster.run("enroll own --no-endpoint");
    assert!(cluster.stored("own").is_null());
    cluster.refuses("enroll own --no-endpoint --deny", "cannot be used with");
    cluster.refuses("enroll own --label=serval/forwarding=open", "is set by --deny, --router or --floating");

    // As an earlier release closed a host, and under a name that an endpoint named after the host would shadow.
    cluster.endpoint("own-eth0", "own", "eth0", json!({"role": "db"}), &[]);
    let before = cluster.stored("own-eth0");
    for flags in ["", " --deny", " --deny --update", " --deny --no-router --no-floating --label=role=db --update"] {
        cluster.run(&format!("enroll own{flags}"));
        assert_eq!((cluster.stored("own"), cluster.stored("own-eth0")), (Value::Null, before.clone()), "{flags}");
    }
    for (flags, expected) in [
        ("--allow", "eth0 allow role=db"),
        ("--deny", "eth0 deny role=db serval/forwarding=closed"),
        ("--floating=192.0.2.9", "eth0 deny floating.serval/192.0.2.9=true role=db serval/forwarding=closed"),
        ("--label=a=b --address=192.0.2.2", "eth0 deny a=b floating.serval/192.0.2.9=true serval/forwarding=closed"),
    ] {
        cluster.refuses(&format!("enroll own {flags}"), "--update applies that");
        cluster.run(&format!("enroll own {flags} --update"));
        assert_eq!(cluster.brief("own-eth0"), expected);
    }
    assert_eq!(cluster.stored("own-eth0")["spec"]["expectedIPs"], json!(["192.0.2.2", "192.0.2.9"]));

    let file = cluster.stage.world.cluster.dir().join("hosts.csv");
    fs::write(&file, "host,deny,router,floating\nlb-1,yes,yes,192.0.2.9 2001:db8::9\nlb-2,yes,no,192.0.2.9\nlb-3,no\n")
        .unwrap();
    let (_, complaint) = cluster.run(&format!("enroll --no-endpoint --file={}", file.display()));
    assert!(!complaint.contains("Warning"), "{complaint}");
    let floating = "floating.serval/192.0.2.9=true";
    let both = format!("{floating} floating.serval/2001-db8-0-0-0-0-0-9=true");
    assert_eq!(cluster.brief("lb-1"), format!("* deny {both} serval/forwarding=open"));
    assert_eq!(cluster.brief("lb-2"), format!("* deny {floating} serval/forwarding=closed"));
    assert!(cluster.stored("lb-3").is_null());
    assert_has(&cluster.run("enroll lb-3 --address=192.0.2.9").1, "the address 192.0.2.9 is also that of");

    cluster.run("enroll lb-1 --no-floating --allow --no-router --update");
    assert_eq!(cluster.brief("lb-1"), "* allow");
    assert!(cluster.stored("lb-1")["spec"]["expectedIPs"].is_null());

    cluster.stage.world.declare(json!({"typhaEndpoint": "192.0.2.1:5473"}));
    cluster.run("enroll old --address=192.0.2.30");
    assert_has(&cluster.run("close old").1, "in legacy mode");
    assert_eq!(cluster.brief("old"), " deny serval/forwarding=closed");
}

#[needs::test(install, crds)]
fn hosts_are_closed_opened_and_relabelled_in_the_v1_group() {
    let cluster = Cluster::new(calico::CALICO_3_32, V1);
    close_open_and_label(&cluster);

    // As calicoctl stores one.
    let metadata = json!({"labels": {"role": "old", "zone": "a"}, "uid": "1"});
    let annotations = json!({"projectcalico.org/metadata": metadata.to_string()});
    let metadata = json!({"annotations": annotations, "labels": {HOST_TYPE: "nonclusterhost"}});
    cluster.apply(
        "HostEndpoint",
        "old",
        json!({"metadata": metadata, "spec": {"node": "old", "expectedIPs": ["2001:DB8::1"]}}),
    );
    cluster.change("close -l role=old");
    cluster.change("label -l role=old role=new zone-");
    let stored = cluster.stored("old");
    let hidden: Value = text(&stored["metadata"]["annotations"]["projectcalico.org/metadata"]).parse().unwrap();
    let labels = json!({"role": "new", "serval/forwarding": "closed", HOST_TYPE: "nonclusterhost"});
    assert_eq!(hidden, json!({"labels": labels, "uid": "1"}));
    assert_eq!(stored["spec"], json!({"node": "old", "interfaceName": "*", "expectedIPs": ["2001:DB8::1"]}));
}

#[needs::test(install, crds)]
fn hosts_are_closed_opened_and_relabelled_in_the_v3_group() {
    close_open_and_label(&Cluster::new(calico::CALICO_V3, V3));
}

fn close_open_and_label(cluster: &Cluster) {
    let allow = &["projectcalico-default-allow"];
    cluster.endpoint("db-1", "db-1", "eth0", json!({"role": "db", "zone": "a"}), allow);
    cluster.endpoint("db-2", "db-2", "eth0", json!({"role": "db", "fast": "yes"}), &[]);
    cluster.endpoint("db-3-a", "db-3", "eth0", json!({"role": "db"}), allow);
    cluster.endpoint("db-3-b", "db-3", "eth1", json!({}), allow);
    cluster.endpoint("web-1", "web-1", "eth0", json!({"role": "web"}), allow);
    cluster.endpoint("node-eth0", "a-node", "eth0", json!({"role": "db"}), allow);
    cluster.stage.world.apply(vec![object("v1", "Node", None, "a-node", json!({}))]);
    let untracked =
        json!({"selector": "has(fast)", "doNotTrack": true, "applyOnForward": true, "ingress": [{"action": "Deny"}]});
    cluster.apply("GlobalNetworkPolicy", "fast", json!({"spec": untracked}));
    cluster.apply("GlobalNetworkPolicy", "tracked", json!({"spec": {"selector": "all()"}}));
    let all = || ["db-1", "db-2", "db-3-a", "db-3-b", "web-1", "node-eth0"].map(|name| cluster.stored(name));
    let before = all();

    assert_eq!(cluster.run("close -l role=db --dry-run").0["changed"], true);
    for (args, cause) in [
        ("close", "either the hosts' names or a selector"),
        ("open db-1 -l role=db", "either the hosts' names or a selector"),
        ("close db-1 typo", "typo has no HostEndpoint"),
        ("close db-1 a-node", "a-node is a Node"),
        ("close -l role=typo", "selects no host"),
        ("label db-1", "give a label"),
        ("label db-1 a=b a-", "changed in two ways"),
        ("label db-1 serval/forwarding-", "is changed by `close`"),
    ] {
        cluster.refuses(args, cause);
    }
    assert_has(text(&report(&cluster.stage, "open typo").0["error"]), "nothing was changed");
    assert_eq!(cluster.run("close typo --ignore-not-found").0["changed"], false);
    assert_eq!(all(), before);

    let closed = cluster.change("close -l role=db");
    assert_eq!(Vec::from_iter(items(&closed["hosts"]).iter().map(|it| text(&it["host"]))), ["db-1", "db-2", "db-3"]);
    assert_has(text(&closed["hosts"][1]["warnings"][0]), "doNotTrack policy fast");
    assert_eq!(
        ["db-1", "db-2", "db-3-a", "db-3-b"].map(|name| cluster.brief(name)),
        [
            "* deny role=db serval/forwarding=closed zone=a",
            "eth0 deny fast=yes role=db serval/forwarding=closed",
            "* deny role=db serval/forwarding=closed",
            "eth1 deny serval/forwarding=closed",
        ]
    );
    assert_eq!(cluster.stored("db-1")["metadata"]["generation"], 2, "profile and interface change in one write");
    assert_eq!(all()[4..], before[4..]);

    for (args, expected) in [
        ("close web-1 --router --keep-interfaces", "eth0 deny role=web serval/forwarding=open"),
        ("open web-1", "eth0 allow role=web serval/forwarding=open"),
        ("close web-1", "* deny role=web serval/forwarding=open"),
        ("close web-1 --no-router", "* deny role=web serval/forwarding=closed"),
        ("label -l role=web role=www zone=b absent-", "* deny role=www serval/forwarding=closed zone=b"),
        ("label web-1 zone-", "* deny role=www serval/forwarding=closed"),
        ("open -l role=www,serval/forwarding=closed", "* allow role=www"),
    ] {
        cluster.change(args);
        assert_eq!(cluster.brief("web-1"), expected, "{args}");
    }
    cluster.change("label -l role=db team=blue");
    // No dry run, refusal, second run or change of labels has left one.
    let world = &cluster.stage.world;
    assert_eq!(events::of_host(world, "db-1"), ["Closed"]);
    assert_eq!(events::of_host(world, "web-1"), ["Closed", "Opened", "Closed", "Closed", "Opened"]);
    let user = world.cluster.kubectl(&["auth", "whoami", "-o=jsonpath={.status.userInfo.username}"]).unwrap();
    let shown = world.cluster.kubectl(&["get", "events", "-n=serval-hosts"]).unwrap();
    assert_has(&shown, &format!("Closed db-1 (by {user})"));
    assert_eq!(cluster.stored("node-eth0"), before[5]);
}
