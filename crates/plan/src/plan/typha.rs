//! What the cluster's own Typha presents and requires, read from its Deployment.

use std::path::Path;

use k8s_openapi::{
    api::core::v1::{Container, KeyToPath, PodSpec, Service, Volume, VolumeMount},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::Deserialize;
use serval_k8s::{
    Editable, kinds,
    object::{config_text, secret_text},
};

use super::{
    inputs::ClusterView,
    outcome::{Obstacle, ProblemReason},
};
use crate::{
    names,
    pki::{CertificateSubject, Certificates},
};

pub struct TyphaDeployment {
    pub replicas: Option<i32>,
    pub template: PodTemplate,
    /// The index of Typha's container.
    container: usize,
}

/// Not k8s-openapi's, so that a copy of the pod keeps the fields that are newer than that.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Deployment {
    spec: DeploymentSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DeploymentSpec {
    replicas: Option<i32>,
    template: PodTemplate,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PodTemplate {
    pub metadata: ObjectMeta,
    pub spec: Editable<PodSpec>,
}

/// Typha's side of mutual TLS.
pub struct TyphaTls {
    /// The bundle that Typha checks clients against. It vouches for Typha too.
    pub bundle_pem: String,
    pub bundle: Certificates,
    /// A client must have this CN or this URI.
    pub client: CertificateSubject,
    pub server: CertificateSubject,
}

impl TyphaDeployment {
    pub fn find(cluster: &ClusterView) -> Result<Self, Obstacle> {
        let remedy = "enable Typha (calico-typha.yaml, or typha_enabled in kubespray); if it runs in another \
                      namespace, install Serval with --typha-namespace";
        let deployment: Deployment = cluster.require(&cluster.key(kinds::DEPLOYMENT, names::TYPHA), remedy)?;
        let DeploymentSpec { replicas, template } = deployment.spec;
        let containers = &template.spec.containers;
        if containers.is_empty() {
            return Err(ProblemReason::ResourceValidationError.obstacle("Typha's Deployment has no container"));
        }
        let container = containers.iter().position(|container| container.name == names::TYPHA).unwrap_or(0);
        Ok(Self { replicas, template, container })
    }

    pub fn container(&self) -> &Container {
        &self.template.spec.containers[self.container]
    }

    /// The `host:port` of Typha's Service.
    pub fn endpoint(cluster: &ClusterView) -> Result<String, Obstacle> {
        let service: Service =
            cluster.require(&cluster.key(kinds::SERVICE, names::TYPHA), "create it, as Calico's install does")?;
        let ports = service.spec.and_then(|spec| spec.ports).unwrap_or_default();
        let port = ports.iter().find(|port| port.name.as_deref() == Some(names::TYPHA)).map(|port| port.port);
        Ok(format!("{}:{}", cluster.site.service_host(names::TYPHA), port.unwrap_or(names::TYPHA_PORT.into())))
    }

    /// One of Typha's variables, wherever the pod gets it from. Typha ignores the case of their names.
    pub fn variable(&self, cluster: &ClusterView, name: &str) -> Result<Option<String>, Obstacle> {
        let mut value = None;
        if let Some(entry) = self.container().env.iter().flatten().rfind(|e| e.name.eq_ignore_ascii_case(name)) {
            value = entry.value.clone();
            let source = entry.value_from.clone().unwrap_or_default();
            if let Some(map) = &source.config_map_key_ref {
                value = value.or(ValueSource::ConfigMap(&map.name).read(cluster, &map.key)?);
            }
            if let Some(secret) = &source.secret_key_ref {
                value = value.or(ValueSource::Secret(&secret.name).read(cluster, &secret.key)?);
            }
        } else {
            for source in self.container().env_from.iter().flatten() {
                let Some(key) = name.strip_prefix(source.prefix.as_deref().unwrap_or_default()) else { continue };
                let map = source.config_map_ref.iter().map(|map| ValueSource::ConfigMap(&map.name));
                for holder in map.chain(source.secret_ref.iter().map(|secret| ValueSource::Secret(&secret.name))) {
                    value = holder.read(cluster, key)?.or(value);
                }
            }
        }
        Ok(value.filter(|value| !value.is_empty()))
    }

    /// The mount that supplies `path` in Typha's container.
    pub fn mount_of(&self, path: &str) -> Option<&VolumeMount> {
        let mounts = self.container().volume_mounts.iter().flatten();
        mounts.filter(|mount| Path::new(path).starts_with(&mount.mount_path)).max_by_key(|mount| mount.mount_path.len())
    }

    fn volume_of(&self, path: &str) -> Option<(&VolumeMount, &Volume)> {
        let mount = self.mount_of(path)?;
        Some((mount, self.template.spec.volumes.iter().flatten().find(|volume| volume.name == mount.name)?))
    }

    /// The content of a file in Typha's container, if a ConfigMap or a Secret supplies it.
    fn file(&self, cluster: &ClusterView, path: &str) -> Result<Option<String>, Obstacle> {
        let Some((mount, volume)) = self.volume_of(path) else { return Ok(None) };
        let below_mount = Path::new(path).strip_prefix(&mount.mount_path).unwrap_or(Path::new(""));
        let file = Path::new(mount.sub_path.as_deref().unwrap_or_default()).join(below_mount);
        let file = file.to_string_lossy();
        let file = file.trim_end_matches('/');
        for (holder, items) in holders(volume) {
            let key = match items.unwrap_or_default() {
                [] => Some(file),
                listed => listed.iter().find(|item| item.path == file).map(|item| item.key.as_str()),
            };
            if let Some(content) = key.map(|key| holder.read(cluster, key)).transpose()?.flatten() {
                return Ok(Some(content));
            }
        }
        Ok(None)
    }

    /// `None` only when Typha has none of its TLS settings, which is how Typha itself decides.
    pub fn tls(&self, cluster: &ClusterView) -> Result<Option<TyphaTls>, Obstacle> {
        let [ca_file, cert_file, key_file, common_name, uri] = TLS_VARIABLES.map(|name| self.variable(cluster, name));
        let (ca_file, cert_file, key_file) = (ca_file?, cert_file?, key_file?);
        let client = CertificateSubject { common_name: common_name?, uris: uri?.into_iter().collect(), hosts: vec![] };
        let (ca_file, cert_file) = match (ca_file, cert_file, key_file, client != CertificateSubject::default()) {
            (None, None, None, false) => return Ok(None),
            (Some(ca_file), Some(cert_file), Some(_), true) => (ca_file, cert_file),
            _ => {
                return Err(ProblemReason::ResourceValidationError.obstacle(
                    "Typha's TLS settings are incomplete: set TYPHA_CAFILE, TYPHA_SERVERCERTFILE, TYPHA_SERVERKEYFILE \
                     and TYPHA_CLIENTCN or TYPHA_CLIENTURISAN in its Deployment",
                ));
            }
        };

        let bundle_pem = match self.volume_of(&ca_file) {
            // Kubespray mounts the cluster's CA from the node, and every namespace has a copy of that.
            Some((_, volume)) if volume.host_path.is_some() => {
                ValueSource::ConfigMap("kube-root-ca.crt").read(cluster, names::CA_KEY)?
            }
            _ => self.file(cluster, &ca_file)?,
        };
        let unusable = |cause: &str| {
            ProblemReason::CertificateError.obstacle(format!(
                "cannot use Typha's CA bundle {ca_file}: {cause}; mount it from a ConfigMap or a Secret"
            ))
        };
        let bundle_pem = bundle_pem.ok_or_else(|| unusable("nothing in the cluster supplies that file"))?;
        let bundle = Certificates::parse(&bundle_pem).map_err(|error| unusable(&format!("{error:#}")))?;

        // Under certificateManagement the certificate exists only inside Typha's pod, with the stock name.
        let server = self.file(cluster, &cert_file)?.and_then(|pem| Certificates::parse(&pem).ok());
        let stock = || CertificateSubject { common_name: Some("typha-server".into()), ..CertificateSubject::default() };
        let server = server.map(|chain| chain.identity()).filter(|id| id.common_name.is_some() || !id.uris.is_empty());
        Ok(Some(TyphaTls { bundle_pem, bundle, client, server: server.unwrap_or_else(stock) }))
    }
}

/// The three files come first.
pub const TLS_VARIABLES: [&str; 5] =
    ["TYPHA_CAFILE", "TYPHA_SERVERCERTFILE", "TYPHA_SERVERKEYFILE", "TYPHA_CLIENTCN", "TYPHA_CLIENTURISAN"];

/// A ConfigMap or a Secret in Typha's namespace, by name.
enum ValueSource<'a> {
    ConfigMap(&'a str),
    Secret(&'a str),
}

impl ValueSource<'_> {
    fn read(&self, cluster: &ClusterView, key: &str) -> Result<Option<String>, Obstacle> {
        Ok(match self {
            Self::ConfigMap("") | Self::Secret("") => None,
            Self::ConfigMap(name) => {
                let map = cluster.find(&cluster.key(kinds::CONFIG_MAP, name))?;
                map.and_then(|map| config_text(&map, key).map(str::to_owned))
            }
            Self::Secret(name) => {
                cluster.find(&cluster.key(kinds::SECRET, name))?.and_then(|secret| secret_text(&secret, key))
            }
        })
    }
}

/// Whatever supplies a volume's files, each with its list of keys and paths if it has one.
fn holders(volume: &Volume) -> Vec<(ValueSource<'_>, Option<&[KeyToPath]>)> {
    let mut found = Vec::new();
    for source in volume.projected.iter().flat_map(|projected| &projected.sources).flatten() {
        found.extend(source.config_map.iter().map(|map| (ValueSource::ConfigMap(&map.name), map.items.as_deref())));
        found.extend(source.secret.iter().map(|secret| (ValueSource::Secret(&secret.name), secret.items.as_deref())));
    }
    found.extend(volume.config_map.iter().map(|map| (ValueSource::ConfigMap(&map.name), map.items.as_deref())));
    if let Some(secret) = &volume.secret {
        found.push((ValueSource::Secret(secret.secret_name.as_deref().unwrap_or_default()), secret.items.as_deref()));
    }
    found
}
