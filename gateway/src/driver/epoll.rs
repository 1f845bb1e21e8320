//! The epoll driver: one system call for each send and each receive.

use std::{
    io,
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::{
    event::{
        Timespec,
        epoll::{self, CreateFlags, EventData, EventFlags},
    },
    io::Errno,
    net::{RecvFlags, recv},
};

use super::interface::{Driver, SocketEvent, SocketKey, Transfer, discard_on_close, slot};

const EVENTS_PER_POLL: usize = 256;
const READ_SIZE: usize = 4096;

pub struct Epoll {
    epoll: OwnedFd,
    /// Watches `epoll` while it is awaited. That one would wake the thread for every socket, even from a nap.
    notifier: OwnedFd,
    awaited: bool,
    sockets: Vec<Option<OwnedFd>>,
    /// Whether the last poll may have left something, of which the descriptor would give no new sign.
    unfinished: bool,
}

impl Epoll {
    pub fn new() -> io::Result<Self> {
        let (epoll, notifier) = (epoll::create(CreateFlags::CLOEXEC)?, epoll::create(CreateFlags::CLOEXEC)?);
        epoll::add(&notifier, &epoll, EventData::new_u64(0), EventFlags::IN)?;
        Ok(Self { epoll, notifier, awaited: true, sockets: Vec::new(), unfinished: false })
    }

    fn watch(&self, key: SocketKey, flags: EventFlags) -> Result<(), Errno> {
        epoll::modify(&self.epoll, self.socket(key)?, EventData::new_u64(key as u64), flags)
    }
}

const READING: EventFlags = EventFlags::IN.union(EventFlags::RDHUP);

impl Driver for Epoll {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.notifier.as_fd()
    }

    fn set_awaited(&mut self, awaited: bool) -> io::Result<()> {
        if std::mem::replace(&mut self.awaited, awaited) != awaited {
            if awaited {
                // While an old ring is queued, unmuting gives no new edge. A wait that finds it muted drops it.
                epoll::wait(&self.notifier, &mut [MaybeUninit::uninit()], Some(&Timespec::default()))?;
            }
            let flags = if awaited { EventFlags::IN } else { EventFlags::empty() };
            epoll::modify(&self.notifier, &self.epoll, EventData::new_u64(0), flags)?;
        }
        Ok(())
    }

    fn attach(&mut self, key: SocketKey, socket: OwnedFd) -> io::Result<()> {
        epoll::add(&self.epoll, &socket, EventData::new_u64(key as u64), READING)?;
        *slot(&mut self.sockets, key) = Some(socket);
        Ok(())
    }

    fn socket(&self, key: SocketKey) -> Result<&OwnedFd, Errno> {
        self.sockets.get(key).and_then(Option::as_ref).ok_or(Errno::BADF)
    }

    fn detach(&mut self, key: SocketKey) {
        *slot(&mut self.sockets, key) = None;
    }

    fn discard_on_close(&mut self, key: SocketKey) {
        discard_on_close(self.socket(key).ok());
    }

    fn await_writable(&mut self, key: SocketKey) -> io::Result<()> {
        // A socket that the last poll reported is still on the kernel's ready list, so room that it has gives no edge.
        self.unfinished = true;
        Ok(self.watch(key, READING | EventFlags::OUT)?)
    }

    fn send(&mut self, arena: &[u8], transfers: &mut [Transfer]) -> io::Result<()> {
        self.send_each(arena, transfers);
        Ok(())
    }

    fn poll(&mut self, handle: &mut dyn FnMut(SocketKey, SocketEvent<'_>)) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); EVENTS_PER_POLL];
        // It does not wait, so no signal interrupts it.
        let (events, _) = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default()))?;
        self.unfinished = events.len() == EVENTS_PER_POLL;
        let mut buffer = [0; READ_SIZE];
        for &epoll::Event { flags, data, .. } in &*events {
            let key = data.u64() as SocketKey;
            if flags.contains(EventFlags::OUT) {
                self.watch(key, READING)?;
                handle(key, SocketEvent::Writable);
            }
            if flags == EventFlags::OUT {
                continue;
            }
            match recv(self.socket(key)?, &mut buffer, RecvFlags::DONTWAIT) {
                Ok((0, _)) => handle(key, SocketEvent::Ended(None)),
                Ok((count, _)) => {
                    self.unfinished |= count == READ_SIZE || flags.contains(EventFlags::RDHUP);
                    handle(key, SocketEvent::Received(&mut buffer[..count]));
                }
                Err(Errno::AGAIN) => {}
                Err(error) => handle(key, SocketEvent::Ended(Some(error))),
            }
        }
        Ok(())
    }

    fn is_busy(&mut self) -> bool {
        self.unfinished
    }
}
