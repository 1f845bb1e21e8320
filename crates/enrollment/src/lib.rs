//! What `servalctl` hands to a host, and the names that both ends agree on.

#![forbid(unsafe_code)]

mod envelope;
mod join_string;

pub use envelope::{Contents, Envelope, LegacyTypha};
pub use join_string::JoinString;

/// Where every host's identity lives.
pub const HOSTS_NAMESPACE: &str = "serval-hosts";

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

/// Text from another machine, made safe for a terminal or a log: whatever is not printable is escaped.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if "\"'\\".contains(c) { c.to_string() } else { c.escape_debug().to_string() }).collect()
}

#[test]
fn control_characters_and_direction_marks_are_escaped() {
    assert_eq!(printable("é \"a\"\x1b[2J\r\n\u{9b}\u{202e}"), r#"é "a"\u{1b}[2J\r\n\u{9b}\u{202e}"#);
}
