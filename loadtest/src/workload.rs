//! A cluster's keys and values, and changes to them. The same seed gives the same ones.
//!
//! The mix follows a 10,000-pod snapshot of real Typha: about 500 bytes a key, which snappy shrinks four to five times.

use std::{hash::BuildHasher, sync::Arc, time::SystemTime};

use foldhash::fast::FixedState;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::index};
use serval_protocol::{
    Entry,
    message::{Update, UpdateType, string_revision},
};

use crate::fleet::{DUE_PREFIX, KeyCatalog, fingerprint, micros};

/// Keys that do not exist at the start, for changes to create.
const SPARE_KEYS: usize = 64;

pub struct Workload {
    pub catalog: Arc<KeyCatalog>,
    /// The fingerprint of each key's current value.
    pub content: Vec<u32>,
    /// When the last timed change was due.
    pub last_due: SystemTime,
    /// Counts every value so far, and is the revision of the latest.
    revision: u64,
    initial_keys: usize,
    rng: StdRng,
}

impl Workload {
    pub fn new(keys: usize, seed: u64) -> Self {
        let (catalog, content, rng) = (Arc::default(), Vec::new(), StdRng::seed_from_u64(seed));
        Self { catalog, content, last_due: SystemTime::UNIX_EPOCH, revision: 0, initial_keys: keys, rng }
    }

    /// Call it first, and once.
    pub fn initial(&mut self) -> Vec<Entry> {
        let keys = self.initial_keys;
        let entries = (0..keys + SPARE_KEYS).map(|number| self.set(number, number < keys));
        entries.filter(|entry| !entry.value().is_empty()).collect()
    }

    /// Mostly a new value; one time in ten, a deletion.
    pub fn change(&mut self) -> Entry {
        let number = self.rng.random_range(0..self.initial_keys + SPARE_KEYS);
        self.change_key(number)
    }

    /// A change that hosts time.
    pub fn change_due(&mut self, due: SystemTime) -> Entry {
        let (entry, version) = (self.change(), format!("{DUE_PREFIX}{}", micros(due)));
        self.last_due = due;
        Entry::new(&Update { v3_resource_version: version.as_bytes(), ..entry.as_update(UpdateType::Unknown) })
    }

    /// Changes to `count` different keys.
    pub fn change_distinct(&mut self, count: usize) -> Vec<Entry> {
        index::sample(&mut self.rng, self.initial_keys, count)
            .into_iter()
            .map(|number| self.change_key(number))
            .collect()
    }

    /// A new value for the first key, which no compression shrinks.
    pub fn noise(&mut self, bytes: usize) -> Entry {
        let value: Vec<u8> = (0..bytes).map(|_| self.rng.random()).collect();
        self.set_to(0, &value)
    }

    /// Deletes the newest key, and makes one that never existed before.
    pub fn replace_key(&mut self) -> [Entry; 2] {
        let next = self.content.len();
        [self.set(next - 1, false), self.set(next, true)]
    }

    fn change_key(&mut self, number: usize) -> Entry {
        let stays = self.rng.random_ratio(9, 10);
        self.set(number, stays || self.content[number] == 0)
    }

    fn set(&mut self, number: usize, exists: bool) -> Entry {
        let value = if exists { value(number, self.revision + 1) } else { String::new() };
        self.set_to(number, value.as_bytes())
    }

    fn set_to(&mut self, number: usize, value: &[u8]) -> Entry {
        self.revision += 1;
        let (key, revision) = (key(number), string_revision(&self.revision.to_string()));
        let entry = Entry::new(&Update { key: key.as_bytes(), value, revision: &revision, ..Update::default() });
        self.catalog.record(&entry);
        self.content.resize(self.content.len().max(number + 1), 0);
        self.content[number] = fingerprint(value);
        entry
    }
}

/// Stands in for the hashes in generated names.
fn scramble(number: usize, salt: u8) -> u64 {
    FixedState::default().hash_one((number, salt))
}

fn key(number: usize) -> String {
    let (app, node) = (number / 20, number % 250);
    let (team, pod) = (app % 100, scramble(number, 0) & 0xf_ffff);
    match number % 50 {
        0 => format!("/calico/v1/policy/NetworkPolicy/team-{team}/allow-service-{number}"),
        1 => format!("/calico/v1/policy/profile/ksa.team-{team}.service-{number}/rules"),
        2..=5 => format!("/calico/v1/host/metal-{number}.dc1.example.net/endpoint/metal-{number}-eth0"),
        _ => format!(
            "/calico/v1/host/node-{node}.cluster.example.net/workload/k8s/team-{team}%2fservice-{app}-{:08x}-{pod:05x}\
             {number}/endpoint/eth0",
            scramble(app, 1) as u32,
        ),
    }
}

fn value(number: usize, revision: u64) -> String {
    let (app, [_, b, c, d]) = (number / 20, (number as u32).to_be_bytes());
    let (team, port) = (app % 100, 1024 + revision % 60_000);
    match number % 50 {
        0 | 1 => format!(
            r#"{{"namespace":"team-{team}","order":{revision},"inbound_rules":[{{"action":"allow","protocol":"tcp",
            "src_selector":"(projectcalico.org/orchestrator == 'k8s') && app == 'service-{app}'","dst_ports":[{port}]}}],
            "outbound_rules":[{{"action":"allow"}}],"selector":"projectcalico.org/namespace == 'team-{team}'",
            "types":["ingress","egress"]}}"#
        ),
        2..=5 => format!(
            r#"{{"name":"eth0","expected_ipv4_addrs":["172.{b}.{c}.{d}"],"labels":{{"role":"service-{app}",
            "hostendpoint.projectcalico.org/type":"nonclusterhost","release":"r{revision}"}},
            "profile_ids":["projectcalico-default-allow"]}}"#
        ),
        _ => format!(
            r#"{{"state":"active","name":"cali{:011x}","profile_ids":["kns.team-{team}","ksa.team-{team}.default"],
            "ipv4_nets":["10.{b}.{c}.{d}/32"],"ipv6_nets":null,"labels":{{"app":"service-{app}",
            "pod-template-hash":"{:08x}","projectcalico.org/namespace":"team-{team}",
            "projectcalico.org/orchestrator":"k8s","projectcalico.org/serviceaccount":"default",
            "release":"r{revision}"}},"generate_name":"service-{app}-","mac":"{:012x}",
            "ports":[{{"name":"http","protocol":"tcp","port":{port}}}]}}"#,
            scramble(number, 2) >> 20,
            scramble(app, 1) as u32,
            scramble(number, 3) >> 16,
        ),
    }
    .replace("\n            ", "")
}
