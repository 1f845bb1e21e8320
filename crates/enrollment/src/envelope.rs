//! A ConfigMap that only the holder of one token can find and read.
//!
//! RBAC cannot say "its own Secret" without a role for each host. So every host may get and delete ConfigMaps in
//! `serval-hosts` by name, none may list them, and both an envelope's name and its key derive from the token that its
//! recipient already has. That token's object is owned by the envelope, so deleting the envelope also spends the token.

use anyhow::{Context, Result, anyhow};
use aws_lc_rs::{
    aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey},
    hmac,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct EnvelopeContents {
    /// The host's lasting credential.
    pub token: String,
    pub legacy: Option<LegacyTypha>,
}

/// The Typha that a host reaches directly in legacy mode.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LegacyTypha {
    pub host: String,
    pub port: u16,
    /// PEM.
    pub ca: String,
}

pub struct Envelope {
    name: String,
    key: RandomizedNonceKey,
}

impl Envelope {
    /// The one envelope that is addressed to the holder of `token`.
    pub fn to(token: &str) -> Self {
        let token = hmac::Key::new(hmac::HMAC_SHA256, token.as_bytes());
        let derive = |purpose: &str| hmac::sign(&token, purpose.as_bytes());
        Self {
            name: format!("envelope-{}", hex::encode(&derive("serval envelope name").as_ref()[..16])),
            key: RandomizedNonceKey::new(&AES_256_GCM, derive("serval envelope key").as_ref()).expect("it is 32 bytes"),
        }
    }

    /// The name of the ConfigMap that a machine deletes once it has joined with `token`. That ends the host's earlier
    /// credentials, which the ConfigMap owns.
    pub fn join_marker_name(token: &str) -> String {
        Self::to(&format!("vacancy {token}")).name.replace("envelope", "vacancy")
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The ConfigMap's `data`.
    pub fn seal(&self, contents: &EnvelopeContents) -> Result<Value> {
        let mut bytes = serde_json::to_vec(contents)?;
        let nonce = self.key.seal_in_place_append_tag(Aad::empty(), &mut bytes).context("cannot seal the envelope")?;
        Ok(json!({"sealed": BASE64_STANDARD.encode([&nonce.as_ref()[..], &bytes].concat())}))
    }

    /// `None` while the ConfigMap is still empty.
    pub fn open(&self, config_map: &Value) -> Result<Option<EnvelopeContents>> {
        let Some(sealed) = config_map["data"]["sealed"].as_str() else { return Ok(None) };
        let opened = BASE64_STANDARD.decode(sealed).ok().and_then(|mut bytes| {
            let (nonce, rest) = bytes.split_first_chunk_mut::<NONCE_LEN>()?;
            serde_json::from_slice(self.key.open_in_place(Nonce::from(&*nonce), Aad::empty(), rest).ok()?).ok()
        });
        opened.map(Some).ok_or_else(|| anyhow!("the ConfigMap that holds the credential is damaged"))
    }
}

#[test]
fn only_the_recipient_opens_an_envelope() {
    let contents = EnvelopeContents { token: "lasting".into(), legacy: None };
    let (ours, theirs) = (Envelope::to("a"), Envelope::to("b"));
    let stored = json!({"data": ours.seal(&contents).unwrap()});
    assert!(Envelope::to("a").open(&stored).unwrap() == Some(contents));
    assert!(ours.name() != theirs.name() && theirs.open(&stored).is_err());
    assert!(ours.open(&json!({})).unwrap().is_none());
    for damaged in ["", "AAAA", "not base64"] {
        assert!(ours.open(&json!({"data": {"sealed": damaged}})).is_err());
    }
}
