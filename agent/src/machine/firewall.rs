//! Felix's rules and sets in the kernel. Reading them takes `CAP_NET_ADMIN`, which the packaged agent lacks.

use std::{collections::BTreeSet, sync::LazyLock};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustix::thread::CapabilitySet;
use serval_netfilter::{FirewallBackend, FirewallReader, FirewallReading, Sockets};
use tokio::task::spawn_blocking;

use super::program;

const NFT_TABLES: [&str; 3] = ["ip calico", "ip6 calico", "arp calico-arp"];
pub const CHAIN_PREFIX: &str = "cali-";
/// Felix's rules in chains that are not its own carry this.
pub const RULE_MARK: &str = "-m comment --comment \"cali:";
const SET_PREFIXES: [&str; 2] = ["cali4", "cali6"];
pub const NO_TOOLS: &str = "this host lacks iptables or ipset, without which Felix cannot write a firewall";

/// Felix runs these programs even when it writes nftables, and panics without them.
pub fn has_tools() -> bool {
    let has = |name| program::find(name).is_some();
    has("ipset") && ["iptables-restore", "iptables-nft-restore", "iptables-legacy-restore"].into_iter().any(has)
}

pub fn is_felixs_set(name: &str) -> bool {
    SET_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// Felix's tables among those that `nft list tables` printed.
pub fn felix_tables(listed: &str) -> impl Iterator<Item = &str> {
    listed.lines().filter_map(|line| line.strip_prefix("table ")).filter(|name| NFT_TABLES.contains(name))
}

/// The back ends in which packets are led to Felix's chains.
pub fn hooked(reading: &FirewallReading) -> BTreeSet<FirewallBackend> {
    reading.felix.iter().filter(|rules| rules.is_hooked).map(|rules| rules.backend).collect()
}

/// Reads the firewall in this process.
pub async fn read() -> Result<FirewallReading> {
    ensure_capability()?;
    read_through(Sockets::open().context("cannot open a UDP socket")?).await
}

pub fn ensure_capability() -> Result<()> {
    let capabilities = rustix::thread::capabilities(None)?.effective;
    ensure!(capabilities.contains(CapabilitySet::NET_ADMIN), "only root, with CAP_NET_ADMIN, can read the firewall");
    Ok(())
}

/// One reading at a time. The sockets are closed when it ends.
pub async fn read_through(sockets: Sockets) -> Result<FirewallReading> {
    static READER: LazyLock<Mutex<FirewallReader>> = LazyLock::new(Mutex::default);
    let reading = spawn_blocking(move || READER.lock().read(&sockets));
    reading.await?.context("cannot read the firewall")
}
