//! Felix's IP sets at a boot. Saved rules that name a missing set do not load, and nor do the host's own rules with them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::time::timeout;
use tracing::{info, warn};

use crate::{
    files::{self, StateDir, StateFile},
    machine::{program, saved_firewall},
};

/// The file's first line. Each other line is a set, the most recently seen last.
const FORMAT: &str = "# serval-ip-sets 1";
/// Felix removes ten unused sets a second, so this many are gone a minute after a boot. Older ones are forgotten.
const MAX_REMEMBERED: usize = 512;
/// Each takes some kilobytes of the kernel's memory. Saved rules that name more do not load.
const MAX_CREATED: usize = 8192;
/// Twice this is within the unit's time to start.
const IPSET_DEADLINE: Duration = Duration::from_secs(4);
/// The kernel's limit.
const MAX_NAME_BYTES: usize = 31;
/// Felix's default for `MaxIpsetSize`.
const DEFAULT_CAPACITY: u32 = 1_048_576;
const KINDS: [&str; 4] = ["hash:ip", "hash:ip,port", "hash:net", "hash:net,net"];

/// It shows as the line of `ipset restore` that creates it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct IpSet {
    name: String,
    kind: &'static str,
    /// `ipset restore` fails on a saved set that exists with another capacity.
    capacity: u32,
}

impl IpSet {
    /// The set that Felix gives this name. Felix cannot take over a set of another type.
    fn named(name: &str) -> Option<Self> {
        let id = name.strip_prefix("cali40").or(name.strip_prefix("cali60"))?;
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b":_-".contains(&byte));
        let kind = match id.split(':').next()? {
            // Named ports, and services with their ports.
            "n" | "svc" => "hash:ip,port",
            "this-host" | "all-istio-weps" | "no-flow-offload" => "hash:ip",
            _ => "hash:net",
        };
        (is_plain && name.len() <= MAX_NAME_BYTES).then(|| Self { name: name.into(), kind, capacity: DEFAULT_CAPACITY })
    }

    /// From a line of `ipset save`, if it creates one of Felix's sets.
    fn created_by(line: &str) -> Option<Self> {
        let (name, rest) = line.strip_prefix("create ")?.split_once(' ')?;
        let (kind, options) = rest.split_once(' ')?;
        Self::described(name, kind, options)
    }

    /// From a paragraph of `ipset list`, if it is about one of Felix's sets.
    fn listed_as(paragraph: &str) -> Option<Self> {
        let field = |title| paragraph.lines().find_map(|line| line.strip_prefix(title));
        Self::described(field("Name: ")?, field("Type: ")?, field("Header: ")?)
    }

    fn described(name: &str, kind: &str, options: &str) -> Option<Self> {
        let kind = KINDS.into_iter().find(|known| *known == kind)?;
        let capacity = options.split(' ').skip_while(|word| *word != "maxelem").nth(1)?.parse().ok()?;
        Some(Self { kind, capacity, ..Self::named(name)? })
    }
}

impl fmt::Display for IpSet {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let family = if self.name.starts_with("cali6") { "inet6" } else { "inet" };
        writeln!(out, "create {} {} family {family} maxelem {}", self.name, self.kind, self.capacity)
    }
}

/// The sets that Felix has been seen to have, for rules that are saved somewhere unusual.
pub struct KnownIpSets {
    path: PathBuf,
    sets: Vec<IpSet>,
}

impl KnownIpSets {
    /// A file that is damaged or in another format counts as empty, and is replaced.
    pub fn load(state: &StateDir) -> Self {
        let path = state.path(StateFile::IpSets);
        let text = serval_files::Files::default().text(&path).unwrap_or_default();
        let mut lines = text.lines();
        let count = if lines.next() == Some(FORMAT) { MAX_REMEMBERED } else { 0 };
        Self { sets: lines.filter_map(IpSet::created_by).take(count).collect(), path }
    }

    /// Creates, empty, each missing set that is remembered or that the usual save files name.
    pub async fn create_missing(&self) -> Result<()> {
        let mut wanted = BTreeMap::new();
        for path in saved_firewall::paths() {
            match saved_firewall::read(&path) {
                Ok(bytes) => self.add_named(&String::from_utf8_lossy(&bytes), &mut wanted),
                Err(error) => warn!("{error:#}"),
            }
        }
        for set in &self.sets {
            wanted.entry(set.name.clone()).or_insert_with(|| set.clone());
        }
        if wanted.is_empty() {
            return Ok(());
        }
        for set in present().await? {
            wanted.remove(&set.name);
        }
        if !wanted.is_empty() {
            ipset(&["restore", "-exist"], &wanted.values().map(IpSet::to_string).collect::<String>()).await?;
            info!(sets = wanted.len(), "created empty IP sets, so that saved rules can load");
        }
        Ok(())
    }

    /// A set is as `saved` creates it, else as it was seen, else as its name says.
    fn add_named(&self, saved: &str, wanted: &mut BTreeMap<String, IpSet>) {
        for line in saved.lines() {
            if wanted.len() >= MAX_CREATED {
                return;
            }
            wanted.extend(IpSet::created_by(line).map(|set| (set.name.clone(), set)));
            for set in saved_firewall::sets_matched_by(line).filter_map(IpSet::named) {
                let seen = || self.sets.iter().find(|seen| seen.name == set.name).unwrap_or(&set).clone();
                wanted.entry(set.name.clone()).or_insert_with(seen);
            }
        }
    }

    /// Looks at the kernel's sets, and writes the file if one is new.
    pub async fn update(&mut self) -> Result<()> {
        if let Some(sets) = with_present(&self.sets, present().await?) {
            self.path.parent().map_or(Ok(()), files::create_folder)?;
            files::replace(
                &self.path,
                &format!("{FORMAT}\n{}", sets.iter().map(IpSet::to_string).collect::<String>()),
            )?;
            self.sets = sets;
        }
        Ok(())
    }
}

/// What to remember from now on, if that differs.
fn with_present(remembered: &[IpSet], present: BTreeSet<IpSet>) -> Option<Vec<IpSet>> {
    let present: Vec<_> = present.into_iter().take(MAX_REMEMBERED).collect();
    if present.iter().all(|set| remembered.contains(set)) {
        return None;
    }
    let gone = remembered.iter().filter(|old| present.iter().all(|set| set.name != old.name));
    let mut sets: Vec<_> = gone.chain(&present).cloned().collect();
    Some(sets.split_off(sets.len().saturating_sub(MAX_REMEMBERED)))
}

async fn present() -> Result<BTreeSet<IpSet>> {
    // `ipset save` would print every member too.
    Ok(ipset(&["list", "-terse"], "").await?.split("\n\n").filter_map(IpSet::listed_as).collect())
}

async fn ipset(arguments: &[&str], input: &str) -> Result<String> {
    let ended = timeout(IPSET_DEADLINE, program::run("ipset", arguments, input)).await;
    ended.with_context(|| format!("ipset did not end within {IPSET_DEADLINE:?}"))?
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sets(numbers: std::ops::Range<usize>) -> BTreeSet<IpSet> {
        numbers.map(|number| IpSet::named(&format!("cali40s:{number:04}")).unwrap()).collect()
    }

    #[test]
    fn only_a_new_set_changes_the_list_and_those_gone_longest_make_room() {
        let first = with_present(&[], sets(0..MAX_REMEMBERED)).unwrap();
        assert_eq!(with_present(&first, sets(5..10)), None);
        let present = &sets(0..1) | &sets(1000..1001);
        let second = with_present(&first, present.clone()).unwrap();
        assert_eq!(BTreeSet::from_iter(second), &present | &sets(2..MAX_REMEMBERED));

        let too_many = with_present(&[], sets(0..2 * MAX_REMEMBERED)).unwrap();
        assert_eq!(with_present(&too_many, sets(0..2 * MAX_REMEMBERED)), None);
    }

    #[test]
    fn no_other_set_and_no_other_command_comes_from_a_file() {
        for name in ["mine", "cali4t0", "cali40s:a\ndestroy", "cali40s:a\"", "cali40s:much-too-long-for-the-kernel"] {
            assert_eq!(IpSet::named(name), None);
        }
        assert_eq!(IpSet::created_by("create cali40s:a list:set maxelem 8"), None);
    }
}
