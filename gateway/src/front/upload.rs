//! A request's body on its way to a backend, with its limits on size and time.

use std::{
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use anyhow::anyhow;
use bytes::Bytes;
use http::{Request, Response, StatusCode, request::Parts};
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::failure::HttpFailure;
use crate::backend::{Backend, BoxError, Reservation};

/// How long a backend may neither take more of the body nor answer. The API server gives up on a request after 60 s.
const BACKEND_PATIENCE: Duration = Duration::from_secs(65);

pub struct Upload {
    pub max_bytes: u64,
    /// How long the client may send nothing.
    pub max_pause: Duration,
    /// Names the backend in a 503.
    pub backend: &'static str,
}

pub struct Forwarded {
    pub response: Response<Incoming>,
    pub reservation: Reservation,
    /// Whether the whole body had gone out when the answer came.
    pub complete: bool,
}

struct UploadProgress {
    remaining: u64,
    last_moved: Instant,
    awaits_client: bool,
    complete: bool,
    /// The client's fault, if the body failed.
    failure: Option<HttpFailure>,
    /// Here, and not in [`Limited`], so that ending the request can cut it short.
    body: Option<Incoming>,
    reader: Option<std::task::Waker>,
}

#[derive(Clone)]
struct Limited {
    progress: Arc<Mutex<UploadProgress>>,
    max_bytes: u64,
}

impl Upload {
    pub async fn forward(&self, backend: &Backend, head: Parts, body: Incoming) -> Result<Forwarded, HttpFailure> {
        if body.size_hint().lower() > self.max_bytes {
            return Err(too_large(self.max_bytes));
        }
        let progress = UploadProgress {
            remaining: self.max_bytes,
            last_moved: Instant::now(),
            awaits_client: false,
            complete: body.is_end_stream(),
            failure: None,
            body: Some(body),
            reader: None,
        };
        let limited = Limited { progress: Arc::new(Mutex::new(progress)), max_bytes: self.max_bytes };
        let mut sending = pin!(backend.send(Request::from_parts(head, limited.clone().boxed_unsync())));
        let outcome = loop {
            let UploadProgress { last_moved, awaits_client, .. } = *limited.progress.lock();
            let deadline = last_moved + if awaits_client { self.max_pause } else { BACKEND_PATIENCE };
            if deadline <= Instant::now() {
                break Err(match awaits_client {
                    true => HttpFailure::new(StatusCode::REQUEST_TIMEOUT, "the request's body paused for too long"),
                    false => self.unavailable(&anyhow!("it did not answer in {BACKEND_PATIENCE:?}")),
                });
            }
            // The side that is waited for can change meanwhile, and the deadline with it.
            if let Ok(sent) = timeout_at(deadline.min(Instant::now() + self.max_pause), &mut sending).await {
                break sent.map_err(|error| self.unavailable(&error));
            }
        };
        let mut progress = limited.progress.lock();
        // An answer ends the upload, so a body that never ends holds nothing.
        progress.body = None;
        progress.reader.take().into_iter().for_each(std::task::Waker::wake);
        match (progress.failure.take(), outcome) {
            (Some(failure), _) | (_, Err(failure)) => Err(failure),
            (None, Ok((response, reservation))) => Ok(Forwarded { response, reservation, complete: progress.complete }),
        }
    }

    pub fn unavailable(&self, cause: &anyhow::Error) -> HttpFailure {
        HttpFailure::unavailable(format!("{} is not available", self.backend), cause)
    }
}

fn too_large(limit: u64) -> HttpFailure {
    HttpFailure::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the request's body is over the limit of {limit} bytes"))
}

/// An error breaks off the request to the backend, which so never takes a part for the whole.
impl Body for Limited {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let progress = &mut *self.progress.lock();
        let Some(body) = &mut progress.body else {
            return Poll::Ready((!progress.complete).then(|| Err("the request is over".into())));
        };
        let polled = Pin::new(&mut *body).poll_frame(cx);
        if polled.is_ready() || !progress.awaits_client {
            progress.last_moved = Instant::now();
        }
        progress.awaits_client = polled.is_pending();
        let failure = match polled.map_ok(Frame::into_data) {
            Poll::Pending => {
                progress.reader = Some(cx.waker().clone());
                return Poll::Pending;
            }
            Poll::Ready(Some(Ok(Ok(data)))) => match progress.remaining.checked_sub(data.len() as u64) {
                Some(remaining) => {
                    (progress.remaining, progress.complete) = (remaining, body.is_end_stream());
                    return Poll::Ready(Some(Ok(Frame::data(data))));
                }
                None => too_large(self.max_bytes),
            },
            // Trailers end the body, and are not passed on.
            Poll::Ready(None | Some(Ok(Err(_)))) => {
                progress.complete = true;
                return Poll::Ready(None);
            }
            // A shipper drops its batch on a 400, and this may have been the network.
            Poll::Ready(Some(Err(error))) => {
                HttpFailure::new(StatusCode::REQUEST_TIMEOUT, format!("the request's body broke off: {error}"))
            }
        };
        Poll::Ready(Some(Err(progress.failure.insert(failure).message.as_str().into())))
    }

    fn is_end_stream(&self) -> bool {
        self.progress.lock().complete
    }

    fn size_hint(&self) -> SizeHint {
        self.progress.lock().body.as_ref().map(Incoming::size_hint).unwrap_or_default()
    }
}
