//! Asks every replica of the gateway, through the API server's pod proxy.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use futures_util::Stream;
use http::HeaderValue;
use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use serde::de::DeserializeOwned;
use serval_k8s::{
    api::{Api, ApiFailure},
    kinds,
};
use serval_listing::PresenceList;
use serval_plan::names;
use tokio::sync::Mutex;

use crate::{parallel, tokens};

/// Between two looks for revoked hosts. Within this time each replica has heard of a revocation.
const DEPARTURE_INTERVAL: Duration = Duration::from_secs(1);

/// A pod of the gateway that is running.
pub struct ReplicaPod {
    pub name: String,
    /// Whether its time to shut down is over. Such a pod stays listed while its node is lost.
    pub is_overdue: bool,
}

pub struct Survey<T> {
    /// The answer of each replica that gave one, under its pod's name.
    pub answers: Vec<(String, T)>,
    /// Why each other replica gave no answer. A message may hold what the replica said, unescaped.
    pub failures: Vec<ApiFailure>,
}

impl<T> Default for Survey<T> {
    fn default() -> Self {
        Self { answers: Vec::new(), failures: Vec::new() }
    }
}

/// The pod proxy checks no certificate, and the caller may have no token. So what goes to the replicas is a token with
/// the one right to ask them.
pub struct ReplicaClient {
    api: Api,
    namespace: String,
    account: &'static str,
    token_lifetime: Duration,
    /// The header that holds the token, and when that was issued.
    token: Mutex<Option<(HeaderValue, Instant)>>,
}

impl ReplicaClient {
    /// One that may ask who is connected.
    pub fn viewer(api: &Api, namespace: &str) -> Self {
        Self {
            api: api.clone(),
            namespace: namespace.to_owned(),
            account: names::VIEWER,
            token_lifetime: tokens::SHORTEST_LIFETIME,
            token: Mutex::default(),
        }
    }

    /// One that may also ask about policy.
    pub fn inspector(api: &Api, namespace: &str) -> Self {
        Self { account: names::INSPECTOR, ..Self::viewer(api, namespace) }
    }

    /// One that may ask for hosts' flows.
    pub fn flow_reader(api: &Api, namespace: &str) -> Self {
        Self { account: names::FLOW_READER, ..Self::viewer(api, namespace) }
    }

    pub fn with_token_lifetime(self, token_lifetime: Duration) -> Self {
        Self { token_lifetime, ..self }
    }

    /// Replicas that are shutting down still hold hosts, so they count too.
    pub async fn running(&self) -> Result<Vec<ReplicaPod>, ApiFailure> {
        let mut replicas = Vec::new();
        let note = |pod: Pod| {
            let is_running = pod.status.and_then(|status| status.phase).is_some_and(|phase| phase == "Running");
            let is_overdue = pod.metadata.deletion_timestamp.is_some_and(|end| end.0 < Timestamp::now());
            replicas.extend(pod.metadata.name.filter(|_| is_running).map(|name| ReplicaPod { name, is_overdue }));
        };
        self.api.list(kinds::POD, Some(&self.namespace), &format!("k8s-app={}", names::GATEWAY), note).await?;
        Ok(replicas)
    }

    /// A token is replaced when half of its life is over, or a replica has refused it.
    pub async fn authorization(&self) -> Result<HeaderValue, ApiFailure> {
        let mut kept = self.token.lock().await;
        if let Some((header, _)) = kept.as_ref().filter(|(_, issued)| issued.elapsed() < self.token_lifetime / 2) {
            return Ok(header.clone());
        }
        let account = kinds::SERVICE_ACCOUNT.within(names::SYSTEM_NAMESPACE, self.account);
        let issued = tokens::request(&self.api, &account, self.token_lifetime).await;
        let header = issued.and_then(|(token, _)| Ok(HeaderValue::try_from(format!("Bearer {token}"))?));
        let mut header = header.map_err(|error| ApiFailure {
            code: error.downcast_ref::<ApiFailure>().and_then(|failure| failure.code),
            message: format!("cannot get a token to ask with: {error:#}"),
        })?;
        header.set_sensitive(true);
        *kept = Some((header.clone(), Instant::now()));
        Ok(header)
    }

    /// Gets `path` from one replica.
    pub async fn get<T: DeserializeOwned>(&self, pod: &str, path: &str) -> Result<T, ApiFailure> {
        self.get_with(&self.authorization().await?, pod, path).await
    }

    /// As [`Self::get`], for an answer that is read as it comes. `patience` is for each part of it.
    pub async fn stream(
        &self,
        pod: &str,
        path: &str,
        patience: Duration,
    ) -> Result<impl Stream<Item = Result<Vec<u8>, ApiFailure>> + use<>, ApiFailure> {
        let request = self.request(&self.authorization().await?, pod, path)?;
        self.forgetting_refused_token(self.api.stream(patience, request).await).await
    }

    async fn get_with<T: DeserializeOwned>(&self, token: &HeaderValue, pod: &str, path: &str) -> Result<T, ApiFailure> {
        self.forgetting_refused_token(self.api.exchange(self.request(token, pod, path)?).await).await
    }

    fn request(&self, token: &HeaderValue, pod: &str, path: &str) -> Result<http::Request<Vec<u8>>, ApiFailure> {
        let uri = format!("/api/v1/namespaces/{}/pods/https:{pod}:{}/proxy{path}", self.namespace, names::GATEWAY_PORT);
        let request = http::Request::get(uri).header("serval-authorization", token).body(Vec::new());
        request.map_err(|error| ApiFailure { code: None, message: error.to_string() })
    }

    async fn forgetting_refused_token<T>(&self, answer: Result<T, ApiFailure>) -> Result<T, ApiFailure> {
        if matches!(answer, Err(ApiFailure { code: Some(401), .. })) {
            self.token.lock().await.take();
        }
        answer
    }

    /// Gets `path` from each of `replicas`.
    pub async fn ask<T: DeserializeOwned>(&self, replicas: &[ReplicaPod], path: &str) -> Result<Survey<T>, ApiFailure> {
        let mut survey = Survey::default();
        if replicas.is_empty() {
            return Ok(survey);
        }
        let token = self.authorization().await?;
        let answers = parallel::each(replicas, async |it| self.get_with(&token, &it.name, path).await).await;
        for (ReplicaPod { name, is_overdue }, answer) in replicas.iter().zip(answers) {
            match answer {
                Ok(answer) => survey.answers.push((name.clone(), answer)),
                Err(_) if *is_overdue => {}
                Err(failure) => {
                    survey.failures.push(ApiFailure { message: format!("cannot ask {name}: {failure}"), ..failure })
                }
            }
        }
        Ok(survey)
    }

    /// Gets `path` from each replica that is running.
    pub async fn survey<T: DeserializeOwned>(&self, path: &str) -> Result<Survey<T>, ApiFailure> {
        self.ask(&self.running().await?, path).await
    }

    /// Returns those of the revoked `hosts` that no replica lists, once that is all of them or `patience` is over. It
    /// fails if the replicas cannot all be asked by then.
    ///
    /// Deleting an account and deleting an endpoint reach a replica by two ways, in either order. A host that is still
    /// connected would be sent the deletion of its endpoint, on which Felix drops the firewall unless its agent holds it.
    pub async fn departed(&self, hosts: &BTreeSet<String>, patience: Duration) -> Result<BTreeSet<String>, ApiFailure> {
        let deadline = Instant::now() + patience;
        // A host must be absent at two looks in a row, since it may be on its way from one replica to another.
        let mut absent_before: Option<BTreeSet<String>> = None;
        loop {
            match self.connected().await {
                Ok(connected) => {
                    let absent = hosts - &connected;
                    if let Some(gone) = absent_before.map(|before| &before & &absent)
                        && (gone.len() == hosts.len() || Instant::now() >= deadline)
                    {
                        return Ok(gone);
                    }
                    absent_before = Some(absent);
                }
                Err(failure) if failure.code == Some(403) || Instant::now() >= deadline => return Err(failure),
                Err(_) => absent_before = None,
            }
            tokio::time::sleep(DEPARTURE_INTERVAL).await;
        }
    }

    /// With no replica nobody is connected, and one that starts later refuses a revoked host.
    async fn connected(&self) -> Result<BTreeSet<String>, ApiFailure> {
        let survey = self.survey::<PresenceList>("/presence").await?;
        match survey.failures.into_iter().next() {
            Some(failure) => Err(failure),
            None => Ok(survey.answers.into_iter().flat_map(|(_, roll)| roll.hosts).map(|it| it.host).collect()),
        }
    }
}
