//! A benchmark of what counting costs. `MEASURED_AGENT` names the agent to measure, such as a release build.

use std::{
    env,
    fs::File,
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    os::fd::AsFd,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use rustix::thread::move_into_link_name_space;
use serval_loadtest::usage::Usage;
use serval_netfilter::remove_counting_tables;
use serval_tests::{
    netfilter::take_counts,
    network::{Machine, sh},
    process::Process,
    tools,
};

use super::scene::*;
use crate::{Kernel, service::Service};

const ROUNDS: usize = 300;
const CHUNK_BYTES: usize = 64 * 1024;
const LOAD_LASTS: Duration = Duration::from_secs(30);

/// The way that a host's packets take through Felix's chains, with one policy of ten rules.
fn felix_like() -> String {
    let failsafes = |chain: &str| -> String {
        [22, 68, 179, 2379, 2380, 5473, 6443]
            .map(|port| format!("-A {chain} -p tcp --dport {port} -j ACCEPT\n"))
            .concat()
    };
    let accepted = "-m mark --mark 0x10000/0x10000";
    let established = "-m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT";
    let endpoint = |hook: &str, interface: &str| {
        let allow = |port| {
            format!("-A p-{hook} -p tcp --dport {port} -j MARK --or-mark 0x10000\n-A p-{hook} {accepted} -j RETURN\n")
        };
        format!(
            ":c-{hook} -\n:d-{hook} -\n:e-{hook} -\n:f-{hook} -\n:p-{hook} -\n-A {hook} -j c-{hook}
-A c-{hook} {accepted} -j ACCEPT\n-A c-{hook} {interface} cali+ -j RETURN\n-A c-{hook} -j MARK --and-mark 0xfff0ffff
-A c-{hook} -j d-{hook}\n-A c-{hook} {accepted} -j ACCEPT\n-A d-{hook} -g e-{hook}\n-A e-{hook} {established}
-A e-{hook} -m conntrack --ctstate INVALID -j DROP\n-A e-{hook} -j f-{hook}\n-A e-{hook} -j p-{hook}
-A e-{hook} {accepted} -j RETURN\n-A e-{hook} -j DROP\n{}{}",
            failsafes(&format!("f-{hook}")),
            (71..=80).map(allow).collect::<String>()
        )
    };
    let clear = "-j MARK --and-mark 0xfff0ffff";
    format!(
        "*raw\n-A PREROUTING {clear}\n-A PREROUTING -i cali+ -j RETURN\n-A PREROUTING {accepted} -j ACCEPT
-A OUTPUT {clear}\n-A OUTPUT {accepted} -j ACCEPT\nCOMMIT
*mangle\n-A PREROUTING {established}\n-A PREROUTING {accepted} -j ACCEPT
-A POSTROUTING {accepted} -j RETURN\n-A POSTROUTING {clear}\n-A POSTROUTING -m conntrack --ctstate DNAT -j RETURN\nCOMMIT
*nat\n-A PREROUTING -i cali+ -j RETURN\n-A OUTPUT -o cali+ -j RETURN\n-A POSTROUTING -o cali+ -j MASQUERADE\nCOMMIT
*filter\n{}{}COMMIT\n",
        endpoint("INPUT", "-i"),
        endpoint("OUTPUT", "-o")
    )
}

struct Server {
    machine: Machine,
    listener: TcpListener,
    address: SocketAddr,
}

impl Server {
    /// On a link of its own to this thread's network, which has no firewall.
    fn new(kernel: &Kernel, number: u8) -> Self {
        let machine = Machine::bare(number, &[]);
        sh(&format!("ip link set host{number} nomaster; ip address add 198.18.{number}.1/24 dev host{number}"));
        let listener = machine.inside(|| {
            sh(&format!("ip address add 198.18.{number}.2/24 dev eth0"));
            kernel.load("iptables-nft-restore", &felix_like());
            listen(80)
        });
        Self { machine, listener, address: ([198, 18, number, 2], 80).into() }
    }

    fn connect(&self) -> (TcpStream, TcpStream) {
        (TcpStream::connect(self.address).unwrap(), self.listener.accept().unwrap().0)
    }
}

/// Each has a request and an answer of `bytes`, and is closed by the server.
fn connections(count: usize, bytes: usize, connect: impl Fn() -> (TcpStream, TcpStream)) {
    let mut buffer = vec![0; bytes];
    for _ in 0..count {
        let (client, server) = connect();
        for (mut from, mut to) in [(&client, &server), (&server, &client)] {
            from.write_all(&buffer).unwrap();
            to.read_exact(&mut buffer).unwrap();
        }
        drop(server);
    }
}

/// Times `work` on each server in turn. One thread plays both ends, and the kernel's work is done within its calls. The
/// table changes sides, so that no other difference between the servers counts. It prints the medians.
fn compare(what: &str, units: f64, servers: &[Server; 2], mut work: impl FnMut(usize)) {
    let mut slowdowns = Vec::new();
    let mut rates = Vec::new();
    for counting in [0, 1, 1, 0] {
        let mut counter = servers[counting].machine.inside(start_counting);
        let mut ratios = Vec::new();
        for round in 0..ROUNDS {
            let mut seconds = [0.0; 2];
            for side in [round % 2, 1 - round % 2] {
                let started = Instant::now();
                work(side);
                seconds[side] = started.elapsed().as_secs_f64();
            }
            ratios.push(seconds[1 - counting] / seconds[counting]);
            rates.push(units / seconds[1 - counting]);
        }
        slowdowns.push(100.0 * (1.0 - median(ratios)));
        servers[counting].machine.inside(|| {
            assert!(!counter.take().unwrap().flows.is_empty());
            remove_counting_tables().unwrap()
        });
    }
    let mean = slowdowns.iter().sum::<f64>() / slowdowns.len() as f64;
    println!(
        "{what}: {:.0} without counting, and {mean:.2}% fewer with it (in four turns: {slowdowns:.2?})",
        median(rates)
    );
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

#[needs::test(root, "iptables-nft")]
#[ignore = "a benchmark"]
fn for_packets() {
    let kernel = Kernel::new();
    let servers = [1, 2].map(|number| Server::new(&kernel, number));
    for (what, bytes) in [("incoming connections a second", 200), ("the same with no data", 0)] {
        compare(what, 50.0, &servers, |side| connections(50, bytes, || servers[side].connect()));
    }
    let listener = listen(80);
    let networks = [servers[0].machine.path(), servers[1].machine.path(), "/proc/thread-self/ns/net".to_owned()]
        .map(|path| File::open(path).unwrap());
    let enter = |network: usize| move_into_link_name_space(networks[network].as_fd(), None).unwrap();
    compare("outgoing connections a second", 50.0, &servers, |side| {
        enter(side);
        let to = SocketAddr::from(([198, 18, side as u8 + 1, 1], 80));
        connections(50, 200, || (TcpStream::connect(to).unwrap(), listener.accept().unwrap().0));
        enter(2);
    });

    let streams = servers.each_ref().map(Server::connect);
    let mut chunk = vec![0; CHUNK_BYTES];
    for stream in streams.iter().flat_map(|(client, server)| [client, server]) {
        stream.set_nodelay(true).unwrap();
        rustix::net::sockopt::set_socket_send_buffer_size(stream, 3 * CHUNK_BYTES).unwrap();
    }
    compare("megabytes a second, half each way", 100.0 * CHUNK_BYTES as f64 / 1e6, &servers, |side| {
        let (client, server) = &streams[side];
        for (mut from, mut to) in [[(client, server); 50], [(server, client); 50]].concat() {
            from.write_all(&chunk).unwrap();
            to.read_exact(&mut chunk).unwrap();
        }
    });
}

/// Runs `load` in the peer with rising numbers, `rate` times a second, and takes the counts as the agent does.
fn measure_unit(what: &str, rate: f64, load: impl Fn(&TcpListener, &SegmentSender, u32) + Sync) {
    let scene = Scene::new();
    scene.kernel.load("iptables-nft-restore", &felix_like());
    let listener = listen(80);
    let service = Service::new();
    let mut command = env::var_os("MEASURED_AGENT").map_or_else(|| tools::serval("serval-agent"), Command::new);
    command.env_clear().env("SERVAL_STATE_DIR", service.path("state")).env("SERVAL_RUNTIME_DIR", service.path("run"));
    let process = Process::spawn("serval-agent", command.arg("netfilter")).unwrap();
    process.wait_for_output("counting connections").unwrap();
    let usage = Usage::of(process.id());
    let before = usage.cpu().unwrap();
    let started = Instant::now();
    let (mut attempts, mut most_flows) = (0, 0);
    thread::scope(|scope| {
        scope.spawn(|| {
            scene.peer.inside(|| {
                let sender = SegmentSender::new();
                for number in (0..).take_while(|_| started.elapsed() < LOAD_LASTS) {
                    load(&listener, &sender, number);
                    if number % 100 == 0 {
                        thread::sleep(
                            Duration::from_secs_f64(f64::from(number) / rate).saturating_sub(started.elapsed()),
                        );
                    }
                }
            })
        });
        while started.elapsed() < LOAD_LASTS {
            thread::sleep(Duration::from_secs(10));
            let flows = take_counts(&service.socket()).unwrap().flows;
            attempts += flows.iter().map(|flow| flow.tally.count).sum::<u64>();
            most_flows = most_flows.max(flows.len());
        }
    });
    assert!(attempts > 0);
    let share = 100.0 * (usage.cpu().unwrap() - before).as_secs_f64() / started.elapsed().as_secs_f64();
    let memory = usage.peak_rss_mib().unwrap();
    println!(
        "{what}: {share:.2}% of a core, at most {memory:.1} MiB, {attempts} attempts, up to {most_flows} flows a reading"
    );
}

#[needs::test(root, "iptables-nft")]
#[ignore = "a benchmark"]
fn for_the_unit() {
    measure_unit("10,000 clients", 2000.0, |listener, _, number| {
        drop((connect_from(client(number % 10_000), at("192.0.2.1:80")), listener.accept()));
    });
    measure_unit("a flood of an open port", 50_000.0, |_, sender, number| sender.forge(number, 80));
    measure_unit("a flood of all ports", 50_000.0, |_, sender, number| sender.forge(number, number as u16 | 1));
}
