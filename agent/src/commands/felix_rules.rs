//! Takes Felix's rules and sets out of the kernel, or only the rules of a break-glass.

use anyhow::{Context, Result, bail};
use serval_explain::OPENING_MARK;
use serval_netfilter::{FelixRules, FirewallBackend};
use tokio::time::error::Elapsed;

use crate::machine::{
    firewall::{self, CHAIN_PREFIX, RULE_MARK},
    program,
};

/// Felix may have used either backend, and the plain names lead to only one of them.
const IPTABLES: [&str; 6] =
    ["iptables-legacy", "iptables-nft", "iptables", "ip6tables-legacy", "ip6tables-nft", "ip6tables"];

/// `None` if this host lacks the program, or its kernel lacks that backend or address family, which so holds no rule.
async fn list(program: &str, arguments: &[&str]) -> Result<Option<String>> {
    match program::run(program, arguments, "").await {
        Err(error) if error.is::<Elapsed>() => Err(error),
        outcome => Ok(outcome.ok()),
    }
}

/// Removes Felix's rules, chains, tables and sets, and nothing else. Returns whether there were any.
pub async fn remove() -> Result<bool> {
    // Without the capability the programs below see no rules, which must not be taken for gone.
    firewall::read().await?;
    let found = remove_from_iptables().await? | remove_from_nftables().await?;
    if let Some(left) = firewall::read().await?.felix.first() {
        bail!("some are in {}, and this host lacks the programs that remove them", left.backend.name());
    }
    Ok(found)
}

/// `serval-agent shut-openings`. Only a Felix that runs can end a break-glass on time, so none stays in the kernel
/// without one. The next Felix writes those that still stand.
pub async fn remove_openings() -> Result<()> {
    let mut outcome = Ok(());
    for rules in firewall::read().await?.felix {
        outcome = outcome.and(remove_openings_from(&rules).await);
    }
    outcome.context("cannot take the rules of a break-glass out of the kernel")
}

async fn remove_openings_from(FelixRules { backend, ipv6, .. }: &FelixRules) -> Result<()> {
    let family = if *ipv6 { "ip6" } else { "ip" };
    let (program, arguments, script) = if *backend == FirewallBackend::Native {
        let listed = program::run("nft", &["--handle", "list", "table", family, "calico"], "").await?;
        ("nft".to_owned(), &["--file", "-"][..], nft_openings(family, &listed))
    } else {
        let named = backend.name().replacen("ip", family, 1);
        // A system with one back end may have only the plain name.
        let tables = if program::find(&named).is_some() { named } else { format!("{family}tables") };
        let saved = program::run(&format!("{tables}-save"), &[], "").await?;
        (format!("{tables}-restore"), &["--noflush", "--wait"][..], iptables_openings(&saved))
    };
    if !script.is_empty() {
        program::run(&program, arguments, &script).await?;
    }
    Ok(())
}

/// The input for `iptables-restore --noflush` that deletes them from what `iptables-save` printed.
fn iptables_openings(saved: &str) -> String {
    let of_table = |table: &str| {
        let name = table.lines().find(|line| line.starts_with('*'))?;
        let rules =
            table.lines().filter_map(|line| line.strip_prefix("-A ")).filter(|rule| rule.contains(OPENING_MARK));
        let steps = String::from_iter(rules.map(|rule| format!("-D {rule}\n")));
        (!steps.is_empty()).then(|| format!("{name}\n{steps}COMMIT\n"))
    };
    saved.split_inclusive("\nCOMMIT\n").filter_map(of_table).collect()
}

/// The input for `nft` that deletes them from a table that it has listed with handles.
fn nft_openings(family: &str, listed: &str) -> String {
    let (mut chain, mut script) = ("", String::new());
    for line in listed.lines().map(str::trim) {
        if let Some(rest) = line.strip_prefix("chain ") {
            chain = rest.split(' ').next().unwrap_or_default();
        } else if let Some((_, handle)) = line.rsplit_once("# handle ").filter(|(rule, _)| rule.contains(OPENING_MARK))
        {
            script += &format!("delete rule {family} calico {chain} handle {handle}\n");
        }
    }
    script
}

async fn remove_from_nftables() -> Result<bool> {
    let tables = list("nft", &["list", "tables"]).await?.unwrap_or_default();
    for table in firewall::felix_tables(&tables) {
        program::run("nft", &["delete", "table", table], "").await?;
    }
    Ok(firewall::felix_tables(&tables).count() > 0)
}

async fn remove_from_iptables() -> Result<bool> {
    let mut found = false;
    let mut apply = async |program: &str, arguments: &[&str], script: String| {
        if !script.is_empty() {
            program::run(program, arguments, &script).await?;
            found = true;
        }
        anyhow::Ok(())
    };
    for program in IPTABLES {
        let saved = list(&format!("{program}-save"), &[]).await?.unwrap_or_default();
        apply(&format!("{program}-restore"), &["--noflush", "--wait"], removal(&saved)).await?;
    }
    let sets = list("ipset", &["list", "-name"]).await?.unwrap_or_default();
    let sets = sets.lines().filter(|name| firewall::is_felixs_set(name));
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
    fn a_policy_that_is_named_like_an_opening_keeps_its_rules() {
        let denial = r#"cali-pi-a -m comment --comment "Policy default.serval-break-glass ingress" -j DROP"#;
        let opening = r#"cali-pi-b -m comment --comment "serval-break-glass=1" -j RETURN"#;
        let saved = format!("*filter\n-A {denial}\n-A {opening}\nCOMMIT\n");
        assert_eq!(iptables_openings(&saved), format!("*filter\n-D {opening}\nCOMMIT\n"));
    }

    #[test]
    fn only_felixs_part_is_removed() {
        let expected = "*filter\n:cali-INPUT - [0:0]\n:cali-fh-eth0 - [0:0]\n\
            -D INPUT -m comment --comment \"cali:abc\" -j cali-INPUT\n-X cali-INPUT\n-X cali-fh-eth0\nCOMMIT\n";
        assert_eq!(removal(SAVED), expected);
    }
}
