//! The host's interfaces, and which of them are ports of a bridge or a bond.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    ops::ControlFlow,
};

use serde::{Deserialize, Serialize};

use crate::{
    bytes::{malformed, text, u32_at},
    netlink::{Attributes, Netlink},
    retry::retried,
};

/// The size of `struct ifinfomsg`.
const HEADER: usize = 16;
/// An interface takes about 1.5 KiB, so some 40,000 fit. With more, [`links`] fails.
const MAX_BYTES: usize = 64 * 1024 * 1024;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NetworkLink {
    pub name: String,
    /// Whether it has been set up, with or without a carrier.
    pub is_up: bool,
    /// The bridge or bond whose port it is, and on which the firewall sees its packets arrive. Never a VRF.
    pub master: Option<String>,
}

/// The interfaces of this thread's network namespace, by name. It needs no capability.
pub fn links() -> io::Result<Vec<NetworkLink>> {
    let mut netlink = Netlink::new(None);
    let messages = retried(|| netlink.dump(libc::RTM_GETLINK, &[0; HEADER], MAX_BYTES))?;
    parse(&messages).ok_or_else(malformed)
}

/// The names of the VRFs.
pub fn vrfs(netlink: &mut Netlink) -> io::Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    netlink.visit(libc::RTM_GETLINK, &[0; HEADER], |message| {
        let attributes = Attributes(message.get(HEADER..).unwrap_or_default());
        names.extend(is_vrf(attributes).then(|| text(attributes.name(libc::IFLA_IFNAME))));
        ControlFlow::Continue(())
    })?;
    Ok(names)
}

fn is_vrf(link: Attributes) -> bool {
    link.nested(libc::IFLA_LINKINFO).name(libc::IFLA_INFO_KIND) == b"vrf"
}

fn parse(messages: &[Vec<u8>]) -> Option<Vec<NetworkLink>> {
    let mut masters = HashMap::new();
    for message in messages {
        let attributes = Attributes(message.get(HEADER..)?);
        if !is_vrf(attributes) {
            masters.insert(u32_at(message, 4)?, attributes.name(libc::IFLA_IFNAME));
        }
    }
    let mut links = Vec::new();
    for message in messages {
        let attributes = Attributes(message.get(HEADER..)?);
        let master = attributes.get(libc::IFLA_MASTER).and_then(|index| masters.get(&u32_at(index, 0)?));
        links.push(NetworkLink {
            name: text(attributes.name(libc::IFLA_IFNAME)),
            is_up: u32_at(message, 8)? & libc::IFF_UP as u32 != 0,
            master: master.map(|name| text(name)),
        });
    }
    links.sort_by(|a, b| a.name.cmp(&b.name));
    Some(links)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::netlink::{NewAttributes, attributes};

    fn link(index: u32, name: &str, kind: &str, master: u32) -> Vec<u8> {
        NewAttributes([&[0; 4][..], &index.to_ne_bytes(), &[0; 8]].concat())
            .text(libc::IFLA_IFNAME, name)
            .nested(libc::IFLA_LINKINFO, attributes().text(libc::IFLA_INFO_KIND, kind))
            .bytes(libc::IFLA_MASTER, &master.to_ne_bytes())
            .0
    }

    #[test]
    fn a_bond_is_a_master_and_a_vrf_is_not() {
        let links = parse(&[link(1, "bond0", "bond", 3), link(2, "eth0", "", 1), link(3, "red", "vrf", 0)]).unwrap();
        let masters: Vec<_> = links.iter().map(|link| link.master.as_deref()).collect();
        assert_eq!(masters, [None, Some("bond0"), None]);
    }
}
