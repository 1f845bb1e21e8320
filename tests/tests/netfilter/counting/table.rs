//! The table among the host's other rules.

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType, netlink};
use serval_netfilter::{FirewallReading, FlowCounter, remove_counting_tables};
use serval_tests::network::sh;

use super::scene::*;

const ONE: [&str; 1] = ["in TCP 192.0.2.11 > 192.0.2.1 80 allowed 1/1"];

pub fn counting_tables() -> Vec<String> {
    sh("nft list tables").lines().filter(|line| line.contains("serval-flows-")).map(str::to_owned).collect()
}

/// It rises with each change to any table.
fn generation() -> [u8; 4] {
    let socket = net::socket(AddressFamily::NETLINK, SocketType::RAW, Some(netlink::NETFILTER)).unwrap();
    let request = [&20u32.to_ne_bytes()[..], &0xa10u16.to_ne_bytes(), &1u16.to_ne_bytes(), &[0; 12]].concat();
    net::sendto(&socket, &request, SendFlags::empty(), &netlink::SocketAddrNetlink::new(0, 0)).unwrap();
    let mut answer = [0; 256];
    net::recv(&socket, &mut answer, RecvFlags::empty()).unwrap();
    answer[24..28].try_into().unwrap()
}

#[needs::test(root, "nft")]
fn a_saved_ruleset_loads_and_its_counts_are_not_taken_for_new() {
    let mut scene = Scene::new();
    scene.firewall(&["prerouting -100 tcp dport 8080 redirect to :80"]);
    let listener = listen(80);
    let mut counter = FlowCounter::new(false);
    counter.expect_translations(&scene.kernel.read());
    let knock = |to| drop((scene.peer.inside(|| connect(to)), listener.accept()));
    counter.keep_counting().unwrap();
    // Sets of every shape get elements.
    for to in ["192.0.2.1:80", "192.0.2.1:8080", "[2001:db8::1]:8080"] {
        knock(to);
    }
    attempt("[2001:db8::11]:1");
    let saved = sh("nft list ruleset");
    gather(4, 0, || counter.take());
    assert!(!saved.contains("drop") && saved.contains("counter packets 1 "));

    // At a boot, on top of the running table, in its place, and beside a later one.
    scene.load_saved_ruleset_elsewhere();
    for before in ["", "flush ruleset\n", ""] {
        scene.kernel.load("nft -f -", &format!("{before}{saved}"));
        assert_counts(&[], || counter.take());
        assert_eq!(counting_tables().len(), 1);
        knock("192.0.2.1:80");
        assert_counts(&ONE, || counter.take());
    }
}

#[needs::test(root, "nft", "iptables-nft")]
fn reading_changes_nothing_and_a_flush_shows_as_a_break() {
    let mut scene = Scene::new();
    let listener = listen(80);
    let mut counter = start_counting();
    assert_eq!(scene.kernel.read(), FirewallReading::default());
    assert_eq!(sh("iptables-nft-save 2>&1 | grep -v legacy || true"), "");
    let knock = || drop((scene.peer.inside(|| connect("192.0.2.1:80")), listener.accept()));

    let before = generation();
    let until = counter.take().unwrap().until;
    knock();
    let counts = counter.take().unwrap();
    assert_eq!(counts.from, until);
    counter.put_back(counts);
    assert_counts(&ONE, || counter.take().inspect(|counts| assert_eq!(counts.from, until)));
    assert_eq!(generation(), before);

    let until = counter.take().unwrap().until;
    sh("nft flush ruleset; sleep 1");
    counter.keep_counting().unwrap();
    assert_ne!(generation(), before);
    knock();
    assert_counts(&ONE, || counter.take().inspect(|counts| assert!(counts.from > until)));
    scene.load_saved_ruleset_elsewhere();
    assert!(remove_counting_tables().unwrap());
    assert!(!remove_counting_tables().unwrap() && counting_tables().is_empty());
}
