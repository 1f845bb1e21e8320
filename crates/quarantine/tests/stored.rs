//! What a cluster or a host has stored must keep its meaning.

use serval_quarantine::{NetworkRole, QUARANTINE_LABEL_PREFIX, Quarantine, QuarantineList, host_tag};

const VERSION_1: &str = include_str!("data/version-1.json");

#[test]
fn version_1_is_read_and_written() {
    let list = QuarantineList::in_profile(VERSION_1.as_bytes());
    let quarantine = list.of("db-1").unwrap_or_else(|| panic!("no quarantine has the tag {}", host_tag("db-1")));
    let refused = Vec::from_iter(quarantine.refused().map(|network| network.to_string()));
    assert_eq!(refused, ["10.1.0.0/16", "192.0.2.7/32", "198.51.100.7/32", "fe80::7/128"]);
    assert_eq!(Vec::from_iter(quarantine.ssh()), [("2001:db8::/64".parse().unwrap(), 2222)]);
    assert_eq!((quarantine.since, list.labels().len()), (1_798_761_600, 7));
    for (name, value) in list.labels() {
        assert!(VERSION_1.contains(&format!(r#""pcsa.{name}": "{value}""#)), "{name}");
    }
    // `servalctl` and agents of different releases compare it.
    assert_eq!([list.edition(), QuarantineList::default().edition()], [Some(3_208_869_650), None]);
}

#[test]
fn a_label_that_is_not_understood_spoils_no_other() {
    let spoiled = VERSION_1.replace("10.1.0.0_16", "10.1.0.0_99").replace("tunnel", "moon");
    assert_eq!(QuarantineList::in_profile(spoiled.as_bytes()).of("db-1").unwrap().refused().count(), 2);
    assert_eq!(QuarantineList::in_profile(b"[1"), QuarantineList::default());
}

#[test]
fn the_longest_network_fits_into_a_labels_name() {
    let network = "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff/128".parse().unwrap();
    let quarantine = Quarantine { since: 0, networks: [(network, NetworkRole::Given)].into() };
    let labels = QuarantineList([(host_tag("db-1"), quarantine)].into()).labels();
    assert!(labels.keys().all(|name| name.len() - QUARANTINE_LABEL_PREFIX.len() <= 63));
}
