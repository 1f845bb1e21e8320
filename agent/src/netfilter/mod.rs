//! The kernel's firewall, for an agent that has no right to read it. `serval-agent netfilter` has, and answers on a socket.
//!
//! A request is the byte [`REQUEST`], with the UDP sockets that legacy iptables is read through attached. The answer is
//! an [`Answer`] in JSON, and ends with the connection.

mod client;
mod ip_sets;
mod saved;
mod server;

use std::{
    fs::File,
    os::fd::AsRawFd,
    path::PathBuf,
    sync::{LazyLock, Mutex, PoisonError},
};

use anyhow::{Context, Result, ensure};
pub use client::ask;
pub use ip_sets::FILE as IP_SETS;
use rustix::thread::CapabilitySet;
pub use saved::remove_felixs_lines;
use serval_netfilter::{Reader, Reading, Sockets};
pub use server::serve;
use tokio::task::spawn_blocking;

/// In the runtime folder. It outlives the process, to say that one was started in this boot.
const SOCKET: &str = "netfilter.sock";
/// The version of the exchange.
const REQUEST: u8 = 1;
/// One for each IP version.
const MAX_LENT: usize = 2;

type Answer = Result<Reading, String>;

/// Reads the firewall in this process.
pub async fn read_directly() -> Result<Reading> {
    ensure_capability()?;
    read(Sockets::open().context("cannot open a UDP socket")?).await
}

fn ensure_capability() -> Result<()> {
    let capabilities = rustix::thread::capabilities(None)?.effective;
    ensure!(capabilities.contains(CapabilitySet::NET_ADMIN), "only root, with CAP_NET_ADMIN, can read the firewall");
    Ok(())
}

/// One reading at a time. The sockets are closed when it ends.
async fn read(sockets: Sockets) -> Result<Reading> {
    static READER: LazyLock<Mutex<Reader>> = LazyLock::new(Mutex::default);
    let reading = spawn_blocking(move || READER.lock().unwrap_or_else(PoisonError::into_inner).read(&sockets));
    reading.await?.context("cannot read the firewall")
}

/// A path to a file in an open folder. It fits a socket's address, however long the folder's own path is.
fn short_path(folder: &File, name: &str) -> PathBuf {
    format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()).into()
}
