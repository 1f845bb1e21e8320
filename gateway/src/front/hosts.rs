//! The answers to `GET /hosts` and `GET /presence`: who is connected to this replica.

use http::{HeaderValue, Response, header};
use serde::Serialize;
use serval_listing::{Connection, Listing, Roll};

use crate::fanout::{Mailboxes, ScopeHandle};

pub async fn list(mailboxes: &Mailboxes, scopes: Option<&ScopeHandle>) -> Response<String> {
    let mut listing = Listing { replica: serval_relay::hostname(), hosts: mailboxes.list().await };
    if let Some(scopes) = scopes {
        scopes.describe(&mut listing.hosts).await;
    }
    json(&listing)
}

pub async fn roll(mailboxes: &Mailboxes) -> Response<String> {
    json(&Roll { hosts: mailboxes.list().await.iter().filter_map(Connection::presence).collect() })
}

fn json(body: &impl Serialize) -> Response<String> {
    let mut response = Response::new(serde_json::to_string(body).expect("it has no map, so it is always JSON"));
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
