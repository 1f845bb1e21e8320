//! The overrides with which Felix reads more than its host's rules call for. Each waits until the store has that.

use serval_protocol::message::FelixNeeds;

use super::overrides::Overrides;
use crate::store::StoreView;

/// What a setting turns on.
#[derive(Clone, Copy)]
enum Feature {
    /// Rules that admit tunnels from the Nodes. The pools decide where the setting is absent.
    Tunnel,
    /// A set of the Nodes that are not masqueraded.
    NatExclusions,
    /// A dataplane that also reads every pod, address block and Service.
    Dataplane,
}

const SETTINGS: [(&str, Feature); 6] = [
    ("IpInIpEnabled", Feature::Tunnel),
    ("VXLANEnabled", Feature::Tunnel),
    ("NATOutgoingExclusions", Feature::NatExclusions),
    ("BPFEnabled", Feature::Dataplane),
    ("WireguardEnabled", Feature::Dataplane),
    ("WireguardEnabledV6", Feature::Dataplane),
];

/// Felix's spellings.
const TRUE: [&str; 5] = ["true", "1", "yes", "y", "t"];
const FALSE: [&str; 5] = ["false", "0", "no", "n", "f"];

/// What the store can give a Felix.
pub struct StoreSupply<'a> {
    pub covers: FelixNeeds,
    /// For the cluster's settings.
    pub view: Option<&'a StoreView>,
    pub host: &'a str,
}

/// What the operator's overrides call for.
#[derive(Debug, PartialEq, Eq)]
pub struct OverrideNeeds {
    /// All of them.
    pub wanted: FelixNeeds,
    /// Those that go into `felix.env`.
    pub applied: FelixNeeds,
    /// A variable that calls for the whole stream.
    pub for_everything: Option<String>,
    /// A variable that waits for the Nodes.
    pub awaits_nodes: Option<String>,
}

fn is_among(spellings: &[&str], value: &str) -> bool {
    spellings.iter().any(|spelling| spelling.eq_ignore_ascii_case(value))
}

impl Feature {
    /// `value` is `None` for a setting that is left to the cluster.
    fn needs(self, value: Option<&str>, is_on_in_cluster: bool) -> FelixNeeds {
        match (self, value) {
            (Self::Tunnel, None) => FelixNeeds::Unstated,
            (Self::Tunnel, Some(value)) if !is_among(&FALSE, value) => FelixNeeds::Nodes,
            (Self::NatExclusions, Some(value)) if is_among(&["IPPoolsAndHostIPs"], value) => FelixNeeds::Nodes,
            (Self::Dataplane, None) if is_on_in_cluster => FelixNeeds::Everything,
            (Self::Dataplane, Some(value)) if is_among(&TRUE, value) => FelixNeeds::Everything,
            _ => FelixNeeds::TunnelsOff,
        }
    }
}

impl StoreSupply<'_> {
    /// `None` while there is no view.
    fn is_on(&self, setting: &str) -> Option<bool> {
        let mut settings = self.view?.host_settings(self.host).into_iter().chain(self.view?.cluster_settings());
        let found = settings.find(|(name, _)| name.eq_ignore_ascii_case(setting));
        Some(found.is_some_and(|(_, value)| is_among(&TRUE, &value)))
    }

    /// Takes out each override that needs more than the store covers. One that Felix has already stays, since going back
    /// would change the firewall. `written` gives a variable's value in `felix.env`, and is `None` if there is no such file.
    pub fn restrict(
        &self,
        overrides: &mut Overrides,
        written: Option<impl Fn(&str) -> Option<String>>,
    ) -> OverrideNeeds {
        let least = FelixNeeds::TunnelsOff;
        let mut needs = OverrideNeeds { wanted: least, applied: least, for_everything: None, awaits_nodes: None };
        for (setting, feature) in SETTINGS {
            let variable = format!("FELIX_{}", setting.to_ascii_uppercase());
            if !overrides.values.contains_key(&variable) {
                continue;
            }
            let is_on = self.is_on(setting);
            let value = overrides.value(&variable);
            let wanted = feature.needs(value, is_on == Some(true));
            let needs_with = |value: Option<&str>| feature.needs(value, is_on != Some(false));
            let had = written.as_ref().map_or(least, |written| needs_with(written(&variable).as_deref()));
            needs.wanted = needs.wanted.max(wanted);
            if wanted == FelixNeeds::Everything {
                needs.for_everything = Some(variable.clone());
            }
            // The cluster may turn on at any moment what is left to it.
            if feature.needs(value, true) <= had.max(self.covers) {
                needs.applied = needs.applied.max(needs_with(value));
                continue;
            }
            needs.applied = needs.applied.max(had);
            match had {
                FelixNeeds::Unstated => overrides.values.insert(variable.clone(), (variable.clone(), String::new())),
                _ => overrides.values.remove(&variable),
            };
            if !matches!(feature, Feature::Dataplane) {
                needs.awaits_nodes = Some(variable);
            }
        }
        needs
    }
}

#[test]
fn an_override_waits_until_the_store_covers_it_unless_felix_has_it_already() {
    use FelixNeeds::{Everything, Nodes, TunnelsOff, Unstated};

    const IPIP: &str = "FELIX_IPINIPENABLED";
    const BPF: &str = "FELIX_BPFENABLED";
    let view = StoreView::holding(&[
        ("/calico/v1/config/BPFEnabled", "true"),
        ("/calico/v1/host/plain/config/BPFEnabled", "false"),
    ]);
    // The override, the value in felix.env, the host and its store. Then the override that stays, and the two needs.
    for (variable, value, written, host, covers, stays, wanted, applied) in [
        (IPIP, "No", Some("false"), "h", TunnelsOff, Some("No"), TunnelsOff, TunnelsOff),
        (IPIP, "true", Some("false"), "h", TunnelsOff, None, Nodes, TunnelsOff),
        (IPIP, "true", Some("false"), "h", Nodes, Some("true"), Nodes, Nodes),
        (IPIP, "true", Some("T"), "h", TunnelsOff, Some("true"), Nodes, Nodes),
        (IPIP, "true", None, "h", Unstated, Some(""), Nodes, Unstated),
        (IPIP, "", Some("false"), "h", Unstated, Some(""), Unstated, Unstated),
        ("FELIX_NATOUTGOINGEXCLUSIONS", "IPPoolsAndHostIPs", None, "h", TunnelsOff, None, Nodes, TunnelsOff),
        ("FELIX_WIREGUARDENABLEDV6", "yes", Some("false"), "h", Nodes, None, Everything, TunnelsOff),
        (BPF, "true", Some("false"), "h", Everything, Some("true"), Everything, Everything),
        (BPF, "true", Some("true"), "h", Nodes, Some("true"), Everything, Everything),
        (BPF, "", Some("false"), "h", Nodes, None, Everything, TunnelsOff),
        (BPF, "", None, "h", Nodes, Some(""), Everything, Everything),
        (BPF, "", None, "plain", Nodes, None, TunnelsOff, TunnelsOff),
        (BPF, "", None, "plain", Everything, Some(""), TunnelsOff, TunnelsOff),
    ] {
        let values = [(variable.to_owned(), (variable.to_owned(), value.to_owned()))].into();
        let mut overrides = Overrides { values, problem: None };
        let supply = StoreSupply { covers, view: Some(&view), host };
        let needs = supply.restrict(&mut overrides, Some(|_: &str| written.map(str::to_owned)));
        let stayed = overrides.values.get(variable).map(|(_, value)| value.as_str());
        let case = format!("{variable}={value} {written:?} {host} {covers:?}");
        assert_eq!((stayed, needs.wanted, needs.applied), (stays, wanted, applied), "{case}");
    }
}
