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
use serval_netfilter::{Reading, Sockets};
use tokio::{
    io::{AsyncWriteExt, Interest},
    net::{UnixListener, UnixStream},
    signal::unix::{SignalKind, signal},
    task::JoinSet,
    time::{sleep, timeout},
};
use tracing::{debug, info, warn};

use super::{Answer, MAX_LENT, REQUEST, SOCKET, ensure_capability, ip_sets::Remembered, read, short_path};
use crate::{settings, state::State};

/// The agent and a few commands. Further connections wait in the kernel's queue.
const MAX_CLIENTS: usize = 8;
/// For a client to send its request, and again to take the answer. It is then dropped.
const CLIENT_DEADLINE: Duration = Duration::from_secs(2);
/// After a failure to accept, which would otherwise repeat at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// Between two looks at Felix's IP sets, and so between two writes of their list.
const REMEMBER_EVERY: Duration = Duration::from_secs(10);
/// Held while the process lives.
const LOCK: &str = "netfilter.lock";

pub async fn serve(settings: settings::Netfilter) -> Result<()> {
    settings.logging.init();
    ensure_capability()?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let state = State::at(&settings.host)?;
    let folder = state.open_runtime()?;
    let lock = File::create(folder.join(LOCK)).with_context(|| format!("cannot write in {}", folder.display()))?;
    lock.try_lock().with_context(|| format!("another `serval-agent netfilter` serves {}", folder.display()))?;
    let mut remembered = Remembered::load(&state);
    if let Err(error) = remembered.create_missing().await {
        warn!("saved rules that name Felix's IP sets may not load: {error:#}");
    }
    let socket = folder.join(SOCKET);
    let listener = listen(folder).with_context(|| format!("cannot listen on {}", socket.display()))?;
    info!(socket = %socket.display(), "listening");
    if let Err(error) = sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
        warn!(%error, "cannot tell systemd that the unit is ready");
    }

    tokio::select! {
        never = accept(listener) => match never {},
        never = remember(&mut remembered) => match never {},
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    // Rules are often saved just before a reboot.
    if let Err(error) = remembered.update().await {
        warn!("cannot remember Felix's IP sets: {error:#}");
    }
    Ok(())
}

async fn remember(remembered: &mut Remembered) -> Infallible {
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

async fn accept(listener: UnixListener) -> Infallible {
    let mut clients = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if clients.len() < MAX_CLIENTS => match accepted {
                Ok((stream, _)) => _ = clients.spawn(answer(stream)),
                Err(error) => {
                    warn!(%error, "cannot accept a connection");
                    sleep(ACCEPT_PAUSE).await;
                }
            },
            Some(_) = clients.join_next() => {}
        }
    }
}

/// It replaces an earlier process's socket in one step, because a missing file means that none was ever started.
fn listen(folder: &Path) -> io::Result<UnixListener> {
    let folder = File::open(folder)?;
    let socket = short_path(&folder, SOCKET);
    let unfinished = crate::state::unfinished(&socket);
    let _ = fs::remove_file(&unfinished);
    let listener = UnixListener::bind(&unfinished)?;
    fs::set_permissions(&unfinished, Permissions::from_mode(0o600))?;
    fs::rename(unfinished, socket)?;
    Ok(listener)
}

async fn answer(mut stream: UnixStream) {
    let answer: Answer = reading_for(&stream).await.map_err(|error| format!("{error:#}"));
    if let Err(error) = &answer {
        debug!(%error, "gave no reading");
    }
    let json = serde_json::to_vec(&answer).unwrap_or_default();
    // A client that has gone has its own error.
    let _ = timeout(CLIENT_DEADLINE, stream.write_all(&json)).await;
}

async fn reading_for(stream: &UnixStream) -> Result<Reading> {
    ensure!(stream.peer_cred()?.uid() == 0, "only root may ask");
    let request = timeout(CLIENT_DEADLINE, stream.async_io(Interest::READABLE, || receive(stream))).await;
    let (version, lent) = request.with_context(|| format!("no request came within {CLIENT_DEADLINE:?}"))??;
    ensure!(version == REQUEST, "the request is not of this version: restart serval-netfilter and serval-agent");
    read(Sockets::from_lent(lent)?).await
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
