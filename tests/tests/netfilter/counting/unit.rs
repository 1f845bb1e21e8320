//! Counting in `serval-agent netfilter`: its start, its stop, its switch, and `leave`.

use std::{fs, net::Shutdown};

use rustix::process::Signal;
use serval_tests::{
    netfilter::{request_counts, take_counts},
    network::sh,
    process::{Process, run},
};

use super::{scene::*, table::counting_tables};
use crate::service::Service;

fn start(service: &Service, flows: &str, until: &str) -> Process {
    let mut command = service.command(",+net_admin", "netfilter");
    let process = Process::spawn("serval-agent", command.env("SERVAL_FLOWS", flows)).unwrap();
    process.wait_for_output(until).unwrap();
    process
}

#[needs::test(root, sandbox, "setpriv", "nft")]
fn it_counts_once_across_restarts_and_removes_its_table_when_it_stops_or_is_off() {
    let scene = Scene::new();
    let service = Service::new();
    let listener = listen(5432);
    let _pool = (scene.peer.inside(|| connect("192.0.2.1:5432")), listener.accept());
    sh("nft add table inet serval-flows-of-another-layout");
    let take = || take_counts(&service.socket());

    let process = start(&service, "on", "counting connections");
    assert_eq!(counting_tables().len(), 1);
    assert_counts(&["in TCP 192.0.2.11 > 192.0.2.1 5432 allowed 1/1 open"], take);
    drop(process);

    // A mistake in the switch keeps neither job from being done.
    let mut process = start(&service, "maybe", "counting connections");
    assert!(process.log().contains("SERVAL_FLOWS"));
    assert_counts(&["in TCP 192.0.2.11 > 192.0.2.1 5432 allowed 0/0 open"], take);
    scene.peer.inside(|| attempt("192.0.2.1:1"));
    // What is taken for a client that has gone comes again.
    process.signal(Signal::STOP).unwrap();
    request_counts(&service.socket()).shutdown(Shutdown::Both).unwrap();
    process.signal(Signal::CONT).unwrap();
    assert_counts(&["in TCP 192.0.2.11 > 192.0.2.1 1 allowed 1/0"], take);
    process.signal(Signal::TERM).unwrap();
    assert!(process.wait().unwrap().success() && counting_tables().is_empty());

    drop(start(&service, "on", "counting connections"));
    let _process = start(&service, "off", "turned off");
    assert!(take().unwrap_err().contains("turned off") && counting_tables().is_empty());
}

#[needs::test(root, sandbox, "setpriv", "nft")]
fn leave_removes_the_table_of_a_process_that_runs_or_was_killed() {
    let _scene = Scene::new();
    for is_running in [false, true] {
        let service = Service::new();
        fs::write(service.path("state/policy"), "").unwrap();
        let process = Some(start(&service, "on", "counting connections")).filter(|_| is_running);
        run(&mut service.command(",+net_admin", "leave")).unwrap();
        if let Some(process) = &process {
            process.wait_for_output("has left").unwrap();
        }
        assert!(counting_tables().is_empty());
    }
}

#[needs::test(root, sandbox, "setpriv")]
fn no_table_is_made_that_would_keep_an_old_nft_from_loading_the_saved_rules() {
    let _scene = Scene::new();
    let service = Service::new();
    sh(&format!(
        "cd {}; mkdir -p etc/systemd/system/multi-user.target.wants bin
            ln -s /nowhere etc/systemd/system/multi-user.target.wants/nftables.service",
        service.path("").display()
    ));
    for (version, outcome) in [("0.9.3", "older than 0.9.8"), ("0.9.8", "counting connections")] {
        let nft = service.path("bin/nft");
        sh(&format!("printf '#!/bin/sh\\necho nftables v{version} Name' >{0}; chmod +x {0}", nft.display()));
        let mut command = service.command(",+net_admin", "netfilter");
        command.env("PATH", format!("{}:{}", service.path("bin").display(), std::env::var("PATH").unwrap()));
        Process::spawn("serval-agent", &mut command).unwrap().wait_for_output(outcome).unwrap();
    }
}

/// With a user namespace of its own it has the capability, but not over this network.
#[needs::test(root, sandbox)]
fn a_kernel_that_refuses_the_table_is_named_and_the_process_goes_on() {
    let _scene = Scene::new();
    let service = Service::new();
    let mut command = std::process::Command::new("unshare");
    command.arg("--map-root-user").arg(serval_tests::tools::serval("serval-agent").get_program()).arg("netfilter");
    command.env("SERVAL_STATE_DIR", service.path("state")).env("SERVAL_RUNTIME_DIR", service.path("run"));
    let mut process = Process::spawn("serval-agent", &mut command).unwrap();
    process.wait_for_output("this kernel cannot count connections").unwrap();
    assert!(take_counts(&service.socket()).unwrap_err().contains("Operation not permitted"));
    assert!(process.is_running());
}
