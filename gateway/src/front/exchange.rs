//! One request from its head to the end of its response: what it holds, and its line in the access log.

use std::{
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use bytes::Bytes;
use http::{Method, Request, Response};
use hyper::body::{Body as HttpBody, Frame, SizeHint};
use tracing::info;

use super::{activity::Activity, admission::RequestSlot, route::HttpRoute};
use crate::{
    auth::Identity,
    backend::{Body, BoxError, Reservation},
    memory::Reserved,
    metrics::Metrics,
    refusals::{RefusalKind, warn_if},
};

/// nginx's code for a client that left before its answer.
const CLIENT_LEFT: u16 = 499;
const MAX_LOGGED_PATH: usize = 512;

pub struct Exchange {
    pub route: HttpRoute,
    /// The client, which a trusted proxy can name for each request.
    pub peer: SocketAddr,
    pub has_body: bool,
    pub identity: Option<Arc<Identity>>,
    /// Why the gateway itself refused.
    pub error: Option<String>,
    pub slot: Option<RequestSlot>,
    pub memory: Option<Reserved>,
    pub reservation: Option<Reservation>,
    /// Ends when the caller's credential is revoked, and the response with it.
    pub revocation: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
    pub activity: Arc<Activity>,
    metrics: Arc<Metrics>,
    method: Method,
    /// Without the query, where some clients put secrets.
    path: String,
    started: Instant,
    status: Option<u16>,
}

impl Exchange {
    pub fn begin(request: &Request<impl HttpBody>, activity: Arc<Activity>, metrics: Arc<Metrics>) -> Self {
        let path = request.uri().path();
        let route = HttpRoute::of(path);
        activity.request_began();
        metrics.requests_in_flight.get_or_create(&[("route", route.class())]).inc();
        Self {
            route,
            peer: activity.proxies.forwarded_for(request.headers(), activity.peer),
            has_body: !request.body().is_end_stream(),
            identity: None,
            error: None,
            slot: None,
            memory: None,
            reservation: None,
            revocation: None,
            activity,
            metrics,
            method: request.method().clone(),
            path: path[..path.floor_char_boundary(MAX_LOGGED_PATH)].to_owned(),
            started: Instant::now(),
            status: None,
        }
    }

    /// The exchange lasts as long as the response's body.
    pub fn respond(mut self, response: Response<Body>) -> Response<ResponseBody> {
        self.count(response.status().as_u16());
        response.map(|body| ResponseBody { body, exchange: Box::new(self) })
    }

    fn count(&mut self, status: u16) -> u16 {
        let route = [("route", self.route.class())];
        self.metrics.requests.get_or_create(&(route, [("status", status)])).inc();
        self.metrics.request_seconds.get_or_create(&route).observe(self.started.elapsed().as_secs_f64());
        *self.status.insert(status)
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let (status, route) = (self.status.unwrap_or_else(|| self.count(CLIENT_LEFT)), self.route.class());
        self.activity.request_ended();
        self.metrics.requests_in_flight.get_or_create(&[("route", route)]).dec();
        let Self { method, path, error, .. } = &*self;
        let (peer, user) = (self.peer, self.identity.as_ref().map(|identity| identity.name.as_str()));
        let duration_ms = self.started.elapsed().as_micros() as f64 / 1000.0;
        match error {
            None => info!(%peer, user, route, %method, path, status, duration_ms, "request"),
            Some(error) => {
                let is_news =
                    self.metrics.refusals.is_news(RefusalKind::Request { route, status }, peer.ip(), (user, error));
                warn_if!(is_news, %peer, user, route, %method, path, status, duration_ms, error, "request");
            }
        }
    }
}

pub struct ResponseBody {
    body: Body,
    exchange: Box<Exchange>,
}

impl HttpBody for ResponseBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if self.exchange.revocation.take_if(|revocation| revocation.as_mut().poll(cx).is_ready()).is_some() {
            let error = self.exchange.error.insert("the caller's credential or right was revoked".to_owned());
            return Poll::Ready(Some(Err(error.as_str().into())));
        }
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
