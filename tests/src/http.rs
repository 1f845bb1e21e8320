//! HTTP/1.1 written by hand, so that a test can send what no client library would.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    sync::Arc,
};

use rustls::{ClientConfig, ClientConnection, StreamOwned};
use serval_tls::{Bundle, KeyPair, Verifier};

use crate::process::PATIENCE;

pub type Tls = StreamOwned<ClientConnection, TcpStream>;

pub const UPGRADE: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
    Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n";

pub fn connect(address: SocketAddr, ca: Bundle, keys: Option<&KeyPair>) -> Tls {
    connect_with(address, serval_tls::client_config(Verifier::host_name(ca), keys))
}

/// The handshake happens at the first read or write.
pub fn connect_with(address: SocketAddr, config: ClientConfig) -> Tls {
    let tcp = TcpStream::connect(address).unwrap();
    tcp.set_read_timeout(Some(PATIENCE)).and(tcp.set_write_timeout(Some(PATIENCE))).and(tcp.set_nodelay(true)).unwrap();
    StreamOwned::new(ClientConnection::new(Arc::new(config), address.ip().into()).unwrap(), tcp)
}

/// A request's head. An empty token sends no `Authorization`.
pub fn head(method_and_path: &str, token: &str, headers: &str) -> String {
    let authorization = if token.is_empty() { String::new() } else { format!("Authorization: Bearer {token}\r\n") };
    format!("{method_and_path} HTTP/1.1\r\nHost: gateway\r\n{authorization}{headers}\r\n")
}

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        header(&self.head, name)
    }

    /// Checks the status, and that the body holds `text`.
    #[track_caller]
    pub fn expect(&self, status: u16, text: &str) -> &Self {
        assert!(self.status == status && self.body.contains(text), "expected {status} with {text:?}, got {self:?}");
        self
    }
}

pub fn header<'h>(head: &'h str, name: &str) -> Option<&'h str> {
    let mut pairs = head.lines().filter_map(|line| line.split_once(':'));
    pairs.find(|(found, _)| found.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
}

pub fn exchange(stream: &mut (impl Read + Write), request: &[u8]) -> Response {
    stream.write_all(request).and_then(|()| stream.flush()).unwrap();
    response(stream)
}

pub fn response(stream: &mut impl Read) -> Response {
    let head = read_head(stream).expect("no response");
    let body = read_body(stream, &head).expect("the response's body broke off");
    Response { status: head[9..12].parse().unwrap(), head, body: String::from_utf8_lossy(&body).into_owned() }
}

/// Reads no further than the head's end. `None` if the stream ends first.
pub fn read_head(stream: &mut impl Read) -> Option<String> {
    read_through(stream, b"\r\n\r\n")
}

/// `None` unless the whole body came.
pub fn read_body(stream: &mut impl Read, head: &str) -> Option<Vec<u8>> {
    let mut body = vec![0; header(head, "content-length").map_or(0, |length| length.parse().unwrap())];
    stream.read_exact(&mut body).ok()?;
    while header(head, "transfer-encoding").is_some() {
        match read_chunk(stream)? {
            chunk if chunk.is_empty() => break,
            chunk => body.extend(chunk),
        }
    }
    Some(body)
}

pub fn read_chunk(stream: &mut impl Read) -> Option<Vec<u8>> {
    let size = usize::from_str_radix(read_through(stream, b"\r\n")?.trim(), 16).unwrap();
    let mut chunk = vec![0; size + 2];
    stream.read_exact(&mut chunk).ok()?;
    chunk.truncate(size);
    Some(chunk)
}

fn read_through(stream: &mut impl Read, end: &[u8]) -> Option<String> {
    let (mut bytes, mut byte) = (Vec::new(), [0]);
    while !bytes.ends_with(end) {
        stream.read_exact(&mut byte).ok()?;
        bytes.push(byte[0]);
    }
    Some(String::from_utf8_lossy(&bytes).into_owned())
}
