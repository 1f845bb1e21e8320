//! A synthetic Typha: the real protocol over mTLS and in snappy, with whatever content it is given.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use parking_lot::Mutex;
use serval_net::Stream;
use serval_protocol::{
    Entry,
    message::{self, Compression, Message, ServerHello, SyncStatus, UpdateType},
};
use serval_tls::{PeerName, Verifier};
use tokio::{
    io::{self, AsyncWriteExt},
    net::TcpListener,
    runtime::Runtime,
    sync::mpsc,
    time::sleep,
};
use tokio_rustls::TlsAcceptor;

use crate::pki::Pki;

/// Real Typha's default.
pub const UPDATES_PER_MESSAGE: usize = 100;
const PING_INTERVAL: Duration = Duration::from_secs(10);

/// It has a thread of its own, so that a busy fleet does not delay it. It stops when dropped.
pub struct SyntheticTypha {
    pub address: SocketAddr,
    state: Arc<Mutex<TyphaState>>,
    _runtime: Runtime,
}

#[derive(Default)]
struct TyphaState {
    store: BTreeMap<Box<[u8]>, Entry>,
    clients: Vec<mpsc::UnboundedSender<Arc<[u8]>>>,
    connections: u64,
}

impl SyntheticTypha {
    /// Presents `typha-server`, and requires `typha-client`.
    pub fn start(pki: &Pki, content: Vec<Entry>) -> Result<Self> {
        let verifier = Verifier::peer(pki.bundle()?, PeerName::common_name("typha-client"));
        let tls = serval_tls::server_config(&pki.issue("typha-server", &[])?.keys, Some(verifier));
        let mut state = TyphaState::default();
        content.iter().for_each(|entry| _ = state.apply(entry));
        let state = Arc::new(Mutex::new(state));

        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).thread_name("typha").enable_all().build()?;
        let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))?;
        let address = listener.local_addr()?;
        runtime.spawn(accept(listener, Arc::new(tls).into(), state.clone()));
        runtime.spawn(ping(state.clone()));
        Ok(Self { address, state, _runtime: runtime })
    }

    /// A client that connects afterwards gets these changes before its InSync.
    pub fn change(&self, entries: Vec<Entry>) {
        self.change_in_messages_of(UPDATES_PER_MESSAGE, &entries);
    }

    pub fn change_in_messages_of(&self, updates: usize, entries: &[Entry]) {
        for some in entries.chunks(updates) {
            let mut state = self.state.lock();
            let updates = some.iter().map(|entry| entry.as_update(state.apply(entry))).collect();
            state.broadcast(&Message::Updates(updates));
        }
    }

    /// How many connections it has accepted.
    pub fn connections(&self) -> u64 {
        self.state.lock().connections
    }
}

impl TyphaState {
    fn apply(&mut self, entry: &Entry) -> UpdateType {
        if entry.value().is_empty() {
            self.store.remove(entry.key());
            return UpdateType::Deleted;
        }
        self.store.insert(entry.key().into(), entry.clone()).map_or(UpdateType::New, |_| UpdateType::Updated)
    }

    fn broadcast(&mut self, message: &Message<'_>) {
        let mut bytes = Vec::new();
        compress(message, &mut bytes);
        let bytes = Arc::<[u8]>::from(bytes);
        self.clients.retain(|client| client.send(bytes.clone()).is_ok());
    }

    /// All that a new client is to be sent, from the hello on.
    fn subscribe(&mut self) -> mpsc::UnboundedReceiver<Arc<[u8]>> {
        let mut preamble = Vec::new();
        message::server_preamble(&mut preamble);
        let mut bytes = preamble.clone();
        let hello = ServerHello { supports_node_resource_updates: true, ..ServerHello::default() };
        Message::ServerHello(hello).encode(&mut bytes);
        Message::DecoderRestart(Compression::Snappy).encode(&mut bytes);
        Compression::Snappy.start_stream(&mut bytes);
        Compression::Snappy.compress(&preamble, &mut bytes);
        for some in Vec::from_iter(self.store.values()).chunks(UPDATES_PER_MESSAGE) {
            compress(
                &Message::Updates(some.iter().map(|entry| entry.as_update(UpdateType::New)).collect()),
                &mut bytes,
            );
        }
        compress(&Message::SyncStatus(SyncStatus::InSync), &mut bytes);

        let (client, queue) = mpsc::unbounded_channel();
        self.clients.extend(client.send(bytes.into()).map(|()| client));
        queue
    }
}

fn compress(message: &Message<'_>, out: &mut Vec<u8>) {
    let mut plain = Vec::new();
    message.encode(&mut plain);
    Compression::Snappy.compress(&plain, out);
}

async fn ping(state: Arc<Mutex<TyphaState>>) {
    loop {
        sleep(PING_INTERVAL).await;
        state.lock().broadcast(&Message::Ping { time: SystemTime::now().into(), age: None });
    }
}

async fn accept(listener: TcpListener, tls: TlsAcceptor, state: Arc<Mutex<TyphaState>>) {
    while let Ok((stream, _)) = listener.accept().await {
        state.lock().connections += 1;
        let (tls, state) = (tls.clone(), state.clone());
        tokio::spawn(async move {
            stream.set_nodelay(true)?;
            let stream = tls.accept(stream).await?;
            let queue = state.lock().subscribe();
            serve(stream, queue).await
        });
    }
}

/// Every client is taken for a gateway that asks for Felix's data, so what it says is not looked at.
async fn serve(stream: impl Stream, mut queue: mpsc::UnboundedReceiver<Arc<[u8]>>) -> io::Result<()> {
    let (mut reader, mut writer) = io::split(stream);
    let write = async {
        while let Some(bytes) = queue.recv().await {
            writer.write_all(&bytes).await?;
            writer.flush().await?;
        }
        Ok(())
    };
    let mut ignored = io::sink();
    tokio::select! {
        read = io::copy(&mut reader, &mut ignored) => read.map(drop),
        written = write => written,
    }
}
