//! What the baselines share, so that they differ only in how they send.
//!
//! Each takes a certificate, its key and a Unix socket, and logs its address. From the socket it reads messages with
//! a four-byte length in front. The first greets each client, and every later one goes to all of them. A baseline has
//! no store, WebSocket, pings or receives, and fails if a client does not keep up.

use std::{
    fs,
    io::{Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    os::unix::net::UnixStream,
    sync::{Arc, mpsc},
    thread,
};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustls::{ServerConfig, server::UnbufferedServerConnection, unbuffered::ConnectionState};
use serval_tls::KeyPair;

/// Sends in one submission, as in the gateway.
pub const ROUND: usize = 128;
/// What TLS adds to a record.
const OVERHEAD: usize = 29;

pub struct Tls(UnbufferedServerConnection);

impl Tls {
    /// Shakes hands, blocking.
    pub fn accept(stream: &mut (impl Read + Write), config: Arc<ServerConfig>) -> Result<Self> {
        let (mut connection, mut input, mut scratch) =
            (UnbufferedServerConnection::new(config)?, Vec::new(), [0; 8192]);
        let mut output = Vec::new();
        while connection.is_handshaking() {
            let status = connection.process_tls_records(&mut input);
            let (discard, wants_input) = match status.state? {
                ConnectionState::EncodeTlsData(mut data) => {
                    let length = data.encode(&mut scratch)?;
                    output.extend_from_slice(&scratch[..length]);
                    (status.discard, false)
                }
                ConnectionState::TransmitTlsData(data) => {
                    stream.write_all(&std::mem::take(&mut output))?;
                    data.done();
                    (status.discard, false)
                }
                // The client's hello, which nobody reads.
                ConnectionState::ReadTraffic(mut traffic) => {
                    while traffic.next_record().is_some() {}
                    (status.discard, false)
                }
                _ => (status.discard, true),
            };
            input.drain(..discard);
            if wants_input && connection.is_handshaking() {
                let count = stream.read(&mut scratch)?;
                ensure!(count > 0, "the client left");
                input.extend_from_slice(&scratch[..count]);
            }
        }
        Ok(Self(connection))
    }

    /// Appends one record.
    pub fn seal(&mut self, plain: &[u8], wire: &mut Vec<u8>) -> Result<()> {
        let ConnectionState::WriteTraffic(mut traffic) = self.0.process_tls_records(&mut []).state? else {
            bail!("it is closed")
        };
        let start = wire.len();
        wire.resize(start + plain.len() + OVERHEAD, 0);
        let length = traffic.encrypt(plain, &mut wire[start..])?;
        wire.truncate(start + length);
        Ok(())
    }
}

pub struct Broadcaster {
    feed: UnixStream,
    greeted: mpsc::Receiver<(TcpStream, Tls)>,
}

impl Broadcaster {
    /// Greets clients on a thread of its own.
    pub fn start() -> Result<Self> {
        let [_, cert, key, feed] =
            Vec::from_iter(std::env::args()).try_into().ok().context("usage: CERT KEY SOCKET")?;
        let keys = KeyPair::from_pem(&fs::read_to_string(cert)?, &fs::read_to_string(key)?)?;
        let (config, maximum) = (Arc::new(serval_tls::server_config(&keys, None)), getrlimit(Resource::Nofile).maximum);
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        let listener = TcpListener::bind(SocketAddr::from((Ipv4Addr::LOCALHOST, 0)))?;
        rustix::net::listen(&listener, 4096)?;
        let (sender, greeted) = mpsc::channel();
        let mut broadcaster = Self { feed: UnixStream::connect(feed)?, greeted };
        eprintln!("baseline listening address={}", listener.local_addr()?);

        let greeting = broadcaster.next_message()?;
        let greet = move |mut stream: TcpStream| {
            stream.set_nodelay(true)?;
            let (mut tls, mut wire) = (Tls::accept(&mut stream, config.clone())?, Vec::new());
            tls.seal(&greeting, &mut wire)?;
            // It is handed over first, so that a client that has been greeted misses no message.
            let mut same = stream.try_clone()?;
            sender.send((stream, tls))?;
            anyhow::Ok(same.write_all(&wire)?)
        };
        thread::spawn(move || listener.incoming().flatten().for_each(|stream| drop(greet(stream))));
        Ok(broadcaster)
    }

    pub fn next_message(&mut self) -> Result<Vec<u8>> {
        let mut length = [0; 4];
        self.feed.read_exact(&mut length)?;
        let mut message = vec![0; u32::from_le_bytes(length) as usize];
        Ok(self.feed.read_exact(&mut message).map(|()| message)?)
    }

    pub fn new_clients(&self) -> impl Iterator<Item = (TcpStream, Tls)> {
        self.greeted.try_iter()
    }
}
