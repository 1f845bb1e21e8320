//! One HTTPS connection, from its handshake to its close or its upgrade.

use std::{convert::Infallible, future::poll_fn, pin::Pin, sync::Arc, time::Duration};

use http::{Request, StatusCode};
use hyper::{
    body::Incoming,
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use serval_protocol::websocket::Transport;
use tokio::{io::AsyncWriteExt, time::timeout};
use tracing::debug;

use super::{
    activity::{Activity, Overdue, WatchedConnection},
    failure::HttpFailure,
    router::HttpRouter,
};
use crate::{
    fanout::Arrival,
    metrics::Metrics,
    tls::{HTTP2, TlsStream},
};

/// A request's line and headers. Past it, or past 100 headers, the answer is 431.
const MAX_HEAD: usize = 32 * 1024;
/// Requests at once on one HTTP/2 connection. Clients open another connection for more.
const MAX_STREAMS: u32 = 100;
/// What is held of a body in each direction.
const BUFFER: usize = 64 * 1024;
/// How much of an upload may be on its way: 2.5 MB/s at 100 ms.
const STREAM_WINDOW: u32 = 256 * 1024;
const CONNECTION_WINDOW: u32 = 4 * STREAM_WINDOW;
const KEEPALIVE: Duration = Duration::from_secs(25);
/// How long requests under way get once a connection is overdue. It covers both reviews of a first request.
const GRACE: Duration = Duration::from_secs(11);
/// Closing with input unread resets the connection, and the client may then never see why it was refused.
const LINGER: Duration = Duration::from_secs(2);

/// Answers requests until the connection ends or is upgraded to a tunnel.
pub async fn serve(router: &Arc<HttpRouter>, stream: TlsStream, activity: Arc<Activity>) -> Option<Arrival> {
    if stream.alpn() == Some(HTTP2) {
        Box::pin(serve_http2(router, stream, &activity)).await;
        None
    } else {
        Box::pin(serve_http1(router, stream, &activity)).await
    }
}

async fn serve_http1(router: &Arc<HttpRouter>, stream: TlsStream, activity: &Arc<Activity>) -> Option<Arrival> {
    let service = service_fn(|request: Request<Incoming>| {
        let answer = router.clone().answer(request, activity.clone());
        Box::pin(async { Ok::<_, Infallible>(answer.await) })
    });
    let mut builder = http1::Builder::new();
    builder.max_header_size(MAX_HEAD).max_buf_size(BUFFER).header_read_timeout(None);
    let mut connection =
        builder.serve_connection(TokioIo::new(WatchedConnection { stream, activity: activity.clone() }), service);

    let mut overdue = None;
    let ended = loop {
        tokio::select! {
            ended = poll_fn(|cx| connection.poll_without_shutdown(cx)) => break ended,
            why = activity.overdue() => {
                // A first request that waits for its review is not late, and it is the last if it fails.
                if why == Overdue::Authentication && activity.has_requests() {
                    match timeout(GRACE, poll_fn(|cx| connection.poll_without_shutdown(cx))).await {
                        Ok(ended) => break ended,
                        Err(_) if activity.is_authenticated() => continue,
                        Err(_) => return None,
                    }
                }
                overdue = Some(why);
                break Ok(());
            }
        }
    };

    let http1::Parts { io, read_buf, .. } = connection.into_parts();
    let (mut stream, peer) = (io.into_inner().stream, activity.peer);
    match (ended, overdue, activity.take_upgraded()) {
        (Ok(()), None, Some((lease, peer))) => {
            // A copy, because `read_buf` pins hyper's whole buffer.
            let early = read_buf[..].to_vec();
            let place = activity.place.clone();
            return Some(Arrival { stream, early, transport: Transport::WebSocket, peer, lease: Some(lease), place });
        }
        (Err(error), ..) if error.is_parse() => {
            let reason = if error.is_parse_too_large() { "head_too_large" } else { "bad_http" };
            router.metrics().turned_away(peer, reason, &format!("its request is not acceptable HTTP: {error}"));
        }
        (Err(error), ..) => {
            debug!(%peer, %error, "a connection failed");
            return None;
        }
        (_, Some(Overdue::Head | Overdue::Authentication), _) => {
            let _ = timeout(LINGER, stream.write_all(late(router.metrics(), activity).as_bytes())).await;
        }
        _ => {}
    }
    // A crowd of refused uploads lingers at once, so none keeps a buffer.
    drop(read_buf);
    let _ = timeout(LINGER, stream.linger()).await;
    None
}

/// Counts a connection that made no request in time, and returns its answer. hyper would close it without one.
fn late(metrics: &Metrics, activity: &Activity) -> String {
    let (reason, failure) = if activity.is_over_limit() {
        ("unauthenticated_limit", HttpFailure::too_many_unauthenticated())
    } else {
        (
            "head_timeout",
            HttpFailure::new(StatusCode::REQUEST_TIMEOUT, "no complete, authenticated request came in time"),
        )
    };
    metrics.turned_away(activity.peer, reason, &failure.message);
    let (head, body) = failure.to_response().into_parts();
    let headers =
        head.headers.iter().map(|(name, value)| format!("{name}: {}\r\n", value.to_str().unwrap_or_default()));
    let headers: String = headers.collect();
    format!("HTTP/1.1 {}\r\n{headers}content-length: {}\r\nconnection: close\r\n\r\n{body}", head.status, body.len())
}

async fn serve_http2(router: &Arc<HttpRouter>, stream: TlsStream, activity: &Arc<Activity>) {
    let service = service_fn(|request: Request<Incoming>| {
        let answer = router.clone().answer(request, activity.clone());
        async { Ok::<_, Infallible>(answer.await) }
    });
    let mut connection = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(MAX_HEAD as u32)
        .max_send_buf_size(BUFFER)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .keep_alive_interval(KEEPALIVE)
        .keep_alive_timeout(KEEPALIVE)
        .serve_connection(TokioIo::new(stream), service);
    let overdue = tokio::select! {
        ended = &mut connection => return ended.unwrap_or_else(|error| debug!(peer = %activity.peer, %error, "a connection failed")),
        overdue = activity.overdue() => overdue,
    };
    Pin::new(&mut connection).graceful_shutdown();
    let grace = if activity.has_requests() { GRACE } else { LINGER };
    let ended = timeout(grace, &mut connection).await;
    if overdue == Overdue::Authentication && !activity.is_authenticated() {
        // HTTP/2 has no answer without a request.
        late(router.metrics(), activity);
    } else if ended.is_err() && activity.has_requests() {
        // A request that was authenticated at the last moment runs to its end.
        tokio::select! { _ = connection => {}, _ = activity.overdue() => {} }
    }
}
