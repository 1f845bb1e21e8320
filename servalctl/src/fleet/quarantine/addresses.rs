//! Which addresses the other hosts refuse. What the host says of itself may be a lie. Nothing here does I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use anyhow::{Result, bail, ensure};
use ipnet::IpNet;
use serval_listing::ListedStream;
use serval_quarantine::{MAX_QUARANTINE_NETWORKS, NetworkRole, Quarantine};

use super::owners::{AddressOwners, reported_by, source_of};
use crate::{fleet::stored_hosts::StoredHost, output::first_of};

/// Addresses that one quarantine takes on its host's own word.
const MAX_CLAIMS: usize = 64;
/// Of the list's room, no host's word can take this much.
const RESERVE: usize = 256;
/// A wider range is taken for a mistake.
const SHORTEST_PREFIX: u8 = 8;
const MAX_HOSTS_NAMED: usize = 5;

/// What the operator says of addresses. The doc comments are the help text.
#[derive(Debug, Default, clap::Args)]
pub struct AddressFlags {
    /// Have the other hosts refuse this address or range too.
    #[arg(long, env = "SERVAL_QUARANTINE_ADDRESS", value_name = "IP", value_delimiter = ',', value_parser = network)]
    #[arg(conflicts_with = "lift")]
    pub address: Vec<IpNet>,

    /// Do not have them refuse this address or range, whoever says that it is the host's.
    #[arg(long, env = "SERVAL_QUARANTINE_SPARE", value_name = "IP", value_delimiter = ',', value_parser = network)]
    #[arg(conflicts_with = "lift")]
    pub spare: Vec<IpNet>,

    /// Let this address or range reach the host's SSH. A later run without it closes SSH again.
    #[arg(long, env = "SERVAL_SSH_FROM", value_name = "IP", value_delimiter = ',', value_parser = network)]
    #[arg(conflicts_with = "lift")]
    pub ssh_from: Vec<IpNet>,

    /// The port that --ssh-from may reach.
    #[arg(long, env = "SERVAL_SSH_PORT", value_name = "N", default_value_t = 22)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    pub ssh_port: u16,
}

fn network(text: &str) -> Result<IpNet, String> {
    let one = |_| text.trim().parse::<IpAddr>().map(|address| address.to_canonical().into());
    let network: IpNet =
        text.trim().parse().or_else(one).map_err(|_| "expected an address, or a range such as 10.0.0.0/24")?;
    match network == network.trunc() {
        true => Ok(network),
        false => Err(format!("give either the address {} or the range {}", network.addr(), network.trunc())),
    }
}

fn is_single(network: IpNet) -> bool {
    network.prefix_len() == network.max_prefix_len()
}

/// A single address has no length.
pub fn spelled(network: IpNet) -> String {
    if is_single(network) { network.addr().to_string() } else { network.to_string() }
}

/// All that is known of the host that is being quarantined.
pub struct QuarantineTarget<'t> {
    pub stored: &'t StoredHost,
    /// `None` unless every replica has answered. Without that, no claim can be checked against the other hosts'.
    pub streams: Option<Vec<&'t ListedStream>>,
    /// Its quarantine until now, or one with no network.
    pub earlier: Quarantine,
    /// The networks of all other quarantines.
    pub taken_room: usize,
}

#[derive(Debug, Default)]
pub struct AddressChoice {
    pub quarantine: Quarantine,
    /// Each with the reason.
    pub left_out: BTreeMap<IpAddr, String>,
    pub warnings: Vec<String>,
}

/// Why an address names no one machine. The link-local range of IPv4 has the metadata services of clouds.
fn unfit(address: IpAddr) -> Option<String> {
    let is_special = matches!(address, IpAddr::V4(address) if address.is_broadcast() || address.is_link_local());
    let is_unfit = is_special || address.is_loopback() || address.is_multicast() || address.is_unspecified();
    is_unfit.then(|| "it is not the address of one machine".to_owned())
}

impl AddressChoice {
    /// An address that was refused stays so until the operator spares it. A stolen host could otherwise hide it, or join
    /// with it under a new name.
    pub fn new(flags: &AddressFlags, target: &QuarantineTarget<'_>, owners: &AddressOwners) -> Result<Self> {
        let mut choice = Self { quarantine: target.earlier.clone(), ..Self::default() };
        choice.obey(flags, target, owners)?;
        let floating = BTreeSet::from_iter(target.stored.endpoints.iter().flat_map(|it| it.floating_addresses()));
        let listed = target.stored.addresses().into_iter().map(|address| address.to_canonical());
        for address in listed {
            let objection = match (floating.contains(&address), &target.streams) {
                (false, _) => owners.stored_in(address.into()),
                (true, Some(_)) => owners.any_of(address),
                (true, None) => Some("it floats, and not every replica has said who else has it".to_owned()),
            };
            choice.consider(address, NetworkRole::Listed, objection);
        }
        choice.take_claims(target, owners);
        let networks = choice.quarantine.networks.len() + target.taken_room;
        ensure!(
            networks <= MAX_QUARANTINE_NETWORKS,
            "all quarantines would have {networks} addresses, and may have {MAX_QUARANTINE_NETWORKS}: lift one first"
        );
        choice.warn(target, owners);
        Ok(choice)
    }

    fn obey(&mut self, flags: &AddressFlags, target: &QuarantineTarget<'_>, owners: &AddressOwners) -> Result<()> {
        let networks = &mut self.quarantine.networks;
        let is_spared = |network: &IpNet| flags.spare.iter().any(|spared| spared.contains(network));
        // The host has seen where its SSH came from, and must not have the operator locked out of all other hosts.
        for (_, role) in networks.iter_mut().filter(|(network, role)| !role.is_refused() && is_single(**network)) {
            *role = NetworkRole::Spared;
        }
        networks.retain(|network, role| !matches!(role, NetworkRole::Ssh(_)) && !is_spared(network));
        networks.extend(flags.spare.iter().map(|network| (*network, NetworkRole::Spared)));
        let listed = target.stored.addresses();
        for &network in &flags.address {
            // The operator may know that an address which two hosts list is with this one now.
            let is_its_own = listed.iter().any(|address| network == IpNet::from(*address));
            let owner = if is_its_own { owners.node_in(network) } else { owners.stored_in(network) };
            let too_wide =
                (network.prefix_len() < SHORTEST_PREFIX).then(|| format!("it is wider than /{SHORTEST_PREFIX}"));
            if let Some(cause) = too_wide.or(unfit(network.addr())).or(owner) {
                bail!("--address {} would cut others off: {cause}", spelled(network));
            }
            networks.insert(network, NetworkRole::Given);
        }
        for (flag, given) in [("--spare", &flags.spare), ("--ssh-from", &flags.ssh_from)] {
            let holder = |network| Some((network, self.quarantine.refused().find(|it| it.contains(network))?));
            if let Some((network, refused)) = given.iter().find_map(holder) {
                let [network, refused] = [*network, refused].map(spelled);
                bail!("{flag} {network} has no effect while {refused} is refused: give --spare {refused}");
            }
        }
        for &source in &flags.ssh_from {
            // A network has one role, so a range stays spared as its two halves.
            if self.quarantine.networks.insert(source, NetworkRole::Ssh(flags.ssh_port)) == Some(NetworkRole::Spared) {
                for half in source.subnets(source.prefix_len() + 1).into_iter().flatten() {
                    self.quarantine.networks.entry(half).or_insert(NetworkRole::Spared);
                }
            }
        }
        Ok(())
    }

    fn take_claims(&mut self, target: &QuarantineTarget<'_>, owners: &AddressOwners) {
        let streams = || target.streams.iter().flatten();
        let reported = streams().flat_map(|stream| reported_by(stream)).map(|address| (address, NetworkRole::Reported));
        let sources = streams().filter_map(|stream| source_of(stream)).map(|address| (address, NetworkRole::Tunnel));
        // The gateway's word comes first where it is known to be good, so that no flood of claims leaves it without room.
        let (seen, doubtful): (Vec<_>, Vec<_>) = sources.partition(|_| owners.sees_sources);
        let doubt = "its tunnel comes from there, and that may be a load balancer or a NAT";
        let sound = seen.into_iter().chain(reported).map(|claim| (claim, None));
        for ((address, role), doubt) in sound.chain(doubtful.into_iter().map(|claim| (claim, Some(doubt)))) {
            let networks = &self.quarantine.networks;
            let claims = networks.values().filter(|role| matches!(role, NetworkRole::Reported | NetworkRole::Tunnel));
            let is_full =
                claims.count() >= MAX_CLAIMS || networks.len() + target.taken_room + RESERVE >= MAX_QUARANTINE_NETWORKS;
            let cause = doubt.or(is_full.then_some("there is no room for more of the host's own claims"));
            self.consider(address, role, owners.any_of(address).or(cause.map(str::to_owned)));
        }
    }

    fn consider(&mut self, address: IpAddr, role: NetworkRole, objection: Option<String>) {
        if self.left_out.contains_key(&address) || self.quarantine.refused().any(|it| it.contains(&address)) {
            return;
        }
        let keeps = |(network, role): (&IpNet, &NetworkRole)| match role {
            NetworkRole::Spared if network.contains(&address) => Some("it is spared".to_owned()),
            NetworkRole::Ssh(_) if *network == IpNet::from(address) => Some("it is named for SSH".to_owned()),
            _ => None,
        };
        match self.quarantine.networks.iter().find_map(keeps).or(unfit(address)).or(objection) {
            Some(reason) => _ = self.left_out.insert(address, reason),
            None => _ = self.quarantine.networks.insert(address.into(), role),
        }
    }

    fn warn(&mut self, target: &QuarantineTarget<'_>, owners: &AddressOwners) {
        let reports = || target.streams.iter().flatten().filter_map(|stream| stream.report.as_ref());
        let networks = Vec::from_iter(reports().filter_map(|report| report.network.as_ref()));
        if networks.is_empty() || networks.iter().any(|network| !network.other_addresses.is_empty()) {
            self.warnings
                .push("it has not reported all of its addresses, so give any others with --address".to_owned());
        }
        for network in self.quarantine.refused() {
            let address = spelled(network);
            if let Some(owner) = owners.stored_in(network) {
                self.warnings.push(format!("{address} is refused although {owner}; --spare {address} ends that"));
            }
        }
        let dependants = BTreeSet::from_iter(self.quarantine.refused().flat_map(|it| owners.dependants(it)));
        if !dependants.is_empty() {
            self.warnings.push(format!(
                "it is the proxy, the gateway or a DNS server of {}; a host that has no other still tries to reach it, and \
                 may lose its tunnel until the quarantine is lifted",
                first_of(&Vec::from_iter(dependants), MAX_HOSTS_NAMED)
            ));
        }
        let needs = BTreeSet::from_iter(reports().flat_map(|report| report.needs.addresses()));
        for (address, host) in needs.into_iter().filter_map(|address| Some((address, owners.host_with(address)?))) {
            self.warnings
                .push(format!("it needs {address} for its tunnel, and may lose that, since {host} refuses it"));
        }
    }
}

#[cfg(test)]
mod tests;
