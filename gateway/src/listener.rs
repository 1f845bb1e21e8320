//! Listening sockets, and accepting from them without spinning.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs},
    time::Duration,
};

use anyhow::{Context, Result};
use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::net::TcpStream;
use tracing::warn;

use crate::metrics::Metrics;

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;
/// Without it a stalled client holds megabytes of kernel memory.
const UNSENT_IN_KERNEL: u32 = 64 * 1024;
/// Ends a watch whose client is gone or has stopped reading. Streams have their own pings.
const DEAD_PEER: Duration = Duration::from_secs(120);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Binds `count` sockets to one address. The kernel spreads connections over them.
pub fn bind(host: Option<&str>, setting: &str, port: u16, count: usize) -> Result<Vec<TcpListener>> {
    let addresses: Vec<SocketAddr> = match host {
        Some(host) => (host.trim_matches(['[', ']']), port)
            .to_socket_addrs()
            .with_context(|| format!("SERVAL_HOST: {host:?} is not an address"))?
            .collect(),
        None => vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()],
    };
    let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
    for address in addresses {
        // Sockets that share a port would share it with another gateway too, so first see that it is free.
        match socket(address, false).and_then(|probe| TcpListener::from(probe).local_addr()) {
            Ok(address) => return Ok((0..count).map(|_| listen(address)).collect::<io::Result<_>>()?),
            Err(error) => failure = error,
        }
        if failure.kind() == io::ErrorKind::AddrInUse {
            break;
        }
    }
    Err(failure)
        .with_context(|| format!("{setting}: cannot listen on port {port} of SERVAL_HOST {}", host.unwrap_or("*")))
}

fn socket(address: SocketAddr, shared: bool) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(shared)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

/// Accepted sockets inherit these options, which saves six system calls on each.
fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = socket(address, true)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(DEAD_PEER / 2).with_interval(DEAD_PEER / 8))?;
    // Sandboxed kernels lack these two, and the gateway is correct without them.
    let _ = socket.set_tcp_notsent_lowat(UNSENT_IN_KERNEL);
    let _ = socket.set_tcp_user_timeout(Some(DEAD_PEER));
    socket.listen(BACKLOG)?;
    // Each flight of a handshake is answered at once, and the answer acknowledges it. `listen` resets this option.
    // Only a client under Nagle's algorithm that splits its first flight into small writes waits for it, 40 ms once.
    let _ = socket.set_tcp_quickack(false);
    Ok(socket.into())
}

/// The next connection. Out of descriptors, the listener stays readable, so each failure is followed by a pause.
pub async fn accept(listener: &tokio::net::TcpListener, metrics: &Metrics) -> (TcpStream, SocketAddr) {
    let mut warned = false;
    loop {
        match listener.accept().await {
            Ok((stream, peer)) => return (stream, SocketAddr::new(peer.ip().to_canonical(), peer.port())),
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                metrics.accept_errors.inc();
                if !std::mem::replace(&mut warned, true) {
                    warn!(%error, "cannot accept connections; trying again every {ACCEPT_PAUSE:?}");
                }
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}
