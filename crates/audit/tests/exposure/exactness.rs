//! The JSON, read back into sets, is exactly what the analysis says of each address of each host.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};
use serde_json::{Value, from_value, json};
use serval_audit::exposure::{ExposureQuery, ExposureRow, FleetExposure};
use serval_calico::{Direction, Protocol};
use serval_explain::{
    ClusterPolicy, HostFacts,
    exact::{AddressSet, ConnectionSet, ConnectionSpace, FleetAnalysis},
};

#[path = "../../../explain/src/exact/tests/generator.rs"]
#[expect(dead_code, reason = "it also makes changes")]
mod generator;

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn networks(range: &Value) -> IpSubnets {
    let range = range.as_str().unwrap();
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let ends = range.parse::<IpNet>().map(|network| (network.network(), network.broadcast()));
    match ends.unwrap_or_else(|_| (first.parse().unwrap(), last.parse().unwrap())) {
        (IpAddr::V4(first), IpAddr::V4(last)) => Ipv4Subnets::new(first, last, 0).into(),
        (IpAddr::V6(first), IpAddr::V6(last)) => Ipv6Subnets::new(first, last, 0).into(),
        _ => panic!("{range} has both versions"),
    }
}

fn addresses(space: &ConnectionSpace, answer: &Value, place: &Value) -> AddressSet {
    let set = &answer["addressSets"][place.as_u64().unwrap() as usize];
    let others = |name| list(&set[name]).iter().map(|place| addresses(space, answer, place));
    let own = space.networks(list(&set["ranges"]).iter().flat_map(networks));
    let all = others("includes").fold(own, |all, part| all.union(&part));
    others("excludes").fold(all, |all, part| all.difference(&part))
}

fn traffic(space: &ConnectionSpace, part: &Value) -> ConnectionSet {
    let is_ipv6 = part["ipVersion"] == 6;
    let limit = |name, of: &dyn Fn(&Value) -> ConnectionSet| match &part[name] {
        Value::Null => ConnectionSet::all(),
        ranges => ConnectionSet::union_of(list(ranges).iter().map(of)),
    };
    let range = |ends: &Value| from_value::<(u16, u16)>(ends.clone()).map(|(first, last)| first..=last).unwrap();
    let messages = |ends: &Value| {
        let [first, last] = from_value::<[[u8; 2]; 2]>(ends.clone()).unwrap();
        let of_type = |kind| match (first <= [kind, 0], [kind, u8::MAX] <= last) {
            (true, true) => space.icmp(is_ipv6, kind, None),
            _ => {
                let codes = (0..=u8::MAX).filter(|code| (first..=last).contains(&[kind, *code]));
                ConnectionSet::union_of(codes.map(|code| space.icmp(is_ipv6, kind, Some(code))))
            }
        };
        ConnectionSet::union_of((first[0]..=last[0]).map(of_type))
    };
    let limits = [
        limit("protocols", &|ends| ConnectionSet::union_of(range(ends).map(|it| space.protocol(Protocol(it as u8))))),
        limit("ports", &|ends| space.ports(range(ends))),
        limit("sourcePorts", &|ends| space.source_ports(range(ends))),
        limit("icmp", &messages),
    ];
    limits.iter().fold(space.version(is_ipv6), |set, limit| set.intersection(limit))
}

/// Returns the JSON.
fn check(keys: &BTreeMap<String, String>, facts: &BTreeMap<String, HostFacts>, case: &str) -> Value {
    let cluster = ClusterPolicy::read(keys.iter().map(|(key, value)| (key.as_bytes(), value.as_bytes())));
    let space = ConnectionSpace::default();
    let analysis = FleetAnalysis::new(&space, &cluster, facts, None);
    let Ok(exposure) = FleetExposure::of(&analysis, &ExposureQuery::default(), &|_| None) else { return Value::Null };
    let answer = json!(exposure);
    assert!(exposure.complete, "{case}");
    for (group, of_group) in exposure.groups.iter().zip(list(&answer["groups"])) {
        for (section, of_section) in group.sections.iter().zip(list(&of_group["sections"])) {
            let mut listed = [ConnectionSet::default(), ConnectionSet::default()];
            for row in list(&of_section["rows"]).iter().filter(|row| row["forwardedTo"].is_null()) {
                let set = ConnectionSet::union_of(list(&row["traffic"]["parts"]).iter().map(|it| traffic(&space, it)));
                let set = set.intersection(&space.from(&addresses(&space, &answer, &row["from"]["set"])));
                assert!(listed.iter().all(|earlier| earlier.intersection(&set).is_empty()), "{case}: {row}");
                let all = &mut listed[usize::from(row["verdict"] == "unknown")];
                *all = all.union(&set);
            }
            for (host, own) in section.addresses.iter().flat_map(|(host, all)| all.iter().map(move |own| (host, own))) {
                let id = analysis.named(host).unwrap();
                // Only a NAT rule has it.
                if own.address.is_some() && !analysis.own_addresses(id).contains(own) {
                    continue;
                }
                let side = analysis.side(id, Direction::Ingress, *own);
                let wanted = [side.allowed().clone(), side.unknown().intersection(&space.openers())];
                let of_version = listed.each_ref().map(|set| set.intersection(&space.version(own.is_ipv6)));
                assert!(of_version == wanted, "{case}: {host} at {own:?}\n{}", exposure.text());
            }
        }
        for host in &group.hosts {
            let id = analysis.named(host).unwrap();
            let section_of = |own| group.sections.iter().find(|section| section.addresses[host].contains(&own));
            assert!(analysis.own_addresses(id).into_iter().all(|own| section_of(own).is_some()), "{case}: {host}");
            for port in analysis.forwarded_ports(id) {
                let rows = section_of(port.own).unwrap().rows.iter().filter(|row| row.forwarded_to.is_some());
                let of_row = |row: &ExposureRow| {
                    row.connections.traffic.set.intersection(&space.from(&row.connections.from.set))
                };
                let listed = ConnectionSet::union_of(rows.map(of_row));
                assert!(port.verdicts.allowed().difference(&listed).is_empty(), "{case}: {host}");
            }
        }
    }
    answer
}

/// `SEEDS` sets how many.
#[test]
fn seeded_fleets_are_listed_exactly() {
    let seeds = std::env::var("SEEDS").map_or(10, |seeds| seeds.parse().unwrap());
    let answered = (0..seeds).filter(|seed| {
        let seeded = generator::Seeded::new(*seed);
        !check(&seeded.keys, &seeded.facts, &format!("seed {seed}")).is_null()
    });
    assert!(answered.count() as u64 > seeds / 2);
}

#[test]
fn a_large_group_is_written_once_however_many_sets_have_it() {
    let mut keys = BTreeMap::new();
    let mut add = |key: String, value: Value| keys.insert(format!("/calico/v1/{key}"), value.to_string());
    for pod in 0..300_u32 {
        let labels = json!({"app": format!("app-{}", pod % 6), "projectcalico.org/namespace": "shop"});
        let address = std::net::Ipv4Addr::from(0x0a80_0000 + pod * 3);
        let value = json!({"ipv4_nets": [format!("{address}/32")], "labels": labels});
        add(format!("host/node/workload/k8s/shop%2fpod-{pod}/endpoint/eth0"), value);
    }
    add("host/db/endpoint/db".to_owned(), json!({"name": "*", "labels": {"role": "db"}}));
    let rule = |port: u32, side: &str| {
        let selector = format!("has(app) && app != 'app-{port}'");
        json!({"action": "allow", "protocol": "tcp", "dst_ports": [port], side: selector})
    };
    let rules = [rule(1, "src_selector"), rule(2, "src_selector"), rule(3, "!src_selector")];
    add("policy/GlobalNetworkPolicy//db".to_owned(), json!({"selector": "role == 'db'", "inbound_rules": rules}));
    let answer = check(&keys, &BTreeMap::new(), "large groups");
    let from = |row: usize| &answer["groups"][0]["sections"][0]["rows"][row]["from"]["text"];
    assert_eq!(from(0), "all pods except 50 pods in shop with app=app-1");
    assert!(from(2).as_str().unwrap().starts_with("any address; but not 50 pods in shop with app=app-0; but not "));
    for once in ["\"10.128.0.0\"", "\"shop/pod-0\""] {
        assert_eq!(answer.to_string().matches(once).count(), 1, "{once}");
    }
}
