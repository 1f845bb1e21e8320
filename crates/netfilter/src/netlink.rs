//! Requests to the kernel over netlink, and the attributes of its answers.

use std::{io, iter, os::fd::OwnedFd, time::Duration};

use rustix::net::{
    self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType,
    netlink::SocketAddrNetlink,
    sockopt::{Timeout, set_socket_timeout},
};

use crate::{
    bytes::{self, array, malformed, u16_at, u32_at},
    retry::changed,
};

const HEADER: usize = 16;
const ERROR: u16 = libc::NLMSG_ERROR as u16;
const DONE: u16 = libc::NLMSG_DONE as u16;
/// The kernel fills at most 32 KiB at a time, unless one message is larger.
const DATAGRAM_BYTES: usize = 256 * 1024;
/// The kernel answers within the call that asks, so this only guards against an answer that never ends.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct Netlink {
    protocol: Option<Protocol>,
    /// Closed after any failure, because the rest of an answer may still be waiting in it.
    socket: Option<OwnedFd>,
    datagram: Vec<u8>,
}

impl Netlink {
    /// `None` is the routing protocol. The socket is opened by the first request.
    pub fn new(protocol: Option<Protocol>) -> Self {
        Self { protocol, socket: None, datagram: vec![0; DATAGRAM_BYTES] }
    }

    /// The body of the one message that answers a request.
    pub fn get(&mut self, kind: u16, body: &[u8]) -> io::Result<Vec<u8>> {
        self.exchange(kind, false, body, DATAGRAM_BYTES)?.pop().ok_or_else(malformed)
    }

    /// The bodies of a dump's messages. Beyond `max_bytes` the error's kind is `FileTooLarge`.
    pub fn dump(&mut self, kind: u16, body: &[u8], max_bytes: usize) -> io::Result<Vec<Vec<u8>>> {
        self.exchange(kind, true, body, max_bytes)
    }

    fn exchange(&mut self, kind: u16, is_dump: bool, body: &[u8], max_bytes: usize) -> io::Result<Vec<Vec<u8>>> {
        let socket = self.socket.take().map_or_else(|| self.open(), Ok)?;
        let flags = (libc::NLM_F_REQUEST | if is_dump { libc::NLM_F_DUMP } else { 0 }) as u16;
        let length = (HEADER + body.len()) as u32;
        let request = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat();
        net::send(&socket, &request, SendFlags::empty())?;

        let mut bodies = Vec::new();
        let mut received = 0;
        loop {
            let (_, length) = net::recv(&socket, &mut self.datagram[..], RecvFlags::TRUNC)?;
            received += length.max(HEADER);
            if received > max_bytes {
                return Err(io::Error::new(io::ErrorKind::FileTooLarge, format!("it has over {max_bytes} bytes")));
            }
            if unpack(self.datagram.get(..length).ok_or_else(malformed)?, &mut bodies)? || !is_dump {
                self.socket = Some(socket);
                return Ok(bodies);
            }
        }
    }

    fn open(&self) -> io::Result<OwnedFd> {
        let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, self.protocol)?;
        set_socket_timeout(&socket, Timeout::Recv, Some(PATIENCE))?;
        // Once it is connected to the kernel, no process can send to it.
        net::connect(&socket, &SocketAddrNetlink::new(0, 0))?;
        Ok(socket)
    }
}

/// Adds the bodies of a datagram's messages. Returns whether the answer has ended.
fn unpack(mut datagram: &[u8], bodies: &mut Vec<Vec<u8>>) -> io::Result<bool> {
    while !datagram.is_empty() {
        let length = u32_at(datagram, 0).ok_or_else(malformed)? as usize;
        let body = datagram.get(HEADER..length).ok_or_else(malformed)?;
        if u16_at(datagram, 6).is_some_and(|flags| flags & libc::NLM_F_DUMP_INTR as u16 != 0) {
            return Err(changed());
        }
        if let Some(ERROR | DONE) = u16_at(datagram, 4) {
            return match array(body, 0).map_or(0, i32::from_ne_bytes) {
                0.. => Ok(true),
                code => Err(io::Error::from_raw_os_error(code.saturating_neg())),
            };
        }
        bodies.push(body.to_vec());
        datagram = datagram.get(length.next_multiple_of(4)..).unwrap_or_default();
    }
    Ok(false)
}

/// Appends an attribute that holds a C string.
pub fn push_text(request: &mut Vec<u8>, kind: u16, text: &[u8]) {
    request.extend(((4 + text.len() + 1) as u16).to_ne_bytes());
    request.extend(kind.to_ne_bytes());
    request.extend(text);
    request.resize((request.len() + 1).next_multiple_of(4), 0);
}

/// A list of attributes. It ends where one is malformed.
#[derive(Debug, Clone, Copy, Default)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    /// Each attribute's kind and value.
    pub fn iter(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        let mut rest = self.0;
        iter::from_fn(move || {
            let length = usize::from(u16_at(rest, 0)?);
            let attribute = (u16_at(rest, 2)? & libc::NLA_TYPE_MASK as u16, rest.get(4..length)?);
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            Some(attribute)
        })
    }

    pub fn get(self, kind: u16) -> Option<&'a [u8]> {
        self.iter().find_map(|(found, value)| (found == kind).then_some(value))
    }

    /// Empty if it is absent.
    pub fn nested(self, kind: u16) -> Self {
        Self(self.get(kind).unwrap_or_default())
    }

    /// Empty if it is absent.
    pub fn name(self, kind: u16) -> &'a [u8] {
        bytes::until_nul(self.nested(kind).0)
    }

    /// A number in the network's byte order, as nf_tables writes all of them.
    pub fn number(self, kind: u16) -> Option<u32> {
        array(self.get(kind)?, 0).map(u32::from_be_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(kind: u16, flags: u16, body: &[u8]) -> Vec<u8> {
        let length = (HEADER + body.len()) as u32;
        [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat()
    }

    #[test]
    fn a_dump_that_is_cut_interrupted_or_refused_is_an_error() {
        let kind = |datagram: &[u8]| unpack(datagram, &mut Vec::new()).unwrap_err().kind();
        let whole = message(100, 0, &[1; 8]);
        assert!((1..whole.len()).all(|end| kind(&whole[..end]) == io::ErrorKind::InvalidData));
        assert_eq!(kind(&[0; HEADER]), io::ErrorKind::InvalidData);
        assert_eq!(kind(&message(DONE, libc::NLM_F_DUMP_INTR as u16, &[0; 4])), io::ErrorKind::Interrupted);
        assert_eq!(kind(&message(DONE, 0, &(-libc::EPERM).to_ne_bytes())), io::ErrorKind::PermissionDenied);
    }

    #[test]
    fn attributes_end_at_one_that_is_too_short_or_too_long() {
        let mut list = Vec::new();
        push_text(&mut list, 7, b"eth0");
        for length in [0u16, 3, 200] {
            let list = [&list[..], &length.to_ne_bytes(), &[1; 6]].concat();
            assert_eq!(Attributes(&list).iter().collect::<Vec<_>>(), [(7, &b"eth0\0"[..])]);
        }
    }
}
