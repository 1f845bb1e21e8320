//! `serval-agent netfilter`.

use std::{
    convert::Infallible,
    fs::{self, File, Permissions},
    io::{self, IoSliceMut},
    mem::MaybeUninit,
    os::{fd::OwnedFd, unix::fs::PermissionsExt},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use serval_netfilter::{FirewallReading, Sockets};
use tokio::{
    io::{AsyncWriteExt, Interest},
    net::{UnixListener, UnixStream},
    time::{sleep, timeout},
};
use tracing::{debug, info, warn};

use super::{
    counting::CountingThread,
    ending::EndingThread,
    exchange::{COUNTS_REQUEST, MAX_LENT, REQUEST, ReadingOrError, socket_in},
    ip_sets::KnownIpSets,
    sweeping::{END_REQUEST, LIST_REQUEST},
};
use crate::{
    files::{self, RuntimeFile, StateDir},
    machine::{firewall, service},
    settings::HostSettings,
};

/// The agent and a few commands. Further connections wait in the kernel's queue.
const MAX_CLIENTS: usize = 8;
/// For a client to send its request, and again to take the answer. It is then dropped.
const CLIENT_DEADLINE: Duration = Duration::from_secs(2);
/// Between two looks at Felix's IP sets, and so between two writes of their list.
const REMEMBER_EVERY: Duration = Duration::from_secs(10);

/// `dropped_settings` says what was wrong with the variables that it runs without.
pub async fn serve(host: HostSettings, logging: serval_cli::Logging, dropped_settings: Option<String>) -> Result<()> {
    logging.init();
    if let Some(problem) = dropped_settings {
        warn!("running with defaults in place of some settings: {problem}");
    }
    firewall::ensure_capability()?;
    let stop_signal = serval_cli::stop_signal()?;
    let state = StateDir::at(&host)?;
    let folder = state.open_runtime()?;
    let lock = File::create(state.runtime_path(RuntimeFile::NetfilterLock))
        .with_context(|| format!("cannot write in {}", folder.display()))?;
    lock.try_lock().with_context(|| format!("another `serval-agent netfilter` serves {}", folder.display()))?;
    let mut remembered = KnownIpSets::load(&state);
    if let Err(error) = remembered.create_missing().await {
        warn!("saved rules that name Felix's IP sets may not load: {error:#}");
    }
    let socket = state.runtime_path(RuntimeFile::NetfilterSocket);
    let listener = listen(folder).with_context(|| format!("cannot listen on {}", socket.display()))?;
    info!(socket = %socket.display(), "listening");
    service::notify_ready();
    let counting = CountingThread::start(state, host.flows)?;
    let ending = EndingThread::start()?;
    let answer = |stream| answer(stream, counting.clone(), ending.clone());

    tokio::select! {
        never = service::serve_each(MAX_CLIENTS, || listener.accept(), answer) => match never {},
        never = remember(&mut remembered) => match never {},
        () = stop_signal => {}
    }
    tokio::join!(counting.stop(), ending.stop());
    // Rules are often saved just before a reboot.
    if let Err(error) = remembered.update().await {
        warn!("cannot remember Felix's IP sets: {error:#}");
    }
    Ok(())
}

async fn remember(remembered: &mut KnownIpSets) -> Infallible {
    let mut had_failed = false;
    loop {
        sleep(REMEMBER_EVERY).await;
        let outcome = remembered.update().await;
        if let (Err(error), false) = (&outcome, had_failed) {
            warn!("cannot remember Felix's IP sets: {error:#}");
        }
        had_failed = outcome.is_err();
    }
}

/// It replaces an earlier process's socket in one step, because a missing file means that none was ever started.
fn listen(folder: &Path) -> io::Result<UnixListener> {
    let folder = File::open(folder)?;
    let socket = socket_in(&folder);
    let unfinished = files::unfinished(&socket);
    let _ = fs::remove_file(&unfinished);
    let listener = UnixListener::bind(&unfinished)?;
    fs::set_permissions(&unfinished, Permissions::from_mode(0o600))?;
    fs::rename(unfinished, socket)?;
    Ok(listener)
}

async fn answer(mut stream: UnixStream, counting: CountingThread, ending: EndingThread) {
    let request = request_of(&stream).await;
    if let Ok((request @ (LIST_REQUEST | END_REQUEST), _)) = request {
        return ending.answer(request, stream);
    }
    let wants_counts = matches!(request, Ok((COUNTS_REQUEST, _)));
    let answer = if wants_counts {
        counting.take().await
    } else {
        let answer: ReadingOrError = reading_for(request).await.map_err(|error| format!("{error:#}"));
        match &answer {
            Ok(reading) => counting.learn_from(reading),
            Err(error) => debug!(%error, "gave no reading"),
        }
        serde_json::to_vec(&answer).unwrap_or_default()
    };
    // A client that has gone has its own error.
    let sent = timeout(CLIENT_DEADLINE, stream.write_all(&answer)).await;
    if wants_counts && !matches!(sent, Ok(Ok(()))) {
        counting.put_back(answer);
    }
}

async fn request_of(stream: &UnixStream) -> Result<(u8, Vec<OwnedFd>)> {
    ensure!(stream.peer_cred()?.uid() == 0, "only root may ask");
    let request = timeout(CLIENT_DEADLINE, stream.async_io(Interest::READABLE, || receive(stream))).await;
    Ok(request.with_context(|| format!("no request came within {CLIENT_DEADLINE:?}"))??)
}

async fn reading_for(request: Result<(u8, Vec<OwnedFd>)>) -> Result<FirewallReading> {
    let (version, lent) = request?;
    ensure!(version == REQUEST, "the request is not of this version: restart serval-netfilter and serval-agent");
    firewall::read_through(Sockets::from_lent(lent)?).await
}

/// The request's one byte and its descriptors. The kernel closes those that find no room.
fn receive(stream: &UnixStream) -> io::Result<(u8, Vec<OwnedFd>)> {
    let mut request = [0];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_LENT))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(stream, &mut [IoSliceMut::new(&mut request)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let mut lent = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(descriptors) = message {
            lent.extend(descriptors);
        }
    }
    Ok((request[0], lent))
}
