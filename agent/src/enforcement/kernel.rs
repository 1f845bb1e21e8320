//! What the kernel's rules say of the host, against what Felix was given.

use std::time::{Duration, Instant};

use serval_netfilter::{FelixRules, FirewallBackend, FirewallReading};
use serval_report::Fault;

use super::{coverage::Coverage, finding::Finding};
use crate::{
    config::felix_env,
    files::StateDir,
    machine::{firewall, network},
};

/// For Felix to write what it has been given.
pub const WRITE_PATIENCE: Duration = Duration::from_secs(8);

#[derive(Debug, Clone, Default)]
pub enum KernelState {
    /// Nobody has started `serval-agent netfilter` on this host.
    #[default]
    Unread,
    /// With the reason.
    Unreadable(String),
    Read {
        rules: KernelRules,
        /// Since when Felix has had a stamp that the kernel lacks.
        outdated_since: Option<Instant>,
        /// Whether the rules may have changed since a Felix last wrote them, while none is there to write them.
        is_abandoned: bool,
    },
}

/// Felix's rules for the versions of IP that it is meant to filter.
#[derive(Debug, Clone)]
pub struct KernelRules {
    pub reading: FirewallReading,
    filters_ipv6: bool,
}

impl KernelRules {
    pub fn new(reading: FirewallReading, state: &StateDir) -> Self {
        Self { reading, filters_ipv6: felix_env::filters_ipv6(state) }
    }

    fn versions(&self) -> impl Iterator<Item = bool> {
        [false, true].into_iter().take(1 + usize::from(self.filters_ipv6))
    }

    fn hooked(&self, is_ipv6: bool) -> impl Iterator<Item = &FelixRules> {
        self.reading.felix.iter().filter(move |rules| rules.is_hooked && rules.ipv6 == is_ipv6)
    }

    pub fn leaves_ipv6_unfiltered(&self) -> bool {
        !self.filters_ipv6 && network::has_ipv6() && self.hooked(true).next().is_none()
    }

    pub fn has_stamp(&self, stamp: &str) -> bool {
        self.versions().all(|is_ipv6| self.hooked(is_ipv6).any(|rules| rules.stamps.iter().eq([stamp])))
    }

    /// The first way in which a packet gets past the rules that `coverage` calls for.
    pub fn gap(&self, coverage: &Coverage) -> Option<Finding> {
        let of_version = |is_ipv6| {
            let version = if is_ipv6 { "IPv6" } else { "IPv4" };
            let gap = |rules: &FelixRules| {
                let open = coverage.interfaces.keys().find(|interface| !rules.interfaces.contains(*interface));
                let open = open.map(|interface| format!("Felix has no rules for the interface {interface}"));
                let gap = rules.defects.first().cloned().or(open)?;
                Some(format!("{gap} ({}, {version})", rules.backend.name()))
            };
            let gaps: Option<Vec<_>> = self.hooked(is_ipv6).map(gap).collect();
            gaps.map(|gaps| gaps.into_iter().next().unwrap_or(format!("no {version} packet is led to Felix's rules")))
        };
        let detail = self.versions().filter(|_| !coverage.interfaces.is_empty()).find_map(of_version)?;
        Some(Finding { fault: Fault::RulesMissing, detail })
    }

    pub fn second_backend(&self) -> Option<Finding> {
        let names = Vec::from_iter(firewall::hooked(&self.reading).into_iter().map(FirewallBackend::name));
        let detail = format!("Felix has rules in {}, and only one set follows policy", names.join(" and "));
        (names.len() > 1).then_some(Finding { fault: Fault::SecondBackend, detail })
    }
}

impl KernelState {
    pub fn rules(&self) -> Option<&KernelRules> {
        if let Self::Read { rules, .. } = self { Some(rules) } else { None }
    }

    pub fn outdated_since(&self) -> Option<Instant> {
        if let Self::Read { outdated_since, .. } = self { *outdated_since } else { None }
    }

    pub fn is_abandoned(&self) -> bool {
        matches!(self, Self::Read { is_abandoned: true, .. })
    }

    pub fn findings(&self, coverage: &Coverage, now: Instant) -> Vec<Finding> {
        let (rules, outdated_since) = match self {
            Self::Unread => return Vec::new(),
            Self::Unreadable(cause) => {
                let detail = format!("nothing checks the kernel's rules, which stay as they are: {cause}");
                return vec![Finding { fault: Fault::Unchecked, detail }];
            }
            Self::Read { rules, outdated_since, .. } => (rules, outdated_since),
        };
        let is_late =
            outdated_since.is_some_and(|since| now >= since + WRITE_PATIENCE) && !coverage.interfaces.is_empty();
        let detail = format!("Felix has not written a change that it was given over {WRITE_PATIENCE:?} ago");
        let late = is_late.then_some(Finding { fault: Fault::RulesOutdated, detail });
        rules.gap(coverage).or(late).into_iter().chain(rules.second_backend()).collect()
    }
}
