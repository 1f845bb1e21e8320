//! Which of its labels says what a host or a pod is for.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use serval_flows::FleetHost;

/// The labels that commonly name a host's role, the likeliest first. A prefix such as `example.com/` is ignored.
const HOST_ROLES: [&str; 8] = ["role", "app", "application", "service", "component", "tier", "function", "group"];
/// These say where or whose a host is, and hosts of many roles share a value.
const NO_ROLES: [&str; 16] = [
    "arch",
    "az",
    "cluster",
    "datacenter",
    "dc",
    "env",
    "environment",
    "location",
    "os",
    "owner",
    "rack",
    "region",
    "site",
    "stage",
    "team",
    "zone",
];
const POD_ROLES: [&str; 7] =
    ["app.kubernetes.io/name", "app", "k8s-app", "app.kubernetes.io/component", "component", "role", "name"];
/// A label with more values than this, which also has one for every second host, tells hosts apart and not roles.
const FEW_VALUES: usize = 20;

/// The labels that name roles in one fleet. A role is a label's key and value.
#[derive(Debug, Clone, Default)]
pub struct RoleLabels {
    /// A host's role is the first of these that it has.
    for_hosts: Vec<String>,
    chosen: Option<String>,
}

fn is_automatic(key: &str) -> bool {
    let domain = key.split_once('/').map_or("", |(domain, _)| domain);
    key != "serval/group" && ["projectcalico.org", "serval"].iter().any(|ours| domain.ends_with(ours))
}

impl RoleLabels {
    /// The well-known labels come first, and then those that divide the most hosts into groups.
    pub fn of_fleet<'a>(hosts: impl IntoIterator<Item = &'a FleetHost>) -> Self {
        let mut uses = BTreeMap::<&str, (usize, BTreeSet<&str>)>::new();
        let mut fleet = 0;
        for host in hosts {
            fleet += 1;
            for (key, value) in host.labels.iter().filter(|(key, _)| !is_automatic(key)) {
                let (hosts, values) = uses.entry(key).or_default();
                *hosts += 1;
                values.insert(value);
            }
        }
        let mut ranked = Vec::new();
        for (key, (hosts, values)) in uses {
            let word = key.rsplit('/').next().unwrap_or(key).to_ascii_lowercase();
            let known = HOST_ROLES.iter().position(|known| *known == word);
            let divides = (values.len() > 1 || hosts < fleet) && values.len() <= FEW_VALUES.max(hosts / 2);
            if known.is_some() || divides && !NO_ROLES.contains(&&*word) {
                ranked.push((known.unwrap_or(HOST_ROLES.len()), Reverse(hosts), values.len(), key));
            }
        }
        ranked.sort();
        Self { for_hosts: ranked.into_iter().map(|(.., key)| key.to_owned()).collect(), chosen: None }
    }

    /// The label that a user has chosen. A pod that lacks it keeps its usual role.
    pub fn chosen(key: &str) -> Self {
        Self { for_hosts: vec![key.to_owned()], chosen: Some(key.to_owned()) }
    }

    pub(crate) fn is_chosen(&self) -> bool {
        self.chosen.is_some()
    }

    pub fn of_host<'a>(&self, labels: &'a BTreeMap<String, String>) -> Option<(&'a str, &'a str)> {
        first_label(self.for_hosts.iter().map(String::as_str), labels)
    }

    /// It holds within the pod's namespace.
    pub fn of_pod<'a>(&self, labels: &'a BTreeMap<String, String>) -> Option<(&'a str, &'a str)> {
        first_label(self.chosen.as_deref().into_iter().chain(POD_ROLES), labels)
    }
}

fn first_label<'a, 'k>(
    mut keys: impl Iterator<Item = &'k str>,
    labels: &'a BTreeMap<String, String>,
) -> Option<(&'a str, &'a str)> {
    keys.find_map(|key| labels.get_key_value(key)).map(|(key, value)| (&**key, &**value))
}

#[test]
fn a_role_is_a_well_known_label_or_else_one_that_divides_the_fleet() {
    let role_of_first = |labels: &dyn Fn(usize) -> String| {
        let host = |number| {
            let text = labels(number);
            let pairs = text.split(' ').filter_map(|pair| pair.split_once('='));
            let labels = pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
            FleetHost { name: String::new(), labels, addresses: Vec::new() }
        };
        let fleet = Vec::from_iter((0..100).map(host));
        RoleLabels::of_fleet(&fleet).of_host(&fleet[0].labels).map(|(key, _)| key.to_owned())
    };
    let useless =
        |n| format!("zone={} id={n} managed=yes serval/forwarding={} projectcalico.org/x={}", n % 3, n % 2, n % 2);
    assert_eq!(role_of_first(&useless), None);
    assert_eq!(role_of_first(&|n| format!("{} kind={}", useless(n), n % 5)).unwrap(), "kind");
    assert_eq!(role_of_first(&|n| format!("kind={} serval/group=a", n % 5)).unwrap(), "serval/group");
    assert_eq!(role_of_first(&|n| format!("app={} example.com/role=db", n % 5)).unwrap(), "example.com/role");
    assert_eq!(role_of_first(&|n| if n == 0 { "app=a" } else { "role=b" }.to_owned()).unwrap(), "app");
}
