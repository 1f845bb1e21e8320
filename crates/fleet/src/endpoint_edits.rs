//! Changes to a HostEndpoint: closing and opening it, making it a router's, floating addresses, and the write of those.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};
use serval_calico::api::{METADATA_ANNOTATION, OWN_PREFIX};
use serval_enrollment::{FLOATING_LABEL_PREFIX, FORWARDING_CLOSED, FORWARDING_LABEL, FORWARDING_OPEN, floating_label};
use serval_k8s::{api::Api, calico::HostEndpoint, kinds::Kind};
use serval_plan::names;

use crate::endpoints::{ALLOW_PROFILE, EndpointConfig};

/// The interface's name that stands for all of a host's interfaces, later ones included.
pub const ALL_INTERFACES: &str = "*";

/// Whether Calico or Serval sets this label by itself.
pub fn is_automatic(label: &str) -> bool {
    label == names::HOST_SELECTOR.0 || label == names::GROUP_LABEL || label.starts_with(OWN_PREFIX)
}

/// Whether this label is a setting that the host's agent acts on.
pub fn is_setting(label: &str) -> bool {
    label == FORWARDING_LABEL || label.starts_with(FLOATING_LABEL_PREFIX)
}

impl EndpointConfig {
    pub fn covers_all_interfaces(&self) -> bool {
        self.interface.as_deref() == Some(ALL_INTERFACES)
    }

    pub fn has_allow_profile(&self) -> bool {
        self.profiles.iter().any(|profile| profile == ALLOW_PROFILE)
    }

    pub fn forwarding(&self) -> Option<&str> {
        self.labels.get(FORWARDING_LABEL).map(String::as_str)
    }

    pub fn is_router(&self) -> bool {
        self.forwarding() == Some(FORWARDING_OPEN)
    }

    /// The host then drops whatever no policy allows. Unless it is a router, that includes what it would forward.
    pub fn close(&mut self) {
        self.profiles.retain(|profile| profile != ALLOW_PROFILE);
        if !self.is_router() {
            self.labels.insert(FORWARDING_LABEL.into(), FORWARDING_CLOSED.into());
        }
    }

    /// A router stays one, so that closing it again does not cut what it forwards.
    pub fn open(&mut self) {
        if !self.has_allow_profile() {
            self.profiles.push(ALLOW_PROFILE.into());
        }
        if self.forwarding() == Some(FORWARDING_CLOSED) {
            self.labels.remove(FORWARDING_LABEL);
        }
    }

    /// A closed host that stops being a router is closed for what it forwards too.
    pub fn set_router(&mut self, is_router: bool) {
        if is_router {
            self.labels.insert(FORWARDING_LABEL.into(), FORWARDING_OPEN.into());
        } else if self.is_router() {
            self.labels.remove(FORWARDING_LABEL);
            if !self.has_allow_profile() {
                self.close();
            }
        }
    }

    pub fn is_floating(&self, address: IpAddr) -> bool {
        self.labels.contains_key(&floating_label(address))
    }

    /// The addresses that move between hosts.
    pub fn floating_addresses(&self) -> Vec<IpAddr> {
        self.addresses.iter().copied().filter(|address| self.is_floating(*address)).collect()
    }

    /// The addresses that are this host's alone.
    pub fn fixed_addresses(&self) -> Vec<IpAddr> {
        self.addresses.iter().copied().filter(|address| !self.is_floating(*address)).collect()
    }

    /// Replaces the addresses of each kind that is given. One that is of both kinds floats. Another order is no change.
    pub fn set_addresses(&mut self, fixed: Option<&[IpAddr]>, floating: Option<&[IpAddr]>) {
        let mut all = fixed.map_or_else(|| self.fixed_addresses(), <[_]>::to_vec);
        all.extend(floating.map_or_else(|| self.floating_addresses(), <[_]>::to_vec));
        let mut distinct = BTreeSet::new();
        all.retain(|address| distinct.insert(*address));
        if distinct != self.addresses.iter().copied().collect() {
            self.addresses = all;
        }
        if let Some(floating) = floating {
            let keys = BTreeSet::from_iter(floating.iter().copied().map(floating_label));
            self.labels.retain(|key, _| !key.starts_with(FLOATING_LABEL_PREFIX) || keys.contains(key));
            for key in keys {
                self.labels.entry(key).or_insert_with(|| "true".to_owned());
            }
        }
    }
}

/// One write, so that the host's firewall never has half of the change. Fails if the endpoint is no longer as `stored`.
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
