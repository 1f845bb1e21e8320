//! The Calico policies that let our pods through a default deny.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Serialize;
use serval_k8s::{
    kinds::{self, Key, Kind},
    object::text_map,
};

use super::{
    inputs::{ClusterView, ReadError},
    outcome::{Child, Obstacle, Plan, Reason},
    storage,
};
use crate::{address::Address, names};

#[derive(Serialize)]
struct NetworkPolicy<'a> {
    metadata: ObjectMeta,
    spec: PolicySpec<'a>,
}

#[derive(Serialize)]
struct PolicySpec<'a> {
    tier: &'a str,
    order: u32,
    #[serde(flatten)]
    rules: &'a Rules,
}

/// What a policy allows, and for which pods.
#[derive(Serialize)]
pub struct Rules {
    selector: String,
    types: &'static [&'static str],
    ingress: Vec<Rule>,
    egress: Option<Vec<Rule>>,
}

#[derive(Serialize)]
struct Rule {
    action: &'static str,
    protocol: &'static str,
    source: Option<Peer>,
    destination: Peer,
}

/// One end of the traffic that a rule matches. Calico calls this an entity rule.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Peer {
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
pub fn set(cluster: &ClusterView, name: &str, rules: Option<Rules>, plan: &mut Plan) {
    let place = match locate(cluster) {
        Ok(Some(place)) => Ok(place),
        Ok(None) if rules.is_none() => return,
        Ok(None) => Err(Reason::ResourceNotFound
            .obstacle("cannot write a Calico policy: its NetworkPolicy CRD is missing; install Calico's CRDs")),
        Err(obstacle) => Err(obstacle),
    };
    let Some(Place { stored_as, write_as, tier }) = plan.attempt(place) else { return };
    for candidate in names::TIERS {
        let key = cluster.key(stored_as, &format!("{candidate}.{name}"));
        let object = rules.as_ref().filter(|_| candidate == tier).map(|rules| {
            // Calico's API server lists by this label, and only it would add the label by itself.
            let metadata = ObjectMeta { labels: text_map([("projectcalico.org/tier", tier)]), ..Default::default() };
            let policy = NetworkPolicy { metadata, spec: PolicySpec { tier, order: 1, rules } };
            Key { kind: write_as, ..key.clone() }.object(&policy)
        });
        plan.children.push(Child { key, write_as, object });
    }
}

struct Place {
    stored_as: Kind,
    write_as: Kind,
    tier: &'static str,
}

/// Reads only Calico's storage, which stays up while Calico's API server is down.
fn locate(cluster: &ClusterView) -> Result<Option<Place>, Obstacle> {
    let [preferred, fallback] = names::TIERS;
    let any_policy = |kind| cluster.inputs.get(&cluster.key(kind, &format!("{fallback}.{}", names::GATEWAY_POLICY)));
    let api = match storage::read(cluster, kinds::POLICIES, any_policy)? {
        Ok((api, _)) => api,
        Err(ReadError::Unserved) => return Ok(None),
        Err(error) => return Err(error.obstacle("Calico's policies")),
    };
    let has_tier = cluster.has(&kinds::stored(api, kinds::TIERS).named(preferred))?;
    let (stored_as, write_as) = (kinds::stored(api, kinds::POLICIES), kinds::written(api, kinds::POLICIES));
    Ok(Some(Place { stored_as, write_as, tier: if has_tier { preferred } else { fallback } }))
}

pub fn gateway(cluster: &ClusterView, api_server: Option<&Address>, log_receiver: Option<&Address>) -> Rules {
    // Hosts come from anywhere, and so may Prometheus.
    let ports = [names::GATEWAY_PORT, names::HEALTH_PORT];
    let mut egress = to_control_plane(cluster, api_server);
    // Typha is on the host network behind a ClusterIP, which no pod selector matches.
    egress.push(allow("TCP", service(&cluster.site.typha_namespace, names::TYPHA)));
    egress.push(allow("TCP", Peer { selector: Some(app(names::GATEWAY)), ..on_ports(&ports) }));
    egress.extend(log_receiver.map(|address| allow("TCP", destination(cluster, address))));
    two_way(names::GATEWAY, &ports, egress)
}

/// The operator owns fluent-bit's own policy, so the gateway's admission is a separate one.
pub fn fluent_bit() -> Rules {
    let source = Peer { selector: Some(app(names::GATEWAY)), ..Peer::default() };
    let rule = Rule { source: Some(source), ..allow("TCP", on_ports(&[names::FLUENT_BIT_PORT])) };
    Rules { selector: app("calico-fluent-bit"), types: &["Ingress"], ingress: vec![rule], egress: None }
}

pub fn legacy(cluster: &ClusterView, api_server: Option<&Address>, metrics_port: Option<u16>) -> Rules {
    let ports: Vec<_> = [names::TYPHA_PORT, names::TYPHA_HEALTH_PORT].into_iter().chain(metrics_port).collect();
    two_way(names::LEGACY, &ports, to_control_plane(cluster, api_server))
}

fn two_way(name: &str, ports: &[u16], egress: Vec<Rule>) -> Rules {
    let ingress = vec![allow("TCP", on_ports(ports))];
    Rules { selector: app(name), types: &["Ingress", "Egress"], ingress, egress: Some(egress) }
}

fn to_control_plane(cluster: &ClusterView, api_server: Option<&Address>) -> Vec<Rule> {
    let mut rules = Vec::new();
    for protocol in ["UDP", "TCP"] {
        // To any address: NodeLocal DNS listens on one that each cluster picks, and is not a pod.
        rules.push(allow(protocol, on_ports(&[53])));
        // For a DNS Service whose pods listen on another port.
        rules.push(allow(protocol, service("kube-system", "kube-dns")));
        let openshift = Some("projectcalico.org/name == 'openshift-dns'".to_owned());
        rules.push(allow(protocol, Peer { namespace_selector: openshift, ..on_ports(&[5353]) }));
    }
    rules.push(allow("TCP", service("default", "kubernetes")));
    rules.extend(api_server.map(|address| allow("TCP", destination(cluster, address))));
    rules
}

/// The narrowest match for an address. Open-source Calico cannot match a DNS name, which leaves only the port.
fn destination(cluster: &ClusterView, address: &Address) -> Peer {
    if let Some(ip) = address.ip() {
        let net = format!("{ip}/{}", if ip.is_ipv4() { 32 } else { 128 });
        return Peer { nets: Some(vec![net]), ..on_ports(&[address.port]) };
    }
    let short = address.host.strip_suffix(&format!(".{}", cluster.site.domain())).unwrap_or(&address.host);
    match *short.split('.').collect::<Vec<_>>() {
        [name, namespace, "svc"] => service(namespace, name),
        [name] if name == address.host => service(&cluster.site.typha_namespace, name),
        _ => on_ports(&[address.port]),
    }
}

/// This implies the Service's ports. Calico refuses a rule that lists ports beside it.
fn service(namespace: &str, name: &str) -> Peer {
    Peer { services: Some(ServiceMatch { namespace: namespace.into(), name: name.into() }), ..Peer::default() }
}

fn on_ports(ports: &[u16]) -> Peer {
    Peer { ports: Some(ports.to_vec()), ..Peer::default() }
}

fn allow(protocol: &'static str, destination: Peer) -> Rule {
    Rule { action: "Allow", protocol, source: None, destination }
}

fn app(name: &str) -> String {
    format!("k8s-app == '{name}'")
}
