//! Changes a stored HostEndpoint in one write, so that the host's firewall never has half of the change.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};
use serval_calico::api::METADATA_ANNOTATION;
use serval_k8s::{api::Api, calico::HostEndpoint, kinds::Kind};

use crate::{endpoint_edits::is_automatic, endpoints::EndpointConfig};

/// Fails if the endpoint is no longer as `stored`.
pub async fn apply(api: &Api, kind: Kind, stored: &EndpointConfig, wanted: &EndpointConfig) -> Result<()> {
    let key = kind.named(&stored.name);
    let current: HostEndpoint = api.get(&key).await?.with_context(|| format!("{key} was deleted meanwhile"))?;
    let patch = patch(&current, stored, wanted);
    // Calico's API server adds labels of its own to what it has stored.
    let essence = |mut endpoint: EndpointConfig| {
        endpoint.labels.retain(|name, _| !is_automatic(name));
        endpoint
    };
    ensure!(
        essence(EndpointConfig::of(current)) == essence(stored.clone()),
        "{key} was changed meanwhile: run this again"
    );
    api.merge(&key, &patch).await.context("cannot change its HostEndpoint")?;
    Ok(())
}

fn patch(current: &HostEndpoint, stored: &EndpointConfig, wanted: &EndpointConfig) -> Value {
    let gone = stored.labels.keys().filter(|name| !wanted.labels.contains_key(*name));
    let mut labels = Map::from_iter(gone.map(|name| (name.clone(), Value::Null)));
    labels.extend(wanted.labels.iter().map(|(name, value)| (name.clone(), json!(value))));
    let hidden = current.hidden_metadata().map(|mut hidden| {
        hidden["labels"] = json!(wanted.labels);
        (METADATA_ANNOTATION, hidden.to_string())
    });
    let version = &current.metadata.resource_version;
    let metadata = json!({"resourceVersion": version, "labels": labels, "annotations": BTreeMap::from_iter(hidden)});
    // A field that stays is not written, and so keeps its spelling.
    let [before, mut spec] = [stored, wanted].map(|endpoint| json!(endpoint.object().spec));
    if let Some(fields) = spec.as_object_mut() {
        fields.retain(|name, value| before[name] != *value);
    }
    json!({"metadata": metadata, "spec": spec})
}
