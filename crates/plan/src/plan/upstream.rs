//! The gateway's connection to the cluster's Typha.

use serval_k8s::kinds;

use super::{
    container_config::ContainerConfig,
    inputs::ClusterView,
    keys,
    outcome::{Obstacle, Plan, ProblemReason},
    typha::{TyphaDeployment, TyphaTls},
};
use crate::{names, pki::Keypair};

/// What the gateway holds towards a Typha that has TLS.
pub struct TyphaCredentials {
    tls: TyphaTls,
    client: Keypair,
}

impl TyphaCredentials {
    pub fn trust(&self, config: &mut ContainerConfig, variable: &str) {
        config.bundle("ca-bundle", names::CA_BUNDLE, names::TYPHA_CA_KEY, &self.tls.bundle_pem, variable);
    }

    pub fn present(&self, config: &mut ContainerConfig, variables: [&str; 2]) {
        config.keypair("typha-client", names::TYPHA_CLIENT_SECRET, &self.client, variables);
    }
}

/// `None` for a Typha that has no TLS.
pub fn reach_typha(
    cluster: &ClusterView,
    own_cas: Option<&str>,
    config: &mut ContainerConfig,
    plan: &mut Plan,
) -> Result<Option<TyphaCredentials>, Obstacle> {
    let typha = TyphaDeployment::find(cluster)?;
    if typha.replicas == Some(0) {
        plan.problems
            .push(ProblemReason::ResourceNotReady.because("calico-typha has no replicas: scale it to at least 1"));
    }
    config.set("SERVAL_TYPHA_ENDPOINT", TyphaDeployment::endpoint(cluster)?);
    let tls = typha.tls(cluster)?;
    let bundle = tls.as_ref().map(|tls| tls.bundle_pem.as_str());
    let published = own_cas.map_or(Ok(()), |own| keys::publish_bundle(cluster, own, bundle, plan));
    let Some(tls) = tls else {
        plan.remove(cluster.key(kinds::SECRET, names::TYPHA_CLIENT_SECRET));
        config.set("SERVAL_TYPHA_PLAINTEXT", true);
        return published.map(|()| None);
    };
    let upstream = TyphaCredentials { client: keys::typha_client(cluster, &tls, plan)?, tls };
    match (&upstream.tls.server.common_name, upstream.tls.server.uris.first()) {
        (Some(name), _) => config.set("SERVAL_TYPHA_SERVER_NAME", name),
        (None, uri) => config.set("SERVAL_TYPHA_SERVER_URI_SAN", uri.map_or("", String::as_str)),
    }
    upstream.trust(config, "SERVAL_TYPHA_CA_BUNDLE_PATH");
    upstream.present(config, ["SERVAL_TYPHA_CLIENT_CERT_PATH", "SERVAL_TYPHA_CLIENT_KEY_PATH"]);
    published.map(|()| Some(upstream))
}
