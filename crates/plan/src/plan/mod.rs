//! From a NonClusterHost and the objects around it to the objects that should exist.
//!
//! Nothing here does I/O or reads a clock, and but for fresh keys the same inputs give the same plan. An object whose
//! inputs are missing or broken is left out of the plan, and so stays as it is.

mod container_config;
mod directions;
mod gateway;
mod inputs;
mod keys;
mod legacy;
mod logs;
mod operator;
mod outcome;
mod policy;
mod route;
mod scope;
mod serving;
mod storage;
#[cfg(test)]
mod tests;
mod typha;
mod upstream;
pub mod workload;

use serval_calico::api::CalicoApi;
use serval_k8s::kinds;
use time::OffsetDateTime;

use self::inputs::ClusterView;
pub use self::{
    directions::key as directions_key,
    inputs::{HostReasons, Inputs, ReadError},
    keys::ca_key,
    outcome::{Child, Obstacle, Plan, Problem, ProblemReason},
    scope::MOVE_IS_HELD,
};
use crate::{mode::Mode, names, resource::ValidSpec, site::Site};

/// What should exist for `resource`, or when there is none.
pub fn plan(resource: Option<&ValidSpec>, inputs: &dyn Inputs, site: &Site, now: OffsetDateTime) -> Plan {
    let cluster = ClusterView { inputs, site, now };
    let mut plan = Plan::default();
    let mode = resource.map(|resource| resource.mode);
    if mode != Some(Mode::Gateway) {
        gateway::remove(&cluster, &mut plan);
    }
    if mode != Some(Mode::Legacy) {
        legacy::remove(&cluster, &mut plan);
    }
    let Some(resource) = resource else {
        plan.remove(cluster.key(kinds::CONFIG_MAP, names::CA_BUNDLE));
        return plan;
    };
    match resource.mode {
        Mode::Gateway => gateway::add(&cluster, resource, &mut plan),
        Mode::Legacy => legacy::add(&cluster, resource, &mut plan),
    }
    plan.denied_connections = Some(resource.denied_connections());
    plan.logged_flows = Some(resource.logged_flows());
    (plan.calico, plan.hosts) = plan.attempt(count_hosts(&cluster)).unzip();
    plan
}

fn count_hosts(cluster: &ClusterView) -> Result<(CalicoApi, i64), Obstacle> {
    let cause = match storage::read(cluster, kinds::HOST_ENDPOINTS, |kind| cluster.inputs.count_hosts(kind))? {
        Ok(counted) => return Ok(counted),
        Err(ReadError::Pending) => return Err(Obstacle::Reading),
        Err(ReadError::Unserved) => "the HostEndpoint CRD is missing; install Calico's CRDs".to_owned(),
        Err(ReadError::Failed(error)) => error,
    };
    Err(ProblemReason::ResourceScalingError
        .obstacle(format!("cannot count hosts, so the replicas stay as they are: {cause}")))
}
