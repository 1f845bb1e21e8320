//! A synthetic Typha: the real protocol over mTLS, with whatever content it is given.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use anyhow::Result;
use serval_protocol::{
    Entry,
    feed::Publisher,
    limits::MAX_LOG_BYTES,
    message::{SyncerType, UpdateType},
};
use serval_relay::{Hub, LocalAudience, LocalServer};
use serval_tls::{PeerName, Verifier};
use tokio::{
    net::TcpListener,
    sync::{mpsc, oneshot},
};
use tokio_rustls::TlsAcceptor;

use crate::pki::Pki;

/// With whom to tell once it is published.
type Change = (Vec<Entry>, Option<oneshot::Sender<()>>);

/// It has a thread of its own, so that a busy fleet does not delay it. It stops when dropped.
pub struct SyntheticTypha {
    pub address: SocketAddr,
    changes: mpsc::UnboundedSender<Change>,
    connections: Arc<AtomicU64>,
}

impl SyntheticTypha {
    /// Presents `typha-server`, and requires `typha-client`.
    pub fn start(pki: &Pki, content: Vec<Entry>) -> Result<Self> {
        let verifier = Verifier::peer(pki.bundle()?, PeerName::common_name("typha-client"));
        let tls = serval_tls::server_config(&pki.issue("typha-server", &[])?.keys, Some(verifier));
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        let (changes, receiver) = mpsc::unbounded_channel();
        let typha = Self { address: listener.local_addr()?, changes, connections: Arc::default() };
        typha.change(content);

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = {
            let _inside = runtime.enter();
            TcpListener::from_std(listener)?
        };
        let (local, mut hubs) = LocalServer::new(|_| Publisher::default(), MAX_LOG_BYTES, |_, _| {});
        runtime.spawn(serve(listener, Arc::new(tls).into(), Arc::new(local), typha.connections.clone()));
        let hub = hubs.swap_remove(SyncerType::Felix as usize);
        thread::Builder::new().name("typha".to_owned()).spawn(move || runtime.block_on(publish(hub, receiver)))?;
        Ok(typha)
    }

    pub fn change(&self, entries: Vec<Entry>) {
        // If the thread is gone, the hosts' content shows it.
        let _ = self.changes.send((entries, None));
    }

    /// Returns when a new client would get these changes before its InSync.
    pub fn change_and_wait(&self, entries: Vec<Entry>) -> Result<()> {
        let (tell, published) = oneshot::channel();
        self.changes.send((entries, Some(tell)))?;
        Ok(published.blocking_recv()?)
    }

    /// How many connections it has accepted.
    pub fn connections(&self) -> u64 {
        self.connections.load(Relaxed)
    }
}

async fn publish(mut hub: Hub<LocalAudience>, mut changes: mpsc::UnboundedReceiver<Change>) -> Result<()> {
    hub.publisher.begin_resync();
    while let Some((entries, tell)) = hub.attend(changes.recv()).await {
        hub.publisher.apply(&Vec::from_iter(entries.iter().map(|entry| entry.as_update(UpdateType::Unknown))))?;
        hub.publisher.complete_resync(serval_relay::now())?;
        hub.flush().await;
        tell.into_iter().for_each(|tell| _ = tell.send(()));
    }
    Ok(())
}

async fn serve(listener: TcpListener, tls: TlsAcceptor, local: Arc<LocalServer>, connections: Arc<AtomicU64>) {
    while let Ok((stream, _)) = listener.accept().await {
        let (id, tls, local) = (connections.fetch_add(1, Relaxed), tls.clone(), local.clone());
        tokio::spawn(async move {
            stream.set_nodelay(true)?;
            local.serve(tls.accept(stream).await?, id, |_| {}, mpsc::channel(1).1).await
        });
    }
}
