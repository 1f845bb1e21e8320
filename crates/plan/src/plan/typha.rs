//! What the cluster's own Typha presents and requires, read from its Deployment.

use std::{path::Path, sync::Arc};

use serde_json::Value;
use serval_k8s::kinds::{self, items, text};

use super::{Cluster, Hold, Reason};
use crate::{
    names,
    pki::{Certificates, Identity, secret_text},
};

pub struct Typha {
    deployment: Arc<Value>,
    /// The index of Typha's container.
    pub container: usize,
}

/// Typha's side of mutual TLS.
pub struct Tls {
    /// The bundle that Typha checks clients against. It vouches for Typha too.
    pub bundle_pem: String,
    pub bundle: Certificates,
    /// A client must have this CN or this URI.
    pub client: Identity,
    pub server: Identity,
}

impl Typha {
    pub fn find(cluster: &Cluster) -> Result<Self, Hold> {
        let remedy = "enable Typha (calico-typha.yaml, or typha_enabled in kubespray); if it runs in another \
                      namespace, install Serval with --typha-namespace";
        let deployment = cluster.require(&cluster.key(kinds::DEPLOYMENT, names::TYPHA), remedy)?;
        let containers = items(&deployment["spec"]["template"]["spec"]["containers"]);
        if containers.is_empty() {
            return Err(Reason::ResourceValidationError.hold("Typha's Deployment has no container"));
        }
        let container = containers.iter().position(|container| container["name"] == names::TYPHA).unwrap_or(0);
        Ok(Self { deployment, container })
    }

    pub fn is_scaled_to_zero(&self) -> bool {
        self.deployment["spec"]["replicas"] == 0
    }

    pub fn template(&self) -> &Value {
        &self.deployment["spec"]["template"]
    }

    fn main(&self) -> &Value {
        &self.template()["spec"]["containers"][self.container]
    }

    /// The `host:port` of Typha's Service.
    pub fn endpoint(cluster: &Cluster) -> Result<String, Hold> {
        let service =
            cluster.require(&cluster.key(kinds::SERVICE, names::TYPHA), "create it, as Calico's install does")?;
        let ports = items(&service["spec"]["ports"]);
        let port = ports.iter().find(|port| port["name"] == names::TYPHA).and_then(|port| port["port"].as_u64());
        Ok(format!("{}:{}", cluster.site.service_host(names::TYPHA), port.unwrap_or(names::TYPHA_PORT.into())))
    }

    /// One of Typha's variables, wherever the pod gets it from. Typha ignores the case of their names.
    pub fn variable(&self, cluster: &Cluster, name: &str) -> Result<Option<String>, Hold> {
        let mut value = None;
        if let Some(entry) = items(&self.main()["env"]).iter().rfind(|e| text(&e["name"]).eq_ignore_ascii_case(name)) {
            value = entry["value"].as_str().map(str::to_owned);
            for (kind, field) in [(kinds::CONFIG_MAP, "configMapKeyRef"), (kinds::SECRET, "secretKeyRef")] {
                let source = &entry["valueFrom"][field];
                value = value.or(stored(cluster, kind, &source["name"], text(&source["key"]))?);
            }
        } else {
            for source in items(&self.main()["envFrom"]) {
                let Some(key) = name.strip_prefix(text(&source["prefix"])) else { continue };
                for (kind, field) in [(kinds::CONFIG_MAP, "configMapRef"), (kinds::SECRET, "secretRef")] {
                    value = stored(cluster, kind, &source[field]["name"], key)?.or(value);
                }
            }
        }
        Ok(value.filter(|value| !value.is_empty()))
    }

    /// The mount that supplies `path` in Typha's container.
    pub fn mount_of(&self, path: &str) -> Option<&Value> {
        let holding =
            items(&self.main()["volumeMounts"]).iter().filter(|m| Path::new(path).starts_with(text(&m["mountPath"])));
        holding.max_by_key(|mount| text(&mount["mountPath"]).len())
    }

    fn volume_of(&self, path: &str) -> Option<(&Value, &Value)> {
        let mount = self.mount_of(path)?;
        Some((mount, items(&self.template()["spec"]["volumes"]).iter().find(|volume| volume["name"] == mount["name"])?))
    }

    /// The content of a file in Typha's container, if a ConfigMap or a Secret supplies it.
    fn file(&self, cluster: &Cluster, path: &str) -> Result<Option<String>, Hold> {
        let Some((mount, volume)) = self.volume_of(path) else { return Ok(None) };
        let below_mount = Path::new(path).strip_prefix(text(&mount["mountPath"])).unwrap_or(Path::new(""));
        let file = Path::new(text(&mount["subPath"])).join(below_mount);
        let file = file.to_string_lossy();
        let file = file.trim_end_matches('/');
        for source in items(&volume["projected"]["sources"]).iter().chain([volume]) {
            for (kind, source) in [(kinds::CONFIG_MAP, &source["configMap"]), (kinds::SECRET, &source["secret"])] {
                let key = match items(&source["items"]) {
                    [] => Some(file),
                    listed => listed.iter().find(|item| item["path"] == file).map(|item| text(&item["key"])),
                };
                let name = source.get("secretName").unwrap_or(&source["name"]);
                if let Some(content) = key.map(|key| stored(cluster, kind, name, key)).transpose()?.flatten() {
                    return Ok(Some(content));
                }
            }
        }
        Ok(None)
    }

    /// `None` only when Typha has none of its TLS settings, which is how Typha itself decides.
    pub fn tls(&self, cluster: &Cluster) -> Result<Option<Tls>, Hold> {
        let [ca_file, cert_file, key_file, common_name, uri] = TLS_VARIABLES.map(|name| self.variable(cluster, name));
        let (ca_file, cert_file, key_file) = (ca_file?, cert_file?, key_file?);
        let client = Identity { common_name: common_name?, uris: uri?.into_iter().collect(), hosts: vec![] };
        let (ca_file, cert_file) = match (ca_file, cert_file, key_file, client != Identity::default()) {
            (None, None, None, false) => return Ok(None),
            (Some(ca_file), Some(cert_file), Some(_), true) => (ca_file, cert_file),
            _ => {
                return Err(Reason::ResourceValidationError.hold(
                    "Typha's TLS settings are incomplete: set TYPHA_CAFILE, TYPHA_SERVERCERTFILE, TYPHA_SERVERKEYFILE \
                     and TYPHA_CLIENTCN or TYPHA_CLIENTURISAN in its Deployment",
                ));
            }
        };

        let bundle_pem = match self.volume_of(&ca_file) {
            // Kubespray mounts the cluster's CA from the node, and every namespace has a copy of that.
            Some((_, volume)) if volume["hostPath"].is_object() => {
                stored(cluster, kinds::CONFIG_MAP, &"kube-root-ca.crt".into(), names::CA_KEY)?
            }
            _ => self.file(cluster, &ca_file)?,
        };
        let unusable = |cause: &str| {
            Reason::CertificateError
                .hold(format!("cannot use Typha's CA bundle {ca_file}: {cause}; mount it from a ConfigMap or a Secret"))
        };
        let bundle_pem = bundle_pem.ok_or_else(|| unusable("nothing in the cluster supplies that file"))?;
        let bundle = Certificates::parse(&bundle_pem).map_err(|error| unusable(&format!("{error:#}")))?;

        // Under certificateManagement the certificate exists only inside Typha's pod, with the stock name.
        let server = self.file(cluster, &cert_file)?.and_then(|pem| Certificates::parse(&pem).ok());
        let stock = || Identity { common_name: Some("typha-server".into()), ..Identity::default() };
        let server = server.map(|chain| chain.identity()).filter(|id| id.common_name.is_some() || !id.uris.is_empty());
        Ok(Some(Tls { bundle_pem, bundle, client, server: server.unwrap_or_else(stock) }))
    }
}

/// The three files come first.
pub const TLS_VARIABLES: [&str; 5] =
    ["TYPHA_CAFILE", "TYPHA_SERVERCERTFILE", "TYPHA_SERVERKEYFILE", "TYPHA_CLIENTCN", "TYPHA_CLIENTURISAN"];

/// One value of a ConfigMap or Secret in Typha's namespace, if `name` is there to name one.
fn stored(cluster: &Cluster, kind: kinds::Kind, name: &Value, key: &str) -> Result<Option<String>, Hold> {
    let Some(name) = name.as_str() else { return Ok(None) };
    Ok(cluster.find(&cluster.key(kind, name))?.and_then(|object| match kind {
        kinds::SECRET => secret_text(&object, key),
        _ => object["data"][key].as_str().map(str::to_owned),
    }))
}
