//! Finds out whether a ring works here, by using it.

use std::{fmt, io, os::unix::net::UnixStream, time::Duration};

use rustix::io::Errno;

use crate::driver::{Driver, SocketEvent, Transfer};

#[derive(Debug)]
pub struct RingUnavailable {
    pub(super) step: RingOperation,
    pub(super) error: io::Error,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum RingOperation {
    Setup,
    Register,
    Enter,
    Receive,
}

impl RingUnavailable {
    /// A metric label, from a closed set.
    pub fn label(&self) -> &'static str {
        match (Errno::from_io_error(&self.error), self.step) {
            (Some(Errno::NOMEM), _) => "memory_lock_limit",
            (Some(Errno::INVAL), _) | (_, RingOperation::Receive) => "kernel_too_old",
            (_, RingOperation::Setup) => "setup_refused",
            (_, RingOperation::Register) => "register_refused",
            (_, RingOperation::Enter) => "enter_refused",
        }
    }
}

impl fmt::Display for RingUnavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let step = match self.step {
            RingOperation::Setup => "io_uring_setup",
            RingOperation::Register => "io_uring_register",
            RingOperation::Enter => "io_uring_enter",
            RingOperation::Receive => "an io_uring multishot receive",
        };
        let cause = match self.label() {
            "memory_lock_limit" => "the locked-memory limit (ulimit -l) is too low",
            "kernel_too_old" => "it takes Linux 6.1 or later",
            _ => "a seccomp profile or kernel.io_uring_disabled refuses it",
        };
        write!(f, "{step} failed with {}: {cause}", self.error)
    }
}

/// Seccomp can allow the set-up and refuse the rest, and old kernels refuse only the kind of receive. So one byte
/// makes the whole trip.
pub(super) fn exercise(ring: &mut impl Driver) -> Result<(), RingUnavailable> {
    let mut received = None;
    let mut trip = || -> io::Result<()> {
        ring.start()?;
        let (near, far) = UnixStream::pair()?;
        ring.attach(0, near.into())?;
        ring.attach(1, far.into())?;
        ring.send(b"?", &mut [Transfer::new(0, 0..1)])?;
        for _ in 0..1000 {
            ring.poll(&mut |_, event| match event {
                SocketEvent::Ended(error) => received = Some(Err(error.unwrap_or(Errno::PIPE))),
                _ => received = Some(Ok(())),
            })?;
            if received.is_some() {
                break;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        (0..2).for_each(|key| ring.detach(key));
        ring.poll(&mut |_, _| {})
    };
    trip().map_err(|error| RingUnavailable { step: RingOperation::Enter, error })?;
    received
        .unwrap_or(Err(Errno::TIMEDOUT))
        .map_err(|error| RingUnavailable { step: RingOperation::Receive, error: error.into() })
}
