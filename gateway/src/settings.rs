//! Every setting, declared once. The doc comments are the help text.

use std::{
    net::IpAddr,
    num::{NonZeroU32, NonZeroUsize},
    path::PathBuf,
    time::Duration,
};

use clap::{ArgAction, Args, Parser, ValueEnum, builder::BoolishValueParser};
use http::{Uri, uri::Authority};
use ipnet::IpNet;
use serval_cli::duration;

/// The one HTTPS entrypoint for Calico hosts outside a cluster: Felix's policy stream, the Kubernetes API and logs.
#[derive(Debug, Parser)]
#[command(name = "serval-gateway", version)]
pub struct Settings {
    #[command(flatten)]
    pub serving: ServingSettings,
    #[command(flatten)]
    pub typha: TyphaSettings,
    #[command(flatten)]
    pub direct: DirectSettings,
    #[command(flatten)]
    pub identity: IdentitySettings,
    #[command(flatten)]
    pub ingestion: IngestionSettings,
    #[command(flatten)]
    pub limits: LimitSettings,
    #[command(flatten)]
    pub logging: serval_cli::Logging,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Serving")]
pub struct ServingSettings {
    /// The address of every listener. All interfaces by default.
    #[arg(long, env = "SERVAL_HOST")]
    pub host: Option<String>,

    /// The HTTPS port. 0 takes a free one and logs it.
    #[arg(long, env = "SERVAL_PORT", default_value_t = 8449)]
    pub port: u16,

    /// The plain HTTP port of /liveness, /readiness, /metrics and /load.
    #[arg(long, env = "SERVAL_HEALTH_PORT", default_value_t = 8080)]
    pub health_port: u16,

    /// The serving certificate, with any chain.
    #[arg(long, env = "SERVAL_SERVER_CERT_PATH", value_name = "FILE")]
    pub server_cert_path: PathBuf,

    /// The serving certificate's key.
    #[arg(long, env = "SERVAL_SERVER_KEY_PATH", value_name = "FILE")]
    pub server_key_path: PathBuf,

    /// A file of at least 32 random characters, the same on every replica, so that each resumes the others' TLS
    /// sessions and accepts their proofs of admission. By default a replica takes only its own.
    #[arg(long, env = "SERVAL_TICKET_SECRET_PATH", value_name = "FILE")]
    pub ticket_secret_path: Option<PathBuf>,

    /// The health ports of all replicas, for rebalancing. A name may have many addresses. Off unless set.
    #[arg(long, env = "SERVAL_PEERS", value_name = "HOST:PORT,..", value_delimiter = ',', value_parser = host_and_port)]
    pub peers: Vec<(String, u16)>,

    /// The balancers that may start a connection with a PROXY header, v1 or v2, to name its client. Off unless set.
    #[arg(long, env = "SERVAL_PROXY_PROTOCOL_FROM", value_name = "CIDR,..", value_delimiter = ',', value_parser = range)]
    pub proxy_protocol_from: Vec<IpNet>,

    /// The proxies whose X-Forwarded-For names a request's client. Off unless set.
    #[arg(long, env = "SERVAL_FORWARDED_FOR_FROM", value_name = "CIDR,..", value_delimiter = ',', value_parser = range)]
    pub forwarded_for_from: Vec<IpNet>,

    /// What carries established streams. `auto` is io_uring where the kernel and seccomp allow it.
    #[arg(long, env = "SERVAL_IO", default_value = "auto", ignore_case = true)]
    pub io: IoSetting,

    /// What a tunnel carries: all of Typha's data, or only what can change its host's firewall.
    #[arg(long, env = "SERVAL_SCOPE", default_value = "host", ignore_case = true)]
    pub scope: ScopeSetting,

    /// The hosts that get all of Typha's data whatever the scope is, by the names under which they were enrolled.
    #[arg(long, env = "SERVAL_UNSCOPED_HOSTS", value_name = "HOST,..", value_delimiter = ',', value_parser = host_name)]
    pub unscoped_hosts: Vec<String>,

    /// Worker threads. By default one for each core that the cgroup's CPU limit allows.
    #[arg(long, env = "SERVAL_THREADS", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum IoSetting {
    Auto,
    Uring,
    Epoll,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum ScopeSetting {
    Cluster,
    Host,
}

#[derive(Debug, Clone, Args)]
#[command(next_help_heading = "Typha")]
pub struct TyphaSettings {
    /// Typha's address.
    #[arg(long, env = "SERVAL_TYPHA_ENDPOINT", value_name = "HOST:PORT", value_parser = host_and_port)]
    pub typha_endpoint: (String, u16),

    /// The CN that Typha's certificate must have. `typha-server` unless a URI SAN is given.
    #[arg(long, env = "SERVAL_TYPHA_SERVER_NAME", value_name = "CN")]
    pub typha_server_name: Option<String>,

    /// A URI SAN that Typha's certificate may have instead.
    #[arg(long, env = "SERVAL_TYPHA_SERVER_URI_SAN", value_name = "URI")]
    pub typha_server_uri_san: Option<String>,

    /// The CAs that sign Typha's certificate.
    #[arg(long, env = "SERVAL_TYPHA_CA_BUNDLE_PATH", value_name = "FILE")]
    pub typha_ca_bundle_path: Option<PathBuf>,

    /// The certificate that the gateway presents to Typha.
    #[arg(long, env = "SERVAL_TYPHA_CLIENT_CERT_PATH", value_name = "FILE")]
    pub typha_client_cert_path: Option<PathBuf>,

    /// That certificate's key.
    #[arg(long, env = "SERVAL_TYPHA_CLIENT_KEY_PATH", value_name = "FILE")]
    pub typha_client_key_path: Option<PathBuf>,

    /// Connect to a Typha that has no TLS. It is never a fallback.
    #[arg(long, env = "SERVAL_TYPHA_PLAINTEXT", value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1)]
    #[arg(default_value = "false", default_missing_value = "true", value_parser = BoolishValueParser::new())]
    pub typha_plaintext: bool,
}

#[derive(Debug, Clone, Args)]
#[command(next_help_heading = "Direct listener")]
pub struct DirectSettings {
    /// Serve Typha's own protocol over mTLS on this port, for a Felix with no agent. Off unless set.
    #[arg(long, env = "SERVAL_DIRECT_PORT", requires = "direct_ca_bundle_path")]
    pub direct_port: Option<u16>,

    /// The CAs that sign clients' certificates.
    #[arg(long, env = "SERVAL_DIRECT_CA_BUNDLE_PATH", value_name = "FILE")]
    pub direct_ca_bundle_path: Option<PathBuf>,

    /// The CN that a client's certificate must have.
    #[arg(long, env = "SERVAL_DIRECT_CLIENT_CN", value_name = "CN")]
    pub direct_client_cn: Option<String>,

    /// A URI SAN that a client's certificate may have instead.
    #[arg(long, env = "SERVAL_DIRECT_CLIENT_URI_SAN", value_name = "URI")]
    pub direct_client_uri_san: Option<String>,

    /// A certificate to present instead of the serving one.
    #[arg(long, env = "SERVAL_DIRECT_CERT_PATH", value_name = "FILE", requires = "direct_key_path")]
    pub direct_cert_path: Option<PathBuf>,

    /// That certificate's key.
    #[arg(long, env = "SERVAL_DIRECT_KEY_PATH", value_name = "FILE", requires = "direct_cert_path")]
    pub direct_key_path: Option<PathBuf>,
}

#[derive(Debug, Clone, Args)]
#[command(next_help_heading = "Identity")]
pub struct IdentitySettings {
    /// Static tokens, one `token,user,uid,"groups"` on each line.
    #[arg(long, env = "SERVAL_TOKEN_FILE", value_name = "FILE")]
    pub token_file: Option<PathBuf>,

    /// The cluster. By default a pod's service account, else KUBECONFIG, else none.
    #[arg(long, env = "SERVAL_KUBECONFIG", value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,

    /// Where the hosts' service accounts live. Deleting one closes its tunnels and watches at once.
    #[arg(long, env = "SERVAL_HOSTS_NAMESPACE", value_name = "NAME", default_value = "serval-hosts", value_parser = namespace)]
    pub hosts_namespace: String,

    /// Accept only tokens for one of these audiences. By default, those for the API server.
    #[arg(long, env = "SERVAL_TOKEN_AUDIENCES", value_name = "LIST", value_delimiter = ',')]
    pub token_audiences: Vec<String>,

    /// How long a token review or an access review that said yes is reused.
    #[arg(long, env = "SERVAL_REVIEW_CACHE_TTL", value_name = "TIME", default_value = "30s", value_parser = duration)]
    pub review_cache_ttl: Duration,

    /// The longest that a host's own credential keeps a tunnel, or opens one with a proof, without another review. A
    /// deleted account is seen at once.
    #[arg(long, env = "SERVAL_HOST_REVIEW_INTERVAL", value_name = "TIME", default_value = "30m", value_parser = duration)]
    pub host_review_interval: Duration,

    /// For how long a credential that was good may still open a tunnel while the API server cannot be asked. `1ms`
    /// in effect turns this off.
    #[arg(long, env = "SERVAL_OUTAGE_GRACE", value_name = "TIME", default_value = "1h", value_parser = duration)]
    pub outage_grace: Duration,

    /// The extras of a caller that the API proxy passes on. The gateway needs the right to impersonate each.
    #[arg(long, env = "SERVAL_IMPERSONATE_EXTRAS", value_name = "LIST", value_delimiter = ',')]
    #[arg(default_value = "authentication.kubernetes.io/credential-id,authentication.kubernetes.io/pod-name,\
        authentication.kubernetes.io/pod-uid,authentication.kubernetes.io/node-name,\
        authentication.kubernetes.io/node-uid")]
    pub impersonate_extras: Vec<String>,

    /// The bundle with the CA whose key verifies Tigera JWTs. They are off unless this is set.
    #[arg(long, env = "SERVAL_TIGERA_ISSUER_CA_BUNDLE_PATH", value_name = "FILE")]
    pub tigera_issuer_ca_bundle_path: Option<PathBuf>,

    /// That CA's CN.
    #[arg(long, env = "SERVAL_TIGERA_ISSUER_CN", value_name = "CN", default_value = "tigera-operator-signer")]
    pub tigera_issuer_cn: String,

    /// The `iss` of a Tigera JWT.
    #[arg(long, env = "SERVAL_TIGERA_JWT_ISSUER", value_name = "TEXT", default_value = "tigera-operator-signer")]
    pub tigera_jwt_issuer: String,

    /// The `aud` of a Tigera JWT.
    #[arg(long, env = "SERVAL_TIGERA_JWT_AUDIENCE", value_name = "TEXT", default_value = "serval")]
    pub tigera_jwt_audience: String,
}

#[derive(Debug, Clone, Args)]
#[command(next_help_heading = "Logs")]
pub struct IngestionSettings {
    /// fluent-bit's HTTP input, or any HTTP receiver. The log routes answer 503 unless this is set.
    #[arg(long, env = "SERVAL_INGESTION_ENDPOINT", value_name = "URL", value_parser = http_url)]
    pub ingestion_endpoint: Option<Uri>,

    /// The CAs that sign the receiver's certificate. By default the system's.
    #[arg(long, env = "SERVAL_INGESTION_CA_BUNDLE_PATH", value_name = "FILE")]
    pub ingestion_ca_bundle_path: Option<PathBuf>,

    /// The certificate that the gateway presents to the receiver.
    #[arg(
        long,
        env = "SERVAL_INGESTION_CLIENT_CERT_PATH",
        value_name = "FILE",
        requires = "ingestion_client_key_path"
    )]
    pub ingestion_client_cert_path: Option<PathBuf>,

    /// That certificate's key.
    #[arg(
        long,
        env = "SERVAL_INGESTION_CLIENT_KEY_PATH",
        value_name = "FILE",
        requires = "ingestion_client_cert_path"
    )]
    pub ingestion_client_key_path: Option<PathBuf>,
}

#[derive(Debug, Clone, Args)]
#[command(next_help_heading = "Limits")]
pub struct LimitSettings {
    /// Client connections. By default one for each 16 KiB of the memory budget. At most what the descriptor limit
    /// leaves room for.
    #[arg(long, env = "SERVAL_MAX_CONNECTIONS", value_name = "N")]
    pub max_connections: Option<NonZeroUsize>,

    /// The memory that the replica plans with, at least 32 MiB. By default the cgroup's limit, or else the machine's
    /// memory.
    #[arg(long, env = "SERVAL_MEMORY_BUDGET_BYTES", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u64).range(32 << 20..1 << 60))]
    pub memory_budget_bytes: Option<u64>,

    /// Connections that have shown no valid credential yet.
    #[arg(long, env = "SERVAL_MAX_UNAUTHENTICATED", value_name = "N", default_value = "1024")]
    pub max_unauthenticated: NonZeroU32,

    /// API and log requests in flight for one identity, watches included.
    #[arg(long, env = "SERVAL_MAX_REQUESTS_PER_IDENTITY", value_name = "N", default_value = "4096")]
    pub max_requests_per_identity: NonZeroUsize,

    /// The largest body of an API request. The API server's own limit is 3 MiB.
    #[arg(long, env = "SERVAL_MAX_API_BODY_BYTES", value_name = "N", default_value_t = 4 << 20)]
    pub max_api_body_bytes: u64,

    /// The largest batch of logs, as it is sent. fluent-bit's input takes 100 MB.
    #[arg(long, env = "SERVAL_MAX_LOG_BODY_BYTES", value_name = "N", default_value_t = 100_000_000)]
    pub max_log_body_bytes: u64,

    /// The time for a TLS handshake, for a request's headers, and for a stream's hello.
    #[arg(long, env = "SERVAL_HEADER_TIMEOUT", value_name = "TIME", default_value = "10s", value_parser = duration)]
    pub header_timeout: Duration,

    /// How long a request's body may pause.
    #[arg(long, env = "SERVAL_BODY_TIMEOUT", value_name = "TIME", default_value = "30s", value_parser = duration)]
    pub body_timeout: Duration,

    /// The time between pings on a stream. At most 15s, or agents would take a sound gateway for stale.
    #[arg(long, env = "SERVAL_PING_INTERVAL", value_name = "TIME", default_value = "10s", value_parser = duration)]
    pub ping_interval: Duration,

    /// How long a stream's client may neither answer a ping nor read its backlog.
    #[arg(long, env = "SERVAL_PONG_TIMEOUT", value_name = "TIME", default_value = "50s", value_parser = duration)]
    pub pong_timeout: Duration,

    /// The longest that closing every stream takes after SIGTERM. Keep it under the pod's grace period.
    #[arg(long, env = "SERVAL_DRAIN_TIMEOUT", value_name = "TIME", default_value = "280s", value_parser = duration)]
    pub drain_timeout: Duration,
}

fn range(text: &str) -> Result<IpNet, &'static str> {
    let range = text.trim().parse().ok().or_else(|| Some(text.trim().parse::<IpAddr>().ok()?.into()));
    range.ok_or("expected an IP address, or a range such as 10.0.0.0/24")
}

fn host_and_port(text: &str) -> Result<(String, u16), &'static str> {
    let authority = text.trim().parse::<Authority>().ok().filter(|authority| !authority.host().is_empty());
    let address = authority.and_then(|authority| Some((authority.host().to_owned(), authority.port_u16()?)));
    address.ok_or("it must be host:port, with no scheme")
}

fn host_name(text: &str) -> Result<String, &'static str> {
    let name = text.trim();
    let valid = !name.is_empty() && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'));
    valid.then(|| name.to_owned()).ok_or("it must be the name of a host, in lower case")
}

fn namespace(text: &str) -> Result<String, &'static str> {
    let valid = !text.is_empty() && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    valid.then(|| text.to_owned()).ok_or("it must be the name of a namespace")
}

fn http_url(text: &str) -> Result<Uri, &'static str> {
    let url = text.trim().parse::<Uri>().ok().filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
    let plain = |url: &Uri| url.authority().is_some_and(|host| !host.as_str().contains('@')) && url.query().is_none();
    url.filter(plain).ok_or("it must be http[s]://host[:port][/path]")
}
