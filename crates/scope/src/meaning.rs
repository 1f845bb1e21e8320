//! What one key with its value means for scopes. This is the table of who needs what.

use std::borrow::Cow;

use serval_calico::{
    Key, Labels,
    value::{self, EndpointOutline},
};
use smallvec::SmallVec;

use crate::{Fallback, nodes::NodeSwitch, recipients::Recipients};

pub(crate) type ProfileId = u32;

/// What a query can find a key by.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) enum Facts {
    Deleted,
    #[default]
    Opaque,
    Endpoint {
        labels: Labels,
        profiles: SmallVec<[ProfileId; 2]>,
        /// Their names, with empty values.
        ports: Labels,
    },
    /// An endpoint that may have any label, port and profile, except that its key may give its namespace.
    UnreadableEndpoint(Option<String>),
    /// An endpoint slice of this `namespace/name`, or if it is unreadable, of any Service in this `namespace`.
    Slice(String),
    /// `None` if they are unreadable.
    ProfileLabels(ProfileId, Option<Labels>),
    /// A Node, or an address of one.
    Node,
    /// A pool or a setting that says whether Nodes are needed.
    Switch(NodeSwitch),
}

impl Facts {
    /// The profiles whose labels must go wherever this key goes.
    pub(crate) fn profiles(&self) -> &[ProfileId] {
        match self {
            Self::Endpoint { profiles, .. } => profiles,
            _ => &[],
        }
    }

    /// Its labels and the names of its ports, where it has those.
    pub(crate) fn named(&self) -> [Option<&Labels>; 2] {
        match self {
            Self::Endpoint { labels, ports, .. } => [Some(labels), Some(ports)],
            Self::ProfileLabels(_, labels) => [labels.as_ref(), None],
            _ => [None, None],
        }
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        match self {
            Self::Slice(text) | Self::UnreadableEndpoint(Some(text)) => text.capacity(),
            _ => {
                self.named().into_iter().flatten().map(Labels::heap_bytes).sum::<usize>() + size_of_val(self.profiles())
            }
        }
    }
}

/// The default is a key that no host needs.
#[derive(Debug, Default)]
pub(crate) struct KeyMeaning {
    pub(crate) facts: Facts,
    /// Whether every host needs the key.
    pub(crate) common: bool,
    /// Who needs a policy, or a key of a profile.
    pub(crate) target: Option<Recipients>,
    /// Why the hosts that get the key get more than they may need, apart from what its rules say.
    pub(crate) fallback: Option<Fallback>,
    /// Why the host that owns the key gets everything.
    pub(crate) owner_fallback: Option<Fallback>,
}

/// The name of the host that needs a key whatever its value is.
pub(crate) fn owner<'k>(key: &Key<'k>) -> Option<Cow<'k, str>> {
    match key {
        Key::HostEndpoint { host, .. } | Key::HostSetting { host, .. } | Key::Node(host) | Key::NodeAddress(host) => {
            Some(host.unescaped())
        }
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
        if always {
            meaning.common = true;
            meaning.target = meaning.target.and(Some(Recipients::EveryHost));
        }
        meaning
    }

    fn read(key: &Key<'_>, value: &[u8], mut number: impl FnMut(String) -> ProfileId) -> Self {
        let common = Self { common: true, ..Self::default() };
        let setting = |name| NodeSwitch::of_setting(name, value).map_or(Facts::Opaque, Facts::Switch);
        match key {
            Key::Ready | Key::Tier(_) | Key::Routing => common,
            Key::Pool => Self { facts: Facts::Switch(NodeSwitch::of_pool(value)), ..common },
            Key::GlobalSetting(name) => Self { facts: setting(name), ..common },
            Key::HostSetting { name, .. } => Self::of_facts(setting(name)),
            Key::Node(_) => Self { owner_fallback: Some(Fallback::HostIsNode), ..Self::of_facts(Facts::Node) },
            Key::NodeAddress(_) => Self::of_facts(Facts::Node),
            Key::Service(_) | Key::OtherUnneeded => Self::default(),
            Key::Workload { .. } | Key::NetworkSet(_) => Self::of_endpoint(key, value, number),
            Key::HostEndpoint { .. } => {
                let meaning = Self::of_endpoint(key, value, number);
                let unknown_field = || (!value::is_plain_host_endpoint(value)).then_some(Fallback::UnknownField);
                Self { owner_fallback: meaning.fallback.or_else(unknown_field), ..meaning }
            }
            Key::EndpointSlice(namespace) => match value::slice_service(value) {
                Some(service) => Self::of_facts(Facts::Slice(service)),
                None => Self::unreadable(Facts::Slice((*namespace).into())),
            },
            Key::Policy(policy) => Self::of_target(Recipients::of_policy(key.namespace(), policy.is_staged(), value)),
            Key::ProfileRules(name) => Self::of_target(Recipients::Profile(name.unescaped().into())),
            Key::ProfileLabels(name) => {
                let labels = value::profile_labels(value);
                Self {
                    fallback: labels.is_none().then_some(Fallback::UnreadableValue),
                    facts: Facts::ProfileLabels(number(name.unescaped().into()), labels),
                    ..Self::of_target(Recipients::Profile(name.unescaped().into()))
                }
            }
            Key::UnknownPolicy => Self::of_target(Recipients::EveryHost),
            Key::Unknown => Self { fallback: Some(Fallback::UnknownKey), ..common },
        }
    }

    fn of_endpoint(key: &Key<'_>, value: &[u8], number: impl FnMut(String) -> ProfileId) -> Self {
        let Some(EndpointOutline { labels, profiles, ports }) = value::outline(value) else {
            return Self::unreadable(Facts::UnreadableEndpoint(key.namespace()));
        };
        let profiles = profiles.into_iter().map(number).collect();
        let ports = ports.iter().filter_map(|port| Some((port.name.as_deref()?, ""))).collect();
        Self::of_facts(Facts::Endpoint { labels, profiles, ports })
    }

    fn of_facts(facts: Facts) -> Self {
        Self { facts, ..Self::default() }
    }

    fn unreadable(facts: Facts) -> Self {
        Self { fallback: Some(Fallback::UnreadableValue), ..Self::of_facts(facts) }
    }

    fn of_target(target: Recipients) -> Self {
        Self { target: Some(target), ..Self::default() }
    }
}
