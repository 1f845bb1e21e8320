//! Certificates as Calico uses them: loading, and checking a peer by name, CN or URI SAN.

#![forbid(unsafe_code)]

mod blocks;
mod bundle;
mod keypair;
mod peer;
mod provider;
mod verifier;

use std::sync::Arc;

pub use blocks::certificates;
pub use bundle::Bundle;
pub use keypair::KeyPair;
pub use peer::PeerName;
use provider::PROVIDER;
use rustls::{ClientConfig, ServerConfig, client::Resumption, server::NoServerSessionStorage};
pub use verifier::{Verifier, explain};

const VERSIONS: &str = "aws-lc-rs supports TLS 1.2 and 1.3";

/// Presents `keys`, and requires a client certificate if there is a `verifier`.
pub fn server_config(keys: &KeyPair, verifier: Option<Verifier>) -> ServerConfig {
    let builder = ServerConfig::builder_with_provider(PROVIDER.clone());
    let builder = builder.with_safe_default_protocol_versions().expect(VERSIONS);
    let builder = match verifier {
        Some(verifier) => builder.with_client_cert_verifier(Arc::new(verifier)),
        None => builder.with_no_client_auth(),
    };
    let mut config = builder.with_cert_resolver(keys.resolver());
    // A resumed session would skip the check of a client certificate that has since expired or lost its CA.
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    config
}

/// Checks the server with `verifier`, and presents `keys` if there are any.
pub fn client_config(verifier: Verifier, keys: Option<&KeyPair>) -> ClientConfig {
    let builder = ClientConfig::builder_with_provider(PROVIDER.clone());
    let builder = builder.with_safe_default_protocol_versions().expect(VERSIONS);
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    match keys {
        Some(keys) => {
            let mut config = builder.with_client_cert_resolver(keys.resolver());
            // fluent-bit hands out tickets, and then fails every handshake that resumes one with a client certificate.
            config.resumption = Resumption::disabled();
            config
        }
        None => builder.with_no_client_auth(),
    }
}
