//! The io_uring driver: one system call for a whole round of sends, and none for a receive.

mod buffers;
mod probe;

use std::{
    collections::VecDeque,
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use buffers::Buffers;
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue, types::Fd};
use probe::RingOperation;
pub use probe::RingUnavailable;
use rustix::{
    event::{EventfdFlags, PollFlags, eventfd},
    io::Errno,
    net::{SendFlags, Shutdown, shutdown},
};

use super::interface::{CALLS_FROM_ELSEWHERE, Driver, SocketEvent, SocketKey, Transfer, discard_on_close, slot};

/// With the buffer ring these lock 24 KiB, so two workers fit where `ulimit -l` is 64 KiB. A full submission queue
/// is submitted early, and the kernel keeps what overflows the completion queue.
const SUBMISSIONS: u32 = 128;
const COMPLETIONS: u32 = 512;
const _: () = assert!(CALLS_FROM_ELSEWHERE < SUBMISSIONS as usize);
/// Calls in a row that may fail for lack of kernel memory before the driver gives up.
const MAX_RETRIES: u32 = 10_000;
/// The kernel receives for about 20 sockets in each.
const ENTERS_PER_POLL: u32 = 6;

pub struct Uring {
    ring: IoUring,
    buffers: Buffers,
    /// With deferred work the ring's own descriptor wakes nobody. This does, once, however many sockets have input.
    notifier: OwnedFd,
    sockets: Vec<Socket>,
    /// Completions that await `poll`. Each socket has two operations at most, and each receive holds a buffer.
    completed: VecDeque<cqueue::Entry>,
    /// Results of the sends under way, by their index.
    sent: Vec<(usize, i32)>,
    /// Entries in the submission queue name sockets by number, so a number must not be reused until they are in.
    closing: Vec<OwnedFd>,
    /// After a failed submission the queue may point into memory that is gone, so it is never submitted again.
    failure: Option<Errno>,
    /// The kernel queues work before it raises the flag for that. If this thread does the work in between, the flag stays
    /// up until more comes, and to go on asking would take a whole core. `notifier` still tells of new work.
    is_flag_stale: bool,
}

#[derive(Default)]
struct Socket {
    descriptor: Option<OwnedFd>,
    /// Tells a late completion of an earlier socket under this key.
    generation: u32,
    is_receiving: bool,
    awaits_writable: bool,
}

const RECEIVE: u64 = 0;
const WRITABLE: u64 = 1;
const SEND: u64 = 2;
const CANCEL: u64 = 3;

/// Two bits of operation, 30 of key or index, and 32 of generation.
fn tag(operation: u64, index: usize, generation: u32) -> u64 {
    operation | (index as u64) << 2 | u64::from(generation) << 32
}

fn untag(tag: u64) -> (u64, usize, u32) {
    (tag & 3, (tag as u32 >> 2) as usize, (tag >> 32) as u32)
}

fn outcome(result: i32) -> Result<usize, Errno> {
    usize::try_from(result).map_err(|_| Errno::from_raw_os_error(-result))
}

impl Uring {
    /// Rings for as many workers, if one more shows that they work here.
    pub fn probed(workers: usize) -> Result<Vec<Self>, RingUnavailable> {
        probe::exercise(&mut Self::new(8, 16)?)?;
        (0..workers).map(|_| Self::new(SUBMISSIONS, COMPLETIONS)).collect()
    }

    fn new(submissions: u32, completions: u32) -> Result<Self, RingUnavailable> {
        let mut builder = IoUring::builder();
        builder.setup_cqsize(completions).setup_submit_all().setup_taskrun_flag();
        // The kernel then receives only when it is asked to, for all sockets at once, on the thread that starts it.
        builder.setup_single_issuer().setup_defer_taskrun().setup_r_disabled();
        let ring = builder.build(submissions).map_err(|error| RingUnavailable { step: RingOperation::Setup, error })?;
        let register = || {
            let notifier = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            ring.submitter().register_eventfd(notifier.as_raw_fd())?;
            Ok((notifier, Buffers::register(&ring)?))
        };
        let (notifier, buffers) =
            register().map_err(|error| RingUnavailable { step: RingOperation::Register, error })?;
        let (sockets, completed, sent, closing) = Default::default();
        Ok(Self { ring, buffers, notifier, sockets, completed, sent, closing, failure: None, is_flag_stale: false })
    }

    /// # Safety
    ///
    /// Memory that `entry` points to stays valid until its completion is reaped or `failure` is set.
    unsafe fn push(&mut self, entry: &squeue::Entry) -> io::Result<()> {
        // SAFETY: the caller's contract.
        while unsafe { self.ring.submission().push(entry) }.is_err() {
            self.enter(0)?;
        }
        Ok(())
    }

    /// Submits what is queued, waits for `want` completions, and reaps what there is.
    fn enter(&mut self, want: u32) -> io::Result<()> {
        let mut retries = 0;
        while self.failure.is_none() {
            let queued = self.ring.submission().len() as u32;
            // SAFETY: it passes no memory. Deferred work runs only with this flag, which `submit` leaves out.
            let result = unsafe { self.ring.submitter().enter::<()>(queued, want, EnterFlags::GETEVENTS.bits(), None) };
            self.reap();
            match result.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO)) {
                Ok(_) | Err(Errno::INTR) => {
                    if self.ring.submission().is_empty() {
                        self.closing.clear();
                    }
                    return Ok(());
                }
                Err(Errno::AGAIN | Errno::BUSY) if retries < MAX_RETRIES => retries += 1,
                Err(error) => self.failure = Some(error),
            }
        }
        Err(self.failure.unwrap_or(Errno::IO).into())
    }

    fn reap(&mut self) {
        for completion in self.ring.completion() {
            match untag(completion.user_data()) {
                (SEND, index, _) => self.sent.push((index, completion.result())),
                (CANCEL, ..) => {}
                _ => {
                    self.completed.push_back(completion);
                    self.is_flag_stale = false;
                }
            }
        }
    }

    /// A socket that is not attached gets no valid number, and its operation fails alone.
    fn target(&mut self, key: SocketKey) -> (Fd, u32) {
        let socket = slot(&mut self.sockets, key);
        (Fd(socket.descriptor.as_ref().map_or(-1, AsRawFd::as_raw_fd)), socket.generation)
    }

    fn receive(&mut self, key: SocketKey) -> io::Result<()> {
        slot(&mut self.sockets, key).is_receiving = true;
        let (descriptor, generation) = self.target(key);
        let entry = opcode::RecvMulti::new(descriptor, buffers::GROUP).build();
        // SAFETY: it points to no memory; the buffers that it picks from are never freed.
        unsafe { self.push(&entry.user_data(tag(RECEIVE, key, generation))) }
    }

    fn dispatch(
        &mut self,
        completion: &cqueue::Entry,
        handle: &mut dyn FnMut(SocketKey, SocketEvent<'_>),
    ) -> io::Result<()> {
        let (operation, key, generation) = untag(completion.user_data());
        let (result, socket) = (outcome(completion.result()), slot(&mut self.sockets, key));
        let current = socket.generation == generation;
        if let Some(id) = cqueue::buffer_select(completion.flags()) {
            let read = |bytes: &mut [u8]| {
                if current && !bytes.is_empty() {
                    handle(key, SocketEvent::Received(bytes));
                }
            };
            // SAFETY: the id is this completion's, and each completion is dispatched once.
            unsafe { self.buffers.consume(id, result.unwrap_or(0), read) };
        }
        if current && operation == RECEIVE {
            socket.is_receiving = cqueue::more(completion.flags());
        }
        match (operation, result) {
            // Input that came together with the shutdown can hide it from the receive.
            (RECEIVE, _) if !current && cqueue::more(completion.flags()) => {
                let entry = opcode::AsyncCancel::new(completion.user_data()).build().user_data(CANCEL);
                // SAFETY: it points to no memory.
                unsafe { self.push(&entry) }?;
            }
            _ if !current => {}
            (WRITABLE, _) => {
                socket.awaits_writable = false;
                handle(key, SocketEvent::Writable);
            }
            (_, Ok(0)) => handle(key, SocketEvent::Ended(None)),
            // The kernel ends a multishot receive when it runs out of buffers or of room for completions.
            (_, Ok(_) | Err(Errno::NOBUFS)) if !cqueue::more(completion.flags()) => self.receive(key)?,
            (_, Ok(_) | Err(Errno::NOBUFS)) => {}
            (_, Err(error)) => handle(key, SocketEvent::Ended(Some(error))),
        }
        Ok(())
    }

    fn must_enter(&mut self) -> bool {
        let queue = self.ring.submission();
        !queue.is_empty() || queue.cq_overflow() || queue.taskrun() && !self.is_flag_stale || self.failure.is_some()
    }
}

impl Driver for Uring {
    fn start(&mut self) -> io::Result<()> {
        self.ring.submitter().register_enable_rings()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.notifier.as_fd()
    }

    fn attach(&mut self, key: SocketKey, socket: OwnedFd) -> io::Result<()> {
        slot(&mut self.sockets, key).descriptor = Some(socket);
        self.receive(key)
    }

    fn socket(&self, key: SocketKey) -> Result<&OwnedFd, Errno> {
        self.sockets.get(key).and_then(|socket| socket.descriptor.as_ref()).ok_or(Errno::BADF)
    }

    /// An operation in flight keeps its socket open, and a shutdown ends it. To cancel it, the kernel would search a
    /// sixteenth of all sockets.
    fn detach(&mut self, key: SocketKey) {
        let socket = slot(&mut self.sockets, key);
        let Socket { descriptor, generation, is_receiving, awaits_writable } = std::mem::take(socket);
        socket.generation = generation.wrapping_add(1);
        if let Some(descriptor) = descriptor.as_ref().filter(|_| is_receiving || awaits_writable) {
            // It fails only on a connection that is over, and so are its operations.
            let _ = shutdown(descriptor, Shutdown::Both);
        }
        self.closing.extend(descriptor.filter(|_| !self.ring.submission().is_empty()));
    }

    fn discard_on_close(&mut self, key: SocketKey) {
        discard_on_close(slot(&mut self.sockets, key).descriptor.as_ref());
    }

    fn await_writable(&mut self, key: SocketKey) -> io::Result<()> {
        slot(&mut self.sockets, key).awaits_writable = true;
        let (descriptor, generation) = self.target(key);
        let entry = opcode::PollAdd::new(descriptor, PollFlags::OUT.bits().into()).build();
        // SAFETY: it points to no memory.
        unsafe { self.push(&entry.user_data(tag(WRITABLE, key, generation))) }
    }

    fn send(&mut self, arena: &[u8], transfers: &mut [Transfer]) -> io::Result<()> {
        // io_uring ignores `O_NONBLOCK`. With `MSG_DONTWAIT` a send is over by the time that it is submitted.
        let flags = (SendFlags::DONTWAIT | SendFlags::NOSIGNAL).bits() as i32;
        assert!(transfers.iter().all(|transfer| arena.get(transfer.bytes.clone()).is_some()));
        for (index, transfer) in transfers.iter().enumerate() {
            let (bytes, (descriptor, _)) = (&arena[transfer.bytes.clone()], self.target(transfer.key));
            let entry = opcode::Send::new(descriptor, bytes.as_ptr(), bytes.len() as u32).flags(flags).build();
            // SAFETY: `arena` outlives this call, which cannot panic from here on, and returns only when every send
            // has completed or `failure` is set.
            unsafe { self.push(&entry.user_data(tag(SEND, index, 0))) }?;
        }
        while self.sent.len() < transfers.len() {
            self.enter(1)?;
        }
        self.sent.drain(..).for_each(|(index, result)| transfers[index].finish(outcome(result)));
        Ok(())
    }

    fn poll(&mut self, handle: &mut dyn FnMut(SocketKey, SocketEvent<'_>)) -> io::Result<()> {
        self.reap();
        self.is_flag_stale = false;
        let mut enters = 0;
        while enters < ENTERS_PER_POLL && self.must_enter() {
            self.enter(0)?;
            enters += 1;
        }
        self.is_flag_stale = enters == ENTERS_PER_POLL && self.completed.is_empty();
        for _ in 0..COMPLETIONS {
            let Some(completion) = self.completed.pop_front() else { break };
            self.dispatch(&completion, handle)?;
        }
        Ok(())
    }

    fn is_busy(&mut self) -> bool {
        self.must_enter() || !self.completed.is_empty() || !self.ring.completion().is_empty()
    }
}
