//! The table that bars ended connections.
//!
//! The kernel picks an ended connection up again from whichever end speaks first, and a server's packet would then pass as the
//! first of an outgoing connection. The table drops only such packets. Whatever opens a connection the right way round is left
//! to policy, and so are the later packets of that one. So nothing has to be undone when policy allows it again.
//!
//! Each rule names its IP version and its protocol, so that nft can load a saved copy.

use std::{collections::BTreeMap, io, ops::ControlFlow, time::Duration};

use serval_calico::Protocol;
use serval_flows::LiveConnection;

use crate::{
    bytes::octets,
    netlink::{Netlink, NewAttributes, attributes},
    nft::{BARRING_TABLE_PREFIX, GET_ELEMENTS, message::open},
    writing::{
        self, BaseChain, ELEMENTS, NewChain, NewSet, TableChange, about, commit, datatype,
        rule::{ACK, ConnectionState, PacketField, RST, SYN, of_version, rule},
    },
};

const NEW_ELEMENTS: u16 = 0xa0c;
const DELETE_ELEMENTS: u16 = 0xa0e;
/// Its elements expire. Without the flag for sets that packets write, Linux 4.18 lets a rule both look one up and renew it.
const SET_FLAGS: u32 = 0x10;
/// A list of attributes has at most 64 KiB.
const ELEMENTS_PER_MESSAGE: usize = 512;
/// After NAT has changed a packet's destination, and before the filter tables.
const AFTER_DNAT: i32 = -99;
const SCTP_INIT: u8 = 1;

/// Of each set. It is the default size of the kernel's own table on a large machine.
const CAPACITY: u32 = 262_144;
/// For so long the kernel would have tracked an idle connection of TCP.
const STREAM_LIFETIME: Duration = Duration::from_hours(5 * 24);
/// The same for UDP, from its last packet, and for a connection of TCP that is opening or has closed.
const BRIEF_LIFETIME: Duration = Duration::from_mins(3);
/// A table that nobody tends does nothing after this long.
const LEASE: Duration = Duration::from_mins(1);

/// It has the protocols that the table acts on, until its elements expire.
const LEASE_SET: &str = "lease";
const PROTOCOLS: [Protocol; 3] = [Protocol::TCP, Protocol::SCTP, Protocol::UDP];
const ENDED: &str = "ended";
const REFUSED: &str = "refused";

#[derive(Debug)]
pub struct BarringTable {
    pub name: String,
}

fn set_name(protocol: Protocol, ipv6: bool) -> String {
    format!("{}{}", protocol.to_string().to_lowercase(), if ipv6 { 6 } else { 4 })
}

fn each_set() -> impl Iterator<Item = (Protocol, bool)> {
    PROTOCOLS.into_iter().flat_map(|protocol| [(protocol, false), (protocol, true)])
}

fn sets() -> Vec<NewSet> {
    let set = |name, shape, lifetime| NewSet {
        name,
        flags: SET_FLAGS,
        shape,
        capacity: CAPACITY,
        lifetime,
        collected_every: LEASE,
        state: None,
    };
    let barred = each_set().map(|(protocol, ipv6)| {
        let end = [datatype::address(ipv6), datatype::PORT];
        set(set_name(protocol, ipv6), datatype::joined(&[end, end].concat()), BRIEF_LIFETIME)
    });
    barred.chain([set(LEASE_SET.to_owned(), (datatype::PROTOCOL.0, 1), LEASE)]).collect()
}

fn chains(resets: bool) -> Vec<(String, NewChain)> {
    let tcp = || rule().of_protocol(Protocol::TCP);
    let mut ended = vec![
        rule().when_not_in(LEASE_SET, &[PacketField::PROTOCOL]).done(),
        tcp().has_flags(SYN | ACK, SYN).done(),
        tcp().has_flags(RST, RST).done(),
        rule().of_protocol(Protocol::SCTP).when(PacketField::SCTP_CHUNK, &[SCTP_INIT]).done(),
    ];
    for (protocol, ipv6) in each_set() {
        let (set, [from, to]) = (set_name(protocol, ipv6), PacketField::addresses(ipv6));
        let of_client = [from, PacketField::SOURCE_PORT, to, PacketField::DESTINATION_PORT];
        let of_server = [to, PacketField::DESTINATION_PORT, from, PacketField::SOURCE_PORT];
        let barred = |key: &[PacketField]| of_version(ipv6).of_protocol(protocol).when_in(&set, key);
        match protocol {
            Protocol::UDP => ended.push(barred(&of_server).note(&set, &of_server).drop_packet()),
            _ => ended.extend([of_client, of_server].map(|key| barred(&key).go_to(REFUSED))),
        }
    }
    // An invalid segment may be a stray one of a later connection with the same ports, which a reset would end.
    let reset = resets.then(|| tcp().in_state(&[ConnectionState::New]).reset());
    let refused = reset.into_iter().chain([rule().drop_packet()]).collect();

    let hooks =
        [("input", libc::NF_INET_LOCAL_IN), ("forward", libc::NF_INET_FORWARD), ("output", libc::NF_INET_LOCAL_OUT)];
    let based = hooks.map(|(name, hook)| {
        let base = Some(BaseChain { hook, priority: AFTER_DNAT, is_nat: false });
        let first = rule().in_state(&[ConnectionState::New, ConnectionState::Invalid]).go_to(ENDED);
        (name.to_owned(), NewChain { base, rules: vec![first] })
    });
    let others =
        [(ENDED, ended), (REFUSED, refused)].map(|(name, rules)| (name.to_owned(), NewChain { base: None, rules }));
    based.into_iter().chain(others).collect()
}

fn element(key: &[u8], lifetime: Duration) -> NewAttributes {
    attributes().nested(1, attributes().bytes(1, key)).long(4, lifetime.as_millis() as u64)
}

impl BarringTable {
    pub fn can_bar(protocol: Protocol) -> bool {
        PROTOCOLS.contains(&protocol)
    }

    pub fn create(netlink: &mut Netlink) -> io::Result<Self> {
        let table = Self { name: writing::new_name(BARRING_TABLE_PREFIX) };
        let mut create = |resets| commit(netlink, &writing::definition(&table.name, sets(), chains(resets)));
        create(true).or_else(|_| create(false))?;
        table.renew_lease(netlink).map(|()| table)
    }

    fn addition(&self, set: &str, elements: &[NewAttributes]) -> TableChange {
        let list = elements.iter().fold(attributes(), |list, element| list.nested(1, element.clone()));
        (NEW_ELEMENTS, libc::NLM_F_CREATE, about(&self.name).text(2, set).nested(ELEMENTS, list))
    }

    pub fn renew_lease(&self, netlink: &mut Netlink) -> io::Result<()> {
        let emptying = (DELETE_ELEMENTS, 0, about(&self.name).text(2, LEASE_SET));
        commit(netlink, &[emptying, self.addition(LEASE_SET, &PROTOCOLS.map(|it| element(&[it.0], LEASE)))])
    }

    /// There must be at least one, and all must be of protocols that it [can bar](Self::can_bar).
    pub fn bar(&self, netlink: &mut Netlink, connections: &[&LiveConnection]) -> io::Result<()> {
        let mut by_set = BTreeMap::<_, Vec<_>>::new();
        for LiveConnection { first, masqueraded, is_open, .. } in connections {
            let lifetime = if *is_open && first.protocol != Protocol::UDP { STREAM_LIFETIME } else { BRIEF_LIFETIME };
            // The server answers the address that it saw.
            for client in [Some(first.from), *masqueraded].into_iter().flatten() {
                let mut key = Vec::new();
                for end in [client, first.target()] {
                    key.extend(octets(end.ip()).into_iter().chain(end.port().to_be_bytes()).chain([0, 0]));
                }
                by_set.entry((first.protocol, client.is_ipv6())).or_default().push(element(&key, lifetime));
            }
        }
        let mut parts = Vec::new();
        for ((protocol, ipv6), elements) in by_set {
            parts.extend(elements.chunks(ELEMENTS_PER_MESSAGE).map(|it| self.addition(&set_name(protocol, ipv6), it)));
        }
        commit(netlink, &parts)
    }

    pub fn bars_any(&self, netlink: &mut Netlink) -> io::Result<bool> {
        let mut found = false;
        for (protocol, ipv6) in each_set() {
            netlink.visit(GET_ELEMENTS, &about(&self.name).text(2, set_name(protocol, ipv6)).0, |message| {
                found |= open(message).is_ok_and(|(_, list)| !list.nested(ELEMENTS).0.is_empty());
                if found { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            })?;
        }
        Ok(found)
    }
}
