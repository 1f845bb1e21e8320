//! The log relay. It stores nothing: a batch is acknowledged only when the receiver has accepted all of it.

use anyhow::anyhow;
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, header};
use hyper::body::Incoming;
use tokio::time::timeout;

use super::{
    failure::HttpFailure,
    route::LogRoute,
    upload::{Forwarded, Upload},
};
use crate::backend::{Backend, read_body};

/// How much of the receiver's answer is read.
const MAX_ANSWER: usize = 4096;

pub async fn forward(
    upload: &Upload,
    receiver: &Backend,
    route: &LogRoute,
    request: Request<Incoming>,
) -> Result<Response<String>, HttpFailure> {
    // Nothing else of the caller's request goes on, so it has no say in the tag.
    let (mut head, ()) = Request::new(()).into_parts();
    (head.method, head.uri) = (Method::POST, Uri::from_static(route.tag_path));
    // fluent-bit refuses application/x-ndjson, and reads the same bytes under this type.
    head.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    for encoding in request.headers().get_all(header::CONTENT_ENCODING) {
        head.headers.append(header::CONTENT_ENCODING, encoding.clone());
    }

    let Forwarded { response, complete, reservation: _reservation } =
        upload.forward(receiver, head, request.into_body()).await?;
    let status = response.status();
    // Reading it to its end frees the connection for the next batch.
    let answer = timeout(upload.max_pause, read_body(response.into_body(), MAX_ANSWER)).await;
    let answer = answer.ok().and_then(Result::ok).unwrap_or_default();
    let answer = String::from_utf8_lossy(&answer);
    match status.as_u16() {
        200..300 if complete => {
            let mut response = Response::new(String::new());
            // fluent-bit's sender takes only these for success.
            *response.status_mut() = if status.as_u16() <= 205 { status } else { StatusCode::OK };
            Ok(response)
        }
        200..300 => Err(upload.unavailable(&anyhow!("it answered {status} before it had the whole batch"))),
        // The batch's own fault, which no retry would mend; or a request to slow down.
        400 | 413 | 422 | 429 => {
            Err(HttpFailure::new(status, format!("the log receiver refused the batch: {}", answer.trim())))
        }
        // A sender drops its batch on any other 4xx, and these are the fault of the set-up.
        _ => Err(upload.unavailable(&anyhow!("it answered {status}: {:?}", answer.trim()))),
    }
}
