//! The plain HTTP server behind a health port.

use std::{collections::VecDeque, convert::Infallible, time::Duration};

use http::{Request, Response, StatusCode, header::CONTENT_TYPE};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::task::AbortHandle;

use crate::Stream;

/// One more ends the oldest, so idle connections cannot keep a probe out.
const MAX_CONNECTIONS: usize = 32;
/// A connection serves one request, within this time.
const LIFETIME: Duration = Duration::from_secs(10);
const MAX_HEAD: usize = 16 * 1024;

pub enum StatusPage {
    Text(StatusCode, String),
    /// OpenMetrics text.
    Metrics(String),
}

#[derive(Default)]
pub struct StatusServer {
    connections: VecDeque<AbortHandle>,
}

impl StatusServer {
    /// Answers on a task of its own, with the page that `find` has for the request's path.
    pub fn answer(
        &mut self,
        stream: impl Stream + 'static,
        find: impl Fn(&str) -> Option<StatusPage> + Send + 'static,
    ) {
        self.answer_later(stream, move |path| std::future::ready(find(path)));
    }

    /// As [`Self::answer`], for a page that takes time.
    pub fn answer_later<F>(&mut self, stream: impl Stream + 'static, find: impl Fn(&str) -> F + Send + 'static)
    where
        F: Future<Output = Option<StatusPage>> + Send + 'static,
    {
        self.connections.retain(|task| !task.is_finished());
        if self.connections.len() == MAX_CONNECTIONS {
            self.connections.pop_front().inspect(|oldest| oldest.abort());
        }
        let service = service_fn(move |request: Request<Incoming>| {
            let page = find(request.uri().path());
            async { Ok::<_, Infallible>(respond(page.await)) }
        });
        let mut builder = http1::Builder::new();
        builder.keep_alive(false).half_close(true).max_buf_size(MAX_HEAD);
        let connection = builder.serve_connection(TokioIo::new(stream), service);
        self.connections.push_back(tokio::spawn(tokio::time::timeout(LIFETIME, connection)).abort_handle());
    }
}

fn respond(page: Option<StatusPage>) -> Response<String> {
    let (status, kind, body) = match page {
        Some(StatusPage::Metrics(text)) => {
            (StatusCode::OK, "application/openmetrics-text; version=1.0.0; charset=utf-8", text)
        }
        Some(StatusPage::Text(status, text)) => (status, "text/plain; charset=utf-8", text + "\n"),
        None => (StatusCode::NOT_FOUND, "text/plain", "try /liveness, /readiness or /metrics\n".to_owned()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, http::HeaderValue::from_static(kind));
    response
}
