//! Reads the kernel's firewall: whether Felix's rules enforce, and where the host sends arriving connections. It
//! also counts the host's connections and ends denied ones, each with a table of its own.
//!
//! It runs no program and creates no IP socket, so it works in a process that has `CAP_NET_ADMIN` and netlink alone.
//! `legacy` and `nft` each turn the kernel's format into the tables of `ruleset`, which `felix` and `translations`
//! judge. `counting` and `ending` own the tables, which `writing` spells. Every call blocks.

mod bytes;
mod conntrack;
mod counting;
mod ending;
mod felix;
mod legacy;
mod links;
mod netlink;
mod nft;
mod reading;
mod retry;
mod ruleset;
mod translations;
mod writing;
mod xt;

use std::io;

pub use counting::{FlowCounter, remove_counting_tables, user_name};
pub use ending::{ConnectionEnder, list_connections, remove_barring_tables};
pub use legacy::Sockets;
pub use links::{NetworkLink, links};
pub use nft::{BARRING_TABLE_PREFIX, COUNTING_TABLE_PREFIX};
pub use reading::{FelixRules, FirewallBackend, FirewallReading, STAMP_KEY};
use retry::retried;
use ruleset::Hook;

/// Reads the firewall of the network namespace in which it is first used. Keep it between readings: it then dumps
/// nf_tables only after a change.
#[derive(Debug, Default)]
pub struct FirewallReader {
    nft: nft::NftTables,
}

impl FirewallReader {
    /// It takes `CAP_NET_ADMIN`, and changes nothing.
    pub fn read(&mut self, sockets: &Sockets) -> io::Result<FirewallReading> {
        let named =
            |what: &'static str| move |error: io::Error| io::Error::new(error.kind(), format!("{what}: {error}"));
        retried(|| self.nft.refresh()).map_err(named("nf_tables"))?;
        let legacy = legacy::tables(sockets).map_err(named("iptables-legacy"))?;
        let tables: Vec<_> = legacy.iter().chain(&self.nft.tables).collect();
        let (translations, has_more_translations) = translations::find(&tables, Hook::Prerouting);
        let translates_own = !translations::find(&tables, Hook::Output).0.is_empty();
        Ok(FirewallReading { felix: felix::judge(&tables), translations, has_more_translations, translates_own })
    }
}
