//! The header that every message of nf_tables has.

use std::io;

use crate::{
    bytes::malformed,
    netlink::{Attributes, NewAttributes},
};

pub const ANY_FAMILY: u8 = 0;
pub const INET: u8 = 1;
pub const IPV4: u8 = 2;
pub const IPV6: u8 = 10;

/// A request's body: `struct nfgenmsg`, and `names` as the attributes 1, 2 and so on.
pub fn request(family: u8, names: &[&[u8]]) -> Vec<u8> {
    (1..).zip(names).fold(header(family), |body, (kind, name)| body.text(kind, name)).0
}

/// `struct nfgenmsg`, which attributes can follow.
pub fn header(family: u8) -> NewAttributes {
    NewAttributes(vec![family, 0, 0, 0])
}

/// An answer's family and attributes.
pub fn open(message: &[u8]) -> io::Result<(u8, Attributes<'_>)> {
    let ([family, ..], attributes) = message.split_first_chunk::<4>().ok_or_else(malformed)?;
    Ok((*family, Attributes(attributes)))
}
