//! Network namespaces. Felix rewrites the firewall, so it runs only in one of these.

use std::{
    fs::File,
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    os::fd::{AsFd, AsRawFd},
    process::Command,
    thread,
    time::Duration,
};

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use crate::{process::run, tools};

/// The cluster's only address that hosts can reach.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

pub fn sh(script: &str) -> String {
    run(Command::new("sh").args(["-ec", script])).unwrap_or_else(|error| panic!("{script}: {error}"))
}

/// Moves this thread, and all that it starts from here on, into a new namespace.
fn enter_new() {
    #[expect(deprecated, reason = "it is unsound only for a descriptor table")]
    rustix::thread::unshare(UnshareFlags::NEWNET).expect("these tests need root");
    sh("ip link set lo up");
}

/// Makes this thread the cluster: its loopback is for the API server and Typha, and a bridge is for hosts.
pub fn become_cluster() {
    enter_new();
    sh(&format!("ip link add bridge0 type bridge; ip addr add {GATEWAY}/24 dev bridge0; ip link set bridge0 up"));
}

/// A host's namespace, with `eth0` on the cluster's bridge.
pub struct Machine {
    namespace: File,
    pub address: Ipv4Addr,
}

impl Machine {
    /// As [`Self::bare`], and its kernel tracks connections. Otherwise a Felix with no agent could lose its own
    /// connection to its first rules.
    pub fn new(number: u8, ports: &[u16]) -> Self {
        let machine = Self::bare(number, ports);
        machine.inside(|| sh("iptables-legacy -A OUTPUT -m conntrack --ctstate INVALID"));
        machine
    }

    /// It has no firewall, and accepts connections on `ports`.
    pub fn bare(number: u8, ports: &[u16]) -> Self {
        let own = || File::open("/proc/thread-self/ns/net").unwrap();
        let namespace = thread::spawn(move || (enter_new(), own()).1).join().unwrap();
        let machine = Self { namespace, address: Ipv4Addr::new(192, 0, 2, 10 + number) };
        sh(&format!("ip link add host{number} master bridge0 up type veth peer name eth0 netns {}", machine.path()));
        machine.inside(|| {
            sh(&format!("ip addr add {}/24 dev eth0; ip link set eth0 up", machine.address));
            for listener in ports.iter().map(|&port| TcpListener::bind((machine.address, port)).unwrap()) {
                thread::spawn(move || listener.incoming().for_each(drop));
            }
        });
        machine
    }

    /// Starts a container at 172.17.0.2 and publishes its `port`, with the rules that Docker writes in that back end.
    pub fn publish(&self, backend: &str, published: u16, port: u16) -> Self {
        let container = Self::bare(20, &[]);
        container.unplug();
        let script = format!(
            "ip link add docker0 up type bridge; ip address add 172.17.0.1/24 dev docker0
            ip link add veth0 master docker0 up type veth peer name eth0 netns {}
            echo 1 >/proc/sys/net/ipv4/ip_forward
            iptables -t nat -N DOCKER; iptables -t nat -A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
            iptables -t nat -A DOCKER ! -i docker0 -p tcp --dport {published} -j DNAT --to-destination 172.17.0.2:{port}
            iptables -t nat -A POSTROUTING -s 172.17.0.0/24 ! -o docker0 -j MASQUERADE
            iptables -A FORWARD -o docker0 -j ACCEPT",
            container.path()
        );
        self.inside(|| sh(&script.replace("iptables ", &format!("iptables-{backend} -w "))));
        let script = "ip address add 172.17.0.2/24 dev eth0; ip link set eth0 up; ip route add default via 172.17.0.1";
        container.inside(|| sh(script));
        container
    }

    /// The file by which other programs enter its namespace.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.namespace.as_raw_fd())
    }

    /// Takes it off the bridge, so that another can have its number.
    pub fn unplug(&self) {
        self.inside(|| sh("ip link delete eth0"));
        sh("ip neighbour flush dev bridge0");
    }

    pub fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let enter = || move_into_link_name_space(self.namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        thread::scope(|scope| scope.spawn(|| (enter(), work()).1).join().unwrap())
    }

    /// Over a veth pair a connection is made within the call that asks for it, so a short wait decides.
    pub fn is_open(&self, port: u16) -> bool {
        TcpStream::connect_timeout(&SocketAddr::from((self.address, port)), Duration::from_millis(250)).is_ok()
    }
}

/// A script that prints the members of the IP sets that some IPv4 rule names, in order. Felix also keeps a set of the
/// Nodes that it knows, which no rule names unless a tunnel is on.
pub const SETS_IN_USE: &str =
    "{ iptables-legacy-save; iptables-nft-save; } | grep -o 'match-set [^ ]*' | cut -d' ' -f2 |
    grep -v this-host | sort -u | xargs -rn1 ipset save | sed -n '/^add/p' | sort";

/// Felix with a `/run` and a `/var/lib` of its own.
pub fn felix_command(version: &str) -> Command {
    let felix = tools::calico(version, "felix");
    let mut command = Command::new("unshare");
    let script = "mount -t tmpfs none /run; mount -t tmpfs none /var/lib; mkdir /run/calico; exec \"$0\" \"$@\"";
    command.args(["--mount", "sh", "-ec", script]).arg(felix.get_program()).args(felix.get_args());
    set_felix_environment(&mut command, "legacy");
    command
}

/// Replaces the environment with what any Felix needs in a test. `iptables` is its backend.
pub fn set_felix_environment(command: &mut Command, iptables: &str) {
    command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").envs([
        ("FELIX_USAGEREPORTINGENABLED", "false"),
        ("FELIX_EARLYLOGSEVERITYSCREEN", "warning"),
        ("FELIX_LOGFILEPATH", "none"),
        ("FELIX_LOGSEVERITYSYS", "none"),
        ("FELIX_DebugSkipCTLBCleanup", "true"),
        ("FELIX_XDPENABLED", "false"),
        ("FELIX_IPV6SUPPORT", "false"),
        ("FELIX_IPTABLESBACKEND", iptables),
        ("FELIX_NFTABLESMODE", "Disabled"),
    ]);
}
