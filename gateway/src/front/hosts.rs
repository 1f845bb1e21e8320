//! The answer to `GET /hosts`: who is connected to this replica.

use http::{HeaderValue, Response, header};
use serval_listing::Listing;
use tokio::sync::oneshot;

use crate::{fanout::Mail, worker::Shared};

pub async fn list(shared: &Shared) -> Response<String> {
    let mut listing = Listing { replica: serval_relay::hostname(), hosts: Vec::new() };
    for mailbox in &shared.mailboxes {
        // A worker that has drained has no hosts.
        let (reply, hosts) = oneshot::channel();
        let _ = mailbox.send(Mail::List(reply)).await;
        listing.hosts.extend(hosts.await.unwrap_or_default());
    }
    let mut response = Response::new(serde_json::to_string(&listing).expect("it has no map, so it is always JSON"));
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
