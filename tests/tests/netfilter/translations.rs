//! NAT rules in the shapes that container runtimes, firewalld and people write.

use std::collections::BTreeSet;

use serval_report::Translation;
use serval_tests::network::sh;

use crate::Kernel;

/// As in `4 6 * 80-80 > 10.0.0.2 *`: the IP version, protocol, address and ports, and then where to.
fn show(translation: &Translation) -> String {
    fn or_any(value: Option<impl ToString>) -> String {
        value.map_or("*".to_owned(), |value| value.to_string())
    }
    let ports = |ports: Option<(u16, u16)>| or_any(ports.map(|(first, last)| format!("{first}-{last}")));
    format!(
        "{} {} {} {} > {} {}",
        if translation.ipv6 { 6 } else { 4 },
        or_any(translation.protocol),
        or_any(translation.address),
        ports(translation.ports),
        or_any(translation.to_address),
        ports(translation.to_ports)
    )
}

#[track_caller]
fn assert_finds(kernel: &mut Kernel, expected: &[&str]) {
    let reading = kernel.read();
    assert!(reading.translations.is_sorted() && !reading.has_more_translations && reading.felix.is_empty());
    let found: BTreeSet<_> = reading.translations.iter().map(show).collect();
    assert_eq!(found, expected.iter().map(|line| line.to_string()).collect());
    assert_eq!(reading.translations.len(), expected.len());
}

const IPV4: &str = "*nat
:DOCKER - [0:0]
:CNI-HOSTPORT-DNAT - [0:0]
:CNI-DN-1 - [0:0]
:UNUSED - [0:0]
-A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
-A PREROUTING -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT
-A PREROUTING -p udp --dport 53 -j REDIRECT --to-ports 5353
-A PREROUTING -d 198.51.100.0/24 -j NETMAP --to 10.9.0.0/24
-A PREROUTING -p tcp ! -d 192.0.2.9 ! --dport 22 -j DNAT --to-destination 10.0.0.1-10.0.0.5:1000-2000
-A PREROUTING -p sctp --dport 9 -j DNAT --to-destination 10.0.0.9
-A PREROUTING ! -p tcp -s 10.1.1.1 -j DNAT --to-destination 10.0.0.10
-A PREROUTING -i lo -j DNAT --to-destination 10.0.0.11
-A PREROUTING -p tcp --dport 7
-A OUTPUT -p tcp --dport 1 -j DNAT --to-destination 10.0.0.12
-A POSTROUTING -j SNAT --to-source 10.0.0.13
-A DOCKER -i docker0 -j RETURN
-A DOCKER ! -i docker0 -p tcp --dport 5432 -j DNAT --to-destination 172.17.0.2:5432
-A DOCKER -d 192.0.2.7 ! -i docker0 -p udp --dport 8000:8010 -j DNAT --to-destination 172.17.0.3
-A DOCKER -j RETURN
-A DOCKER -j DNAT --to-destination 10.0.0.14
-A CNI-HOSTPORT-DNAT -p tcp -m comment --comment \"dnat name: x\" -m multiport --dports 80,440:450 -g CNI-DN-1
-A CNI-DN-1 -p tcp --dport 81 -j DNAT --to-destination 10.0.0.15
-A CNI-DN-1 -p tcp -j DNAT --to-destination 10.88.0.2:8080
-A UNUSED -j DNAT --to-destination 10.0.0.16
COMMIT
";

const IPV6: &str = "*nat
:DOCKER - [0:0]
-A PREROUTING -d 2001:db8::1 -g DOCKER
-A PREROUTING -p udp --dport 53 -j REDIRECT --to-ports 5353
-A DOCKER ! -i docker0 -p tcp --dport 5432 -j DNAT --to-destination [fd00::2]:5433
COMMIT
";

fn iptables_translations_are_found(flavour: &str) {
    let mut kernel = Kernel::new();
    kernel.load(&format!("iptables-{flavour}-restore"), IPV4);
    kernel.load(&format!("ip6tables-{flavour}-restore"), IPV6);
    assert_finds(
        &mut kernel,
        &[
            "4 6 * 5432-5432 > 172.17.0.2 5432-5432",
            "4 17 192.0.2.7 8000-8010 > 172.17.0.3 *",
            "4 6 * 80-80 > 10.88.0.2 8080-8080",
            "4 6 * 440-450 > 10.88.0.2 8080-8080",
            "4 17 * 53-53 > * 5353-5353",
            "4 * * * > * *",
            "4 6 * * > * 1000-2000",
            "4 132 * 9-9 > 10.0.0.9 *",
            "4 * * * > 10.0.0.10 *",
            "6 6 2001:db8::1 5432-5432 > fd00::2 5433-5433",
            "6 17 * 53-53 > * 5353-5353",
        ],
    );
    sh(&format!("iptables-{flavour} -t nat -F PREROUTING; ip6tables-{flavour} -t nat -F PREROUTING"));
    assert_finds(&mut kernel, &[]);
}

#[needs::test(root, "iptables-legacy")]
fn in_iptables_legacy() {
    iptables_translations_are_found("legacy");
}

#[needs::test(root, "iptables-nft")]
fn in_iptables_nft() {
    iptables_translations_are_found("nft");
}

const NFT: &str = r#"
table inet mine {
  set web { type inet_service; flags interval; elements = { 80, 440-450, 65000-65535 } }
  set knocked { type inet_service; flags dynamic; elements = { 1 } }
  set ranges { type ipv4_addr . inet_service; flags interval; elements = { 192.0.2.4 . 30-39 } }
  map published { type inet_proto . inet_service : ipv4_addr . inet_service; elements = { udp . 53 : 10.0.0.3 . 5353 } }
  chain zone { meta nfproto ipv4 tcp dport 8080 dnat ip to 10.0.0.1:80; }
  chain container { dnat ip6 to fd00::2; }
  chain unused { dnat ip to 10.0.0.99; }
  chain arriving {
    type nat hook prerouting priority dstnat + 10
    iifname vmap { "eth0" : goto zone, "eth1" : jump zone }
    fib daddr type local tcp dport @web dnat ip to 10.0.0.2
    dnat ip to meta l4proto . th dport map @published
    ip daddr . tcp dport @ranges dnat ip to 10.0.0.4
    udp dport @knocked dnat ip to 10.0.0.5
    ip6 daddr 2001:db8::1 tcp dport vmap { 22 : jump container, 23 : drop }
    udp dport 100-200 redirect to :99
    ip daddr { 192.0.2.1, 192.0.2.2 } tcp dport != { 22, 23 } dnat ip to 10.0.0.6
    ip daddr 198.51.100.0/24 tcp dport > 60000 dnat ip to numgen inc mod 2 map { 0 : 10.0.0.7, 1 : 10.0.0.8 }
  }
  chain leaving { type nat hook output priority -100; dnat ip to 10.0.0.98; }
}
table ip asleep {
  flags dormant
  chain arriving { type nat hook prerouting priority dstnat; dnat to 10.0.0.97; }
}
"#;

#[needs::test(root, "nft")]
fn in_native_rules_with_sets_and_maps() {
    let mut kernel = Kernel::new();
    kernel.load("nft -f -", NFT);
    let mut expected = vec![
        "4 6 * 8080-8080 > 10.0.0.1 80-80",
        "4 6 * 80-80 > 10.0.0.2 *",
        "4 6 * 440-450 > 10.0.0.2 *",
        "4 6 * 65000-65535 > 10.0.0.2 *",
        "4 17 * 53-53 > 10.0.0.3 5353-5353",
        "4 6 192.0.2.4 30-39 > 10.0.0.4 *",
        "4 17 * * > 10.0.0.5 *",
        "6 6 2001:db8::1 22-22 > fd00::2 *",
        "4 17 * 100-200 > * 99-99",
        "6 17 * 100-200 > * 99-99",
        "4 6 192.0.2.1 * > 10.0.0.6 *",
        "4 6 192.0.2.2 * > 10.0.0.6 *",
        "4 6 * 60001-65535 > 10.0.0.7 *",
        "4 6 * 60001-65535 > 10.0.0.8 *",
    ];
    assert_finds(&mut kernel, &expected);
    sh("nft add element inet mine web { 7 }; nft add table ip asleep");
    expected.extend(["4 6 * 7-7 > 10.0.0.2 *", "4 * * * > 10.0.0.97 *"]);
    assert_finds(&mut kernel, &expected);
}

#[needs::test(root, "nft")]
fn a_large_map_is_covered_as_a_whole() {
    let mut kernel = Kernel::new();
    let elements: Vec<_> = (1..=2000).map(|port| format!("{port} : 10.0.0.1")).collect();
    let rule = format!("dnat to tcp dport map {{ {} }}", elements.join(", "));
    kernel
        .load("nft -f -", &format!("table ip mine {{ chain c {{ type nat hook prerouting priority 0; {rule}; }}; }}"));
    assert_finds(&mut kernel, &["4 6 * * > * *"]);
}

#[needs::test(root, "iptables-legacy", "iptables-nft")]
fn thousands_are_cut_off_at_the_limit() {
    for flavour in ["legacy", "nft"] {
        let mut kernel = Kernel::new();
        let rules = (1..=5000).map(|port| format!("-A PREROUTING -p tcp --dport {port} -j DNAT --to 10.0.0.1\n"));
        kernel.load(&format!("iptables-{flavour}-restore"), &format!("*nat\n{}COMMIT\n", rules.collect::<String>()));
        let reading = kernel.read();
        assert_eq!((reading.translations.len(), reading.has_more_translations), (1024, true));
        assert_eq!(reading.translations[1023].ports, Some((1024, 1024)));
    }
}
