//! The two socket options by which legacy iptables is read. No safe library wraps them, because the caller passes the
//! table's name in the buffer that the kernel then fills.

#![expect(unsafe_code, reason = "getsockopt has no safe wrapper for these options")]

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
};

/// The numbers are the same for IPv4 and IPv6.
#[derive(Clone, Copy)]
pub enum SocketOption {
    /// `IPT_SO_GET_INFO`
    Info = 64,
    /// `IPT_SO_GET_ENTRIES`
    Entries = 65,
}

/// `buffer` holds the question, and then the answer.
pub fn get(socket: BorrowedFd<'_>, ipv6: bool, query: SocketOption, buffer: &mut [u8]) -> io::Result<()> {
    let level = if ipv6 { libc::IPPROTO_IPV6 } else { libc::IPPROTO_IP };
    let mut length = libc::socklen_t::try_from(buffer.len()).map_err(io::Error::other)?;
    // SAFETY: The socket is open while it is borrowed. `buffer` is valid for reads and writes of `length` bytes, and any
    // bytes are valid in it. For these two options the kernel follows no pointer in the buffer, keeps none to it, and
    // fails unless `length` is exactly the size of its answer.
    let status =
        unsafe { libc::getsockopt(socket.as_raw_fd(), level, query as _, buffer.as_mut_ptr().cast(), &raw mut length) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
