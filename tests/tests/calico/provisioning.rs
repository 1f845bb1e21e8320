//! The Ansible role and the cloud-init example, on a Debian with real systemd and real Felix.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use serde_json::{Value, json};
use serval_tests::{
    debian::{Debian, package},
    installed::{
        stage::{ENDPOINTS, Stage, assert_has},
        world::{items, repository, text},
    },
    network::Machine,
    process::eventually,
    tools,
};
use tempfile::TempDir;

use crate::{
    metal::{self, has_open},
    site::{self, PORTS, allow_only},
};

/// Runs the shipped playbook at its most talkative. Returns whether it succeeded, and all that it printed.
fn play(stage: &Stage, debian: &Debian, machine: &Machine, variables: &Value) -> (bool, String) {
    let dir = TempDir::new().unwrap();
    // It stands for ssh, and runs its last argument on the host.
    let ssh = dir.path().join("ssh");
    let enter = format!("nsenter --net={} runc exec {}", machine.path(), debian.name);
    fs::write(&ssh, format!("#!/bin/bash\nexec {enter} sh -c \"${{@: -1}}\"\n")).unwrap();
    fs::set_permissions(&ssh, fs::Permissions::from_mode(0o755)).unwrap();
    let servalctl =
        json!([tools::serval("servalctl").get_program().to_str(), "--kubeconfig", stage.world.cluster.kubeconfig]);
    let mut host = json!({
        "ansible_ssh_executable": ssh,
        "ansible_ssh_transfer_method": "piped",
        "ansible_user": "root",
        "serval_host_servalctl": servalctl,
    });
    host.as_object_mut().unwrap().extend(variables.as_object().unwrap().clone());
    fs::write(dir.path().join("inventory.json"), json!({"all": {"hosts": {"db-1": host}}}).to_string()).unwrap();
    let mut command = Command::new(tools::program("ansible-playbook"));
    command.current_dir(&dir).env("ANSIBLE_HOME", dir.path()).env("LC_ALL", "C.UTF-8");
    let output =
        command.args(["-vvv", "--diff", "-i", "inventory.json"]).arg(repository().join("ansible/hosts.yml")).output();
    let output = output.unwrap();
    (output.status.success(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

#[test]
#[ignore = "slow, and needs CALICO_BIN, root, Ansible, rpm, micromamba, mmdebstrap and runc"]
fn a_bare_host_is_provisioned_and_a_second_run_changes_nothing() {
    let (deb, mut debian) = (package(".deb"), Debian::with_packages("systemd,dbus,apt,python3,python3-apt", true));
    // The host has no way to the mirror later.
    debian.download("conntrack ipset iptables libelf1");
    let (stage, _typha, _gateway) = site::running("3.33");
    allow_only(&stage, PORTS[0]);
    let machine = metal::machine();
    machine.inside(|| debian.boot());
    let sh = |script: &str| machine.inside(|| debian.sh(script));
    let token = || fs::read_to_string(debian.path("etc/serval/kubeconfig.token")).unwrap_or_default();
    let mut variables = json!({
        "serval_host_agent_package": deb,
        "serval_host_felix_program": tools::calico("3.33", "felix").get_program().to_str(),
        "serval_host_labels": {"role": "db"},
        "serval_host_settings": {"SERVAL_LOG_LEVEL": "Debug", "HTTP_PROXY": "http://user:hunter2@proxy.invalid"},
    });
    let expect = |variables: &Value, succeeds: bool, wanted: &str| {
        let (succeeded, log) = play(&stage, &debian, &machine, variables);
        let end = &log[log.floor_char_boundary(log.len().saturating_sub(6000))..];
        assert!(succeeded == succeeds && end.contains(wanted), "{wanted:?} is not in:\n{end}");
        let journal = sh("journalctl --output=verbose");
        // Every token is a JWT.
        for secret in ["serval1.", "serval-group1.", "eyJhbGciOi", "hunter2"] {
            assert!(!log.contains(secret) && !journal.contains(secret), "{secret} was logged");
        }
    };
    expect(&variables, true, "failed=0");
    assert!(has_open(&machine, &PORTS[..1]));
    expect(&variables, true, "changed=0");

    // A new label, on a machine that has lost its credential as a new image would.
    let discarded = token();
    sh("serval-agent leave");
    variables["serval_host_labels"]["zone"] = json!("a");
    variables["serval_host_router"] = json!(true);
    variables["serval_host_floating"] = json!(["192.0.2.250"]);
    expect(&variables, true, "failed=0");
    let endpoint = stage.world.get(&format!("{ENDPOINTS}/db-1"));
    let labels =
        ["zone", "serval/forwarding", "floating.serval/192.0.2.250"].map(|key| &endpoint["metadata"]["labels"][key]);
    assert_eq!((labels.map(text), text(&endpoint["spec"]["interfaceName"])), (["a", "open", "true"], "*"));
    eventually("the old credential has ended", || !stage.accepts(&discarded));

    let string = stage.group(&["create", "db", "--label=role=db", "--cidr=192.0.2.0/24"]);
    sh("serval-agent leave");
    variables["serval_host_group_string"] = json!(string);
    expect(&variables, false, "the name db-1 is taken");
    stage.ctl(&["revoke", "db-1", "--delete-endpoint"]);
    expect(&variables, true, "failed=0");
    expect(&variables, true, "changed=0");

    // What cloud-init does with the example, at an image's first boot.
    sh("serval-agent leave; hostname db-2");
    stage.ctl(&["revoke", "db-1", "--delete-endpoint"]);
    assert!(has_open(&machine, &PORTS));
    let example = fs::read_to_string(repository().join("examples/cloud-init.yaml")).unwrap();
    let example = servalctl::yaml::parse(&example).unwrap().remove(0);
    sh(&format!("echo {string} >{}", text(&example["write_files"][0]["path"])));
    assert_has(&sh(text(&items(&example["runcmd"])[0])), "as db-2");
    assert!(has_open(&machine, &PORTS[..1]));
}
