//! Connections that get no reply, such as syslog's. The firewalls judge each of their packets, so a new rule cuts them.

use std::{net::UdpSocket, thread, time::Duration};

use serval_netfilter::remove_counting_tables;
use serval_tests::network::sh;

use super::scene::*;

const PUBLISHED: &str = "prerouting -100 udp dport 5140 dnat ip to 198.51.100.2:514";

#[needs::test(root, "nft")]
fn a_stream_that_is_cut_is_denied() {
    let scene = Scene::new();
    let _container = scene.container();
    scene.firewall(&[PUBLISHED]);
    let _receiver = UdpSocket::bind("[::]:514").unwrap();
    let mut counter = start_counting();
    let open = |to| (send_udp(to, 1), to);
    let arriving = scene.peer.inside(|| ["192.0.2.1:514", "[2001:db8::1]:514", "192.0.2.1:5140"].map(open));
    let leaving = open("192.0.2.11:514");
    let send = |datagrams| {
        for (socket, to) in arriving.iter().chain([&leaving]).flat_map(|stream| vec![stream; datagrams]) {
            let _ = socket.send_to(b"x", to);
        }
    };
    gather(4, 0, || counter.take());
    // A new table brings a look at the open connections, which otherwise takes a minute.
    for _ in 0..2 {
        remove_counting_tables().unwrap();
        counter.take().unwrap();
    }
    send(2);
    assert_counts(&[], || counter.take());

    let denials = ["input", "forward", "output"].map(|hook| format!("{hook} 0 udp dport 514 drop"));
    scene.firewall(&[PUBLISHED, &denials[0], &denials[1], &denials[2]]);
    send(3);
    let expected = [
        "in UDP 192.0.2.11 > 192.0.2.1 514 denied 3/0",
        "in UDP 2001:db8::11 > 2001:db8::1 514 denied 3/0",
        "forward UDP 192.0.2.11 > 192.0.2.1 5140 as 198.51.100.2:514 denied 3/0",
        "out UDP 192.0.2.1 > 192.0.2.11 514 denied 3/0",
    ];
    assert_counts(&expected, || counter.take());

    // This layout of the table can be saved and loaded too.
    let saved = sh("nft list ruleset");
    scene.peer.inside(|| scene.kernel.load("nft -f -", &saved));
}

#[needs::test(root, "nft")]
#[ignore = "slow: waits for a look at the open connections"]
fn a_stream_that_is_cut_no_longer_counts_as_open() {
    let scene = Scene::new();
    scene.firewall(&["input 300 udp dport 1 drop"]);
    let mut counter = start_counting();
    let streams = scene.peer.inside(|| ["192.0.2.1:514", "192.0.2.1:515"].map(|to| (send_udp(to, 1), to)));
    scene.firewall(&["input 300 udp dport 514 drop"]);
    remove_counting_tables().unwrap();
    counter.take().unwrap();
    for _ in 0..13 {
        for (socket, to) in &streams {
            socket.send_to(b"x", to).unwrap();
        }
        counter.keep_counting().unwrap();
        thread::sleep(Duration::from_secs(5));
    }
    let expected = ["in UDP 192.0.2.11 > 192.0.2.1 514 denied 13/0", "in UDP 192.0.2.11 > 192.0.2.1 515 allowed 0/0"];
    assert_counts(&expected, || counter.take());
}
