//! Felix's rules and sets in the kernel. Reading them takes root's capabilities, so only commands do, never the service.

use std::{
    collections::BTreeSet,
    fs,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use serval_netfilter::{Backend, FelixRules, Reading, STAMP_KEY};
use tokio::time::{error::Elapsed, sleep};

use crate::{calico, machine, netfilter, say, settings};

/// A HostEndpoint's name for every interface.
pub const EVERY_INTERFACE: &str = "*";
/// Felix may have used either backend, and the plain names lead to only one of them.
const IPTABLES: [&str; 6] =
    ["iptables-legacy", "iptables-nft", "iptables", "ip6tables-legacy", "ip6tables-nft", "ip6tables"];
const NFT_TABLES: [&str; 3] = ["ip calico", "ip6 calico", "arp calico-arp"];
pub const CHAIN_PREFIX: &str = "cali-";
/// Felix's rules in chains that are not its own carry this.
pub const RULE_MARK: &str = "-m comment --comment \"cali:";
pub const SET_PREFIXES: [&str; 2] = ["cali4", "cali6"];
/// The stamp on rules that a boot restored from a file, until Felix has brought them up to date.
const RESTORED: &str = "0";
const POLL_EVERY: Duration = Duration::from_millis(50);

pub const NO_TOOLS: &str = "this host lacks iptables or ipset, without which Felix cannot write a firewall";

/// Felix runs these programs even when it writes nftables, and panics without them.
pub fn has_tools() -> bool {
    let has = |name| machine::program(name).is_some();
    has("ipset") && ["iptables-restore", "iptables-nft-restore", "iptables-legacy-restore"].into_iter().any(has)
}

/// Felix's tables among those that `nft list tables` printed.
pub fn felix_tables(listed: &str) -> impl Iterator<Item = &str> {
    listed.lines().filter_map(|line| line.strip_prefix("table ")).filter(|name| NFT_TABLES.contains(name))
}

/// `None` if this host lacks the program, or its kernel lacks that backend or address family, which so holds no rule.
async fn list(program: &str, arguments: &[&str]) -> Result<Option<String>> {
    match machine::run(program, arguments, "").await {
        Err(error) if error.is::<Elapsed>() => Err(error),
        outcome => Ok(outcome.ok()),
    }
}

/// The back ends in which packets are led to Felix's chains.
pub fn hooked(reading: &Reading) -> BTreeSet<Backend> {
    reading.felix.iter().filter(|rules| rules.is_hooked).map(|rules| rules.backend).collect()
}

/// `serval-agent await-rules`.
pub async fn await_rules(settings: settings::AwaitRules) -> Result<()> {
    let (started, limit) = (Instant::now(), settings.rules_timeout);
    let are_written = |rules: &FelixRules| rules.is_hooked && !rules.ipv6 && !rules.stamps.contains(RESTORED);
    while !netfilter::read_directly().await?.felix.iter().any(are_written) {
        ensure!(started.elapsed() < limit, "Felix has written no rules within {limit:?}");
        sleep(POLL_EVERY).await;
    }
    say("Felix's rules are in the kernel.");
    Ok(())
}

/// `serval-agent keep-dataplane`.
///
/// A Felix that changes between iptables and nftables removes the old rules while it writes the new, which opens the host
/// for a moment. Felix 3.30 leaves the old ones to deny for ever. So a change waits for a boot, when there are none.
/// Between the two back ends of iptables, Felix before 3.33 leaves the old rules too.
pub async fn keep_dataplane(settings: settings::KeepDataplane) -> Result<()> {
    let backends = hooked(&netfilter::read_directly().await?);
    let path = settings.dataplane_file;
    let is_first_start = !path.exists();
    let text = pins(&backends) + &calico::variable_for_felix().await.unwrap_or_default();
    fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
    if let (Some(backend), 1) = (backends.first(), backends.len()) {
        let name = backend.name();
        say(&format!("Felix's rules are in {name}, where they stay until the next boot, whatever its settings say."));
        if is_first_start {
            stamp_as_restored(*backend).await.context("cannot mark the restored rules")?;
        }
    }
    Ok(())
}

/// Rules that are there before Felix first starts were saved in an earlier boot, and may allow what policy now denies.
/// This adds a rule that does nothing to one of their chains. Felix removes it with its first write, which `await-rules`
/// can then wait for.
async fn stamp_as_restored(backend: Backend) -> Result<()> {
    let stamp = format!("{STAMP_KEY}={RESTORED}");
    if backend == Backend::Native {
        let rule = format!("add rule ip calico filter-cali-INPUT counter comment \"{stamp}\"");
        return machine::run("nft", &[&rule], "").await.map(drop);
    }
    // A system with one back end may have only the plain name.
    let program = if machine::program(backend.name()).is_some() { backend.name() } else { "iptables" };
    machine::run(program, &["--wait", "-A", "cali-INPUT", "-m", "comment", "--comment", &stamp], "").await.map(drop)
}

/// The variables that keep Felix in `backends`. Where its rules are on both sides of a choice, its settings decide.
fn pins(backends: &BTreeSet<Backend>) -> String {
    let [legacy, nft, native] = [Backend::Legacy, Backend::Nft, Backend::Native].map(|one| backends.contains(&one));
    let mode = match (legacy || nft, native) {
        (true, false) => "FELIX_NFTABLESMODE=Disabled\n",
        (false, true) => "FELIX_NFTABLESMODE=Enabled\n",
        _ => "",
    };
    let flavour = match (legacy, nft) {
        (true, false) => "FELIX_IPTABLESBACKEND=legacy\n",
        (false, true) => "FELIX_IPTABLESBACKEND=nft\n",
        _ => "",
    };
    format!("{mode}{flavour}")
}

/// Removes Felix's rules, chains, tables and sets, and nothing else. Returns whether there were any.
pub async fn remove() -> Result<bool> {
    // Without the capability the programs below see no rules, which must not be taken for gone.
    netfilter::read_directly().await?;
    let found = remove_from_iptables().await? | remove_from_nftables().await?;
    if let Some(left) = netfilter::read_directly().await?.felix.first() {
        bail!("some are in {}, and this host lacks the programs that remove them", left.backend.name());
    }
    Ok(found)
}

async fn remove_from_nftables() -> Result<bool> {
    let tables = list("nft", &["list", "tables"]).await?.unwrap_or_default();
    for table in felix_tables(&tables) {
        machine::run("nft", &["delete", "table", table], "").await?;
    }
    Ok(felix_tables(&tables).count() > 0)
}

async fn remove_from_iptables() -> Result<bool> {
    let mut found = false;
    let mut apply = async |program: &str, arguments: &[&str], script: String| {
        if !script.is_empty() {
            machine::run(program, arguments, &script).await?;
            found = true;
        }
        anyhow::Ok(())
    };
    for program in IPTABLES {
        let saved = list(&format!("{program}-save"), &[]).await?.unwrap_or_default();
        apply(&format!("{program}-restore"), &["--noflush", "--wait"], removal(&saved)).await?;
    }
    let sets = list("ipset", &["list", "-name"]).await?.unwrap_or_default();
    let sets = sets.lines().filter(|name| SET_PREFIXES.iter().any(|prefix| name.starts_with(prefix)));
    apply("ipset", &["restore"], sets.map(|name| format!("destroy {name}\n")).collect()).await?;
    Ok(found)
}

/// The input for `iptables-restore --noflush` that takes Felix's part out of what `iptables-save` printed.
fn removal(saved: &str) -> String {
    let mut script = String::new();
    for table in saved.split_inclusive("\nCOMMIT\n") {
        let Some(name) = table.lines().find(|line| line.starts_with('*')) else { continue };
        let chains = table.lines().filter_map(|line| line.strip_prefix(':')?.split(' ').next());
        let chains: Vec<_> = chains.filter(|chain| chain.starts_with(CHAIN_PREFIX)).collect();
        let rules = table.lines().filter_map(|line| line.strip_prefix("-A "));
        let rules = rules.filter(|rule| !rule.starts_with(CHAIN_PREFIX) && rule.contains(RULE_MARK));
        // Declaring a chain empties it.
        let steps: String = (chains.iter().map(|chain| format!(":{chain} - [0:0]\n")))
            .chain(rules.map(|rule| format!("-D {rule}\n")))
            .chain(chains.iter().map(|chain| format!("-X {chain}\n")))
            .collect();
        if !steps.is_empty() {
            script += &format!("{name}\n{steps}COMMIT\n");
        }
    }
    script
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAVED: &str = "# Generated\n*nat\n:OUTPUT ACCEPT [0:0]\n-A OUTPUT -j RETURN\nCOMMIT\n# Completed\n\
        *filter\n:INPUT DROP [0:0]\n:california - [0:0]\n:cali-INPUT - [0:0]\n:cali-fh-eth0 - [0:0]\n\
        -A INPUT -m comment --comment \"cali:abc\" -j cali-INPUT\n-A INPUT -j california\n\
        -A cali-fh-eth0 -m comment --comment \"cali:def\" -j DROP\nCOMMIT\n";

    #[test]
    fn only_felixs_part_is_removed() {
        let expected = "*filter\n:cali-INPUT - [0:0]\n:cali-fh-eth0 - [0:0]\n\
            -D INPUT -m comment --comment \"cali:abc\" -j cali-INPUT\n-X cali-INPUT\n-X cali-fh-eth0\nCOMMIT\n";
        assert_eq!(removal(SAVED), expected);
    }

    #[test]
    fn only_a_choice_that_the_kernel_settles_is_pinned() {
        let pins = |backends: &[Backend]| pins(&backends.iter().copied().collect());
        assert_eq!(pins(&[]), "");
        assert_eq!(pins(&[Backend::Nft]), "FELIX_NFTABLESMODE=Disabled\nFELIX_IPTABLESBACKEND=nft\n");
        assert_eq!(pins(&[Backend::Legacy, Backend::Nft]), "FELIX_NFTABLESMODE=Disabled\n");
        assert_eq!(pins(&[Backend::Legacy, Backend::Native]), "FELIX_IPTABLESBACKEND=legacy\n");
        assert_eq!(pins(&[Backend::Native]), "FELIX_NFTABLESMODE=Enabled\n");
    }
}
