//! Fetches the tables of iptables-legacy.

mod entries;
mod sockopt;

use std::{
    fs, io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::{
    io::Errno,
    net::{
        AddressFamily, SocketFlags, SocketType, socket_with,
        sockopt::{socket_domain, socket_type},
    },
};
use sockopt::SocketOption;
use strum::VariantArray;

use crate::{
    FirewallBackend,
    bytes::{malformed, u32_at},
    retry::{changed, retried},
    ruleset::{Hook, KernelTable},
};

const TABLES: [&str; 4] = ["filter", "mangle", "nat", "raw"];
/// One of Felix's rules takes about 700 bytes, so some 190,000 fit. With more in a table, the reading fails.
const MAX_TABLE_BYTES: usize = 128 * 1024 * 1024;

/// `struct ipt_getinfo`: a name, a bit for each hook, where each hook's chain starts and ends, a count and a size.
const INFO_BYTES: usize = 84;
const NAME_BYTES: usize = 32;
const INFO_STARTS: usize = 36;
const INFO_SIZE: usize = 80;
/// In `struct ipt_get_entries`, after a name and a size.
const ENTRIES: usize = (NAME_BYTES + 4).next_multiple_of(align_of::<u64>());

/// Unbound UDP sockets. The kernel shows legacy iptables only through an IP socket, but it checks the capability of
/// the process that asks. So one process can open these, and lend them to another that may open none.
#[derive(Debug)]
pub struct Sockets {
    ipv4: OwnedFd,
    /// `None` on a kernel without IPv6.
    ipv6: Option<OwnedFd>,
}

impl Sockets {
    /// It needs no capability.
    pub fn open() -> io::Result<Self> {
        let open = |family| socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
        let ipv6 = match open(AddressFamily::INET6) {
            Err(Errno::AFNOSUPPORT) => None,
            opened => Some(opened?),
        };
        Ok(Self { ipv4: open(AddressFamily::INET)?, ipv6 })
    }

    /// One or two descriptors, to pass to another process.
    pub fn lend(&self) -> Vec<BorrowedFd<'_>> {
        [Some(&self.ipv4), self.ipv6.as_ref()].into_iter().flatten().map(AsFd::as_fd).collect()
    }

    /// From what another process lent. It refuses any other kind of descriptor.
    pub fn from_lent(descriptors: Vec<OwnedFd>) -> io::Result<Self> {
        let is = |socket: &OwnedFd, family| {
            socket_domain(socket) == Ok(family) && socket_type(socket) == Ok(SocketType::DGRAM)
        };
        let mut descriptors = descriptors.into_iter();
        match (descriptors.next(), descriptors.next(), descriptors.next()) {
            (Some(ipv4), ipv6, None)
                if is(&ipv4, AddressFamily::INET) && ipv6.iter().all(|ipv6| is(ipv6, AddressFamily::INET6)) =>
            {
                Ok(Self { ipv4, ipv6 })
            }
            _ => Err(io::Error::new(io::ErrorKind::InvalidInput, "a UDP socket must be lent for each IP version")),
        }
    }
}

pub fn tables(sockets: &Sockets) -> io::Result<Vec<KernelTable>> {
    let mut tables = Vec::new();
    for (socket, ipv6) in sockets.lend().into_iter().zip([false, true]) {
        // Asking for any other table would create it.
        let list = format!("/proc/thread-self/net/ip{}_tables_names", if ipv6 { "6" } else { "" });
        let names = match fs::read_to_string(list) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            names => names?,
        };
        for name in TABLES.into_iter().filter(|name| names.lines().any(|line| line == *name)) {
            tables.push(retried(|| table(socket, ipv6, name))?);
        }
    }
    Ok(tables)
}

fn table(socket: BorrowedFd<'_>, ipv6: bool, name: &str) -> io::Result<KernelTable> {
    let ask = |query, mut question: Vec<u8>, length| {
        question.resize(length, 0);
        match sockopt::get(socket, ipv6, query, &mut question) {
            // The table no longer has the size that was asked for.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(changed()),
            outcome => outcome.map(|()| question),
        }
    };
    let info = ask(SocketOption::Info, name.into(), INFO_BYTES)?;
    let number = |at| u32_at(&info, at).ok_or_else(malformed);
    let size = number(INFO_SIZE)?;
    if size as usize > MAX_TABLE_BYTES {
        return Err(io::Error::other(format!("the table {name} has over {MAX_TABLE_BYTES} bytes")));
    }
    let mut question = Vec::from(name);
    question.resize(NAME_BYTES, 0);
    question.extend(size.to_ne_bytes());
    let answer = ask(SocketOption::Entries, question, ENTRIES + size as usize)?;
    // Another table of the same size may have its chains elsewhere.
    if ask(SocketOption::Info, name.into(), INFO_BYTES)? != info {
        return Err(changed());
    }

    let mut starts = Vec::new();
    for (index, hook) in Hook::VARIANTS.iter().copied().enumerate() {
        if number(NAME_BYTES)? & (1 << index) != 0 {
            starts.push((number(INFO_STARTS + 4 * index)? as usize, hook));
        }
    }
    let chains = entries::parse(&answer[ENTRIES..], &starts, ipv6, name == "nat").ok_or_else(malformed)?;
    Ok(KernelTable { backend: Some(FirewallBackend::Legacy), ipv6, name: name.to_owned(), chains })
}
