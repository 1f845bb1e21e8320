//! What the cluster has stored of each host, whether or not it is connected.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    net::IpAddr,
};

use anyhow::{Context, Result};
use serval_fleet::{
    account::ObjectRole,
    endpoints::EndpointConfig,
    inventory::{self, LastSeen},
};
use serval_k8s::{
    api::{Api, ApiFailure},
    kinds::{self, Kind},
};
use serval_plan::names;

use super::{selector::LabelSelector, stored_quarantines::StoredQuarantines};

/// By host. A Node that has a HostEndpoint is in it too.
pub type StoredHosts = BTreeMap<String, StoredHost>;

#[derive(Debug, Clone, Default)]
pub struct StoredHost {
    pub endpoints: Vec<EndpointConfig>,
    pub is_enrolled: bool,
    pub is_quarantined: bool,
    /// Whether it has a credential that no machine has joined with.
    pub awaits_join: bool,
    /// `None` if the controller has never seen it connected.
    pub record: Option<LastSeen>,
}

impl StoredHost {
    /// Whether it is a host outside the cluster.
    pub fn is_a_host(&self) -> bool {
        self.is_enrolled || self.is_quarantined || self.endpoints.iter().any(EndpointConfig::is_labelled)
    }

    /// A host with no endpoint has no labels.
    pub fn matches(&self, selector: &LabelSelector) -> bool {
        match &self.endpoints[..] {
            [] => selector.matches(&BTreeMap::new()),
            endpoints => endpoints.iter().any(|endpoint| selector.matches(&endpoint.labels)),
        }
    }

    /// For a command that changes hosts. `!key` must not select every host that has no endpoint.
    pub fn is_selected_by(&self, selector: &LabelSelector) -> bool {
        self.is_a_host() && !self.endpoints.is_empty() && self.matches(selector)
    }

    /// Those of all its endpoints, except the one that every host has.
    pub fn labels(&self) -> BTreeMap<String, String> {
        let all = self.endpoints.iter().flat_map(|endpoint| endpoint.labels.clone());
        all.filter(|(name, _)| name != names::HOST_SELECTOR.0).collect()
    }

    pub fn addresses(&self) -> BTreeSet<IpAddr> {
        self.endpoints.iter().flat_map(|endpoint| endpoint.addresses.iter().copied()).collect()
    }
}

pub fn of(endpoints: Vec<EndpointConfig>, enrolled: HashSet<String>) -> StoredHosts {
    let mut stored = StoredHosts::new();
    for endpoint in endpoints {
        stored.entry(endpoint.node.clone()).or_default().endpoints.push(endpoint);
    }
    for host in enrolled {
        stored.entry(host).or_default().is_enrolled = true;
    }
    stored
}

/// A quarantined host is known even if nothing else is left of it.
pub fn with_quarantines(mut stored: StoredHosts, quarantines: &StoredQuarantines) -> StoredHosts {
    quarantines.hosts().for_each(|host| stored.entry(host.to_owned()).or_default().is_quarantined = true);
    stored
}

/// The hosts that have an object of this kind and role.
pub async fn hosts_with(api: &Api, kind: Kind, role: ObjectRole) -> Result<HashSet<String>, ApiFailure> {
    let mut hosts = HashSet::new();
    let note = |metadata| hosts.extend(role.host_of(&metadata).map(str::to_owned));
    api.list_metadata(kind, Some(names::HOSTS_NAMESPACE), &role.selector(), note).await?;
    Ok(hosts)
}

/// Adds all the rest to `endpoints`. Somebody who may read only the endpoints gets those, with a warning.
pub async fn read(api: &Api, endpoints: impl Future<Output = Result<Vec<EndpointConfig>>>) -> Result<StoredHosts> {
    let (endpoints, enrolled, awaited, pages) = tokio::join!(
        endpoints,
        hosts_with(api, kinds::SERVICE_ACCOUNT, ObjectRole::Host),
        hosts_with(api, kinds::CONFIG_MAP, ObjectRole::JoinMarker),
        inventory::load(api),
    );
    let mut stored = of(endpoints?, if_allowed(enrolled.context("cannot tell which hosts are enrolled"))?);
    let awaited = if_allowed(awaited.context("cannot tell which hosts have joined"))?;
    let pages = if_allowed(pages.context("cannot tell since when hosts have been gone"))?;
    let mut records: BTreeMap<_, _> = pages.into_iter().flatten().collect();
    for (host, entry) in &mut stored {
        entry.awaits_join = awaited.contains(host);
        entry.record = records.remove(host);
    }
    Ok(stored)
}

/// A lack of rights becomes a warning.
pub fn if_allowed<T: Default>(read: Result<T>) -> Result<T> {
    match read {
        Err(error) if error.downcast_ref::<ApiFailure>().is_some_and(|failure| failure.code == Some(403)) => {
            eprintln!("Warning: {error:#}.");
            Ok(T::default())
        }
        read => read,
    }
}
