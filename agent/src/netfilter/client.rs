//! Asks `serval-agent netfilter` for a reading.

use std::{
    fs::File,
    io::{ErrorKind, IoSlice},
    mem::MaybeUninit,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serval_netfilter::{Reading, Sockets};
use tokio::{
    io::{AsyncReadExt, Interest},
    net::UnixStream,
    time::timeout,
};

use super::{Answer, MAX_LENT, REQUEST, SOCKET, short_path};
use crate::state::State;

const DEADLINE: Duration = Duration::from_secs(5);
/// Above the largest reading, which has about 2.5 MiB.
const MAX_ANSWER_BYTES: u64 = 8 * 1024 * 1024;

/// `None` if no `serval-agent netfilter` was started in this boot. An error says whether it is down, late or failed.
pub async fn ask(state: &State) -> Result<Option<Reading>> {
    let connect = async {
        let folder = File::open(state.runtime_folder())?;
        UnixStream::connect(short_path(&folder, SOCKET)).await
    };
    let late = || format!("serval-netfilter does not answer within {DEADLINE:?}");
    let stream = match connect.await {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        // Its queue of connections is full.
        Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(anyhow!(late())),
        stream => stream.context("serval-netfilter is down")?,
    };
    let answer = timeout(DEADLINE, exchange(stream)).await.map_err(|_| anyhow!(late()))?;
    answer.context("serval-netfilter failed").map(Some)
}

async fn exchange(mut stream: UnixStream) -> Result<Reading> {
    let sockets = Sockets::open().context("cannot open a UDP socket to lend")?;
    let send = || {
        let lent = sockets.lend();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_LENT))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&lent));
        Ok(sendmsg(&stream, &[IoSlice::new(&[REQUEST])], &mut control, SendFlags::NOSIGNAL)?)
    };
    stream.async_io(Interest::WRITABLE, send).await?;
    drop(sockets);

    let mut answer = Vec::new();
    (&mut stream).take(MAX_ANSWER_BYTES).read_to_end(&mut answer).await?;
    ensure!(!answer.is_empty(), "it closed the connection without an answer");
    serde_json::from_slice::<Answer>(&answer).context("its answer is malformed")?.map_err(|error| anyhow!(error))
}
