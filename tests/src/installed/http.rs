//! Plain HTTP on loopback, for `kubectl proxy` and health ports. Polling with kubectl itself would starve the servers.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
};

use crate::process::PATIENCE;

/// The status and the body. `None` when nothing answers.
pub fn request(address: SocketAddr, method: &str, path: &str, content_type: &str, body: &str) -> Option<(u16, String)> {
    let mut socket = TcpStream::connect(address).ok()?;
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let head = format!("{method} {path} HTTP/1.0\r\nHost: localhost\r\nContent-Type: {content_type}\r\n");
    socket.write_all(format!("{head}Content-Length: {}\r\n\r\n{body}", body.len()).as_bytes()).ok()?;
    let mut answer = String::new();
    socket.read_to_string(&mut answer).ok()?;
    Some((answer.split(' ').nth(1)?.parse().ok()?, answer.split_once("\r\n\r\n")?.1.to_owned()))
}

pub fn get(address: SocketAddr, path: &str) -> Option<(u16, String)> {
    request(address, "GET", path, "text/plain", "")
}

/// The sum of the series whose line starts with `prefix` and holds `label`.
pub fn metric(address: SocketAddr, prefix: &str, label: &str) -> f64 {
    let text = get(address, "/metrics").unwrap_or_default().1;
    let series = text.lines().filter(|line| line.starts_with(prefix) && line.contains(label));
    series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}
