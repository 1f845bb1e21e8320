//! `explain` against real packets through real firewalls.
//!
//! `SEED=n` picks other cases, and `ROUNDS=n` sets their number. With `UPDATE=1` the cases are recorded for the tests of
//! `crates/explain`.

pub mod cases;
pub mod network;
pub mod rounds;

use std::{collections::BTreeMap, env, fs, thread};

use cases::{Case, Cases};
use http::Method;
use network::{Network, PODS, Place};
use rounds::{Rounds, number};
use serde_json::{Value, json};
use serval_tests::installed::world::{items, repository, text};

use super::{on_each_calico, site};

const CASES_PER_ROUND: usize = 24;

struct Trial {
    network: Network,
    rounds: Rounds,
}

fn connection(case: &Case) -> Value {
    let peer = |(place, address): (Place, std::net::IpAddr)| {
        Some(place.name()).filter(|name| case.is_named && !name.is_empty()).unwrap_or(address.to_string())
    };
    json!({
        "from": peer(case.from),
        "to": peer(case.to),
        "protocol": match case.protocol { "TCP" => 6, "UDP" => 17, _ => 1 },
        "port": case.port,
        "sourcePort": case.source_port,
        "ipv6": case.from.1.is_ipv6(),
    })
}

fn arguments(case: &Case) -> Vec<String> {
    let given = connection(case);
    let mut all = vec![
        "explain".to_owned(),
        "--json".to_owned(),
        format!("--protocol={}", case.protocol),
        format!("--port={}", case.port),
    ];
    all.extend(["from", "to"].map(|end| format!("--{end}={}", text(&given[end]))));
    all.extend(case.source_port.map(|port| format!("--source-port={port}")));
    all.extend(case.from.1.is_ipv6().then(|| "--ipv6".to_owned()));
    all
}

impl Trial {
    /// Returns once every kernel has the next round's objects.
    fn write(&mut self, cases: &mut Cases) {
        self.rounds.write(cases.objects());
        let api = &self.rounds.stage.world.cluster.api;
        for pod in PODS {
            let (path, labels) = (format!("/api/v1/namespaces/{}", pod.name().replace('/', "/pods/")), cases.labels());
            api.call(Method::PATCH, &path, json!({"metadata": {"labels": {"a": labels["a"], "b": labels["b"]}}}))
                .unwrap();
        }
        self.rounds.settle(&mut self.network.metals);
    }

    fn explain(&self, case: &Case) -> Value {
        let output = self.rounds.stage.servalctl(&[]).args(arguments(case)).output().unwrap();
        let answer: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{case:?}: {output:?}"));
        let code = ["allowed", "", "", "denied", "unknown"].iter().position(|verdict| answer["verdict"] == *verdict);
        assert_eq!(output.status.code(), code.map(|code| code as i32));
        answer
    }

    /// A host has only its scope, and must come to the same verdict for its own side.
    fn check_agents(&self, case: &Case, answer: &Value) {
        let mut seen = Case { is_named: false, ..case.clone() };
        for (place, side) in [(case.from.0, "egress"), (case.to.0, "ingress")] {
            let Place::Host(number) = place else { continue };
            seen.from.1 = text(&answer["masqueradedAs"]).parse().unwrap_or(case.from.1);
            let arguments = arguments(&seen);
            let (printed, _) =
                self.network.metals[usize::from(number)].report(&Vec::from_iter(arguments.iter().map(|it| &**it)));
            let own: Value = printed.parse().unwrap_or_else(|_| panic!("{printed}"));
            assert_eq!(own[side]["verdict"], answer[side]["verdict"], "{own:#} {answer:#}");
        }
    }

    fn facts(&self) -> Value {
        let listed: Value = self.rounds.stage.ctl(&["hosts", "--json"]).parse().unwrap();
        let of_host = |row: &Value| {
            let facts = json!({"failsafes": row["report"]["failsafes"], "addsRules": true, "network": row["report"]["network"]});
            (text(&row["host"]).to_owned(), facts)
        };
        Value::from_iter(items(&listed["hosts"]).iter().map(of_host))
    }
}

on_each_calico!(explain_agrees_with_the_firewall);

fn explain_agrees_with_the_firewall(version: &'static str) {
    let rounds = Rounds::new(version);
    let mut trial = Trial { network: Network::new(&rounds.stage, version), rounds };
    let mut cases = Cases::new(number("SEED", version[2..].parse().unwrap()));
    let (mut tally, mut recording) = (BTreeMap::<String, usize>::new(), String::new());

    for round in 0..number("ROUNDS", 50) {
        trial.write(&mut cases);
        let all = Vec::from_iter((0..CASES_PER_ROUND).map(|_| cases.case()));
        let network = &trial.network;
        let found = thread::scope(|scope| {
            let probes = Vec::from_iter(all.iter().map(|case| scope.spawn(move || network.is_open(case))));
            Vec::from_iter(probes.into_iter().map(|probe| probe.join().unwrap()))
        });
        let keys = site::typhas_keys();
        for (case, is_open) in all.iter().zip(&found) {
            let answer = trial.explain(case);
            let verdict = text(&answer["verdict"]);
            let is_right = verdict == "unknown" || answer["allowed"] == *is_open;
            assert!(is_right, "in round {round}, open is {is_open} for {case:?}: {answer:#}\n{:#}", json!(keys));
            trial.check_agents(case, &answer);
            let steps = ["egress", "ingress"].into_iter().flat_map(|side| items(&answer[side]["steps"]));
            let kinds = steps.map(|step| ["stage", "cause", "action"].map(|field| text(&step[field])).join(" "));
            let masqueraded = answer["masqueradedAs"].is_string().then(|| "masqueraded".to_owned());
            kinds.chain(masqueraded).chain([verdict.to_owned()]).for_each(|kind| *tally.entry(kind).or_default() += 1);
        }
        let observed = Vec::from_iter(all.iter().zip(found).map(|(case, is_open)| json!([connection(case), is_open])));
        recording += &format!("{}\n", json!({"keys": keys, "hosts": trial.facts(), "cases": observed}));
    }

    println!("Calico {version}: {tally:#?}");
    let count = |kind: &str| tally.get(kind).copied().unwrap_or(0);
    let total = count("allowed") + count("denied") + count("unknown");
    assert!(count("unknown") * 100 < total && count("allowed").min(count("denied")) > total / 5);
    let rules = ["normal", "doNotTrack", "preDNAT"]
        .map(|stage| ["allow", "deny", "pass", "log"].map(|action| format!("{stage} rule {action}")));
    let others = ["endOfTier deny", "endOfTier pass", "endOfProfiles deny"];
    for kind in
        rules.concat().into_iter().chain(others.map(|kind| format!("normal {kind}"))).chain(["masqueraded".to_owned()])
    {
        assert!(count(&kind) > 0, "no case met {kind}");
    }
    if env::var_os("UPDATE").is_some() {
        let path = repository().join(format!("crates/explain/tests/data/{version}.jsonl.zst"));
        fs::write(path, zstd::encode_all(recording.as_bytes(), 19).unwrap()).unwrap();
    }
}
