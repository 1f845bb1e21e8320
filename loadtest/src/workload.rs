//! A cluster's keys and values, and changes to them. The same seed gives the same ones.
//!
//! The mix follows a 10,000-pod snapshot of real Typha: about 500 bytes a key, which snappy shrinks four to five times.

use std::{hash::BuildHasher, sync::Arc};

use foldhash::{HashMap, fast::FixedState};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use serval_protocol::{
    Entry,
    message::{Update, string_revision},
};

/// Keys that do not exist at the start, for changes to create.
const SPARE_KEYS: usize = 64;

/// The number of every key that can exist, so that a host can keep a fingerprint for each and not the value.
#[derive(Debug)]
pub struct KeyNumbers(HashMap<Box<[u8]>, u32>);

impl KeyNumbers {
    pub fn get(&self, key: &[u8]) -> Option<usize> {
        self.0.get(key).map(|&number| number as usize)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }
}

/// Zero for a key that does not exist.
pub fn fingerprint(value: &[u8]) -> u32 {
    if value.is_empty() { 0 } else { (FixedState::default().hash_one(value) as u32).max(1) }
}

pub struct Workload {
    pub numbers: Arc<KeyNumbers>,
    /// The fingerprint of each key's current value.
    pub content: Vec<u32>,
    /// Counts every value so far, and is the revision of the latest.
    pub revision: u64,
    initial_keys: usize,
    rng: StdRng,
}

impl Workload {
    pub fn new(keys: usize, seed: u64) -> Self {
        let all = 0..keys + SPARE_KEYS;
        let numbers = KeyNumbers(all.clone().map(|number| (key(number).into_bytes().into(), number as u32)).collect());
        let rng = StdRng::seed_from_u64(seed);
        Self { numbers: Arc::new(numbers), content: vec![0; all.len()], revision: 0, initial_keys: keys, rng }
    }

    pub fn initial(&mut self) -> Vec<Entry> {
        (0..self.initial_keys).map(|number| self.set(number, true)).collect()
    }

    /// Mostly a new value; one time in five, a key comes or goes.
    pub fn change(&mut self) -> Entry {
        let churn = self.rng.random_ratio(1, 5);
        let spare = self.initial_keys..self.content.len();
        let number = self.rng.random_range(if churn { spare.start / 2..spare.end } else { 0..spare.end });
        self.set(number, !churn || self.content[number] == 0)
    }

    fn set(&mut self, number: usize, exists: bool) -> Entry {
        self.revision += 1;
        let value = if exists { value(number, self.revision) } else { String::new() };
        self.content[number] = fingerprint(value.as_bytes());
        let (key, revision) = (key(number), string_revision(&self.revision.to_string()));
        Entry::new(&Update { key: key.as_bytes(), value: value.as_bytes(), revision: &revision, ..Update::default() })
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
