//! Which hosts have everything, from the replicas' receipts. Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serval_listing::Receipt;
use serval_report::Reach;

/// Hosts that are named for one reason. The JSON has all of them.
const MAX_NAMED: usize = 20;

pub fn named(hosts: &[&str]) -> String {
    crate::output::first_of(hosts, MAX_NAMED)
}

/// A host that has been seen connected must confirm, even if it leaves meanwhile.
pub struct Confirmations {
    /// The selected hosts that are labelled as outside the cluster.
    expected: BTreeSet<String>,
    /// The other hosts that count if they are connected. With `None`, any does.
    optional: Option<BTreeSet<String>>,
    /// Each machine that has confirmed, by its host and its agent.
    confirmed: HashSet<(String, Option<u32>)>,
    /// Those of their hosts whose kernel nothing reads.
    unchecked: BTreeSet<String>,
    /// Each host that has been seen, with why it is behind.
    seen: BTreeMap<String, Option<String>>,
}

impl Confirmations {
    pub fn new(expected: BTreeSet<String>, optional: Option<BTreeSet<String>>) -> Self {
        Self { expected, optional, confirmed: HashSet::new(), unchecked: BTreeSet::new(), seen: BTreeMap::new() }
    }

    /// Takes one look at all replicas. Each comes with what it lacks itself.
    pub fn note<'r>(&mut self, replicas: impl Iterator<Item = (&'r [Receipt], Option<&'r str>)> + Clone) {
        let all = replicas.flat_map(|(receipts, lack)| receipts.iter().map(move |receipt| (receipt, lack)));
        let counts = |host| self.expected.contains(host) || self.optional.as_ref().is_none_or(|it| it.contains(host));
        let all = all.filter(|(receipt, _)| counts(&receipt.host));
        let machine = |receipt: &Receipt| (receipt.host.clone(), receipt.agent);
        for reason in self.seen.values_mut().flatten() {
            *reason = "it has lost its connection".to_owned();
        }
        for (receipt, _) in all.clone().filter(|(receipt, _)| receipt.reach == Reach::Felix) {
            self.confirmed.insert(machine(receipt));
            self.unchecked.extend(receipt.unchecked.then(|| receipt.host.clone()));
            self.seen.insert(receipt.host.clone(), None);
        }
        // A replica lists a tunnel that its agent has replaced for a while. Another machine with the name must confirm too.
        for (receipt, lack) in all.filter(|(receipt, _)| !self.confirmed.contains(&machine(receipt))) {
            let reason = lack.unwrap_or(match receipt.reach {
                Reach::Agent => {
                    "its Felix has not taken everything from the agent, or it has not enforced and stored that"
                }
                _ => "it has not read everything from the gateway",
            });
            let fault = receipt.fault.as_ref().map(|fault| format!(" ({fault})")).unwrap_or_default();
            self.seen.insert(receipt.host.clone(), Some(format!("{reason}{fault}")));
        }
    }

    /// The host no longer counts, whatever has been seen of it.
    pub fn forget(&mut self, host: &str) {
        self.expected.remove(host);
        self.unchecked.remove(host);
        self.seen.remove(host);
    }

    pub fn delivered(&self) -> usize {
        self.seen.values().filter(|reason| reason.is_none()).count()
    }

    /// Those whose Felix has everything, and of whose kernel nothing is known.
    pub fn unchecked(&self) -> Vec<&str> {
        self.unchecked.iter().map(String::as_str).collect()
    }

    /// Each with its reason.
    pub fn behind(&self) -> BTreeMap<&str, &str> {
        self.seen.iter().filter_map(|(host, reason)| Some((&**host, reason.as_deref()?))).collect()
    }

    /// For people: who is behind and why, who is gone, and who is unchecked.
    pub fn lines(&self) -> Vec<String> {
        let (behind, gone, unchecked) = (self.behind(), self.gone(), self.unchecked());
        let mut lines = Vec::new();
        for reason in BTreeSet::from_iter(behind.values()) {
            let hosts = Vec::from_iter(behind.iter().filter(|(_, own)| *own == reason).map(|(host, _)| *host));
            lines.push(format!("Behind: {}: {reason}.", named(&hosts)));
        }
        lines.extend((!gone.is_empty()).then(|| format!("Gone: {}.", named(&gone))));
        lines.extend(
            (!unchecked.is_empty())
                .then(|| format!("Unchecked, since nothing reads their kernels: {}.", named(&unchecked))),
        );
        lines
    }

    /// Those that have not been connected at any time of the wait.
    pub fn gone(&self) -> Vec<&str> {
        self.expected.iter().filter(|host| !self.seen.contains_key(*host)).map(String::as_str).collect()
    }
}

#[test]
fn a_host_that_leaves_stays_behind_and_a_replaced_tunnel_holds_nobody_up() {
    let receipt =
        |host: &str, agent, reach| Receipt { host: host.into(), agent: Some(agent), reach, ..Receipt::default() };
    let mut tally = Confirmations::new(["left", "moved", "off", "twins"].map(String::from).into(), Some([].into()));
    let mut look = |receipts: &[Receipt]| {
        tally.note([(receipts, None)].into_iter());
        (tally.delivered(), tally.behind().into_keys().collect::<Vec<_>>().join(" "), tally.gone().join(" "))
    };
    let stale = ["left", "moved", "twins", "unselected"].map(|host| receipt(host, 1, Reach::Replica));
    assert_eq!(look(&stale), (0, "left moved twins".into(), "off".into()));
    let fresh = [receipt("moved", 1, Reach::Felix), receipt("twins", 2, Reach::Felix)];
    assert_eq!(look(&[&fresh, &stale[1..]].concat()), (1, "left twins".into(), "off".into()));
    assert_eq!(look(&[fresh[1].clone(), receipt("twins", 1, Reach::Felix)]), (2, "left".into(), "off".into()));
}
