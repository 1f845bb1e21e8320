//! Each kind of connection, and what must not be taken for one or for a denial.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, SocketAddrV4, TcpStream, UdpSocket},
    os::fd::OwnedFd,
    thread,
};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use serval_flows::{Flow, FlowPorts};
use serval_netfilter::FlowCounter;
use serval_tests::network::sh;

use super::scene::*;

fn ping(to: &str, id: u8) {
    let ipv6 = to.contains(':');
    let mut request = [if ipv6 { 128 } else { 8 }, 0, 0, 0, 0, id, 0, 1];
    let sum = checksum(&request);
    request[2..4].copy_from_slice(&sum);
    send_raw(to, if ipv6 { 58 } else { 1 }, &request);
}

fn user(flows: &[Flow], port: u16) -> Option<String> {
    flows.iter().find(|flow| flow.key.ports == FlowPorts::One(port))?.owner.as_ref()?.user.clone()
}

#[needs::test(root, "nft")]
fn each_protocol_is_counted_in_and_out_with_its_outcome() {
    count_each_protocol("input 50 tcp dport 84 reject with tcp reset");
}

#[needs::test(root, "nft")]
fn so_it_is_with_a_firewall_that_comes_after_nat() {
    count_each_protocol("input 300 tcp dport 84 reject with tcp reset");
}

fn count_each_protocol(last_firewall: &str) {
    let scene = Scene::new();
    scene.firewall(&[
        "prerouting -150 tcp dport 83 drop",
        "input 0 meta l4proto { tcp, udp, sctp } th dport 81 drop",
        last_firewall,
        "input 0 ip protocol 50 drop",
        "output 0 meta l4proto { tcp, udp } th dport 91 drop",
    ]);
    let _listeners = (listen(80), scene.peer.inside(|| listen(90)), raw_socket(HOST.into(), 112));
    let _silent = UdpSocket::bind("[::]:514").unwrap();
    let resolver = scene.peer.inside(|| UdpSocket::bind("0.0.0.0:53").unwrap());
    let mut counter = start_counting();

    scene.peer.inside(|| {
        for to in ["192.0.2.1:80", "192.0.2.1:80", "192.0.2.1:80", "[2001:db8::1]:80"] {
            connect(to);
        }
        for to in ["192.0.2.1:81", "192.0.2.1:81", "[2001:db8::1]:81", "192.0.2.1:83"] {
            attempt(to);
        }
        for refused in ["192.0.2.1:82", "192.0.2.1:84"] {
            TcpStream::connect(refused).unwrap_err();
        }
        let _sockets = [("192.0.2.1:514", 5), ("[2001:db8::1]:514", 1), ("192.0.2.1:515", 1), ("192.0.2.1:81", 2)]
            .map(|(to, datagrams)| send_udp(to, datagrams));
        for (to, id) in [("192.0.2.1", 1), ("192.0.2.1", 2), ("2001:db8::1", 1)] {
            ping(to, id);
        }
        for protocol in [50, 50, 112, 112, 253] {
            send_raw("192.0.2.1", protocol, &[protocol; 16]);
        }
        // An INIT, whose checksum is CRC-32C.
        let mut init = vec![
            0x9c, 0x40, 0, 81, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 20, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1,
        ];
        let step = |crc: u32, _| (crc >> 1) ^ (0x82f6_3b78 * (crc & 1));
        let crc = !init.iter().fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), step));
        init[8..12].copy_from_slice(&crc.to_le_bytes());
        send_raw("192.0.2.1", 132, &init);
    });
    // Its program has ended by the time of the reading.
    let brief = listen(85);
    drop((scene.peer.inside(|| connect("192.0.2.1:85")), brief.accept(), brief));
    for to in ["192.0.2.11:90", "[2001:db8::11]:90", "127.0.0.1:80", "[::1]:80", "192.0.2.1:80"] {
        connect(to);
    }
    thread::scope(|scope| {
        scope.spawn(|| {
            rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(54_321)).unwrap();
            attempt("192.0.2.11:91");
        });
    });
    let asking = send_udp("192.0.2.11:53", 2);
    for _ in 0..2 {
        resolver.send_to(b"y", resolver.recv_from(&mut [0]).unwrap().1).unwrap();
        asking.recv(&mut [0]).unwrap();
    }
    ping("192.0.2.11", 3);

    let expected = [
        "in TCP 192.0.2.11 > 192.0.2.1 80 allowed 3/3",
        "in TCP 2001:db8::11 > 2001:db8::1 80 allowed 1/1",
        "in TCP 192.0.2.11 > 192.0.2.1 81 denied 2/0",
        "in TCP 2001:db8::11 > 2001:db8::1 81 denied 1/0",
        "in TCP 192.0.2.11 > 192.0.2.1 82 allowed 1/0",
        "in TCP 192.0.2.11 > 192.0.2.1 83 denied 1/0",
        "in TCP 192.0.2.11 > 192.0.2.1 84 denied 1/0",
        "in TCP 192.0.2.11 > 192.0.2.1 85 allowed 1/1",
        "in UDP 192.0.2.11 > 192.0.2.1 514 allowed 1/1",
        "in UDP 2001:db8::11 > 2001:db8::1 514 allowed 1/1",
        "in UDP 192.0.2.11 > 192.0.2.1 515 allowed 1/0",
        "in UDP 192.0.2.11 > 192.0.2.1 81 denied 2/0",
        "in SCTP 192.0.2.11 > 192.0.2.1 81 denied 1/0",
        "in ICMP 192.0.2.11 > 192.0.2.1 8/0 allowed 2/2",
        "in ICMPv6 2001:db8::11 > 2001:db8::1 128/0 allowed 1/1",
        "in protocol 50 192.0.2.11 > 192.0.2.1 - denied 2/0",
        "in protocol 112 192.0.2.11 > 192.0.2.1 - allowed 1/1",
        "in protocol 253 192.0.2.11 > 192.0.2.1 - allowed 1/0",
        "out TCP 192.0.2.1 > 192.0.2.11 90 allowed 1/1",
        "out TCP 2001:db8::1 > 2001:db8::11 90 allowed 1/1",
        "out TCP 192.0.2.1 > 192.0.2.11 91 denied 1/0",
        "out UDP 192.0.2.1 > 192.0.2.11 53 allowed 1/1",
        "out ICMP 192.0.2.1 > 192.0.2.11 8/0 allowed 1/1",
    ];
    let flows = assert_counts(&expected, || counter.take());
    assert_eq!([80, 91, 82].map(|port| user(&flows, port)), [Some("root".to_owned()), Some("54321".to_owned()), None]);

    // Neither the kernel's counters nor the client's UDP socket come again.
    let counts = counter.take().unwrap();
    let ports = Vec::from_iter(counts.listening.iter().map(|it| format!("{} {} {}", it.protocol, it.address, it.port)));
    assert_eq!(ports, ["TCP :: 80", "UDP :: 514"]);
    assert_counts(&[], || Ok(counts.clone()));
}

#[needs::test(root, "nft", "iptables-legacy", "iptables-nft")]
fn forwarded_and_published_connections_have_their_translation() {
    let scene = Scene::new();
    let container = scene.container();
    scene.firewall(&[
        "prerouting -150 tcp dport 8082 drop",
        "prerouting -100 tcp dport { 8080, 8082 } dnat ip to 198.51.100.2:80",
        "prerouting -100 tcp dport 8081 dnat ip to 198.51.100.2:81",
        "prerouting -100 tcp dport 2200 redirect to :22",
        "prerouting -100 tcp dport 2201 redirect to :23",
        "output -100 tcp dport 8080 dnat ip to 198.51.100.2:80",
        "postrouting 100 ip saddr 198.51.100.2 masquerade",
        "output -100 tcp dport 8081 dnat ip to 198.51.100.2:81",
        "output 0 tcp dport 81 drop",
        "forward 0 tcp dport { 81, 91 } drop",
        "input 0 tcp dport 23 drop",
    ]);
    for (flavour, port) in [("legacy", 8083), ("nft", 8084)] {
        sh(&format!("iptables-{flavour} -t nat -A PREROUTING -p tcp --dport {port} -j DNAT --to 198.51.100.2:80"));
    }
    let _listeners = (listen(22), container.inside(|| listen(80)), scene.peer.inside(|| listen(90)));
    let mut counter = start_counting();
    scene.peer.inside(|| {
        for to in [
            "192.0.2.1:8080",
            "192.0.2.1:8080",
            "192.0.2.1:8083",
            "192.0.2.1:8084",
            "198.51.100.2:80",
            "192.0.2.1:2200",
        ] {
            connect(to);
        }
        for to in ["192.0.2.1:8081", "192.0.2.1:8082"] {
            attempt(to);
        }
    });
    container.inside(|| {
        connect("192.0.2.11:90");
        attempt("192.0.2.11:91");
        ping("192.0.2.11", 1);
    });
    connect("192.0.2.1:8080");
    let expected = [
        "forward TCP 192.0.2.11 > 192.0.2.1 8080 as 198.51.100.2:80 allowed 2/2",
        "forward TCP 192.0.2.11 > 192.0.2.1 8081 as 198.51.100.2:81 denied 1/0",
        "in TCP 192.0.2.11 > 192.0.2.1 8082 denied 1/0",
        "forward TCP 192.0.2.11 > 192.0.2.1 8083 as 198.51.100.2:80 allowed 1/1",
        "forward TCP 192.0.2.11 > 192.0.2.1 8084 as 198.51.100.2:80 allowed 1/1",
        "in TCP 192.0.2.11 > 192.0.2.1 2200 as 192.0.2.1:22 allowed 1/1",
        "forward TCP 192.0.2.11 > 198.51.100.2 80 allowed 1/1",
        "forward TCP 198.51.100.2 > 192.0.2.11 90 allowed 1/1",
        "forward TCP 198.51.100.2 > 192.0.2.11 91 denied 1/0",
        "forward ICMP 198.51.100.2 > 192.0.2.11 8/0 allowed 1/1",
        "out TCP 192.0.2.1 > 192.0.2.1 8080 as 198.51.100.2:80 allowed 1/1",
    ];
    assert_counts(&expected, || counter.take());

    // It has learnt that the host translates its own connections too.
    scene.peer.inside(|| attempt("192.0.2.1:2201"));
    attempt("192.0.2.1:8081");
    let expected = [
        "in TCP 192.0.2.11 > 192.0.2.1 2201 as 192.0.2.1:23 denied 1/0",
        "out TCP 192.0.2.1 > 192.0.2.1 8081 as 198.51.100.2:81 denied 1/0",
    ];
    assert_counts(&expected, || counter.take());
}

#[needs::test(root, "nft")]
fn the_first_translated_connection_has_its_translation_also_if_it_is_denied() {
    let mut scene = Scene::new();
    let mut counter = start_counting();
    assert!(!scene.kernel.read().translates_own);
    scene.firewall(&[
        "prerouting -100 tcp dport 2201 dnat ip to 192.0.2.1:23",
        "output -100 tcp dport 8081 dnat ip to 192.0.2.11:81",
        "input 0 tcp dport 23 drop",
        "output 0 tcp dport 81 drop",
    ]);
    counter.expect_translations(&scene.kernel.read());
    counter.keep_counting().unwrap();
    scene.peer.inside(|| attempt("192.0.2.1:2201"));
    attempt("192.0.2.11:8081");
    let expected = [
        "in TCP 192.0.2.11 > 192.0.2.1 2201 as 192.0.2.1:23 denied 1/0",
        "out TCP 192.0.2.1 > 192.0.2.11 8081 as 192.0.2.11:81 denied 1/0",
    ];
    assert_counts(&expected, || counter.take());
}

#[needs::test(root, "nft")]
fn untracked_tcp_is_counted_once_there_has_been_some() {
    let scene = Scene::new();
    scene.firewall(&[
        "prerouting -300 meta l4proto { tcp, udp } th dport { 70, 71 } notrack",
        "prerouting -300 tcp sport 70 notrack",
        "output -300 tcp sport 70 notrack",
        "output -300 tcp dport 70 notrack",
        "input 0 meta l4proto { tcp, udp } th dport 71 drop",
    ]);
    let _listeners = (listen(70), scene.peer.inside(|| listen(70)));
    let mut counter = start_counting();
    scene.peer.inside(|| attempt("192.0.2.1:71"));
    assert_counts(&[], || counter.take());
    scene.peer.inside(|| {
        connect("192.0.2.1:70").write_all(b"x").unwrap();
        attempt("192.0.2.1:71");
        send_udp("192.0.2.1:71", 1);
    });
    connect("192.0.2.11:70");
    let expected = [
        "in TCP 192.0.2.11 > 192.0.2.1 70 allowed 1/1",
        "in TCP 192.0.2.11 > 192.0.2.1 71 denied 1/0",
        "out TCP 192.0.2.1 > 192.0.2.11 70 allowed 1/1",
    ];
    assert_counts(&expected, || counter.take());
    scene.load_saved_ruleset_elsewhere();
}

#[needs::test(root, "nft")]
fn what_routing_drops_and_what_begins_no_connection_is_no_denial() {
    let scene = Scene::new();
    scene.firewall(&["input 0 meta l4proto { tcp, udp } th dport 81 drop"]);
    let member = UdpSocket::bind("0.0.0.0:5353").unwrap();
    member.join_multicast_v4(&Ipv4Addr::new(239, 0, 0, 1), &HOST).unwrap();
    let mut counter = start_counting();
    scene.peer.inside(|| {
        for to in ["239.0.0.1:5353", "239.0.0.1:81", "239.0.0.2:81", "192.0.2.255:81", "203.0.113.1:53"] {
            send_udp(to, 1);
        }
        for flags in [ACK, SYN | ACK, 0] {
            SegmentSender::new().send(SocketAddrV4::new(PEER, 443), SocketAddrV4::new(HOST, 81), flags);
        }
    });
    let expected = [
        "in UDP 192.0.2.11 > 239.0.0.1 5353 allowed 1/1",
        "in UDP 192.0.2.11 > 239.0.0.1 81 denied 1/0",
        "in UDP 192.0.2.11 > 192.0.2.255 81 denied 1/0",
    ];
    assert_counts(&expected, || counter.take());

    let _container = scene.container();
    sh("ip route add unreachable 203.0.113.0/24");
    scene.peer.inside(|| {
        let tracing = send_udp("203.0.113.2:53", 1);
        for hops in [1, 2] {
            tracing.set_ttl(hops).unwrap();
            tracing.send_to(b"x", ("198.51.100.2", 33_430 + hops as u16)).unwrap();
        }
    });
    assert_counts(&["forward UDP 192.0.2.11 > 198.51.100.2 33432 allowed 1/0"], || counter.take());
}

#[needs::test(root, "nft")]
fn a_connection_that_a_helper_relates_to_another_is_not_counted() {
    let scene = Scene::new();
    let rules = "table inet own {
        ct helper tftp { type \"tftp\" protocol udp; }
        chain c { type filter hook prerouting priority 0; udp dport 69 ct helper set \"tftp\"; }
    }\n";
    scene.kernel.load("nft -f -", rules);
    let server = UdpSocket::bind("0.0.0.0:69").unwrap();
    let mut counter = start_counting();
    let client = scene.peer.inside(|| send_udp("192.0.2.1:69", 0));
    client.send_to(b"\0\x01file\0octet\0", "192.0.2.1:69").unwrap();
    send_udp(&server.recv_from(&mut [0]).unwrap().1.to_string(), 1);
    assert_counts(&["in UDP 192.0.2.11 > 192.0.2.1 69 allowed 1/1"], || counter.take());
}

/// Sends a message about queue 0, with one attribute.
fn tell_queue(socket: &OwnedFd, kind: u16, attribute: u16, value: &[u8]) {
    let length = 4 + value.len() as u16;
    let header = [&(20 + u32::from(length)).to_ne_bytes()[..], &kind.to_ne_bytes(), &1u16.to_ne_bytes(), &[0; 12]];
    let message = [&header.concat()[..], &length.to_ne_bytes(), &attribute.to_ne_bytes(), value].concat();
    net::sendto(socket, &message, SendFlags::empty(), &netlink::SocketAddrNetlink::new(0, 0)).unwrap();
}

#[needs::test(root, "iptables-legacy")]
fn a_packet_that_waits_in_a_queue_is_counted_once_it_is_judged() {
    let scene = Scene::new();
    sh("iptables-legacy -A INPUT -p udp -j NFQUEUE");
    let queue =
        net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, Some(netlink::NETFILTER));
    let queue = queue.unwrap();
    net::sockopt::set_socket_timeout(&queue, net::sockopt::Timeout::Recv, Some(serval_tests::process::PATIENCE))
        .unwrap();
    tell_queue(&queue, 0x302, 1, &[1, 0, 0, 0]);
    tell_queue(&queue, 0x302, 2, &[0, 0, 0, 0, 1, 0, 0, 0]);
    let mut counter = start_counting();
    for to in ["192.0.2.1:1", "192.0.2.1:2"] {
        scene.peer.inside(|| send_udp(to, 1));
        net::recv(&queue, &mut [0; 4096], RecvFlags::empty()).unwrap();
    }
    assert_counts(&[], || counter.take());
    for (packet, verdict) in [(1, libc::NF_ACCEPT as u8), (2, libc::NF_DROP as u8)] {
        tell_queue(&queue, 0x301, 2, &[0, 0, 0, verdict, 0, 0, 0, packet]);
    }
    let expected = ["in UDP 192.0.2.11 > 192.0.2.1 1 allowed 1/0", "in UDP 192.0.2.11 > 192.0.2.1 2 denied 1/0"];
    assert_counts(&expected, || counter.take());
}

#[needs::test(root, "nft")]
fn connections_that_were_open_before_count_once() {
    let scene = Scene::new();
    let container = scene.container();
    let listeners = [listen(5432), scene.peer.inside(|| listen(6379)), container.inside(|| listen(80))];
    // The kernel tracks none of these.
    let mut pool = scene.peer.inside(|| ["192.0.2.1:5432", "192.0.2.1:5432", "[2001:db8::1]:5432"].map(connect));
    let mut accepted = [(); 3].map(|()| listeners[0].accept().unwrap().0);
    let _own = (connect("192.0.2.11:6379"), listeners[1].accept());
    scene.firewall(&[
        "prerouting -100 tcp dport 8080 dnat ip to 198.51.100.2:80",
        "prerouting -100 tcp dport 1 redirect to :5432",
    ]);
    let _translated = scene.peer.inside(|| ["192.0.2.1:8080", "192.0.2.1:1"].map(connect));
    let _taken = (listeners[2].accept(), listeners[0].accept(), connect("127.0.0.1:5432"));

    let lines = |tally: &dyn Fn(u32) -> u32| {
        [
            ("in TCP 192.0.2.11 > 192.0.2.1 5432", 2),
            ("in TCP 2001:db8::11 > 2001:db8::1 5432", 1),
            ("in TCP 192.0.2.11 > 192.0.2.1 1 as 192.0.2.1:5432", 1),
            ("out TCP 192.0.2.1 > 192.0.2.11 6379", 1),
            ("forward TCP 192.0.2.11 > 192.0.2.1 8080 as 198.51.100.2:80", 1),
        ]
        .map(|(flow, count)| format!("{flow} allowed {0}/{0} open", tally(count)))
    };
    let mut counter = start_counting();
    accepted[0].write_all(b"x").unwrap();
    pool[0].read_exact(&mut [0]).unwrap();
    let flows = assert_counts(&lines(&|count| count).each_ref().map(String::as_str), || counter.take());
    assert_eq!(user(&flows, 6379).as_deref(), Some("root"));

    let mut restarted = FlowCounter::new(true);
    assert_counts(&lines(&|_| 0).each_ref().map(String::as_str), || restarted.take());
}

#[needs::test(root, "nft")]
fn an_open_connection_keeps_its_direction_whatever_its_ports_are() {
    let scene = Scene::new();
    let container = scene.container();
    let [web, _rpc] = container.inside(|| [80, 50_051].map(listen));
    let mut old = [scene.peer.inside(|| connect("198.51.100.2:80")), web.accept().unwrap().0];
    scene.firewall(&["input 0 ct state invalid counter"]);
    // The kernel takes the server for the source of this one.
    for (from, to) in [(1, 0), (0, 1)] {
        old[from].write_all(b"x").unwrap();
        old[to].read_exact(&mut [0]).unwrap();
    }
    let (_lock_manager, brief) = (scene.peer.inside(|| listen(40_000)), listen(40_001));
    let _own = connect_between(at("192.0.2.1:700"), at("192.0.2.11:40000"));
    let _arriving = scene.peer.inside(|| {
        [connect_between(at("192.0.2.11:62000"), at("198.51.100.2:50051")), connect("192.0.2.1:40001").into()]
    });
    let _accepted = brief.accept();
    drop(brief);

    let expected = [
        "forward TCP 192.0.2.11 > 198.51.100.2 80 allowed 1/1 open",
        "forward TCP 192.0.2.11 > 198.51.100.2 50051 allowed 1/1 open",
        "out TCP 192.0.2.1 > 192.0.2.11 40000 allowed 1/1 open",
        "in TCP 192.0.2.11 > 192.0.2.1 40001 allowed 1/1 open",
    ];
    let mut counter = start_counting();
    assert_counts(&expected, || counter.take());
}

#[needs::test(root, "nft")]
fn readings_amid_traffic_add_up_exactly_and_deny_nothing() {
    let scene = Scene::new();
    let listener = listen(80);
    let mut counter = start_counting();
    let flows = thread::scope(|scope| {
        scope.spawn(|| {
            scene.peer.inside(|| {
                for number in 0..3000 {
                    let _connection = (connect_from(client(number % 1500), at("192.0.2.1:80")), listener.accept());
                }
            })
        });
        gather(3000, 3000, || counter.take())
    });
    assert_eq!(flows.len(), 1500);
    assert_eq!(flows.iter().map(show).find(|line| !line.ends_with(" 80 allowed 2/2")), None);
}

#[needs::test(root)]
#[ignore = "slow: waits for keys to expire"]
fn keys_that_expire_and_come_back_are_counted_exactly_and_a_pool_stays_open() {
    let scene = Scene::new();
    let listeners = [listen(80), listen(5432)];
    let mut counter = start_counting();
    let _pool = (scene.peer.inside(|| connect("192.0.2.1:5432")), listeners[1].accept());
    // Each client is silent for its own number of seconds, and some for about as long as the kernel keeps a key.
    for second in 0..70 {
        scene.peer.inside(|| {
            let clients = if second == 0 { (1..70).collect() } else { vec![second; 3] };
            for number in clients {
                let _connection = (connect_from(client(number), at("192.0.2.1:80")), listeners[0].accept());
            }
        });
        counter.keep_counting().unwrap();
        thread::sleep(std::time::Duration::from_secs(1));
    }
    let flows = gather(69 * 4 + 1, 0, || counter.take());
    let (pool, clients): (Vec<_>, Vec<_>) = flows.iter().partition(|flow| flow.key.ports == FlowPorts::One(5432));
    assert_eq!(clients.iter().map(|flow| show(flow)).find(|line| !line.ends_with(" 80 allowed 4/4")), None);
    assert_eq!(show(pool[0]), "in TCP 192.0.2.11 > 192.0.2.1 5432 allowed 1/1");
    assert!(pool[0].tally.last >= pool[0].tally.first + 45, "{pool:?}");
}
