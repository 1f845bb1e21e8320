//! The manual's recipes, as they are written there.

use std::{fs, process::Command};

use serde_json::json;
use serval_tests::{
    installed::{
        calico::{V1, V3, object},
        stage::assert_has,
    },
    network::Machine,
    process::run,
};

use super::{
    lab::{FOUR, HOST, Lab, PUBLISHED, SERVICES, SSH, listen, scan, scan_all},
    on_each_firewall,
};
use crate::{
    guide::{blocks, follow},
    site,
};

const WEB: &str = "192.0.2.11";
const HTTPS: u16 = 443;

impl Lab {
    /// This cluster serves only the CRDs' own group.
    fn apply(&self, yaml: &str) {
        self.stage.world.cluster.apply(&yaml.replace(V3, V1)).unwrap();
    }
}

on_each_firewall!(the_way_to_default_deny_admits_hosts_alone);

fn the_way_to_default_deny_admits_hosts_alone(mut lab: Lab) {
    let web = Machine::bare(1, &[]);
    lab.stage.enroll(&["web-1", "--address", WEB, "--label=role=web"]);
    lab.publish();
    lab.join(&["--address", FOUR]);
    lab.until_listed("InSync", "open");
    listen(&[HTTPS, SERVICES[0]]);
    // A tenant copies every label that the recipe mentions.
    let labels = |role: &str| json!({"role": role, "hostendpoint.projectcalico.org/type": "nonclusterhost"});
    let pod = json!({
        "metadata": {"labels": labels("db"), "annotations": {"cni.projectcalico.org/podIPs": "10.1.0.1/32"}},
        "spec": {"nodeName": "node", "containers": [{"name": "c", "image": "c"}]},
    });
    let set = json!({"metadata": {"labels": labels("web")}, "spec": {"nets": ["192.0.2.1/32"]}});
    let node = json!({"node": "node", "interfaceName": "*", "expectedIPs": ["192.0.2.1"]});
    let node = json!({"metadata": {"labels": {"role": "web"}}, "spec": node});
    lab.stage.world.apply(vec![
        object("v1", "Namespace", None, "team", json!({})),
        object("v1", "ServiceAccount", Some("team"), "default", json!({})),
        object("v1", "Pod", Some("team"), "db", pod),
        object(V1, "NetworkSet", Some("team"), "intruder", set),
        object(V1, "HostEndpoint", None, "node-auto-hep", node),
    ]);

    let mut staged = String::new();
    for (language, text) in blocks("guide/policy.md", "Write a policy by hand") {
        match (&*language, text.contains("kind: Staged")) {
            ("yaml", true) => staged = text.clone(),
            // The step that enforces the policy is in words.
            ("sh", _) if text.contains("servalctl policies") => lab.apply(&staged.replace("kind: Staged", "kind: ")),
            _ => {}
        }
        if language == "yaml" { lab.apply(&text) } else { _ = follow(&lab.stage, &text) }
    }
    assert_eq!(scan(FOUR), [SSH]);
    assert_eq!(web.inside(|| scan(FOUR)), [SSH, PUBLISHED]);
    for sender in [&*lab.metal.machine, lab.container.as_ref().unwrap()] {
        let reached = sender.inside(|| scan_all(&["192.0.2.1"], &[HTTPS, SERVICES[0]]));
        assert_eq!(Vec::from_iter(reached.iter().map(|target| target.port())), [HTTPS]);
    }
    lab.until_listed("InSync", "closed");
    assert_eq!(lab.explain("203.0.113.9", "team/db", 80)["verdict"], "allowed");
    assert_has(&lab.explain("web-1", HOST, PUBLISHED).to_string(), "selector matches the HostEndpoint web-1");

    // A selector that is written without that care is shown with what it has matched.
    let rule = json!({"action": "Allow", "source": {"selector": "role == 'web'"}});
    site::create(&lab.stage, "GlobalNetworkPolicy", "default.loose", json!({"selector": "all()", "ingress": [rule]}));
    lab.stage.ctl(&["wait"]);
    assert_has(
        &lab.explain("192.0.2.1", HOST, SERVICES[0]).to_string(),
        "selector matches the NetworkSet team/intruder",
    );
}

on_each_firewall!(the_way_out_of_a_lock_out_works);

fn the_way_out_of_a_lock_out_works(mut lab: Lab) {
    lab.allow(&SERVICES[..1], false);
    lab.join(&["--deny"]);
    lab.until_listed("InSync", "closed");

    // The gateway moves while the agent has nothing that it may give to Felix.
    let moved = std::net::SocketAddr::from(([192, 0, 2, 1], HTTPS));
    lab.agent = None;
    fs::remove_file(lab.metal.host.path("state/policy")).unwrap();
    let kubeconfig = lab.metal.host.read("etc/kubeconfig").replace(&site::ADDRESS.to_string(), &moved.to_string());
    fs::write(lab.metal.host.path("etc/kubeconfig"), kubeconfig).unwrap();
    lab.stage.declare(moved);
    let _gateway = site::gateway(&lab.stage, moved);
    lab.allow(&SERVICES[1..2], false);
    lab.restart_agent();
    assert!(!lab.metal.reaches(moved) && lab.metal.host.status()["faults"][0]["name"] == "NoPolicy");

    // The units' part is played by hand.
    lab.metal.felix = None;
    let [(_, steps)] = &blocks("guide/troubleshooting.md", "A host is locked out")[..] else { panic!() };
    let (agent, mut shell) = (lab.metal.host.command(&[]), Command::new("/bin/sh"));
    let folder = std::path::Path::new(agent.get_program()).parent().unwrap().display();
    shell.envs(agent.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell.env("PATH", format!("{folder}:/usr/sbin:/usr/bin")).args(["-c", &steps.replace("systemctl", "true")]);
    lab.metal.machine.inside(|| run(&mut shell)).unwrap();
    assert!(!scan(FOUR).contains(&SERVICES[2]));
    lab.restart_agent();
    lab.until_open(FOUR, &[SSH, SERVICES[1]]);
    listen(&SERVICES[..1]);
    assert!(lab.metal.reaches(moved) && !lab.metal.reaches((moved.ip(), SERVICES[0]).into()));
}
