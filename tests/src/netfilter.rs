//! A client of `serval-agent netfilter`, which can also send what the agent never would.

use std::{
    fs,
    io::{IoSlice, Read, Write},
    mem::MaybeUninit,
    os::{fd::BorrowedFd, unix::net::UnixStream},
    path::{Path, PathBuf},
};

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serval_flows::{EndOrder, EndOutcome, KernelCounts};
use serval_netfilter::{FirewallReading, Sockets};

/// The socket of the one host whose `--runtime-dir` this is.
pub fn socket(runtime: &Path) -> PathBuf {
    let mut sockets = fs::read_dir(runtime).unwrap().map(|folder| folder.unwrap().path().join("netfilter.sock"));
    sockets.find(|socket| socket.exists()).unwrap()
}

/// It lends sockets of this thread's network.
pub fn ask(socket: &Path) -> Result<FirewallReading, String> {
    ask_with(socket, 1, &Sockets::open().unwrap().lend())
}

/// `lent` has at most 100 descriptors.
pub fn ask_with(socket: &Path, version: u8, lent: &[BorrowedFd]) -> Result<FirewallReading, String> {
    let stream = UnixStream::connect(socket).unwrap();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(100))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(lent)));
    sendmsg(&stream, &[IoSlice::new(&[version])], &mut control, SendFlags::empty()).unwrap();
    answer(stream)
}

pub fn answer(mut stream: UnixStream) -> Result<FirewallReading, String> {
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    serde_json::from_str(&answer).unwrap()
}

/// Asks for the counts of connections, whose answer comes on the stream.
pub fn request_counts(socket: &Path) -> UnixStream {
    let mut stream = UnixStream::connect(socket).unwrap();
    stream.write_all(b"c").unwrap();
    stream
}

/// `frame` follows the byte that asks to end connections.
pub fn end_with(socket: &Path, frame: &[u8]) -> Result<EndOutcome, String> {
    let mut stream = UnixStream::connect(socket).unwrap();
    stream.write_all(&[b"e", frame].concat()).unwrap();
    let mut answer = Vec::new();
    stream.read_to_end(&mut answer).unwrap();
    serval_flows::decode(&answer[4..]).unwrap()
}

pub fn end_connections(socket: &Path, orders: &[EndOrder]) -> Result<EndOutcome, String> {
    let encoded = serval_flows::encode(&orders);
    end_with(socket, &[&(encoded.len() as u32).to_be_bytes()[..], &encoded].concat())
}

pub fn take_counts(socket: &Path) -> Result<KernelCounts, String> {
    let mut answer = Vec::new();
    request_counts(socket).read_to_end(&mut answer).unwrap();
    serval_flows::decode(&answer).unwrap()
}
