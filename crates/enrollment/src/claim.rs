//! How a machine that has a group's string asks for an identity, and how the controller answers.
//!
//! The machine creates a HostClaim, and the controller writes the answer into its status. Everyone who has a group's
//! string can read that, so the credential is sealed to a key that only the machine has.

use anyhow::{Context, Result, anyhow};
use aws_lc_rs::agreement::{PrivateKey, UnparsedPublicKey, X25519, agree};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Envelope, EnvelopeContents};

/// A HostClaim's spec. All of it is the machine's own word.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Claim {
    pub host: String,
    pub addresses: Vec<String>,
    /// Whether an address outside the group's ranges is an error. Otherwise it is left out.
    pub needs_all: bool,
    /// X25519, in hexadecimal.
    pub public_key: String,
}

/// A HostClaim's status. It has either a refusal or a credential.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimAnswer {
    pub refusal: Option<ClaimRefusal>,
    /// The addresses of the host's endpoint.
    pub addresses: Vec<String>,
    /// The controller's half of the key, which it uses once.
    public_key: Option<String>,
    sealed: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClaimRefusal {
    pub reason: RefusalReason,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum RefusalReason {
    Deleted,
    Expired,
    Full,
    OutOfBounds,
    /// Another host or a Node has the name or an address.
    Taken,
    /// The cluster failed, and may have made the host's identity all the same.
    #[serde(other)]
    Failed,
}

impl RefusalReason {
    pub fn because(self, message: impl Into<String>) -> ClaimRefusal {
        ClaimRefusal { reason: self, message: message.into() }
    }

    /// A metric's label.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

impl Claim {
    pub const API_VERSION: &str = "serval.internal/v1";
    pub const PATH: &str = "/apis/serval.internal/v1/hostclaims";
    /// A claim is named `GROUP.SLOT`, so a group's string can never have more claims in the cluster than this.
    pub const SLOTS: &str = "0123456789abcdefghijklmnopqrstuv";
    /// The addresses that a claim may offer.
    pub const MAX_ADDRESSES: usize = 64;

    /// The group of the claim with this name.
    pub fn group(name: &str) -> &str {
        name.split('.').next().unwrap_or_default()
    }
}

/// A machine's private key. The same claim with the same key gets the same credential again.
pub struct ClaimKey(PrivateKey);

impl ClaimKey {
    /// A new key, in hexadecimal.
    pub fn generate() -> Result<String> {
        let mut bytes = [0; 32];
        aws_lc_rs::rand::fill(&mut bytes).context("cannot get random bytes")?;
        Ok(hex::encode(bytes))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let bytes = hex::decode(text.trim()).ok();
        bytes.and_then(|bytes| PrivateKey::from_private_key(&X25519, &bytes).ok()).map(Self).context("it is damaged")
    }

    pub fn public(&self) -> Result<String> {
        Ok(hex::encode(self.0.compute_public_key().context("cannot work out the public key")?))
    }

    fn envelope(&self, other: &str) -> Result<Envelope> {
        let other = UnparsedPublicKey::new(&X25519, hex::decode(other).unwrap_or_default());
        agree(&self.0, other, anyhow!("the public key is not valid"), |shared| Ok(Envelope::to(&hex::encode(shared))))
    }

    pub fn open(&self, verdict: &ClaimAnswer) -> Result<EnvelopeContents> {
        let envelope = self.envelope(verdict.public_key.as_deref().unwrap_or_default())?;
        envelope.open(&json!({"data": {"sealed": verdict.sealed}}))?.context("the answer holds no credential")
    }
}

/// The controller's means of sealing one answer.
pub struct Sealer {
    public_key: String,
    envelope: Envelope,
}

impl Sealer {
    /// Fails if the claim's key is not valid.
    pub fn to(claim: &Claim) -> Result<Self> {
        let key = ClaimKey::parse(&ClaimKey::generate()?)?;
        Ok(Self { public_key: key.public()?, envelope: key.envelope(&claim.public_key)? })
    }

    pub fn grant(self, contents: &EnvelopeContents, addresses: Vec<String>) -> Result<ClaimAnswer> {
        let sealed = self.envelope.seal(contents)?["sealed"].as_str().map(str::to_owned);
        Ok(ClaimAnswer { refusal: None, addresses, public_key: Some(self.public_key), sealed })
    }
}

impl From<ClaimRefusal> for ClaimAnswer {
    fn from(refusal: ClaimRefusal) -> Self {
        Self { refusal: Some(refusal), ..Self::default() }
    }
}

#[test]
fn only_the_machine_that_claims_opens_the_answer() {
    let [ours, theirs] = [(); 2].map(|()| ClaimKey::parse(&ClaimKey::generate().unwrap()).unwrap());
    let contents = EnvelopeContents { token: "lasting".into(), legacy: None };
    let to = |public_key| Sealer::to(&Claim { public_key, ..Claim::default() });
    let verdict = to(ours.public().unwrap()).unwrap().grant(&contents, Vec::new()).unwrap();
    assert!(ours.open(&verdict).unwrap() == contents);
    assert!(theirs.open(&verdict).is_err() && ours.open(&ClaimAnswer::default()).is_err());
    // With the last of these, everybody would know the shared secret.
    for bad in ["", "zz", &"00".repeat(32)] {
        assert!(to(bad.into()).is_err(), "{bad}");
    }
}
