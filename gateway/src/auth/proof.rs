//! The format of a proof: a signed statement that one token had this identity at this time.
//!
//! It is base64 of a version, the time, the identity as JSON, and an HMAC of the token's digest and all of those.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use anyhow::Result;
use aws_lc_rs::hmac;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serval_files::Live;
use serval_protocol::{limits::MAX_PROOF, message::AdmissionProof};

use super::{
    clock::ClusterTime,
    identity::{Caller, Identity},
    token::TokenDigest,
};
use crate::shared_secret;

const VERSION: u8 = 1;
const TAG_BYTES: usize = 32;

/// A name, a uid, the groups unless the name implies them, and the extras.
type ProvenIdentity = (String, String, Option<Vec<String>>, BTreeMap<String, Vec<String>>);

pub struct ProofKey(Live<hmac::Key>);

impl ProofKey {
    /// Replicas that accept different `audiences` would not agree on a token, so they get different keys.
    pub fn new(secret: Option<PathBuf>, audiences: &[String]) -> Result<Self> {
        let purpose = format!("serval admission proof {}", audiences.join(","));
        let derive = move |root| hmac::Key::new(hmac::HMAC_SHA256, hmac::sign(&root, purpose.as_bytes()).as_ref());
        shared_secret::follow("the key for proofs", secret, derive).map(Self)
    }

    /// `None` if the identity is too long for a proof.
    pub fn sign(&self, Caller { identity, key, .. }: &Caller, reviewed: ClusterTime) -> Option<AdmissionProof> {
        let mut signed = [&key[..], &[VERSION], &reviewed.0.to_be_bytes()].concat();
        let groups = Some(&identity.groups).filter(|groups| **groups != identity.implied_groups());
        serde_json::to_writer(&mut signed, &(&identity.name, &identity.uid, groups, &identity.extra)).ok()?;
        let tag = hmac::sign(&self.0.get(), &signed);
        AdmissionProof::new(BASE64_URL_SAFE_NO_PAD.encode([&signed[key.len()..], tag.as_ref()].concat()).as_bytes())
    }

    /// What the proof says, if it was signed for this token under this key. It may be of any age.
    pub fn verify(&self, key: TokenDigest, proof: &[u8]) -> Option<Caller> {
        let mut bytes = key.to_vec();
        BASE64_URL_SAFE_NO_PAD.decode_vec(Some(proof).filter(|proof| proof.len() <= MAX_PROOF)?, &mut bytes).ok()?;
        let (signed, tag) = bytes.split_last_chunk::<TAG_BYTES>()?;
        hmac::verify(&self.0.get(), signed, tag).ok()?;
        let (time, json) = signed.get(key.len()..)?.strip_prefix(&[VERSION])?.split_first_chunk()?;
        let (name, uid, groups, extra): ProvenIdentity = serde_json::from_slice(json).ok()?;
        let mut identity = Identity { name, uid, groups: Vec::new(), extra };
        identity.groups = groups.unwrap_or_else(|| identity.implied_groups());
        let reviewed = ClusterTime(u64::from_be_bytes(*time));
        Some(Caller { identity: Arc::new(identity), key, is_static: false, reviewed })
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::{identity::groups_in, token::digest},
        *,
    };

    #[test]
    fn a_proof_gives_back_its_caller_only_unchanged_for_its_own_token_and_under_its_own_key() {
        let proofs = ProofKey::new(None, &[]).unwrap();
        for groups in [groups_in("hosts"), vec!["other".to_owned()]] {
            let mut identity = Identity::new("system:serviceaccount:hosts:db-1", "7", groups);
            identity.extra.insert("id".to_owned(), vec!["1".to_owned()]);
            let key = digest("token");
            let caller = Caller { identity: identity.into(), key, is_static: false, reviewed: ClusterTime(99) };
            let proof = proofs.sign(&caller, caller.reviewed).unwrap();
            let proof = proof.as_str().as_bytes();
            assert_eq!(proofs.verify(key, proof), Some(caller));
            assert_eq!(proofs.verify(digest("another"), proof), None);
            assert_eq!(ProofKey::new(None, &[]).unwrap().verify(key, proof), None);
            for at in 0..proof.len() {
                let mut changed = proof.to_vec();
                changed[at] = if changed[at] == b'A' { b'B' } else { b'A' };
                assert_eq!((proofs.verify(key, &changed), proofs.verify(key, &proof[..at])), (None, None));
            }
        }
    }
}
