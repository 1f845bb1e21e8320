//! The addresses of the peers that `--peer` names.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use k8s_openapi::api::core::v1::{Node, Pod};
use serval_fleet::{endpoints, storage};
use serval_k8s::{api::Api, kinds, object::Object};

/// It fails unless every name is known, and has an address.
pub async fn networks(api: &Api, names: impl Iterator<Item = &str>) -> Result<Vec<IpNet>> {
    let mut networks = Vec::new();
    for name in names {
        let (found, kinds) = match name.split_once('/') {
            Some((namespace, own)) => (namespaced(api, namespace, own).await, "pod or network set"),
            None => (global(api, name).await, "host, node or global network set"),
        };
        let Some(found) = found.with_context(|| format!("cannot look the peer {name} up"))? else {
            bail!("no {kinds} is named {name}")
        };
        ensure!(!found.is_empty(), "the cluster knows no address of {name}: give --peer an address or a CIDR");
        networks.extend(found);
    }
    Ok(networks)
}

async fn global(api: &Api, name: &str) -> Result<Option<Vec<IpNet>>> {
    let own = Vec::from_iter(endpoints::all(api).await?.into_iter().filter(|endpoint| endpoint.node == name));
    if !own.is_empty() {
        return Ok(Some(own.into_iter().flat_map(|endpoint| endpoint.addresses).map(IpNet::from).collect()));
    }
    let sets = kinds::stored(storage::find(api).await?, kinds::GLOBAL_NETWORK_SETS);
    if let Some(set) = api.get(&sets.named(name)).await? {
        return Ok(Some(networks_of(&set)));
    }
    let node = api.get::<Node>(&kinds::NODE.named(name)).await?;
    Ok(node.map(|node| endpoints::addresses_of(&node).into_iter().map(IpNet::from).collect()))
}

async fn namespaced(api: &Api, namespace: &str, name: &str) -> Result<Option<Vec<IpNet>>> {
    if let Some(pod) = api.get::<Pod>(&kinds::POD.within(namespace, name)).await? {
        let addresses = pod.status.into_iter().flat_map(|status| status.pod_ips).flatten();
        return Ok(Some(addresses.filter_map(|address| network(&address.ip)).collect()));
    }
    let sets = kinds::stored(storage::find(api).await?, kinds::NETWORK_SETS);
    Ok(api.get(&sets.within(namespace, name)).await?.as_ref().map(networks_of))
}

fn networks_of(set: &Object) -> Vec<IpNet> {
    set.data["spec"]["nets"].as_array().into_iter().flatten().filter_map(|text| network(text.as_str()?)).collect()
}

fn network(text: &str) -> Option<IpNet> {
    text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))
}
