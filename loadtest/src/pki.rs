//! Throw-away certificates. Unless asked otherwise, the keys are RSA-2048, like those that Calico's operator makes.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, PKCS_RSA_SHA256, SignatureAlgorithm};
use serval_tls::{Bundle, KeyPair};

pub struct Pki {
    ca: CertifiedIssuer<'static, rcgen::KeyPair>,
    dir: PathBuf,
}

/// A certificate and its key, on disk and loaded.
#[derive(Debug, Clone)]
pub struct IssuedFiles {
    pub cert: PathBuf,
    pub key: PathBuf,
    pub keys: KeyPair,
}

impl Pki {
    /// Keeps its files in `dir`.
    pub fn new(dir: &Path) -> Result<Self> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "serval-test-ca");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let ca = CertifiedIssuer::self_signed(params, rcgen::KeyPair::generate_for(&PKCS_RSA_SHA256)?)?;
        let pki = Self { ca, dir: dir.to_owned() };
        fs::write(pki.ca_path(), pki.ca.pem())?;
        Ok(pki)
    }

    pub fn ca_path(&self) -> PathBuf {
        self.dir.join("ca.crt")
    }

    pub fn bundle(&self) -> Result<Bundle> {
        Bundle::from_pem(&self.ca.pem())
    }

    /// `hosts` are names or addresses.
    pub fn issue(&self, common_name: &str, hosts: &[&str]) -> Result<IssuedFiles> {
        self.issue_for(&PKCS_RSA_SHA256, common_name, hosts)
    }

    /// With a key of this kind.
    pub fn issue_for(
        &self,
        kind: &'static SignatureAlgorithm,
        common_name: &str,
        hosts: &[&str],
    ) -> Result<IssuedFiles> {
        let mut params = CertificateParams::new(hosts.iter().map(ToString::to_string).collect::<Vec<_>>())?;
        params.distinguished_name.push(DnType::CommonName, common_name);
        let key = rcgen::KeyPair::generate_for(kind)?;
        let (cert_pem, key_pem) = (params.signed_by(&key, &self.ca)?.pem(), key.serialize_pem());
        let (cert, key) = (self.dir.join(format!("{common_name}.crt")), self.dir.join(format!("{common_name}.key")));
        fs::write(&cert, &cert_pem)?;
        fs::write(&key, &key_pem)?;
        Ok(IssuedFiles { cert, key, keys: KeyPair::from_pem(&cert_pem, &key_pem)? })
    }
}
