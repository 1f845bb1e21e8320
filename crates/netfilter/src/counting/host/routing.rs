//! Which way the host's routing takes a packet.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs, io,
    net::{IpAddr, Ipv4Addr},
    ops::ControlFlow,
};

use serval_flows::FlowDirection;

use crate::{
    bytes::{address_at, array, octets},
    counting::key::CountedKey,
    links,
    netlink::{Attributes, Netlink, NewAttributes},
    nft::message::{IPV4, IPV6},
};

/// The sizes of `struct ifaddrmsg` and `struct rtmsg`.
const ADDRESS_HEADER: usize = 8;
const ROUTE_HEADER: usize = 12;
const ROUTE_TABLE: usize = 4;
const ROUTE_TYPE: usize = 7;
const ROUTE_FLAGS: usize = 8;
/// `RTM_F_LOOKUP_TABLE`. Without it, every answer for IPv4 names the main table.
const NAME_TABLE: u32 = 0x1000;
/// The lines of /proc/net/ip_vs above its first service.
const IPVS_HEADING: usize = 3;
/// With more, as among a router's open connections, all are asked for again.
const MAX_ROUTES: usize = 24_576;

#[derive(Debug, Clone, Copy)]
struct FoundRoute {
    /// Such as `RTN_LOCAL`.
    kind: u8,
    /// The host's address on it, if it is for IPv4 and leads out by another table than the main one.
    detour: Option<Ipv4Addr>,
}

#[derive(Debug)]
pub struct HostRouting {
    netlink: Netlink,
    addresses: HashSet<IpAddr>,
    /// Those of the reading before, since an address can have moved away after it was counted.
    former_addresses: HashSet<IpAddr>,
    /// This and the next three are asked for when they are needed, once in a reading.
    routes: HashMap<IpAddr, Option<FoundRoute>>,
    has_further_tables: Option<bool>,
    forwards: [Option<bool>; 2],
    groups: Option<HashSet<IpAddr>>,
}

impl Default for HostRouting {
    fn default() -> Self {
        Self {
            netlink: Netlink::new(None),
            addresses: HashSet::new(),
            former_addresses: HashSet::new(),
            routes: HashMap::new(),
            has_further_tables: None,
            forwards: [None; 2],
            groups: None,
        }
    }
}

/// Empty if the kernel has no such file.
pub fn network_file(name: &str) -> String {
    fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap_or_default()
}

/// Whether IPVS balances any service.
pub fn has_ipvs() -> bool {
    network_file("ip_vs").lines().count() > IPVS_HEADING
}

fn is_of_further_table(header: &[u8]) -> bool {
    !matches!(
        header.get(ROUTE_TABLE).copied(),
        Some(libc::RT_TABLE_DEFAULT | libc::RT_TABLE_MAIN | libc::RT_TABLE_LOCAL)
    )
}

/// The multicast groups that the host has joined.
fn groups() -> HashSet<IpAddr> {
    let four = |line: &str| u32::from_str_radix(line.strip_prefix('\t')?.split_whitespace().next()?, 16).ok();
    let six = |line: &str| u128::from_str_radix(line.split_whitespace().nth(2)?, 16).ok();
    let mut groups: HashSet<_> =
        network_file("igmp").lines().filter_map(four).map(|it| it.to_ne_bytes().into()).collect();
    groups.extend(network_file("igmp6").lines().filter_map(six).map(|it| IpAddr::from(it.to_be_bytes())));
    groups
}

impl HostRouting {
    pub fn refresh(&mut self) -> io::Result<()> {
        let mut addresses = HashSet::new();
        self.netlink.visit(libc::RTM_GETADDR, &[0; ADDRESS_HEADER], |message| {
            if let Some(([family @ (IPV4 | IPV6), ..], rest)) = message.split_first_chunk::<ADDRESS_HEADER>() {
                // On a point-to-point link, the second of these is the other end's.
                let address = Attributes(rest).get(libc::IFA_LOCAL).or(Attributes(rest).get(libc::IFA_ADDRESS));
                addresses.extend(address.and_then(|bytes| address_at(bytes, 0, *family == IPV6)));
            }
            ControlFlow::Continue(())
        })?;
        self.former_addresses = std::mem::replace(&mut self.addresses, addresses);
        self.routes = HashMap::new();
        self.has_further_tables = None;
        self.forwards = [None; 2];
        self.groups = None;
        Ok(())
    }

    pub fn vrfs(&mut self) -> io::Result<BTreeSet<String>> {
        links::vrfs(&mut self.netlink)
    }

    pub fn is_own(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.addresses.contains(&address) || self.former_addresses.contains(&address)
    }

    /// Also for an address that the host has only by a local route, as with a whole network on loopback.
    pub fn is_local(&mut self, address: IpAddr) -> bool {
        self.is_own(address) || self.route_type(address) == Some(libc::RTN_LOCAL)
    }

    /// The host's address on the way to `peer`, if an `ip rule` takes that out of the main table for IPv4.
    pub fn detour(&mut self, peer: IpAddr) -> Option<Ipv4Addr> {
        let has_further_tables = *self.has_further_tables.get_or_insert_with(|| {
            let (mut header, mut found) = ([0; ROUTE_HEADER], false);
            header[0] = IPV4;
            // A rule's header has its table where a route's has.
            let _ = self.netlink.visit(libc::RTM_GETRULE, &header, |rule| {
                found |= is_of_further_table(rule);
                ControlFlow::Continue(())
            });
            found
        });
        if has_further_tables && peer.is_ipv4() { self.route(peer)?.detour } else { None }
    }

    fn route_type(&mut self, to: IpAddr) -> Option<u8> {
        self.route(to).map(|route| route.kind)
    }

    fn route(&mut self, to: IpAddr) -> Option<FoundRoute> {
        if self.routes.len() >= MAX_ROUTES {
            self.routes.clear();
        }
        *self.routes.entry(to).or_insert_with(|| {
            let mut header = vec![0; ROUTE_HEADER];
            header[..2].copy_from_slice(&if to.is_ipv6() { [IPV6, 128] } else { [IPV4, 32] });
            let flags = if to.is_ipv6() { 0 } else { NAME_TABLE };
            header[ROUTE_FLAGS..].copy_from_slice(&flags.to_ne_bytes());
            let request = NewAttributes(header).bytes(libc::RTA_DST, &octets(to));
            let route = self.netlink.get(libc::RTM_GETROUTE, &request.0).ok()?;
            let source = Attributes(route.get(ROUTE_HEADER..)?).get(libc::RTA_PREFSRC);
            let source = source.filter(|_| to.is_ipv4() && is_of_further_table(&route));
            Some(FoundRoute {
                kind: route[ROUTE_TYPE],
                detour: source.and_then(|it| array::<4>(it, 0)).map(Ipv4Addr::from),
            })
        })
    }

    fn forwards(&mut self, ipv6: bool) -> bool {
        *self.forwards[usize::from(ipv6)].get_or_insert_with(|| {
            let interfaces = fs::read_dir(if ipv6 { "/proc/sys/net/ipv6/conf" } else { "/proc/sys/net/ipv4/conf" });
            let mut settings = interfaces.into_iter().flatten().flatten().map(|it| it.path().join("forwarding"));
            settings.any(|path| fs::read(path).is_ok_and(|setting| setting != b"0\n"))
        })
    }

    /// `translated` is where NAT has sent it. `None` for a connection of the host to itself.
    pub fn direction(&mut self, key: &CountedKey, translated: Option<IpAddr>) -> Option<FlowDirection> {
        let to = translated.unwrap_or(key.to);
        if self.is_own(key.from) {
            return (!self.is_own(key.to) || !self.is_own(to)).then_some(FlowDirection::Out);
        }
        let is_in = if to.is_unspecified() {
            !self.forwards(to.is_ipv6())
        } else {
            self.is_own(to)
                || to.is_multicast()
                || to == IpAddr::from([255; 4])
                || matches!(self.route_type(to), Some(libc::RTN_LOCAL | libc::RTN_BROADCAST | libc::RTN_ANYCAST))
        };
        Some(if is_in { FlowDirection::In } else { FlowDirection::Forward })
    }

    /// Whether a packet would have gone anywhere if no firewall had been in its way.
    pub fn would_deliver(&mut self, direction: FlowDirection, to: IpAddr) -> bool {
        match direction {
            FlowDirection::In => !to.is_multicast() || self.groups.get_or_insert_with(groups).contains(&to),
            FlowDirection::Out => true,
            FlowDirection::Forward => {
                self.forwards(to.is_ipv6()) && (to.is_unspecified() || self.route_type(to).is_some())
            }
        }
    }
}
