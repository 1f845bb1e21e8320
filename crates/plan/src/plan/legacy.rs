//! Legacy mode: a second Typha, on the pod network, that hosts reach directly.

use serde_json::{Value, json};
use serval_enrollment::certificate::{CLIENT_NAME, SERVER_NAME};
use serval_k8s::kinds::{self, items, text};

use super::{
    Cluster, Hold, Plan, keys, policy,
    typha::{TLS_VARIABLES, Typha},
    workload::{self, Wiring},
};
use crate::{
    address::Address,
    names::{self, LEGACY},
    resource::{Checked, Condition},
};

/// The operator's, up to v1.42. It is mounted and never written.
const OPERATOR_SECRET: &str = "typha-certs-noncluster-host";

pub fn remove(cluster: &Cluster, plan: &mut Plan) {
    plan.remove(cluster.key(kinds::DEPLOYMENT, LEGACY));
    plan.remove(cluster.key(kinds::SERVICE, LEGACY));
    plan.remove(cluster.key(kinds::SECRET, names::LEGACY_SERVER_SECRET));
    policy::set(cluster, names::LEGACY_POLICY, None, plan);
}

pub fn add(cluster: &Cluster, resource: &Checked, plan: &mut Plan) {
    let service = workload::service(LEGACY, &resource.spec, names::TYPHA, names::TYPHA_PORT, names::TYPHA_PORT);
    plan.want(cluster.key(kinds::SERVICE, LEGACY), service);
    if let Some(installation) = plan.attempt(workload::installation(cluster)) {
        let variants = [&installation["spec"]["variant"], &installation["status"]["variant"]];
        plan.signs = variants.iter().all(|variant| ["", "Calico"].contains(&text(variant)));
        let (reason, message) = match plan.signs {
            true => ("ServalSigner", "the controller signs the certificates of enrolled hosts"),
            false => ("TigeraSigner", "Calico Enterprise's operator signs hosts' certificates"),
        };
        plan.conditions.push(Condition::new("SignerEnabled", Some(plan.signs), reason, message));
    }
    let Some(api_server) = plan.attempt(workload::api_override(cluster)) else { return };
    let Some(typha) = plan.attempt(Typha::find(cluster)) else { return };

    let metrics_port = typha.template()["metadata"]["annotations"]["prometheus.io/port"].as_str();
    let rules = policy::legacy(cluster, api_server.as_ref(), metrics_port.and_then(|port| port.parse().ok()));
    policy::set(cluster, names::LEGACY_POLICY, Some(rules), plan);

    let body =
        wire(cluster, resource, &typha, api_server.as_ref(), plan).and_then(|w| copy(cluster, resource, &typha, w));
    if let Some(body) = plan.attempt(body) {
        plan.want(cluster.key(kinds::DEPLOYMENT, LEGACY), body);
    }
}

/// This Typha faces the outside, so it has TLS even where the cluster's own has none.
fn wire(
    cluster: &Cluster,
    resource: &Checked,
    typha: &Typha,
    api_server: Option<&Address>,
    plan: &mut Plan,
) -> Result<Wiring, Hold> {
    let ca = keys::own_ca(cluster, plan)?;
    let mut bundle = ca.chain_pem.clone();
    let (secret, pair) = if cluster.find(&cluster.key(kinds::SECRET, OPERATOR_SECRET))?.is_some() {
        plan.remove(cluster.key(kinds::SECRET, names::LEGACY_SERVER_SECRET));
        bundle.extend(typha.tls(cluster)?.map(|tls| format!("\n{}", tls.bundle_pem)));
        (OPERATOR_SECRET, keys::supplied(cluster, OPERATOR_SECRET, "spec.typhaEndpoint"))
    } else {
        let host = &resource.typha_endpoint.as_ref().unwrap_or(&resource.endpoint).host;
        let identity = keys::service_identity(cluster, SERVER_NAME, LEGACY, host);
        (names::LEGACY_SERVER_SECRET, keys::issued(cluster, names::LEGACY_SERVER_SECRET, &ca, &identity, plan))
    };
    keys::publish_bundle(cluster, &ca, Some(&bundle), plan)?;

    let mut wiring = Wiring::default();
    wiring.bundle("serval-ca-bundle", names::CA_BUNDLE, names::TYPHA_CA_KEY, &bundle, "TYPHA_CAFILE");
    wiring.keypair("serval-serving", secret, &pair?, ["TYPHA_SERVERCERTFILE", "TYPHA_SERVERKEYFILE"]);
    wiring.set("TYPHA_CLIENTCN", CLIENT_NAME);
    wiring.set("TYPHA_SERVERPORT", names::TYPHA_PORT);
    wiring.set("TYPHA_HEALTHENABLED", true);
    wiring.set("TYPHA_HEALTHHOST", "0.0.0.0");
    wiring.set("TYPHA_HEALTHPORT", names::TYPHA_HEALTH_PORT);
    wiring.set("TYPHA_SHUTDOWNTIMEOUTSECS", workload::GRACE_SECONDS);
    // Typha works out its share from the number of nodes, and would drop hosts above it for ever.
    wiring.set("TYPHA_CONNECTIONREBALANCINGMODE", "none");
    wiring.api_server(api_server);
    Ok(wiring)
}

fn copy(cluster: &Cluster, resource: &Checked, typha: &Typha, wiring: Wiring) -> Result<Value, Hold> {
    // The cluster Typha's own keys stay out of this pod, with whatever provisions them.
    let mut dropped = Vec::new();
    for variable in &TLS_VARIABLES[..3] {
        dropped.extend(typha.variable(cluster, variable)?.and_then(|path| typha.mount_of(&path)).map(|m| &m["name"]));
    }
    let is_dropped = |named: &Value| dropped.contains(&&named["name"]);
    let is_replaced = |variable: &Value| {
        let ours = wiring.env.iter().map(|ours| text(&ours["name"]));
        let mut replaced = ours.chain(TLS_VARIABLES).chain(["KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"]);
        replaced.any(|name| name.eq_ignore_ascii_case(text(&variable["name"])))
    };

    let mut pod = typha.template()["spec"].clone();
    for field in ["affinity", "topologySpreadConstraints", "hostNetwork", "dnsPolicy"] {
        pod[field] = Value::Null;
    }
    pod["terminationGracePeriodSeconds"] = json!(workload::GRACE_SECONDS);
    edit(&mut pod["volumes"], is_dropped, &wiring.volumes);
    edit(&mut pod["initContainers"], |init| items(&init["volumeMounts"]).iter().any(is_dropped), &[]);

    let mut container = pod["containers"][typha.container].take();
    edit(&mut container["env"], is_replaced, &wiring.env);
    edit(&mut container["envFrom"], |source| source["configMapRef"]["name"] == names::API_ENDPOINT_CONFIG_MAP, &[]);
    edit(&mut container["volumeMounts"], is_dropped, &wiring.mounts);
    container["ports"] = json!([{"name": names::TYPHA, "containerPort": names::TYPHA_PORT, "protocol": "TCP"}]);
    container["startupProbe"] = Value::Null;
    container["readinessProbe"] = workload::probe("/readiness", names::TYPHA_HEALTH_PORT, 10);
    container["livenessProbe"] = workload::probe("/liveness", names::TYPHA_HEALTH_PORT, 30);
    if let Some(resources) = &resource.spec.resources {
        container["resources"] = json!(resources);
    }
    pod["containers"] = json!([container]);

    let mut annotations = typha.template()["metadata"]["annotations"].clone();
    wiring.annotate(&mut annotations);
    Ok(workload::deployment(LEGACY, 1, annotations, pod))
}

/// Removes items from a list that may be absent, and adds others.
fn edit(list: &mut Value, remove: impl Fn(&Value) -> bool, add: &[Value]) {
    let edited: Vec<_> = items(list).iter().filter(|item| !remove(item)).chain(add).cloned().collect();
    *list = if edited.is_empty() { Value::Null } else { edited.into() };
}
