//! `servalctl endpoint`.

use anyhow::{Context, Result, ensure};
use serde_json::json;
use serval_cli::printable;
use serval_enrollment::Directions;
use serval_k8s::api::Api;
use serval_plan::address::Address;

use super::readiness::{NotReady, ReadinessGate, Requirement};
use crate::{
    cluster::{self, Location},
    output::{OutputFormat, list},
};

#[derive(Debug, clap::Subcommand)]
pub enum EndpointCommand {
    /// Stop serving an endpoint that spec.endpoint had, once no host uses it.
    Drop {
        /// Its URL or its name.
        endpoint: String,

        #[command(flatten)]
        gate: ReadinessGate,

        #[command(flatten)]
        format: OutputFormat,

        #[command(flatten)]
        location: Location,
    },
}

impl EndpointCommand {
    pub async fn run(&self, api: &Api) -> Result<()> {
        let Self::Drop { format, .. } = self;
        let outcome = self.drop(api).await;
        format.conclude(json!({"leftBehind": outcome.as_ref().ok()}), outcome.map(|_| ()))
    }

    async fn drop(&self, api: &Api) -> Result<NotReady> {
        let Self::Drop { endpoint: given, gate, format, location } = self;
        let read =
            async || cluster::directions(api).await?.context("the controller has written no directions for hosts yet");
        let (Directions { former, endpoint, .. }, _) = read().await?;
        let is_meant = |url: &&String| {
            Directions::is_same(url, given)
                || Address::of_endpoint(url).is_some_and(|address| address.host.eq_ignore_ascii_case(given))
        };
        let left = Vec::from_iter(former.iter().filter(is_meant).cloned());
        let (given, known) = (printable(given), printable(&list(&former)));
        ensure!(!left.is_empty(), "{given} is not among the former endpoints ({known}); the current one is {endpoint}");

        let need = Requirement { left, ..Requirement::default() };
        let not_ready = gate.await_hosts(api, &location.namespace(api).await?, &need).await?;
        let (mut directions, map) = read().await?;
        directions.former.retain(|url| !need.left.contains(url));
        let metadata = json!({"resourceVersion": map.metadata.resource_version});
        let patch = json!({"metadata": metadata, "data": {Directions::KEY: directions.text()}});
        api.merge(&serval_plan::directions_key(), &patch).await?;
        format.say(&format!("Dropped {}.", list(&need.left))).map(|()| not_ready)
    }
}
