//! Our own certificate and key.

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result};
use rustls::{
    pki_types::{CertificateDer, PrivateKeyDer},
    sign::{CertifiedKey, SingleCertAndKey},
};
use serval_files::Files;

use crate::{PROVIDER, blocks};

#[derive(Debug, Clone)]
pub struct KeyPair {
    keys: Arc<CertifiedKey>,
    not_after: i64,
}

impl KeyPair {
    /// Each file comes with the name of its setting, for errors.
    pub fn load(files: &mut Files, chain: (&'static str, &Path), key: (&'static str, &Path)) -> Result<Self> {
        let certificates = files.parse(chain.1, blocks::certificates).context(chain.0)?;
        let private_key = files.parse(key.1, blocks::private_key).context(key.0)?;
        Self::new(certificates, private_key)
            .with_context(|| format!("{} {} with {} {}", key.0, key.1.display(), chain.0, chain.1.display()))
    }

    pub fn from_pem(chain: &str, key: &str) -> Result<Self> {
        Self::new(blocks::certificates(chain)?, blocks::private_key(key)?)
    }

    /// rustls's own check that the two match goes through webpki, which refuses X.509 v1.
    fn new(mut chain: Vec<CertificateDer<'static>>, key: PrivateKeyDer<'static>) -> Result<Self> {
        let key = PROVIDER.key_provider.load_private_key(key).ok();
        let key = key.context("the key is not RSA of 2048 to 8192 bits, ECDSA on a NIST curve, or Ed25519")?;
        let public_key = key.public_key().context("the key has no public half")?;
        let leaf = chain.iter().enumerate().find_map(|(position, certificate)| {
            let parsed = blocks::parse(certificate).filter(|parsed| parsed.public_key().raw == public_key.as_ref())?;
            Some((position, parsed.validity().not_after.timestamp()))
        });
        let (position, not_after) = leaf.context("the key does not belong to the certificate")?;
        // People save the CA first, too.
        chain[..=position].rotate_right(1);
        Ok(Self { keys: Arc::new(CertifiedKey::new(chain, key)), not_after })
    }

    /// When the certificate expires, in seconds since 1970.
    pub fn not_after(&self) -> i64 {
        self.not_after
    }

    pub(crate) fn resolver(&self) -> Arc<SingleCertAndKey> {
        Arc::new(self.keys.clone().into())
    }
}
