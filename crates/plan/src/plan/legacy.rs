//! Legacy mode: a second Typha, on the pod network, that hosts reach directly.

use k8s_openapi::api::core::v1::{Container, EnvFromSource, EnvVar, PodSpec, VolumeMount};
use serde_json::Value;
use serval_enrollment::certificate::{CLIENT_NAME, SERVER_NAME};
use serval_k8s::{
    kinds,
    object::{annotation, to_json},
};

use super::{
    container_config::ContainerConfig,
    inputs::ClusterView,
    keys, logs,
    operator::{self, Installation},
    outcome::{Obstacle, Plan},
    policy,
    typha::{TLS_VARIABLES, TyphaDeployment},
    workload,
};
use crate::{
    address::Address,
    names::{self, LEGACY},
    resource::{StatusCondition, ValidSpec},
};

/// The operator's, up to v1.42. It is mounted and never written.
const OPERATOR_SECRET: &str = "typha-certs-noncluster-host";

pub fn remove(cluster: &ClusterView, plan: &mut Plan) {
    plan.remove(cluster.key(kinds::DEPLOYMENT, LEGACY));
    plan.remove(cluster.key(kinds::SERVICE, LEGACY));
    plan.remove(cluster.key(kinds::SECRET, names::LEGACY_SERVER_SECRET));
    policy::set(cluster, names::LEGACY_POLICY, None, plan);
}

pub fn add(cluster: &ClusterView, resource: &ValidSpec, plan: &mut Plan) {
    let service = workload::service(LEGACY, &resource.spec, names::TYPHA, names::TYPHA_PORT, names::TYPHA_PORT);
    plan.want(cluster.key(kinds::SERVICE, LEGACY), &service);
    plan.problems.extend(logs::unmet(resource, "hosts in legacy mode send no logs: unset it, or move to the gateway"));
    if let Some(installation) = plan.attempt(Installation::find(cluster)) {
        plan.signs = installation.is_open_source();
        let (reason, message) = match plan.signs {
            true => ("ServalSigner", "the controller signs the certificates of enrolled hosts"),
            false => ("TigeraSigner", "Calico Enterprise's operator signs hosts' certificates"),
        };
        plan.conditions.push(StatusCondition::new("SignerEnabled", Some(plan.signs), reason, message));
    }
    let Some(api_server) = plan.attempt(operator::api_override(cluster)) else { return };
    let Some(typha) = plan.attempt(TyphaDeployment::find(cluster)) else { return };

    let metrics_port = annotation(&typha.template.metadata, "prometheus.io/port");
    let rules = policy::legacy(cluster, api_server.as_ref(), metrics_port.and_then(|port| port.parse().ok()));
    policy::set(cluster, names::LEGACY_POLICY, Some(rules), plan);

    let body = configure(cluster, resource, &typha, api_server.as_ref(), plan)
        .and_then(|config| copy(cluster, resource, &typha, config));
    if let Some(body) = plan.attempt(body) {
        plan.want(cluster.key(kinds::DEPLOYMENT, LEGACY), &body);
    }
}

/// This Typha faces the outside, so it has TLS even where the cluster's own has none.
fn configure(
    cluster: &ClusterView,
    resource: &ValidSpec,
    typha: &TyphaDeployment,
    api_server: Option<&Address>,
    plan: &mut Plan,
) -> Result<ContainerConfig, Obstacle> {
    let ca = keys::own_ca(cluster, plan)?;
    let mut bundle = ca.chain_pem.clone();
    let (secret, pair) = if cluster.has(&cluster.key(kinds::SECRET, OPERATOR_SECRET))? {
        plan.remove(cluster.key(kinds::SECRET, names::LEGACY_SERVER_SECRET));
        bundle.extend(typha.tls(cluster)?.map(|tls| format!("\n{}", tls.bundle_pem)));
        (OPERATOR_SECRET, keys::supplied(cluster, OPERATOR_SECRET, "spec.typhaEndpoint"))
    } else {
        let host = &resource.typha_endpoint.as_ref().unwrap_or(&resource.endpoint).host;
        let identity = keys::service_identity(cluster, SERVER_NAME, LEGACY, std::slice::from_ref(host));
        (names::LEGACY_SERVER_SECRET, keys::issued(cluster, names::LEGACY_SERVER_SECRET, &ca, &identity, plan))
    };
    keys::publish_bundle(cluster, &ca.chain_pem, Some(&bundle), plan)?;

    let mut config = ContainerConfig::default();
    config.bundle("serval-ca-bundle", names::CA_BUNDLE, names::TYPHA_CA_KEY, &bundle, "TYPHA_CAFILE");
    config.keypair("serval-serving", secret, &pair?, ["TYPHA_SERVERCERTFILE", "TYPHA_SERVERKEYFILE"]);
    config.set("TYPHA_CLIENTCN", CLIENT_NAME);
    config.set("TYPHA_SERVERPORT", names::TYPHA_PORT);
    config.set("TYPHA_HEALTHENABLED", true);
    config.set("TYPHA_HEALTHHOST", "0.0.0.0");
    config.set("TYPHA_HEALTHPORT", names::TYPHA_HEALTH_PORT);
    config.set("TYPHA_SHUTDOWNTIMEOUTSECS", workload::GRACE_SECONDS);
    // Typha works out its share from the number of nodes, and would drop hosts above it for ever.
    config.set("TYPHA_CONNECTIONREBALANCINGMODE", "none");
    config.api_server(api_server);
    Ok(config)
}

/// The Deployment, as JSON because its pod may have fields that k8s-openapi does not know.
fn copy(
    cluster: &ClusterView,
    resource: &ValidSpec,
    typha: &TyphaDeployment,
    config: ContainerConfig,
) -> Result<Value, Obstacle> {
    // The cluster Typha's own keys stay out of this pod, with whatever provisions them.
    let mut key_volumes = Vec::new();
    for variable in &TLS_VARIABLES[..3] {
        key_volumes.extend(typha.variable(cluster, variable)?.and_then(|path| typha.mount_of(&path)).map(|m| &m.name));
    }
    let mounts_keys = |mount: &VolumeMount| key_volumes.contains(&&mount.name);
    let mut container = container(typha.container().clone(), resource, &config);
    edit(&mut container.volume_mounts, mounts_keys, &config.mounts);

    let mut pod = typha.template.spec.clone();
    pod.affinity = None;
    pod.topology_spread_constraints = None;
    pod.host_network = None;
    pod.dns_policy = None;
    pod.termination_grace_period_seconds = Some(workload::GRACE_SECONDS);
    edit(&mut pod.volumes, |volume| key_volumes.contains(&&volume.name), &config.volumes);
    edit(&mut pod.init_containers, |init| init.volume_mounts.iter().flatten().any(mounts_keys), &[]);
    pod.containers = vec![container];

    let mut annotations = typha.template.metadata.annotations.clone().unwrap_or_default();
    config.annotate(&mut annotations);
    let mut deployment = to_json(&workload::deployment(LEGACY, 1, annotations, PodSpec::default()));
    deployment["spec"]["template"]["spec"] = to_json(&pod);
    Ok(deployment)
}

/// Typha's own container, with our variables, port and probes.
fn container(mut container: Container, resource: &ValidSpec, config: &ContainerConfig) -> Container {
    let is_replaced = |variable: &EnvVar| {
        let ours = config.env.iter().map(|ours| ours.name.as_str());
        let mut replaced = ours.chain(TLS_VARIABLES).chain(["KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"]);
        replaced.any(|name| name.eq_ignore_ascii_case(&variable.name))
    };
    let is_for_host_network = |source: &EnvFromSource| {
        source.config_map_ref.as_ref().is_some_and(|map| map.name == names::API_ENDPOINT_CONFIG_MAP)
    };
    edit(&mut container.env, is_replaced, &config.env);
    edit(&mut container.env_from, is_for_host_network, &[]);
    Container {
        ports: Some(vec![workload::container_port(names::TYPHA, names::TYPHA_PORT)]),
        startup_probe: None,
        readiness_probe: Some(workload::probe("/readiness", names::TYPHA_HEALTH_PORT, 10)),
        liveness_probe: Some(workload::probe("/liveness", names::TYPHA_HEALTH_PORT, 30)),
        resources: resource.spec.resources.as_ref().map(workload::resources).or(container.resources),
        ..container
    }
}

/// Removes items from a list that may be absent, and adds others.
fn edit<T: Clone>(list: &mut Option<Vec<T>>, remove: impl Fn(&T) -> bool, add: &[T]) {
    let edited: Vec<_> = list.iter().flatten().filter(|item| !remove(item)).chain(add).cloned().collect();
    *list = Some(edited).filter(|edited| !edited.is_empty());
}
