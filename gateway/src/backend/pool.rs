//! Pooled HTTP connections to the API server and to the log receiver.

use std::{
    error::Error,
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use anyhow::{Result, anyhow};
use bytes::Bytes;
use http::{
    Request, Response, Uri,
    header::{AUTHORIZATION, USER_AGENT},
    request::Builder,
};
use http_body_util::{BodyExt, Limited, combinators::UnsyncBoxBody};
use hyper::{body::Incoming, rt::ReadBufCursor};
use hyper_util::{
    client::legacy::{
        Client,
        connect::{Connected, Connection},
    },
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use parking_lot::Mutex;
use serval_files::Live;
use serval_net::{Stream, dial};
use socket2::SockRef;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::targets::Target;
use crate::tls::HTTP2;

pub type BoxError = Box<dyn Error + Send + Sync>;
pub type Body = UnsyncBoxBody<Bytes, BoxError>;

/// Requests on one HTTP/2 connection. It is the API server's default; past a server's limit, requests would queue
/// behind watches that never end.
const STREAMS_PER_CONNECTION: usize = 100;
/// What a client that has stopped reading can make us hold of one response.
const STREAM_WINDOW: u32 = 128 * 1024;
const HTTP1_BUFFER: usize = 64 * 1024;
const IDLE_CONNECTIONS: usize = 8;
/// Under fluent-bit's 10 s, so that no batch is sent just as it closes.
const IDLE_TIMEOUT: Duration = Duration::from_secs(8);
const KEEPALIVE: Duration = Duration::from_secs(15);
/// Without it, each upload to a backend that has hung holds megabytes of kernel memory.
const UNSENT_IN_KERNEL: u32 = 64 * 1024;
/// Frees a connection whose backend takes no more, soon after its request has been given up.
const STUCK: Duration = Duration::from_secs(70);

/// One worker's connections to a target. When its files change, new requests get new connections.
pub struct Backend {
    target: Arc<Live<Target>>,
    pool: Mutex<ConnectionPool>,
}

struct ConnectionPool {
    connector: Connector,
    clients: Vec<Arc<PooledClient>>,
}

/// A client with one HTTP/2 connection or several of HTTP/1.
struct PooledClient {
    client: Client<Connector, Body>,
    http2: bool,
    /// One for each further request that it takes.
    places: Arc<Semaphore>,
}

/// One request's place on a connection. It also keeps that connection open when the pool has let go of it.
pub struct Reservation {
    pooled: Arc<PooledClient>,
    _place: OwnedSemaphorePermit,
}

impl PooledClient {
    fn new(connector: Connector, http2: bool) -> Self {
        let client = Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(IDLE_CONNECTIONS)
            .http1_max_buf_size(HTTP1_BUFFER)
            // Knowing this ahead lets a burst of requests share one handshake.
            .http2_only(http2)
            .http2_initial_stream_window_size(STREAM_WINDOW)
            // Room for every stream's window, so that one stalled reader holds up no other.
            .http2_initial_connection_window_size(STREAM_WINDOW * STREAMS_PER_CONNECTION as u32)
            .http2_max_send_buf_size(HTTP1_BUFFER)
            .http2_keep_alive_interval(KEEPALIVE)
            .http2_keep_alive_timeout(KEEPALIVE)
            .build(connector);
        Self { client, http2, places: Arc::new(Semaphore::new(STREAMS_PER_CONNECTION)) }
    }

    fn reserve(self: &Arc<Self>) -> Option<Reservation> {
        let place = self.places.clone().try_acquire_owned().ok()?;
        Some(Reservation { pooled: self.clone(), _place: place })
    }
}

impl Backend {
    pub fn new(target: Arc<Live<Target>>) -> Self {
        Self { pool: Mutex::new(ConnectionPool::new(target.get())), target }
    }

    /// Sends a request whose URI is a path. Keep the reservation until the response's body ends.
    pub async fn send(&self, mut request: Request<Body>) -> Result<(Response<Incoming>, Reservation)> {
        let target = self.target.get();
        let path = format!("{}{}", target.base.path().trim_end_matches('/'), request.uri());
        let mut parts = target.base.clone().into_parts();
        parts.path_and_query = Some(path.try_into()?);
        *request.uri_mut() = parts.try_into()?;
        if request.extensions().get::<CallersToken>().is_some() {
            // The API server would go by the certificate, and so run the request as the gateway.
            let has_certificate = target.tls.as_ref().is_some_and(|(_, tls)| tls.client_auth_cert_resolver.has_certs());
            anyhow::ensure!(
                !has_certificate,
                "a claim cannot be passed on, as the gateway's kubeconfig has a client certificate"
            );
        } else {
            request.headers_mut().extend(target.authorization.clone().map(|value| (AUTHORIZATION, value)));
        }
        let reservation = self.reserve(target);
        Ok((reservation.pooled.client.request(request).await?, reservation))
    }

    /// Sends a request of the gateway's own to the API server.
    pub async fn ask(&self, head: Builder, body: String) -> Result<(Response<Incoming>, Reservation)> {
        let head = head.header(USER_AGENT, concat!("serval-gateway/", env!("CARGO_PKG_VERSION")));
        self.send(head.body(body.map_err(Into::into).boxed_unsync())?).await
    }

    fn reserve(&self, target: Arc<Target>) -> Reservation {
        let mut pool = self.pool.lock();
        if !Arc::ptr_eq(&pool.connector.target, &target) {
            *pool = ConnectionPool::new(target);
        }
        let http2 = pool.connector.speaks_http2.load(Relaxed);
        pool.clients.retain(|pooled| http2 || !pooled.http2);
        pool.clients.iter().find_map(PooledClient::reserve).unwrap_or_else(|| {
            let pooled = Arc::new(PooledClient::new(pool.connector.clone(), http2));
            pool.clients.push_mut(pooled).reserve().expect("a new client has every place free")
        })
    }
}

/// A whole body, of at most `limit` bytes.
pub async fn read_body(body: Incoming, limit: usize) -> Result<Bytes> {
    Ok(Limited::new(body, limit).collect().await.map_err(|error| anyhow!(error))?.to_bytes())
}

/// The extension of a request that has its caller's `Authorization`, and must not get the gateway's.
#[derive(Clone, Copy)]
pub struct CallersToken;

impl ConnectionPool {
    fn new(target: Arc<Target>) -> Self {
        Self { connector: Connector { target, speaks_http2: Arc::default() }, clients: Vec::new() }
    }
}

#[derive(Clone)]
struct Connector {
    target: Arc<Target>,
    /// What the last handshake agreed on.
    speaks_http2: Arc<AtomicBool>,
}

impl tower_service::Service<Uri> for Connector {
    type Response = BackendConnection;
    type Error = anyhow::Error;
    type Future = Pin<Box<dyn Future<Output = Result<BackendConnection>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let Self { target, speaks_http2 } = self.clone();
        Box::pin(async move {
            let tcp = target.proxy.connect(&target.base).await?;
            // Sandboxed kernels lack these two, and the gateway is correct without them.
            let _ = SockRef::from(&tcp).set_tcp_notsent_lowat(UNSENT_IN_KERNEL);
            let _ = SockRef::from(&tcp).set_tcp_user_timeout(Some(STUCK));
            let Some((name, config)) = target.tls.clone() else {
                return Ok(BackendConnection { io: TokioIo::new(Box::new(tcp)), http2: false });
            };
            let tls = dial::tls(tcp, name, config).await?;
            let http2 = tls.get_ref().1.alpn_protocol() == Some(HTTP2);
            speaks_http2.store(http2, Relaxed);
            Ok(BackendConnection { io: TokioIo::new(Box::new(tls)), http2 })
        })
    }
}

struct BackendConnection {
    io: TokioIo<Box<dyn Stream>>,
    http2: bool,
}

impl Connection for BackendConnection {
    fn connected(&self) -> Connected {
        if self.http2 { Connected::new().negotiated_h2() } else { Connected::new() }
    }
}

impl hyper::rt::Read for BackendConnection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: ReadBufCursor<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(cx, buf)
    }
}

impl hyper::rt::Write for BackendConnection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
