//! Both ends of a connection, for tests of what ends it.

use std::{
    cell::Cell,
    io::{ErrorKind, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream, UdpSocket},
    time::Duration,
};

use crate::process::PATIENCE;

/// Over a veth pair a packet arrives within the call that sends it, so a short wait shows that it never will.
const SILENCE: Duration = Duration::from_millis(50);

pub struct TcpTalk {
    pub client: TcpStream,
    pub server: TcpStream,
}

fn passes(mut from: &TcpStream, mut to: &TcpStream, patience: Duration) -> bool {
    to.set_read_timeout(Some(patience)).unwrap();
    from.write_all(b"x").is_ok() && to.read_exact(&mut [0]).is_ok()
}

/// Waits until its program learns that the connection has ended.
pub fn is_told(mut end: &TcpStream) -> bool {
    end.set_read_timeout(Some(PATIENCE)).unwrap();
    !matches!(end.read(&mut [0]).map_err(|error| error.kind()), Ok(1) | Err(ErrorKind::WouldBlock))
}

impl TcpTalk {
    pub fn new(client: impl Into<TcpStream>, listener: &TcpListener) -> Self {
        Self { client: client.into(), server: listener.accept().unwrap().0 }
    }

    pub fn goes_on(&self) -> bool {
        passes(&self.server, &self.client, PATIENCE) && passes(&self.client, &self.server, PATIENCE)
    }

    /// The server speaks first, since its packet could pass for an outgoing one. Both ends must then know.
    pub fn has_ended(&self) -> bool {
        let is_silent = !passes(&self.server, &self.client, SILENCE) && !passes(&self.client, &self.server, SILENCE);
        is_silent && is_told(&self.server) && is_told(&self.client)
    }
}

pub struct UdpTalk {
    client: UdpSocket,
    server: UdpSocket,
    to: SocketAddr,
    /// The client's address, as the server last saw it.
    from: Cell<SocketAddr>,
}

fn arrives(from: &UdpSocket, address: SocketAddr, at: &UdpSocket) -> Option<SocketAddr> {
    at.set_read_timeout(Some(SILENCE)).unwrap();
    from.send_to(b"x", address).ok()?;
    Some(at.recv_from(&mut [0]).ok()?.1)
}

impl UdpTalk {
    /// The client sends to `to`, and the server answers.
    pub fn new(client: UdpSocket, to: SocketAddr, server: UdpSocket) -> Self {
        client.send_to(b"x", to).unwrap();
        server.set_read_timeout(Some(PATIENCE)).unwrap();
        let from = server.recv_from(&mut [0]).unwrap().1.into();
        let talk = Self { client, server, to, from };
        assert!(talk.server_is_heard());
        talk
    }

    pub fn client_is_heard(&self) -> bool {
        arrives(&self.client, self.to, &self.server).map(|from| self.from.set(from)).is_some()
    }

    pub fn server_is_heard(&self) -> bool {
        arrives(&self.server, self.from.get(), &self.client).is_some()
    }

    pub fn goes_on(&self) -> bool {
        self.client_is_heard() && self.server_is_heard()
    }

    pub fn has_ended(&self) -> bool {
        !self.server_is_heard() && !self.client_is_heard()
    }
}
