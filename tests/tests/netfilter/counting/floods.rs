//! Scans, floods and crowds.
//!
//! A slow machine with an older kernel may need a higher `net.core.netdev_max_backlog`, or its link drops some of a flood.

use std::net::{SocketAddrV4, TcpListener};

use serval_flows::{Flow, FlowBreadth};
use serval_netfilter::FlowCounter;

use super::scene::*;

fn of_breadth(flows: &[Flow], breadth: FlowBreadth) -> Vec<String> {
    flows.iter().filter(|flow| flow.key.breadth == breadth).map(show).collect()
}

/// The peer's clients with these numbers each make one whole connection.
fn visit(scene: &Scene, listener: &TcpListener, clients: std::ops::Range<u32>) {
    let to = SocketAddrV4::new(HOST, listener.local_addr().unwrap().port()).into();
    scene.peer.inside(|| clients.for_each(|number| drop((connect_from(client(number), to), listener.accept()))));
}

fn syn_from(sender: &SegmentSender, number: u32, port: u16) {
    sender.send(SocketAddrV4::new(client(number), 50_000), SocketAddrV4::new(HOST, port), SYN);
}

#[needs::test(root, "nft")]
fn a_thousand_ports_appear_one_by_one_and_all_ports_are_a_scan() {
    let scene = Scene::new();
    scene.firewall(&["input 0 tcp dport != 22 drop"]);
    let _listener = listen(22);
    let mut counter = start_counting();
    let sender = scene.peer.inside(SegmentSender::new);
    (1001..=2000).for_each(|port| syn_from(&sender, 0, port));
    let flows = gather(1000, 0, || counter.take());
    assert_eq!(of_breadth(&flows, FlowBreadth::Single).len(), 1000);

    for port in 1..=u16::MAX {
        syn_from(&sender, 1, port);
        if port == 40_000 {
            syn_from(&sender, 2, 5432);
        }
    }
    let expected = [
        "in TCP 198.18.0.2 > 192.0.2.1 1-65535 denied 65534/0 scan",
        "in TCP 198.18.0.2 > 192.0.2.1 22 allowed 1/1",
        "in TCP 198.18.0.3 > 192.0.2.1 5432 denied 1/0",
    ];
    assert_counts(&expected, || counter.take());
}

/// A source that has been let through tries port 443 in the midst of 30,000 forged SYNs.
fn flood(scene: &Scene, port: impl Fn(u32) -> u16) -> FlowCounter {
    let mut counter = start_counting();
    visit(scene, &listen(22), 0..1);
    assert_counts(&["in TCP 198.18.0.1 > 192.0.2.1 22 allowed 1/1"], || counter.take());
    let sender = scene.peer.inside(SegmentSender::new);
    for number in 0..30_000 {
        sender.forge(number, port(number));
        if number == 25_000 {
            syn_from(&sender, 0, 443);
        }
    }
    counter
}

#[needs::test(root, "nft")]
fn a_flood_of_an_open_port_is_one_flow_and_hides_no_denial() {
    let scene = Scene::new();
    scene.firewall(&["input 0 ip saddr 198.18.0.0/15 tcp dport != 22 drop"]);
    let _listener = listen(443);
    let mut counter = flood(&scene, |_| 443);
    syn_from(&scene.peer.inside(SegmentSender::new), 1, 5432);
    let flows = gather(30_002, 0, || counter.take());
    let denials = ["in TCP 198.18.0.1 > 192.0.2.1 443 denied 1/0", "in TCP 198.18.0.2 > 192.0.2.1 5432 denied 1/0"];
    assert_eq!(of_breadth(&flows, FlowBreadth::Single), denials);
    let floods = of_breadth(&flows, FlowBreadth::Flood);
    assert!(flows.len() == 3 && floods[0].starts_with("in TCP 0.0.0.0/0 > 192.0.2.1 443 allowed 30000/"), "{floods:?}");
}

#[needs::test(root, "nft")]
fn a_denied_flood_of_all_ports_hides_no_denial_of_a_known_source() {
    let scene = Scene::new();
    scene.firewall(&["input 0 tcp dport != 22 drop"]);
    let mut counter = flood(&scene, |number| 1000 + number as u16);
    let expected =
        ["in TCP 0.0.0.0/0 > 192.0.2.1 1-65535 denied 30000/0 flood", "in TCP 198.18.0.1 > 192.0.2.1 443 denied 1/0"];
    assert_counts(&expected, || counter.take());
}

#[needs::test(root)]
fn ten_thousand_clients_appear_one_by_one_and_more_are_merged() {
    let scene = Scene::new();
    let listener = listen(443);
    let mut counter = start_counting();
    visit(&scene, &listener, 0..10_000);
    let flows = gather(10_000, 0, || counter.take());
    assert_eq!(of_breadth(&flows, FlowBreadth::Single).len(), 10_000);

    visit(&scene, &listener, 10_000..20_000);
    let flows = gather(10_000, 0, || counter.take());
    let merged = of_breadth(&flows, FlowBreadth::Merged);
    assert!(flows.len() == 1 && merged[0].starts_with("in TCP 0.0.0.0/0 > 192.0.2.1 443 allowed 10000/"), "{merged:?}");
}
