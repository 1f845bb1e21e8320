//! The record of a change of the CA. `servalctl ca` writes it, and the plan follows it.

use anyhow::{Context, Result, ensure};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use serde::{Deserialize, Serialize};
use serval_enrollment::Trust;
use serval_k8s::{
    kinds::{self, ObjectKey},
    object::secret_text,
};

use crate::{names, pki::Keypair};

/// The condition whose reason is the stage that the gateway has been rendered for.
pub const CONDITION: &str = "CARotation";

/// Ends the one problem that does not hold a change up.
pub const REMEDY: &str = "restore it, or move the hosts to a new CA with `servalctl ca rotate`";

const VERSION: u32 = 1;
const KEY: &str = "rotation";
/// A host that is off for more changes than fit keeps a CA that it need not.
const MAX_RETIRED: usize = 32;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum RotationStage {
    /// Hosts learn the new CA, and the gateway serves with the old.
    TrustBoth,
    ServeNew,
    /// No change is under way.
    #[default]
    Done,
}

impl RotationStage {
    pub fn name(self) -> String {
        format!("{self:?}")
    }

    pub fn meaning(self) -> &'static str {
        match self {
            Self::TrustBoth => "hosts trust both CAs, and the gateway serves with the old one",
            Self::ServeNew => "hosts trust both CAs, and the gateway serves with the new one",
            Self::Done => "the CA is not being changed",
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Rotation {
    pub stage: RotationStage,
    /// The user's own Secret that the gateway moves to. Without it, the record's Secret holds a new CA.
    pub secret_name: Option<String>,
    pub old: Trust,
    pub new: Trust,
    /// Whether that side has no CA to pin. It is then pinned by the top of its chain, for the change alone.
    pub old_is_public: bool,
    pub new_is_public: bool,
    /// The new CA, signed by the old, as PEM. With it in the chain, an agent that missed the change still gets in.
    pub bridge: Option<String>,
    /// Fingerprints, the newest last.
    pub retired: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct StoredRotation {
    version: u32,
    #[serde(flatten)]
    rotation: Rotation,
}

impl Rotation {
    pub fn key() -> ObjectKey {
        kinds::SECRET.within(names::SYSTEM_NAMESPACE, names::CA_ROTATION)
    }

    pub fn of(secret: &Secret) -> Result<Self> {
        let text = secret_text(secret, KEY).with_context(|| format!("it has no {KEY}"))?;
        let StoredRotation { version, rotation } = serde_json::from_str(&text)?;
        ensure!(version == VERSION, "it has the version {version}, which needs a newer Serval");
        Ok(rotation)
    }

    /// Puts this into a Secret, which keeps the key of a new CA only while that is not in its place.
    pub fn write_to(&self, secret: &mut Secret, new_ca: Option<&Keypair>) {
        let data = secret.data.get_or_insert_default();
        data.retain(|_, _| self.stage != RotationStage::Done);
        data.extend(new_ca.and_then(|ca| ca.to_secret().data).unwrap_or_default());
        let text = serde_json::json!(StoredRotation { version: VERSION, rotation: self.clone() }).to_string();
        data.insert(KEY.to_owned(), ByteString(text.into_bytes()));
    }

    pub fn finish(&mut self) {
        let dropped = if self.new_is_public { self.old.and(&self.new) } else { self.old.clone() };
        self.end(&dropped);
    }

    pub fn cancel(&mut self) {
        let dropped = if self.old_is_public { self.new.and(&self.old) } else { self.new.clone() };
        self.end(&dropped);
        self.bridge = None;
    }

    fn end(&mut self, dropped: &Trust) {
        let mut retired = std::mem::take(&mut self.retired);
        retired.extend(dropped.fingerprints());
        retired.drain(..retired.len().saturating_sub(MAX_RETIRED));
        *self = Self { retired, bridge: self.bridge.take(), ..Self::default() };
    }
}

#[test]
fn a_record_of_the_first_version_opens_whole() {
    let stored = |version: u32| {
        let text = format!(r#"{{"version": {version}, "stage": "ServeNew", "secretName": "own", "new": ["YQ=="]}}"#);
        Rotation::of(&Secret { string_data: Some([(KEY.to_owned(), text)].into()), ..Secret::default() })
    };
    let (secret_name, new) = (Some("own".to_owned()), Trust(vec![b"a".to_vec()]));
    assert_eq!(
        stored(1).unwrap(),
        Rotation { stage: RotationStage::ServeNew, secret_name, new, ..Rotation::default() }
    );
    assert!(stored(2).unwrap_err().to_string().contains("the version 2"));
}
