//! The verdicts, against what real packets did under real Felix.

use std::collections::BTreeMap;

use serde::Deserialize;
use serval_explain::{ClusterPolicy, ConnectionArgs, HostFacts, Question, Verdict};

#[derive(Deserialize)]
struct Round {
    keys: BTreeMap<String, String>,
    hosts: BTreeMap<String, HostFacts>,
    cases: Vec<(ConnectionArgs, bool)>,
}

#[test]
fn every_recorded_case_gets_the_firewalls_verdict() {
    for version in ["3.30", "3.32", "3.33"] {
        let file =
            std::fs::File::open(format!("{}/tests/data/{version}.jsonl.zst", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let (mut total, mut unknown) = (0, 0);
        for round in serde_json::Deserializer::from_slice(&zstd::decode_all(file).unwrap()).into_iter() {
            let Round { keys, hosts, cases } = round.unwrap();
            let cluster = ClusterPolicy::read(keys.iter().map(|(key, value)| (key.as_bytes(), value.as_bytes())));
            for (connection, was_open) in cases {
                let answer = cluster.explain(&Question { hosts: hosts.clone(), ..Question::new(connection) }).unwrap();
                total += 1;
                match answer.verdict {
                    Verdict::Unknown => unknown += 1,
                    _ => assert_eq!(answer.allowed, was_open, "{version}: {:#?}", answer.lines()),
                }
            }
        }
        assert!(total >= 1000 && unknown * 100 < total, "{version}: {unknown} of {total} are unknown");
    }
}
