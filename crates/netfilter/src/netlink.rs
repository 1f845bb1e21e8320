//! Requests to the kernel over netlink, and the attributes of its answers.

use std::{io, iter, ops::ControlFlow, os::fd::OwnedFd, time::Duration};

use rustix::net::{
    self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType,
    netlink::SocketAddrNetlink,
    sockopt::{
        Timeout, set_socket_send_buffer_size, set_socket_send_buffer_size_force, set_socket_timeout, socket_error,
    },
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
/// The answers to so many requests fit into a socket of the default size.
const ASKED_AT_ONCE: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Expected {
    OneMessage,
    /// Messages up to an end, which are void if the kernel says that their subject has changed meanwhile.
    Snapshot,
    /// Messages up to an end.
    Walk,
    /// An acknowledgement, or the first of any number of errors.
    Outcome,
}

#[derive(Debug, PartialEq)]
enum Progress {
    Unfinished,
    Ended,
    Abandoned,
}

#[derive(Debug)]
pub struct Netlink {
    protocol: Option<Protocol>,
    /// Closed whenever the rest of an answer may still be waiting in it.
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
        let mut answer = None;
        self.exchange(&message(kind, 0, body), Expected::OneMessage, |body| {
            answer = Some(body.to_vec());
            ControlFlow::Continue(())
        })?;
        answer.ok_or_else(malformed)
    }

    /// The bodies of a dump's messages. Beyond `max_bytes` the error's kind is `FileTooLarge`.
    pub fn dump(&mut self, kind: u16, body: &[u8], max_bytes: usize) -> io::Result<Vec<Vec<u8>>> {
        let mut bodies = Vec::new();
        let mut received = 0;
        self.exchange(&message(kind, libc::NLM_F_DUMP, body), Expected::Snapshot, |body| {
            received += HEADER + body.len();
            bodies.push(body.to_vec());
            if received > max_bytes { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        if received > max_bytes {
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, format!("it has over {max_bytes} bytes")));
        }
        Ok(bodies)
    }

    /// Shows `each` the bodies of a dump as they come, until it breaks. What changes meanwhile may be missed or repeated.
    pub fn visit(&mut self, kind: u16, body: &[u8], each: impl FnMut(&[u8]) -> ControlFlow<()>) -> io::Result<()> {
        self.exchange(&message(kind, libc::NLM_F_DUMP, body), Expected::Walk, each)
    }

    /// Sends several [`message`]s at once, of which only the last that does anything asks to be acknowledged.
    pub fn apply(&mut self, messages: &[u8]) -> io::Result<()> {
        let socket = self.socket.take().map_or_else(|| self.open(), Ok)?;
        // Only the machine's own root may pass the system's limit, which is usually enough.
        set_socket_send_buffer_size_force(&socket, messages.len())
            .or_else(|_| set_socket_send_buffer_size(&socket, messages.len()))?;
        self.socket = Some(socket);
        self.exchange(messages, Expected::Outcome, |_| ControlFlow::Continue(()))
    }

    /// Makes a request of each body, many at a time, and returns the answer to each. That to a change is empty.
    pub fn ask_each(&mut self, kind: u16, bodies: &[Vec<u8>]) -> io::Result<Vec<io::Result<Vec<u8>>>> {
        let mut answers = Vec::from_iter(bodies.iter().map(|_| Ok(Vec::new())));
        for (bodies, answers) in bodies.chunks(ASKED_AT_ONCE).zip(answers.chunks_mut(ASKED_AT_ONCE)) {
            let socket = self.socket.take().map_or_else(|| self.open(), Ok)?;
            let mut requests = Vec::new();
            for (number, body) in (0u32..).zip(bodies) {
                let mut request = message(kind, 0, body);
                request[8..12].copy_from_slice(&number.to_ne_bytes());
                requests.extend(request);
            }
            // Its acknowledgement is the only one, and comes after all answers.
            requests.extend(message(libc::NLMSG_NOOP as u16, libc::NLM_F_ACK, &[]));
            net::send(&socket, &requests, SendFlags::empty())?;
            loop {
                let (length, _) = net::recv(&socket, &mut self.datagram[..], RecvFlags::empty())?;
                let (datagram, mut body) = (&self.datagram[..length], Vec::new());
                let progress = unpack(datagram, Expected::OneMessage, &mut |found| {
                    body = found.to_vec();
                    ControlFlow::Break(())
                });
                if matches!(progress, Ok(Progress::Ended)) {
                    break;
                }
                let answer = u32_at(datagram, 8).and_then(|number| answers.get_mut(number as usize));
                *answer.ok_or_else(malformed)? = progress.map(|_| body);
            }
            self.socket = Some(socket);
        }
        Ok(answers)
    }

    fn exchange(
        &mut self,
        request: &[u8],
        expected: Expected,
        mut each: impl FnMut(&[u8]) -> ControlFlow<()>,
    ) -> io::Result<()> {
        let socket = self.socket.take().map_or_else(|| self.open(), Ok)?;
        net::send(&socket, request, SendFlags::empty())?;
        if expected == Expected::Outcome {
            // Many errors overflow the socket, which would report that in place of their cause.
            let _overflow = socket_error(&socket)?;
        }
        loop {
            let (_, length) = net::recv(&socket, &mut self.datagram[..], RecvFlags::TRUNC)?;
            let datagram = self.datagram.get(..length).filter(|bytes| !bytes.is_empty()).ok_or_else(malformed)?;
            let progress = unpack(datagram, expected, &mut each);
            if expected == Expected::OneMessage || matches!(progress, Ok(Progress::Ended)) {
                self.socket = Some(socket);
                return progress.map(drop);
            }
            if progress? == Progress::Abandoned {
                return Ok(());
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

/// A request, with `flags` beside `NLM_F_REQUEST`.
pub fn message(kind: u16, flags: i32, body: &[u8]) -> Vec<u8> {
    let length = (HEADER + body.len()) as u32;
    let flags = (libc::NLM_F_REQUEST | flags) as u16;
    [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat()
}

/// Shows `each` the bodies of a datagram's messages.
fn unpack(
    mut datagram: &[u8],
    expected: Expected,
    each: &mut impl FnMut(&[u8]) -> ControlFlow<()>,
) -> io::Result<Progress> {
    while !datagram.is_empty() {
        let length = u32_at(datagram, 0).ok_or_else(malformed)? as usize;
        let body = datagram.get(HEADER..length).ok_or_else(malformed)?;
        let is_interrupted = u16_at(datagram, 6).is_some_and(|flags| flags & libc::NLM_F_DUMP_INTR as u16 != 0);
        if is_interrupted && expected != Expected::Walk {
            return Err(changed());
        }
        if let Some(ERROR | DONE) = u16_at(datagram, 4) {
            return match array(body, 0).map_or(0, i32::from_ne_bytes) {
                0.. => Ok(Progress::Ended),
                code => Err(io::Error::from_raw_os_error(code.saturating_neg())),
            };
        }
        if each(body).is_break() {
            return Ok(Progress::Abandoned);
        }
        datagram = datagram.get(length.next_multiple_of(4)..).unwrap_or_default();
    }
    Ok(Progress::Unfinished)
}

/// A list of attributes that is being written. Its numbers are in the network's byte order, as nf_tables takes them.
#[derive(Debug, Clone, Default)]
pub struct NewAttributes(pub Vec<u8>);

impl NewAttributes {
    pub fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        self.0.extend(((4 + value.len()) as u16).to_ne_bytes());
        self.0.extend(kind.to_ne_bytes());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub fn text(self, kind: u16, text: impl AsRef<[u8]>) -> Self {
        self.bytes(kind, &[text.as_ref(), &[0]].concat())
    }

    pub fn number(self, kind: u16, number: u32) -> Self {
        self.bytes(kind, &number.to_be_bytes())
    }

    pub fn long(self, kind: u16, number: u64) -> Self {
        self.bytes(kind, &number.to_be_bytes())
    }

    pub fn nested(self, kind: u16, inner: Self) -> Self {
        self.bytes(kind | libc::NLA_F_NESTED as u16, &inner.0)
    }
}

pub fn attributes() -> NewAttributes {
    NewAttributes::default()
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

    pub fn long(self, kind: u16) -> Option<u64> {
        array(self.get(kind)?, 0).map(u64::from_be_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dump_that_is_cut_interrupted_or_refused_is_an_error() {
        let kind = |datagram: &[u8]| {
            unpack(datagram, Expected::Snapshot, &mut |_| ControlFlow::Continue(())).unwrap_err().kind()
        };
        let whole = message(100, 0, &[1; 8]);
        assert!((1..whole.len()).all(|end| kind(&whole[..end]) == io::ErrorKind::InvalidData));
        assert_eq!(kind(&[0; HEADER]), io::ErrorKind::InvalidData);
        assert_eq!(kind(&message(DONE, libc::NLM_F_DUMP_INTR, &[0; 4])), io::ErrorKind::Interrupted);
        assert_eq!(kind(&message(DONE, 0, &(-libc::EPERM).to_ne_bytes())), io::ErrorKind::PermissionDenied);
    }

    #[test]
    fn many_refused_messages_give_the_cause() {
        let unknown = message(u16::MAX, 0, &[0; 4]).repeat(3000);
        assert_eq!(Netlink::new(None).apply(&unknown).unwrap_err().raw_os_error(), Some(libc::EOPNOTSUPP));
    }

    #[test]
    fn attributes_end_at_one_that_is_too_short_or_too_long() {
        let list = attributes().text(7, "eth0").0;
        for length in [0u16, 3, 200] {
            let list = [&list[..], &length.to_ne_bytes(), &[1; 6]].concat();
            assert_eq!(Attributes(&list).iter().collect::<Vec<_>>(), [(7, &b"eth0\0"[..])]);
        }
    }
}
