//! What `servalctl` hands to a host, and the names that both ends agree on.

#![forbid(unsafe_code)]

mod claim;
mod denied_connections;
mod directions;
mod endpoint_labels;
mod envelope;
mod flow_logging;
mod join_string;

pub use claim::{Claim, ClaimAnswer, ClaimKey, ClaimRefusal, RefusalReason, Sealer};
pub use denied_connections::DeniedConnections;
pub use directions::{Directions, Trust};
pub use endpoint_labels::{
    FLOATING_LABEL_PREFIX, FORWARDING_CLOSED, FORWARDING_LABEL, FORWARDING_OPEN, floating_label,
};
pub use envelope::{Envelope, EnvelopeContents, LegacyTypha};
pub use flow_logging::{FlowLogging, LoggedFlows};
pub use join_string::{GroupString, JoinString};

/// Where every host's identity lives.
pub const HOSTS_NAMESPACE: &str = "serval-hosts";
/// The account there that hosts may share.
pub const SHARED_ACCOUNT: &str = "tigera-noncluster-host";

/// On a host's account, once it has had a second credential: the name of the newest one's Secret. The gateway cannot see
/// the older Secrets go, so it takes no proof for their tokens.
pub const CREDENTIAL_ANNOTATION: &str = "serval/credential";

/// The account in `serval-system` whose token asks replicas about policy. `servalctl wait` writes a label on it, to mark
/// a place in Typha's stream.
pub const INSPECTOR_ACCOUNT: &str = "serval-inspector";

/// The account's name, if `user` is an account of [`HOSTS_NAMESPACE`].
pub fn host_account(user: &str) -> Option<&str> {
    user.strip_prefix("system:serviceaccount:")?.strip_prefix(HOSTS_NAMESPACE)?.strip_prefix(':')
}

/// Labels that start so are on the beacon's ServiceAccount, which reaches every host. Each tells one host's agents that
/// more than one machine uses its credential.
pub const CLONE_LABEL_PREFIX: &str = "serval/cloned-";

/// That label for one host. It holds a hash, so that it tells other hosts no name.
pub fn clone_label(host: &str) -> String {
    format!("{CLONE_LABEL_PREFIX}{}", short_hash(host.as_bytes()))
}

/// Labels that start so are on the beacon's ServiceAccount too. Each names an object that is in the API, and whose
/// latest version Typha has discarded as invalid.
pub const DISCARDED_LABEL_PREFIX: &str = "serval/discarded-";

/// That label for one object, by its kind and its `name` or `namespace/name`. Calico 3.30 can spell a policy's name with
/// the default tier in front or without, so that does not count.
pub fn discarded_label(kind: &str, name: &str) -> String {
    let (namespace, own) = name.split_once('/').unwrap_or(("", name));
    let own = serval_calico::key::without_default_tier(own);
    format!("{DISCARDED_LABEL_PREFIX}{}", short_hash(format!("{kind}/{namespace}/{own}").as_bytes()))
}

/// A host's name as a label's value. One over 63 characters is cut, and ends with `_` and a hash of the whole.
pub fn host_as_label(host: &str) -> String {
    match host.len() {
        ..=63 => host.to_owned(),
        _ => format!("{}_{}", &host[..host.floor_char_boundary(46)], short_hash(host.as_bytes())),
    }
}

/// The first 16 hex digits of the SHA-256.
fn short_hash(bytes: &[u8]) -> String {
    hex::encode(&aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes).as_ref()[..8])
}

/// How a host asks for its certificate in legacy mode. The names are upstream's.
pub mod certificate {
    pub const SIGNER: &str = "tigera.io/operator-signer";
    /// A request's name is this and the host's. Ours may go on with a colon and anything else.
    pub const REQUEST_PREFIX: &str = "node-certs-noncluster-host:";
    pub const CLIENT_NAME: &str = "typha-client-noncluster-host";
    pub const SERVER_NAME: &str = "typha-server-noncluster-host";
    pub const OPERATOR_LABEL: &str = "operator.tigera.io/csr";
    pub const HOST_LABEL: &str = "nonclusterhost.tigera.io/hostname";
}
