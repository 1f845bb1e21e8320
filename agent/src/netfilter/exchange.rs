//! What the client and the server agree on.
//!
//! A request is the byte [`REQUEST`], with the UDP sockets that legacy iptables is read through attached. The answer is
//! an [`ReadingOrError`] in JSON, and ends with the connection.

use std::{fs::File, os::fd::AsRawFd, path::PathBuf};

use serval_netfilter::Reading;

use crate::files::RuntimeFile;

/// The version of the exchange.
pub const REQUEST: u8 = 1;
/// One for each IP version.
pub const MAX_LENT: usize = 2;

pub type ReadingOrError = Result<Reading, String>;

/// The socket's path in the open runtime folder. It fits a socket's address, however long the folder's own path is.
pub fn socket_in(folder: &File) -> PathBuf {
    format!("/proc/self/fd/{}/{}", folder.as_raw_fd(), RuntimeFile::NetfilterSocket.name()).into()
}
