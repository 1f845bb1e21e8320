//! Gateway mode.

use serde_json::{Value, json};
use serval_k8s::kinds::{self, items, text};

use super::{
    Cluster, Hold, Plan, Reason, keys,
    logs::{self, Receiver},
    policy, route,
    typha::{Tls, Typha},
    workload::{self, Wiring},
};
use crate::{
    names::{self, GATEWAY},
    pki::Keypair,
    resource::{Checked, Spec},
};

pub fn remove(cluster: &Cluster, plan: &mut Plan) {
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

pub fn add(cluster: &Cluster, resource: &Checked, plan: &mut Plan) {
    let service = workload::service(GATEWAY, &resource.spec, "https", names::SERVICE_PORT, names::GATEWAY_PORT);
    plan.want(cluster.key(kinds::SERVICE, GATEWAY), service);
    let peers = json!({
        "metadata": {"labels": workload::labels(names::PEERS)},
        "spec": {
            "clusterIP": "None",
            "selector": workload::selector(GATEWAY),
            "ports": [{"name": "health", "port": names::HEALTH_PORT, "protocol": "TCP"}],
        },
    });
    plan.want(cluster.key(kinds::SERVICE, names::PEERS), peers);
    let budget = json!({
        "metadata": {"labels": workload::labels(GATEWAY)},
        "spec": {
            "maxUnavailable": 1,
            "selector": {"matchLabels": workload::selector(GATEWAY)},
            // Replicas that wait for Typha must not block the drain of a node.
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
        },
    });
    plan.want(cluster.key(kinds::DISRUPTION_BUDGET, GATEWAY), budget);
    route::add(cluster, resource, plan);

    let api_server = plan.attempt(workload::api_override(cluster));
    let receiver = plan.attempt(logs::receiver(cluster, resource));
    if let (Some(api_server), Some(receiver)) = (&api_server, &receiver) {
        plan.conditions.push(receiver.condition());
        policy::set(
            cluster,
            names::GATEWAY_POLICY,
            Some(policy::gateway(cluster, api_server.as_ref(), receiver)),
            plan,
        );
        policy::set(cluster, names::FLUENT_BIT_POLICY, receiver.has_fluent_bit.then(policy::fluent_bit), plan);
    }

    // Each step runs even if another fails, so that status names everything that needs mending.
    let mut wiring = Wiring::default();
    let ca = keys::own_ca(cluster, plan);
    let ca = plan.attempt(ca);
    let serving =
        ca.as_ref().map(|ca| serve(cluster, resource, ca, &mut wiring, plan)).and_then(|step| plan.attempt(step));
    let upstream = reach_typha(cluster, ca.as_ref(), &mut wiring, plan);
    let upstream = plan.attempt(upstream);
    let tickets = keys::ticket_secret(cluster, plan);
    let (Some(tickets), Some(serving), Some(upstream), Some(api_server), Some(receiver)) =
        (plan.attempt(tickets), serving, upstream, api_server, receiver)
    else {
        return;
    };
    wiring.secret("tickets", names::TICKET_SECRET, keys::TICKET_KEY, &tickets, "SERVAL_TICKET_SECRET_PATH");
    wiring.set("SERVAL_PEERS", format!("{}:{}", cluster.site.service_host(names::PEERS), names::HEALTH_PORT));
    wiring.api_server(api_server.as_ref());
    let body = wire_options(cluster, &resource.spec, &receiver, &serving, upstream.as_ref(), &mut wiring)
        .and_then(|()| deployment(cluster, &resource.spec, wiring));
    if let Some(body) = plan.attempt(body) {
        plan.want(cluster.key(kinds::DEPLOYMENT, GATEWAY), body);
    }
}

fn serve(
    cluster: &Cluster,
    resource: &Checked,
    ca: &Keypair,
    wiring: &mut Wiring,
    plan: &mut Plan,
) -> Result<Keypair, Hold> {
    let host = &resource.endpoint.host;
    let (secret, pair) = match resource.spec.serving_secret_name.as_deref() {
        None => {
            let identity = keys::service_identity(cluster, GATEWAY, GATEWAY, host);
            (names::SERVING_SECRET, keys::issued(cluster, names::SERVING_SECRET, ca, &identity, plan)?)
        }
        Some(secret) => {
            let pair = keys::supplied(cluster, secret, "spec.servingSecretName")?;
            if !pair.chain.identity().covers(host) {
                let message =
                    format!("the certificate in the Secret {secret} does not name {host}: issue one that does");
                return Err(Reason::CertificateError.hold(message));
            }
            plan.remove(cluster.key(kinds::SECRET, names::SERVING_SECRET));
            (secret, pair)
        }
    };
    wiring.keypair("serving", secret, &pair, ["SERVAL_SERVER_CERT_PATH", "SERVAL_SERVER_KEY_PATH"]);
    Ok(pair)
}

/// What the gateway holds towards a Typha that has TLS.
pub struct Upstream {
    tls: Tls,
    client: Keypair,
}

impl Upstream {
    pub fn trust(&self, wiring: &mut Wiring, variable: &str) {
        wiring.bundle("ca-bundle", names::CA_BUNDLE, names::TYPHA_CA_KEY, &self.tls.bundle_pem, variable);
    }

    pub fn present(&self, wiring: &mut Wiring, variables: [&str; 2]) {
        wiring.keypair("typha-client", names::TYPHA_CLIENT_SECRET, &self.client, variables);
    }
}

fn reach_typha(
    cluster: &Cluster,
    ca: Option<&Keypair>,
    wiring: &mut Wiring,
    plan: &mut Plan,
) -> Result<Option<Upstream>, Hold> {
    let typha = Typha::find(cluster)?;
    if typha.is_scaled_to_zero() {
        plan.problems.push(Reason::ResourceNotReady.because("calico-typha has no replicas: scale it to at least 1"));
    }
    wiring.set("SERVAL_TYPHA_ENDPOINT", Typha::endpoint(cluster)?);
    let tls = typha.tls(cluster)?;
    let bundle = tls.as_ref().map(|tls| tls.bundle_pem.as_str());
    let published = ca.map_or(Ok(()), |ca| keys::publish_bundle(cluster, ca, bundle, plan));
    let Some(tls) = tls else {
        plan.remove(cluster.key(kinds::SECRET, names::TYPHA_CLIENT_SECRET));
        wiring.set("SERVAL_TYPHA_PLAINTEXT", true);
        return published.map(|()| None);
    };
    let upstream = Upstream { client: keys::typha_client(cluster, &tls, plan)?, tls };
    match (&upstream.tls.server.common_name, upstream.tls.server.uris.first()) {
        (Some(name), _) => wiring.set("SERVAL_TYPHA_SERVER_NAME", name),
        (None, uri) => wiring.set("SERVAL_TYPHA_SERVER_URI_SAN", uri.map_or("", String::as_str)),
    }
    upstream.trust(wiring, "SERVAL_TYPHA_CA_BUNDLE_PATH");
    upstream.present(wiring, ["SERVAL_TYPHA_CLIENT_CERT_PATH", "SERVAL_TYPHA_CLIENT_KEY_PATH"]);
    published.map(|()| Some(upstream))
}

fn wire_options(
    cluster: &Cluster,
    spec: &Spec,
    receiver: &Receiver,
    serving: &Keypair,
    upstream: Option<&Upstream>,
    wiring: &mut Wiring,
) -> Result<(), Hold> {
    wiring.set("SERVAL_LOG_LEVEL", format!("{:?}", spec.log_level.unwrap_or_default()));
    wiring.set("SERVAL_PORT", names::GATEWAY_PORT);
    wiring.set("SERVAL_HEALTH_PORT", names::HEALTH_PORT);
    if spec.accept_tigera_tokens == Some(true) {
        let message = "acceptTigeraTokens needs the operator's CA, and Typha has no TLS here: unset it";
        let upstream = upstream.ok_or_else(|| Reason::ResourceValidationError.hold(message))?;
        upstream.trust(wiring, "SERVAL_TIGERA_ISSUER_CA_BUNDLE_PATH");
    }
    receiver.wire(cluster, spec.serving_secret_name.is_none().then_some(serving), upstream, wiring)
}

fn deployment(cluster: &Cluster, spec: &Spec, wiring: Wiring) -> Result<Value, Hold> {
    let installation = workload::installation(cluster)?;
    let installation = &installation["spec"];
    let mut node_selector = installation["controlPlaneNodeSelector"].clone();
    node_selector["kubernetes.io/os"] = json!("linux");
    let mut tolerations = workload::control_plane_tolerations();
    tolerations.extend_from_slice(items(&installation["controlPlaneTolerations"]));
    let pull_secrets = items(&installation["imagePullSecrets"]).iter().map(|secret| text(&secret["name"]));
    let pull_secrets = pull_secrets.chain(cluster.site.image_pull_secrets.iter().map(String::as_str));

    let spread = |topology: &str, weight: u32| {
        let term = json!({"labelSelector": {"matchLabels": workload::selector(GATEWAY)}, "topologyKey": topology});
        json!({"weight": weight, "podAffinityTerm": term})
    };
    let default_resources = json!({"requests": {"cpu": "250m", "memory": "256Mi"}});
    let mut annotations = workload::scrape_annotations();
    wiring.annotate(&mut annotations);
    let pod = json!({
        "serviceAccountName": GATEWAY,
        // The link to the Service `serval` would be SERVAL_PORT=tcp://...
        "enableServiceLinks": false,
        "terminationGracePeriodSeconds": workload::GRACE_SECONDS,
        "nodeSelector": node_selector,
        "tolerations": tolerations,
        "imagePullSecrets": workload::pull_secrets(pull_secrets),
        "affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [
            spread("kubernetes.io/hostname", 100),
            spread("topology.kubernetes.io/zone", 50),
        ]}},
        "containers": [{
            "name": GATEWAY,
            "image": cluster.site.image,
            "command": ["/usr/bin/serval-gateway"],
            "env": wiring.env,
            "ports": [
                {"name": "https", "containerPort": names::GATEWAY_PORT, "protocol": "TCP"},
                {"name": "health", "containerPort": names::HEALTH_PORT, "protocol": "TCP"},
            ],
            "readinessProbe": workload::probe("/readiness", names::HEALTH_PORT, 5),
            "livenessProbe": workload::probe("/liveness", names::HEALTH_PORT, 20),
            "resources": spec.resources.as_ref().map_or(default_resources, |resources| json!(resources)),
            "securityContext": workload::security_context(&spec.seccomp_profile.clone().unwrap_or_default()),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": wiring.mounts,
        }],
        "volumes": wiring.volumes,
    });
    Ok(workload::deployment(GATEWAY, 0, annotations, pod))
}
