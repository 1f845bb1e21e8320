//! Names and ports that clusters store and users' scripts rely on. None of them may change.

/// The only NonClusterHost.
pub const RESOURCE: &str = "tigera-secure";
pub const TIGERA_STATUS: &str = "non-cluster-hosts";

/// The controller's Deployment, ServiceAccount, roles, Lease and field manager.
pub const CONTROLLER: &str = "serval-controller";
pub const SYSTEM_NAMESPACE: &str = "serval-system";
pub const CA_SECRET: &str = "serval-ca";
/// The Secret beside it that records a change of the CA.
pub const CA_ROTATION: &str = "serval-ca-rotation";
/// The ServiceAccount, in our namespace, that carries the beacon as a label. It has no rights.
pub const BEACON: &str = "serval-beacon";
/// The ConfigMap, in our namespace, in which the controller notes which break-glasses have their Events.
pub const BREAK_GLASS_EVENTS: &str = "serval-break-glass";
pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";

/// The field manager of what `servalctl` makes.
pub const CLI: &str = "servalctl";
/// The account, in our namespace, whose token asks replicas for their hosts.
pub const VIEWER: &str = "serval-viewer";
/// The account there whose token also asks them about policy.
pub const INSPECTOR: &str = serval_enrollment::INSPECTOR_ACCOUNT;
/// The account there whose token asks them for hosts' flows, and nothing else.
pub const FLOW_READER: &str = "serval-flow-reader";

pub use serval_enrollment::{HOSTS_NAMESPACE, host_account};
/// The account that hosts may share, and the roles of every host.
pub const HOST_IDENTITY: &str = serval_enrollment::SHARED_ACCOUNT;
pub const HOST_SELECTOR: (&str, &str) = serval_calico::api::NON_CLUSTER_HOST_LABEL;
/// On what `enroll` makes: whose it is, and what it is to that host.
pub const HOST_LABEL: &str = "serval/host";
pub const ROLE_LABEL: &str = "serval/role";
/// On the ConfigMap that stands until a machine has joined with a host's newest credential: the host.
pub const AWAITED_LABEL: &str = "serval/awaits";
/// On a join's envelope and a group's ServiceAccount: the endpoint and the CAs in the string that was last printed.
pub const LEADS_TO: &str = "serval/leads-to";
/// On a join's envelope.
pub const EXPIRES: &str = "serval/expires";
/// The group and resource that a host must be able to create for the signer to serve it.
pub const CERTIFICATE_RIGHT: (&str, &str) = ("certificates.tigera.io", "certificatesigningrequests/common-name");

/// Where each group's ServiceAccount and the token of its string live. These have none of a host's rights.
pub const GROUPS_NAMESPACE: &str = "serval-groups";
/// On the ServiceAccount and the HostEndpoint of a host that joined through a group, and on the group's token.
pub const GROUP_LABEL: &str = "serval/group";
/// On such a host's ServiceAccount and first credential: the claim that made it.
pub const CLAIM_ANNOTATION: &str = "serval/claim";

/// The gateway's Deployment, Service, ServiceAccount, roles, disruption budget and route.
pub const GATEWAY: &str = "serval";
pub const SERVING_SECRET: &str = "serval-key-pair";
pub const TYPHA_CLIENT_SECRET: &str = "serval-typha-client-certs";
/// What replicas derive their TLS ticket keys from, so that a host resumes its session on any of them.
pub const TICKET_SECRET: &str = "serval-ticket-secret";
/// The headless Service by which replicas find each other.
pub const PEERS: &str = "serval-peers";
pub const CA_BUNDLE: &str = "serval-ca-bundle";
/// The key under which a ConfigMap holds certificates to trust. In ours, it is Serval's own CA.
pub const CA_KEY: &str = "ca.crt";
/// The key in our ConfigMap for the certificates that vouch for Typha.
pub const TYPHA_CA_KEY: &str = "typha-ca.crt";

/// Legacy mode's Deployment and Service.
pub const LEGACY: &str = "calico-typha-noncluster-host";
pub const LEGACY_SERVER_SECRET: &str = "serval-typha-server-certs";

/// Policy names, each without its `<tier>.` prefix.
pub const GATEWAY_POLICY: &str = "serval";
pub const FLUENT_BIT_POLICY: &str = "serval-fluent-bit";
pub const LEGACY_POLICY: &str = "typha-noncluster-host-access";
pub const POLICIES: [&str; 3] = [GATEWAY_POLICY, FLUENT_BIT_POLICY, LEGACY_POLICY];
/// In order of preference.
pub const TIERS: [&str; 2] = ["calico-system", "default"];

pub const TYPHA: &str = "calico-typha";
pub const OPERATOR_CA_SECRET: &str = "tigera-ca-private";
pub const API_ENDPOINT_CONFIG_MAP: &str = "kubernetes-services-endpoint";

pub const SERVICE_PORT: u16 = 443;
pub const GATEWAY_PORT: u16 = 8449;
pub const HEALTH_PORT: u16 = 8080;
pub const TYPHA_PORT: u16 = 5473;
pub const TYPHA_HEALTH_PORT: u16 = 9098;
pub const FLUENT_BIT_PORT: u16 = 9880;
