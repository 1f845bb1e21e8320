//! Asks every replica who is connected, through the API server's pod proxy.

use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::{StreamExt, stream};
use http::HeaderValue;
use k8s_openapi::api::core::v1::Pod;
use serval_k8s::{api::Api, kinds};
use serval_listing::Listing;
use serval_plan::names;

use super::account::request_token;

const PARALLEL: usize = 8;

#[derive(Default)]
pub struct Survey {
    /// The answer of each replica that gave one, under its pod's name.
    pub listings: Vec<Listing>,
    /// Why each other replica gave no answer.
    pub failures: Vec<String>,
}

/// Replicas that are shutting down still hold hosts, so they are asked too.
pub async fn survey(api: &Api, namespace: &str) -> Result<Survey> {
    let mut survey = Survey::default();
    let mut pods = Vec::new();
    let note = |pod: Pod| {
        let is_running = pod.status.and_then(|status| status.phase).is_some_and(|phase| phase == "Running");
        pods.extend(pod.metadata.name.filter(|_| is_running));
    };
    api.list(kinds::POD, Some(namespace), &format!("k8s-app={}", names::GATEWAY), note).await?;
    if pods.is_empty() {
        return Ok(survey);
    }
    // The pod proxy checks no certificate, and the caller may have no token, so a token with this one right goes.
    let viewer = kinds::SERVICE_ACCOUNT.within(names::SYSTEM_NAMESPACE, names::VIEWER);
    let (token, _) = request_token(api, &viewer, Duration::ZERO).await.context("cannot get a token to ask with")?;
    let mut authorization = HeaderValue::try_from(format!("Bearer {token}"))?;
    authorization.set_sensitive(true);

    let ask = async |pod: &String| {
        let path = format!("/api/v1/namespaces/{namespace}/pods/https:{pod}:{}/proxy/hosts", names::GATEWAY_PORT);
        let request = http::Request::get(path).header("serval-authorization", &authorization).body(Vec::new())?;
        anyhow::Ok(api.exchange::<Listing>(request).await?.hosts)
    };
    let mut answers = stream::iter(&pods).map(async |pod| (pod, ask(pod).await)).buffered(PARALLEL);
    while let Some((pod, answer)) = answers.next().await {
        match answer {
            Ok(hosts) => survey.listings.push(Listing { replica: pod.clone(), hosts }),
            Err(error) => survey.failures.push(serval_enrollment::printable(&format!("cannot ask {pod}: {error:#}"))),
        }
    }
    Ok(survey)
}
