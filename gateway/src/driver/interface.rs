//! What every driver does.

use std::{
    io,
    ops::Range,
    os::fd::{BorrowedFd, OwnedFd},
    time::Duration,
};

use rustix::{
    io::Errno,
    net::{SendFlags, send},
};
use tokio::io::{Interest, unix::AsyncFd};

/// So many operations fit the ring's queue, which only its own thread can empty.
pub const CALLS_FROM_ELSEWHERE: usize = 64;

/// The caller's name for a socket: a small index, which it may use again after [`Driver::detach`].
pub type SocketKey = usize;

#[derive(Debug)]
pub enum SocketEvent<'a> {
    Received(&'a mut [u8]),
    Writable,
    /// The peer closed the connection, or it failed.
    Ended(Option<Errno>),
}

#[derive(Debug)]
pub struct Transfer {
    pub key: SocketKey,
    pub bytes: Range<usize>,
    /// How much the socket took. A full socket takes nothing, which is no error.
    pub result: Result<usize, Errno>,
}

impl Transfer {
    pub fn new(key: SocketKey, bytes: Range<usize>) -> Self {
        Self { key, bytes, result: Ok(0) }
    }

    pub(super) fn finish(&mut self, result: Result<usize, Errno>) {
        self.result = if result == Err(Errno::AGAIN) { Ok(0) } else { result };
    }
}

/// An `Err` from `send` or `poll` is the driver's own failure, not a socket's, and it must not be used again.
pub trait Driver: Send {
    /// Binds [`Driver::send`] and [`Driver::poll`] to the calling thread. It comes before either. Another thread may make
    /// the other calls, up to [`CALLS_FROM_ELSEWHERE`] of them from a moment at which the driver is not busy.
    fn start(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// Readable when [`Driver::poll`] has something new.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Says whether anybody waits on the descriptor, as at the start. What came meanwhile shows when somebody does.
    fn set_awaited(&mut self, _awaited: bool) -> io::Result<()> {
        Ok(())
    }

    /// Takes a non-blocking socket and receives from it until it is detached.
    fn attach(&mut self, key: SocketKey, socket: OwnedFd) -> io::Result<()>;

    fn socket(&self, key: SocketKey) -> Result<&OwnedFd, Errno>;

    /// Closes the socket. No more events come for it.
    fn detach(&mut self, key: SocketKey);

    /// Makes the socket's close a reset, which discards what the kernel has yet to send.
    fn discard_on_close(&mut self, key: SocketKey);

    /// Asks for one [`SocketEvent::Writable`].
    fn await_writable(&mut self, key: SocketKey) -> io::Result<()>;

    /// Sends parts of `arena`, at most one to each socket, and never waits for a peer.
    fn send(&mut self, arena: &[u8], transfers: &mut [Transfer]) -> io::Result<()>;

    /// As [`Driver::send`], from any thread, with a system call for each.
    fn send_each(&self, arena: &[u8], transfers: &mut [Transfer]) {
        for transfer in transfers {
            let (bytes, flags) = (&arena[transfer.bytes.clone()], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            transfer.finish(self.socket(transfer.key).and_then(|socket| send(socket, bytes, flags)));
        }
    }

    /// Hands over a bounded number of events, without waiting.
    fn poll(&mut self, handle: &mut dyn FnMut(SocketKey, SocketEvent<'_>)) -> io::Result<()>;

    /// Whether `poll` must run again before the thread may sleep on the descriptor.
    fn is_busy(&mut self) -> bool;
}

/// Lets a tokio task sleep until the driver has something new.
#[expect(unsafe_code, reason = "tokio cannot tell that the descriptor is owned")]
pub fn watch_descriptor(driver: &dyn Driver) -> io::Result<AsyncFd<OwnedFd>> {
    let descriptor = driver.descriptor().try_clone_to_owned()?;
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as it is owned.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?)
}

pub(super) fn discard_on_close(socket: Option<&OwnedFd>) {
    if let Some(socket) = socket {
        // It fails only on a connection that is over, which sends nothing either.
        let _ = rustix::net::sockopt::set_socket_linger(socket, Some(Duration::ZERO));
    }
}

/// The entry for `key`, in a table that grows to fit.
pub fn slot<T: Default>(table: &mut Vec<T>, key: SocketKey) -> &mut T {
    if table.len() <= key {
        table.resize_with(key + 1, T::default);
    }
    &mut table[key]
}
