//! From what a person typed to a host, a pod or a bare address.

use std::{collections::BTreeSet, net::IpAddr};

use crate::{
    ClusterPolicy, HostFacts, Party, Question, Unanswerable,
    endpoint::{LabelledEndpoint, Unreadable, identify},
};

/// Of the candidates for a name, or of a peer's addresses.
pub(crate) const MAX_NAMED: usize = 8;
/// A namespace, a slash and a name.
const MAX_PEER_BYTES: usize = 63 + 1 + 253;

#[derive(Debug)]
pub(crate) struct ResolvedPeer {
    pub(crate) role: PeerRole,
    pub(crate) addresses: Vec<IpAddr>,
}

#[derive(Debug)]
pub(crate) enum PeerRole {
    /// A host or a Node, with its HostEndpoints.
    Host(String, Vec<LabelledEndpoint>),
    Pod(Box<LabelledEndpoint>),
    Stranger,
}

impl From<Unreadable> for Unanswerable {
    fn from(unreadable: Unreadable) -> Self {
        Self(unreadable.to_string())
    }
}

/// The first few names, with commas between them.
pub(crate) fn listed(names: impl IntoIterator<Item = String>) -> String {
    let names = Vec::from_iter(names);
    let more = if names.len() > MAX_NAMED { format!(" and {} more", names.len() - MAX_NAMED) } else { String::new() };
    names[..names.len().min(MAX_NAMED)].join(", ") + &more
}

/// The end of a message that names those of `names` that may have been meant.
pub fn suggest(given: &str, names: impl IntoIterator<Item = String>) -> String {
    let short = given.rsplit('/').next().unwrap_or(given);
    let is_typo = |name: &str| name.len().abs_diff(given.len()) <= 2 && strsim::osa_distance(name, given) <= 2;
    let is_near = |name: &String| !short.is_empty() && (name.contains(short) || is_typo(name));
    let near = BTreeSet::from_iter(names.into_iter().filter(is_near).map(|name| (!name.contains(short), name)));
    if near.is_empty() { String::new() } else { format!("; did you mean {}?", listed(near.into_iter().map(|it| it.1))) }
}

/// The addresses that a host's name stands for: those that its HostEndpoints list, or else the next best.
pub(crate) fn named_addresses(listed: BTreeSet<IpAddr>, facts: Option<&HostFacts>, as_node: &[IpAddr]) -> Vec<IpAddr> {
    let own = || facts.into_iter().flat_map(HostFacts::addresses);
    let sources: [BTreeSet<IpAddr>; 4] = [
        listed,
        own().filter(|(_, endpoint)| endpoint.is_some()).map(|(address, _)| *address).collect(),
        own().map(|(address, _)| *address).collect(),
        as_node.iter().copied().collect(),
    ];
    sources.into_iter().find(|addresses| !addresses.is_empty()).into_iter().flatten().collect()
}

/// The hosts that have an address, of those whose HostEndpoints list it and those that say they have it.
///
/// A host's word counts for an address that nothing lists, and to tell which of several has a floating one.
pub(crate) fn owning_hosts<T: Ord>(mut listing: BTreeSet<T>, claiming: BTreeSet<T>, is_a_pods: bool) -> BTreeSet<T> {
    if listing.is_empty() && !is_a_pods {
        return claiming;
    }
    if !listing.is_disjoint(&claiming) {
        listing.retain(|host| claiming.contains(host));
    }
    listing
}

impl ResolvedPeer {
    pub(crate) fn host(&self) -> Option<&str> {
        if let PeerRole::Host(name, _) = &self.role { Some(name) } else { None }
    }

    pub(crate) fn pod(&self) -> Option<&LabelledEndpoint> {
        if let PeerRole::Pod(pod) = &self.role { Some(pod) } else { None }
    }

    pub(crate) fn party(&self, address: Option<IpAddr>) -> Party {
        Party { host: self.host().map(str::to_owned), pod: self.pod().map(|pod| pod.name.clone()), address }
    }

    pub(crate) fn has_version(&self, is_ipv6: bool) -> bool {
        self.addresses.is_empty() || self.addresses.iter().any(|address| address.is_ipv6() == is_ipv6)
    }

    /// The addresses that the connection may have at this end. `None` is one that nothing lists.
    pub(crate) fn candidates(&self, given: &str, is_ipv6: bool) -> Result<Vec<Option<IpAddr>>, Unanswerable> {
        let fitting = Vec::from_iter(self.addresses.iter().copied().filter(|address| address.is_ipv6() == is_ipv6));
        match fitting.len() {
            0 if self.host().is_some() && given.parse::<IpAddr>().is_err() => Ok(vec![None]),
            0 => Err(Unanswerable(format!("{given} has no IPv{} address", if is_ipv6 { 6 } else { 4 }))),
            1..=MAX_NAMED => Ok(fitting.into_iter().map(Some).collect()),
            _ => {
                let all = listed(fitting.iter().map(IpAddr::to_string));
                Err(Unanswerable(format!("{given} is ambiguous, so give one of its addresses: {all}")))
            }
        }
    }
}

impl ClusterPolicy<'_> {
    pub(crate) fn peer(&self, given: &str, question: &Question) -> Result<ResolvedPeer, Unanswerable> {
        if given.len() > MAX_PEER_BYTES {
            return Err(Unanswerable(format!("a peer's name is over {MAX_PEER_BYTES} bytes")));
        }
        let name = given.trim().trim_end_matches('.').to_ascii_lowercase();
        if let Ok(address) = name.trim_matches(['[', ']']).parse::<IpAddr>() {
            let address = address.to_canonical();
            return Ok(ResolvedPeer { role: self.owner(address, question)?, addresses: vec![address] });
        }
        let is_named =
            |key: &str| name.split_once('/').is_some_and(|(_, own)| key.contains(own)) && identify(key).2 == name;
        if let Some(pair) = self.pods.iter().find(|(key, _)| is_named(key)) {
            let pod = self.endpoint(*pair)?;
            return Ok(ResolvedPeer { addresses: pod.addresses().collect(), role: PeerRole::Pod(pod.into()) });
        }
        let (endpoints, facts) = (self.endpoints_of(&name)?, question.hosts.get(&name));
        let as_node = self.node_addresses(&name);
        if endpoints.is_empty() && facts.is_none() && as_node.is_none() {
            return Err(self.unknown(&name, question));
        }
        let listed = endpoints.iter().flat_map(LabelledEndpoint::addresses).collect();
        let addresses = named_addresses(listed, facts, as_node.as_deref().unwrap_or_default());
        Ok(ResolvedPeer { role: PeerRole::Host(name, endpoints), addresses })
    }

    fn owner(&self, address: IpAddr, question: &Question) -> Result<PeerRole, Unanswerable> {
        let (mut pods, endpoints): (Vec<_>, Vec<_>) =
            self.owners(address)?.into_iter().partition(|it| it.kind == "pod");
        let listing = BTreeSet::from_iter(endpoints.into_iter().map(|endpoint| endpoint.host));
        let claiming = question.hosts.iter().filter(|(_, facts)| facts.addresses().any(|(own, _)| *own == address));
        let mut hosts = owning_hosts(listing, claiming.map(|(name, _)| name.clone()).collect(), !pods.is_empty());
        let is_its = |node: &&str| self.node_addresses(node).is_some_and(|all| all.contains(&address));
        hosts.extend(self.node_names().filter(is_its).map(str::to_owned));
        if pods.len() + hosts.len() > 1 {
            let all = listed(hosts.into_iter().chain(pods.into_iter().map(|pod| pod.name)));
            return Err(Unanswerable(format!("{address} is ambiguous, so give one of those that have it: {all}")));
        }
        Ok(match (hosts.pop_first(), pods.pop()) {
            (Some(host), _) => PeerRole::Host(host.clone(), self.endpoints_of(&host)?),
            (_, Some(pod)) => PeerRole::Pod(pod.into()),
            _ => PeerRole::Stranger,
        })
    }

    fn unknown(&self, given: &str, question: &Question) -> Unanswerable {
        let hosts = self.host_endpoints.keys().map(ToString::to_string);
        let mut names = Vec::from_iter(hosts.chain(self.node_names().map(str::to_owned)));
        names.extend(self.pods.iter().map(|(key, _)| identify(key).2.into_owned()));
        let hint = match self.all_host_endpoints().map(|(key, _)| identify(key)).find(|(.., name)| name == given) {
            Some((_, host, _)) => format!("; it is a HostEndpoint of {host}"),
            None if question.own_host.is_some() => format!(" that this host knows of{}", suggest(given, names)),
            None => suggest(given, names),
        };
        Unanswerable(format!("the peer {given:?} is unknown: it is no IP address, and no host or namespace/pod{hint}"))
    }
}
