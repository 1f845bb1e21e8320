//! The ways to install. Each needs a build of its own, so they run only when named.

use std::{fs, path::Path, process::Command};

use serval_tests::{
    debian::{Debian, package},
    installed::{
        stage::{Stage, assert_has},
        world::repository,
    },
    process::{eventually, free_port, run},
};
use tempfile::TempDir;

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[track_caller]
fn sh(dir: &Path, script: &str) -> String {
    run(Command::new("sh").current_dir(dir).args(["-ec", script])).unwrap_or_else(|error| panic!("{script}: {error}"))
}

#[test]
#[ignore = "slow, and needs root, rpm and micromamba"]
fn the_rpm_installs_and_runs_on_glibc_2_28() {
    let root = TempDir::new().unwrap();
    sh(root.path(), &format!("rpm --nodeps --noscripts --root=\"$PWD\" -i {}", package(".rpm")));
    sh(
        root.path(),
        "micromamba create --quiet --yes --prefix ./old --channel conda-forge sysroot_linux-64=2.28 libgcc",
    );
    let loader = "glibc=$(echo old/*/sysroot/lib64); $glibc/ld-2.28.so --inhibit-cache --library-path $glibc:old/lib";
    assert_eq!(
        sh(root.path(), &format!("{loader} usr/bin/serval-agent --version")),
        format!("serval-agent {VERSION}\n")
    );
}

#[test]
#[ignore = "slow, and needs root, rpm, micromamba, mmdebstrap and runc"]
fn the_deb_installs_and_runs_under_systemd() {
    let (deb, mut debian) = (package(".deb"), Debian::install(false));
    debian.boot();
    let (stage, gateway) = Stage::with_gateway();
    let _link = gateway
        .typha()
        .serve(&[("/calico/v1/Ready", "true"), ("/calico/v1/host/db-1/endpoint/db-1", r#"{"name": "*"}"#)]);
    let inside = |path: &str| debian.path(path);
    fs::copy(deb, inside("agent.deb")).unwrap();
    // Real Felix has its own tests, in a network of its own. This one shows what systemd gives it.
    let felix = "[Service]\nExecStart=/bin/sh -c 'env >/run/felix; exec sleep infinity'\n";
    fs::write(inside("etc/systemd/system/calico-felix.service"), felix).unwrap();

    debian.sh("dpkg -i agent.deb");
    debian.sh(&format!("serval-agent join {}", stage.enroll(&["db-1"])));
    let port = free_port();
    debian.sh(&format!("printf 'SERVAL_LISTEN=127.0.0.1:{port}\\nSERVAL_ROTATION_CHECK=1s\\n' >/etc/serval/agent.env"));
    debian.sh("systemctl enable serval-agent; systemctl restart serval-agent calico-felix");
    // Only a running agent writes this port, so Felix started after it.
    let given = format!("FELIX_TYPHAADDR=127.0.0.1:{port}\n");
    eventually("Felix has run", || debian.try_sh("cat /run/felix").is_ok_and(|env| env.contains("FAILSAFE")));
    assert_has(&debian.sh("cat /run/felix"), &given);
    eventually("the agent is in sync", || debian.sh("serval-agent status || true").contains("in sync\n"));
    assert_has(&debian.sh("serval-agent doctor || true"), "ok    agent");

    let process = debian.sh("cat /proc/$(systemctl show --value -p MainPID serval-agent)/status");
    ["CapEff:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"].iter().for_each(|line| assert_has(&process, line));
    debian.sh("systemd-analyze security --offline=true --threshold=20 serval-agent.service");
    let old = fs::read_to_string(inside("etc/serval/kubeconfig.token")).unwrap();
    stage.ctl(&["rotate", "db-1"]);
    eventually("the confined agent has rotated", || !stage.accepts(&old));

    debian.sh("dpkg -i agent.deb; systemctl is-active serval-agent");
    debian.sh("dpkg -r serval-agent; ! systemctl is-active serval-agent");
    assert_eq!(debian.sh("systemctl is-active serval-netfilter || true"), "inactive\n");
    assert!(inside("etc/serval/kubeconfig.token").exists());
}

#[test]
#[ignore = "slow: builds every binary twice"]
fn cargo_installs_each_binary_and_the_demo_runs_anywhere() {
    let (checkout, elsewhere) = (repository().display(), TempDir::new().unwrap());
    // `cargo install` moves each binary out of its target folder, so that cannot be the one that other tests run from.
    let install = format!("cargo install --quiet --debug --locked --target-dir {checkout}/target/install");
    for package in ["serval-gateway", "serval-agent", "serval-controller", "servalctl", "serval-loadtest"] {
        let part = package.trim_start_matches("serval-");
        sh(elsewhere.path(), &format!("{install} --root path --path {checkout}/{part}"));
        sh(elsewhere.path(), &format!("{install} --root git --git file://{checkout} {package}"));
    }
    for root in ["path", "git"] {
        for program in ["serval-gateway", "serval-agent", "serval-controller", "servalctl", "serval-loadtest"] {
            assert_eq!(
                sh(elsewhere.path(), &format!("{root}/bin/{program} --version")),
                format!("{program} {VERSION}\n")
            );
        }
        let report = sh(elsewhere.path(), &format!("{root}/bin/serval-loadtest fanout --json"));
        assert!(serde_json::from_str::<serde_json::Value>(&report).unwrap().is_object());
    }
}
