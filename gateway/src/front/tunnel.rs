//! The answer to `GET /typha`.

use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Version, header};
use hyper::body::Body;
use tungstenite::handshake::server::create_response;

use super::failure::HttpFailure;

pub fn upgrade(request: &Request<impl Body>) -> Result<Response<String>, HttpFailure> {
    if request.method() != Method::GET {
        return Err(HttpFailure::method_must_be("GET"));
    }
    let headers = request.headers();
    let asked = lists(headers, header::CONNECTION, "upgrade")
        && lists(headers, header::UPGRADE, "websocket")
        && lists(headers, header::SEC_WEBSOCKET_VERSION, "13");
    if !asked || request.version() != Version::HTTP_11 {
        let message = "the tunnel takes a WebSocket upgrade, version 13, over HTTP/1.1; a proxy may have dropped it";
        return Err(HttpFailure::new(StatusCode::UPGRADE_REQUIRED, message));
    }
    if !request.body().is_end_stream() {
        return Err(HttpFailure::new(StatusCode::BAD_REQUEST, "an upgrade has no body"));
    }
    // tungstenite looks only at the first line of each header, where middleboxes may add others.
    let mut plain = Request::new(());
    plain.headers_mut().extend([
        (header::CONNECTION, HeaderValue::from_static("Upgrade")),
        (header::UPGRADE, HeaderValue::from_static("websocket")),
        (header::SEC_WEBSOCKET_VERSION, 13.into()),
    ]);
    plain
        .headers_mut()
        .extend(headers.get(header::SEC_WEBSOCKET_KEY).map(|key| (header::SEC_WEBSOCKET_KEY, key.clone())));
    let response =
        create_response(&plain).map_err(|error| HttpFailure::new(StatusCode::BAD_REQUEST, error.to_string()))?;
    Ok(response.map(|()| String::new()))
}

fn lists(headers: &HeaderMap, name: HeaderName, token: &str) -> bool {
    let lines = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    lines.flat_map(|line| line.split(',')).any(|item| item.trim().eq_ignore_ascii_case(token))
}
