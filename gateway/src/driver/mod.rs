//! What carries established streams: io_uring, or epoll where seccomp or the kernel refuses the ring.

mod epoll;
mod interface;
#[expect(unsafe_code, reason = "the kernel reads and writes the ring's memory")]
mod uring;

use std::io;

use anyhow::{Context, Result};
pub use interface::{CALLS_FROM_ELSEWHERE, Driver, SocketEvent, SocketKey, Transfer, slot, watch_descriptor};

use crate::settings::IoSetting;

#[derive(Debug)]
pub struct DriverChoice {
    pub driver: &'static str,
    pub reason: &'static str,
    pub detail: Option<String>,
}

/// One driver for each worker, all of one kind.
pub fn choose(wanted: IoSetting, workers: usize) -> Result<(Vec<Box<dyn Driver>>, DriverChoice)> {
    let rings =
        || Ok(uring::Uring::probed(workers)?.into_iter().map(|ring| Box::new(ring) as Box<dyn Driver>).collect());
    let (reason, detail) = match (wanted != IoSetting::Epoll).then(rings) {
        None => ("requested", None),
        Some(Ok(rings)) => {
            let reason = if wanted == IoSetting::Uring { "requested" } else { "available" };
            return Ok((rings, DriverChoice { driver: "uring", reason, detail: None }));
        }
        Some(Err::<_, uring::RingUnavailable>(why)) if wanted == IoSetting::Auto => {
            (why.label(), Some(why.to_string()))
        }
        Some(Err(why)) => anyhow::bail!("SERVAL_IO=uring, but {why}; allow it, or set SERVAL_IO=auto"),
    };
    let polls = (0..workers).map(|_| Ok(Box::new(epoll::Epoll::new()?) as Box<dyn Driver>));
    Ok((
        polls.collect::<io::Result<_>>().context("cannot set up epoll")?,
        DriverChoice { driver: "epoll", reason, detail },
    ))
}

#[cfg(test)]
mod tests;
