//! `serval-agent netfilter`, with `CAP_NET_ADMIN` alone.

use std::{
    fs::{self, File},
    io::{IoSlice, Read},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixStream,
    },
    path::PathBuf,
    process::Command,
};

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serval_netfilter::{Backend, Reading, Sockets};
use serval_tests::{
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
        Self { dir }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Runs one of the agent's commands with only `capabilities`, such as `,+net_admin`.
    pub fn command(&self, capabilities: &str, verb: &str) -> Command {
        // Debian's programs are found through /etc/alternatives.
        let script = "cp -a /etc/alternatives etc || true; mount --bind etc /etc; exec \"$0\" \"$@\"";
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

    fn socket(&self) -> PathBuf {
        fs::read_dir(self.path("run")).unwrap().next().unwrap().unwrap().path().join("netfilter.sock")
    }

    fn ask(&self, version: u8, lent: &[BorrowedFd]) -> Result<Reading, String> {
        let stream = UnixStream::connect(self.socket()).unwrap();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(100))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(lent)));
        sendmsg(&stream, &[IoSlice::new(&[version])], &mut control, SendFlags::empty()).unwrap();
        answer(stream)
    }
}

fn answer(mut stream: UnixStream) -> Result<Reading, String> {
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    serde_json::from_str(&answer).unwrap()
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

    let reading = service.ask(1, &Sockets::open().unwrap().lend()).unwrap();
    let found: Vec<_> = reading.felix.iter().map(|rules| (rules.backend, rules.ipv6)).collect();
    assert_eq!(found, [(Backend::Legacy, false), (Backend::Legacy, true), (Backend::Nft, false)]);
    assert_eq!(reading, kernel.read());
    let descriptors = || fs::read_dir(format!("/proc/{}/fd", process.id())).unwrap().count();
    let before = descriptors();
    for _ in 0..50 {
        service.ask(1, &Sockets::open().unwrap().lend()).unwrap();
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
        assert_eq!(service.ask(1, lent).unwrap_err(), "a UDP socket must be lent for each IP version");
    }
    assert!(service.ask(2, &sockets.lend()).unwrap_err().contains("not of this version"));

    let idle: Vec<_> = (0..8).map(|_| UnixStream::connect(service.socket()).unwrap()).collect();
    assert_eq!(service.ask(1, &sockets.lend()), Ok(Reading::default()));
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
    serval_tests::process::eventually("it has stopped", || !process.is_running());
    assert_eq!(UnixStream::connect(service.socket()).unwrap_err().kind(), std::io::ErrorKind::ConnectionRefused);
    let _process = service.start();
    assert_eq!(service.ask(1, &Sockets::open().unwrap().lend()), Ok(Reading::default()));
}
