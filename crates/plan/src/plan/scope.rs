//! What the gateway sends to hosts.
//!
//! A resource that names no scope gets `Host`. Replicas that send the whole stream move to that only once no connected
//! host would lose by it. They never move back by themselves, so no host can widen a scope by what it says.

use k8s_openapi::api::apps::v1::Deployment;
use serval_k8s::kinds;

use super::{
    container_config::ContainerConfig,
    inputs::ClusterView,
    outcome::{Obstacle, Plan, ProblemReason},
};
use crate::{
    names::GATEWAY,
    resource::{HostScoping, NonClusterHostSpec},
};

/// How the condition starts while the move is held back.
pub const MOVE_IS_HELD: &str = "every host still gets the whole stream";
const VARIABLE: &str = "SERVAL_SCOPE";
const HOST: &str = "host";
/// The hosts that the condition names. The rest are counted.
const MAX_NAMED: usize = 10;

pub fn configure(
    cluster: &ClusterView,
    spec: &NonClusterHostSpec,
    config: &mut ContainerConfig,
    plan: &mut Plan,
) -> Result<(), Obstacle> {
    let unscoped = spec.unscoped_hosts.as_deref().unwrap_or_default();
    let scope = spec.scope.map_or_else(|| by_default(cluster, unscoped, plan), Ok)?;
    config.set(VARIABLE, if scope == HostScoping::Host { HOST } else { "cluster" });
    if scope == HostScoping::Host && !unscoped.is_empty() {
        config.set("SERVAL_UNSCOPED_HOSTS", unscoped.join(","));
    }
    Ok(())
}

fn by_default(cluster: &ClusterView, unscoped: &[String], plan: &mut Plan) -> Result<HostScoping, Obstacle> {
    let stored = cluster.find(&cluster.key(kinds::DEPLOYMENT, GATEWAY))?;
    if stored.is_none_or(sends_scopes) {
        return Ok(HostScoping::Host);
    }
    plan.moves_to_scopes = true;
    let mut hosts = cluster.inputs.hosts_needing_more().map_err(|error| error.obstacle("the connected hosts"))?;
    hosts.retain(|host, _| !unscoped.contains(host));
    if hosts.is_empty() {
        return Ok(HostScoping::Host);
    }
    let mut named = Vec::from_iter(hosts.iter().take(MAX_NAMED).map(|(host, reason)| format!("{host} {reason}")));
    named.extend((hosts.len() > MAX_NAMED).then(|| format!("and {} more", hosts.len() - MAX_NAMED)));
    plan.problems.push(ProblemReason::HostsNeedWholeStream.because(format!(
        "{MOVE_IS_HELD}, because some cannot work from a scope ({}): mend them, add them to \
         spec.unscopedHosts, or set spec.scope",
        named.join(", ")
    )));
    Ok(HostScoping::Cluster)
}

fn sends_scopes(deployment: Deployment) -> bool {
    let containers = deployment.spec.and_then(|spec| spec.template.spec).into_iter().flat_map(|pod| pod.containers);
    let mut variables = containers.flat_map(|container| container.env).flatten();
    variables.any(|variable| variable.name == VARIABLE && variable.value.as_deref() == Some(HOST))
}
