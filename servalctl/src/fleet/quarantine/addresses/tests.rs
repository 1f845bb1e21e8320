use serval_fleet::endpoints::EndpointConfig;
use serval_report::{HostReport, Network, TunnelNeeds};

use super::*;
use crate::fleet::{quarantine::owners::host_of, stored_hosts};

fn parsed<T: std::str::FromStr<Err: std::fmt::Debug>>(list: &str) -> Vec<T> {
    list.split_whitespace().map(|item| item.parse().unwrap()).collect()
}

fn networks(list: &str) -> Vec<IpNet> {
    list.split_whitespace().map(|item| network(item).unwrap()).collect()
}

fn stream(host: &str, source: &str, reported: &str) -> ListedStream {
    let addresses = parsed(reported).into_iter().map(|address| (address, None)).collect();
    let needs = TunnelNeeds { servers: parsed("203.0.113.1:443"), resolvers: parsed("203.0.113.53") };
    let report = HostReport { network: Some(Network { addresses, ..Network::default() }), needs, ..Default::default() };
    ListedStream { hostname: host.into(), peer: format!("{source}:1"), report: Some(report), ..Default::default() }
}

/// The quarantine of `stolen`, which lists `own`. `web` lists .2 and .99, `off` lists .3, and a Node has .100.
fn choose(own: &str, streams: &[ListedStream], flags: AddressFlags, earlier: Quarantine) -> Result<AddressChoice> {
    let endpoint = |(node, addresses): (&str, &str)| EndpointConfig {
        node: node.into(),
        addresses: parsed(addresses),
        ..Default::default()
    };
    let endpoints = [("stolen", own), ("web", "192.0.2.2 192.0.2.99"), ("off", "192.0.2.3")];
    let hosts = stored_hosts::of(endpoints.map(endpoint).into(), Default::default());
    let nodes = [("node-1".to_owned(), parsed("192.0.2.100"))].into();
    let owners = AddressOwners::new(&nodes, &hosts, streams, |host| host != "stolen");
    let streams = Some(streams.iter().filter(|stream| host_of(stream) == "stolen").collect());
    AddressChoice::new(&flags, &QuarantineTarget { stored: &hosts["stolen"], streams, earlier, taken_room: 0 }, &owners)
}

fn roles(choice: &AddressChoice) -> String {
    let each = choice.quarantine.networks.iter().map(|(network, role)| format!("{}={role}", spelled(*network)));
    Vec::from_iter(each).join(" ")
}

#[test]
fn a_stolen_host_gets_nobody_else_cut_off() {
    let lies = [
        ("192.0.2.2", "a HostEndpoint of web"),
        ("192.0.2.3", "a HostEndpoint of off"),
        ("192.0.2.99", "a HostEndpoint of web"),
        ("192.0.2.100", "the Node node-1"),
        ("172.17.0.1", "web has it too"),
        ("198.51.100.7", "the tunnel of nat"),
        ("203.0.113.1", "needs it for its tunnel"),
        ("203.0.113.53", "needs it for its tunnel"),
        ("169.254.169.254", "not the address of one machine"),
        ("224.0.0.18", "not the address of one machine"),
        ("203.0.113.9", "named for SSH"),
    ];
    let claims = format!("10.0.0.1 fe80::1 ::ffff:192.0.2.100 {}", lies.map(|(address, _)| address).join(" "));
    let streams = [
        stream("stolen", "198.51.100.7", &claims),
        stream("web", "192.0.2.2", "172.17.0.1"),
        stream("nat", "198.51.100.7", ""),
    ];
    let flags = AddressFlags { ssh_from: networks("203.0.113.9"), ssh_port: 22, ..Default::default() };
    let choice = choose("192.0.2.1 192.0.2.99", &streams, flags, Quarantine::default()).unwrap();
    assert_eq!(roles(&choice), "10.0.0.1=reported 192.0.2.1=listed 203.0.113.9=ssh-22 fe80::1=reported");
    for (address, reason) in lies {
        assert!(choice.left_out[&address.parse::<IpAddr>().unwrap()].contains(reason), "{:?}", choice.left_out);
    }
}

#[test]
fn no_other_hosts_word_shields_a_listed_address_and_those_that_need_it_are_named() {
    let streams = [stream("web", "192.0.2.2", "203.0.113.53")];
    let choice = choose("203.0.113.53", &streams, AddressFlags::default(), Quarantine::default()).unwrap();
    assert_eq!(roles(&choice), "203.0.113.53=listed");
    assert!(choice.warnings[0].contains("has not reported") && choice.warnings[1].contains("DNS server of web"));
}

#[test]
fn a_tunnels_source_is_taken_only_where_the_gateway_sees_true_ones() {
    let with = |source: &str| {
        let streams = [stream("stolen", "198.51.100.7", ""), stream("web", source, "")];
        roles(&choose("", &streams, AddressFlags::default(), Quarantine::default()).unwrap())
    };
    assert_eq!([with("192.0.2.2"), with("198.51.100.8")], ["198.51.100.7=tunnel", ""]);
}

#[test]
fn a_later_run_keeps_what_was_refused_or_spared_and_no_source_for_ssh() {
    let streams = [stream("stolen", "10.0.0.1", "10.0.0.1 10.0.0.2")];
    let flags = AddressFlags {
        address: networks("2001:db8::/64 192.0.2.99"),
        spare: networks("10.0.0.2"),
        ssh_from: networks("10.0.0.0/8"),
        ssh_port: 2222,
    };
    let first = choose("192.0.2.99", &streams, flags, Quarantine::default()).unwrap();
    let kept = "10.0.0.1=reported 10.0.0.2=spared 192.0.2.99=given 2001:db8::/64=given";
    assert_eq!(roles(&first), format!("10.0.0.0/8=ssh-2222 {kept}"));
    let second = choose("", &[stream("stolen", "10.0.0.1", "10.0.0.2")], AddressFlags::default(), first.quarantine);
    let second = second.unwrap();
    assert_eq!(roles(&second), kept);
    assert!(second.warnings[0].ends_with("web lists it; --spare 192.0.2.99 ends that"), "{:?}", second.warnings);
    let flags = AddressFlags { spare: networks("192.0.2.0/24"), ..Default::default() };
    assert!(!roles(&choose("", &[], flags, second.quarantine).unwrap()).contains("192.0.2.99"));
}

#[test]
fn what_was_spared_or_named_for_ssh_cannot_be_claimed_later() {
    for (spare, source) in [("", "10.0.0.200"), ("10.0.0.200", "10.0.0.200"), ("10.0.0.0/24", "10.0.0.0/24")] {
        let streams = [stream("stolen", "10.0.1.1", "10.0.0.200")];
        let mut quarantine = Quarantine::default();
        let first = AddressFlags { spare: networks(spare), ssh_from: networks(source), ..Default::default() };
        for (flags, sources) in [(first, 1), (AddressFlags::default(), 0)] {
            quarantine = choose("", &streams, flags, quarantine).unwrap().quarantine;
            assert_eq!((quarantine.refused().count(), quarantine.ssh().count()), (0, sources), "{quarantine:?}");
        }
    }
}

#[test]
fn flags_that_would_cut_others_off_or_do_nothing_are_refused() {
    for (address, spare, cause) in [
        ("192.0.2.100", "", "the Node node-1 has it"),
        ("192.0.2.0/29", "", "a HostEndpoint of web lists it"),
        ("::/0", "", "wider than /8"),
        ("127.0.0.1", "", "not the address of one machine"),
        ("10.0.0.0/24", "10.0.0.1", "--spare 10.0.0.1 has no effect while 10.0.0.0/24 is refused"),
    ] {
        let flags = AddressFlags { address: networks(address), spare: networks(spare), ..Default::default() };
        let error = choose("", &[], flags, Quarantine::default()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(network("10.0.0.7/24").unwrap_err(), "give either the address 10.0.0.7 or the range 10.0.0.0/24");
}

#[test]
fn claims_and_the_whole_list_are_bounded() {
    let many = |count: u32| String::from_iter((0..count).map(|n| format!("2001:db8::{n:x} ")));
    let streams = [stream("stolen", "198.51.100.7", &many(100)), stream("web", "192.0.2.2", "")];
    let choice = choose("", &streams, AddressFlags::default(), Quarantine::default()).unwrap();
    assert_eq!(choice.quarantine.networks.len(), MAX_CLAIMS);
    assert!(roles(&choice).starts_with("198.51.100.7=tunnel"));
    let flags = AddressFlags { address: networks(&many(1025)), ..Default::default() };
    assert!(choose("", &[], flags, Quarantine::default()).unwrap_err().to_string().contains("may have 1024"));
}
