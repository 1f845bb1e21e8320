//! Felix's failsafe ports, which no policy can close.
//!
//! Felix's defaults lack 443, so one deny policy would cut a host off from the fix. A local setting replaces the
//! cluster's list, so that list is copied into it.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serval_enrollment::LegacyTypha;

use crate::{
    api::{Api, Hop},
    felix_env,
    profile::Profile,
    say,
    settings::Host,
    state::State,
};

/// Those of Calico 3.30 to 3.32.
const DEFAULT_INBOUND: &str = "tcp:22,udp:68,tcp:179,tcp:2379,tcp:2380,tcp:5473,tcp:6443,tcp:6666,tcp:6667";
const DEFAULT_OUTBOUND: &str = "udp:53,udp:67,tcp:179,tcp:2379,tcp:2380,tcp:5473,tcp:6443,tcp:6666,tcp:6667";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Failsafes {
    /// The cluster's lists for this host, in Felix's spelling.
    pub inbound: Vec<String>,
    pub outbound: Vec<String>,
    /// The kubeconfig's server, or the proxy in front of it.
    pub servers: Vec<SocketAddr>,
    /// In legacy mode.
    pub typha: Vec<SocketAddr>,
}

/// `serval-agent failsafes`.
pub async fn run(host: Host) -> Result<()> {
    let (api, mut profile) = (Api::load(&host.kubeconfig)?, Profile::load(&host.kubeconfig)?);
    let failsafes = Failsafes::find(&api, &profile.name(&host), profile.legacy.as_ref()).await?;
    let is_new = profile.failsafes.replace(failsafes).as_ref() != profile.failsafes.as_ref();
    profile.save(&host.kubeconfig)?;
    let path = felix_env::update_failsafes(&State::open(host.state_dir.clone())?, &host, &profile)?;
    say(&match is_new {
        true => format!("Wrote new failsafe ports into {}. Restart Felix to apply them.", path.display()),
        false => "The failsafe ports are up to date.".to_owned(),
    });
    Ok(())
}

impl Failsafes {
    /// What they should be now.
    pub async fn find(api: &Api, hostname: &str, legacy: Option<&LegacyTypha>) -> Result<Self> {
        let mut layers = Vec::new();
        for name in [&format!("node.{hostname}"), "default"] {
            layers.extend(
                configuration(api, name).await.with_context(|| format!("cannot read FelixConfiguration {name}"))?,
            );
        }
        Ok(Self {
            inbound: effective(&layers, "Inbound", DEFAULT_INBOUND)?,
            outbound: effective(&layers, "Outbound", DEFAULT_OUTBOUND)?,
            servers: api.first_hop().resolve().await?,
            typha: match legacy {
                Some(typha) => Hop { host: typha.host.clone(), port: typha.port }.resolve().await?,
                None => Vec::new(),
            },
        })
    }

    pub fn destinations(&self) -> impl Iterator<Item = &SocketAddr> {
        self.servers.iter().chain(&self.typha)
    }

    /// Felix's two settings. A HostEndpoint on `*` filters loopback too, so the agent is in both.
    pub fn variables(&self, agent: SocketAddr) -> [(&'static str, String); 2] {
        let local_servers = self.destinations().filter(|server| server.ip().is_loopback());
        let list = |cluster: &[String], ours: Vec<&SocketAddr>| {
            let all: Vec<_> = cluster.iter().cloned().chain(ours.into_iter().map(|address| entry(*address))).collect();
            all.join(",")
        };
        [
            (
                "FELIX_FAILSAFEINBOUNDHOSTPORTS",
                list(&self.inbound, [&agent].into_iter().chain(local_servers).collect()),
            ),
            (
                "FELIX_FAILSAFEOUTBOUNDHOSTPORTS",
                list(&self.outbound, [&agent].into_iter().chain(self.destinations()).collect()),
            ),
        ]
    }

    /// Whether the cluster's own list lets this host out to `server`.
    pub fn cluster_allows(&self, server: SocketAddr) -> bool {
        let port = server.port();
        let spellings = [port.to_string(), format!("tcp:{port}"), format!("tcp:0.0.0.0/0:{port}"), entry(server)];
        self.outbound.iter().any(|entry| spellings.contains(entry))
    }
}

fn entry(address: SocketAddr) -> String {
    match address.ip() {
        IpAddr::V4(ip) => format!("tcp:{ip}/32:{}", address.port()),
        IpAddr::V6(ip) => format!("tcp:[{ip}/128]:{}", address.port()),
    }
}

/// From Calico's storage, as Felix reads it.
pub async fn configuration(api: &Api, name: &str) -> Result<Option<Value>> {
    for group in ["crd.projectcalico.org/v1", "projectcalico.org/v3"] {
        let answer = api.get(&format!("/apis/{group}/felixconfigurations/{name}")).await?;
        // The 404 of a group that is served names the object.
        if answer.body["details"]["name"] == name || answer.status != 404 {
            return answer.found();
        }
    }
    Ok(None)
}

/// The list of the first layer that has one. Within a layer an annotation beats the field.
fn effective(layers: &[Value], direction: &str, default: &str) -> Result<Vec<String>> {
    let split = |list: &str| -> Vec<String> {
        let entries = list.split(',').map(|entry| entry.trim().to_ascii_lowercase());
        entries.filter(|entry| !["", "none"].contains(&entry.as_str())).collect()
    };
    let spell = |port: &Value| {
        let protocol = port["protocol"].as_str().filter(|name| !name.is_empty()).unwrap_or("tcp").to_ascii_lowercase();
        match port["net"].as_str().unwrap_or_default() {
            "" => format!("{protocol}:{}", port["port"]),
            net if net.contains(':') => format!("{protocol}:[{net}]:{}", port["port"]),
            net => format!("{protocol}:{net}:{}", port["port"]),
        }
    };
    let of_layer = |layer: &Value| {
        let annotations = &layer["metadata"]["annotations"];
        // Calico's API server keeps an object's own metadata in this annotation.
        let wrapped: Value =
            annotations["projectcalico.org/metadata"].as_str().and_then(|json| json.parse().ok()).unwrap_or_default();
        let key = format!("config.projectcalico.org/Failsafe{direction}HostPorts");
        let annotated = wrapped["annotations"][&key].as_str().or(annotations[&key].as_str()).map(split);
        annotated.or_else(|| {
            Some(layer["spec"][format!("failsafe{direction}HostPorts")].as_array()?.iter().map(spell).collect())
        })
    };
    let list = layers.iter().find_map(of_layer).unwrap_or_else(|| split(default));
    for entry in &list {
        let is_plain = entry.chars().all(|c| c.is_ascii_alphanumeric() || ":./[]".contains(c));
        ensure!(is_plain, "the cluster's failsafe port {entry:?} is malformed");
    }
    Ok(list)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_hosts_own_layer_wins_and_an_empty_list_is_a_list() {
        let field = |ports: Value| json!({"spec": {"failsafeInboundHostPorts": ports}});
        let cluster = field(json!([{"port": 22}, {"protocol": "UDP", "port": 1, "net": "2001:db8::/32"}]));
        let annotated = |value: &str| json!({"metadata": {"annotations": {"config.projectcalico.org/FailsafeInboundHostPorts": value}}});
        let inbound = |own: Value| effective(&[own, cluster.clone()], "Inbound", "tcp:9").map(|list| list.join(","));
        assert_eq!(inbound(json!({})).unwrap(), "tcp:22,udp:[2001:db8::/32]:1");
        assert_eq!(inbound(field(json!([]))).unwrap(), "");
        assert_eq!(inbound(annotated("TCP:1, 2")).unwrap(), "tcp:1,2");
        assert!(inbound(annotated("1\nLD_PRELOAD=x")).is_err());
        assert_eq!(effective(&[cluster], "Outbound", "tcp:9").unwrap(), ["tcp:9"]);
    }

    #[test]
    fn only_the_agent_and_a_local_proxy_are_let_in() {
        let servers = ["127.0.0.1:3128", "[2001:db8::1]:443"].map(|address| address.parse().unwrap()).into();
        let failsafes = Failsafes { inbound: vec![], outbound: vec!["udp:53".into()], servers, typha: vec![] };
        let [inbound, outbound] = failsafes.variables("127.0.0.1:5473".parse().unwrap()).map(|(_, value)| value);
        assert_eq!(inbound, "tcp:127.0.0.1/32:5473,tcp:127.0.0.1/32:3128");
        assert_eq!(outbound, "udp:53,tcp:127.0.0.1/32:5473,tcp:127.0.0.1/32:3128,tcp:[2001:db8::1/128]:443");
    }
}
