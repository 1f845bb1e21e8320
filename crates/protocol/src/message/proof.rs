//! What a gateway gives a host to show to the next replica.

use std::fmt;

use crate::limits::MAX_PROOF;

/// A gateway's statement that a host's token passed a review. Only a gateway can read it, and it fits in an HTTP header.
#[derive(Clone, PartialEq, Eq)]
pub struct AdmissionProof(Box<str>);

impl AdmissionProof {
    /// `None` unless it is a word of printable ASCII, within the limit.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        let is_sound = (1..=MAX_PROOF).contains(&bytes.len()) && bytes.iter().all(u8::is_ascii_graphic);
        str::from_utf8(bytes).ok().filter(|_| is_sound).map(|text| Self(text.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// It stays out of logs.
impl fmt::Debug for AdmissionProof {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("AdmissionProof")
    }
}

#[test]
fn a_proof_cannot_add_a_header_or_outgrow_one() {
    assert_eq!(AdmissionProof::new(&[b'a'; MAX_PROOF]).unwrap().as_str().len(), MAX_PROOF);
    for bad in [&b""[..], b"a\r\nHost: b", b"a b", "\u{e9}".as_bytes(), &[b'a'; MAX_PROOF + 1]] {
        assert_eq!(AdmissionProof::new(bad), None);
    }
}
