//! All that the hosts of one role have seen.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
};

use serval_calico::Protocol;
use serval_flows::FlowPorts;

use crate::{
    evidence::RuleEvidence,
    few::Few,
    kind::{FlowKind, HostPassage, IpService, OtherEnd},
    networks::SeenNetworks,
};

/// The UDP ports of which a role remembers that nothing listened.
const MAX_UNHEARD: usize = 256;

/// Why a flow gets no rule.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Omission {
    Scan,
    FoundByScan,
    Refused,
    Denied,
    GonePod,
    Summary,
    BreakGlass,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct OmittedFlow {
    pub(crate) service: Option<IpService>,
    pub(crate) preposition: &'static str,
    pub(crate) peer: Arc<str>,
}

#[derive(Default)]
pub(crate) struct RoleTally {
    named: BTreeMap<FlowKind, RuleEvidence>,
    /// Public addresses are kept apart from private ones, so that a crowd of them widens no other.
    networks: BTreeMap<(HostPassage, IpService, bool), SeenNetworks>,
    /// The entries of both.
    pub(crate) kinds: usize,
    pub(crate) omitted: BTreeMap<Omission, Few<OmittedFlow, 8>>,
    /// Whether one of its hosts is a router, and has forwarded something.
    pub(crate) is_routing: bool,
    unheard: Few<IpService, MAX_UNHEARD>,
    heard: BTreeSet<IpService>,
}

impl RoleTally {
    pub(crate) fn add(&mut self, kind: FlowKind, evidence: RuleEvidence) {
        if kind.way.is_inbound() && kind.service.protocol == Protocol::UDP {
            self.heard.insert(kind.service);
        }
        if let OtherEnd::Network(network) = kind.peer {
            let seen = self.networks.entry((kind.way, kind.service, evidence.is_public)).or_default();
            self.kinds -= seen.len();
            seen.add(network, evidence);
            self.kinds += seen.len();
        } else {
            self.kinds += usize::from(!self.named.contains_key(&kind));
            evidence.add_to(&mut self.named, kind);
        }
    }

    pub(crate) fn omit(&mut self, why: Omission, way: HostPassage, peer: Arc<str>, service: Option<IpService>) {
        self.omitted.entry(why).or_default().insert(OmittedFlow { service, preposition: way.preposition(), peer });
    }

    pub(crate) fn note_unheard(&mut self, service: IpService) {
        if service.protocol == Protocol::UDP && matches!(service.ports, FlowPorts::Range(..)) {
            self.unheard.insert(service);
        }
    }

    /// Whether datagrams have come for this port, and none of the role's hosts has taken one.
    pub(crate) fn is_deaf_to(&self, service: IpService) -> bool {
        self.unheard.kept().contains(&service) && !self.heard.contains(&service)
    }

    pub(crate) fn take_kinds(&mut self) -> BTreeMap<FlowKind, RuleEvidence> {
        let mut kinds = mem::take(&mut self.named);
        for ((way, service, _), seen) in mem::take(&mut self.networks) {
            for (network, evidence) in seen.into_networks() {
                evidence.add_to(&mut kinds, FlowKind { way, service, peer: OtherEnd::Network(network) });
            }
        }
        kinds
    }
}
