//! What the command reads of the cluster before it writes.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Node;
use serval_fleet::{account::HostAccount, endpoints, replicas::ReplicaClient};
use serval_k8s::{api::Api, kinds};
use serval_listing::{ListedStream, Listing};

use crate::{
    cluster::Location,
    fleet::stored_hosts::{self, StoredHosts},
};

/// What the cluster has stored.
pub struct KnownFleet {
    /// Only the host that is being quarantined is marked as enrolled.
    pub hosts: StoredHosts,
    /// Each with its addresses.
    pub nodes: BTreeMap<String, Vec<IpAddr>>,
}

impl KnownFleet {
    pub async fn read(api: &Api, host: &str) -> Result<Self> {
        let mut nodes = BTreeMap::new();
        let note = |node: Node| {
            _ = nodes.insert(node.metadata.name.clone().unwrap_or_default(), endpoints::addresses_of(&node))
        };
        let listed = async { api.list(kinds::NODE, None, "", note).await.context("cannot tell hosts from Nodes") };
        let ((), endpoints, account) = tokio::try_join!(listed, endpoints::all_now(api), HostAccount::find(api, host))?;
        let enrolled = account.map(|_| host.to_owned()).into_iter().collect();
        Ok(Self { hosts: stored_hosts::of(endpoints, enrolled), nodes })
    }

    /// A host that takes part in WireGuard has a Node of its name, and an identity.
    pub fn is_node(&self, name: &str) -> bool {
        self.nodes.contains_key(name) && !self.hosts.get(name).is_some_and(|stored| stored.is_enrolled)
    }
}

/// Every stream of every replica. It fails unless all of them answer.
pub async fn streams(api: &Api, location: &Location) -> Result<Vec<ListedStream>> {
    let survey = ReplicaClient::viewer(api, &location.namespace(api).await?).survey::<Listing>("/hosts").await?;
    let failures = Vec::from_iter(survey.failures.iter().map(|failure| &*failure.message));
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(survey.answers.into_iter().flat_map(|(_, listing)| listing.hosts).collect())
}
