//! Bearer tokens and proofs: how they are found in a request, and the digest that stands for a token in tables.

use aws_lc_rs::digest::SHA256;
use http::{HeaderMap, HeaderValue};
use serval_net::tunnel::PROOF_HEADER;

/// Far more than any real token, and it bounds what an unknown caller can have us send to the API server.
const MAX_TOKEN: usize = 16 * 1024;

pub type TokenDigest = [u8; 32];

pub fn digest(token: &str) -> TokenDigest {
    let mut bytes = TokenDigest::default();
    bytes.copy_from_slice(aws_lc_rs::digest::digest(&SHA256, token.as_bytes()).as_ref());
    bytes
}

/// The one bearer token in the header `name`.
pub fn bearer<'h>(headers: &'h HeaderMap, name: &str) -> Option<&'h str> {
    let mut values = headers.get_all(name).iter();
    let (scheme, token) = values.next()?.to_str().ok()?.trim().split_once(' ')?;
    let usable = scheme.eq_ignore_ascii_case("bearer") && token.len() <= MAX_TOKEN && values.next().is_none();
    usable.then(|| token.trim_start())
}

pub fn shown_proof(headers: &HeaderMap) -> Option<&[u8]> {
    headers.get(PROOF_HEADER).map(HeaderValue::as_bytes)
}
