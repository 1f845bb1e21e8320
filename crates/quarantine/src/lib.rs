//! The list of quarantined hosts. It is kept in the labels of one ServiceAccount, which Typha passes on as those of a
//! profile that no endpoint names. So it is matched by no selector, and no object of the operator's is edited.
//!
//! | Label, after `v1.quarantine.serval/` | Value |
//! |---|---|
//! | `TAG` | When the quarantine began, in seconds since 1970. |
//! | `TAG.NETWORK` | The network's [role](NetworkRole). |
//!
//! A tag is a hash of the host's name, since every host gets the list. A network has `-` for each colon, and `_` for the
//! slash.

#![forbid(unsafe_code)]

use std::{collections::BTreeMap, fmt, net::IpAddr};

use ipnet::IpNet;
use serval_calico::{api::ACCOUNT_LABEL_PREFIX, value::profile_labels};

/// It is in `serval-system`, and exists only while a host is quarantined.
pub const QUARANTINE_ACCOUNT: &str = "serval-quarantine";
/// The key that holds its labels.
pub const QUARANTINE_KEY: &[u8] =
    b"/calico/resources/v3/projectcalico.org/profiles/ksa.serval-system.serval-quarantine";
/// It names the version of the format.
pub const QUARANTINE_LABEL_PREFIX: &str = "v1.quarantine.serval/";

/// Every host is sent the whole list at each change.
pub const MAX_QUARANTINES: usize = 256;
/// Of all quarantines together. Each costs every host a rule for each direction, which each new connection passes.
pub const MAX_QUARANTINE_NETWORKS: usize = 1024;

/// By [`host_tag`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct QuarantineList(pub BTreeMap<String, Quarantine>);

/// That of one host.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Quarantine {
    /// In seconds since 1970. It is only shown.
    pub since: u64,
    pub networks: BTreeMap<IpNet, NetworkRole>,
}

/// The first four are refused by every other host, and differ in who said that they are the quarantined host's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum NetworkRole {
    /// The operator, to the command.
    Given,
    /// One of its HostEndpoints.
    Listed,
    /// Its agent.
    Reported,
    /// The gateway, as where its tunnel comes from.
    Tunnel,
    /// The operator has said that it must not be refused.
    Spared,
    /// It may reach this TCP port of the host.
    Ssh(u16),
}

impl NetworkRole {
    pub fn is_refused(self) -> bool {
        !matches!(self, Self::Spared | Self::Ssh(_))
    }

    fn parse(text: &str) -> Option<Self> {
        let plain = [Self::Given, Self::Listed, Self::Reported, Self::Tunnel, Self::Spared];
        let ssh = || text.strip_prefix("ssh-")?.parse().ok().map(Self::Ssh);
        plain.into_iter().find(|role| role.to_string() == text).or_else(ssh)
    }
}

impl fmt::Display for NetworkRole {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Given => f.write_str("given"),
            Self::Listed => f.write_str("listed"),
            Self::Reported => f.write_str("reported"),
            Self::Tunnel => f.write_str("tunnel"),
            Self::Spared => f.write_str("spared"),
            Self::Ssh(port) => write!(f, "ssh-{port}"),
        }
    }
}

/// What stands for a host's name in the list.
pub fn host_tag(host: &str) -> String {
    blake3::hash(host.as_bytes()).to_hex()[..16].to_owned()
}

impl Quarantine {
    pub fn refused(&self) -> impl Iterator<Item = IpNet> {
        self.networks.iter().filter(|(_, role)| role.is_refused()).map(|(network, _)| *network)
    }

    /// Each source with its port.
    pub fn ssh(&self) -> impl Iterator<Item = (IpNet, u16)> {
        self.networks.iter().filter_map(|(network, role)| match role {
            NetworkRole::Ssh(port) => Some((*network, *port)),
            _ => None,
        })
    }
}

impl QuarantineList {
    /// Reads the value of [`QUARANTINE_KEY`].
    pub fn in_profile(value: &[u8]) -> Self {
        let labels = profile_labels(value).unwrap_or_default();
        Self::in_labels(
            labels.iter().filter_map(|(name, value)| Some((name.strip_prefix(ACCOUNT_LABEL_PREFIX)?, value))),
        )
    }

    /// Reads the account's labels. One that is not understood is skipped, and spoils no other.
    pub fn in_labels<'l>(labels: impl Iterator<Item = (&'l str, &'l str)>) -> Self {
        let mut list = Self::default();
        for (name, value) in labels {
            let Some(name) = name.strip_prefix(QUARANTINE_LABEL_PREFIX) else { continue };
            let (tag, network) = name.split_once('.').unwrap_or((name, ""));
            let quarantine = list.0.entry(tag.to_owned()).or_default();
            if network.is_empty() {
                quarantine.since = value.parse().unwrap_or_default();
            } else if let Ok(network) = network.replace('-', ":").replace('_', "/").parse::<IpNet>() {
                quarantine.networks.extend(NetworkRole::parse(value).map(|role| (network.trunc(), role)));
            }
        }
        list
    }

    pub fn labels(&self) -> BTreeMap<String, String> {
        let mut labels = BTreeMap::new();
        for (tag, Quarantine { since, networks }) in &self.0 {
            labels.insert(format!("{QUARANTINE_LABEL_PREFIX}{tag}"), since.to_string());
            for (network, role) in networks {
                let spelled = network.to_string().replace(':', "-").replace('/', "_");
                labels.insert(format!("{QUARANTINE_LABEL_PREFIX}{tag}.{spelled}"), role.to_string());
            }
        }
        labels
    }

    pub fn of(&self, host: &str) -> Option<&Quarantine> {
        self.0.get(&host_tag(host))
    }

    /// Whether the quarantine of any host but this one has the address refused.
    pub fn refuses(&self, host: &str, address: IpAddr) -> bool {
        self.of_others(host).flat_map(Quarantine::refused).any(|network| network.contains(&address))
    }

    pub fn of_others(&self, host: &str) -> impl Iterator<Item = &Quarantine> + use<'_> {
        let own = host_tag(host);
        self.0.iter().filter(move |(tag, _)| **tag != own).map(|(_, quarantine)| quarantine)
    }

    /// A hash of the whole list, by which a host says which one it enforces. `None` for an empty one.
    pub fn edition(&self) -> Option<u32> {
        let text = String::from_iter(self.labels().iter().map(|(name, value)| format!("{name}={value}\n")));
        (!text.is_empty()).then(|| u32::from_le_bytes(blake3::hash(text.as_bytes()).as_bytes().as_chunks().0[0]))
    }
}
