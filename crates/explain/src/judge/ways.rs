//! The ways that a flow's connections may take through a host's firewalls.

use std::{collections::BTreeMap, net::Ipv4Addr, ops::RangeInclusive, sync::Arc};

use ipnet::IpNet;
use serval_calico::Direction;
use serval_flows::{FlowBreadth, FlowDirection, FlowKey, FlowPorts, address::is_one_address};
use serval_report::Translation;

use crate::{
    ClusterPolicy, HostFacts, Verdict,
    address_test::SetMembers,
    branches::Branches,
    endpoint::{Unreadable, endpoint_value, identify},
    firewall::Firewall,
    host::{HostSide, OWN_PODS, may_translate},
    interfaces::{HostInterfaces, InterfaceFilter},
    matching::Doubt,
    members::MemberIndex,
    networks::{NetworkIndex, everywhere},
    packet::{ANY_PORT, Packet, PacketEnd},
    policy::Staging,
    reader::PolicyReader,
    walk::{PacketPath, WalkTrace},
};

/// Of one flow. A scan of all ports has one for each rule that names a port.
const MAX_WAYS: usize = 256;

pub(super) struct HostFirewalls {
    pub(super) interfaces: HostInterfaces,
    /// By the name of the HostEndpoint.
    by_endpoint: BTreeMap<String, Arc<Firewall>>,
    members: MemberIndex,
    /// The addresses of the pods that run on the host.
    own_pods: NetworkIndex<()>,
}

/// What has the addresses of a flow.
pub(super) struct FlowEnds {
    source: SetMembers,
    pub(super) source_ports: RangeInclusive<u16>,
    destination: SetMembers,
    /// Where the host sends it instead.
    translated: Option<(IpNet, RangeInclusive<u16>, SetMembers)>,
    /// The host's address on a further interface that the flow may pass.
    pub(super) detour: Option<Ipv4Addr>,
}

/// The walk through each firewall on one way, until one does not allow the packet. The error says why there is none.
pub(super) type FlowWay<'f> = Result<Vec<WalkTrace<'f>>, &'static str>;

impl FlowEnds {
    /// A flow's first packet as it was sent, and as it was translated if it was.
    pub(super) fn packets(&self, key: &FlowKey) -> (Packet<'_>, Option<Packet<'_>>) {
        let ports = |range| key.protocol.has_ports().then_some(range);
        let sent = Packet {
            is_ipv6: key.to.addr().is_ipv6(),
            protocol: key.protocol,
            icmp: match key.ports {
                FlowPorts::Icmp { kind, code } if key.protocol.is_icmp() => Some((kind, code)),
                _ => None,
            },
            source: PacketEnd { addresses: key.from, ports: ports(self.source_ports.clone()), members: &self.source },
            destination: PacketEnd {
                addresses: key.to,
                ports: ports(key.ports.range().map_or(ANY_PORT, |(first, last)| first..=last)),
                members: &self.destination,
            },
        };
        let translated = self.translated.as_ref().map(|(addresses, range, members)| Packet {
            destination: PacketEnd { addresses: *addresses, ports: ports(range.clone()), members },
            ..sent.clone()
        });
        (sent, translated)
    }
}

impl HostFirewalls {
    pub(super) fn new(
        cluster: &ClusterPolicy<'_>,
        host: &str,
        facts: &HostFacts,
        staging: Staging<'_>,
    ) -> Result<Self, String> {
        let side = HostSide::new(&PolicyReader::new(cluster, staging), host, Some(facts))?;
        Self::read(cluster, host, side).map_err(|unreadable| unreadable.to_string())
    }

    fn read(cluster: &ClusterPolicy<'_>, host: &str, side: HostSide) -> Result<Self, Unreadable> {
        let names = side.interfaces.endpoints.iter().map(|endpoint| endpoint.name.clone());
        let by_endpoint = BTreeMap::from_iter(names.zip(side.firewalls));
        let mut own_pods = Vec::new();
        for pair in cluster.pods.iter().filter(|(key, _)| key.contains(host) && identify(key).1 == host) {
            own_pods.extend(endpoint_value(*pair)?.networks().map(|network| (network, ())));
        }
        let members = MemberIndex::new(cluster, by_endpoint.values().flat_map(|firewall| firewall.rules()))?;
        Ok(Self { interfaces: side.interfaces, by_endpoint, members, own_pods: NetworkIndex::new(own_pods) })
    }

    /// Each with whether it is for loopback.
    pub(super) fn all(&self) -> impl Iterator<Item = (&Firewall, bool)> {
        let loopback = self.interfaces.loopback().map(|endpoint| &endpoint.name);
        self.by_endpoint.iter().map(move |(name, firewall)| (&**firewall, Some(name) == loopback))
    }

    pub(super) fn ends(&self, key: &FlowKey) -> FlowEnds {
        let target = match key.translated {
            Some(to) => Some((to.ip().into(), to.port()..=to.port())),
            None => self.may_hide_translations(key).then(|| (everywhere(key.to.addr().is_ipv6()), ANY_PORT)),
        };
        FlowEnds {
            source: self.members.of(key.from),
            source_ports: ANY_PORT,
            destination: self.members.of(key.to),
            translated: target.map(|(addresses, ports)| (addresses, ports, self.members.of(addresses))),
            detour: None,
        }
    }

    /// A summary has no translation if those of its connections differ.
    fn may_hide_translations(&self, key: &FlowKey) -> bool {
        let Some(network) = self.interfaces.network.as_ref().filter(|_| key.breadth != FlowBreadth::Single) else {
            return false;
        };
        let is_redirect = |it: &Translation| it.to_address.is_none_or(|address| self.interfaces.is_own(address));
        let mut translations =
            network.translations.iter().filter(|it| may_translate(it, key.protocol, key.to, key.ports.range()));
        match key.direction {
            FlowDirection::In => translations.any(is_redirect),
            FlowDirection::Out => false,
            FlowDirection::Forward => {
                translations.next().is_some() || network.addresses.keys().any(|own| key.to.contains(own))
            }
        }
    }

    /// There is at least one. Each but the first has the doubt at which it parts from the one before.
    pub(super) fn ways<'f>(
        &'f self,
        key: &FlowKey,
        ends: &FlowEnds,
    ) -> impl Iterator<Item = (Option<Doubt>, FlowWay<'f>)> {
        let mut branches = Branches::default();
        (0..=MAX_WAYS).map_while(move |number| {
            let parting = if number == 0 { None } else { Some(branches.advance()?) };
            let way = match number {
                MAX_WAYS => Err("it depends on too many ports and addresses that are not recorded"),
                _ => self.way(key, ends, &mut branches),
            };
            Some((parting, way))
        })
    }

    fn way(&self, key: &FlowKey, ends: &FlowEnds, branches: &mut Branches) -> FlowWay<'_> {
        let (sent, translated) = ends.packets(key);
        let last = translated.as_ref().unwrap_or(&sent);
        let target = last.destination.addresses;
        if self.interfaces.is_unfiltered(sent.is_ipv6) {
            return Ok(Vec::new());
        }
        if [key.from, target].into_iter().any(|end| self.own_pods.holding(end).next().is_some()) {
            return Err(OWN_PODS);
        }
        let detour = ends.detour.map(|own| self.interfaces.of_address(own.into()));
        let mut walk = |filters: &[InterfaceFilter<'_>], direction, packet: &Packet<'_>, route: PacketPath<'_>| {
            let endpoint = match detour {
                Some(detour) if branches.assume(Doubt::Interface) => detour?,
                _ => (*branches.pick(Doubt::Interface, filters))?,
            };
            Some(self.by_endpoint[&endpoint.name].trace(direction, packet, route, branches))
        };
        let own_route = translated.as_ref().map_or(PacketPath::Direct, PacketPath::Redirected);
        Ok(Vec::from_iter(match key.direction {
            FlowDirection::In => walk(&self.filters(key.to, key.from), Direction::Ingress, &sent, own_route),
            FlowDirection::Out if translated.is_some() && self.interfaces.is_own(target.addr()) => {
                walk(&[self.interfaces.loopback()], Direction::Egress, &sent, own_route)
            }
            FlowDirection::Out => walk(&self.filters(key.from, target), Direction::Egress, &sent, own_route),
            FlowDirection::Forward => {
                let route = PacketPath::Forwarded(translated.as_ref());
                let mut traces =
                    Vec::from_iter(walk(&self.filters(key.to, key.from), Direction::Ingress, &sent, route));
                if traces.iter().all(|trace| trace.verdict == Verdict::Allowed) {
                    let route = PacketPath::Leaving { is_translated: translated.is_some() };
                    traces.extend(walk(&self.interfaces.toward(target), Direction::Egress, last, route));
                }
                return Ok(traces);
            }
        }))
    }

    /// `own` need not be an address of the host. It may be a group's, a container's, or one that the host has given up.
    fn filters(&self, own: IpNet, peer: IpNet) -> Vec<InterfaceFilter<'_>> {
        let own = Some(own.addr()).filter(|_| is_one_address(own));
        let is_listed = |address| self.interfaces.endpoints.iter().any(|endpoint| endpoint.has(address));
        let is_known = own.is_some_and(|address| match self.interfaces.network {
            Some(_) => self.interfaces.is_own(address),
            None => is_listed(address),
        });
        if is_known { self.interfaces.between(own, peer) } else { self.interfaces.toward(peer) }
    }
}
