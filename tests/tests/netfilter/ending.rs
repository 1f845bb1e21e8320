//! Listing and ending connections, with real packets between network namespaces.

use std::{
    fs,
    io::Write,
    net::{SocketAddrV4, SocketAddrV6, TcpStream, UdpSocket},
    ops::ControlFlow,
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    time::Duration,
};

use rustix::{
    net::{self, RecvFlags, SendFlags, netdevice::name_to_index, sockopt},
    process::Signal,
};
use serval_flows::{ConnectionFilter, ConnectionStart, EndOrder, FirstPacket, LiveConnection};
use serval_netfilter::{BARRING_TABLE_PREFIX, ConnectionEnder, list_connections};
use serval_tests::{
    netfilter::{end_connections, end_with},
    network::sh,
    process::{Process, eventually, run},
    talk::{TcpTalk, UdpTalk, is_told},
};

use crate::{counting::scene::*, service::Service};

/// Writes the rules that matter here as Felix does: what is tracked passes, and so does all that no rule drops.
fn firewall(backend: &str, drops: &[&str]) {
    let tracked =
        ["INPUT", "FORWARD", "OUTPUT"].map(|it| format!("{it} -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT"));
    let rules = tracked.into_iter().chain(drops.iter().map(|rule| format!("{rule} -j DROP")));
    let rules = String::from_iter(rules.map(|rule| format!("-A {rule}\n")));
    sh(&format!("for it in ip ip6; do echo '*filter\n{rules}COMMIT' | ${{it}}tables-{backend}-restore; done"));
}

fn listed(filter: &ConnectionFilter) -> Vec<LiveConnection> {
    let mut all = Vec::new();
    let collect = |connection| {
        all.push(connection);
        ControlFlow::Continue(())
    };
    list_connections(filter, collect).unwrap();
    all
}

/// For the connections to these ports.
fn orders(ports: &[u16]) -> Vec<EndOrder> {
    let all = listed(&ConnectionFilter::default()).into_iter().filter(|it| ports.contains(&it.first.to.port()));
    all.map(|connection| EndOrder { connection, bars: true }).collect()
}

/// Returns how many were open.
#[track_caller]
fn end(ender: &mut ConnectionEnder, ports: &[u16]) -> u64 {
    let outcome = ender.end(&orders(ports)).unwrap();
    assert_eq!(outcome.unbarred, None);
    outcome.ended
}

fn barring_tables() -> Vec<String> {
    let tables = sh("nft list tables");
    tables.lines().filter(|line| line.contains(BARRING_TABLE_PREFIX)).map(|line| line.replace("table ", "")).collect()
}

fn tcp_socket() -> OwnedFd {
    net::socket_with(net::AddressFamily::INET, net::SocketType::STREAM, net::SocketFlags::CLOEXEC, None).unwrap()
}

fn udp(address: &str) -> UdpSocket {
    UdpSocket::bind(address).unwrap()
}

#[needs::test(root, "nft", "iptables-legacy")]
fn both_ends_of_tcp_learn_at_once_and_no_other_socket_is_touched() {
    let scene = Scene::new();
    firewall("legacy", &[]);
    scene.kernel.load("nft -f -", "table inet zones {
        chain a { type filter hook prerouting priority -300; tcp dport 82 ct zone set 7; tcp dport 83 ct original zone set 8; }
        chain b { type filter hook output priority -300; tcp sport 82 ct zone set 7; }
        chain c { type nat hook prerouting priority -100; tcp dport 84 redirect to :80; }
    }\n");
    let listeners = [80, 81, 82, 83].map(listen);
    let remote = scene.peer.inside(|| listen(90));
    let inbound = |to: &str, listener: usize| TcpTalk::new(scene.peer.inside(|| connect(to)), &listeners[listener]);
    let denied = [
        inbound("192.0.2.1:80", 0),
        inbound("[2001:db8::1]:80", 0),
        inbound("192.0.2.1:82", 2),
        inbound("192.0.2.1:83", 3),
        inbound("192.0.2.1:84", 0),
        TcpTalk::new(connect("192.0.2.11:90"), &remote),
        TcpTalk::new(connect("[2001:db8::11]:90"), &remote),
    ];
    let own = ["127.0.0.1:80", "192.0.2.1:80"].map(|to| TcpTalk::new(connect(to), &listeners[0]));
    let allowed = inbound("192.0.2.1:81", 1);

    firewall("legacy", &["INPUT ! -i lo -p tcp -m multiport --dports 80,82,83", "OUTPUT -p tcp --dport 90"]);
    let mut ender = ConnectionEnder::new(None);
    let stale = orders(&[80]);
    assert_eq!(end(&mut ender, &[80, 82, 83, 84, 90]), 7);
    assert!(denied.iter().all(|talk| talk.has_ended()) && orders(&[80, 82, 83, 84, 90]).is_empty());
    assert!(own.iter().chain([&allowed]).all(TcpTalk::goes_on));

    // For a connection that has gone, the kernel finds the socket that listens.
    assert_eq!(ender.end(&stale).unwrap().ended, 0);
    firewall("legacy", &[]);
    assert!(inbound("192.0.2.1:80", 0).goes_on());
}

#[needs::test(root, "nft", "iptables-legacy")]
fn a_redirected_connection_is_not_taken_for_another_from_the_same_port() {
    let scene = Scene::new();
    firewall("legacy", &[]);
    scene.firewall(&["prerouting -100 tcp dport 84 redirect to :80"]);
    let listener = listen(80);
    let [direct, redirected] = ["192.0.2.1:80", "192.0.2.1:84"].map(|to| {
        let socket = scene.peer.inside(tcp_socket);
        sockopt::set_socket_reuseaddr(&socket, true).unwrap();
        net::bind(&socket, &at("192.0.2.11:40000")).unwrap();
        net::connect(&socket, &at(to)).unwrap();
        TcpTalk::new(socket, &listener)
    });
    assert_eq!(end(&mut ConnectionEnder::new(None), &[84]), 1);
    assert!(direct.goes_on() && is_told(&redirected.client));
}

#[needs::test(root, "nft", "iptables-legacy")]
fn a_listing_leaves_out_what_stays_in_the_host_or_in_a_zone_and_shows_detours() {
    let scene = Scene::new();
    let container = scene.container();
    firewall("legacy", &[]);
    scene.firewall(&["prerouting -300 udp dport 70 ct zone set 7"]);
    sh("ip route add local 203.0.113.0/24 dev lo
        ip route add 198.18.0.2 via 192.0.2.11 table 51820; ip rule add lookup 51820");
    let _listener = listen(80);
    let _inner =
        [("203.0.113.5:0", "203.0.113.5:80"), ("192.0.2.1:0", "203.0.113.5:80"), ("203.0.113.6:0", "192.0.2.1:80")]
            .map(|(from, to)| connect_between(at(from), at(to)));
    udp("192.0.2.1:0").send_to(b"x", "203.0.113.5:80").unwrap();
    for to in ["198.18.0.1:70", "198.18.0.1:71", "198.18.0.2:72"] {
        container.inside(|| send_udp(to, 1));
    }
    send_udp("198.18.0.2:73", 1);
    scene.peer.inside(|| udp("198.18.0.2:0")).send_to(b"x", "192.0.2.1:74").unwrap();

    let firsts = listed(&ConnectionFilter::default()).into_iter().map(|it| it.first);
    let mut found = Vec::from_iter(firsts.filter(|it| it.protocol.has_ports()).map(|it| (it.to.port(), it.detour)));
    found.sort();
    assert_eq!(found, [(71, None), (72, Some(HOST)), (73, Some(HOST)), (74, Some(HOST))]);
}

#[needs::test(root, "nft", "iptables-nft")]
fn what_has_no_socket_to_abort_is_dead_when_it_speaks_and_can_start_anew() {
    let scene = Scene::new();
    let container = scene.container();
    firewall("nft", &[]);
    scene.firewall(&[
        "prerouting -100 meta l4proto { tcp, udp } th dport 8080 dnat ip to 198.51.100.2:80",
        "postrouting 100 ip saddr 198.51.100.2 masquerade random",
    ]);
    sh("ip address add fe80::1/64 dev host1 nodad");
    let (inner, own, remote) = (container.inside(|| listen(80)), listen(81), scene.peer.inside(|| listen(90)));
    let published =
        || TcpTalk::new(scene.peer.inside(|| connect_between(at("192.0.2.11:40000"), at("192.0.2.1:8080"))), &inner);
    // A socket with such an address is bound to its interface, and is not found.
    let on_link = scene.peer.inside(|| {
        sh("ip address add fe80::11/64 dev eth0 nodad");
        let link = name_to_index(&remote, "eth0").unwrap();
        TcpStream::connect(SocketAddrV6::new("fe80::1".parse().unwrap(), 81, 0, link)).unwrap()
    });
    let streams = [
        published(),
        TcpTalk::new(on_link, &own),
        TcpTalk::new(container.inside(|| connect("192.0.2.11:90")), &remote),
    ];
    let from_peer = |any: &str, to: &str, server| UdpTalk::new(scene.peer.inside(|| udp(any)), at(to), server);
    let datagrams = [
        from_peer("0.0.0.0:0", "192.0.2.1:81", udp("192.0.2.1:81")),
        from_peer("[::]:0", "[2001:db8::1]:81", udp("[2001:db8::1]:81")),
        from_peer("0.0.0.0:0", "192.0.2.1:8080", container.inside(|| udp("0.0.0.0:80"))),
        UdpTalk::new(
            container.inside(|| udp("0.0.0.0:0")),
            at("192.0.2.11:90"),
            scene.peer.inside(|| udp("0.0.0.0:90")),
        ),
        UdpTalk::new(udp("0.0.0.0:0"), at("192.0.2.11:91"), scene.peer.inside(|| udp("0.0.0.0:91"))),
    ];
    let allowed = from_peer("0.0.0.0:0", "192.0.2.1:82", udp("0.0.0.0:82"));

    let drops = ["tcp", "udp"].map(|protocol| {
        ["INPUT", "FORWARD", "OUTPUT"].map(|chain| format!("{chain} -p {protocol} -m multiport --dports 80,81,90,91"))
    });
    firewall("nft", &Vec::from_iter(drops.as_flattened().iter().map(String::as_str)));
    let mut ender = ConnectionEnder::new(None);
    assert_eq!(end(&mut ender, &[81, 90, 91, 8080]), 8);
    ender.tend().unwrap();
    assert_eq!(streams.each_ref().map(TcpTalk::has_ended), [true; 3]);
    assert_eq!(datagrams.each_ref().map(UdpTalk::has_ended), [true; 5]);
    assert!(allowed.goes_on());
    scene.kernel.load("unshare --net nft -f -", &sh(&format!("nft list table {}", barring_tables()[0])));

    firewall("nft", &[]);
    drop(streams);
    assert!(published().goes_on() && datagrams[1..].iter().all(UdpTalk::goes_on));
    // A table whose lease has run out does nothing.
    assert!(!datagrams[0].server_is_heard());
    let table = &barring_tables()[0];
    assert!(sh(&format!("nft list set {table} lease")).contains("expires"));
    sh(&format!("nft flush set {table} lease"));
    assert!(datagrams[0].server_is_heard());

    sh(&format!("for set in tcp4 tcp6 udp4 udp6; do nft flush set {table} $set; done"));
    ender.tend().unwrap();
    assert_eq!(barring_tables(), [""; 0]);
}

fn next_packet(socket: &OwnedFd) -> Option<Vec<u8>> {
    sockopt::set_socket_timeout(socket, sockopt::Timeout::Recv, Some(Duration::from_millis(50))).unwrap();
    let mut packet = [0; 200];
    let (length, _) = net::recv(socket, &mut packet[..], RecvFlags::empty()).ok()?;
    Some(packet[..length].to_vec())
}

#[needs::test(root, "nft", "iptables-legacy")]
fn a_running_ping_and_an_association_of_sctp_end() {
    let scene = Scene::new();
    firewall("legacy", &[]);
    sh("echo 0 >/proc/sys/net/netfilter/nf_conntrack_checksum");
    let pings = [("192.0.2.1:0", 1, 8), ("[2001:db8::1]:0", 58, 128)].map(|(to, protocol, kind)| {
        let socket = scene.peer.inside(|| raw_socket(at(to).ip(), protocol));
        let mut request = [kind, 0, 0, 0, 0, 7, 0, 1];
        let sum = checksum(&request);
        request[2..4].copy_from_slice(&sum);
        move || {
            net::sendto(&socket, &request, SendFlags::empty(), &at(to)).unwrap();
            // The socket also gets the discovery of neighbours.
            std::iter::from_fn(|| next_packet(&socket)).any(|packet| packet.ends_with(&request[4..]))
        }
    });
    // Each has a common header with both ports and the tag 1, and one chunk of 20 bytes.
    let ends = [scene.peer.inside(|| raw_socket(HOST.into(), 132)), raw_socket(PEER.into(), 132)];
    let sctp = |from_server: bool, chunk: u8| {
        let (ports, to) = if from_server { ([0, 81, 156, 64], PEER) } else { ([156, 64, 0, 81], HOST) };
        let packet =
            [&ports[..], &[0, 0, 0, u8::from(chunk != 1), 0, 0, 0, 0, chunk, 0, 0, 20, 0, 0, 0, 1], &[0; 12]].concat();
        let to = SocketAddrV4::new(to, 0);
        let _ = net::sendto(&ends[usize::from(from_server)], &packet, SendFlags::empty(), &to);
        next_packet(&ends[usize::from(!from_server)]).is_some()
    };
    let (data, heartbeat) = (0, 4);
    let associate =
        || [(false, 1), (true, 2), (false, 10), (true, 11), (true, data)].map(|(from, chunk)| sctp(from, chunk));
    assert_eq!((associate(), pings.each_ref().map(|ping| ping())), ([true; 5], [true; 2]));

    firewall("legacy", &["INPUT -p sctp"]);
    sh("iptables-legacy -A INPUT -p icmp -j DROP; ip6tables-legacy -A INPUT -p icmpv6 --icmpv6-type 128 -j DROP");
    assert!(sctp(false, data) && pings.iter().all(|ping| ping()));
    assert_eq!(end(&mut ConnectionEnder::new(None), &[81, 0x0800, 0x8000]), 3);
    assert_eq!([sctp(true, data), sctp(true, heartbeat), sctp(false, data)], [false; 3]);
    assert_eq!(pings.each_ref().map(|ping| ping()), [false; 2]);
    firewall("legacy", &[]);
    assert_eq!((associate(), pings.each_ref().map(|ping| ping())), ([true; 5], [true; 2]));
}

#[needs::test(root, "nft", "iptables-legacy")]
fn a_listing_says_who_opened_what_is_older_than_tracking_or_related() {
    let scene = Scene::new();
    let (own, remote) = (listen(80), scene.peer.inside(|| [listen(90), listen(50051)]));
    let inbound =
        |port| TcpTalk::new(scene.peer.inside(|| connect_between((PEER, port).into(), at("192.0.2.1:80"))), &own);
    let outbound = |port, to: usize| {
        let address = (PEER, remote[to].local_addr().unwrap().port()).into();
        TcpTalk::new(connect_between((HOST, port).into(), address), &remote[to])
    };
    let spoken = [inbound(40001), outbound(40002, 0), outbound(40003, 1)];
    let (idle, tunnel) = (inbound(40004), outbound(40005, 0));
    firewall("legacy", &[]);
    spoken.iter().chain([&tunnel]).for_each(|talk| (&talk.server).write_all(b"x").unwrap());
    scene.kernel.load(
        "nft -f -",
        "table inet own {
        ct helper tftp { type \"tftp\" protocol udp; }
        chain c { type filter hook prerouting priority 0; udp dport 69 ct helper set \"tftp\"; }
    }\n",
    );
    let (_server, client) = (udp("0.0.0.0:69"), scene.peer.inside(|| udp("198.18.0.1:40006")));
    client.send_to(b"\0\x01file\0octet\0", "192.0.2.1:69").unwrap();
    udp("0.0.0.0:40007").send_to(b"x", "198.18.0.1:40006").unwrap();

    let inode = fs::File::from(OwnedFd::from(tunnel.client.try_clone().unwrap())).metadata().unwrap().ino();
    let shown = |networks: Option<&str>| {
        let filter =
            ConnectionFilter { networks: networks.map(|it| vec![it.parse().unwrap()]), spared_sockets: vec![inode] };
        let show = |LiveConnection { first, start, tracked, .. }: LiveConnection| {
            let FirstPacket { direction, from, to, .. } = first;
            let start = if let ConnectionStart::Related(master) = start {
                format!("of {}", master.to)
            } else {
                format!("{start:?}")
            };
            format!(
                "{direction} {} {} {start}{}",
                from.port(),
                to.port(),
                if tracked.is_some() { "" } else { " untracked" }
            )
        };
        let mut lines =
            Vec::from_iter(listed(&filter).into_iter().filter(|it| it.first.protocol.has_ports()).map(show));
        lines.sort();
        lines
    };
    let tftp = ["in 40006 69 BySender", "out 40007 40006 of 192.0.2.1:69"];
    assert_eq!(shown(Some("198.18.0.0/24")), tftp);
    let streams = [
        "in 50051 40003 Unknown",
        "in 90 40002 ByReceiver",
        "out 80 40001 ByReceiver",
        "out 80 40004 ByReceiver untracked",
    ];
    assert_eq!(shown(None), [&tftp[..1], &streams[..2], &tftp[1..], &streams[2..]].concat());

    firewall("legacy", &["INPUT -p tcp --dport 80"]);
    assert_eq!(end(&mut ConnectionEnder::new(None), &[40001, 40004]), 2);
    assert!(idle.has_ended() && is_told(&spoken[0].server));
}

#[needs::test(root, sandbox, "setpriv", "nft", "iptables-legacy", "iptables-nft")]
fn no_table_outlasts_a_stop_or_the_next_start_or_leave() {
    let scene = Scene::new();
    let service = Service::new();
    firewall("legacy", &[]);
    let talk = UdpTalk::new(scene.peer.inside(|| udp("0.0.0.0:0")), at("192.0.2.1:81"), udp("0.0.0.0:81"));
    let start_and_end = || {
        let mut command = service.command(",+net_admin", "netfilter");
        let process = Process::spawn("serval-agent", command.env("SERVAL_FLOWS", "off")).unwrap();
        process.wait_for_output("listening").unwrap();
        eventually("no earlier table is left", || barring_tables().is_empty());
        assert!(talk.goes_on());
        assert_eq!(end_connections(&service.socket(), &orders(&[81])).unwrap().ended, 1);
        assert!(!talk.server_is_heard());
        process
    };
    drop(start_and_end());
    let mut process = start_and_end();
    assert!(end_with(&service.socket(), &[0xff; 4]).unwrap_err().contains("a frame is over"));
    assert!(end_with(&service.socket(), &[0, 0, 0, 2, 1, 9]).unwrap_err().contains("malformed"));
    process.signal(Signal::TERM).unwrap();
    assert!(process.wait().unwrap().success() && barring_tables().is_empty());

    let _process = start_and_end();
    fs::write(service.path("state/policy"), "").unwrap();
    run(&mut service.command(",+net_admin,+net_raw", "leave")).unwrap();
    assert!(barring_tables().is_empty() && talk.server_is_heard());
}
