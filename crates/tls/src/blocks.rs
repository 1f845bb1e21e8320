//! PEM text, with comments, indentation and other blocks around what is wanted.

use anyhow::{Context, Result, bail, ensure};
use pem::Pem;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use x509_parser::prelude::{FromDer, X509Certificate};

fn blocks(text: &str) -> Result<Vec<Pem>> {
    // A block that is commented out line by line is gone, as it is for Go and OpenSSL.
    let lines: Vec<&str> =
        text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
    let text = lines.join("\n");
    ensure!(!text.contains("ENCRYPTED"), "the private key is encrypted; decrypt it with `openssl pkey`");
    let blocks = pem::parse_many(&text).context("a PEM block is damaged")?;
    ensure!(blocks.len() == text.matches("-----BEGIN ").count(), "a PEM block is cut short");
    ensure!(!blocks.is_empty(), "it is not PEM: there is no -----BEGIN line");
    Ok(blocks)
}

/// Every certificate in `text`: at least one, each of them well formed.
pub fn certificates(text: &str) -> Result<Vec<CertificateDer<'static>>> {
    let mut certificates = Vec::new();
    for block in blocks(text)?.into_iter().filter(|block| block.tag() == "CERTIFICATE") {
        X509Certificate::from_der(block.contents())
            .with_context(|| format!("certificate {} is not valid X.509", certificates.len() + 1))?;
        certificates.push(block.into_contents().into());
    }
    ensure!(!certificates.is_empty(), "it holds no certificate");
    Ok(certificates)
}

pub(crate) fn private_key(text: &str) -> Result<PrivateKeyDer<'static>> {
    let Some(block) = blocks(text)?.into_iter().find(|block| block.tag().ends_with("PRIVATE KEY")) else {
        bail!("it holds no private key");
    };
    // The label is not trusted to say which form it is: tools get it wrong, and Go does not mind.
    PrivateKeyDer::try_from(block.into_contents()).ok().context("the private key is not PKCS#1, PKCS#8 or SEC1")
}

pub(crate) fn parse<'a>(certificate: &'a CertificateDer<'_>) -> Option<X509Certificate<'a>> {
    X509Certificate::from_der(certificate).ok().map(|(_, parsed)| parsed)
}
