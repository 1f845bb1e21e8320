//! The answer to `GET /hosts`: who is connected to this replica.

use http::{HeaderValue, Response, header};
use serval_listing::Listing;

use crate::fanout::Mailboxes;

pub async fn list(mailboxes: &Mailboxes) -> Response<String> {
    let listing = Listing { replica: serval_relay::hostname(), hosts: mailboxes.list().await };
    let mut response = Response::new(serde_json::to_string(&listing).expect("it has no map, so it is always JSON"));
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
