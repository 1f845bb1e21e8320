//! Tigera JWTs: tokens for a service account that are signed with a CA's key.

use anyhow::{Result, ensure};
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use serde::Deserialize;
use serde_json::Value;
use x509_parser::{
    prelude::{FromDer, X509Certificate},
    public_key::PublicKey,
};

/// What any JWT says of itself, unverified.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct UnverifiedJwt {
    iss: Value,
    exp: Value,
    #[serde(rename = "kubernetes.io/serviceaccount/secret.name")]
    secret: Value,
}

impl UnverifiedJwt {
    /// It reads the claims alone, so that a token with a strange header is still known by its issuer.
    pub fn of(token: &str) -> Self {
        use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
        let claims =
            token.split('.').nth(1).and_then(|part| BASE64_URL_SAFE_NO_PAD.decode(part.trim_end_matches('=')).ok());
        claims.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default()
    }

    /// The name of the Secret that holds the token, if it is one of those that never expire.
    pub fn secret(&self) -> Option<&str> {
        self.secret.as_str()
    }

    pub fn is_expired(&self) -> bool {
        self.exp.as_f64().is_some_and(|expiry| expiry <= jsonwebtoken::get_current_timestamp() as f64)
    }
}

pub struct Issuer {
    name: String,
    /// Two while the CA is being replaced.
    keys: Vec<DecodingKey>,
    validation: Validation,
}

#[derive(Deserialize)]
struct JwtClaims {
    sub: String,
}

impl Issuer {
    /// Takes keys only from CAs: a bundle also holds leaves, whose CN anyone with a certificate may have chosen.
    pub fn new(bundle: &str, common_name: &str, name: &str, audience: &str) -> Result<Self> {
        let mut keys = Vec::new();
        for der in serval_tls::certificates(bundle)? {
            let (_, certificate) = X509Certificate::from_der(&der)?;
            if certificate.is_ca()
                && certificate.subject().iter_common_name().any(|found| found.as_str() == Ok(common_name))
                && let Ok(PublicKey::RSA(_)) = certificate.public_key().parsed()
            {
                keys.push(DecodingKey::from_rsa_der(&certificate.public_key().subject_public_key.data));
            }
        }
        ensure!(!keys.is_empty(), "it holds no RSA certificate with CA:TRUE and the CN {common_name:?}");
        let mut validation = Validation::new(Algorithm::RS256);
        validation.set_required_spec_claims(&["iss", "aud", "exp", "sub"]);
        validation.set_issuer(&[name]);
        validation.set_audience(&[audience]);
        validation.validate_nbf = true;
        Ok(Self { name: name.to_owned(), keys, validation })
    }

    pub fn is_named_by(&self, token: &UnverifiedJwt) -> bool {
        token.iss == *self.name || token.iss.as_array().is_some_and(|all| all.iter().any(|iss| *iss == *self.name))
    }

    /// The subject of a valid token.
    pub fn verify(&self, token: &str) -> Option<String> {
        let valid =
            self.keys.iter().find_map(|key| jsonwebtoken::decode::<JwtClaims>(token, key, &self.validation).ok());
        valid.map(|token| token.claims.sub)
    }
}
