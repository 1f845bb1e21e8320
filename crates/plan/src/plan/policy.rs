//! The Calico policies that let our pods through a default deny.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Serialize;
use serval_k8s::{
    kinds::{self, Kind, ObjectKey},
    object::text_map,
};

use super::{
    inputs::{ClusterView, ReadError},
    outcome::{Child, Obstacle, Plan, ProblemReason},
    storage,
};
use crate::{address::Address, names};

#[derive(Serialize)]
struct NetworkPolicy<'a> {
    metadata: ObjectMeta,
    spec: OwnPolicySpec<'a>,
}

#[derive(Serialize)]
struct OwnPolicySpec<'a> {
    tier: &'a str,
    order: u32,
    #[serde(flatten)]
    rules: &'a PolicyRules,
}

/// What a policy allows, and for which pods.
#[derive(Serialize)]
pub struct PolicyRules {
    selector: String,
    types: &'static [&'static str],
    ingress: Vec<AllowRule>,
    egress: Option<Vec<AllowRule>>,
}

#[derive(Serialize)]
struct AllowRule {
    action: &'static str,
    protocol: &'static str,
    source: Option<EntityRule>,
    destination: EntityRule,
}

/// One end of the traffic that a rule matches.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct EntityRule {
    selector: Option<String>,
    namespace_selector: Option<String>,
    nets: Option<Vec<String>>,
    ports: Option<Vec<u16>>,
    services: Option<ServiceMatch>,
}

#[derive(Serialize)]
struct ServiceMatch {
    namespace: String,
    name: String,
}

/// Plans the policy `<tier>.<name>` in the tier that the cluster has, and its absence from the other.
pub fn set(cluster: &ClusterView, name: &str, rules: Option<PolicyRules>, plan: &mut Plan) {
    let place = match locate(cluster) {
        Ok(Some(place)) => Ok(place),
        Ok(None) if rules.is_none() => return,
        Ok(None) => Err(ProblemReason::ResourceNotFound
            .obstacle("cannot write a Calico policy: its NetworkPolicy CRD is missing; install Calico's CRDs")),
        Err(obstacle) => Err(obstacle),
    };
    let Some(PolicyLocation { stored_as, write_as, tier }) = plan.attempt(place) else { return };
    for candidate in names::TIERS {
        let key = cluster.key(stored_as, &format!("{candidate}.{name}"));
        let object = rules.as_ref().filter(|_| candidate == tier).map(|rules| {
            // Calico's API server lists by this label, and only it would add the label by itself.
            let metadata = ObjectMeta { labels: text_map([("projectcalico.org/tier", tier)]), ..Default::default() };
            let policy = NetworkPolicy { metadata, spec: OwnPolicySpec { tier, order: 1, rules } };
            ObjectKey { kind: write_as, ..key.clone() }.object(&policy)
        });
        plan.children.push(Child { key, write_as, object });
    }
}

struct PolicyLocation {
    stored_as: Kind,
    write_as: Kind,
    tier: &'static str,
}

/// Reads only Calico's storage, which stays up while Calico's API server is down.
fn locate(cluster: &ClusterView) -> Result<Option<PolicyLocation>, Obstacle> {
    let [preferred, fallback] = names::TIERS;
    let any_policy = |kind| cluster.inputs.get(&cluster.key(kind, &format!("{fallback}.{}", names::GATEWAY_POLICY)));
    let api = match storage::read(cluster, kinds::POLICIES, any_policy)? {
        Ok((api, _)) => api,
        Err(ReadError::Unserved) => return Ok(None),
        Err(error) => return Err(error.obstacle("Calico's policies")),
    };
    let has_tier = cluster.has(&kinds::stored(api, kinds::TIERS).named(preferred))?;
    let (stored_as, write_as) = (kinds::stored(api, kinds::POLICIES), kinds::written(api, kinds::POLICIES));
    Ok(Some(PolicyLocation { stored_as, write_as, tier: if has_tier { preferred } else { fallback } }))
}

pub fn gateway(cluster: &ClusterView, api_server: Option<&Address>, log_receiver: Option<&Address>) -> PolicyRules {
    // Hosts come from anywhere, and so may Prometheus.
    let ports = [names::GATEWAY_PORT, names::HEALTH_PORT];
    let mut egress = to_control_plane(cluster, api_server);
    // Typha is on the host network behind a ClusterIP, which no pod selector matches.
    egress.push(allow("TCP", service(&cluster.site.typha_namespace, names::TYPHA)));
    egress.push(allow("TCP", EntityRule { selector: Some(app(names::GATEWAY)), ..on_ports(&ports) }));
    egress.extend(log_receiver.map(|address| allow("TCP", destination(cluster, address))));
    two_way(names::GATEWAY, &ports, egress)
}

/// The operator owns fluent-bit's own policy, so the gateway's admission is a separate one.
pub fn fluent_bit() -> PolicyRules {
    let source = EntityRule { selector: Some(app(names::GATEWAY)), ..EntityRule::default() };
    let rule = AllowRule { source: Some(source), ..allow("TCP", on_ports(&[names::FLUENT_BIT_PORT])) };
    PolicyRules { selector: app("calico-fluent-bit"), types: &["Ingress"], ingress: vec![rule], egress: None }
}

pub fn legacy(cluster: &ClusterView, api_server: Option<&Address>, metrics_port: Option<u16>) -> PolicyRules {
    let ports: Vec<_> = [names::TYPHA_PORT, names::TYPHA_HEALTH_PORT].into_iter().chain(metrics_port).collect();
    two_way(names::LEGACY, &ports, to_control_plane(cluster, api_server))
}

fn two_way(name: &str, ports: &[u16], egress: Vec<AllowRule>) -> PolicyRules {
    let ingress = vec![allow("TCP", on_ports(ports))];
    PolicyRules { selector: app(name), types: &["Ingress", "Egress"], ingress, egress: Some(egress) }
}

fn to_control_plane(cluster: &ClusterView, api_server: Option<&Address>) -> Vec<AllowRule> {
    let mut rules = Vec::new();
    for protocol in ["UDP", "TCP"] {
        // To any address: NodeLocal DNS listens on one that each cluster picks, and is not a pod.
        rules.push(allow(protocol, on_ports(&[53])));
        // For a DNS Service whose pods listen on another port.
        rules.push(allow(protocol, service("kube-system", "kube-dns")));
        let openshift = Some("projectcalico.org/name == 'openshift-dns'".to_owned());
        rules.push(allow(protocol, EntityRule { namespace_selector: openshift, ..on_ports(&[5353]) }));
    }
    rules.push(allow("TCP", service("default", "kubernetes")));
    rules.extend(api_server.map(|address| allow("TCP", destination(cluster, address))));
    rules
}

/// The narrowest match for an address. Open-source Calico cannot match a DNS name, which leaves only the port.
fn destination(cluster: &ClusterView, address: &Address) -> EntityRule {
    if let Some(ip) = address.ip() {
        let net = format!("{ip}/{}", if ip.is_ipv4() { 32 } else { 128 });
        return EntityRule { nets: Some(vec![net]), ..on_ports(&[address.port]) };
    }
    let short = address.host.strip_suffix(&format!(".{}", cluster.site.domain())).unwrap_or(&address.host);
    match *short.split('.').collect::<Vec<_>>() {
        [name, namespace, "svc"] => service(namespace, name),
        [name] if name == address.host => service(&cluster.site.typha_namespace, name),
        _ => on_ports(&[address.port]),
    }
}

/// This implies the Service's ports. Calico refuses a rule that lists ports beside it.
fn service(namespace: &str, name: &str) -> EntityRule {
    EntityRule {
        services: Some(ServiceMatch { namespace: namespace.into(), name: name.into() }),
        ..EntityRule::default()
    }
}

fn on_ports(ports: &[u16]) -> EntityRule {
    EntityRule { ports: Some(ports.to_vec()), ..EntityRule::default() }
}

fn allow(protocol: &'static str, destination: EntityRule) -> AllowRule {
    AllowRule { action: "Allow", protocol, source: None, destination }
}

fn app(name: &str) -> String {
    format!("k8s-app == '{name}'")
}
