//! The cryptography behind every connection.

use std::sync::{Arc, LazyLock};

use rustls::{CipherSuite, crypto::CryptoProvider};

pub(crate) static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    let mut provider = rustls::crypto::aws_lc_rs::default_provider();
    // As in Go. Processors have instructions for its SHA-256, and none for the SHA-384 that goes with AES-256.
    provider.cipher_suites.sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
    provider.into()
});
