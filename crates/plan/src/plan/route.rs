//! Exposure through a Gateway API TLSRoute, and what its Gateways make of it.

use serde_json::{Value, json};
use serval_k8s::kinds::{self, Key, items, text};

use super::{Cluster, Gap, Hold, Plan, Reason, first_served, workload};
use crate::{
    names,
    resource::{Checked, Condition, ParentRef},
};

const CONDITION: &str = "RouteAccepted";

/// The route's address in the newest version served. `None` without the CRD.
fn locate(cluster: &Cluster) -> Result<Option<Key>, Hold> {
    match first_served(&kinds::TLS_ROUTES, |kind| cluster.inputs.get(&cluster.key(kind, names::GATEWAY))) {
        Ok((kind, _)) => Ok(Some(cluster.key(kind, names::GATEWAY))),
        Err(Gap::Unserved) => Ok(None),
        Err(gap) => Err(gap.hold("TLSRoutes")),
    }
}

pub fn remove(cluster: &Cluster, plan: &mut Plan) {
    if let Some(key) = plan.attempt(locate(cluster)).flatten() {
        plan.remove(key);
    }
}

pub fn add(cluster: &Cluster, resource: &Checked, plan: &mut Plan) {
    let Some(route) = &resource.spec.route else { return remove(cluster, plan) };
    let verdict = locate(cluster).and_then(|key| {
        let Some(key) = key else {
            return Ok(refused(
                "CRDNotFound",
                "the TLSRoute CRD is missing: install Gateway API, or unset spec.route".into(),
            ));
        };
        let parents: Vec<_> = route.parent_refs.iter().map(|parent| reference(cluster, parent)).collect();
        let spec = json!({
            "parentRefs": parents,
            "hostnames": [resource.endpoint.host],
            "rules": [{"backendRefs": [{"name": names::GATEWAY, "port": names::SERVICE_PORT}]}],
        });
        plan.want(key.clone(), json!({"metadata": {"labels": workload::labels(names::GATEWAY)}, "spec": spec}));
        let stored = cluster.find(&key)?.unwrap_or_default();
        let verdicts = route.parent_refs.iter().map(|parent| verdict(cluster, parent, &stored));
        let verdicts = verdicts.collect::<Result<Vec<_>, _>>()?;
        let worst = ["False", "Unknown"].iter().find_map(|status| verdicts.iter().find(|v| v.status == *status));
        let accepted = || Condition::new(CONDITION, Some(true), "Accepted", "every Gateway accepts the route");
        Ok(worst.cloned().unwrap_or_else(accepted))
    });
    if let Some(verdict) = plan.attempt(verdict) {
        if verdict.status == "False" {
            plan.problems.push(Reason::RouteNotAccepted.because(&verdict.message));
        }
        plan.conditions.push(verdict);
    }
}

fn namespace<'a>(cluster: &'a Cluster, parent: &'a ParentRef) -> &'a str {
    parent.namespace.as_deref().unwrap_or(&cluster.site.typha_namespace)
}

fn reference(cluster: &Cluster, parent: &ParentRef) -> Value {
    json!({"name": parent.name, "namespace": namespace(cluster, parent), "sectionName": parent.section_name})
}

fn refused(reason: &str, message: String) -> Condition {
    Condition::new(CONDITION, Some(false), reason, message)
}

/// One Gateway's view of the route. A Gateway that is missing reports nothing, so we look for ourselves.
fn verdict(cluster: &Cluster, parent: &ParentRef, route: &Value) -> Result<Condition, Hold> {
    let key = kinds::GATEWAY.within(namespace(cluster, parent), &parent.name);
    let Some(gateway) = cluster.find(&key)? else {
        return Ok(refused("GatewayNotFound", format!("{key} does not exist: create it, or change spec.route")));
    };
    let section = parent.section_name.as_deref();
    let fits =
        |listener: &Value| listener["tls"]["mode"] == "Passthrough" && section.is_none_or(|s| listener["name"] == s);
    if !items(&gateway["spec"]["listeners"]).iter().any(fits) {
        let named = section.map(|section| format!(" named {section}")).unwrap_or_default();
        return Ok(refused(
            "NoPassthroughListener",
            format!("{key} has no TLS listener{named} in Passthrough mode: add one"),
        ));
    }

    let reports = items(&route["status"]["parents"]).iter().filter(|report| {
        let to = &report["parentRef"];
        to["name"] == parent.name
            && to["namespace"].as_str().unwrap_or(&cluster.site.typha_namespace) == namespace(cluster, parent)
            && to["sectionName"].as_str() == section
    });
    let is_current =
        |c: &&Value| c.get("observedGeneration").is_none_or(|seen| *seen == route["metadata"]["generation"]);
    let conditions: Vec<_> = reports.flat_map(|report| items(&report["conditions"])).filter(is_current).collect();
    let find = |kind: &str, status: &str| conditions.iter().find(|c| c["type"] == kind && c["status"] == status);
    Ok(match find("Accepted", "False").or(find("ResolvedRefs", "False")) {
        Some(refusal) => {
            refused(text(&refusal["reason"]), format!("{key} refuses the route: {}", text(&refusal["message"])))
        }
        None if find("Accepted", "True").is_some() => Condition::new(CONDITION, Some(true), "Accepted", ""),
        None => Condition::new(CONDITION, None, "Pending", format!("waiting for {key} to accept the route")),
    })
}
