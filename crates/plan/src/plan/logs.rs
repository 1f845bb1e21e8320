//! Where the gateway relays hosts' logs.

use serval_enrollment::LoggedFlows;
use serval_k8s::{kinds, object::config_text};

use super::{
    container_config::ContainerConfig,
    inputs::ClusterView,
    keys,
    outcome::{Obstacle, Problem, ProblemReason},
    upstream::TyphaCredentials,
};
use crate::{
    address::Address,
    names,
    pki::{Certificates, Keypair},
    resource::{LogReceiver, StatusCondition, ValidSpec},
};

const FLUENT_BIT_SERVICE: &str = "calico-fluent-bit-http-input";
const CA_VARIABLE: &str = "SERVAL_INGESTION_CA_BUNDLE_PATH";
const CLIENT_VARIABLES: [&str; 2] = ["SERVAL_INGESTION_CLIENT_CERT_PATH", "SERVAL_INGESTION_CLIENT_KEY_PATH"];

pub struct LogTarget {
    /// The URL and its address. `None` when logs are off.
    target: Option<(String, Address)>,
    pub has_fluent_bit: bool,
    configured: Option<LogReceiver>,
}

pub fn receiver(cluster: &ClusterView, resource: &ValidSpec) -> Result<LogTarget, Obstacle> {
    let has_fluent_bit = cluster.has(&cluster.key(kinds::SERVICE, FLUENT_BIT_SERVICE))?;
    let configured = resource.spec.log_receiver.clone();
    let fluent_bit = has_fluent_bit.then(|| {
        let (host, port) = (cluster.site.service_host(FLUENT_BIT_SERVICE), names::FLUENT_BIT_PORT);
        (format!("https://{host}:{port}"), Address { host, port })
    });
    let target = configured.as_ref().map(|receiver| receiver.url.clone()).zip(resource.log_receiver.clone());
    Ok(LogTarget { target: target.or(fluent_bit), has_fluent_bit, configured })
}

/// For a resource whose hosts have nowhere to send their flows, which is a problem only if it asks for them.
pub fn unmet(resource: &ValidSpec, lack: &str) -> Option<Problem> {
    let flows = Some(resource.logged_flows()).filter(|flows| *flows != LoggedFlows::Disabled)?;
    Some(ProblemReason::FlowLogsUndeliverable.because(format!("spec.flowLogs is {flows}, but {lack}")))
}

impl LogTarget {
    pub fn address(&self) -> Option<&Address> {
        self.target.as_ref().map(|(_, address)| address)
    }

    pub fn condition(&self) -> StatusCondition {
        let (reason, message) = match &self.target {
            Some((url, _)) => ("ReceiverSet", format!("logs go to {url}")),
            None => ("NoReceiver", "logs are off: set spec.logReceiver to relay them".to_owned()),
        };
        StatusCondition::new("LogsEnabled", Some(self.target.is_some()), reason, message)
    }

    /// `issued` is the serving keypair, if Serval's CA issued it.
    pub fn configure(
        &self,
        cluster: &ClusterView,
        issued: Option<&Keypair>,
        upstream: Option<&TyphaCredentials>,
        config: &mut ContainerConfig,
    ) -> Result<(), Obstacle> {
        let Some((url, _)) = &self.target else { return Ok(()) };
        config.set("SERVAL_INGESTION_ENDPOINT", url);
        let Some(receiver) = &self.configured else {
            // Calico's fluent-bit trusts what Typha trusts, and not Serval's CA.
            if let Some(upstream) = upstream {
                upstream.trust(config, CA_VARIABLE);
                upstream.present(config, CLIENT_VARIABLES);
            }
            return Ok(());
        };
        if let Some(name) = &receiver.ca_config_map_name {
            let key = cluster.key(kinds::CONFIG_MAP, name);
            let map = cluster.require(&key, "create it with ca.crt, or unset spec.logReceiver.caConfigMapName")?;
            let pem = config_text(&map, names::CA_KEY).unwrap_or_default();
            let unusable =
                |error| ProblemReason::CertificateError.obstacle(format!("cannot use ca.crt of {key}: {error:#}"));
            Certificates::parse(pem).map_err(unusable)?;
            config.bundle("log-ca", name, names::CA_KEY, pem, CA_VARIABLE);
        }
        if let Some(name) = &receiver.client_secret_name {
            let pair = keys::supplied(cluster, name, "spec.logReceiver.clientSecretName")?;
            config.keypair("log-client", name, &pair, CLIENT_VARIABLES);
        } else if let Some(pair) = issued.filter(|_| url.starts_with("https:")) {
            config.keypair("serving", names::SERVING_SECRET, pair, CLIENT_VARIABLES);
        }
        Ok(())
    }
}
