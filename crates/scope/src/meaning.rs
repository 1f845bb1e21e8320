//! What one key with its value means for scopes. This is the table of who needs what.

use std::borrow::Cow;

use serval_calico::{
    Key, Labels,
    value::{self, EndpointOutline},
};
use smallvec::SmallVec;

use crate::{
    Fallback,
    needs::{KeyQuery, Needs, Recipients},
};

pub(crate) type ProfileId = u32;

/// What a [`KeyQuery`] can find a key by.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) enum Facts {
    Deleted,
    #[default]
    Opaque,
    Endpoint {
        labels: Labels,
        profiles: SmallVec<[ProfileId; 2]>,
        port_names: Box<[String]>,
    },
    /// An endpoint slice of this Service.
    Slice(String),
    ProfileLabels(ProfileId, Labels),
}

impl Facts {
    /// The profiles whose labels must go wherever this key goes.
    pub(crate) fn profiles(&self) -> &[ProfileId] {
        match self {
            Self::Endpoint { profiles, .. } => profiles,
            _ => &[],
        }
    }
}

/// The default is a key that no host needs.
#[derive(Debug, Default)]
pub(crate) struct KeyMeaning {
    pub(crate) facts: Facts,
    /// Whether every host needs the key.
    pub(crate) common: bool,
    pub(crate) rules: Option<Needs>,
    /// Why the hosts that get the key get more than they may need.
    pub(crate) fallback: Option<Fallback>,
    /// Why the host that owns the key gets everything.
    pub(crate) owner_fallback: Option<Fallback>,
}

/// The name of the host that needs a key whatever its value is.
pub(crate) fn owner<'k>(key: &Key<'k>) -> Option<Cow<'k, str>> {
    match key {
        Key::HostEndpoint { host, .. } | Key::HostSetting { host, .. } | Key::Node(host) => Some(host.unescaped()),
        _ => None,
    }
}

impl KeyMeaning {
    /// With `always`, the key goes to every host, and so does all that it refers to. `number` is called once for each
    /// profile in the facts.
    pub(crate) fn new(key: &Key<'_>, value: &[u8], always: bool, number: impl FnMut(String) -> ProfileId) -> Self {
        if value.is_empty() {
            return Self { facts: Facts::Deleted, ..Self::default() };
        }
        let mut meaning = Self::read(key, value, number);
        meaning.common |= always;
        if let Some(rules) = &mut meaning.rules {
            meaning.fallback = rules.fallback;
            if always {
                rules.target = Recipients::EveryHost;
            }
        }
        meaning
    }

    fn read(key: &Key<'_>, value: &[u8], mut number: impl FnMut(String) -> ProfileId) -> Self {
        let common = Self { common: true, ..Self::default() };
        match key {
            Key::Ready | Key::GlobalSetting(_) | Key::Pool | Key::Tier(_) | Key::Routing => common,
            Key::Node(_) => Self { owner_fallback: Some(Fallback::HostIsNode), ..common },
            Key::HostSetting { .. } | Key::Service(_) | Key::OtherUnneeded => Self::default(),
            Key::Workload { .. } | Key::NetworkSet(_) => Self::of_endpoint(value, number),
            Key::HostEndpoint { .. } => {
                let meaning = Self::of_endpoint(value, number);
                let owner_fallback = match meaning.facts {
                    Facts::Endpoint { .. } => (!value::is_plain_host_endpoint(value)).then_some(Fallback::UnknownField),
                    _ => Some(Fallback::UnreadableValue),
                };
                Self { owner_fallback, ..meaning }
            }
            Key::EndpointSlice => match value::slice_service(value) {
                Some(service) => Self { facts: Facts::Slice(service), ..Self::default() },
                None => Self { fallback: Some(Fallback::UnreadableValue), ..common },
            },
            Key::Policy(_) => Self::of_rules(Needs::of_policy(value)),
            Key::ProfileRules(name) => Self::of_rules(Needs::of_profile(&name.unescaped(), value)),
            Key::ProfileLabels(name) => match value::profile_labels(value) {
                Some(labels) => {
                    let rules = Needs::nothing_else(Recipients::Profile(name.unescaped().into()));
                    Self {
                        facts: Facts::ProfileLabels(number(name.unescaped().into()), labels),
                        ..Self::of_rules(rules)
                    }
                }
                // Any endpoint that names the profile might now match any selector.
                None => Self::for_every_host(KeyQuery::Everything, Fallback::UnreadableValue),
            },
            Key::UnknownPolicy => Self::for_every_host(KeyQuery::Everything, Fallback::UnknownKey),
            Key::Unknown => Self { fallback: Some(Fallback::UnknownKey), ..common },
        }
    }

    fn of_endpoint(value: &[u8], number: impl FnMut(String) -> ProfileId) -> Self {
        let Some(EndpointOutline { labels, profiles, ports }) = value::object(value) else {
            // If Felix can read it, any rule might select it, and it might name any profile.
            return Self::for_every_host(KeyQuery::AllProfileLabels, Fallback::UnreadableValue);
        };
        let profiles = profiles.into_iter().map(number).collect();
        let port_names = ports.into_iter().filter_map(|port| port.name).collect();
        Self { facts: Facts::Endpoint { labels, profiles, port_names }, ..Self::default() }
    }

    fn of_rules(rules: Needs) -> Self {
        Self { rules: Some(rules), ..Self::default() }
    }

    fn for_every_host(query: KeyQuery, reason: Fallback) -> Self {
        Self::of_rules(Needs::fallback(Recipients::EveryHost, &[query], reason))
    }
}
