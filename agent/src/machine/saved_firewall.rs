//! The files from which distributions restore a saved firewall at boot. One that was saved on a joined host holds Felix's
//! rules too.

use std::{
    fs::{self, File, Metadata},
    io::{self, Read},
    os::unix::fs::{MetadataExt, chown},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serval_netfilter::{BARRING_TABLE_PREFIX, COUNTING_TABLE_PREFIX};

use super::{
    firewall::{self, CHAIN_PREFIX, RULE_MARK, is_felixs_set},
    network, program,
};
use crate::files;

/// What `iptables-save`, `ipset save` and `nft list ruleset` printed.
const FILES: [&str; 16] = [
    // Debian and Ubuntu.
    "/etc/iptables/rules.v4",
    "/etc/iptables/rules.v6",
    "/etc/iptables/ipsets",
    "/etc/nftables.conf",
    "/etc/iptables.rules",
    "/etc/iptables.up.rules",
    "/etc/network/iptables.up.rules",
    // RHEL and its relatives.
    "/etc/sysconfig/iptables",
    "/etc/sysconfig/ip6tables",
    "/etc/sysconfig/ipset",
    "/etc/sysconfig/nftables.conf",
    // Arch.
    "/etc/iptables/iptables.rules",
    "/etc/iptables/ip6tables.rules",
    "/etc/ipset.conf",
    // Gentoo.
    "/var/lib/iptables/rules-save",
    "/var/lib/ip6tables/rules-save",
];
/// RHEL saves each set in a file of its own, `NAME.set`.
const SET_FOLDER: &str = "/etc/sysconfig/ipset.d";
const MAX_SET_FILES: usize = 8192;
/// Some 400,000 rules. A larger file is an error.
const MAX_FILE_BYTES: u64 = 64 * 1024 * 1024;

/// Those that exist.
pub fn paths() -> Vec<PathBuf> {
    let names =
        fs::read_dir(SET_FOLDER).into_iter().flatten().flatten().filter_map(|file| file.file_name().into_string().ok());
    let sets = names.filter(|name| is_felixs_set(name) && name.ends_with(".set")).take(MAX_SET_FILES);
    let sets = sets.map(|name| Path::new(SET_FOLDER).join(name));
    FILES.into_iter().map(PathBuf::from).chain(sets).filter(|path| path.is_file()).collect()
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "{} is over {MAX_FILE_BYTES} bytes", path.display());
    Ok(bytes)
}

/// Such an nft prints Serval's own tables in a way that it may fail on. The host's rules in the same file would then be missing.
pub fn loads_rules_with_old_nft() -> bool {
    let mut targets = fs::read_dir("/etc/systemd/system").into_iter().flatten().flatten();
    let is_enabled = targets.any(|wants| wants.path().join("nftables.service").is_symlink());
    let version = || {
        let printed = Command::new(program::find("nft")?).arg("--version").output().ok()?.stdout;
        let printed = String::from_utf8(printed).ok()?;
        let number = printed.strip_prefix("nftables v")?.split_whitespace().next()?;
        number.split('.').map(|part| part.parse().ok()).collect::<Option<Vec<u32>>>()
    };
    is_enabled && version().is_some_and(|version| version < vec![0, 9, 8])
}

/// The IP sets that a line of `iptables-save` names.
pub fn sets_matched_by(line: &str) -> impl Iterator<Item = &str> {
    words_after(line, &["--match-set"])
}

/// Quoted text, which is a comment or a log prefix, does not count.
fn words_after<'a>(line: &'a str, options: &[&str]) -> impl Iterator<Item = &'a str> {
    let words = line.split('"').step_by(2).flat_map(str::split_ascii_whitespace);
    words.clone().zip(words.skip(1)).filter_map(|(option, value)| options.contains(&option).then_some(value))
}

/// Takes Felix's lines out of each file, for `leave`. Nothing would create their sets at the next boot, or update them.
/// `on_change` gets each file that changed, and its copy.
pub fn remove_felixs_lines(mut on_change: impl FnMut(&Path, &Path)) -> Result<()> {
    // The files hold the firewall of the network that the machine boots with.
    let [own, machines] = ["/proc/self", "/proc/1"].map(|process| network::namespace(Path::new(process)));
    if machines != 0 && own != machines {
        return Ok(());
    }
    for path in paths() {
        let saved = read(&path)?;
        let kept = without_felix(&saved);
        if kept != saved {
            // A link stays a link.
            let file = fs::canonicalize(&path)?;
            let metadata = fs::metadata(&file)?;
            let copy = files::saved_firewall_copy(&path);
            replace_like(&copy, &saved, &metadata)?;
            replace_like(&file, &kept, &metadata)?;
            on_change(&path, &copy);
        }
    }
    Ok(())
}

fn replace_like(path: &Path, content: &[u8], like: &Metadata) -> Result<()> {
    files::replace_bytes(path, content)?;
    let restore = || -> io::Result<()> {
        chown(path, Some(like.uid()), Some(like.gid()))?;
        fs::set_permissions(path, like.permissions())
    };
    restore().with_context(|| format!("cannot set the owner and mode of {}", path.display()))
}

/// Every other line stays byte for byte.
fn without_felix(saved: &[u8]) -> Vec<u8> {
    let mut kept = Vec::new();
    // The braces that are open in a table or chain of Felix's, in nft's syntax.
    let mut depth = 0;
    for bytes in saved.split_inclusive(|byte| *byte == b'\n') {
        let text = String::from_utf8_lossy(bytes);
        let line = text.trim();
        if depth > 0 || opens_felixs_block(line) {
            let count = |brace| line.split('"').step_by(2).flat_map(|part| part.matches(brace)).count();
            depth = (depth + count('{')).saturating_sub(count('}'));
        } else if !is_felixs_line(line) {
            kept.extend(bytes);
        }
    }
    kept
}

/// Serval's own tables go with them.
fn opens_felixs_block(line: &str) -> bool {
    let is_own = |name: &str| name.starts_with(COUNTING_TABLE_PREFIX) || name.starts_with(BARRING_TABLE_PREFIX);
    line.strip_suffix(" {").is_some_and(|head| {
        firewall::felix_tables(head).count() > 0
            || head.strip_prefix("table inet ").is_some_and(is_own)
            || head.strip_prefix("chain ").is_some_and(|name| name.starts_with(CHAIN_PREFIX))
    })
}

/// Whether it is one of Felix's chains, rules or sets, or cannot load without one.
fn is_felixs_line(line: &str) -> bool {
    let chains = words_after(line, &["-A", "-j", "-g", "jump", "goto"]).chain(line.strip_prefix(':'));
    let sets = words_after(line, &["--match-set", "create", "add"]);
    !line.starts_with('#')
        && (line.contains(RULE_MARK)
            || chains.into_iter().any(|chain| chain.starts_with(CHAIN_PREFIX))
            || sets.into_iter().any(is_felixs_set))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The lines that start with `!` are Felix's.
    #[track_caller]
    fn assert_removes(marked: &[u8]) {
        let lines = || marked.split_inclusive(|byte| *byte == b'\n');
        let saved: Vec<_> = lines().flat_map(|line| line.strip_prefix(b"!").unwrap_or(line)).copied().collect();
        let kept: Vec<_> = lines().filter(|line| !line.starts_with(b"!")).flatten().copied().collect();
        assert_eq!(without_felix(&saved).escape_ascii().to_string(), kept.escape_ascii().to_string());
    }

    #[test]
    fn only_felixs_rules_and_sets_go() {
        assert_removes(
            b"# caf\xe9 -j cali-INPUT\r\n*filter\n:california - [0:0]\n!:cali-INPUT - [0:0]\n\
            ![1:2] -A INPUT -m comment --comment \"cali:abc\" -j cali-INPUT\n\
            !-A FORWARD -m comment --comment \"cali:def\" -j MARK --set-xmark 0x1\n\
            -A INPUT -i cali-0 -m comment --comment \"not -j cali-INPUT\" -j california\n\
            !-A cali-INPUT -j ACCEPT\n!-A INPUT -m set --match-set cali40s:a src -j ACCEPT\nCOMMIT\n\
            create mine hash:ip\n!create cali60s:a hash:net\n!add cali60s:a ::1\nadd mine 10.0.0.1",
        );
    }

    #[test]
    fn only_felixs_tables_and_chains_go() {
        assert_removes(
            b"!table ip calico {\n!\tset a {\n!\t\telements = { 1,\n!\t\t2 }\n!\t}\n!\tchain b { comment \"}\" }\n!}\n\
            !table inet serval-flows-0a {\n!\tchain seen {\n!\t}\n!}\n\
            !table inet serval-ended-0a {\n!}\n\
            table ip filter {\n\tchain INPUT {\n!\t\tcounter jump cali-INPUT\n\t\tdrop\n\t}\n\
            !\tchain cali-INPUT {\n!\t\taccept\n!\t}\n}\n",
        );
    }
}
