//! Reading the kernel's firewall, as real iptables-legacy, iptables-nft and nft write it, and counting and ending connections.

mod counting;
mod ending;
mod felix;
mod history;
mod saved;
mod service;
mod translations;

use std::{
    io::Write,
    process::{Command, Stdio},
};

use serval_netfilter::{FirewallReader, FirewallReading, NetworkLink, Sockets, links};
use serval_tests::network::{become_cluster, sh};

/// The firewall of a new network namespace, which this thread is in from then on.
struct Kernel {
    reader: FirewallReader,
}

impl Kernel {
    fn new() -> Self {
        become_cluster();
        Self { reader: FirewallReader::default() }
    }

    fn read(&mut self) -> FirewallReading {
        self.reader.read(&Sockets::open().unwrap()).unwrap()
    }

    /// Gives `input` to a command, such as `nft -f -`.
    #[track_caller]
    fn load(&self, command: &str, input: &str) {
        let mut child = Command::new("sh").args(["-c", command]).stdin(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        assert!(child.wait().unwrap().success(), "{command}");
    }
}

#[needs::test(root, "iptables-legacy", "nft")]
fn reading_creates_no_table() {
    let mut kernel = Kernel::new();
    let tables = "cat /proc/self/net/ip_tables_names /proc/self/net/ip6_tables_names || true; nft list tables";
    assert_eq!(kernel.read(), FirewallReading::default());
    assert_eq!(sh(tables), "");
    sh("iptables-legacy -A INPUT -j ACCEPT");
    assert_eq!(kernel.read(), FirewallReading::default());
    assert_eq!(sh(tables), "filter\n");
}

#[needs::test(root)]
fn links_name_their_bridge() {
    become_cluster();
    sh("ip link add eth0 master bridge0 up type veth peer name eth1");
    let link = |name: &str, is_up, master: Option<&str>| NetworkLink {
        name: name.to_owned(),
        is_up,
        master: master.map(str::to_owned),
    };
    let found = links().unwrap();
    for wanted in [link("bridge0", true, None), link("eth0", true, Some("bridge0")), link("eth1", false, None)] {
        assert!(found.contains(&wanted), "{found:?}");
    }
    sh("for n in $(seq 200); do echo link add a$n type veth peer name b$n; done | ip -batch -");
    assert_eq!(links().unwrap().len(), found.len() + 400);
}
