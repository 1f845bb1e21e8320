//! Gateway mode.

use k8s_openapi::{
    api::{
        apps::v1::Deployment,
        core::v1::{
            Affinity, Container, PodAffinityTerm, PodAntiAffinity, PodSpec, Service, ServiceSpec,
            WeightedPodAffinityTerm,
        },
        policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec},
    },
    apimachinery::pkg::util::intstr::IntOrString,
};
use serval_k8s::kinds;

use super::{
    container_config::ContainerConfig,
    directions::ServedEndpoints,
    inputs::ClusterView,
    keys,
    logs::{self, LogTarget},
    operator::{self, Installation},
    outcome::{Obstacle, Plan, ProblemReason},
    policy, route, scope,
    serving::{ServingCas, ServingCertificate},
    upstream::{TyphaCredentials, reach_typha},
    workload,
};
use crate::{
    names::{self, GATEWAY},
    resource::{NonClusterHostSpec, TrustedProxies, ValidSpec},
};

pub fn remove(cluster: &ClusterView, plan: &mut Plan) {
    for kind in [kinds::DEPLOYMENT, kinds::SERVICE, kinds::DISRUPTION_BUDGET] {
        plan.remove(cluster.key(kind, GATEWAY));
    }
    plan.remove(cluster.key(kinds::SERVICE, names::PEERS));
    for secret in [names::SERVING_SECRET, names::TYPHA_CLIENT_SECRET, names::TICKET_SECRET] {
        plan.remove(cluster.key(kinds::SECRET, secret));
    }
    for name in [names::GATEWAY_POLICY, names::FLUENT_BIT_POLICY] {
        policy::set(cluster, name, None, plan);
    }
    route::remove(cluster, plan);
}

pub fn add(cluster: &ClusterView, resource: &ValidSpec, plan: &mut Plan) {
    let service = workload::service(GATEWAY, &resource.spec, "https", names::SERVICE_PORT, names::GATEWAY_PORT);
    plan.want(cluster.key(kinds::SERVICE, GATEWAY), &service);
    plan.want(cluster.key(kinds::SERVICE, names::PEERS), &peers_service());
    plan.want(cluster.key(kinds::DISRUPTION_BUDGET, GATEWAY), &disruption_budget());
    let endpoints = plan.attempt(ServedEndpoints::find(cluster, resource));
    if let Some(endpoints) = &endpoints {
        route::add(cluster, resource, &endpoints.hosts, plan);
    }

    let api_server = plan.attempt(operator::api_override(cluster));
    let receiver = plan.attempt(logs::receiver(cluster, resource));
    if let (Some(api_server), Some(receiver)) = (&api_server, &receiver) {
        plan.conditions.push(receiver.condition());
        if receiver.address().is_none() {
            let lack = "there is no receiver, so the records wait on the hosts: set spec.logReceiver";
            plan.problems.extend(logs::unmet(resource, lack));
        }
        let rules = policy::gateway(cluster, api_server.as_ref(), receiver.address());
        policy::set(cluster, names::GATEWAY_POLICY, Some(rules), plan);
        policy::set(cluster, names::FLUENT_BIT_POLICY, receiver.has_fluent_bit.then(policy::fluent_bit), plan);
    }

    // Each step runs even if another fails, so that status names everything that needs mending.
    let mut config = ContainerConfig::default();
    let authorities = ServingCas::find(cluster, plan);
    let authorities = plan.attempt(authorities);
    let serving = authorities.as_ref().zip(endpoints).and_then(|(authorities, endpoints)| {
        let serving = authorities.serve(cluster, resource, &endpoints.hosts, plan);
        let serving = plan.attempt(serving)??;
        endpoints.publish(serving.trust.clone(), plan);
        config.keypair(
            "serving",
            &serving.secret,
            &serving.pair,
            ["SERVAL_SERVER_CERT_PATH", "SERVAL_SERVER_KEY_PATH"],
        );
        Some(serving)
    });
    let own_cas = authorities.as_ref().and_then(ServingCas::own_pem);
    let upstream = reach_typha(cluster, own_cas.as_deref(), &mut config, plan);
    let upstream = plan.attempt(upstream);
    let tickets = keys::ticket_secret(cluster, plan);
    let (Some(tickets), Some(serving), Some(upstream), Some(api_server), Some(receiver)) =
        (plan.attempt(tickets), serving, upstream, api_server, receiver)
    else {
        return;
    };
    config.secret("tickets", names::TICKET_SECRET, keys::TICKET_KEY, &tickets, "SERVAL_TICKET_SECRET_PATH");
    config.set("SERVAL_PEERS", format!("{}:{}", cluster.site.service_host(names::PEERS), names::HEALTH_PORT));
    config.api_server(api_server.as_ref());
    let body = configure_options(cluster, &resource.spec, &receiver, &serving, upstream.as_ref(), &mut config)
        .and_then(|()| scope::configure(cluster, &resource.spec, &mut config, plan))
        .and_then(|()| deployment(cluster, &resource.spec, config));
    if let Some(body) = plan.attempt(body) {
        plan.want(cluster.key(kinds::DEPLOYMENT, GATEWAY), &body);
        plan.conditions.extend(authorities.and_then(|authorities| authorities.condition()));
    }
}

fn peers_service() -> Service {
    let spec = ServiceSpec {
        cluster_ip: Some("None".into()),
        selector: workload::selector(GATEWAY).match_labels,
        ports: Some(vec![workload::service_port("health", names::HEALTH_PORT)]),
        ..Default::default()
    };
    Service { metadata: workload::metadata(names::PEERS), spec: Some(spec), status: None }
}

fn disruption_budget() -> PodDisruptionBudget {
    let spec = PodDisruptionBudgetSpec {
        max_unavailable: Some(IntOrString::Int(1)),
        min_available: None,
        selector: Some(workload::selector(GATEWAY)),
        // Replicas that wait for Typha must not block the drain of a node.
        unhealthy_pod_eviction_policy: Some("AlwaysAllow".into()),
    };
    PodDisruptionBudget { metadata: workload::metadata(GATEWAY), spec: Some(spec), status: None }
}

fn configure_options(
    cluster: &ClusterView,
    spec: &NonClusterHostSpec,
    receiver: &LogTarget,
    serving: &ServingCertificate,
    upstream: Option<&TyphaCredentials>,
    config: &mut ContainerConfig,
) -> Result<(), Obstacle> {
    config.set("SERVAL_LOG_LEVEL", format!("{:?}", spec.log_level.unwrap_or_default()));
    config.set("SERVAL_PORT", names::GATEWAY_PORT);
    config.set("SERVAL_HEALTH_PORT", names::HEALTH_PORT);
    let TrustedProxies { proxy_protocol, forwarded_for } = spec.trusted_proxies.clone().unwrap_or_default();
    for (name, ranges) in [("SERVAL_PROXY_PROTOCOL_FROM", proxy_protocol), ("SERVAL_FORWARDED_FOR_FROM", forwarded_for)]
    {
        if let Some(ranges) = ranges.filter(|ranges| !ranges.is_empty()) {
            config.set(name, ranges.join(","));
        }
    }
    if spec.accept_tigera_tokens == Some(true) {
        let message = "acceptTigeraTokens needs the operator's CA, and Typha has no TLS here: unset it";
        let upstream = upstream.ok_or_else(|| ProblemReason::ResourceValidationError.obstacle(message))?;
        upstream.trust(config, "SERVAL_TIGERA_ISSUER_CA_BUNDLE_PATH");
    }
    receiver.configure(cluster, serving.issued(), upstream, config)
}

fn deployment(
    cluster: &ClusterView,
    spec: &NonClusterHostSpec,
    config: ContainerConfig,
) -> Result<Deployment, Obstacle> {
    let installation = Installation::find(cluster)?.spec;
    let mut node_selector = installation.control_plane_node_selector;
    node_selector.insert(workload::LINUX.0.into(), workload::LINUX.1.into());
    let mut tolerations = workload::control_plane_tolerations();
    tolerations.extend(installation.control_plane_tolerations);
    let pull_secrets = installation.image_pull_secrets.iter().map(|secret| &secret.name);
    let mut annotations = workload::scrape_annotations();
    config.annotate(&mut annotations);

    let container = Container {
        name: GATEWAY.into(),
        image: Some(cluster.site.image.clone()),
        command: Some(vec!["/usr/bin/serval-gateway".into()]),
        env: Some(config.env),
        ports: Some(vec![
            workload::container_port("https", names::GATEWAY_PORT),
            workload::container_port("health", names::HEALTH_PORT),
        ]),
        readiness_probe: Some(workload::probe("/readiness", names::HEALTH_PORT, 5)),
        liveness_probe: Some(workload::probe("/liveness", names::HEALTH_PORT, 20)),
        resources: Some(
            spec.resources.as_ref().map_or_else(|| workload::requests("250m", "256Mi"), workload::resources),
        ),
        security_context: Some(workload::security_context(spec.seccomp_profile.clone().unwrap_or_default())),
        termination_message_policy: Some("FallbackToLogsOnError".into()),
        volume_mounts: Some(config.mounts),
        ..Default::default()
    };
    let pod = PodSpec {
        service_account_name: Some(GATEWAY.into()),
        // The link to the Service `serval` would be SERVAL_PORT=tcp://...
        enable_service_links: Some(false),
        termination_grace_period_seconds: Some(workload::GRACE_SECONDS),
        node_selector: Some(node_selector),
        tolerations: Some(tolerations),
        image_pull_secrets: workload::pull_secrets(pull_secrets.chain(&cluster.site.image_pull_secrets)),
        affinity: Some(spread()),
        containers: vec![container],
        volumes: Some(config.volumes),
        ..Default::default()
    };
    Ok(workload::deployment(GATEWAY, 0, annotations, pod))
}

/// Keeps replicas on different nodes, and then in different zones, where the cluster has enough of them.
fn spread() -> Affinity {
    let apart = |topology: &str, weight| WeightedPodAffinityTerm {
        weight,
        pod_affinity_term: PodAffinityTerm {
            label_selector: Some(workload::selector(GATEWAY)),
            topology_key: topology.into(),
            ..Default::default()
        },
    };
    let terms = vec![apart("kubernetes.io/hostname", 100), apart("topology.kubernetes.io/zone", 50)];
    let anti_affinity =
        PodAntiAffinity { preferred_during_scheduling_ignored_during_execution: Some(terms), ..Default::default() };
    Affinity { pod_anti_affinity: Some(anti_affinity), ..Default::default() }
}
