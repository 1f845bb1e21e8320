//! Exposure through a Gateway API TLSRoute, and what its Gateways make of it.

use std::net::IpAddr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{self as meta, ObjectMeta};
use serde::{Deserialize, Serialize};
use serval_k8s::kinds::{self, ObjectKey};

use super::{
    inputs::{ClusterView, ReadError, first_served},
    outcome::{Obstacle, Plan, ProblemReason},
    workload,
};
use crate::{
    names,
    resource::{ParentRef, StatusCondition, ValidSpec},
};

const CONDITION: &str = "RouteAccepted";

/// The route as it is written. It is the same in every version.
#[derive(Serialize)]
struct TlsRoute {
    metadata: ObjectMeta,
    spec: RouteSpec,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct RouteSpec {
    parent_refs: Vec<ParentRef>,
    hostnames: Vec<String>,
    rules: [RouteRule; 1],
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct RouteRule {
    backend_refs: [BackendRef; 1],
}

#[derive(Serialize)]
struct BackendRef {
    name: &'static str,
    port: u16,
}

/// The route as it is read, for what its Gateways say of it.
#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredRoute {
    metadata: ObjectMeta,
    status: RouteStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RouteStatus {
    parents: Vec<ParentStatus>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ParentStatus {
    parent_ref: ParentRef,
    #[serde(default)]
    conditions: Vec<meta::Condition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredGateway {
    spec: GatewaySpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct GatewaySpec {
    listeners: Vec<Listener>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Listener {
    name: String,
    tls: ListenerTls,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ListenerTls {
    mode: String,
}

/// The route's address in the newest version served. `None` without the CRD.
fn locate(cluster: &ClusterView) -> Result<Option<ObjectKey>, Obstacle> {
    match first_served(&kinds::TLS_ROUTES, |kind| cluster.inputs.get(&cluster.key(kind, names::GATEWAY))) {
        Ok((kind, _)) => Ok(Some(cluster.key(kind, names::GATEWAY))),
        Err(ReadError::Unserved) => Ok(None),
        Err(error) => Err(error.obstacle("TLSRoutes")),
    }
}

pub fn remove(cluster: &ClusterView, plan: &mut Plan) {
    if let Some(key) = plan.attempt(locate(cluster)).flatten() {
        plan.remove(key);
    }
}

pub fn add(cluster: &ClusterView, resource: &ValidSpec, hosts: &[String], plan: &mut Plan) {
    let Some(route) = &resource.spec.route else { return remove(cluster, plan) };
    let acceptance = locate(cluster).and_then(|key| {
        let Some(key) = key else {
            return Ok(refused(
                "CRDNotFound",
                "the TLSRoute CRD is missing: install Gateway API, or unset spec.route".into(),
            ));
        };
        let spec = RouteSpec {
            parent_refs: route.parent_refs.iter().map(|parent| with_namespace(cluster, parent)).collect(),
            hostnames: hosts.iter().filter(|host| host.parse::<IpAddr>().is_err()).cloned().collect(),
            rules: [RouteRule { backend_refs: [BackendRef { name: names::GATEWAY, port: names::SERVICE_PORT }] }],
        };
        plan.want(key.clone(), &TlsRoute { metadata: workload::metadata(names::GATEWAY), spec });
        let stored: StoredRoute = cluster.find(&key)?.unwrap_or_default();
        let reports = route.parent_refs.iter().map(|parent| acceptance(cluster, parent, &stored));
        let reports = reports.collect::<Result<Vec<_>, _>>()?;
        let worst = ["False", "Unknown"].iter().find_map(|status| reports.iter().find(|v| v.status == *status));
        let accepted = || StatusCondition::new(CONDITION, Some(true), "Accepted", "every Gateway accepts the route");
        Ok(worst.cloned().unwrap_or_else(accepted))
    });
    if let Some(acceptance) = plan.attempt(acceptance) {
        if acceptance.status == "False" {
            plan.problems.push(ProblemReason::RouteNotAccepted.because(&acceptance.message));
        }
        plan.conditions.push(acceptance);
    }
}

fn namespace<'a>(cluster: &'a ClusterView, parent: &'a ParentRef) -> &'a str {
    parent.namespace.as_deref().unwrap_or(&cluster.site.typha_namespace)
}

fn with_namespace(cluster: &ClusterView, parent: &ParentRef) -> ParentRef {
    ParentRef { namespace: Some(namespace(cluster, parent).to_owned()), ..parent.clone() }
}

fn refused(reason: &str, message: String) -> StatusCondition {
    StatusCondition::new(CONDITION, Some(false), reason, message)
}

/// One Gateway's view of the route. A Gateway that is missing reports nothing, so we look for ourselves.
fn acceptance(cluster: &ClusterView, parent: &ParentRef, route: &StoredRoute) -> Result<StatusCondition, Obstacle> {
    let key = kinds::GATEWAY.within(namespace(cluster, parent), &parent.name);
    let Some(gateway) = cluster.find::<StoredGateway>(&key)? else {
        return Ok(refused("GatewayNotFound", format!("{key} does not exist: create it, or change spec.route")));
    };
    let section = parent.section_name.as_deref();
    let fits =
        |listener: &Listener| listener.tls.mode == "Passthrough" && section.is_none_or(|name| listener.name == name);
    if !gateway.spec.listeners.iter().any(fits) {
        let named = section.map(|section| format!(" named {section}")).unwrap_or_default();
        return Ok(refused(
            "NoPassthroughListener",
            format!("{key} has no TLS listener{named} in Passthrough mode: add one"),
        ));
    }

    let parent = with_namespace(cluster, parent);
    let reports = route.status.parents.iter().filter(|report| with_namespace(cluster, &report.parent_ref) == parent);
    let is_current =
        |c: &&meta::Condition| c.observed_generation.is_none_or(|seen| Some(seen) == route.metadata.generation);
    let conditions: Vec<_> = reports.flat_map(|report| &report.conditions).filter(is_current).collect();
    let find = |kind: &str, status: &str| conditions.iter().find(|c| c.type_ == kind && c.status == status);
    Ok(match find("Accepted", "False").or(find("ResolvedRefs", "False")) {
        Some(refusal) => refused(&refusal.reason, format!("{key} refuses the route: {}", refusal.message)),
        None if find("Accepted", "True").is_some() => StatusCondition::new(CONDITION, Some(true), "Accepted", ""),
        None => StatusCondition::new(CONDITION, None, "Pending", format!("waiting for {key} to accept the route")),
    })
}
