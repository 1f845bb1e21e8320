//! The NonClusterHost resource. Its CRD is generated from these types, so their comments are its manual.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::{CustomResource, KubeSchema, core::Rule};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serval_enrollment::{DeniedConnections, LoggedFlows};
use serval_k8s::object::Object;

use crate::{
    address::{Address, is_dns_name},
    mode::Mode,
    names,
};

/// Far above any real need; it bounds what one mistyped number can cost.
pub const MAX_REPLICAS: i32 = 1000;
const MAX_PARENTS: usize = 8;
const MAX_ADDITIONAL_NAMES: usize = 7;
const MAX_RANGES: usize = 64;
/// They go into one variable, which Linux limits to 128 KiB.
const MAX_UNSCOPED_HOSTS: usize = 500;

const ONE_INSTANCE: &str = "resource name must be 'tigera-secure'";
const BAD_ENDPOINT: &str = "endpoint must be https://host[:port], with a DNS name or an IP address and no path";
const BAD_TYPHA_ENDPOINT: &str = "typhaEndpoint must be host:port";
const BAD_RECEIVER: &str = "logReceiver.url must be http[s]://host[:port][/path]";
const PLAIN_RECEIVER: &str = "caConfigMapName and clientSecretName need an https:// url";
const BAD_BOUNDS: &str = "minReplicas must not exceed maxReplicas";
const ROUTE_NEEDS_NAME: &str = "route needs a DNS name in endpoint: a TLSRoute matches on the TLS server name";
const BAD_SECCOMP: &str = "localhostProfile must be set for the type Localhost, and for no other";
const BAD_NAMES: &str = "additionalNames must be up to 7 DNS names or IP addresses, with no scheme and no port";
const BAD_UNSCOPED: &str = "unscopedHosts must be up to 500 names of hosts, in lower case";
const BAD_RANGES: &str = "a list of ranges must hold up to 64, each such as 10.0.0.0/24";
const POLICY_NEEDS_TYPE: &str = "externalTrafficPolicy needs the type NodePort or LoadBalancer";
const RANGES_NEED_TYPE: &str = "loadBalancerSourceRanges needs the type LoadBalancer";
const RESERVED_SECRET: &str = "servingSecretName must not be one of the Secrets that the controller writes";

const NAME: &str = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$";
pub const OWN_SECRETS: [&str; 4] =
    [names::SERVING_SECRET, names::TYPHA_CLIENT_SECRET, names::TICKET_SECRET, names::LEGACY_SERVER_SECRET];

const PORT: &str = ":(6553[0-5]|655[0-2][0-9]|65[0-4][0-9]{2}|6[0-4][0-9]{3}|[1-5][0-9]{4}|[1-9][0-9]{0,3})";

/// The CEL twin of [`Address`], between two patterns. CEL's own URL functions exceed the API server's cost budget.
fn is_address(before: &str, after: &str) -> String {
    let (label, octet) = ("[A-Za-z0-9]([-A-Za-z0-9]{0,61}[A-Za-z0-9])?", "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])");
    let shape = format!(r"self.matches(r'^{before}(\[[0-9A-Fa-f.]*:[0-9A-Fa-f:.]+\]|{label}([.]{label})*){after}$')");
    let ipv4 = format!(
        "!self.matches('^{before}[0-9.]+([:/]|$)') || self.matches('^{before}{octet}([.]{octet}){{3}}([:/]|$)')"
    );
    let ipv6 = "!self.contains('[') || isIP(self.substring(self.indexOf('[') + 1, self.indexOf(']')))";
    format!("{shape} && ({ipv4}) && ({ipv6})")
}

fn fits_limit(resource: &str) -> Rule {
    let (request, limit) = (format!("self.requests.{resource}"), format!("self.limits.{resource}"));
    Rule::new(format!(
        "!has(self.requests) || !has({request}) || !has(self.limits) || !has({limit}) \
         || !quantity(string({request})).isGreaterThan(quantity(string({limit})))"
    ))
    .message(format!("the {resource} request must not exceed its limit").as_str())
}

fn are_ranges() -> Rule {
    Rule::new("self.all(range, isCIDR(range))").message(BAD_RANGES)
}

fn is_quantity() -> Rule {
    Rule::new("isQuantity(string(self)) && !string(self).startsWith('-')")
        .message("must be a quantity such as 500m or 1Gi")
}

/// How hosts outside the cluster reach it.
#[derive(Debug, Clone, CustomResource, KubeSchema, Serialize, Deserialize)]
#[kube(
    group = "operator.tigera.io",
    version = "v1",
    kind = "NonClusterHost",
    status = "NonClusterHostStatus",
    doc = "NonClusterHost runs the entrypoint for hosts outside the cluster. The only instance is named tigera-secure.",
    validation = Rule::new("self.metadata.name == 'tigera-secure'").message(ONE_INSTANCE),
    printcolumn(name = "Mode", type_ = "string", json_path = ".status.mode"),
    printcolumn(name = "Endpoint", type_ = "string", json_path = ".spec.endpoint"),
    printcolumn(name = "Hosts", type_ = "integer", json_path = ".status.hosts"),
    printcolumn(name = "Replicas", type_ = "integer", json_path = ".status.replicas"),
    printcolumn(name = "Available", type_ = "string", json_path = ".status.conditions[?(@.type=='Available')].status"),
    printcolumn(name = "Degraded", type_ = "string", json_path = ".status.conditions[?(@.type=='Degraded')].status"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[x_kube(validation = Rule::new(r"!has(self.route) || !self.endpoint.matches(r'^https://(\[|[0-9.]+([:/]|$))')")
    .message(ROUTE_NEEDS_NAME))]
#[serde(rename_all = "camelCase")]
pub struct NonClusterHostSpec {
    /// Where hosts reach the gateway, as https://host[:port]. The host goes into the serving certificate. When it
    /// changes, hosts move over, and the old one is served until `servalctl endpoint drop` drops it.
    #[schemars(pattern("^https://.+$"), length(max = 268))]
    #[x_kube(validation = Rule::new(is_address("https://", &format!("({PORT})?/?"))).message(BAD_ENDPOINT))]
    pub endpoint: String,

    /// Further DNS names or IP addresses for the serving certificate and the route. Hosts do not move to or from them.
    #[schemars(length(max = MAX_ADDITIONAL_NAMES), inner(length(max = 253)))]
    #[x_kube(validation = Rule::new(format!("self.all(name, isIP(name) || name.matches('{NAME}'))")).message(BAD_NAMES))]
    pub additional_names: Option<Vec<String>>,

    /// The balancers and proxies that may name a host's own address. By default none is believed.
    pub trusted_proxies: Option<TrustedProxies>,

    /// Deprecated: leave it unset to run the gateway. When it is set, as host:port, a separate Typha runs instead
    /// (legacy mode), and hosts reach it and the API server directly.
    #[schemars(length(max = 259))]
    #[x_kube(validation = Rule::new(format!("self == '' || ({})", is_address("", PORT)))
        .message(BAD_TYPHA_ENDPOINT))]
    pub typha_endpoint: Option<String>,

    /// What the gateway sends to a host. With Host, the default, it sends only what can change that host's firewall.
    /// With Cluster, it sends all of Calico's data. Legacy mode always sends all of it.
    pub scope: Option<HostScoping>,

    /// The hosts that get all of Calico's data whatever the scope is, such as those that use BPF or WireGuard.
    #[schemars(length(max = MAX_UNSCOPED_HOSTS), inner(pattern(NAME), length(max = 253)))]
    pub unscoped_hosts: Option<Vec<String>>,

    /// How the replicas follow the number of hosts.
    pub scaling: Option<Scaling>,

    /// Replaces the container's resources. The gateway's default is a request for 250m of CPU and 256Mi.
    pub resources: Option<Resources>,

    /// The Service in front of the replicas.
    pub service: Option<Service>,

    /// The gateway's seccomp profile. RuntimeDefault, the default, refuses io_uring on most runtimes.
    pub seccomp_profile: Option<SeccompProfile>,

    /// Exposes the gateway through a Gateway API TLSRoute, in passthrough.
    pub route: Option<RouteSettings>,

    /// A TLS Secret in Typha's namespace to serve with, instead of a certificate from Serval's CA.
    #[schemars(pattern(NAME), length(max = 253))]
    #[x_kube(validation = Rule::new(format!("!(self in {OWN_SECRETS:?})")).message(RESERVED_SECRET))]
    pub serving_secret_name: Option<String>,

    /// Where the gateway relays hosts' logs. The default is Calico's fluent-bit if it exists; otherwise logs are off.
    pub log_receiver: Option<LogReceiver>,

    /// Which of their flows hosts send to the log receiver. With Denied and with All, they also send how often each rule
    /// was hit. The default is Disabled.
    pub flow_logs: Option<FlowLogs>,

    /// What hosts do with an open connection that policy has come to deny. The default is End. Keep lets it go on, as Calico
    /// does, unless a quarantine denies it.
    pub denied_connections: Option<DeniedConnectionAction>,

    /// The least severe level that the gateway logs. The default is Info.
    pub log_level: Option<LogLevel>,

    /// Whether the gateway also takes tokens signed by the Tigera operator's CA. The default is false.
    pub accept_tigera_tokens: Option<bool>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, JsonSchema, Serialize, Deserialize)]
pub enum HostScoping {
    Cluster,
    Host,
}

#[derive(Debug, Clone, Default, KubeSchema, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("!has(self.minReplicas) || !has(self.maxReplicas) || self.minReplicas <= self.maxReplicas")
    .message(BAD_BOUNDS))]
#[serde(rename_all = "camelCase")]
pub struct Scaling {
    /// When false, the controller never sets the number of replicas. The default is true.
    pub enabled: Option<bool>,

    /// The default is 1.
    #[schemars(range(min = 1, max = MAX_REPLICAS))]
    pub min_replicas: Option<i32>,

    /// The default is 1000.
    #[schemars(range(min = 1, max = MAX_REPLICAS))]
    pub max_replicas: Option<i32>,

    /// The default is 5000 for the gateway and 200 in legacy mode.
    #[schemars(range(min = 1))]
    pub hosts_per_replica: Option<i32>,

    /// How long fewer replicas must have been enough before any is removed. The default is 300.
    #[schemars(range(min = 0, max = 86400))]
    pub settle_seconds: Option<i32>,
}

#[derive(Debug, Clone, KubeSchema, Serialize, Deserialize)]
#[x_kube(validation = fits_limit("cpu"), validation = fits_limit("memory"))]
pub struct Resources {
    pub requests: Option<Amounts>,
    pub limits: Option<Amounts>,
}

#[derive(Debug, Clone, KubeSchema, Serialize, Deserialize)]
pub struct Amounts {
    /// Cores, such as 2 or 500m.
    #[x_kube(validation = is_quantity())]
    pub cpu: Option<IntOrString>,

    /// Bytes, such as 512Mi.
    #[x_kube(validation = is_quantity())]
    pub memory: Option<IntOrString>,
}

#[derive(Debug, Clone, Default, KubeSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TrustedProxies {
    /// The ranges from which a connection may start with a PROXY header, v1 or v2.
    #[schemars(length(max = MAX_RANGES), inner(length(max = 43)))]
    #[x_kube(validation = are_ranges())]
    pub proxy_protocol: Option<Vec<String>>,

    /// The ranges from which X-Forwarded-For is believed.
    #[schemars(length(max = MAX_RANGES), inner(length(max = 43)))]
    #[x_kube(validation = are_ranges())]
    pub forwarded_for: Option<Vec<String>>,
}

#[derive(Debug, Clone, Default, KubeSchema, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("!has(self.externalTrafficPolicy) || has(self.type) && self.type != 'ClusterIP'")
    .message(POLICY_NEEDS_TYPE))]
#[x_kube(validation = Rule::new("!has(self.loadBalancerSourceRanges) || has(self.type) && self.type == 'LoadBalancer'")
    .message(RANGES_NEED_TYPE))]
#[serde(rename_all = "camelCase")]
pub struct Service {
    /// The default is ClusterIP.
    pub r#type: Option<ServiceType>,

    /// For example, the settings of a cloud load balancer.
    pub annotations: Option<BTreeMap<String, String>>,

    /// With Local, a node passes hosts only to its own replicas, and their addresses stay. The default is Cluster.
    pub external_traffic_policy: Option<TrafficPolicy>,

    /// The ranges that the load balancer lets in. The default is all.
    #[schemars(length(max = MAX_RANGES), inner(length(max = 43)))]
    #[x_kube(validation = are_ranges())]
    pub load_balancer_source_ranges: Option<Vec<String>>,
}

#[derive(Debug, Clone, Copy, JsonSchema, Serialize, Deserialize)]
pub enum TrafficPolicy {
    Cluster,
    Local,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, JsonSchema, Serialize, Deserialize)]
pub enum ServiceType {
    #[default]
    ClusterIP,
    NodePort,
    LoadBalancer,
}

#[derive(Debug, Clone, Default, KubeSchema, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("(self.type == 'Localhost') == has(self.localhostProfile)").message(BAD_SECCOMP))]
#[serde(rename_all = "camelCase")]
pub struct SeccompProfile {
    pub r#type: SeccompType,

    /// The profile's path below the kubelet's seccomp folder.
    #[schemars(length(min = 1, max = 253))]
    pub localhost_profile: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, JsonSchema, Serialize, Deserialize)]
pub enum SeccompType {
    #[default]
    RuntimeDefault,
    Localhost,
    Unconfined,
}

#[derive(Debug, Clone, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RouteSettings {
    /// The Gateways to attach to. Each needs a TLS listener in Passthrough mode.
    #[schemars(length(min = 1, max = MAX_PARENTS))]
    pub parent_refs: Vec<ParentRef>,
}

#[derive(Debug, Clone, PartialEq, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ParentRef {
    #[schemars(pattern(NAME), length(max = 253))]
    pub name: String,

    /// The default is Typha's namespace.
    #[schemars(pattern(NAME), length(max = 63))]
    pub namespace: Option<String>,

    /// The listener's name. The default is every listener that fits.
    #[schemars(pattern(NAME), length(max = 253))]
    pub section_name: Option<String>,
}

#[derive(Debug, Clone, KubeSchema, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("self.url.startsWith('https:') || !(has(self.caConfigMapName) || has(self.clientSecretName))")
    .message(PLAIN_RECEIVER))]
#[serde(rename_all = "camelCase")]
pub struct LogReceiver {
    /// A fluent-bit HTTP input, or anything that takes the same requests.
    #[schemars(length(max = 1024))]
    #[x_kube(validation = Rule::new(is_address("https?://", &format!("({PORT})?(/[-A-Za-z0-9._~%/]*)?"))).message(BAD_RECEIVER))]
    pub url: String,

    /// A ConfigMap in Typha's namespace whose ca.crt vouches for the receiver. The default is the public CAs.
    #[schemars(pattern(NAME), length(max = 253))]
    pub ca_config_map_name: Option<String>,

    /// A TLS Secret in Typha's namespace to present to the receiver. The default is the keypair from Serval's CA.
    #[schemars(pattern(NAME), length(max = 253))]
    pub client_secret_name: Option<String>,
}

#[derive(Debug, Clone, Copy, JsonSchema, Serialize, Deserialize)]
pub enum DeniedConnectionAction {
    End,
    Keep,
}

// Not `Off`, which kubectl reads from YAML as a boolean.
#[derive(Debug, Clone, Copy, JsonSchema, Serialize, Deserialize)]
pub enum FlowLogs {
    Disabled,
    Denied,
    All,
}

#[derive(Debug, Clone, Copy, Default, JsonSchema, Serialize, Deserialize)]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

/// What the controller last saw.
#[derive(Debug, Clone, Default, KubeSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NonClusterHostStatus {
    pub observed_generation: Option<i64>,
    pub mode: Option<Mode>,

    /// The HostEndpoints labelled hostendpoint.projectcalico.org/type=nonclusterhost. Absent while unknown.
    pub hosts: Option<i64>,
    pub replicas: Option<i64>,
    pub ready_replicas: Option<i64>,

    /// The I/O drivers that the gateway's running replicas use.
    #[serde(default)]
    pub io_drivers: Vec<IoDriver>,

    /// Available, Progressing and Degraded; for the gateway also LogsEnabled and, with a route, RouteAccepted and, while
    /// the CA is being changed, CARotation; in legacy mode also SignerEnabled.
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    #[serde(default)]
    pub conditions: Vec<StatusCondition>,
}

impl NonClusterHostStatus {
    /// The status that a NonClusterHost has. It is empty if there is none that can be read.
    pub fn of(resource: &Object) -> Self {
        resource.data.get("status").and_then(|status| Self::deserialize(status).ok()).unwrap_or_default()
    }
}

#[derive(Debug, Clone, PartialEq, JsonSchema, Serialize, Deserialize)]
pub struct IoDriver {
    /// uring, epoll, or unknown for replicas that the controller cannot reach.
    pub driver: String,
    /// Why the replicas run this driver.
    pub reason: String,
    pub replicas: i32,
}

#[derive(Debug, Clone, PartialEq, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StatusCondition {
    pub r#type: String,
    /// True, False or Unknown.
    pub status: String,
    pub reason: String,
    pub message: String,
    pub observed_generation: i64,
    #[schemars(extend("format" = "date-time"))]
    pub last_transition_time: String,
}

impl StatusCondition {
    /// The generation and the time are filled in when it is published.
    pub fn new(kind: &str, holds: Option<bool>, reason: &str, message: impl Into<String>) -> Self {
        let status = holds.map_or("Unknown", |holds| if holds { "True" } else { "False" });
        Self {
            r#type: kind.into(),
            status: status.into(),
            reason: reason.into(),
            message: message.into(),
            observed_generation: 0,
            last_transition_time: String::new(),
        }
    }
}

/// A spec that passed every check, with its addresses parsed.
#[derive(Debug, Clone)]
pub struct ValidSpec {
    pub spec: NonClusterHostSpec,
    pub mode: Mode,
    pub endpoint: Address,
    pub typha_endpoint: Option<Address>,
    pub log_receiver: Option<Address>,
}

impl ValidSpec {
    /// Repeats the CRD's rules, for a resource from a file and for one admitted under upstream's CRD.
    pub fn new(resource: &Object) -> Result<Self, String> {
        let require = |holds: bool, message: &str| if holds { Ok(()) } else { Err(message.to_owned()) };
        require(resource.metadata.name.as_deref() == Some(names::RESOURCE), ONE_INSTANCE)?;
        let spec = resource.data.get("spec").filter(|spec| spec.is_object()).ok_or("spec.endpoint is required")?;
        let spec = NonClusterHostSpec::deserialize(spec).map_err(|error| format!("spec: {error}"))?;

        let endpoint = Address::of_endpoint(&spec.endpoint).ok_or(BAD_ENDPOINT)?;
        let typha_endpoint = spec.typha_endpoint.as_deref().filter(|address| !address.is_empty());
        let typha_endpoint = typha_endpoint.map(|a| Address::parse(a, None).ok_or(BAD_TYPHA_ENDPOINT)).transpose()?;
        let log_receiver =
            spec.log_receiver.as_ref().map(|r| Address::of_url(&r.url).ok_or(BAD_RECEIVER)).transpose()?;

        let scaling = spec.scaling.clone().unwrap_or_default();
        let (min, max) = (scaling.min_replicas.unwrap_or(1), scaling.max_replicas.unwrap_or(MAX_REPLICAS));
        require([min, max].iter().all(|n| (1..=MAX_REPLICAS).contains(n)), "replica bounds must be from 1 to 1000")?;
        require(min <= max, BAD_BOUNDS)?;
        require(scaling.hosts_per_replica.is_none_or(|hosts| hosts >= 1), "hostsPerReplica must be at least 1")?;
        require(
            scaling.settle_seconds.is_none_or(|s| (0..=86400).contains(&s)),
            "settleSeconds must be from 0 to 86400",
        )?;

        let names = spec.additional_names.as_deref().unwrap_or_default();
        require(names.len() <= MAX_ADDITIONAL_NAMES && names.iter().all(|name| host_of(name).is_some()), BAD_NAMES)?;
        let unscoped = spec.unscoped_hosts.as_deref().unwrap_or_default();
        require(unscoped.len() <= MAX_UNSCOPED_HOSTS && unscoped.iter().all(|name| is_dns_name(name)), BAD_UNSCOPED)?;
        let (service, proxies) =
            (spec.service.clone().unwrap_or_default(), spec.trusted_proxies.clone().unwrap_or_default());
        let kind = service.r#type.unwrap_or_default();
        require(service.external_traffic_policy.is_none() || kind != ServiceType::ClusterIP, POLICY_NEEDS_TYPE)?;
        require(service.load_balancer_source_ranges.is_none() || kind == ServiceType::LoadBalancer, RANGES_NEED_TYPE)?;
        for ranges in
            [proxies.proxy_protocol, proxies.forwarded_for, service.load_balancer_source_ranges].iter().flatten()
        {
            require(ranges.len() <= MAX_RANGES && ranges.iter().all(|it| it.parse::<IpNet>().is_ok()), BAD_RANGES)?;
        }

        let mut referenced = vec![&spec.serving_secret_name];
        require(!OWN_SECRETS.contains(&spec.serving_secret_name.as_deref().unwrap_or_default()), RESERVED_SECRET)?;
        if let Some(profile) = &spec.seccomp_profile {
            require((profile.r#type == SeccompType::Localhost) == profile.localhost_profile.is_some(), BAD_SECCOMP)?;
        }
        if let Some(receiver) = &spec.log_receiver {
            let tls = [&receiver.ca_config_map_name, &receiver.client_secret_name];
            require(receiver.url.starts_with("https:") || tls.iter().all(|name| name.is_none()), PLAIN_RECEIVER)?;
            referenced.extend(tls);
        }
        let mut referenced: Vec<_> = referenced.into_iter().flatten().collect();
        if let Some(route) = &spec.route {
            require(endpoint.ip().is_none(), ROUTE_NEEDS_NAME)?;
            require((1..=MAX_PARENTS).contains(&route.parent_refs.len()), "route needs from 1 to 8 parentRefs")?;
            referenced
                .extend(route.parent_refs.iter().flat_map(|parent| parent.namespace.iter().chain([&parent.name])));
        }
        if let Some(name) = referenced.into_iter().find(|name| !is_dns_name(name)) {
            return Err(format!("{name:?} is not a valid object name"));
        }
        Ok(Self { spec, mode: Mode::of(resource), endpoint, typha_endpoint, log_receiver })
    }

    pub fn logged_flows(&self) -> LoggedFlows {
        match self.spec.flow_logs {
            None | Some(FlowLogs::Disabled) => LoggedFlows::Disabled,
            Some(FlowLogs::Denied) => LoggedFlows::Denied,
            Some(FlowLogs::All) => LoggedFlows::All,
        }
    }

    pub fn denied_connections(&self) -> DeniedConnections {
        match self.spec.denied_connections {
            None | Some(DeniedConnectionAction::End) => DeniedConnections::End,
            Some(DeniedConnectionAction::Keep) => DeniedConnections::Keep,
        }
    }

    /// `additionalNames`, as a certificate names them.
    pub fn additional_hosts(&self) -> impl Iterator<Item = String> {
        self.spec.additional_names.iter().flatten().filter_map(|name| host_of(name))
    }
}

fn host_of(name: &str) -> Option<String> {
    name.parse::<IpAddr>().ok().map(|ip| ip.to_string()).or_else(|| is_dns_name(name).then(|| name.to_owned()))
}
