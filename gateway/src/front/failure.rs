//! The gateway's own refusals, as Kubernetes `Status` objects.

use http::{HeaderValue, Response, StatusCode, header};
use serde_json::json;

use crate::auth::Denial;

const RETRY_AFTER_SECONDS: u32 = 2;

#[derive(Debug)]
pub struct HttpFailure {
    pub status: StatusCode,
    /// For the caller.
    pub message: String,
    /// For the log alone: it can name addresses inside the cluster.
    pub cause: Option<String>,
    allow: Option<&'static str>,
}

impl HttpFailure {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), cause: None, allow: None }
    }

    pub fn unavailable(message: impl Into<String>, cause: &anyhow::Error) -> Self {
        Self { cause: Some(format!("{cause:#}")), ..Self::new(StatusCode::SERVICE_UNAVAILABLE, message) }
    }

    pub fn method_must_be(method: &'static str) -> Self {
        Self {
            allow: Some(method),
            ..Self::new(StatusCode::METHOD_NOT_ALLOWED, format!("this route takes only {method}"))
        }
    }

    pub fn too_many_unauthenticated() -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "there are too many connections that have not authenticated")
    }

    pub fn to_response(&self) -> Response<String> {
        let reason = match self.status.as_u16() {
            401 => "Unauthorized",
            403 => "Forbidden",
            404 => "NotFound",
            405 => "MethodNotAllowed",
            408 => "Timeout",
            413 => "RequestEntityTooLarge",
            429 => "TooManyRequests",
            503 => "ServiceUnavailable",
            _ => "BadRequest",
        };
        let mut status = json!({
            "kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure",
            "message": self.message, "reason": reason, "code": self.status.as_u16(),
        });
        let mut response = Response::new(String::new());
        *response.status_mut() = self.status;
        let headers = response.headers_mut();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.extend(self.allow.map(|method| (header::ALLOW, HeaderValue::from_static(method))));
        match self.status.as_u16() {
            401 => _ = headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
            426 => _ = headers.insert(header::SEC_WEBSOCKET_VERSION, 13.into()),
            429 | 503 => {
                headers.insert(header::RETRY_AFTER, RETRY_AFTER_SECONDS.into());
                status["details"] = json!({"retryAfterSeconds": RETRY_AFTER_SECONDS});
            }
            _ => {}
        }
        response.map(|_| format!("{status}\n"))
    }
}

impl From<Denial> for HttpFailure {
    fn from(denial: Denial) -> Self {
        match denial {
            Denial::Unauthenticated(why) => Self::new(StatusCode::UNAUTHORIZED, why),
            Denial::Forbidden(identity, right) => Self::new(
                StatusCode::FORBIDDEN,
                format!("User {:?} cannot {right} at the cluster scope, which this route needs", identity.name),
            ),
            Denial::Unavailable(cause) => {
                Self::unavailable("the gateway cannot ask the API server about the caller", &cause)
            }
        }
    }
}
