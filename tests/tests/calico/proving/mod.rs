//! `exposure` and `diff` against real packets through a real firewall, at the boundaries of their ranges.
//!
//! `exposure` is asked about Typha's stream. `diff` is asked about the next set as files, before that is applied, and its
//! probes go out both before and after. `SEED=n` picks other sets, and `ROUNDS=n` sets their number for each Calico.

mod edges;
mod network;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::Instant,
};

use fastrand::Rng;
use http::Method;
use network::{HOST, Network, icmp, is_inbound, is_published, own_address};
use serde_json::{Value, json};
use serval_audit::{
    diff::{AccessChange, ChangeDirection, ComparedState, PolicyDiff},
    exposure::{ExposureQuery, ExposureRow, FleetExposure},
    refitted,
};
use serval_calico::{CalicoVersion, Protocol};
use serval_enrollment::{FORWARDING_CLOSED, FORWARDING_LABEL};
use serval_explain::{
    ClusterPolicy, HostFacts, Verdict,
    exact::{ConnectionSpace, FleetAnalysis, SingleConnection},
};
use serval_objects::ObjectFiles;
use serval_report::HostReport;
use serval_tests::{
    installed::{
        calico::object,
        world::{items, text},
    },
    process::run,
};

use crate::{
    explaining::{
        cases::{Cases, Object},
        network::{PODS, PORTS, Place, STRANGERS},
        rounds::{Rounds, number},
    },
    on_each_calico, site,
};

/// The three versions of Calico have 201 between them.
const SETS: u64 = 67;
/// For each set. They would find a range that an answer lacks altogether.
const BLIND_PROBES: usize = 60;

type Keys = BTreeMap<String, String>;
type Facts = BTreeMap<String, HostFacts>;

struct Trial {
    network: Network,
    rounds: Rounds,
    cases: Cases,
    random: Rng,
    /// The last set.
    objects: Vec<Object>,
    /// Their resourceVersions, by path.
    versions: HashMap<String, Value>,
    report: HostReport,
    calico: CalicoVersion,
    /// How many probes met each kind of answer.
    tally: BTreeMap<String, u64>,
}

/// What `diff` has said of a probe, and whether that got an answer before the change.
type Forecast = (SingleConnection, Option<AccessChange>, bool);

fn is_own((_, body): &Object) -> bool {
    body["spec"]["node"] == HOST.name()
}

fn entries(keys: &Keys) -> impl Iterator<Item = (&[u8], &[u8])> {
    keys.iter().map(|(key, value)| (key.as_bytes(), value.as_bytes()))
}

fn files<'o>(objects: impl IntoIterator<Item = &'o Object>) -> Option<ObjectFiles> {
    let documents = objects.into_iter().map(|(_, body)| body.clone());
    ObjectFiles::parse("set.json", &Value::from_iter(documents).to_string()).ok()
}

/// The rows for the two addresses that are probed. Each keeps the parts of its traffic that have their IP versions.
fn exposure(keys: &Keys, facts: &Facts) -> Vec<ExposureRow> {
    let cluster = ClusterPolicy::read(entries(keys));
    let analysis = FleetAnalysis::new(&ConnectionSpace::default(), &cluster, facts, None);
    let query = ExposureQuery { hosts: vec![HOST.name()], ..ExposureQuery::default() };
    let mut exposure = FleetExposure::of(&analysis, &query, &|_| None).unwrap();
    assert!(exposure.complete);
    let mut rows = Vec::new();
    for mut section in exposure.groups.remove(0).sections {
        let has = |version: u8| section.addresses[&HOST.name()].contains(&own_address(version == 6).into());
        section.rows.iter_mut().for_each(|row| row.connections.traffic.parts.retain(|part| has(part.ip_version)));
        rows.extend(section.rows);
    }
    rows
}

fn verdict(rows: &[ExposureRow], probe: &SingleConnection) -> Verdict {
    let has_it = |row: &&ExposureRow| {
        row.forwarded_to.is_some() == is_published(probe)
            && row.connections.traffic.parts.iter().any(|part| (part.ip_version == 6) == probe.to.is_ipv6())
            && row.connections.contains(probe)
    };
    rows.iter().find(has_it).map_or(Verdict::Denied, |row| row.verdict)
}

fn direction(probe: &SingleConnection) -> ChangeDirection {
    match (is_inbound(probe), is_published(probe)) {
        (false, _) => ChangeDirection::Outbound,
        (true, false) => ChangeDirection::Inbound,
        (true, true) => ChangeDirection::Forwarded,
    }
}

impl Trial {
    fn new(version: &'static str) -> Self {
        let (rounds, seed) = (Rounds::new(version), number("SEED", 1) * 100 + version[2..].parse::<u64>().unwrap());
        let (world, mut cases) = (&rounds.stage.world, Cases::new(seed));
        world.apply(vec![
            object("v1", "Namespace", None, "team", json!({"metadata": {"labels": {"a": "x"}}})),
            object("v1", "ServiceAccount", Some("team"), "default", json!({})),
        ]);
        for pod in PODS {
            let annotations = json!({"cni.projectcalico.org/podIPs": format!("{}/32", pod.addresses()[0])});
            let container = json!({"name": "c", "image": "c", "ports": [{"name": "web", "containerPort": PORTS[1]}]});
            let metadata = json!({"annotations": annotations, "labels": cases.labels()});
            let body = json!({"metadata": metadata, "spec": {"nodeName": "node", "containers": [container]}});
            world.apply(vec![object("v1", "Pod", Some("team"), &pod.name()["team/".len()..], body)]);
        }
        // Files cannot change the Service's addresses, so those stay.
        let (path, slice) = cases.objects().into_iter().find(|(_, body)| body["kind"].is_null()).unwrap();
        world.send("POST", &path, slice);
        let network = Network::new(&rounds.stage, version);
        Self {
            network,
            rounds,
            cases,
            random: Rng::with_seed(seed),
            objects: Vec::new(),
            versions: HashMap::new(),
            report: HostReport::default(),
            calico: version.parse().unwrap(),
            tally: BTreeMap::new(),
        }
    }

    /// Without the objects that Calico would refuse.
    fn next_set(&mut self) -> Vec<Object> {
        let (mut objects, is_closed) = (self.cases.objects(), self.random.usize(..3) == 0);
        for (_, body) in &mut objects {
            if body["kind"] == "HostEndpoint" && is_closed {
                body["metadata"]["labels"][FORWARDING_LABEL] = FORWARDING_CLOSED.into();
            } else if body["spec"]["types"].is_array() && self.random.bool() {
                body["spec"]["applyOnForward"] = true.into();
            }
        }
        // `diff` cannot know much of a host whose endpoints come to mean other interfaces, so most sets leave those alone.
        if !self.objects.is_empty() && self.random.usize(..4) > 0 {
            objects.retain(|object| !is_own(object));
            objects.extend(self.objects.iter().filter(|object| is_own(object)).cloned());
        }
        objects.retain(|object| files([object]).is_some_and(|it| it.alone_in(self.calico).is_ok()));
        objects
    }

    /// Edits the objects that stay, which is half the work of making them anew.
    fn write(&mut self, objects: Vec<Object>) {
        let api = &self.rounds.stage.world.cluster.api;
        let path = |(collection, body): &Object| format!("{collection}/{}", text(&body["metadata"]["name"]));
        for gone in self.objects.iter().filter(|old| objects.iter().all(|new| path(new) != path(old))) {
            api.call(Method::DELETE, &path(gone), Value::Null).unwrap();
            self.versions.remove(&path(gone));
        }
        for object in objects.iter().filter(|new| !self.objects.contains(new)) {
            let (collection, mut body) = object.clone();
            let stored = match self.versions.remove(&path(object)) {
                Some(version) => {
                    body["metadata"]["resourceVersion"] = version;
                    api.call(Method::PUT, &path(object), body)
                }
                None => api.call(Method::POST, &collection, body),
            };
            self.versions
                .insert(path(object), stored.unwrap().parse::<Value>().unwrap()["metadata"]["resourceVersion"].take());
        }
        self.objects = objects;
    }

    /// Returns once the kernel has them.
    fn apply(&mut self, objects: Vec<Object>) -> (Keys, Facts) {
        // The host reports the same for as long as its HostEndpoints stay.
        let mut is_reported = self.objects.iter().filter(|it| is_own(it)).eq(objects.iter().filter(|it| is_own(it)));
        self.write(objects);
        let Self { network, rounds, report, .. } = self;
        let stage = &rounds.stage;
        network.metal.until("the host has the set", |_| {
            let has_it = run(&mut stage.servalctl(&["wait", "--include-gone", "--timeout=10s"])).is_ok();
            if has_it && !is_reported {
                let listed: Value = stage.ctl(&["hosts", "--json"]).parse().unwrap();
                let row = items(&listed["hosts"]).iter().find(|row| row["host"] == HOST.name()).unwrap();
                *report = serde_json::from_value(row["report"].clone()).unwrap();
                is_reported = report.network.is_some() && report.diverges.is_none();
            }
            has_it && is_reported
        });
        let keys = site::typhas_keys();
        let overlay = files(&self.objects).unwrap().over(entries(&keys), false).unwrap();
        let lacking = Vec::from_iter(overlay.changed_keys().map(String::from_utf8_lossy));
        assert!(lacking.is_empty(), "Typha differs from the files in {lacking:?}: {:#}", json!(self.objects));
        (keys, [(HOST.name(), self.report.clone().into())].into())
    }

    fn blind_probe(&mut self) -> SingleConnection {
        let random = &mut self.random;
        let peer = random.choice([&[Place::Host(1)][..], &PODS, &STRANGERS].concat()).unwrap().addresses();
        let peer = random.choice(peer).unwrap();
        let protocol = random.choice([Protocol::TCP, Protocol::TCP, Protocol::UDP, icmp(peer.is_ipv6())]).unwrap();
        let ports = [random.choice(PORTS).unwrap(), random.choice([10_200, 40_000]).unwrap()];
        edges::probe(peer, random.usize(..3) > 0, protocol, ports)
    }

    fn count(&mut self, kind: String) {
        *self.tally.entry(kind).or_default() += 1;
    }

    /// Checks `exposure` for the set in force, and the `earlier` forecasts of `diff`. Returns those for `next`.
    fn check(&mut self, (keys, facts): &(Keys, Facts), earlier: &[Forecast], next: &[Object]) -> Vec<Forecast> {
        let rows = exposure(keys, facts);
        let overlay = files(next).unwrap().over(entries(keys), true).unwrap();
        let next_facts = &refitted(facts, entries(keys), overlay.entries());
        let diff = PolicyDiff::of(
            &ComparedState::of_store(entries(keys), facts),
            &ComparedState::of_files(&overlay, next_facts),
        );
        let mut twice = HashSet::from_iter((0..BLIND_PROBES).map(|_| self.blind_probe()));
        let changes = diff.groups.iter().filter(|it| it.names.contains(&HOST.name())).flat_map(|it| &it.changes);
        for change in changes.filter(|it| it.transition.direction != ChangeDirection::Routed) {
            let is_inbound = change.transition.direction != ChangeDirection::Outbound;
            twice.extend(
                change.rows.iter().flat_map(|row| edges::of_row(&row.connections, is_inbound, &mut self.random)),
            );
        }
        let mut all: HashSet<_> = twice.clone();
        all.extend(earlier.iter().map(|(probe, ..)| *probe));
        all.extend(rows.iter().flat_map(|row| edges::of_row(&row.connections, true, &mut self.random)));
        let found = HashMap::<_, _>::from_iter(self.network.probe(&all));

        let mut faults = Vec::new();
        for (probe, is_open) in found.iter().filter(|(probe, _)| is_inbound(probe)) {
            let verdict = verdict(&rows, probe);
            if verdict == if *is_open { Verdict::Denied } else { Verdict::Allowed } {
                faults.push(format!("exposure says {verdict}, and open is {is_open}, for {probe:?}"));
            }
            self.count(format!("exposure {:?} {verdict}", direction(probe)));
        }
        for (probe, change, was_open) in earlier {
            let real = (*was_open != found[probe]).then_some(if *was_open {
                AccessChange::Lost
            } else {
                AccessChange::Gained
            });
            if *change != real && *change != Some(AccessChange::Unknown) {
                faults.push(format!("the last diff said {change:?}, and it is {real:?}, for {probe:?}"));
            }
            self.count(format!("diff {:?} {}", direction(probe), change.map_or("Same".into(), |it| format!("{it:?}"))));
        }
        faults.sort();
        let shown = faults[..faults.len().min(20)].join("\n");
        assert!(faults.is_empty(), "{} probes disagree:\n{shown}\n{:#}\n{facts:?}", faults.len(), json!(self.objects));
        let forecast = |probe| (probe, diff.change_of(&HOST.name(), direction(&probe), &probe), found[&probe]);
        twice.into_iter().map(forecast).collect()
    }
}

on_each_calico!(exposure_and_diff_agree_with_the_firewall);

fn exposure_and_diff_agree_with_the_firewall(version: &'static str) {
    let (mut trial, sets) = (Trial::new(version), number("ROUNDS", SETS));
    let (mut next, mut forecasts) = (trial.next_set(), Vec::new());
    let started = Instant::now();
    for set in 0..sets {
        println!("Calico {version}: set {set}, after {:.1?}", started.elapsed());
        let state = trial.apply(next);
        next = trial.next_set();
        forecasts = trial.check(&state, &forecasts, &next);
    }

    println!("Calico {version}: {:#?}", trial.tally);
    let count = |command: &str, end: &str| -> u64 {
        trial.tally.iter().filter(|(kind, _)| kind.starts_with(command) && kind.ends_with(end)).map(|it| it.1).sum()
    };
    for (kind, for_each_set) in [
        ("exposure Inbound allowed", 20),
        ("exposure Inbound denied", 20),
        ("exposure Forwarded allowed", 1),
        ("exposure Forwarded denied", 1),
        ("diff Inbound Gained", 5),
        ("diff Inbound Lost", 5),
        ("diff Inbound Same", 5),
        ("diff Outbound Gained", 5),
        ("diff Outbound Lost", 5),
        ("diff Outbound Same", 5),
    ] {
        assert!(count(kind, "") >= for_each_set * sets, "too few probes met {kind}");
    }
    assert!(count("exposure", "unknown") * 10 < count("exposure", ""), "exposure knows too little");
    assert!(count("diff", "Unknown") * 4 < count("diff", ""), "diff knows too little");
}
