//! Facts about this machine's network that need no capability.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::Read,
    net::IpAddr,
    os::unix::fs::MetadataExt,
    path::Path,
};

use anyhow::{Context, Result};
use ipnet::IpNet;

/// The later files name the servers behind the stubs of systemd-resolved and NetworkManager.
const RESOLVER_FILES: [&str; 3] =
    ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf", "/run/NetworkManager/no-stub-resolv.conf"];
const MAX_RESOLVERS: usize = 8;
/// Of each table of routes. A router may have a million, and no report has room for more than a few.
const MAX_ROUTE_BYTES: u64 = 64 * 1024;

/// Whether the kernel counts each connection's packets. Felix turns that on, and has no setting for it.
pub const CONNTRACK_ACCOUNTING: &str = "/proc/sys/net/netfilter/nf_conntrack_acct";

pub const LOOPBACK: &str = "lo";

/// Each interface's name and addresses.
pub type Interfaces = BTreeMap<String, BTreeSet<IpAddr>>;

/// Names this boot of this network namespace, which is as long as a firewall lasts.
pub fn boot_id() -> blake3::Hash {
    let boot = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    blake3::Hasher::new().update(&boot).update(&namespace(Path::new("/proc/self")).to_le_bytes()).finalize()
}

/// `process` is a folder under `/proc`.
pub fn namespace(process: &Path) -> u64 {
    fs::metadata(process.join("ns/net")).map_or(0, |namespace| namespace.ino())
}

/// Whether no other machine could know this one by the address.
pub fn is_local(address: &IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_loopback() || address.is_link_local(),
        IpAddr::V6(address) => address.is_loopback() || address.is_unicast_link_local(),
    }
}

pub fn interfaces() -> Result<Interfaces> {
    // The list of addresses leaves out an interface that has none.
    let devices = fs::read_to_string("/proc/self/net/dev").context("cannot read /proc/self/net/dev")?;
    let names = devices.lines().filter_map(|line| Some(line.split_once(':')?.0.trim().to_owned()));
    let mut interfaces: Interfaces = names.map(|name| (name, BTreeSet::new())).collect();
    for address in if_addrs::get_if_addrs().context("cannot list this host's addresses")? {
        // An address may carry a label, such as `eth0:1`.
        let device = address.name.split(':').next().unwrap_or_default();
        interfaces.entry(device.to_owned()).or_default().insert(address.ip());
    }
    Ok(interfaces)
}

/// Each route of the kernel's main table for IPv4, and of all for IPv6, with its interface.
pub fn routes() -> Option<Vec<(IpNet, String)>> {
    let four = |line: &str| {
        let [interface, to, _, _, _, _, _, mask, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let [to, mask] = [to, mask].map(|hex| u32::from_str_radix(hex, 16).ok().map(u32::to_ne_bytes));
        Some((IpNet::with_netmask(to?.into(), mask?.into()).ok()?, interface.to_owned()))
    };
    let six = |line: &str| {
        let [to, length, .., interface] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
        let to = IpAddr::from(u128::from_str_radix(to, 16).ok()?.to_be_bytes());
        let route = IpNet::new(to, u8::from_str_radix(length, 16).ok()?).ok()?;
        (!is_local(&to) && !to.is_multicast() && interface != LOOPBACK).then(|| (route, interface.to_owned()))
    };
    let read = |name| {
        let mut text = String::new();
        let length = fs::File::open(name).and_then(|file| file.take(MAX_ROUTE_BYTES).read_to_string(&mut text));
        (length.unwrap_or(0) < MAX_ROUTE_BYTES as usize).then_some(text)
    };
    let (fours, sixes) = (read("/proc/self/net/route")?, read("/proc/self/net/ipv6_route")?);
    Some(fours.lines().filter_map(four).chain(sixes.lines().filter_map(six)).collect())
}

/// Whether the kernel routes packets that arrive on any of these.
pub fn is_forwarding(interfaces: &Interfaces) -> bool {
    let is_on = |path: String| fs::read_to_string(path).is_ok_and(|setting| setting.trim() != "0");
    let mut outer = interfaces.keys().filter(|name| *name != LOOPBACK);
    is_on("/proc/sys/net/ipv6/conf/all/forwarding".to_owned())
        || outer.any(|name| is_on(format!("/proc/sys/net/ipv4/conf/{name}/forwarding")))
}

/// The DNS servers, in order and without repeats.
pub fn resolvers() -> Vec<IpAddr> {
    let files = RESOLVER_FILES.iter().filter_map(|path| fs::read(path).ok());
    let servers = files.flat_map(|bytes| resolv_conf::Config::parse_with_errors(&bytes).0.nameservers);
    servers.map(IpAddr::from).take(MAX_RESOLVERS).collect::<BTreeSet<_>>().into_iter().collect()
}

pub fn has_ipv6() -> bool {
    Path::new("/proc/self/net/if_inet6").exists()
}

/// The kernel tracks no connection until some firewall rule asks for that.
pub fn tracks_connections() -> bool {
    fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count").is_ok_and(|count| count.trim() != "0")
}

pub fn counts_connections() -> bool {
    fs::read_to_string(CONNTRACK_ACCOUNTING).is_ok_and(|setting| setting.trim() == "1")
}
