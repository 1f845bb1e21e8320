//! How to have `serval-agent netfilter` list the host's connections, and end some. Every call blocks.
//!
//! The request's byte is followed by one *frame*, which is a length and an encoded value. Each frame of the answer is a `Result`.

use std::{
    fs::{self, File},
    io::{Read, Write},
    ops::ControlFlow,
    os::unix::{fs::MetadataExt, net::UnixStream},
};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Serialize, de::DeserializeOwned};
use serval_flows::{ConnectionFilter, EndOrder, EndOutcome, LiveConnection};

use super::exchange::{DEADLINE, socket_in};
use crate::files::{RuntimeFile, StateDir};

/// It has a [`ConnectionFilter`], and gets lists of [`LiveConnection`]s up to an empty one.
pub(super) const LIST_REQUEST: u8 = b'l';
/// It has a list of [`EndOrder`]s, and gets an [`EndOutcome`].
pub(super) const END_REQUEST: u8 = b'e';
pub const CONNECTIONS_PER_FRAME: usize = 1024;
/// Above that many of the largest kind.
const MAX_FRAME_BYTES: u32 = 256 * 1024;

pub(super) fn write_frame(mut stream: &UnixStream, value: &impl Serialize) -> Result<()> {
    let encoded = serval_flows::encode(value);
    Ok(stream.write_all(&[&(encoded.len() as u32).to_be_bytes()[..], &encoded].concat())?)
}

pub(super) fn read_frame<T: DeserializeOwned>(mut stream: &UnixStream) -> Result<T> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let length = u32::from_be_bytes(length);
    ensure!(
        length <= MAX_FRAME_BYTES,
        "a frame is over {MAX_FRAME_BYTES} bytes: restart serval-netfilter and serval-agent"
    );
    let mut encoded = vec![0; length as usize];
    stream.read_exact(&mut encoded)?;
    Ok(serval_flows::decode(&encoded)?)
}

/// Either side gives up on the other after this long without progress.
pub(super) fn set_deadlines(stream: &UnixStream) -> Result<()> {
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(DEADLINE))?;
    Ok(stream.set_write_timeout(Some(DEADLINE))?)
}

fn ask(state: &StateDir, request: u8, subject: &impl Serialize) -> Result<UnixStream> {
    let folder = File::open(&state.runtime)?;
    let mut stream = UnixStream::connect(socket_in(&folder)).context("serval-netfilter is down")?;
    set_deadlines(&stream)?;
    stream.write_all(&[request]).map_err(Into::into).and_then(|()| write_frame(&stream, subject)).context(FAILED)?;
    Ok(stream)
}

const FAILED: &str = "serval-netfilter failed";

fn answer<T: DeserializeOwned>(stream: &UnixStream) -> Result<T> {
    read_frame::<Result<T, String>>(stream).and_then(|answer| answer.map_err(|error| anyhow!(error))).context(FAILED)
}

/// Shows `each` the connections as they come, until it breaks.
pub fn list(
    state: &StateDir,
    filter: &ConnectionFilter,
    mut each: impl FnMut(LiveConnection) -> ControlFlow<()>,
) -> Result<ControlFlow<()>> {
    let stream = ask(state, LIST_REQUEST, filter)?;
    loop {
        let connections: Vec<LiveConnection> = answer(&stream)?;
        let is_last = connections.is_empty();
        let progress = connections.into_iter().try_for_each(&mut each);
        if is_last || progress.is_break() {
            return Ok(progress);
        }
    }
}

/// It takes up to [`CONNECTIONS_PER_FRAME`] orders.
pub fn end(state: &StateDir, orders: &[EndOrder]) -> Result<EndOutcome> {
    answer(&ask(state, END_REQUEST, &orders)?)
}

/// It differs for each start of `serval-agent netfilter`.
pub fn instance(state: &StateDir) -> Option<(u64, i64)> {
    let socket = fs::metadata(state.runtime_path(RuntimeFile::NetfilterSocket)).ok()?;
    Some((socket.ino(), socket.mtime_nsec()))
}
