//! What the cluster has stored of each host, whether or not it is connected.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    net::IpAddr,
};

use anyhow::{Context, Result};
use serval_fleet::{
    account::Role,
    endpoints::{self, Endpoint},
    inventory::{self, Record},
};
use serval_k8s::{
    api::{Api, Failure},
    kinds::{self, Kind},
};
use serval_plan::names;

use super::selector::Selector;

/// By host. A Node that has a HostEndpoint is in it too.
pub type Register = BTreeMap<String, Entry>;

#[derive(Debug, Clone, Default)]
pub struct Entry {
    pub endpoints: Vec<Endpoint>,
    pub is_enrolled: bool,
    /// Whether it has a credential that no machine has joined with.
    pub awaits_join: bool,
    /// `None` if the controller has never seen it connected.
    pub record: Option<Record>,
}

impl Entry {
    /// Whether it is a host outside the cluster.
    pub fn is_a_host(&self) -> bool {
        self.is_enrolled || self.endpoints.iter().any(Endpoint::is_labelled)
    }

    /// A host with no endpoint has no labels.
    pub fn matches(&self, selector: &Selector) -> bool {
        match &self.endpoints[..] {
            [] => selector.matches(&BTreeMap::new()),
            endpoints => endpoints.iter().any(|endpoint| selector.matches(&endpoint.labels)),
        }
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

pub fn of(endpoints: Vec<Endpoint>, enrolled: HashSet<String>) -> Register {
    let mut register = Register::new();
    for endpoint in endpoints {
        register.entry(endpoint.node.clone()).or_default().endpoints.push(endpoint);
    }
    for host in enrolled {
        register.entry(host).or_default().is_enrolled = true;
    }
    register
}

/// The hosts that have an object of this kind and role.
pub async fn hosts_with(api: &Api, kind: Kind, role: Role) -> Result<HashSet<String>, Failure> {
    let mut hosts = HashSet::new();
    let note = |metadata| hosts.extend(role.host_of(&metadata).map(str::to_owned));
    api.list_metadata(kind, Some(names::HOSTS_NAMESPACE), &role.selector(), note).await?;
    Ok(hosts)
}

/// All of it. Somebody who may read only the endpoints gets those, with a warning.
pub async fn read(api: &Api) -> Result<Register> {
    let (endpoints, enrolled, awaited, pages) = tokio::join!(
        endpoints::all_cached(api),
        hosts_with(api, kinds::SERVICE_ACCOUNT, Role::Host),
        hosts_with(api, kinds::CONFIG_MAP, Role::Vacancy),
        inventory::load(api),
    );
    let mut register = of(endpoints?, if_allowed(enrolled.context("cannot tell which hosts are enrolled"))?);
    let awaited = if_allowed(awaited.context("cannot tell which hosts have joined"))?;
    let pages = if_allowed(pages.context("cannot tell since when hosts have been gone"))?;
    let mut records: BTreeMap<_, _> = pages.into_iter().flatten().collect();
    for (host, entry) in &mut register {
        entry.awaits_join = awaited.contains(host);
        entry.record = records.remove(host);
    }
    Ok(register)
}

/// A lack of rights becomes a warning.
pub fn if_allowed<T: Default>(read: Result<T>) -> Result<T> {
    match read {
        Err(error) if error.downcast_ref::<Failure>().is_some_and(|failure| failure.code == Some(403)) => {
            eprintln!("Warning: {error:#}.");
            Ok(T::default())
        }
        read => read,
    }
}
