//! The questions that the gateway asks the API server about a caller.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use http::{Request, StatusCode, header, request::Builder};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::{sync::Semaphore, time::timeout};

use super::{
    clock::ClusterClock,
    identity::{Identity, Right, service_account},
};
use crate::{
    backend::{Backend, read_body},
    metrics::Metrics,
};

/// Reviews under way at once, over all workers. It is what a flood of unknown tokens can cost the API server.
const MAX_IN_FLIGHT: usize = 64;
/// For the wait and the review together. Then the caller gets a 503.
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_RESPONSE: usize = 1024 * 1024;
/// A TokenReview says "not authenticated" also when it could not find out. These mark that case.
const PASSING_FAULTS: [&str; 5] =
    ["deadline exceeded", "context canceled", "connection refused", "timeout", "etcdserver"];

pub struct Reviewer {
    audiences: Vec<String>,
    in_flight: Semaphore,
    pub clock: ClusterClock,
    metrics: Arc<Metrics>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reviewed<T> {
    status: T,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TokenStatus {
    authenticated: bool,
    user: Identity,
    audiences: Vec<String>,
    error: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AccessStatus {
    allowed: bool,
    denied: bool,
    evaluation_error: String,
}

impl Reviewer {
    pub fn new(audiences: Vec<String>, metrics: Arc<Metrics>) -> Self {
        Self { audiences, in_flight: Semaphore::new(MAX_IN_FLIGHT), clock: ClusterClock::new(), metrics }
    }

    pub async fn token(&self, api: &Backend, token: &str) -> Result<Option<Identity>> {
        let review = json!({
            "apiVersion": "authentication.k8s.io/v1",
            "kind": "TokenReview",
            "spec": {"token": token, "audiences": self.audiences},
        });
        let status = self.create(api, "/apis/authentication.k8s.io/v1/tokenreviews", review).await;
        self.counted("token", status.and_then(|status| verdict(status, &self.audiences)))
    }

    pub async fn access(&self, api: &Backend, identity: &Identity, right: Right) -> Result<Option<()>> {
        let Right { verb, group, resource, subresource, name } = right;
        let review = json!({
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SubjectAccessReview",
            "spec": {
                "user": identity.name, "uid": identity.uid, "groups": identity.groups, "extra": identity.extra,
                "resourceAttributes":
                    {"verb": verb, "group": group, "resource": resource, "subresource": subresource, "name": name},
            },
        });
        let status = self.create(api, "/apis/authorization.k8s.io/v1/subjectaccessreviews", review).await;
        let allowed = status.and_then(|AccessStatus { allowed, denied, evaluation_error }| {
            if !allowed && !denied && !evaluation_error.is_empty() {
                bail!("an authorizer failed: {evaluation_error}");
            }
            Ok(allowed.then_some(()))
        });
        self.counted("access", allowed)
    }

    /// The identity of a service account that exists. Its groups come from its name alone.
    pub async fn service_account(&self, api: &Backend, user: &str) -> Result<Option<Identity>> {
        let Some((namespace, name)) = service_account(user) else { return Ok(None) };
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{name}");
        let identity = self.call::<Value>(api, Request::get(path), String::new()).await.map(|account| {
            let mut identity = Identity::new(user, account?["metadata"]["uid"].as_str()?, Vec::new());
            identity.groups = identity.implied_groups();
            Some(identity)
        });
        self.counted("service_account", identity)
    }

    fn counted<T>(&self, kind: &'static str, outcome: Result<Option<T>>) -> Result<Option<T>> {
        let result = outcome.as_ref().map_or("error", |verdict| if verdict.is_some() { "yes" } else { "no" });
        self.metrics.reviews.get_or_create(&[("kind", kind), ("result", result)]).inc();
        outcome
    }

    async fn create<T: DeserializeOwned + Default>(&self, api: &Backend, path: &str, review: Value) -> Result<T> {
        let reviewed: Option<Reviewed<T>> = self.call(api, Request::post(path), review.to_string()).await?;
        Ok(reviewed.with_context(|| format!("the API server does not serve {path}"))?.status)
    }

    /// `None` for a 404.
    async fn call<T: DeserializeOwned>(&self, api: &Backend, head: Builder, body: String) -> Result<Option<T>> {
        let head = head.header(header::CONTENT_TYPE, "application/json").header(header::ACCEPT, "application/json");
        let exchange = async {
            let _permit = self.in_flight.acquire().await?;
            let (response, _reservation) = api.ask(head, body).await?;
            self.clock.follow(response.headers());
            let status = response.status();
            let body = read_body(response.into_body(), MAX_RESPONSE).await?;
            match status {
                StatusCode::NOT_FOUND => Ok(None),
                _ if status.is_success() => Ok(Some(serde_json::from_slice(&body)?)),
                _ => {
                    let failure: Value = serde_json::from_slice(&body).unwrap_or_default();
                    bail!("the API server answered the gateway with {status}: {}", failure["message"])
                }
            }
        };
        timeout(TIMEOUT, exchange).await.map_err(|_| anyhow!("no answer from the API server in {TIMEOUT:?}"))?
    }
}

fn verdict(status: TokenStatus, audiences: &[String]) -> Result<Option<Identity>> {
    if let Some(fault) = PASSING_FAULTS.iter().find(|fault| !status.authenticated && status.error.contains(**fault)) {
        bail!("the API server could not review a token: {fault}");
    }
    // An authenticator that knows nothing of audiences says yes and lists none.
    let for_us = audiences.is_empty() || status.audiences.iter().any(|audience| audiences.contains(audience));
    let named = !status.user.name.trim().is_empty() && status.user.name != "system:anonymous";
    Ok((status.authenticated && for_us && named).then_some(status.user))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A real API server cannot be made to give most of these answers.
    #[test]
    fn only_a_named_user_with_our_audience_is_authenticated() {
        let check = |status: Value| verdict(serde_json::from_value(status).unwrap(), &["serval".to_owned()]);
        let user = json!({"username": "host"});
        assert!(check(json!({"authenticated": true, "user": user, "audiences": ["serval"]})).unwrap().is_some());
        for status in [
            json!({}),
            json!({"user": user, "audiences": ["serval"], "error": "invalid bearer token"}),
            json!({"authenticated": true, "user": {"username": " "}, "audiences": ["serval"]}),
            json!({"authenticated": true, "user": {"username": "system:anonymous"}, "audiences": ["serval"]}),
            json!({"authenticated": true, "user": user, "audiences": ["other"]}),
            json!({"authenticated": true, "user": user}),
        ] {
            assert_eq!(check(status.clone()).unwrap(), None, "{status}");
        }
        assert!(check(json!({"error": "[invalid bearer token, context deadline exceeded]"})).is_err());
    }
}
