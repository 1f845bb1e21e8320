//! One host: a tunnel, and a fingerprint of every value that came through it.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use serval_protocol::{
    client::{ClientSession, Sink},
    feed::StoreFull,
    message::{ClientHello, SyncStatus, SyncerType, Update, UpdateType},
};
use serval_relay::{Backoff, Stream, dial, now, tunnel};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::sleep,
};

use super::{Shared, lock};
use crate::workload::fingerprint;

const READ_SIZE: usize = 16 * 1024;
/// A herd can outrun the handshakes of one core. Like an agent, a host then tries again.
const ATTEMPTS: usize = 10;

pub(super) type Content = Arc<Mutex<Vec<u32>>>;

pub(super) async fn run(number: usize, content: Content, shared: Arc<Shared>) {
    let Err(error) = follow(number, &content, &shared).await;
    lock(&shared.failure).get_or_insert(format!("host {number}: {error:#}"));
}

async fn follow(number: usize, content: &Content, shared: &Shared) -> Result<Infallible> {
    let mut joining = Some(shared.joining.acquire().await?);
    let (mut stream, mut buffer) = connect(shared).await?;
    let hello = ClientHello::relay(&format!("host-{number}"), "serval-loadtest", SyncerType::Felix);
    let mut session = ClientSession::new(hello, Some(rand::random), now());
    buffer.reserve(READ_SIZE);
    loop {
        {
            let mut checker = Checker { shared, content: &mut lock(content), in_sync: joining.is_none(), fault: None };
            session.receive(&mut buffer, now(), &mut checker)?;
            checker.fault.map_or(Ok(()), |fault| Err(anyhow!(fault)))?;
        }
        if joining.take_if(|_| session.status() == SyncStatus::InSync).is_some() {
            shared.synced.fetch_add(1, Relaxed);
        }
        stream.write_all(&session.take_output()).await?;
        stream.flush().await?;
        buffer.clear();
        // The scenario notices a stall, so no host needs a timer.
        ensure!(stream.read_buf(&mut buffer).await.context("reading")? > 0, "the gateway closed the tunnel");
    }
}

async fn connect(shared: &Shared) -> Result<(impl Stream, Vec<u8>)> {
    let (target, mut backoff) = (&shared.target, Backoff::new(Duration::from_millis(500), Duration::from_secs(30)));
    let attempt = || async {
        let tcp = dial::tcp(&target.address.ip().to_string(), target.address.port()).await?;
        let mut stream = dial::tls(tcp, target.address.ip().into(), target.tls.clone()).await?;
        let received =
            tunnel::upgrade(&mut stream, &format!("https://{}", target.address).parse()?, &target.token).await?;
        anyhow::Ok((stream, received))
    };
    for _ in 1..ATTEMPTS {
        match Box::pin(attempt()).await {
            Err(error) if !error.is::<tunnel::Refused>() => shared.retries.fetch_add(1, Relaxed),
            outcome => return outcome,
        };
        sleep(backoff.pause(None)).await;
    }
    Box::pin(attempt()).await
}

struct Checker<'a> {
    shared: &'a Shared,
    content: &'a mut [u32],
    in_sync: bool,
    fault: Option<String>,
}

impl Sink for Checker<'_> {
    fn updates(&mut self, updates: &[Update<'_>]) -> Result<(), StoreFull> {
        for update in updates {
            let key = || String::from_utf8_lossy(update.key);
            let Some(number) = self.shared.numbers.get(update.key) else {
                self.fault = Some(format!("it got the key {}, which Typha never had", key()));
                continue;
            };
            let new = fingerprint(update.value);
            let expected = match (std::mem::replace(&mut self.content[number], new), new) {
                (0, 0) => None,
                (0, _) => Some(UpdateType::New),
                (_, 0) => Some(UpdateType::Deleted),
                _ => Some(UpdateType::Updated),
            };
            if expected != Some(update.kind) {
                self.fault = Some(format!("it got {} typed {:?}, where {expected:?} was due", key(), update.kind));
            }
        }
        if self.in_sync {
            let (arrived, mut timing) = (Instant::now(), lock(&self.shared.timing));
            updates.iter().filter_map(Update::numeric_revision).for_each(|revision| timing.arrived(revision, arrived));
        }
        Ok(())
    }

    fn status(&mut self, status: SyncStatus) {
        self.in_sync |= status == SyncStatus::InSync;
    }
}
