//! The firewall that a Felix has written, as lines that two machines can be compared by.

use std::collections::BTreeSet;

use serval_tests::network::sh;

use crate::world::Host;

/// Left to itself, iptables-save lists the tables in the order in which they were first used.
const RULES_AND_ROUTES: &str = "for table in raw mangle nat filter; do
        for tool in iptables-legacy iptables-nft ip6tables-legacy ip6tables-nft; do $tool-save -t $table; done
    done | sed '/^#/d; s/ \\[[0-9:]*\\]$//' | sed -E '/serval-stamp/s/! --sports [0-9,]*//; s/(cali:|serval-stamp=)[^\" ]*//g'
    ip route show table all | grep -v 'dev eth\\|dev lo' | sort";
const MEMBERS: &str = "ipset save | sed -n '/this-host/d; /^add/p' | sort";

/// The rules, Felix's routes, and the members of the sets that those rules name, without the machine's own addresses.
///
/// It leaves out a policy's chain to which nothing jumps. Felix writes those for a hint, and no packet meets them.
pub fn firewall(host: &Host) -> Vec<String> {
    let [rules, members] = host.machine.inside(|| [RULES_AND_ROUTES, MEMBERS].map(sh));
    let targets: BTreeSet<_> = rules.lines().flat_map(|line| words_after(line, &["-j", "-g"])).collect();
    let is_reachable = |line: &&str| {
        let chain = line.trim_start_matches("-A ").trim_start_matches(':').split(' ').next().unwrap_or_default();
        !chain.starts_with("cali-pi-") && !chain.starts_with("cali-po-") || targets.contains(chain)
    };
    let rules = Vec::from_iter(rules.lines().filter(is_reachable));
    let sets: BTreeSet<_> = rules.iter().flat_map(|line| words_after(line, &["--match-set"])).collect();
    let members = members.lines().filter(|line| words_after(line, &["add"]).any(|set| sets.contains(set)));
    rules.into_iter().chain(members).map(str::to_owned).collect()
}

fn words_after<'a>(line: &'a str, flags: &'static [&str]) -> impl Iterator<Item = &'a str> {
    line.split(' ').zip(line.split(' ').skip(1)).filter(|(flag, _)| flags.contains(flag)).map(|(_, word)| word)
}

/// The lines that only one of the two has.
pub fn differences(firewalls: &[Vec<String>; 2]) -> Vec<&String> {
    let [whole, scoped] = firewalls.each_ref().map(BTreeSet::from_iter);
    whole.symmetric_difference(&scoped).copied().collect()
}
