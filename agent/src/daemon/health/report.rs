//! The report to the gateway, cut to its limit however many interfaces, addresses and NAT rules the host has.

use std::collections::BTreeMap;

use ipnet::IpNet;
use serval_report::{HostReport, MAX_REPORT_BYTES, Network, Translation};

/// Of each list, before the limit on bytes has its say.
const MAX_LISTED: usize = 32;
/// Of the break-glasses that have ended, the latest so many always stay.
const FEWEST_ENDED: usize = 4;

/// What is left out is covered by something wider, so that nobody takes it for absent.
pub fn fitted(mut report: HostReport) -> HostReport {
    let uncovered = std::mem::take(&mut report.uncovered);
    for most in [MAX_LISTED, 16, 8, 4, 2, 0] {
        report.uncovered = abridged(&uncovered, most);
        report.newly_denied.abridge(most);
        let ended = report.break_glass.iter().filter(|it| !it.is_standing()).count();
        let excess = ended.saturating_sub(most.max(FEWEST_ENDED));
        report.break_glass.extract_if(.., |it| !it.is_standing()).take(excess).for_each(drop);
        report.network.iter_mut().for_each(|network| shorten(network, most));
        if report.details().len() <= MAX_REPORT_BYTES {
            return report;
        }
    }
    report.break_glass.iter_mut().for_each(|it| it.opening.targets.clear());
    let diverges = Some("its failsafe ports and openings are too many to report".to_owned());
    let report = HostReport { failsafes: None, diverges, ..report };
    if report.details().len() <= MAX_REPORT_BYTES { report } else { HostReport { needs: Default::default(), ..report } }
}

pub fn abridged(items: &[String], most: usize) -> Vec<String> {
    let more = items.len().checked_sub(most).filter(|more| *more > 0).map(|more| format!("{more} more"));
    items.iter().take(most).cloned().chain(more).collect()
}

fn shorten(network: &mut Network, most: usize) {
    if let Some(first) = network.addresses.keys().nth(most).copied() {
        let others = network.addresses.split_off(&first).into_keys().map(IpNet::from);
        network.other_addresses = covering(others.chain(network.other_addresses.drain(..)).collect(), most.max(2));
    }
    network.link_local.truncate(most);
    network.routes.take_if(|routes| routes.len() > most);
    if network.translations.len() > most {
        let mut merged = BTreeMap::<bool, Translation>::new();
        for next in network.translations.split_off(most.saturating_sub(2)) {
            // Only a range of ports survives, and where they lead is not known any more.
            let wide =
                Translation { ipv6: next.ipv6, ports: next.ports, to_ports: Some((0, u16::MAX)), ..Default::default() };
            let all = merged.entry(next.ipv6).or_insert(wide);
            all.ports = all.ports.zip(next.ports).map(|(one, other)| (one.0.min(other.0), one.1.max(other.1)));
        }
        network.translations.extend(merged.into_values());
    }
}

/// At most `most` ranges that hold all of `ranges`.
fn covering(mut ranges: Vec<IpNet>, most: usize) -> Vec<IpNet> {
    loop {
        ranges = IpNet::aggregate(&ranges);
        if ranges.len() <= most {
            return ranges;
        }
        let longest = ranges.iter().map(IpNet::prefix_len).max();
        for range in ranges.iter_mut().filter(|range| Some(range.prefix_len()) == longest) {
            *range = range.supernet().unwrap_or(*range);
        }
    }
}

#[test]
fn the_longest_list_of_break_glasses_fits_and_loses_none_that_stands() {
    use serval_report::{BreakGlass, BreakGlassEnd, Opening, PortProtocol, TunnelNeeds};

    let (address, user) = (std::net::IpAddr::from([0xffff; 8]), BreakGlass::user(&"\u{1b}".repeat(99)));
    let record = |number| {
        let end = (number >= BreakGlass::MAX_STANDING).then(|| BreakGlassEnd::By(user.clone()));
        let targets = vec![(address, u16::MAX); if end.is_none() { Opening::MAX_TARGETS } else { 0 }];
        let opening = Opening { port: Some((PortProtocol::Sctp, u16::MAX)), from: Some(address.into()), targets };
        BreakGlass { id: u32::MAX, opening, by: user.clone(), began: u32::MAX, seconds: 86_400, end }
    };
    let report = fitted(HostReport {
        break_glass: (0..BreakGlass::MAX_LISTED).map(record).collect(),
        failsafes: Some(["tcp:22".to_owned(), format!("tcp:[{address}]:443,").repeat(24)]),
        needs: TunnelNeeds { servers: vec![(address, 443).into(); 16], resolvers: vec![address; 8] },
        endpoint: Some("e".repeat(270)),
        trusts: Some(vec!["f".repeat(64); 4]),
        stuck: Some("s".repeat(400)),
        ..HostReport::default()
    });
    let read = HostReport::from_details(report.details().as_bytes());
    assert_eq!(BreakGlass::openings(&read.break_glass).len(), BreakGlass::MAX_STANDING);
    assert!(read.break_glass.len() == BreakGlass::MAX_STANDING + FEWEST_ENDED && read.diverges.is_some());
}

#[test]
fn hundreds_of_everything_fit_and_nothing_is_taken_for_absent() {
    let addresses = (0..600u16).map(|n| match n % 2 {
        0 => [10, (n / 256) as u8, n as u8, 1].into(),
        _ => [0x2001, 0xdb8, n, 0xaaaa, 0xbbbb, 0xcccc, 0xdddd, n].into(),
    });
    let addresses: Vec<std::net::IpAddr> = addresses.collect();
    let port = |port| Translation { protocol: Some(6), ports: Some((port, port)), ..Translation::default() };
    let network = Network {
        addresses: addresses.iter().map(|address| (*address, Some("e".repeat(253)))).collect(),
        routes: Some(addresses.iter().map(|address| (IpNet::from(*address), None)).collect()),
        translations: (1000..1600).map(port).collect(),
        ..Network::default()
    };
    let uncovered = (0..600).map(|n| format!("interface veth{n}")).collect();
    let report = fitted(HostReport { network: Some(network), uncovered, ..HostReport::default() });
    assert!(report.details().len() <= MAX_REPORT_BYTES);

    let network = report.network.unwrap();
    assert_eq!(*report.uncovered.last().unwrap(), format!("{} more", 601 - report.uncovered.len()));
    assert!(addresses.iter().all(|it| network.addresses.contains_key(it) || network.may_have_unlisted(*it)));
    assert!(!network.may_have_unlisted([192, 0, 2, 1].into()) && network.routes.is_none());
    let is_covered =
        |port| network.translations.iter().any(|it| it.ports.is_some_and(|(a, b)| (a..=b).contains(&port)));
    assert!((1000..1600).all(is_covered) && !is_covered(22));
}
