//! The profile that Calico makes of a ServiceAccount.

use serde_json::Value;

/// Whether `profile`, the value of the profile's resource, was made of the account with this uid.
pub fn is_profile_of(profile: &[u8], account_uid: &str) -> bool {
    let profile: Value = serde_json::from_slice(profile).unwrap_or_default();
    let own_uid = profile["metadata"]["uid"].as_str().and_then(uid_bytes);
    own_uid.is_some() && own_uid == uid_bytes(account_uid).map(converted)
}

/// Calico reverses the bits of each byte, but for the two bytes that hold the version and the variant.
fn converted(uid: [u8; 16]) -> [u8; 16] {
    std::array::from_fn(|at| if matches!(at, 6 | 8) { uid[at] } else { uid[at].reverse_bits() })
}

fn uid_bytes(uid: &str) -> Option<[u8; 16]> {
    u128::from_str_radix(&uid.replace('-', ""), 16).ok().map(u128::to_be_bytes)
}

#[test]
fn a_profile_belongs_to_one_uid_and_an_unreadable_one_to_none() {
    let profile = br#"{"metadata": {"uid": "80c0e0f0-0001-4e38-a7f1-ff0000000002"}}"#;
    assert!(is_profile_of(profile, "0103070f-0080-4e1c-a78f-ff0000000040"));
    assert!(!is_profile_of(profile, "0103070f-0080-4e1c-a78f-ff0000000041"));
    assert!(!is_profile_of(b"{}", "") && !is_profile_of(b"", "no uid"));
}
