//! The certificates that we trust, and the check of a chain against them.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustls::pki_types::{CertificateDer, TrustAnchor, UnixTime};
use serval_files::Files;
use webpki::{EndEntityCert, KeyUsage};
use x509_parser::prelude::{X509Certificate, X509Version};

use crate::{PROVIDER, blocks};

const UNTRUSTED: &str = "no CA in the bundle signed it";

#[derive(Debug, Clone, Copy)]
pub(crate) enum Role {
    Client,
    Server,
}

/// As in Go, a certificate that is not a CA vouches for itself alone. webpki would let it sign others.
#[derive(Debug, Clone)]
pub struct Bundle {
    certificates: Vec<CertificateDer<'static>>,
    anchors: Vec<TrustAnchor<'static>>,
}

impl Bundle {
    /// `setting` names the file in errors.
    pub fn load(files: &mut Files, setting: &'static str, path: &Path) -> Result<Self> {
        files.parse(path, Self::from_pem).context(setting)
    }

    pub fn from_pem(text: &str) -> Result<Self> {
        blocks::certificates(text).map(Self::new)
    }

    /// The operating system's CAs.
    pub fn system() -> Result<Self> {
        let certificates = rustls_native_certs::load_native_certs().certs;
        ensure!(!certificates.is_empty(), "no CA is given, and the system has none");
        Ok(Self::new(certificates))
    }

    /// The CAs that can vouch for a server.
    pub fn authorities(&self) -> impl Iterator<Item = &CertificateDer<'static>> {
        self.certificates.iter().filter(|der| blocks::parse(der).is_some_and(|parsed| may_sign(&parsed)))
    }

    fn new(certificates: Vec<CertificateDer<'static>>) -> Self {
        let anchors = certificates
            .iter()
            .filter(|certificate| blocks::parse(certificate).is_some_and(|parsed| may_sign(&parsed)))
            .filter_map(|certificate| Some(webpki::anchor_from_trusted_cert(certificate).ok()?.to_owned()))
            .collect();
        Self { certificates, anchors }
    }

    /// Checks dates, purpose and signatures, and says what is wrong.
    pub(crate) fn verify(
        &self,
        (der, leaf): (&CertificateDer<'_>, &X509Certificate<'_>),
        intermediates: &[CertificateDer<'_>],
        role: Role,
        now: UnixTime,
    ) -> Result<(), String> {
        let seconds = i64::try_from(now.as_secs()).unwrap_or(i64::MAX);
        let fault = if seconds < leaf.validity().not_before.timestamp() {
            "it is not valid yet"
        } else if seconds > leaf.validity().not_after.timestamp() {
            "it has expired"
        } else if !allows(leaf, role) {
            "its extended key usage does not allow this side of a connection"
        } else if self.certificates.iter().any(|trusted| trusted == der) {
            return Ok(());
        } else if leaf.version() != X509Version::V1 {
            return self.verify_path(der, intermediates, role, now);
        } else if self.signed_directly(leaf) {
            // webpki refuses X.509 v1 outright. Such a leaf has no extensions, so its signature is all there is.
            return Ok(());
        } else {
            UNTRUSTED
        };
        Err(fault.to_owned())
    }

    fn verify_path(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        role: Role,
        now: UnixTime,
    ) -> Result<(), String> {
        let usage = match role {
            Role::Client => KeyUsage::client_auth(),
            Role::Server => KeyUsage::server_auth(),
        };
        let algorithms = PROVIDER.signature_verification_algorithms.all;
        let verified = EndEntityCert::try_from(leaf).and_then(|leaf| {
            leaf.verify_for_usage(algorithms, &self.anchors, intermediates, now, usage, None, None).map(drop)
        });
        verified.map_err(|error| match error {
            webpki::Error::UnknownIssuer | webpki::Error::InvalidSignatureForPublicKey => UNTRUSTED.to_owned(),
            error => format!("its chain is not valid: {error}"),
        })
    }

    fn signed_directly(&self, leaf: &X509Certificate<'_>) -> bool {
        let weak = leaf.signature_algorithm.algorithm == x509_parser::oid_registry::OID_PKCS1_SHA1WITHRSA
            || leaf.signature_algorithm.algorithm == x509_parser::oid_registry::OID_SHA1_WITH_RSA;
        !weak
            && self.certificates.iter().filter_map(blocks::parse).any(|ca| {
                may_sign(&ca)
                    && ca.subject().as_raw() == leaf.issuer().as_raw()
                    && leaf.verify_signature(Some(ca.public_key())).is_ok()
            })
    }
}

/// A v1 root cannot say that it is a CA, but a v1 leaf gives itself away by having another issuer.
fn may_sign(certificate: &X509Certificate<'_>) -> bool {
    certificate.is_ca()
        || certificate.version() == X509Version::V1 && certificate.subject().as_raw() == certificate.issuer().as_raw()
}

fn allows(leaf: &X509Certificate<'_>, role: Role) -> bool {
    leaf.extended_key_usage().is_ok_and(|usage| {
        usage.is_none_or(|usage| match role {
            Role::Client => usage.value.any || usage.value.client_auth,
            Role::Server => usage.value.any || usage.value.server_auth,
        })
    })
}
