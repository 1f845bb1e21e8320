//! `serval-agent netfilter`, with `CAP_NET_ADMIN` alone.

use std::{
    fs::{self, File},
    os::{fd::AsFd, unix::net::UnixStream},
    path::PathBuf,
    process::Command,
};

use serval_netfilter::{FirewallBackend, FirewallReading, Sockets};
use serval_tests::{
    netfilter::{self, answer, ask, ask_with},
    network::sh,
    process::{Process, run},
    tools,
};
use tempfile::TempDir;

use crate::{Kernel, felix::saved};

/// The folders of a host, with an `/etc` of its own.
pub struct Service {
    pub dir: TempDir,
}

impl Service {
    pub fn new() -> Self {
        let dir = TempDir::new().unwrap();
        for folder in ["state", "etc"] {
            fs::create_dir(dir.path().join(folder)).unwrap();
        }
        // Debian's iptables is found through these links.
        sh(&format!("if test -d /etc/alternatives; then cp -a /etc/alternatives {}/etc; fi", dir.path().display()));
        Self { dir }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Runs one of the agent's commands with only `capabilities`, such as `,+net_admin`.
    pub fn command(&self, capabilities: &str, verb: &str) -> Command {
        let script = "mount --bind etc /etc; exec \"$0\" \"$@\"";
        let mut command = Command::new("unshare");
        command.current_dir(&self.dir).args(["--mount", "sh", "-ec", script]);
        command.arg(tools::program("setpriv")).arg(format!("--bounding-set=-all{capabilities}"));
        command.arg(tools::serval("serval-agent").get_program()).arg(verb);
        command.env("SERVAL_STATE_DIR", self.path("state")).env("SERVAL_RUNTIME_DIR", self.path("run"));
        command
    }

    pub fn start(&self) -> Process {
        let process = Process::spawn("serval-agent", &mut self.command(",+net_admin", "netfilter")).unwrap();
        process.wait_for_output("listening").unwrap();
        process
    }

    pub fn socket(&self) -> PathBuf {
        netfilter::socket(&self.path("run"))
    }
}

#[needs::test(root, sandbox, "setpriv", "iptables-legacy", "iptables-nft")]
fn it_reads_both_back_ends_and_keeps_no_lent_socket() {
    let mut kernel = Kernel::new();
    for program in ["iptables-legacy", "ip6tables-legacy", "iptables-nft"] {
        kernel.load(&format!("{program}-restore"), &saved());
    }
    let service = Service::new();
    let process = service.start();
    let status = fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
    assert!(status.contains("CapEff:\t0000000000001000"), "{status}");

    let reading = ask(&service.socket()).unwrap();
    let found: Vec<_> = reading.felix.iter().map(|rules| (rules.backend, rules.ipv6)).collect();
    assert_eq!(
        found,
        [(FirewallBackend::Legacy, false), (FirewallBackend::Legacy, true), (FirewallBackend::Nft, false)]
    );
    assert_eq!(reading, kernel.read());
    let descriptors = || fs::read_dir(format!("/proc/{}/fd", process.id())).unwrap().count();
    let before = descriptors();
    for _ in 0..50 {
        ask(&service.socket()).unwrap();
    }
    assert!(descriptors() < before + 10);
}

#[needs::test(root, sandbox, "setpriv")]
fn bad_requests_get_a_reason_and_idle_clients_lose_their_place() {
    let _kernel = Kernel::new();
    let service = Service::new();
    let _process = service.start();
    let sockets = Sockets::open().unwrap();
    let file = File::open("/dev/null").unwrap();
    let backwards: Vec<_> = sockets.lend().into_iter().rev().collect();
    for lent in [&[][..], &[file.as_fd()], &backwards, &[sockets.lend()[0]; 100]] {
        assert_eq!(ask_with(&service.socket(), 1, lent).unwrap_err(), "a UDP socket must be lent for each IP version");
    }
    assert!(ask_with(&service.socket(), 2, &sockets.lend()).unwrap_err().contains("not of this version"));

    let idle: Vec<_> = (0..8).map(|_| UnixStream::connect(service.socket()).unwrap()).collect();
    assert_eq!(ask(&service.socket()), Ok(FirewallReading::default()));
    for stream in idle {
        assert!(answer(stream).unwrap_err().starts_with("no request came"));
    }
}

#[needs::test(root, sandbox, "setpriv")]
fn only_one_runs_it_needs_its_capability_and_its_socket_outlives_it() {
    let _kernel = Kernel::new();
    let service = Service::new();
    assert!(run(&mut service.command("", "netfilter")).unwrap_err().contains("CAP_NET_ADMIN"));
    let mut process = service.start();
    assert!(run(&mut service.command(",+net_admin", "netfilter")).unwrap_err().contains("another"));
    process.signal(rustix::process::Signal::TERM).unwrap();
    assert!(process.wait().unwrap().success());
    assert_eq!(UnixStream::connect(service.socket()).unwrap_err().kind(), std::io::ErrorKind::ConnectionRefused);
    let _process = service.start();
    assert_eq!(ask(&service.socket()), Ok(FirewallReading::default()));
}
