//! One reason why the host is not enforcing its policy, and what to do about it.

use serval_report::{BreakGlass, Fault};

use crate::{machine::clock, store::StoreView};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Finding {
    pub fault: Fault,
    pub detail: String,
}

/// `fault` is a name, as a running agent of any version gives it.
pub fn remedy(fault: &str, host: &str) -> String {
    match Fault::named(fault.as_bytes()) {
        Fault::DatastoreNotReady => {
            "See `kubectl get clusterinformations.crd.projectcalico.org default -o yaml`: Calico sets datastoreReady to \
             false while it migrates its data."
                .to_owned()
        }
        Fault::NoHostEndpoint => {
            format!("Run `servalctl enroll {host} --deny` or `serval-agent leave`, or give --hostname if this host has another name.")
        }
        Fault::ScopeTooNarrow => {
            format!("Add {host} to spec.unscopedHosts of the NonClusterHost, or take the setting out of felix.override.env.")
        }
        Fault::InterfaceMissing => {
            "Set the HostEndpoint's spec.interfaceName to one of this host's interfaces, or to '*'.".to_owned()
        }
        Fault::AddressMissing => {
            "Set the HostEndpoint's spec.expectedIPs to this host's addresses: other endpoints' rules know it by them."
                .to_owned()
        }
        Fault::AddressUncovered => {
            format!("Set the HostEndpoint's spec.interfaceName to '*', as `servalctl close {host}` does.")
        }
        Fault::RulesMissing | Fault::RulesOutdated => {
            "See `journalctl -u serval-felix`. A Felix that runs puts back within 10 s what another program has removed.".to_owned()
        }
        Fault::SecondBackend => "Reboot, which removes the older set.".to_owned(),
        Fault::Unchecked => "Run `systemctl restart serval-netfilter`, or start `serval-agent netfilter`.".to_owned(),
        Fault::BreakGlass => "It ends by itself. To end it now, run `serval-agent break-glass --end`.".to_owned(),
        Fault::EndpointShadowed => "Delete one of the two HostEndpoints, or give it another interface.".to_owned(),
        Fault::NoFirewallTools => "Install the packages iptables and ipset.".to_owned(),
        Fault::FelixDown => {
            "Run `systemctl enable --now serval-felix`. If it does not stay up, see `journalctl -u serval-felix`.".to_owned()
        }
        Fault::FelixRestarting | Fault::FelixBehind => {
            "See why in `journalctl -u serval-felix -u calico-felix -u serval-agent`.".to_owned()
        }
        Fault::SettingsOutdated => {
            "Mend what is named above. Felix's service must read felix.env each time that it starts.".to_owned()
        }
        Fault::SharedCredential => format!(
            "Join the copy under a name of its own. Then run `servalctl enroll {host} --new-credential`, and join the real {host} with that."
        ),
        _ => "The agent tries the gateway again within 30 s; else see `journalctl -u serval-agent`.".to_owned(),
    }
}

/// What it opens, until when, and for whom.
pub fn break_glass(BreakGlass { opening, by, began, seconds, .. }: &BreakGlass) -> String {
    format!("{opening} until {}, as {by} asked", clock::date(i64::from(*began) + i64::from(*seconds)))
}

pub fn datastore(view: &StoreView) -> Option<Finding> {
    let detail = match view.datastore_ready() {
        Some(true) => return None,
        Some(false) => "Calico's datastore is locked, and Felix keeps its rules until it is ready",
        None => "Calico's datastore has no ClusterInformation, and Felix waits for one",
    };
    Some(Finding { fault: Fault::DatastoreNotReady, detail: detail.to_owned() })
}
