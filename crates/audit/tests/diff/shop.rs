//! A small fleet, and short ways to write objects and to read a diff.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use serval_audit::{
    diff::{ChangeDirection, ComparedState, PolicyDiff},
    refitted,
};
use serval_explain::{HostFacts, exact::AddressSet};
use serval_objects::ObjectFiles;

pub fn object(kind: &str, metadata: &str, spec: &str) -> String {
    format!("---\n{{apiVersion: projectcalico.org/v3, kind: {kind}, metadata: {{{metadata}}}, spec: {{{spec}}}}}\n")
}

pub fn policy(name: &str, spec: &str) -> String {
    object("GlobalNetworkPolicy", &format!("name: {name}"), spec)
}

/// The policy `db`, with these inbound rules.
pub fn db(rules: &[&str]) -> String {
    policy("db", &format!("order: 100, selector: role == 'db', ingress: [{}]", rules.join(", ")))
}

pub fn rule(action: &str, source: &str, ports: &str) -> String {
    format!("{{action: {action}, protocol: TCP, source: {{{source}}}, destination: {{ports: [{ports}]}}}}")
}

pub fn allow(source: &str, ports: &str) -> String {
    rule("Allow", source, ports)
}

/// It has an agent, and passes whatever no policy selects.
pub fn host(name: &str, role: &str, address: &str) -> String {
    let labels = format!("role: {role}, hostendpoint.projectcalico.org/type: nonclusterhost");
    let spec =
        format!("node: {name}, interfaceName: '*', expectedIPs: [{address}], profiles: [projectcalico-default-allow]");
    object("HostEndpoint", &format!("name: {name}, labels: {{{labels}}}"), &spec)
}

pub fn offices(nets: &str) -> String {
    object("GlobalNetworkSet", "name: offices, labels: {net: offices}", &format!("nets: [{nets}]"))
}

pub const POD: &str =
    "---\n{apiVersion: v1, kind: Pod, metadata: {name: checkout, namespace: shop, labels: {app: checkout}},
  spec: {nodeName: node, containers: [{name: c, image: c}]}, status: {podIP: 10.128.0.5}}\n";
const OFFICES_NETWORK: &str = "192.0.2.0/24";
pub const WEB: &str = "selector: role == 'web'";

pub fn hosts() -> String {
    let all = [
        ("db-1", "db", "10.0.2.1"),
        ("db-2", "db", "10.0.2.2"),
        ("web-1", "web", "10.0.1.1"),
        ("web-2", "web", "10.0.1.2"),
    ];
    all.map(|(name, role, address)| host(name, role, address)).concat()
}

/// A cluster that has [`hosts`], [`POD`], a network set, and some further objects.
#[derive(Default)]
pub struct Shop {
    pub keys: BTreeMap<Vec<u8>, Vec<u8>>,
    pub facts: BTreeMap<String, HostFacts>,
    /// The network set stays all the same.
    pub prunes: bool,
    pub is_staged: bool,
}

impl Shop {
    pub fn with(objects: &str) -> Self {
        let files =
            ObjectFiles::parse("cluster.yaml", &[&hosts(), POD, &offices(OFFICES_NETWORK), objects].concat()).unwrap();
        let keys = files.alone().unwrap().entries().map(|(key, value)| (key.into(), value.into())).collect();
        Self { keys, ..Self::default() }
    }

    pub fn pruning(self) -> Self {
        Self { prunes: true, ..self }
    }

    pub fn reporting(mut self, host: &str, mut facts: Value) -> Self {
        facts["addsRules"] = json!(true);
        self.facts.insert(host.to_owned(), serde_json::from_value(facts).unwrap());
        self
    }

    pub fn diff(&self, files: &str) -> PolicyDiff {
        self.compare(files, PolicyDiff::of)
    }

    pub fn compare(
        &self,
        files: &str,
        of: impl FnOnce(&ComparedState<'_>, &ComparedState<'_>) -> PolicyDiff,
    ) -> PolicyDiff {
        let entries = || self.keys.iter().map(|(key, value)| (&key[..], &value[..]));
        let kept =
            if self.prunes && !files.contains("GlobalNetworkSet") { offices(OFFICES_NETWORK) } else { String::new() };
        let overlay =
            ObjectFiles::parse("new.yaml", &format!("{files}{kept}")).unwrap().over(entries(), self.prunes).unwrap();
        let (facts, deletions) =
            (refitted(&self.facts, entries(), overlay.entries()), overlay.staged_deletions(Vec::new()));
        let after =
            ComparedState { staged: self.is_staged.then_some(&deletions), ..ComparedState::of_files(&overlay, &facts) };
        of(&ComparedState::of_store(entries(), &self.facts), &after)
    }

    /// The exit code, and then a line for each row.
    pub fn lines(&self, files: &str) -> Vec<String> {
        lines(&self.diff(files))
    }
}

fn ranges(set: &AddressSet) -> String {
    let ranges = set.ranges().into_iter().map(|range| match range.into_inner() {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    });
    Vec::from_iter(ranges).join(",")
}

pub fn lines(diff: &PolicyDiff) -> Vec<String> {
    let mut lines = vec![format!("exit {}", diff.exit_code())];
    for (group, change) in diff.groups.iter().flat_map(|group| group.changes.iter().map(move |it| (group, it))) {
        let (names, it) = (group.names.join(","), &change.transition);
        for row in change.rows.iter().map(|row| &row.connections) {
            let peers = ranges(if it.direction == ChangeDirection::Outbound { &row.to.set } else { &row.from.set });
            lines.push(format!("{names} {:?} {:?} {} {peers}", it.change, it.direction, row.traffic));
        }
    }
    lines
}
