//! What hosts have reported is so under the cluster's objects. This works out what they would report under others.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
    net::IpAddr,
};

use serval_calico::{
    Key, Labels, failsafe,
    value::{EndpointValue, object},
};
use serval_explain::HostFacts;
use serval_report::Network;

/// The keys that a host's report rests on.
#[derive(Default)]
struct ReportBasis<'a> {
    /// By host, and then by name.
    endpoints: HashMap<Cow<'a, str>, BTreeMap<Cow<'a, str>, &'a [u8]>>,
    /// By host and name. Those of the whole cluster have no host.
    settings: HashMap<(Option<Cow<'a, str>>, &'a str), &'a [u8]>,
}

/// How a HostEndpoint says which interface it is for.
#[derive(PartialEq)]
enum InterfaceChoice {
    Name(String),
    Addresses(Vec<IpAddr>),
}

/// The `facts` that hosts reported under the keys `before`, as they would be under the keys `after`.
pub fn refitted<'a, 'b>(
    facts: &BTreeMap<String, HostFacts>,
    before: impl IntoIterator<Item = (&'a [u8], &'a [u8])>,
    after: impl IntoIterator<Item = (&'b [u8], &'b [u8])>,
) -> BTreeMap<String, HostFacts> {
    let (before, after) = (ReportBasis::read(before), ReportBasis::read(after));
    let mut facts = facts.clone();
    for (host, facts) in &mut facts {
        if let Some(network) = &mut facts.network
            && before.endpoints.get(&**host) != after.endpoints.get(&**host)
        {
            rename(network, &before.choices(host), &after.choices(host));
        }
        let defaults = if facts.adds_rules { failsafe::AGENT_DEFAULTS } else { failsafe::DEFAULTS };
        for (at, list) in facts.failsafes.iter_mut().flatten().enumerate() {
            let [old, new] = [&before, &after].map(|basis| basis.failsafes(host, failsafe::SETTINGS[at], defaults[at]));
            // An agent puts its own entries behind the cluster's. Any other list is the host's own setting.
            if let Some(own) = failsafe::split(list).strip_prefix(&old[..]).filter(|_| old != new) {
                *list = [&new[..], own].concat().join(",");
            }
        }
    }
    facts
}

/// A report names interfaces only by their HostEndpoints. So nothing says which routes a newly chosen interface has.
fn rename(network: &mut Network, before: &[(&str, InterfaceChoice)], after: &[(&str, InterfaceChoice)]) {
    let successor = |name: &str| {
        let (_, choice) = before.iter().find(|(old, _)| *old == name)?;
        after.iter().find(|(_, new)| new == choice).map(|(name, _)| (*name).to_owned())
    };
    let of_routes = network.routes.iter_mut().flatten().map(|(_, name)| name);
    for name in network.addresses.values_mut().chain(of_routes) {
        *name = name.as_deref().and_then(successor);
    }
    if after.iter().any(|(_, new)| before.iter().all(|(_, old)| old != new)) {
        network.routes = None;
    }
}

impl<'a> ReportBasis<'a> {
    fn read(entries: impl IntoIterator<Item = (&'a [u8], &'a [u8])>) -> Self {
        let mut basis = Self::default();
        for (key, value) in entries {
            match Key::parse(key) {
                Key::HostEndpoint { host, name } => {
                    basis.endpoints.entry(host.unescaped()).or_default().insert(name.unescaped(), value)
                }
                Key::GlobalSetting(name) => basis.settings.insert((None, name), value),
                Key::HostSetting { host, name } => basis.settings.insert((Some(host.unescaped()), name), value),
                _ => None,
            };
        }
        basis
    }

    /// The HostEndpoints that are for one interface other than loopback, in the order of their names.
    fn choices(&self, host: &str) -> Vec<(&str, InterfaceChoice)> {
        let choice = |value| {
            let endpoint = object::<EndpointValue<Labels>>(value)?;
            match &*endpoint.interface {
                "*" | "lo" => None,
                "" => Some(InterfaceChoice::Addresses(endpoint.addresses().copied().collect())),
                _ => Some(InterfaceChoice::Name(endpoint.interface)),
            }
        };
        let endpoints = self.endpoints.get(host).into_iter().flatten();
        endpoints.filter_map(|(name, value)| Some((&**name, choice(value)?))).collect()
    }

    fn failsafes(&self, host: &str, setting: &str, default: &str) -> Vec<String> {
        let value = [Some(host.into()), None].into_iter().find_map(|host| self.settings.get(&(host, setting)).copied());
        failsafe::split(&value.map_or(default.into(), String::from_utf8_lossy))
    }
}

#[test]
fn a_report_follows_renamed_endpoints_and_new_failsafes_and_guesses_no_route() {
    use serde_json::{Value, json};

    let refit = |inbound: &str, after: &[(&str, &str)]| -> Value {
        let network = json!({"addresses": {"192.0.2.1": "front"}, "routes": [["0.0.0.0/0", "front"]]});
        let facts = json!({"db": {"addsRules": true, "failsafes": [inbound, "tcp:443"], "network": network}});
        let before = [(&b"/calico/v1/host/db/endpoint/front"[..], &br#"{"name": "eth0"}"#[..])];
        let after = Vec::from_iter(after.iter().map(|(key, value)| (format!("/calico/v1/{key}"), value)));
        let after = after.iter().map(|(key, value)| (key.as_bytes(), value.as_bytes()));
        json!(refitted(&serde_json::from_value(facts).unwrap(), before, after)["db"])
    };
    let network = |interface: &str| refit("", &[("host/db/endpoint/new", &json!({"name": interface}).to_string())]);
    let routed = |name: Value| json!({"addresses": {"192.0.2.1": name}, "routes": [["0.0.0.0/0", name]]});
    assert_eq!(network("eth0")["network"], routed("new".into()));
    assert_eq!(network("*")["network"], routed(Value::Null));
    assert_eq!(network("eth1")["network"], json!({"addresses": {"192.0.2.1": null}}));

    let setting = [("config/FailsafeInboundHostPorts", "tcp:2222")];
    assert_eq!(refit("tcp:22,tcp:5473", &setting)["failsafes"], json!(["tcp:2222,tcp:5473", "tcp:443"]));
    assert_eq!(refit("tcp:8022", &setting)["failsafes"][0], "tcp:8022");
}
