//! A client's own address, where a balancer that is trusted passes it on. It is shown, and no right depends on it.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use http::HeaderMap;
use ipnet::IpNet;
use ppp::{v1, v2};
use tokio::{io::AsyncReadExt, net::TcpStream};

/// The most that the specification allows.
const MAX_V1_BYTES: usize = 107;
/// The part of a v2 header that ends with the length of the rest.
const V2_START: usize = 16;
/// Cloud balancers add about a hundred bytes of their own to the addresses.
const MAX_V2_BYTES: usize = 2048;
/// The entries of `X-Forwarded-For` that are looked at, from its end.
const MAX_HOPS: usize = 16;

/// The addresses of balancers that are believed.
#[derive(Clone)]
pub struct TrustedBalancers(Arc<[IpNet]>);

impl TrustedBalancers {
    pub fn new(ranges: &[IpNet]) -> Self {
        Self(ranges.into())
    }

    fn has(&self, address: IpAddr) -> bool {
        self.0.iter().any(|range| range.contains(&address))
    }

    /// Reads a PROXY header, and not a byte beyond it. A connection may have none: the API server's pod proxy, which is
    /// how `servalctl` comes, often shares the balancer's range.
    pub async fn read_header(&self, tcp: &mut TcpStream, peer: SocketAddr) -> io::Result<SocketAddr> {
        let mut first = [0];
        if self.has(peer.ip()) {
            tcp.peek(&mut first).await?;
        }
        let client = match first {
            [b'P'] => read_v1(tcp).await?,
            [b'\r'] => read_v2(tcp).await?,
            _ => None,
        };
        Ok(client.map_or(peer, |client| SocketAddr::new(client.ip().to_canonical(), client.port())))
    }

    /// The last address that a trusted proxy has added. All before it is the client's own word. Its port is 0.
    pub fn forwarded_for(&self, headers: &HeaderMap, peer: SocketAddr) -> SocketAddr {
        let lines = headers.get_all("x-forwarded-for").into_iter().rev();
        let mut hops = lines.flat_map(|line| line.to_str().unwrap_or_default().rsplit(',')).take(MAX_HOPS);
        let mut client = peer;
        while self.has(client.ip())
            && let Some(hop) = hops.next().map(str::trim)
            && let Some(address) = hop.parse().ok().or_else(|| Some(hop.parse::<SocketAddr>().ok()?.ip()))
        {
            client = SocketAddr::new(IpAddr::to_canonical(&address), 0);
        }
        client
    }
}

fn malformed(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

/// `None` for a balancer's own health check.
async fn read_v1(tcp: &mut TcpStream) -> io::Result<Option<SocketAddr>> {
    let (mut line, mut length) = ([0; MAX_V1_BYTES], 0);
    while !line[..length].ends_with(b"\n") {
        if length == MAX_V1_BYTES {
            return Err(malformed(format!("it is over {MAX_V1_BYTES} bytes")));
        }
        let waiting = tcp.peek(&mut line[length..]).await?;
        let count =
            line[length..][..waiting].iter().position(|byte| *byte == b'\n').map_or(waiting.max(1), |at| at + 1);
        length += tcp.read_exact(&mut line[length..][..count]).await?;
    }
    Ok(match v1::Header::try_from(&line[..length]).map_err(malformed)?.addresses {
        v1::Addresses::Tcp4(ends) => Some((ends.source_address, ends.source_port).into()),
        v1::Addresses::Tcp6(ends) => Some((ends.source_address, ends.source_port).into()),
        v1::Addresses::Unknown => None,
    })
}

async fn read_v2(tcp: &mut TcpStream) -> io::Result<Option<SocketAddr>> {
    let mut bytes = vec![0; V2_START];
    tcp.read_exact(&mut bytes).await?;
    let length = V2_START + usize::from(u16::from_be_bytes([bytes[V2_START - 2], bytes[V2_START - 1]]));
    if !bytes.starts_with(v2::PROTOCOL_PREFIX) {
        return Err(malformed("it has no signature"));
    } else if length > MAX_V2_BYTES {
        return Err(malformed(format!("it is over {MAX_V2_BYTES} bytes")));
    }
    bytes.resize(length, 0);
    tcp.read_exact(&mut bytes[V2_START..]).await?;
    let header = v2::Header::try_from(&bytes[..]).map_err(malformed)?;
    Ok(match (header.command, header.addresses) {
        (v2::Command::Proxy, v2::Addresses::IPv4(ends)) => Some((ends.source_address, ends.source_port).into()),
        (v2::Command::Proxy, v2::Addresses::IPv6(ends)) => Some((ends.source_address, ends.source_port).into()),
        _ => None,
    })
}

#[test]
fn only_what_trusted_proxies_have_added_is_believed() {
    let trusted = TrustedBalancers::new(&["10.0.0.0/8".parse().unwrap()]);
    for (peer, lines, client) in [
        ("10.0.0.1:9", &["198.51.100.1, 192.0.2.7"][..], "192.0.2.7:0"),
        ("10.0.0.1:9", &["198.51.100.1", "192.0.2.7:80,10.0.0.2"], "192.0.2.7:0"),
        ("10.0.0.1:9", &["::ffff:192.0.2.7"], "192.0.2.7:0"),
        ("10.0.0.1:9", &["192.0.2.7, unknown"], "10.0.0.1:9"),
        ("10.0.0.1:9", &[], "10.0.0.1:9"),
        ("192.0.2.1:9", &["192.0.2.7"], "192.0.2.1:9"),
    ] {
        let headers = lines.iter().map(|line| ("x-forwarded-for".parse().unwrap(), line.parse().unwrap())).collect();
        assert_eq!(trusted.forwarded_for(&headers, peer.parse().unwrap()).to_string(), client);
    }
}
