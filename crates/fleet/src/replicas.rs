//! Asks every replica of the gateway, through the API server's pod proxy.

use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::{StreamExt, stream};
use http::HeaderValue;
use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use serde::de::DeserializeOwned;
use serval_k8s::{
    api::{Api, Failure},
    kinds,
};
use serval_plan::names;

use crate::tokens;

pub const PARALLEL: usize = 8;

/// A pod of the gateway that is running.
pub struct Replica {
    pub name: String,
    /// Whether its time to shut down is over. Such a pod stays listed while its node is lost.
    pub is_overdue: bool,
}

/// Replicas that are shutting down still hold hosts, so they count too.
pub async fn running(api: &Api, namespace: &str) -> Result<Vec<Replica>> {
    let mut replicas = Vec::new();
    let note = |pod: Pod| {
        let is_running = pod.status.and_then(|status| status.phase).is_some_and(|phase| phase == "Running");
        let is_overdue = pod.metadata.deletion_timestamp.is_some_and(|end| end.0 < Timestamp::now());
        replicas.extend(pod.metadata.name.filter(|_| is_running).map(|name| Replica { name, is_overdue }));
    };
    api.list(kinds::POD, Some(namespace), &format!("k8s-app={}", names::GATEWAY), note).await?;
    Ok(replicas)
}

/// The right to ask replicas. The pod proxy checks no certificate, and the caller may have no token, so what goes to
/// them is a token with this one right.
pub struct Viewer {
    authorization: HeaderValue,
}

pub struct Survey<T> {
    /// The answer of each replica that gave one, under its pod's name.
    pub answers: Vec<(String, T)>,
    /// Why each other replica gave no answer.
    pub failures: Vec<Failure>,
}

impl<T> Default for Survey<T> {
    fn default() -> Self {
        Self { answers: Vec::new(), failures: Vec::new() }
    }
}

impl Viewer {
    /// Its token lasts for `lifetime`, or for ten minutes if that is longer or the cluster allows no more.
    pub async fn new(api: &Api, lifetime: Duration) -> Result<Self> {
        Self::of(api, names::VIEWER, lifetime).await
    }

    /// One that may also ask about policy, for ten minutes.
    pub async fn inspector(api: &Api) -> Result<Self> {
        Self::of(api, names::INSPECTOR, Duration::ZERO).await
    }

    async fn of(api: &Api, account: &str, lifetime: Duration) -> Result<Self> {
        let account = kinds::SERVICE_ACCOUNT.within(names::SYSTEM_NAMESPACE, account);
        let (token, _) = tokens::request(api, &account, lifetime).await.context("cannot get a token to ask with")?;
        let mut authorization = HeaderValue::try_from(format!("Bearer {token}"))?;
        authorization.set_sensitive(true);
        Ok(Self { authorization })
    }

    /// Gets `path` from one replica.
    pub async fn get<T: DeserializeOwned>(
        &self,
        api: &Api,
        namespace: &str,
        pod: &str,
        path: &str,
    ) -> Result<T, Failure> {
        let uri = format!("/api/v1/namespaces/{namespace}/pods/https:{pod}:{}/proxy{path}", names::GATEWAY_PORT);
        let request = http::Request::get(uri).header("serval-authorization", &self.authorization).body(Vec::new());
        api.exchange(request.map_err(|error| Failure { code: None, message: error.to_string() })?).await
    }

    /// Gets `path` from each replica.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        api: &Api,
        namespace: &str,
        replicas: &[Replica],
        path: &str,
    ) -> Survey<T> {
        let mut survey = Survey::default();
        let answers =
            stream::iter(replicas).map(async |replica| (replica, self.get(api, namespace, &replica.name, path).await));
        let mut answers = answers.buffered(PARALLEL);
        while let Some((Replica { name, is_overdue }, answer)) = answers.next().await {
            match answer {
                Ok(answer) => survey.answers.push((name.clone(), answer)),
                Err(_) if *is_overdue => {}
                Err(failure) => {
                    let message = serval_cli::printable(&format!("cannot ask {name}: {failure}"));
                    survey.failures.push(Failure { message, ..failure });
                }
            }
        }
        survey
    }
}

/// Gets `path` from each replica that is running.
pub async fn survey<T: DeserializeOwned>(api: &Api, namespace: &str, path: &str) -> Result<Survey<T>> {
    let replicas = running(api, namespace).await?;
    if replicas.is_empty() {
        return Ok(Survey::default());
    }
    Ok(Viewer::new(api, Duration::ZERO).await?.ask(api, namespace, &replicas, path).await)
}
