//! The HTTPS front door: every request is routed, authenticated and authorized by itself.

mod activity;
mod admission;
mod connection;
mod exchange;
mod failure;
mod hosts;
mod logs;
mod proxy;
mod route;
mod targets;
mod tunnel;
mod upload;

use std::{convert::Infallible, sync::Arc, time::Duration};

use activity::Activity;
pub use admission::Stranger;
use admission::{InFlight, Strangers};
use anyhow::{Result, ensure};
use exchange::{Exchange, Reply};
use failure::Failure;
use http::{HeaderValue, Method, Request, Response, StatusCode, Version, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use proxy::Proxy;
use route::Route;
use serval_files::Live;
use upload::Upload;

use crate::{
    auth::{self, Auth, Denial, Identity, Right},
    backend::{Backend, Body, Target},
    fanout::{Arrival, Mail},
    gate::Gate,
    metrics::Metrics,
    settings::{self, Limits},
    worker::{Accepted, Shared},
};

/// On one host's own credential. An agent has a tunnel for each of up to four syncers, and may be looking for more.
const MAX_OPEN_PER_HOST: usize = 32;

/// What all workers' doors share.
pub struct Front {
    auth: Auth,
    api_server: Option<Arc<Live<Target>>>,
    log_receiver: Option<Arc<Live<Target>>>,
    proxy: Proxy,
    log_upload: Upload,
    strangers: Strangers,
    in_flight: InFlight,
}

impl Front {
    pub fn new(
        identity: settings::Identity,
        ingestion: settings::Ingestion,
        limits: &Limits,
        has_direct_listener: bool,
        metrics: &Arc<Metrics>,
    ) -> Result<Self> {
        let api_server = targets::api_server(identity.kubeconfig.clone())?.map(Arc::new);
        ensure!(
            api_server.is_some() || identity.token_file.is_some() || has_direct_listener,
            "nobody could connect: set SERVAL_TOKEN_FILE or KUBECONFIG, or run in a cluster",
        );
        let upload = |max_bytes, backend| Upload { max_bytes, max_pause: limits.body_timeout, backend };
        Ok(Self {
            proxy: Proxy {
                upload: upload(limits.max_api_body_bytes, "the API server"),
                allowed_extras: identity.impersonate_extras.clone(),
            },
            auth: Auth::new(identity, api_server.is_some(), metrics.clone())?,
            api_server,
            log_receiver: targets::log_receiver(ingestion, metrics.clone())?.map(Arc::new),
            log_upload: upload(limits.max_log_body_bytes, "the log receiver"),
            strangers: Strangers::new(limits.max_unauthenticated.get() as usize, limits.header_timeout),
            in_flight: InFlight::new(limits.max_requests_per_identity.get()),
        })
    }

    pub async fn admit(&self) -> Stranger {
        self.strangers.admit().await
    }

    /// Finds out when a credential that is in use stops being good.
    pub async fn watch_credentials(&self, metrics: &Metrics) -> Infallible {
        let Some(api) = self.api_server.clone().map(Backend::new) else { return self.auth.recheck(None).await };
        tokio::select! {
            never = self.auth.recheck(Some(&api)) => never,
            never = self.auth.watch_accounts(&api, metrics) => never,
        }
    }

    pub fn revocations(&self) -> u64 {
        self.auth.grants.revocations()
    }

    pub fn refresh_keys(&self) {
        self.log_receiver.iter().for_each(|target| _ = target.get());
    }
}

/// One worker's door, with its own connections to the backends.
pub struct Door {
    pub shared: Arc<Shared>,
    pub gate: Gate,
    worker: usize,
    api_server: Option<Backend>,
    log_receiver: Option<Backend>,
}

impl Door {
    pub fn new(shared: Arc<Shared>, worker: usize) -> Self {
        let (api_server, log_receiver) = (shared.front.api_server.clone(), shared.front.log_receiver.clone());
        Self {
            shared,
            worker,
            gate: Gate::default(),
            api_server: api_server.map(Backend::new),
            log_receiver: log_receiver.map(Backend::new),
        }
    }

    pub async fn serve(self: &Arc<Self>, accepted: Accepted) {
        connection::serve(self, accepted).await;
    }

    /// Gives a connection to this worker's driver.
    pub async fn hand_over(&self, arrival: Arrival) {
        // The mailbox closes when the worker has drained, and the connection with it.
        let _ = self.shared.mailboxes[self.worker].send(Mail::Arrival(Box::new(arrival))).await;
    }

    /// Returns when no request is under way.
    pub async fn finish_requests(&self) {
        while !self.shared.front.in_flight.is_empty() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// The request counts as begun from this call, not from the first poll.
    fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
        activity: Arc<Activity>,
    ) -> impl Future<Output = Response<Reply>> {
        let mut exchange = Exchange::begin(&request, activity, self.shared.metrics.clone());
        async move {
            let version = request.version();
            let response = self.route(request, &mut exchange).await.unwrap_or_else(|failure| {
                let mut response = failure.to_response();
                // What follows a refused upgrade may be the start of a tunnel.
                if version < Version::HTTP_2 && (exchange.activity.is_stranger() || exchange.route == Route::Tunnel) {
                    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
                }
                let Failure { message, cause, .. } = failure;
                exchange.error = Some(cause.map_or(message.clone(), |cause| format!("{message}: {cause}")));
                boxed(response)
            });
            exchange.respond(response)
        }
    }

    async fn route(&self, request: Request<Incoming>, exchange: &mut Exchange) -> Result<Response<Body>, Failure> {
        let (front, api) = (&self.shared.front, self.api_server.as_ref());
        // The API server's pod proxy, which is how `servalctl` reaches each replica, keeps `Authorization` for itself.
        let relayed =
            auth::bearer(request.headers(), "serval-authorization").filter(|_| exchange.route == Route::Hosts);
        let token = relayed.or_else(|| auth::bearer(request.headers(), "authorization"));
        let caller = async {
            let token = token.ok_or(Denial::Unauthenticated("the request needs one bearer token"))?;
            Ok::<_, Denial>((token, front.auth.identify(token, api).await?))
        };
        let (token, identity) = match caller.await {
            Ok((token, identity)) => (token, exchange.identity.insert(identity).clone()),
            Err(_) if exchange.activity.is_over_limit() => return Err(too_many_strangers()),
            Err(denial) => return Err(denial.into()),
        };
        exchange.activity.authenticated();
        let unavailable = |message| Failure::new(StatusCode::SERVICE_UNAVAILABLE, message);

        match exchange.route {
            Route::Tunnel => {
                front.auth.authorize(&identity, Right::TUNNEL, api).await?;
                if self.shared.health.is_draining() {
                    return Err(unavailable("this replica is shutting down"));
                }
                let response = tunnel::upgrade(&request)?;
                let grant = front.auth.grant(token, identity);
                if front.auth.is_hosts_own(&grant) && Arc::strong_count(&grant) > MAX_OPEN_PER_HOST {
                    let message =
                        format!("this host has {MAX_OPEN_PER_HOST} tunnels and requests open, which is the limit");
                    return Err(Failure::new(StatusCode::TOO_MANY_REQUESTS, message));
                }
                exchange.activity.set_upgraded(grant);
                Ok(boxed(response))
            }
            Route::Api => {
                let api =
                    api.ok_or_else(|| unavailable("the gateway has no cluster configured, so it proxies no API"))?;
                self.enter(&identity, Right::TUNNEL, exchange).await?;
                exchange.revocation = Some(Box::pin(front.auth.grant(token, identity.clone()).revocation()));
                let forwarded = front.proxy.forward(api, request, (&identity, exchange.activity.peer.ip())).await?;
                exchange.lane = Some(forwarded.lane);
                Ok(forwarded.response.map(|body| body.map_err(Into::into).boxed_unsync()))
            }
            Route::Hosts if request.method() != Method::GET => Err(Failure::method_must_be("GET")),
            Route::Hosts => {
                self.enter(&identity, Right::HOSTS, exchange).await?;
                Ok(boxed(hosts::list(&self.shared).await))
            }
            Route::Logs(_) if request.method() != Method::POST => Err(Failure::method_must_be("POST")),
            Route::Logs(route) => {
                self.enter(&identity, route.right, exchange).await?;
                let receiver = self.log_receiver.as_ref();
                let receiver = receiver.ok_or_else(|| unavailable("the gateway has no log receiver configured"))?;
                logs::forward(&front.log_upload, receiver, route, request).await.map(boxed)
            }
            Route::Ambiguous => {
                Err(Failure::new(StatusCode::BAD_REQUEST, "the path has a dot segment, or an encoded or doubled slash"))
            }
            Route::Unknown => {
                let message =
                    "the gateway serves only /typha, /hosts, /api, /apis, /version, /openapi and the log routes";
                Err(Failure::new(StatusCode::NOT_FOUND, message))
            }
        }
    }

    /// Checks the right, and takes one of the identity's slots for as long as the exchange lasts.
    async fn enter(&self, identity: &Arc<Identity>, right: Right, exchange: &mut Exchange) -> Result<(), Failure> {
        let Front { auth, in_flight, .. } = &self.shared.front;
        auth.authorize(identity, right, self.api_server.as_ref()).await?;
        exchange.slot = Some(in_flight.take(&identity.name).ok_or_else(|| {
            let message =
                format!("User {:?} has {} requests in flight, which is the limit", identity.name, in_flight.limit);
            Failure::new(StatusCode::TOO_MANY_REQUESTS, message)
        })?);
        Ok(())
    }
}

fn too_many_strangers() -> Failure {
    Failure::new(StatusCode::TOO_MANY_REQUESTS, "there are too many connections that have not authenticated")
}

fn boxed(response: Response<String>) -> Response<Body> {
    response.map(|text| text.map_err(Into::into).boxed_unsync())
}
