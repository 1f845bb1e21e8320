//! How names, labels and addresses are written.

use std::net::IpAddr;

use ipnet::IpNet;

/// At most `limit` of letters, digits and the characters in `more`.
pub(crate) fn is_made_of(text: &str, more: &str, limit: usize) -> bool {
    (1..=limit).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || more.contains(c))
}

fn is_word(text: &str, more: &str, limit: usize) -> bool {
    is_made_of(text, more, limit) && text.trim_matches(|c| more.contains(c)) == text
}

fn is_lower_word(text: &str, limit: usize) -> bool {
    is_word(text, "-", limit) && !text.contains(|c: char| c.is_ascii_uppercase())
}

/// The name of a Namespace or a Tier.
pub(crate) fn is_short_name(text: &str) -> bool {
    is_lower_word(text, 63)
}

/// The name of any other object.
pub(crate) fn is_name(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(|part| is_lower_word(part, 253))
}

pub(crate) fn is_label_name(text: &str) -> bool {
    let (prefix, name) = text.split_once('/').unwrap_or(("a", text));
    is_name(prefix) && is_word(name, "-_.", 63)
}

pub(crate) fn is_label_value(text: &str) -> bool {
    text.is_empty() || is_word(text, "-_.", 63)
}

pub(crate) fn is_port_name(text: &str) -> bool {
    is_lower_word(text, 15) && !text.contains("--") && text.contains(|c: char| c.is_ascii_lowercase())
}

/// Digits alone, without a sign.
pub(crate) fn digits<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.parse().ok().filter(|_| !text.starts_with(['+', '-']))
}

/// Go takes an IPv4 address that is spelled as IPv6 for the one in some places and for the other in others.
pub(crate) fn address(text: &str) -> Option<IpAddr> {
    text.parse().ok().filter(|address: &IpAddr| address.to_canonical() == *address)
}

/// A network or a single address. The bits after the prefix are kept.
pub(crate) fn network(text: &str) -> Option<IpNet> {
    match text.split_once('/') {
        Some((first, length)) => IpNet::new(address(first)?, digits(length)?).ok(),
        None => address(text).map(IpNet::from),
    }
}
