//! The answer to `GET /hosts`: who is connected to this replica.

use http::{HeaderValue, Response, header};
use serval_listing::Listing;

use crate::fanout::{Mailboxes, ScopeHandle};

pub async fn list(mailboxes: &Mailboxes, scopes: Option<&ScopeHandle>) -> Response<String> {
    let mut listing = Listing { replica: serval_relay::hostname(), hosts: mailboxes.list().await };
    if let Some(scopes) = scopes {
        scopes.describe(&mut listing.hosts).await;
    }
    let mut response = Response::new(serde_json::to_string(&listing).expect("it has no map, so it is always JSON"));
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
