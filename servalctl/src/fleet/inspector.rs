//! Asks the gateway's replicas about policy.

use std::{pin::pin, time::Duration};

use anyhow::{Result, anyhow, bail, ensure};
use futures_util::TryStreamExt;
use serde::de::DeserializeOwned;
use serval_cli::printable;
use serval_export::{BadExport, Export, MAX_EXPORT_BYTES};
use serval_fleet::replicas::{ReplicaClient, ReplicaPod, Survey};
use serval_k8s::api::{Api, ApiFailure};

use crate::cluster::Location;

/// The status with which a replica says that a question cannot be answered by any replica.
const UNANSWERABLE: u16 = 422;
/// For the start of an export, which a busy replica writes last of all, and for each further part.
const EXPORT_PATIENCE: Duration = Duration::from_secs(60);

pub struct Inspector {
    client: ReplicaClient,
    /// Never empty.
    pub replicas: Vec<ReplicaPod>,
}

fn path(route: &str, parameters: &[(&str, &str)]) -> String {
    format!("{route}?{}", form_urlencoded::Serializer::new(String::new()).extend_pairs(parameters).finish())
}

impl Inspector {
    pub async fn new(api: &Api, location: &Location) -> Result<Self> {
        let client = ReplicaClient::inspector(api, &location.namespace(api).await?);
        client.authorization().await?;
        let mut inspector = Self { client, replicas: Vec::new() };
        inspector.find_replicas().await.map(|()| inspector)
    }

    pub async fn find_replicas(&mut self) -> Result<()> {
        self.replicas = running_replicas(&self.client).await?;
        Ok(())
    }

    pub async fn ask<T: DeserializeOwned>(
        &self,
        replica: &str,
        route: &str,
        parameters: &[(&str, &str)],
    ) -> Result<T, ApiFailure> {
        self.client.get(replica, &path(route, parameters)).await
    }

    pub async fn export(&self, replica: &str, route: &str) -> Result<Export, ApiFailure> {
        let unusable = |cause: BadExport| ApiFailure { code: None, message: cause.to_string() };
        let mut parts = pin!(self.client.stream(replica, route, EXPORT_PATIENCE).await?);
        let mut body = Vec::new();
        while let Some(part) = parts.try_next().await? {
            body.extend(part);
            if body.len() > MAX_EXPORT_BYTES {
                return Err(unusable(BadExport::TooLarge));
            }
        }
        Export::read(&body).map_err(unusable)
    }

    pub async fn ask_all<T: DeserializeOwned>(&self, route: &str, parameters: &[(&str, &str)]) -> Result<Survey<T>> {
        Ok(self.client.ask(&self.replicas, &path(route, parameters)).await?)
    }

    /// The answer of the first replica that gives one, starting with `preferred`.
    pub async fn ask_any<T: DeserializeOwned>(
        &self,
        preferred: Option<&str>,
        route: &str,
        parameters: &[(&str, &str)],
    ) -> Result<T> {
        let others = self.replicas.iter().map(|replica| &*replica.name).filter(|name| Some(*name) != preferred);
        let mut failures = Vec::new();
        for replica in preferred.into_iter().chain(others) {
            match self.ask(replica, route, parameters).await {
                Ok(answer) => return Ok(answer),
                Err(ApiFailure { code: Some(UNANSWERABLE), message }) => bail!(printable(&message)),
                Err(failure) => failures.push(unanswered(replica, &failure)),
            }
        }
        Err(anyhow!(failures.join("; ")))
    }
}

/// Never empty.
pub async fn running_replicas(client: &ReplicaClient) -> Result<Vec<ReplicaPod>> {
    let running = client.running().await?;
    ensure!(!running.is_empty(), "no replica of the gateway is running: see `servalctl status`");
    Ok(running)
}

pub fn unanswered(replica: &str, failure: &ApiFailure) -> String {
    printable(&format!("cannot ask {replica}: {failure}"))
}
