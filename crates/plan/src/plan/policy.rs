//! The Calico policies that let our pods through a default deny.

use serde_json::{Value, json};
use serval_k8s::kinds::{self, Key, Kind};

use super::{Child, Cluster, Gap, Hold, Plan, Reason, first_served, logs::Receiver};
use crate::{address::Address, names};

/// Plans the policy `<tier>.<name>` in the tier that the cluster has, and its absence from the other.
pub fn set(cluster: &Cluster, name: &str, spec: Option<Value>, plan: &mut Plan) {
    let place = match locate(cluster) {
        Ok(Some(place)) => Ok(place),
        Ok(None) if spec.is_none() => return,
        Ok(None) => Err(Reason::ResourceNotFound
            .hold("cannot write a Calico policy: its NetworkPolicy CRD is missing; install Calico's CRDs")),
        Err(hold) => Err(hold),
    };
    let Some(Place { stored_as, write_as, tier }) = plan.attempt(place) else { return };
    for candidate in names::TIERS {
        let key = cluster.key(stored_as, &format!("{candidate}.{name}"));
        let object = spec.clone().filter(|_| candidate == tier).map(|mut spec| {
            (spec["tier"], spec["order"]) = (json!(tier), json!(1));
            // Calico's API server lists by this label, and only it would add the label by itself.
            let body = json!({"metadata": {"labels": {"projectcalico.org/tier": tier}}, "spec": spec});
            Key { kind: write_as, ..key.clone() }.object(body)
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
fn locate(cluster: &Cluster) -> Result<Option<Place>, Hold> {
    let [preferred, fallback] = names::TIERS;
    let any_policy = |kind| cluster.inputs.get(&cluster.key(kind, &format!("{fallback}.{}", names::GATEWAY_POLICY)));
    let stored_as = match first_served(&kinds::POLICIES, any_policy) {
        Ok((kind, _)) => kind,
        Err(Gap::Unserved) => return Ok(None),
        Err(gap) => return Err(gap.hold("Calico's policies")),
    };
    let is_v1 = stored_as.api_version == kinds::CALICO_V1;
    let has_tier = cluster.find(&kinds::TIERS[usize::from(!is_v1)].named(preferred))?.is_some();
    let registration = cluster.find(&kinds::API_SERVICE.named("v3.projectcalico.org"))?;
    let is_aggregated = registration.is_some_and(|api| api["spec"]["service"].is_object());
    let write_as = if is_aggregated { kinds::POLICIES[1] } else { stored_as };
    Ok(Some(Place { stored_as, write_as, tier: if has_tier { preferred } else { fallback } }))
}

pub fn gateway(cluster: &Cluster, api_server: Option<&Address>, receiver: &Receiver) -> Value {
    // Hosts come from anywhere, and so may Prometheus.
    let ports = [names::GATEWAY_PORT, names::HEALTH_PORT];
    let mut egress = to_control_plane(cluster, api_server);
    // Typha is on the host network behind a ClusterIP, which no pod selector matches.
    egress.push(allow("TCP", service(&cluster.site.typha_namespace, names::TYPHA)));
    egress.push(allow("TCP", json!({"selector": app(names::GATEWAY), "ports": ports})));
    egress.extend(receiver.target.iter().map(|(_, address)| allow("TCP", destination(cluster, address))));
    two_way(names::GATEWAY, &ports, egress)
}

/// The operator owns fluent-bit's own policy, so the gateway's admission is a separate one.
pub fn fluent_bit() -> Value {
    let mut rule = allow("TCP", json!({"ports": [names::FLUENT_BIT_PORT]}));
    rule["source"] = json!({"selector": app(names::GATEWAY)});
    json!({"selector": app("calico-fluent-bit"), "types": ["Ingress"], "ingress": [rule]})
}

pub fn legacy(cluster: &Cluster, api_server: Option<&Address>, metrics_port: Option<u16>) -> Value {
    let ports: Vec<_> = [names::TYPHA_PORT, names::TYPHA_HEALTH_PORT].into_iter().chain(metrics_port).collect();
    two_way(names::LEGACY, &ports, to_control_plane(cluster, api_server))
}

fn two_way(name: &str, ports: &[u16], egress: Vec<Value>) -> Value {
    let ingress = [allow("TCP", json!({"ports": ports}))];
    json!({"selector": app(name), "types": ["Ingress", "Egress"], "ingress": ingress, "egress": egress})
}

fn to_control_plane(cluster: &Cluster, api_server: Option<&Address>) -> Vec<Value> {
    let mut rules = Vec::new();
    for protocol in ["UDP", "TCP"] {
        // To any address: NodeLocal DNS listens on one that each cluster picks, and is not a pod.
        rules.push(allow(protocol, json!({"ports": [53]})));
        // For a DNS Service whose pods listen on another port.
        rules.push(allow(protocol, service("kube-system", "kube-dns")));
    }
    rules.push(allow("TCP", service("default", "kubernetes")));
    rules.extend(api_server.map(|address| allow("TCP", destination(cluster, address))));
    rules
}

/// The narrowest match for an address. Open-source Calico cannot match a DNS name, which leaves only the port.
fn destination(cluster: &Cluster, address: &Address) -> Value {
    if let Some(ip) = address.ip() {
        return json!({"nets": [format!("{ip}/{}", if ip.is_ipv4() { 32 } else { 128 })], "ports": [address.port]});
    }
    let short = address.host.strip_suffix(&format!(".{}", cluster.site.domain())).unwrap_or(&address.host);
    match *short.split('.').collect::<Vec<_>>() {
        [name, namespace, "svc"] => service(namespace, name),
        [name] if name == address.host => service(&cluster.site.typha_namespace, name),
        _ => json!({"ports": [address.port]}),
    }
}

/// This implies the Service's ports. Calico refuses a rule that lists ports beside it.
fn service(namespace: &str, name: &str) -> Value {
    json!({"services": {"namespace": namespace, "name": name}})
}

fn allow(protocol: &str, destination: Value) -> Value {
    json!({"action": "Allow", "protocol": protocol, "destination": destination})
}

fn app(name: &str) -> String {
    format!("k8s-app == '{name}'")
}
