//! The thread of `serval-agent netfilter` that lists and ends connections. Nothing else in the process waits for it.

use std::{
    ops::ControlFlow,
    os::unix::net::UnixStream,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use serval_flows::EndOrder;
use serval_netfilter::{ConnectionEnder, list_connections, remove_barring_tables};
use tokio::{sync::oneshot, time::timeout};
use tracing::{debug, warn};

use super::sweeping::{CONNECTIONS_PER_FRAME, END_REQUEST, read_frame, set_deadlines, write_frame};
use crate::machine::saved_firewall::loads_rules_with_old_nft;

const TEND_EVERY: Duration = Duration::from_secs(15);
/// The agent makes one request at a time. A further one is closed without an answer.
const MAX_WAITING: usize = 4;
/// For the table to be removed. The unit has 10 s to stop.
const STOP_DEADLINE: Duration = Duration::from_secs(4);
const OLD_NFT: &str = "nftables.service loads a saved ruleset at boot with an nft older than 0.9.8, so no table is made: \
    upgrade nftables, and restart serval-netfilter";

enum EndingJob {
    /// With the request's byte, which has been read.
    Answer(u8, UnixStream),
    Stop(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct EndingThread(mpsc::SyncSender<EndingJob>);

impl EndingThread {
    pub fn start() -> Result<Self> {
        let (jobs, received) = mpsc::sync_channel(MAX_WAITING);
        thread::Builder::new()
            .name("ending".to_owned())
            .spawn(move || work(&received))
            .context("cannot start a thread")?;
        Ok(Self(jobs))
    }

    pub fn answer(&self, request: u8, stream: tokio::net::UnixStream) {
        if let Ok(stream) = stream.into_std() {
            let _ = self.0.try_send(EndingJob::Answer(request, stream));
        }
    }

    /// Removes the table.
    pub async fn stop(&self) {
        let (reply, replied) = oneshot::channel();
        let _ = self.0.try_send(EndingJob::Stop(reply));
        let _ = timeout(STOP_DEADLINE, replied).await;
    }
}

fn work(jobs: &mpsc::Receiver<EndingJob>) {
    let mut ender = ConnectionEnder::new(loads_rules_with_old_nft().then(|| OLD_NFT.to_owned()));
    let (mut due, mut had_failed) = (Instant::now(), false);
    let _reply = loop {
        if Instant::now() >= due {
            let outcome = ender.tend();
            if let (Err(error), false) = (&outcome, had_failed) {
                warn!(%error, "cannot look after the table that bars ended connections");
            }
            had_failed = outcome.is_err();
            due = Instant::now() + TEND_EVERY;
        }
        match jobs.recv_timeout(due.saturating_duration_since(Instant::now())) {
            Ok(EndingJob::Answer(request, stream)) => {
                let answer = |()| if request == END_REQUEST { end(&mut ender, &stream) } else { list(&stream) };
                if let Err(error) = set_deadlines(&stream).and_then(answer) {
                    debug!("gave no answer about connections: {error:#}");
                    let _ = write_frame(&stream, &Err::<(), _>(format!("{error:#}")));
                }
            }
            Ok(EndingJob::Stop(reply)) => break Some(reply),
            Err(RecvTimeoutError::Disconnected) => break None,
            Err(RecvTimeoutError::Timeout) => {}
        }
    };
    if let Err(error) = remove_barring_tables() {
        warn!(%error, "cannot remove the table that bars ended connections");
    }
}

fn list(stream: &UnixStream) -> Result<()> {
    let (mut frame, mut sent) = (Vec::new(), Ok(()));
    let send = |frame: &mut Vec<_>| write_frame(stream, &Ok::<_, ()>(std::mem::take(frame)));
    list_connections(&read_frame(stream)?, |connection| {
        frame.push(connection);
        if frame.len() == CONNECTIONS_PER_FRAME {
            sent = send(&mut frame);
        }
        if sent.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })
    .context("the kernel does not list its tracked connections, which takes nf_conntrack_netlink")?;
    sent?;
    if !frame.is_empty() {
        send(&mut frame)?;
    }
    send(&mut frame)
}

fn end(ender: &mut ConnectionEnder, stream: &UnixStream) -> Result<()> {
    let orders: Vec<EndOrder> = read_frame(stream)?;
    write_frame(stream, &Ok::<_, ()>(ender.end(&orders).context("the kernel does not delete tracked connections")?))
}
