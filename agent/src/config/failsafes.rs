//! The ports that no policy can close: the operator's list or SSH, and the agent's own way to the gateway.
//!
//! They become [rules](serval_explain::Additions) in the stream. Only in legacy mode, where the agent has no stream, are
//! they Felix's own failsafes.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
pub use serval_calico::failsafe::split;
use serval_calico::{
    api::{CONFIG_ANNOTATION_PREFIX, METADATA_ANNOTATION},
    failsafe::{AGENT_DEFAULTS, Failsafe, SETTINGS},
};
use serval_explain::HostFacts;
use serval_report::{TunnelNeeds, has_unknown_resolvers};

use crate::{
    cluster::{ApiClient, Hop, calico},
    machine::network::{self, LOOPBACK},
    store::StoreView,
};

/// Felix's two settings: inbound, then outbound.
pub const VARIABLES: [&str; 2] = ["FELIX_FAILSAFEINBOUNDHOSTPORTS", "FELIX_FAILSAFEOUTBOUNDHOSTPORTS"];
/// Of the gateway's addresses, or the proxy's, that are held open at one time.
pub const MAX_SERVERS: usize = 16;

pub const DNS_PORT: u16 = 53;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Failsafes {
    /// The cluster's lists for this host, in Felix's spelling.
    pub inbound: Vec<String>,
    pub outbound: Vec<String>,
    /// The kubeconfig's server, or the proxy in front of it.
    pub servers: Vec<SocketAddr>,
    /// In legacy mode.
    pub typha: Vec<SocketAddr>,
    /// The host's DNS servers.
    #[serde(default)]
    pub resolvers: Vec<IpAddr>,
}

/// All that the lists are made from, besides the stream.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct FailsafeInputs {
    pub failsafes: Failsafes,
    /// The operator's lists for this host alone, which replace the cluster's.
    pub overridden: [Option<Vec<String>>; 2],
    /// Where Felix connects.
    pub agent: Option<SocketAddr>,
    /// Whether an override lets what policy allows skip the host's own firewall.
    pub accepts_outright: bool,
}

impl FailsafeInputs {
    /// What the agent's own rules are made from.
    pub fn facts(&self, view: &StoreView, host: &str) -> HostFacts {
        HostFacts {
            failsafes: Some(self.lists(view, host)),
            adds_rules: true,
            needs: TunnelNeeds { servers: self.failsafes.servers.clone(), resolvers: self.failsafes.resolvers.clone() },
            accepts_outright: self.accepts_outright,
            ..HostFacts::default()
        }
    }

    /// Inbound and outbound, in Felix's spelling. Loopback is free, unless the operator has an endpoint for it.
    pub fn lists(&self, view: &StoreView, host: &str) -> [String; 2] {
        let filters_loopback = view.endpoints(host).values().any(|endpoint| endpoint.interface == LOOPBACK);
        self.with(self.failsafes.clone().with_lists_of(view, host), filters_loopback)
    }

    /// The values of [`VARIABLES`]. They have the agent's port too: on moving to the gateway, Felix must reach the agent
    /// through the rules that it has.
    pub fn for_felix(&self) -> [String; 2] {
        self.with(self.failsafes.clone(), true)
    }

    fn with(&self, mut failsafes: Failsafes, filters_loopback: bool) -> [String; 2] {
        let [inbound, outbound] = self.overridden.clone();
        failsafes.inbound = inbound.unwrap_or(failsafes.inbound);
        failsafes.outbound = outbound.unwrap_or(failsafes.outbound);
        failsafes.values(self.agent.filter(|_| filters_loopback))
    }
}

impl Failsafes {
    /// What they should be now, by the Kubernetes API. `defaults` are for a cluster that sets no lists.
    pub async fn find(api: &ApiClient, hostname: &str, defaults: [&str; 2]) -> Result<Self> {
        let (mut layers, storage) = (Vec::new(), calico::find(api).await?);
        for name in [&format!("node.{hostname}"), "default"] {
            let layer = calico::configuration(api, storage, name).await;
            layers.extend(layer.with_context(|| format!("cannot read FelixConfiguration {name}"))?);
        }
        Ok(Self {
            inbound: effective(&layers, "Inbound", defaults[0])?,
            outbound: effective(&layers, "Outbound", defaults[1])?,
            servers: addresses_of(api.first_hop()).await?,
            typha: Vec::new(),
            resolvers: network::resolvers(),
        })
    }

    /// With the cluster's lists as the stream has them.
    pub fn with_lists_of(self, view: &StoreView, hostname: &str) -> Self {
        let layers = [view.host_settings(hostname), view.cluster_settings()];
        let list = |name: &str, default: &str| {
            let set = layers.iter().find_map(|layer| layer.get(name)).map(|list| split(list));
            set.filter(|list| list.iter().all(|entry| is_well_formed(entry))).unwrap_or_else(|| split(default))
        };
        Self { inbound: list(SETTINGS[0], AGENT_DEFAULTS[0]), outbound: list(SETTINGS[1], AGENT_DEFAULTS[1]), ..self }
    }

    pub fn destinations(&self) -> impl Iterator<Item = &SocketAddr> {
        self.servers.iter().chain(&self.typha)
    }

    /// With the `agent`'s address, loopback is filtered, so what is on loopback is in both lists.
    fn values(&self, agent: Option<SocketAddr>) -> [String; 2] {
        let resolvers = self
            .resolvers
            .iter()
            .flat_map(|ip| ["udp", "tcp"].map(|protocol| (protocol, SocketAddr::new(*ip, DNS_PORT))));
        let needed = agent.iter().chain(self.destinations()).map(|server| ("tcp", *server)).chain(resolvers);
        let mut inbound = self.inbound.clone();
        let mut outbound = self.outbound.clone();
        if has_unknown_resolvers(&self.resolvers) {
            let anywhere = ["udp", "tcp"].map(|protocol| format!("{protocol}:{DNS_PORT}"));
            outbound.extend(anywhere.into_iter().filter(|entry| !self.outbound.contains(entry)));
        }
        for (protocol, address) in needed.filter(|(_, address)| agent.is_some() || !address.ip().is_loopback()) {
            if !allows(&outbound, protocol, address) {
                outbound.push(entry(protocol, address));
            }
            // An inbound entry names the sender, and a packet for 127.0.0.53 comes from 127.0.0.1.
            let senders = if address.is_ipv4() { "127.0.0.0/8" } else { "[::1/128]" };
            let from_loopback = format!("{protocol}:{senders}:{}", address.port());
            if address.ip().is_loopback() && !inbound.contains(&from_loopback) {
                inbound.push(from_loopback);
            }
        }
        [inbound.join(","), outbound.join(",")]
    }

    /// Whether the cluster's own list lets this host out to `server`.
    pub fn cluster_allows(&self, server: SocketAddr) -> bool {
        allows(&self.outbound, "tcp", server)
    }
}

/// Those that are held open.
pub async fn addresses_of(hop: Hop) -> Result<Vec<SocketAddr>> {
    Ok(hop.resolve().await?.into_iter().take(MAX_SERVERS).collect())
}

fn allows(list: &[String], protocol: &str, address: SocketAddr) -> bool {
    let port = address.port();
    let everywhere = if address.is_ipv4() { "0.0.0.0/0" } else { "[::/0]" };
    let spellings = [format!("{protocol}:{port}"), format!("{protocol}:{everywhere}:{port}"), entry(protocol, address)];
    list.iter().any(|entry| spellings.contains(entry) || (protocol == "tcp" && *entry == port.to_string()))
}

fn entry(protocol: &str, address: SocketAddr) -> String {
    match address.ip() {
        IpAddr::V4(ip) => format!("{protocol}:{ip}/32:{}", address.port()),
        IpAddr::V6(ip) => format!("{protocol}:[{ip}/128]:{}", address.port()),
    }
}

/// Felix does not start with any other entry.
pub fn is_well_formed(entry: &str) -> bool {
    Failsafe::parse(entry).is_some()
}

/// The list of the first layer that has one. Within a layer an annotation beats the field.
fn effective(layers: &[Value], direction: &str, default: &str) -> Result<Vec<String>> {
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
            annotations[METADATA_ANNOTATION].as_str().and_then(|json| json.parse().ok()).unwrap_or_default();
        let key = format!("{CONFIG_ANNOTATION_PREFIX}Failsafe{direction}HostPorts");
        let annotated = wrapped["annotations"][&key].as_str().or(annotations[&key].as_str()).map(split);
        annotated.or_else(|| {
            Some(layer["spec"][format!("failsafe{direction}HostPorts")].as_array()?.iter().map(spell).collect())
        })
    };
    let list = layers.iter().find_map(of_layer).unwrap_or_else(|| split(default));
    for entry in &list {
        ensure!(is_well_formed(entry), "the cluster's failsafe port {entry:?} is malformed");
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
        let failsafes = Failsafes { outbound: vec!["udp:53".into()], servers, ..Failsafes::default() };
        let [inbound, outbound] = failsafes.values("127.0.0.1:5473".parse().ok());
        assert_eq!(inbound, "tcp:127.0.0.0/8:5473,tcp:127.0.0.0/8:3128");
        assert_eq!(outbound, "udp:53,tcp:127.0.0.1/32:5473,tcp:127.0.0.1/32:3128,tcp:[2001:db8::1/128]:443");
    }

    #[test]
    fn dns_and_the_gateway_are_opened_only_where_the_clusters_list_does_not() {
        let values = |outbound: &str, resolvers: &[&str]| {
            let servers = vec!["192.0.2.1:443".parse().unwrap()];
            let resolvers = resolvers.iter().map(|ip| ip.parse().unwrap()).collect();
            Failsafes { outbound: split(outbound), servers, resolvers, ..Failsafes::default() }.values(None)
        };
        let stub = ["127.0.0.53", "192.0.2.53"];
        assert_eq!(values("udp:53,53,443", &stub), ["", "udp:53,53,443"]);
        assert_eq!(values("none", &stub)[1], "tcp:192.0.2.1/32:443,udp:192.0.2.53/32:53,tcp:192.0.2.53/32:53");
        assert_eq!(values("443", &["127.0.0.1"])[1], "443,udp:53,tcp:53");
        assert_eq!(values("443", &["127.0.0.1", "192.0.2.53"])[1], "443,udp:53,tcp:53");
    }

    #[test]
    fn the_streams_lists_are_layered_and_a_malformed_one_is_passed_over() {
        let view = StoreView::holding(&[
            ("/calico/v1/config/FailsafeInboundHostPorts", "tcp:1"),
            ("/calico/v1/host/db-1/config/FailsafeInboundHostPorts", "none"),
            ("/calico/v1/config/FailsafeOutboundHostPorts", "tcp:1\nLD_PRELOAD=x"),
        ]);
        let [own, other] = ["db-1", "db-2"].map(|host| Failsafes::default().with_lists_of(&view, host));
        assert_eq!((own.inbound, other.inbound), (vec![], vec!["tcp:1".to_owned()]));
        assert_eq!(own.outbound, [""; 0]);
    }
}
