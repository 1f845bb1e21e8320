//! The floor: a bare loop on the `io-uring` crate.

use std::os::fd::AsRawFd;

use anyhow::{Result, ensure};
use io_uring::{IoUring, opcode::Send, types::Fd};
use rustix::net::SendFlags;
use serval_benches::{Broadcaster, ROUND};

fn main() -> Result<()> {
    let (mut broadcaster, mut clients, mut arena) = (Broadcaster::start()?, Vec::new(), Vec::new());
    let mut ring: IoUring = IoUring::builder().setup_single_issuer().setup_defer_taskrun().build(ROUND as u32)?;
    let flags = (SendFlags::DONTWAIT | SendFlags::NOSIGNAL).bits() as i32;
    loop {
        let message = broadcaster.next_message()?;
        clients.extend(broadcaster.new_clients());
        for round in clients.chunks_mut(ROUND) {
            arena.clear();
            round.iter_mut().try_for_each(|(_, tls)| tls.seal(&message, &mut arena))?;
            let size = arena.len() / round.len();
            for ((socket, _), record) in round.iter().zip(arena.chunks(size)) {
                let entry = Send::new(Fd(socket.as_raw_fd()), record.as_ptr(), size as u32).flags(flags).build();
                // SAFETY: the arena is left alone until every send has completed, or the process ends.
                unsafe { ring.submission().push(&entry) }?;
            }
            ring.submit_and_wait(round.len())?;
            ensure!(
                ring.completion().filter(|done| done.result() == size as i32).count() == round.len(),
                "a send was short"
            );
        }
    }
}
