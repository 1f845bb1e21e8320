//! A container's variables and files, gathered as the settings that need them are decided.

use std::collections::BTreeMap;

use aws_lc_rs::digest;
use k8s_openapi::api::core::v1::{ConfigMapVolumeSource, EnvVar, SecretVolumeSource, Volume, VolumeMount};

use super::workload;
use crate::{address::Address, pki::Keypair};

#[derive(Default)]
pub struct ContainerConfig {
    pub env: Vec<EnvVar>,
    pub mounts: Vec<VolumeMount>,
    pub volumes: Vec<Volume>,
    /// Every certificate and shared secret that the container loads.
    certificates: String,
}

impl ContainerConfig {
    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.env.push(workload::variable(name, value));
    }

    /// Mounts a TLS Secret, and points the variables for its certificate and its key at it.
    pub fn keypair(&mut self, volume: &str, secret: &str, pair: &Keypair, [certificate, key]: [&str; 2]) {
        let folder = self.mount(secret_volume(volume, secret), &pair.chain_pem);
        self.set(certificate, format!("{folder}/tls.crt"));
        self.set(key, format!("{folder}/tls.key"));
    }

    /// Mounts a ConfigMap, and points a variable at the bundle `pem` that it holds under `key`.
    pub fn bundle(&mut self, volume: &str, config_map: &str, key: &str, pem: &str, variable: &str) {
        let source = ConfigMapVolumeSource { name: config_map.into(), ..Default::default() };
        let folder = self.mount(Volume { name: volume.into(), config_map: Some(source), ..Default::default() }, pem);
        self.set(variable, format!("{folder}/{key}"));
    }

    /// Mounts a Secret, and points a variable at the `content` that it holds under `key`.
    pub fn secret(&mut self, volume: &str, secret: &str, key: &str, content: &str, variable: &str) {
        let folder = self.mount(secret_volume(volume, secret), content);
        self.set(variable, format!("{folder}/{key}"));
    }

    /// Whole volumes, never a `subPath`: the kubelet updates only those.
    fn mount(&mut self, volume: Volume, certificates: &str) -> String {
        let folder = format!("/etc/serval/{}", volume.name);
        if !self.volumes.iter().any(|mounted| mounted.name == volume.name) {
            self.mounts.push(VolumeMount {
                name: volume.name.clone(),
                mount_path: folder.clone(),
                read_only: Some(true),
                ..Default::default()
            });
            self.volumes.push(volume);
            self.certificates += certificates;
        }
        folder
    }

    pub fn api_server(&mut self, address: Option<&Address>) {
        if let Some(address) = address {
            self.set("KUBERNETES_SERVICE_HOST", &address.host);
            self.set("KUBERNETES_SERVICE_PORT", address.port);
        }
    }

    /// Marks the pod so that a changed certificate rolls it, and so that the cluster autoscaler may move it.
    pub fn annotate(&self, annotations: &mut BTreeMap<String, String>) {
        let digest = digest::digest(&digest::SHA256, self.certificates.as_bytes());
        annotations.insert("hash.operator.tigera.io/serval-certificates".into(), hex::encode(&digest.as_ref()[..16]));
        annotations.insert("cluster-autoscaler.kubernetes.io/safe-to-evict".into(), "true".into());
    }
}

fn secret_volume(name: &str, secret: &str) -> Volume {
    let source = SecretVolumeSource { secret_name: Some(secret.into()), ..Default::default() };
    Volume { name: name.into(), secret: Some(source), ..Default::default() }
}
