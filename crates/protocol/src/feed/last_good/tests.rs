use std::time::Instant;

use super::*;
use crate::{
    feed::Publisher,
    message::{
        UpdateType::{Deleted, New, Updated},
        string_revision,
    },
};

const POLICY: &str = "/calico/v1/policy/GlobalNetworkPolicy//db";
const OTHER: &str = "/calico/v1/config/LogSeverityScreen";

struct Gateway(Publisher);

impl Gateway {
    fn holding(content: &[(&str, u64)]) -> Self {
        let mut gateway = Self(Publisher::default().keeping_last_good());
        gateway.resync(content);
        gateway
    }

    fn resync(&mut self, content: &[(&str, u64)]) {
        self.0.begin_resync();
        for (key, revision) in content {
            self.send(&[(key, "good", New)], *revision);
        }
        self.0.complete_resync(crate::now()).unwrap();
        self.0.flush(Instant::now());
    }

    /// Returns whether clients are sent anything.
    fn send(&mut self, updates: &[(&str, &str, UpdateType)], revision: u64) -> bool {
        let revision = &string_revision(&revision.to_string());
        let updates = updates.iter().map(|&(key, value, kind)| Update {
            key: key.as_bytes(),
            value: value.as_bytes(),
            revision,
            kind,
            ..Update::default()
        });
        self.0.apply(&Vec::from_iter(updates)).unwrap();
        self.0.flush(Instant::now()).is_some()
    }

    /// The revision that is held, and the one that was discarded.
    fn of(&self, key: &str) -> (Option<u64>, Option<u64>) {
        let store = self.0.store().unwrap().freeze();
        let held = store.get(key.as_bytes()).and_then(|entry| entry.as_update(New).own_revision());
        (held, store.discards().iter().find(|(own, _)| *own == key.as_bytes()).map(|(_, revision)| revision))
    }
}

#[test]
fn only_what_can_shut_a_host_is_kept() {
    let (kept, noted, neither) = ((Some(1), Some(2)), (None, Some(2)), (None, None));
    for (path, expected) in [
        ("policy/GlobalNetworkPolicy//db", kept),
        ("policy/NetworkPolicy/team/db", kept),
        ("policy/tier/default/policy/default.db", kept),
        ("policy/tier/default/metadata", kept),
        ("netset/office", kept),
        ("host/db-1/endpoint/db-1", kept),
        ("policy/StagedGlobalNetworkPolicy//db", noted),
        ("policy/tier/default/policy/team%2fstaged:default.db", noted),
        ("host/node/workload/k8s/team%2fpod/endpoint/eth0", neither),
        ("config/metadata", neither),
        ("host/db-1/config/LogSeverityScreen", neither),
    ] {
        let key = format!("/calico/v1/{path}");
        let mut gateway = Gateway::holding(&[(&key, 1)]);
        assert_eq!(gateway.send(&[(&key, "", Updated)], 2), expected != kept, "{path}");
        assert_eq!(gateway.of(&key), expected, "{path}");
    }
    let mut agent = Gateway(Publisher::default());
    agent.resync(&[(POLICY, 1)]);
    agent.send(&[(POLICY, "", Updated)], 2);
    assert_eq!(agent.of(POLICY), neither);
}

#[test]
fn a_deletion_or_a_valid_edit_ends_it() {
    for (value, kind, is_sent, held) in
        [("", Deleted, true, None), ("better", Updated, true, Some(4)), ("good", Updated, false, Some(4))]
    {
        let mut gateway = Gateway::holding(&[]);
        gateway.send(&[(POLICY, "good", New), (POLICY, "", Updated)], 2);
        gateway.send(&[(POLICY, "", Updated)], 3);
        assert_eq!(gateway.of(POLICY), (Some(2), Some(3)));
        assert_eq!(gateway.send(&[(POLICY, value, kind)], 4), is_sent);
        assert_eq!(gateway.of(POLICY), (held, None));
    }
}

#[test]
fn a_typha_that_lacks_the_kept_key_is_taken_at_once() {
    let mut gateway = Gateway::holding(&[(POLICY, 1), (OTHER, 2)]);
    let attentive_since = |gateway: &Gateway| gateway.0.store().unwrap().freeze().discards().attentive_since;
    gateway.send(&[(POLICY, "", Updated)], 3);
    gateway.send(&[(OTHER, "other", Updated)], 4);
    gateway.send(&[(OTHER, "good", Updated)], 5);
    assert_eq!(attentive_since(&gateway), Some(4));
    gateway.resync(&[(OTHER, 5)]);
    assert_eq!((gateway.of(POLICY), attentive_since(&gateway)), ((None, None), None));
}

#[test]
fn a_flood_of_invalid_objects_is_bounded_and_crowds_out_no_held_one() {
    let mut gateway = Gateway::holding(&[(POLICY, 1)]);
    for number in 0..MAX_DISCARDS_NOTED + 10 {
        gateway.send(&[(&format!("/calico/v1/policy/NetworkPolicy/team/{number}"), "", New)], 2);
    }
    gateway.send(&[(POLICY, "", Updated)], 3);
    assert_eq!(gateway.of(POLICY), (Some(1), Some(3)));
    assert_eq!(gateway.0.store().unwrap().freeze().discards().iter().count(), MAX_DISCARDS_NOTED + 1);
}
