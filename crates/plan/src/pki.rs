//! Reading certificates, and issuing them.

use std::net::IpAddr;

use anyhow::{Context, Result, anyhow, ensure};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, PublicKeyData, SanType,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use serval_enrollment::{JoinString, Trust};
use serval_k8s::object::secret_text;
use time::{Duration, OffsetDateTime};
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

use crate::names;

/// Hosts pin the CA and may be off for any time, so it must not run out.
const CA_LIFETIME: Duration = Duration::days(36_500);
const LEAF_LIFETIME: Duration = Duration::days(365);
/// Long enough for someone to notice that renewal is failing.
const RENEW_WITH: Duration = Duration::days(30);
/// A host whose clock is behind must still accept a new certificate.
const BACKDATE: Duration = Duration::days(1);

/// Who a certificate is for.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct CertificateSubject {
    pub common_name: Option<String>,
    /// DNS names and IP addresses.
    pub hosts: Vec<String>,
    pub uris: Vec<String>,
}

impl CertificateSubject {
    pub fn covers(&self, host: &str) -> bool {
        let wildcard = host.split_once('.').map(|(_, parent)| format!("*.{parent}"));
        self.hosts.iter().any(|name| name == host || Some(name) == wildcard.as_ref())
    }
}

/// At least one well-formed certificate.
pub struct Certificates(Vec<CertificateDer<'static>>);

impl Certificates {
    pub fn parse(pem: &str) -> Result<Self> {
        let all: Vec<_> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>()?;
        ensure!(!all.is_empty(), "it holds no PEM certificate");
        for der in &all {
            X509Certificate::from_der(der).context("a certificate is malformed")?;
        }
        Ok(Self(all))
    }

    fn each(&self) -> impl Iterator<Item = X509Certificate<'_>> {
        self.0.iter().map(|der| X509Certificate::from_der(der).expect("checked by parse").1)
    }

    fn leaf(&self) -> X509Certificate<'_> {
        self.each().next().expect("checked by parse")
    }

    pub fn identity(&self) -> CertificateSubject {
        let leaf = self.leaf();
        let common_name = leaf.subject().iter_common_name().next().and_then(|name| name.as_str().ok());
        let mut identity =
            CertificateSubject { common_name: common_name.map(str::to_owned), ..CertificateSubject::default() };
        for name in leaf.subject_alternative_name().ok().flatten().iter().flat_map(|names| &names.value.general_names) {
            match *name {
                GeneralName::DNSName(name) => identity.hosts.push(name.to_ascii_lowercase()),
                GeneralName::URI(uri) => identity.uris.push(uri.to_owned()),
                GeneralName::IPAddress(bytes) => {
                    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
                    let ip = v4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from));
                    identity.hosts.extend(ip.map(|ip| ip.to_string()));
                }
                _ => {}
            }
        }
        identity
    }

    /// Whether this bundle holds one of `chain`, or the issuer of one. It picks among candidates; TLS does the rest.
    pub fn vouch_for(&self, chain: &Self) -> bool {
        chain.each().any(|link| self.each().any(|anchor| anchor == link || signed(&anchor, &link)))
    }

    /// A public CA's root is never sent along, so such a chain is a private one.
    pub fn ends_in_a_root(&self) -> bool {
        self.each().last().is_some_and(|top| signed(&top, &top))
    }

    pub fn as_trust(&self) -> Trust {
        Trust(self.0.iter().map(|der| der.to_vec()).collect())
    }

    fn expiry(&self) -> OffsetDateTime {
        self.leaf().validity().not_after.to_datetime()
    }
}

fn signed(issuer: &X509Certificate, subject: &X509Certificate) -> bool {
    subject.issuer() == issuer.subject() && subject.verify_signature(Some(issuer.public_key())).is_ok()
}

/// A certificate that has not expired, with its key.
pub struct Keypair {
    pub chain: Certificates,
    pub chain_pem: String,
    key_pem: String,
}

impl Keypair {
    pub fn from_secret(secret: &Secret, now: OffsetDateTime) -> Result<Self> {
        // The second spellings are those that the operator once asked of users.
        let field = |keys: [&str; 2]| {
            keys.iter().find_map(|key| secret_text(secret, key)).ok_or_else(|| anyhow!("it has no {}", keys[0]))
        };
        let pair = Self::new(field(["tls.crt", "cert.crt"])?, field(["tls.key", "key.key"])?)?;
        ensure!(pair.chain.expiry() > now, "its certificate expired on {}", pair.chain.expiry().date());
        Ok(pair)
    }

    fn new(chain_pem: String, key_pem: String) -> Result<Self> {
        let pair = Self { chain: Certificates::parse(&chain_pem)?, chain_pem, key_pem };
        let matches = pair.key()?.der_bytes() == pair.chain.leaf().public_key().subject_public_key.as_ref();
        ensure!(matches, "its key does not belong to its certificate");
        Ok(pair)
    }

    fn key(&self) -> Result<rcgen::KeyPair> {
        let der = PrivateKeyDer::from_pem_slice(self.key_pem.as_bytes()).context("it holds no PEM private key")?;
        rcgen::KeyPair::try_from(&der).context("its key is of an unsupported type")
    }

    /// The body of a Secret that holds this pair.
    pub fn to_secret(&self) -> Secret {
        let files = [("tls.crt", &self.chain_pem), ("tls.key", &self.key_pem)];
        let data = files.map(|(name, pem)| (name.to_owned(), ByteString(pem.clone().into_bytes())));
        Secret { type_: Some("kubernetes.io/tls".into()), data: Some(data.into()), ..Secret::default() }
    }

    pub fn new_ca(now: OffsetDateTime) -> Result<Self> {
        let key = rcgen::KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        Self::new(ca_params(now).self_signed(&key)?.pem(), key.serialize_pem())
    }

    /// Signs a CA from [`Self::new_ca`], so that whoever trusts only this one accepts what that one issues.
    pub fn vouch_for_successor(&self, successor: &Self, now: OffsetDateTime) -> Result<String> {
        let mut params = ca_params(now);
        params.serial_number = Some(rand::random::<[u8; 16]>().to_vec().into());
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(&successor.key()?, &Issuer::from_ca_cert_der(&self.chain.0[0], self.key()?)?)?.pem())
    }

    /// The same pair, with further certificates at the end of its chain.
    pub fn followed_by(&self, pem: &str) -> Result<Self> {
        Self::new(self.chain_pem.clone() + pem, self.key_pem.clone())
    }

    pub fn is_ca(&self) -> bool {
        self.chain.leaf().is_ca()
    }

    /// Issues a P-256 keypair for both ends of TLS.
    pub fn issue(&self, identity: &CertificateSubject, now: OffsetDateTime) -> Result<Self> {
        let mut params = params(identity.common_name.as_deref(), now, LEAF_LIFETIME);
        params.subject_alt_names = CertificateParams::new(identity.hosts.clone())?.subject_alt_names;
        for uri in &identity.uris {
            params.subject_alt_names.push(SanType::URI(uri.as_str().try_into()?));
        }
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let key = rcgen::KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let pair = Self::new(self.sign_leaf(params, &key)?, key.serialize_pem())?;
        // Otherwise the pair would be judged unfit, and issued again, for ever.
        ensure!(self.still_backs(&pair, identity, now), "what it signs does not verify against its certificate");
        Ok(pair)
    }

    /// Signs the request's key and CN, for clients alone, and nothing else that it asks for. Returns the chain.
    pub fn sign_client(&self, request: &CertificateRequest, now: OffsetDateTime, lifetime: Duration) -> Result<String> {
        let mut params = params(request.common_name(), now, lifetime);
        // Only Typha judges it, by the cluster's own time.
        params.not_before = now - Duration::minutes(5);
        // The default follows from the key, which a host keeps.
        params.serial_number = Some(rand::random::<[u8; 16]>().to_vec().into());
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        self.sign_leaf(params, &request.0.public_key)
    }

    /// The CA's own chain follows the certificate, in case it is an intermediate.
    fn sign_leaf(&self, mut params: CertificateParams, key: &impl PublicKeyData) -> Result<String> {
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.use_authority_key_identifier_extension = true;
        let issuer = Issuer::from_ca_cert_der(&self.chain.0[0], self.key()?)?;
        Ok(params.signed_by(key, &issuer)?.pem() + &self.chain_pem)
    }

    /// Whether `pair` is this CA's, for exactly `identity`, and not yet due for renewal.
    pub fn still_backs(&self, pair: &Self, identity: &CertificateSubject, now: OffsetDateTime) -> bool {
        signed(&self.chain.leaf(), &pair.chain.leaf())
            && pair.chain.identity() == *identity
            && pair.chain.expiry() - now > RENEW_WITH
    }
}

/// What hosts pin for a serving Secret of the user's own: its `ca.crt`, if that vouches for its certificate.
pub fn pins_of(secret: &Secret, pair: &Keypair) -> Option<Trust> {
    let bundle = Certificates::parse(&secret_text(secret, names::CA_KEY)?).ok()?;
    (bundle.0.len() <= JoinString::MAX_AUTHORITIES && bundle.vouch_for(&pair.chain)).then(|| bundle.as_trust())
}

/// A request whose sender holds its key.
pub struct CertificateRequest(rcgen::CertificateSigningRequestParams);

impl CertificateRequest {
    pub fn parse(pem: &str) -> Result<Self> {
        rcgen::CertificateSigningRequestParams::from_pem(pem).map(Self).context("its request cannot be read")
    }

    pub fn common_name(&self) -> Option<&str> {
        match self.0.params.distinguished_name.get(&DnType::CommonName)? {
            rcgen::DnValue::Utf8String(name) => Some(name),
            rcgen::DnValue::PrintableString(name) => Some(name.as_str()),
            _ => None,
        }
    }

    pub fn has_address(&self) -> bool {
        self.0.params.subject_alt_names.iter().any(|name| matches!(name, SanType::IpAddress(_)))
    }
}

fn ca_params(now: OffsetDateTime) -> CertificateParams {
    let mut params = params(Some("serval-ca"), now, CA_LIFETIME);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

fn params(common_name: Option<&str>, now: OffsetDateTime, lifetime: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    match common_name {
        Some(name) => params.distinguished_name.push(DnType::CommonName, name),
        // An empty subject would need a critical SAN extension.
        None => params.distinguished_name.push(DnType::OrganizationName, "serval"),
    }
    (params.not_before, params.not_after) = (now - BACKDATE, now + lifetime);
    params
}

#[cfg(test)]
mod tests {
    use super::*;

    fn identity() -> CertificateSubject {
        let hosts = ["a.example", "192.0.2.1", "2001:db8::1"].map(String::from).to_vec();
        CertificateSubject { common_name: Some("a".into()), hosts, uris: vec!["spiffe://example/a".into()] }
    }

    #[test]
    fn a_pair_is_kept_until_thirty_days_are_left() {
        let now = OffsetDateTime::now_utc();
        let ca = Keypair::new_ca(now).unwrap();
        let pair = ca.issue(&identity(), now).unwrap();
        assert!(ca.still_backs(&pair, &identity(), now + Duration::days(334)));
        assert!(!ca.still_backs(&pair, &identity(), now + Duration::days(336)));
        assert!(!ca.still_backs(&pair, &CertificateSubject { hosts: vec![], ..identity() }, now));
        assert!(!Keypair::new_ca(now).unwrap().still_backs(&pair, &identity(), now));
    }

    #[test]
    fn new_keys_are_p256() {
        let now = OffsetDateTime::now_utc();
        let ca = Keypair::new_ca(now).unwrap();
        for pair in [&ca.issue(&identity(), now).unwrap(), &ca] {
            assert!(pair.key().unwrap().is_compatible(&PKCS_ECDSA_P256_SHA256));
        }
    }

    #[test]
    fn an_unusable_secret_says_why() {
        let now = OffsetDateTime::now_utc();
        let ca = Keypair::new_ca(now).unwrap();
        let good = ca.issue(&identity(), now).unwrap().to_secret();
        let error = |secret: &Secret, now| Keypair::from_secret(secret, now).err().unwrap().to_string();
        assert!(error(&good, now + Duration::days(366)).contains("expired on"));
        for (key, value, cause) in [
            ("tls.key", ca.key_pem.as_str(), "does not belong"),
            ("tls.key", "", "has no tls.key"),
            ("tls.crt", "junk", "no PEM certificate"),
        ] {
            let mut secret = good.clone();
            secret.data.as_mut().unwrap().insert(key.into(), ByteString(value.into()));
            assert!(error(&secret, now).contains(cause), "{cause}");
        }
    }

    #[test]
    fn a_wildcard_covers_one_label() {
        let identity = CertificateSubject { hosts: vec!["*.example.com".into()], ..CertificateSubject::default() };
        assert!(identity.covers("a.example.com"));
        assert!(!identity.covers("a.b.example.com") && !identity.covers("example.com"));
    }
}
