//! How to ask `serval-agent netfilter` for a reading of the firewall, or for its counts of connections.
//!
//! A request is one byte, and its answer ends with the connection. [`REQUEST`] has the UDP sockets that legacy iptables is
//! read through attached, and gets a [`ReadingOrError`] in JSON. [`COUNTS_REQUEST`] gets an encoded [`CountsOrError`].
//! The requests about open connections are in `sweeping`.

use std::{
    fs::File,
    io::{ErrorKind, IoSlice},
    mem::MaybeUninit,
    os::fd::AsRawFd,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serval_flows::KernelCounts;
use serval_netfilter::{FirewallReading, Sockets};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::UnixStream,
    time::timeout,
};

use crate::files::{RuntimeFile, StateDir};

/// The version of the exchange.
pub const REQUEST: u8 = 1;
pub const COUNTS_REQUEST: u8 = b'c';
/// One for each IP version.
pub const MAX_LENT: usize = 2;
pub const DEADLINE: Duration = Duration::from_secs(5);
/// Above the largest reading, which has about 2.5 MiB, and above the largest counts.
const MAX_ANSWER_BYTES: u64 = 8 * 1024 * 1024;

pub type ReadingOrError = Result<FirewallReading, String>;
pub type CountsOrError = Result<KernelCounts, String>;

/// The socket's path in the open runtime folder. It fits a socket's address, however long the folder's own path is.
pub fn socket_in(folder: &File) -> PathBuf {
    format!("/proc/self/fd/{}/{}", folder.as_raw_fd(), RuntimeFile::NetfilterSocket.name()).into()
}

/// `None` if no `serval-agent netfilter` was started in this boot. An error says whether it is down, late or failed.
pub async fn ask(state: &StateDir) -> Result<Option<FirewallReading>> {
    over_socket(state, exchange).await
}

/// What the kernel has counted since the last call, up to this moment. Each count is given out once.
pub async fn take_counts(state: &StateDir) -> Result<KernelCounts> {
    let counts = over_socket(state, async |mut stream| {
        stream.write_u8(COUNTS_REQUEST).await?;
        let answer = read_answer(stream).await?;
        serval_flows::decode::<CountsOrError>(&answer).context("restart it, since its answer cannot be read")
    });
    counts.await?.context("serval-netfilter, which counts connections, is not running")?.map_err(|error| anyhow!(error))
}

async fn over_socket<T, F>(state: &StateDir, exchange: impl FnOnce(UnixStream) -> F) -> Result<Option<T>>
where
    F: Future<Output = Result<T>>,
{
    let connect = async {
        let folder = File::open(&state.runtime)?;
        UnixStream::connect(socket_in(&folder)).await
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

async fn exchange(stream: UnixStream) -> Result<FirewallReading> {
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

    serde_json::from_slice::<ReadingOrError>(&read_answer(stream).await?)
        .context("its answer is malformed")?
        .map_err(|error| anyhow!(error))
}

async fn read_answer(stream: UnixStream) -> Result<Vec<u8>> {
    let mut answer = Vec::new();
    stream.take(MAX_ANSWER_BYTES).read_to_end(&mut answer).await?;
    ensure!(!answer.is_empty(), "it closed the connection without an answer");
    Ok(answer)
}

#[cfg(test)]
mod tests {
    use tokio::net::UnixListener;

    use super::*;
    use crate::settings::HostSettings;

    #[tokio::test]
    async fn the_outcome_says_whether_it_is_absent_down_late_or_failed() {
        let dir = tempfile::TempDir::new().unwrap();
        // Longer than a socket's address can be.
        let folder = dir.path().join("long".repeat(30));
        let state = StateDir::at(&HostSettings::within(&folder)).unwrap();
        let outcome = async || ask(&state).await.map_err(|error| format!("{error:#}"));
        assert_eq!(outcome().await, Ok(None));

        let folder = File::open(state.open_runtime().unwrap()).unwrap();
        let listener = UnixListener::bind(socket_in(&folder)).unwrap();
        let answered = async |answer: ReadingOrError| {
            let server = async {
                let (mut stream, _) = listener.accept().await.unwrap();
                assert_eq!(stream.read_u8().await.unwrap(), REQUEST);
                stream.write_all(&serde_json::to_vec(&answer).unwrap()).await.unwrap();
            };
            tokio::join!(outcome(), server).0
        };
        assert_eq!(answered(Ok(FirewallReading::default())).await, Ok(Some(FirewallReading::default())));
        assert_eq!(answered(Err("why".into())).await.unwrap_err(), "serval-netfilter failed: why");
        assert_eq!(outcome().await.unwrap_err(), "serval-netfilter does not answer within 5s");
        drop(listener);
        assert!(outcome().await.unwrap_err().starts_with("serval-netfilter is down"));
    }
}
