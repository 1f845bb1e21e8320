//! For how long each host of an ephemeral group has been gone, as far as that is certain. Nothing here does I/O.
//!
//! Time counts against a host only while every replica answers and another host of its group is connected. The clocks
//! are not stored, so they start afresh with each leader: nobody knows who came and went while there was none.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::Duration,
};

use serval_fleet::group::SHORTEST_REMOVAL;

/// After an outage, every agent has had its turn to reconnect within this time.
pub const SETTLING: Duration = SHORTEST_REMOVAL;
/// Hosts whose network fails at one moment are all missed within this time.
const TOGETHER: Duration = Duration::from_secs(90);
/// If at least this many hosts went together, and more than three for each that is left, a site may have been cut off.
const MASS: usize = 10;
/// Such hosts get this long.
const MASS_GRACE: Duration = Duration::from_hours(24);

/// A host of a group. It has an identity, a HostEndpoint, or both.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Member {
    pub host: String,
    /// That of its ServiceAccount. A later host of the same name has a clock of its own.
    pub uid: Option<String>,
}

pub struct Ephemeral {
    pub remove_after: Duration,
    pub members: Vec<Member>,
}

#[derive(Default)]
pub struct AbsenceClocks {
    absences: HashMap<Member, Absence>,
    /// For how long all replicas have been answering.
    answered_for: Option<Duration>,
    /// By group: for how long its hosts have been able to connect.
    reachable_for: HashMap<String, Duration>,
}

#[derive(Default)]
struct Absence {
    /// While all replicas answered.
    seen: Duration,
    /// While its group could connect, too.
    certain: Duration,
}

#[derive(Debug, Default, PartialEq)]
pub struct ExpiryFindings {
    /// Each with its group.
    pub due: Vec<(String, Member)>,
    /// Gone for long enough, but perhaps through an outage of the network.
    pub overdue: Vec<(String, Member)>,
    /// The groups in which time does not count now, and why.
    pub paused: BTreeMap<String, &'static str>,
}

impl AbsenceClocks {
    /// `connected` is `None` unless there is a replica and all have answered. `step` is the time since the last call.
    pub fn advance(
        &mut self,
        step: Duration,
        connected: Option<&HashSet<String>>,
        groups: &BTreeMap<String, Ephemeral>,
    ) -> ExpiryFindings {
        let mut findings = ExpiryFindings::default();
        let mut reachable_for = std::mem::take(&mut self.reachable_for);
        let Some(connected) = connected else {
            self.answered_for = None;
            let with_hosts = groups.iter().filter(|(_, group)| !group.members.is_empty());
            findings
                .paused
                .extend(with_hosts.map(|(name, _)| (name.clone(), "not every replica of the gateway answers")));
            return findings;
        };
        // A stretch of time counts only if it was good at both ends.
        let seen_step = self.answered_for.map_or(Duration::ZERO, |_| step);
        let answered_for = *self.answered_for.insert(self.answered_for.unwrap_or_default() + seen_step);
        let all_members: usize = groups.values().map(|group| group.members.len()).sum();
        let mut absences = std::mem::take(&mut self.absences);
        for (name, Ephemeral { remove_after, members }) in groups {
            let is_reachable = match members.len() {
                0 => continue,
                // A group's only host has no witness in its group, and one host alone is no fleet.
                1 => !connected.is_empty() || all_members == 1,
                _ => members.iter().any(|member| connected.contains(&member.host)),
            };
            let before = reachable_for.remove(name).filter(|_| is_reachable);
            let certain_step = before.map_or(Duration::ZERO, |_| step);
            let streak = before.unwrap_or_default() + certain_step;
            if is_reachable {
                self.reachable_for.insert(name.clone(), streak);
            } else {
                findings
                    .paused
                    .insert(name.clone(), "none of its hosts is connected, which may be an outage of the network");
            }
            let longer = |old: Absence| Absence { seen: old.seen + seen_step, certain: old.certain + certain_step };
            let absent = members.iter().filter(|member| !connected.contains(&member.host));
            let mut absent = Vec::from_iter(absent.map(|it| (it, absences.remove(it).map(longer).unwrap_or_default())));
            absent.sort_by_key(|(_, absence)| absence.seen);
            for (member, absence) in &absent {
                let gone_for_under = |time| absent.partition_point(|(_, other)| other.seen < time);
                let together =
                    gone_for_under(absence.seen + TOGETHER) - gone_for_under(absence.seen.saturating_sub(TOGETHER));
                let is_mass = together >= MASS && together > 3 * (members.len() - absent.len());
                let wait = if is_mass { MASS_GRACE.max(*remove_after) } else { *remove_after };
                if absence.certain >= wait && streak >= SETTLING {
                    findings.due.push((name.clone(), Member::clone(member)));
                } else if absence.seen >= *remove_after && answered_for >= SETTLING {
                    findings.overdue.push((name.clone(), Member::clone(member)));
                    if is_mass {
                        findings
                            .paused
                            .entry(name.clone())
                            .or_insert("most of its hosts went at once, so they get a day");
                    }
                }
            }
            self.absences.extend(absent.into_iter().map(|(member, absence)| (member.clone(), absence)));
        }
        findings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_secs(10);

    struct World {
        clocks: AbsenceClocks,
        groups: BTreeMap<String, Ephemeral>,
    }

    impl World {
        /// A host's group is its first letter. Each is removed after two minutes.
        fn of(hosts: &str) -> Self {
            let mut groups = BTreeMap::<String, Ephemeral>::new();
            for host in hosts.split(' ') {
                let group =
                    groups.entry(host[..1].into()).or_insert(Ephemeral { remove_after: 12 * STEP, members: vec![] });
                group.members.push(Member { host: host.into(), uid: None });
            }
            Self { clocks: AbsenceClocks::default(), groups }
        }

        /// The hosts that are due, and those that are overdue, at the last of so many surveys. None was due before.
        fn after(&mut self, calls: usize, connected: Option<&str>) -> (String, String) {
            let connected = connected.map(|hosts| hosts.split_whitespace().map(str::to_owned).collect());
            let mut all =
                Vec::from_iter((0..calls).map(|_| self.clocks.advance(STEP, connected.as_ref(), &self.groups)));
            let last = all.pop().unwrap();
            assert!(all.iter().all(|findings| findings.due.is_empty()), "{all:?}");
            let names = |list: Vec<(String, Member)>| Vec::from_iter(list.into_iter().map(|(_, it)| it.host)).join(" ");
            (names(last.due), names(last.overdue))
        }
    }

    #[test]
    fn a_host_goes_on_time_and_each_return_starts_its_clock_again() {
        let mut world = World::of("a1 a2 a3");
        world.after(12, Some("a1"));
        assert_eq!(world.after(1, Some("a1 a2")).0, "a3");
        world.groups.get_mut("a").unwrap().members.pop();
        assert_eq!(world.after(13, Some("a1")).0, "a2");
    }

    #[test]
    fn a_new_host_does_not_inherit_the_clock_of_its_name() {
        let mut world = World::of("a1 a2");
        world.after(12, Some("a1"));
        world.groups.get_mut("a").unwrap().members[1].uid = Some("new".into());
        assert_eq!(world.after(13, Some("a1")).0, "a2");
    }

    #[test]
    fn no_outage_expires_anybody_and_all_get_time_to_return() {
        for (outage, overdue) in [(None, ""), (Some(""), "a1 a2 a3"), (Some("b1"), "a1 a2 a3")] {
            let mut world = World::of("a1 a2 a3");
            world.after(12, Some("a1 a2"));
            assert_eq!(world.after(1000, outage), ("".into(), overdue.into()));
            // a3 had 10 s left, and a2 was healthy.
            assert_eq!(world.after(7, Some("a1")).0, "a3");
        }
    }

    #[test]
    fn most_of_a_group_that_goes_at_once_gets_a_day_unless_it_is_replaced() {
        let names =
            |numbers: std::ops::Range<usize>| Vec::from_iter(numbers.map(|number| format!("a{number}"))).join(" ");
        assert_eq!(World::of(&names(0..20)).after(13, Some(&names(0..5))).0, names(5..20));
        assert_eq!(World::of(&names(0..20)).after(24 * 360 + 1, Some(&names(0..4))).0, names(4..20));

        let mut world = World::of(&names(0..20));
        assert_eq!(world.after(100, Some("a0")), ("".into(), names(1..20)));
        world.groups = World::of(&names(0..30)).groups;
        assert_eq!(world.after(1, Some(&format!("a0 {}", names(20..30)))).0, names(1..20));
    }

    #[test]
    fn a_groups_only_host_goes_unless_it_is_one_of_many_that_vanished() {
        assert_eq!(World::of("a1").after(13, Some("")).0, "a1");
        assert_eq!(World::of("a1 b1").after(13, Some("other")).0, "a1 b1");
        assert_eq!(World::of("a1 b1").after(100, Some("")).0, "");
    }
}
