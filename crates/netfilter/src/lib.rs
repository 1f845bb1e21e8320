//! Reads the kernel's firewall: whether Felix's rules enforce, and where the host sends arriving connections.
//!
//! It runs no program and creates no IP socket, so it works in a process that has `CAP_NET_ADMIN` and netlink alone.
//! `legacy` and `nft` each turn the kernel's format into the tables of `ruleset`, which `felix` and `translations`
//! judge. Every call blocks.

mod bytes;
mod felix;
mod legacy;
mod links;
mod netlink;
mod nft;
mod ruleset;
mod translations;
mod xt;

use std::{collections::BTreeSet, io};

pub use legacy::Sockets;
pub use links::{Link, links};
use serde::{Deserialize, Serialize};
use serval_listing::Translation;

/// The key of the comment `serval-stamp=V`. In nftables mode Felix may cut a V of more than 40 digits short.
pub const STAMP_KEY: &str = "serval-stamp";

/// How often a firewall that changes while it is read is read again, before the reading fails.
const MAX_ATTEMPTS: usize = 20;

/// One of the places where Felix can keep its rules.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Backend {
    /// iptables-legacy.
    Legacy,
    /// iptables-nft.
    Nft,
    /// Felix's nftables mode.
    Native,
}

impl Backend {
    pub fn name(self) -> &'static str {
        match self {
            Self::Legacy => "iptables-legacy",
            Self::Nft => "iptables-nft",
            Self::Native => "nftables",
        }
    }
}

/// The kernel's firewall at one moment.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Reading {
    /// One for each back end and IP version that has any of Felix's chains, in that order.
    pub felix: Vec<FelixRules>,
    /// Each DNAT, REDIRECT and NETMAP that an arriving packet can reach. Sorted, without repeats, and at most 1,024.
    pub translations: Vec<Translation>,
    pub has_more_translations: bool,
}

/// Felix's rules in one back end, for one IP version.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FelixRules {
    pub backend: Backend,
    pub ipv6: bool,
    /// Whether some base chain of the filter table leads to Felix's chains.
    pub is_hooked: bool,
    /// The first few ways in which these rules do not enforce, such as "filter INPUT does not lead to cali-INPUT".
    pub defects: Vec<String>,
    /// The interfaces whose incoming packets reach their endpoint's chain from filter INPUT. `*` stands for the
    /// endpoint of all interfaces.
    pub interfaces: BTreeSet<String>,
    /// The values of the [`STAMP_KEY`] comments in the chains that a base chain leads to.
    pub stamps: BTreeSet<String>,
}

/// Reads the firewall of the network namespace in which it is first used. Keep it between readings: it then dumps
/// nf_tables only after a change.
#[derive(Debug, Default)]
pub struct Reader {
    nft: nft::Cache,
}

impl Reader {
    /// It takes `CAP_NET_ADMIN`, and changes nothing.
    pub fn read(&mut self, sockets: &Sockets) -> io::Result<Reading> {
        let named =
            |what: &'static str| move |error: io::Error| io::Error::new(error.kind(), format!("{what}: {error}"));
        retried(|| self.nft.refresh()).map_err(named("nf_tables"))?;
        let legacy = legacy::tables(sockets).map_err(named("iptables-legacy"))?;
        let tables: Vec<_> = legacy.iter().chain(self.nft.tables()).collect();
        let (translations, has_more_translations) = translations::find(&tables);
        Ok(Reading { felix: felix::judge(&tables), translations, has_more_translations })
    }
}

/// The error that makes [`retried`] try again.
fn changed() -> io::Error {
    io::Error::new(io::ErrorKind::Interrupted, format!("it changed during each of {MAX_ATTEMPTS} readings"))
}

fn retried<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    for _ in 0..MAX_ATTEMPTS {
        match attempt() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
    Err(changed())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_interrupted_reading_is_repeated_and_not_for_ever() {
        let attempts = |error: fn() -> io::Error| {
            let mut count = 0;
            let outcome = retried(|| -> io::Result<()> {
                count += 1;
                Err(error())
            });
            assert!(outcome.is_err());
            count
        };
        assert_eq!(attempts(changed), MAX_ATTEMPTS);
        assert_eq!(attempts(bytes::malformed), 1);
    }
}
