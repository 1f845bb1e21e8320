//! What `servalctl exposure` is asked.

use std::collections::HashSet;

use serval_calico::{Protocol, Selector};
use serval_explain::{
    exact::{ConnectionSet, ConnectionSpace, FleetAnalysis, FleetPeerId},
    suggest,
};
use serval_flows::PeerKind;

use crate::{protocols::connections_of, wording::range_text};

/// The default is all that reaches any host. A host is covered if it passes both `hosts` and `selector`.
#[derive(Debug, Default)]
pub struct ExposureQuery {
    /// A Node is covered only if it is named here.
    pub hosts: Vec<String>,
    pub selector: Option<Selector>,
    /// Ranges, each with its first and last port.
    pub ports: Vec<(u16, u16)>,
    pub protocol: Option<Protocol>,
    /// Whether what the hosts would pass on as routers is wanted too.
    pub with_routed: bool,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadExposureQuery {
    #[error("the host {0:?} is unknown{1}")]
    UnknownHost(String, String),
    #[error("the selector matches no host")]
    NoneSelected,
    #[error("there is no host: none has a HostEndpoint, and none is connected")]
    NoHosts,
    #[error("{0} has no ports, so give either --port or --protocol")]
    NoPorts(Protocol),
}

impl ExposureQuery {
    /// In the order of their names.
    pub(super) fn select(&self, analysis: &FleetAnalysis<'_>) -> Result<Vec<FleetPeerId>, BadExposureQuery> {
        let fleet = || analysis.peers().filter(|(_, peer)| peer.kind == PeerKind::Host);
        let named = |name: &String| {
            let host = analysis.named(name).filter(|id| analysis.peer(*id).kind != PeerKind::Pod);
            let near = || suggest(name, fleet().map(|(_, peer)| peer.name.clone()));
            host.ok_or_else(|| BadExposureQuery::UnknownHost(name.clone(), near()))
        };
        let mut hosts: Vec<_> = match self.hosts.is_empty() {
            true => fleet().map(|(id, _)| id).collect(),
            false => self.hosts.iter().map(named).collect::<Result<_, _>>()?,
        };
        if let Some(selector) = &self.selector {
            let selected = HashSet::<_>::from_iter(analysis.select(selector));
            hosts.retain(|host| selected.contains(host));
        }
        hosts.sort_by_key(|host| &analysis.peer(*host).name);
        hosts.dedup();
        match (hosts.is_empty(), &self.selector) {
            (false, _) => Ok(hosts),
            (true, Some(_)) => Err(BadExposureQuery::NoneSelected),
            (true, None) => Err(BadExposureQuery::NoHosts),
        }
    }

    pub(super) fn traffic(&self, space: &ConnectionSpace) -> Result<ConnectionSet, BadExposureQuery> {
        let protocols = match self.protocol {
            Some(protocol) if !self.ports.is_empty() && !protocol.has_ports() => {
                return Err(BadExposureQuery::NoPorts(protocol));
            }
            Some(protocol) => connections_of(space, protocol),
            None if self.ports.is_empty() => ConnectionSet::all(),
            None => {
                ConnectionSet::union_of([Protocol::TCP, Protocol::UDP, Protocol::SCTP].map(|it| space.protocol(it)))
            }
        };
        let ports = ConnectionSet::union_of(self.ports.iter().map(|(first, last)| space.ports(*first..=*last)));
        Ok(if self.ports.is_empty() { protocols } else { protocols.intersection(&ports) })
    }

    /// Such as `TCP port 5432`. `None` if all traffic is covered.
    pub(super) fn traffic_text(&self) -> Option<String> {
        let noun = if matches!(self.ports[..], [(first, last)] if first == last) { "port" } else { "ports" };
        let ports = Vec::from_iter(self.ports.iter().copied().map(range_text)).join(", ");
        let words = [self.protocol.map(|it| it.to_string()), (!ports.is_empty()).then(|| format!("{noun} {ports}"))];
        Some(Vec::from_iter(words.into_iter().flatten()).join(" ")).filter(|text| !text.is_empty())
    }
}
