//! The client's HTTP exchanges on the way to a tunnel: a proxy's CONNECT, and the WebSocket upgrade.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderValue, StatusCode, Uri};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::client::TlsStream;
use tungstenite::handshake::{client::generate_key, derive_accept_key};

use crate::{Stream, dial::stage};

const MAX_HEAD: usize = 16 * 1024;
const MAX_HEADERS: usize = 100;
const MAX_REASON: usize = 512;
/// A broken middlebox must not keep a host away for longer than this.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(120);

/// The application protocol that only a gateway selects. It is HTTP/1.1, with nothing in between that could object to
/// the tunnel's first bytes coming right behind the upgrade request.
pub const ALPN: &[u8] = b"serval-tunnel";

/// The header in which a client shows the proof that a gateway has given it.
pub const PROOF_HEADER: &str = "serval-proof";

/// What a tunnel's client offers in its TLS handshake.
pub fn protocols() -> Vec<Vec<u8>> {
    vec![ALPN.to_vec(), b"http/1.1".to_vec()]
}

/// An HTTP answer other than the one that opens the way.
#[derive(Debug, thiserror::Error)]
#[error("the answer was {status} {reason}")]
pub struct TunnelRefused {
    pub status: StatusCode,
    pub retry_after: Option<Duration>,
    reason: String,
}

/// Opens `GET /typha` under `server`. Returns what arrived behind the answer, which starts the WebSocket stream.
pub async fn upgrade(stream: &mut impl Stream, server: &Uri, authorization: &HeaderValue) -> Result<Vec<u8>> {
    open(stream, server, authorization, None, &[]).await
}

/// As [`upgrade`]. If TLS ends at a gateway, `opening` is called, and what it gives goes along with the request.
/// `proof` must be fit for a header.
pub async fn upgrade_early(
    stream: &mut TlsStream<impl Stream>,
    server: &Uri,
    authorization: &HeaderValue,
    proof: Option<&str>,
    opening: impl FnOnce() -> Vec<u8>,
) -> Result<Vec<u8>> {
    let opening = if stream.get_ref().1.alpn_protocol() == Some(ALPN) { opening() } else { Vec::new() };
    open(stream, server, authorization, proof, &opening).await
}

async fn open(
    stream: &mut impl Stream,
    server: &Uri,
    authorization: &HeaderValue,
    proof: Option<&str>,
    opening: &[u8],
) -> Result<Vec<u8>> {
    let key = generate_key();
    let proof = proof.map(|proof| format!("{PROOF_HEADER}: {proof}\r\n")).unwrap_or_default();
    let request = format!(
        "GET {}/typha HTTP/1.1\r\nHost: {}\r\nUser-Agent: serval/{}\r\nAuthorization: {}\r\nConnection: Upgrade\r\n\
         Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {key}\r\n{proof}\r\n",
        server.path().trim_end_matches('/'),
        server.authority().context("the server has no host")?,
        env!("CARGO_PKG_VERSION"),
        authorization.to_str()?,
    );
    let exchange = async {
        let answer = exchange(stream, &[request.as_bytes(), opening].concat(), StatusCode::SWITCHING_PROTOCOLS).await?;
        ensure!(
            answer.accept == Some(derive_accept_key(key.as_bytes())),
            "the answer has a wrong Sec-WebSocket-Accept"
        );
        Ok(answer.rest)
    };
    stage(|| "opening the tunnel".to_owned(), exchange).await
}

/// Asks an HTTP proxy for a connection to `host` and `port`.
pub(crate) async fn connect_through(
    proxy: &mut impl Stream,
    host: &str,
    port: u16,
    credentials: Option<&(Vec<u8>, Vec<u8>)>,
) -> Result<()> {
    let mut request = format!("CONNECT {host}:{port} HTTP/1.1\r\nHost: {host}:{port}\r\n");
    if let Some((user, password)) = credentials {
        let basic = BASE64_STANDARD.encode([&user[..], b":", password].concat());
        request += &format!("Proxy-Authorization: Basic {basic}\r\n");
    }
    request += "\r\n";
    // Flattened, so that a proxy's 403 is not taken for the gateway's.
    exchange(proxy, request.as_bytes(), StatusCode::OK).await.map(drop).map_err(|error| anyhow!("{error:#}"))
}

struct ResponseHead {
    accept: Option<String>,
    rest: Vec<u8>,
}

async fn exchange(stream: &mut impl Stream, request: &[u8], wanted: StatusCode) -> Result<ResponseHead> {
    stream.write_all(request).await?;
    stream.flush().await?;
    let mut received = Vec::with_capacity(1024);
    loop {
        ensure!(stream.read_buf(&mut received).await? > 0, "the connection closed before an answer");
        if let Some(answer) = parse(&received, wanted)? {
            return Ok(answer);
        }
        ensure!(received.len() < MAX_HEAD, "the answer's head is over {MAX_HEAD} bytes");
    }
}

fn parse(received: &[u8], wanted: StatusCode) -> Result<Option<ResponseHead>> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut response = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(length) = response.parse(received).context("the answer is not HTTP")? else {
        return Ok(None);
    };
    let header = |name: &str| {
        let found = response.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name))?;
        Some(String::from_utf8_lossy(found.value).trim().to_owned())
    };
    let (status, rest) = (StatusCode::from_u16(response.code.unwrap_or_default())?, &received[length..]);
    if status != wanted {
        let seconds = header("retry-after").and_then(|value| value.parse().ok());
        let retry_after = seconds.map(|seconds| Duration::from_secs(seconds).min(MAX_RETRY_AFTER));
        let reason = String::from_utf8_lossy(&rest[..rest.len().min(MAX_REASON)]).replace(char::is_control, " ");
        bail!(TunnelRefused { status, retry_after, reason });
    }
    Ok(Some(ResponseHead { accept: header("sec-websocket-accept"), rest: rest.to_vec() }))
}
