//! The endpoints that the gateway answers on, and the ConfigMap that tells hosts where to go and whom to trust.
//!
//! That ConfigMap is also the only record of earlier endpoints. `servalctl endpoint drop` takes one out of it.

use k8s_openapi::api::core::v1::ConfigMap;
use serval_enrollment::Directions;
use serval_k8s::{
    kinds::{self, ObjectKey},
    object::{config_text, text_map},
};

use super::{
    inputs::ClusterView,
    outcome::{Obstacle, Plan, ProblemReason},
};
use crate::{address::Address, names, resource::ValidSpec};

/// With the endpoint and the additional names, that makes the sixteen that a TLSRoute can have.
const MAX_FORMER: usize = 8;

pub fn key() -> ObjectKey {
    kinds::CONFIG_MAP.within(names::SYSTEM_NAMESPACE, Directions::NAME)
}

pub struct ServedEndpoints {
    stored: Option<Directions>,
    current: String,
    former: Vec<String>,
    /// Every name and address that is served, the current one first.
    pub hosts: Vec<String>,
}

impl ServedEndpoints {
    pub fn find(cluster: &ClusterView, resource: &ValidSpec) -> Result<Self, Obstacle> {
        let unusable = |error| {
            let advice = "restore it, or delete it once spec.additionalNames has every name that hosts use";
            ProblemReason::ResourceValidationError.obstacle(format!("cannot use {}: {error:#}; {advice}", key()))
        };
        let parse = |map: ConfigMap| Directions::parse(config_text(&map, Directions::KEY).unwrap_or_default());
        let stored = cluster.find(&key())?.map(parse).transpose().map_err(unusable)?;
        let current = resource.spec.endpoint.clone();
        let earlier = stored.iter().flat_map(|stored| stored.former.iter().chain([&stored.endpoint]));
        let former = Vec::from_iter(earlier.filter(|url| !Directions::is_same(url, &current)).cloned());
        if former.len() > MAX_FORMER {
            let message = format!("at most {MAX_FORMER} former endpoints are served: see `servalctl endpoint drop`");
            return Err(ProblemReason::ResourceValidationError.obstacle(message));
        }
        let mut hosts = vec![resource.endpoint.host.clone()];
        let further = former.iter().filter_map(|url| Some(Address::of_endpoint(url)?.host));
        for host in resource.additional_hosts().chain(further) {
            if !hosts.contains(&host) {
                hosts.push(host);
            }
        }
        Ok(Self { stored, current, former, hosts })
    }

    /// `trust` has all of the directions but the endpoints.
    pub fn publish(self, trust: Directions, plan: &mut Plan) {
        let wanted = Directions { version: Directions::VERSION, endpoint: self.current, former: self.former, ..trust };
        plan.want(key(), &ConfigMap { data: text_map([(Directions::KEY, &wanted.text())]), ..Default::default() });
        plan.directions = self.stored.filter(|stored| *stored == wanted).map(|stored| stored.hash());
    }
}
