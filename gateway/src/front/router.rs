//! Authenticates a request, checks the right that its route needs, and passes it to that route.

use std::{
    pin::{Pin, pin},
    sync::Arc,
};

use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Version, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio_util::sync::CancellationToken;

use super::{
    activity::Activity,
    admission::InFlight,
    exchange::{Exchange, ResponseBody},
    failure::HttpFailure,
    logs,
    proxy::ApiProxy,
    queries::Queries,
    route::HttpRoute,
    tunnel,
    upload::Upload,
};
use crate::{
    auth::{self, AdmissionBasis, Auth, Caller, Denial, MAX_OPEN_PER_HOST, Right},
    backend::{Backend, Body, Targets},
    memory::{Budget, HttpShares, Share},
    metrics::Metrics,
    settings::LimitSettings,
};

/// What the buffers of a request without a body hold at most, which is when its client does not read the response.
const REQUEST_BYTES: u64 = 256 * 1024;
/// The same for a request with a body, which is when the backend does not read that.
const UPLOAD_BYTES: u64 = 512 * 1024;
/// Twice what a claim with the most addresses takes.
const MAX_CLAIM_BYTES: u64 = 8 * 1024;
/// A user with fewer requests in flight than this may use the last of a share of memory.
const FEW_REQUESTS: usize = 4;

/// What the routes use, on whichever worker they run.
pub struct Routes {
    auth: Arc<Auth>,
    targets: Targets,
    proxy: ApiProxy,
    claims: ApiProxy,
    log_upload: Upload,
    in_flight: InFlight,
    memory: HttpShares,
    queries: Queries,
    draining: CancellationToken,
    metrics: Arc<Metrics>,
}

impl Routes {
    pub fn new(
        auth: Arc<Auth>,
        targets: Targets,
        allowed_extras: Vec<String>,
        (limits, budget): (&LimitSettings, Budget),
        queries: Queries,
        draining: CancellationToken,
        metrics: Arc<Metrics>,
    ) -> Self {
        let upload = |max_bytes, backend| Upload { max_bytes, max_pause: limits.body_timeout, backend };
        Self {
            auth,
            targets,
            proxy: ApiProxy { upload: upload(limits.max_api_body_bytes, "the API server"), allowed_extras },
            claims: ApiProxy { upload: upload(MAX_CLAIM_BYTES, "the API server"), allowed_extras: Vec::new() },
            log_upload: upload(limits.max_log_body_bytes, "the log receiver"),
            in_flight: InFlight::new(limits.max_requests_per_identity.get()),
            memory: budget.http_shares(&metrics),
            queries,
            draining,
            metrics,
        }
    }
}

/// Answers one worker's requests, with that worker's own connections to the backends.
pub struct HttpRouter {
    routes: Arc<Routes>,
    api_server: Option<Backend>,
    log_receiver: Option<Backend>,
}

impl HttpRouter {
    pub fn new(routes: Arc<Routes>) -> Self {
        let Targets { api_server, log_receiver } = routes.targets.clone();
        Self { routes, api_server: api_server.map(Backend::new), log_receiver: log_receiver.map(Backend::new) }
    }

    /// Returns when no request is under way.
    pub async fn finish_requests(&self) {
        self.routes.in_flight.finish().await;
    }

    pub(super) fn metrics(&self) -> &Metrics {
        &self.routes.metrics
    }

    /// The request counts as begun from this call, not from the first poll.
    pub(super) fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
        activity: Arc<Activity>,
    ) -> impl Future<Output = Response<ResponseBody>> {
        let mut exchange = Exchange::begin(&request, activity, self.routes.metrics.clone());
        async move {
            let version = request.version();
            let mut response = self.route(request, &mut exchange).await.unwrap_or_else(|failure| {
                let response = failure.to_response();
                let HttpFailure { message, cause, .. } = failure;
                exchange.error = Some(cause.map_or(message.clone(), |cause| format!("{message}: {cause}")));
                boxed(response)
            });
            let is_last = match exchange.route {
                // What follows a refused upgrade may be the start of a tunnel.
                HttpRoute::Tunnel => exchange.error.is_some(),
                _ => {
                    !exchange.activity.is_authenticated()
                        || !exchange.activity.keep_alive(&self.routes.memory.keepalive)
                }
            };
            if is_last && version < Version::HTTP_2 {
                response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            exchange.respond(response)
        }
    }

    async fn route(&self, request: Request<Incoming>, exchange: &mut Exchange) -> Result<Response<Body>, HttpFailure> {
        let Routes { auth, proxy, claims, log_upload, memory, queries, .. } = &*self.routes;
        let (token, caller, basis) = self.authenticate(request.headers(), exchange).await?;
        match exchange.route {
            HttpRoute::Tunnel => {
                let basis = match basis {
                    AdmissionBasis::Review => {
                        let (api, proof) = (self.api_server.as_ref(), auth::shown_proof(request.headers()));
                        let review = pin!(auth.authorize_tunnel(token, &caller, proof, api, queries.store()));
                        self.await_review(exchange.has_body, review).await??
                    }
                    settled => settled,
                };
                self.open_tunnel(&request, token, (caller, basis), exchange).map(boxed)
            }
            HttpRoute::Api | HttpRoute::Claims => {
                let api = self.api_server.as_ref();
                let api =
                    api.ok_or_else(|| unavailable("the gateway has no cluster configured, so it proxies no API"))?;
                let is_claim = exchange.route == HttpRoute::Claims;
                self.enter(&caller, if is_claim { Right::CLAIM } else { Right::TUNNEL }, exchange).await?;
                reserve(&memory.api, exchange)?;
                // It outlives the request's headers.
                let token = token.to_owned();
                let (proxy, callers_token) = if is_claim {
                    (claims, Some(&*token))
                } else {
                    exchange.revocation = Some(Box::pin(auth.lease(&token, caller.clone()).revocation()));
                    (proxy, None)
                };
                let forwarded =
                    proxy.forward(api, request, &caller.identity, callers_token, exchange.peer.ip()).await?;
                exchange.reservation = Some(forwarded.reservation);
                Ok(forwarded.response.map(|body| body.map_err(Into::into).boxed_unsync()))
            }
            HttpRoute::Query(_) if request.method() != Method::GET => Err(HttpFailure::method_must_be("GET")),
            HttpRoute::Query(query) => {
                self.enter(&caller, query.right(), exchange).await?;
                queries.answer(query, request.uri().query().unwrap_or_default()).await
            }
            HttpRoute::Logs(_) if request.method() != Method::POST => Err(HttpFailure::method_must_be("POST")),
            HttpRoute::Logs(route) => {
                self.enter(&caller, route.right, exchange).await?;
                let receiver = self.log_receiver.as_ref();
                let receiver = receiver.ok_or_else(|| unavailable("the gateway has no log receiver configured"))?;
                reserve(&memory.logs, exchange)?;
                logs::forward(log_upload, receiver, route, request).await.map(boxed)
            }
            HttpRoute::Ambiguous => Err(HttpFailure::new(
                StatusCode::BAD_REQUEST,
                "the path has a dot segment, or an encoded or doubled slash",
            )),
            HttpRoute::Unknown => {
                let message = "the gateway serves only /typha, /api, /apis, /version, /openapi, the log routes and those for servalctl";
                Err(HttpFailure::new(StatusCode::NOT_FOUND, message))
            }
        }
    }

    /// The caller's token, whose it is, and how that is known. Only the tunnel takes a proof, or a caller from memory.
    async fn authenticate<'h>(
        &self,
        headers: &'h HeaderMap,
        exchange: &mut Exchange,
    ) -> Result<(&'h str, Caller, AdmissionBasis), HttpFailure> {
        // The API server's pod proxy, which is how `servalctl` reaches each replica, keeps `Authorization` for itself.
        let relayed =
            auth::bearer(headers, "serval-authorization").filter(|_| matches!(exchange.route, HttpRoute::Query(_)));
        let token = relayed.or_else(|| auth::bearer(headers, "authorization"));
        let Routes { auth, queries, .. } = &*self.routes;
        let (is_tunnel, api) = (exchange.route == HttpRoute::Tunnel, self.api_server.as_ref());
        let caller = async {
            let token = token.ok_or(Denial::Unauthenticated("the request needs one bearer token"))?;
            let proof = auth::shown_proof(headers).filter(|_| is_tunnel);
            if let Some(caller) = auth.accept_proof(token, proof, api).await? {
                return Ok((token, caller, AdmissionBasis::Proof));
            }
            match auth.identify(token, api).await {
                Ok(caller) => Ok((token, caller, AdmissionBasis::Review)),
                Err(denial @ Denial::Unavailable(_)) if is_tunnel => {
                    let caller = auth.recall(token, proof, queries.store()).await;
                    Ok((token, caller.ok_or(denial)?, AdmissionBasis::Memory))
                }
                Err(denial) => Err(denial),
            }
        };
        match self.await_review(exchange.has_body, pin!(caller)).await? {
            Ok((token, caller, basis)) => {
                exchange.identity = Some(caller.identity.clone());
                // Any pod's token is valid, so it takes a right as well to displace another user.
                if !exchange.activity.place.is_spare() {
                    self.claim_place(&caller, &exchange.activity)?;
                }
                Ok((token, caller, basis))
            }
            Err(_) if exchange.activity.is_over_limit() => Err(HttpFailure::too_many_unauthenticated()),
            Err(denial) => Err(denial.into()),
        }
    }

    /// A body fills its buffers while the API server takes its time, which is long if that has hung.
    async fn await_review<T>(
        &self,
        has_body: bool,
        review: Pin<&mut impl Future<Output = T>>,
    ) -> Result<T, HttpFailure> {
        if !has_body {
            return Ok(review.await);
        }
        self.routes.memory.reviews.while_waiting(UPLOAD_BYTES, review).await.ok_or_else(no_memory)
    }

    /// Counts the connection as the caller's. Until then, it has only the time of one that showed no credential.
    fn claim_place(&self, caller: &Caller, activity: &Activity) -> Result<(), HttpFailure> {
        let user = &caller.identity.name;
        if !activity.place.claim(user) {
            self.metrics().rejected("connection_limit");
            let message = format!("this replica has no free connection for the user {user:?}");
            return Err(HttpFailure::new(StatusCode::TOO_MANY_REQUESTS, message));
        }
        activity.set_authenticated();
        Ok(())
    }

    /// For a caller who has the tunnel's right.
    fn open_tunnel(
        &self,
        request: &Request<Incoming>,
        token: &str,
        (caller, basis): (Caller, AdmissionBasis),
        Exchange { activity, peer, .. }: &Exchange,
    ) -> Result<Response<String>, HttpFailure> {
        let Routes { auth, draining, .. } = &*self.routes;
        if draining.is_cancelled() {
            return Err(unavailable("this replica is shutting down"));
        }
        let response = tunnel::upgrade(request)?;
        self.claim_place(&caller, activity)?;
        let lease = auth.lease_tunnel(token, caller, basis);
        if lease.is_over_limit() {
            let message = format!("this host has {MAX_OPEN_PER_HOST} tunnels and requests open, which is the limit");
            return Err(HttpFailure::new(StatusCode::TOO_MANY_REQUESTS, message));
        }
        if basis == AdmissionBasis::Memory {
            self.metrics().outage_admissions.inc();
        }
        activity.set_upgraded(lease, *peer);
        Ok(response)
    }

    /// Checks the right, and takes one of the identity's slots for as long as the exchange lasts.
    async fn enter(&self, caller: &Caller, right: Right, exchange: &mut Exchange) -> Result<(), HttpFailure> {
        let Routes { auth, in_flight, .. } = &*self.routes;
        self.await_review(exchange.has_body, pin!(auth.authorize(caller, right, self.api_server.as_ref()))).await??;
        self.claim_place(caller, &exchange.activity)?;
        let identity = &caller.identity;
        exchange.slot = Some(in_flight.take(&identity.name).ok_or_else(|| {
            let message =
                format!("User {:?} has {} requests in flight, which is the limit", identity.name, in_flight.limit);
            HttpFailure::new(StatusCode::TOO_MANY_REQUESTS, message)
        })?);
        Ok(())
    }
}

/// Takes the memory that the request could come to need, for as long as the exchange lasts.
fn reserve(share: &Share, exchange: &mut Exchange) -> Result<(), HttpFailure> {
    let bytes = if exchange.has_body { UPLOAD_BYTES } else { REQUEST_BYTES };
    let has_few = exchange.slot.as_ref().is_some_and(|slot| slot.earlier < FEW_REQUESTS);
    let reserved = if has_few { share.reserve(bytes) } else { share.reserve_more(bytes) };
    exchange.memory = Some(reserved.ok_or_else(no_memory)?);
    Ok(())
}

fn no_memory() -> HttpFailure {
    unavailable("this replica has no memory left for such requests")
}

fn unavailable(message: &str) -> HttpFailure {
    HttpFailure::new(StatusCode::SERVICE_UNAVAILABLE, message)
}

fn boxed(response: Response<String>) -> Response<Body> {
    response.map(|text| text.map_err(Into::into).boxed_unsync())
}
