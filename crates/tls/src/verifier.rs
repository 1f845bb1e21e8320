//! The check of a peer's certificate, for both sides of a connection.

use std::{io, sync::Arc};

use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::verify_tls13_signature_with_raw_key,
    pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime},
    server::danger::{ClientCertVerified, ClientCertVerifier},
};
use webpki::{EndEntityCert, RawPublicKeyEntity};

use crate::{Bundle, PROVIDER, PeerName, blocks, bundle::Role, peer::describe};

#[derive(Debug, Clone)]
pub struct Verifier(Check);

#[derive(Debug, Clone)]
enum Check {
    Peer(Bundle, PeerName),
    HostName(Bundle),
    Nothing,
}

impl Verifier {
    /// Calico's check: the chain, then a CN or URI SAN, never a host name.
    pub fn peer(bundle: Bundle, peer: PeerName) -> Self {
        Self(Check::Peer(bundle, peer))
    }

    /// The check of HTTPS: the chain, then the name that was dialled. It admits no client.
    pub fn host_name(bundle: Bundle) -> Self {
        Self(Check::HostName(bundle))
    }

    /// Accepts any server, as a kubeconfig can ask. It admits no client.
    pub fn insecure() -> Self {
        Self(Check::Nothing)
    }

    /// `host` is `None` when the peer is a client.
    fn verify(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: Option<&ServerName<'_>>,
        now: UnixTime,
    ) -> Result<(), Error> {
        let leaf = blocks::parse(der).ok_or(CertificateError::BadEncoding)?;
        let (bundle, named, expected) = match (&self.0, host) {
            (Check::Peer(bundle, peer), _) => (bundle, peer.matches(&leaf), peer.to_string()),
            (Check::HostName(bundle), Some(host)) => {
                let named = EndEntityCert::try_from(der).and_then(|leaf| leaf.verify_is_valid_for_subject_name(host));
                (bundle, named.is_ok(), format!("the SAN {:?}", host.to_str()))
            }
            (Check::Nothing, Some(_)) => return Ok(()),
            (_, None) => return Err(CertificateError::ApplicationVerificationFailure.into()),
        };
        let role = if host.is_some() { Role::Server } else { Role::Client };
        let fault = match bundle.verify((der, &leaf), intermediates, role, now) {
            Ok(()) if named => return Ok(()),
            Ok(()) => "it names someone else".to_owned(),
            Err(fault) => fault,
        };
        let message =
            format!("the peer's certificate is refused: {fault}; expected {expected}, got {}", describe(&leaf));
        Err(CertificateError::Other(OtherError(Arc::new(io::Error::other(message)))).into())
    }
}

/// Unwraps a [`Verifier`]'s refusal, which rustls would print in debug form.
pub fn explain(error: io::Error) -> io::Error {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(Error::InvalidCertificate(CertificateError::Other(refusal))) => {
            io::Error::new(error.kind(), refusal.to_string())
        }
        _ => error,
    }
}

/// Handshake signatures are checked against the bare key, because webpki cannot read one out of X.509 v1.
fn public_key<'a>(certificate: &'a CertificateDer<'_>) -> Result<SubjectPublicKeyInfoDer<'a>, Error> {
    Ok(blocks::parse(certificate).ok_or(CertificateError::BadEncoding)?.tbs_certificate.subject_pki.raw.into())
}

fn verify_tls12(
    message: &[u8],
    key: &SubjectPublicKeyInfoDer<'_>,
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let key = RawPublicKeyEntity::try_from(key).map_err(|_| CertificateError::BadEncoding)?;
    let valid = (PROVIDER.signature_verification_algorithms.mapping.iter())
        .filter(|(scheme, _)| *scheme == signed.scheme)
        .flat_map(|(_, algorithms)| *algorithms)
        .any(|algorithm| key.verify_signature(*algorithm, message, signed.signature()).is_ok());
    if valid { Ok(HandshakeSignatureValid::assertion()) } else { Err(CertificateError::BadSignature.into()) }
}

/// The methods that rustls's two verifier traits have in common.
macro_rules! signature_methods {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls12(message, &public_key(certificate)?, signed)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = &PROVIDER.signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(message, &public_key(certificate)?, signed, algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            PROVIDER.signature_verification_algorithms.supported_schemes()
        }
    };
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.verify(leaf, intermediates, Some(host), now).map(|()| ServerCertVerified::assertion())
    }

    signature_methods!();
}

impl ClientCertVerifier for Verifier {
    /// With no hint, a Go client presents its certificate whoever signed it, and the refusal can say what it was.
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.verify(leaf, intermediates, None, now).map(|()| ClientCertVerified::assertion())
    }

    signature_methods!();
}
