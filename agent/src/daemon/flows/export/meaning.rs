//! What the host's store adds to a reading: who its peers are, and which rules it hit.

use std::time::Instant;

use ipnet::IpNet;
use serval_explain::{FlowJudge, PeerDirectory};
use serval_flows::{Decider, Decision, Flow, FlowPeer, PolicyOutcome, RuleHits};
use serval_protocol::content::Digest;

use super::record::action;
use crate::{machine::clock, store::StoreView};

/// Reading a store that keeps changing may take one part in so many of a core.
const CPU_SHARE: u32 = 100;

/// The directory of the latest store that could be afforded.
#[derive(Default)]
pub struct PeerNames(Option<KnownPeers>);

struct KnownPeers {
    directory: PeerDirectory,
    store: Digest,
    /// When the time that it took to make will have been earned back.
    paid_at: Instant,
}

impl PeerNames {
    pub fn peer(&mut self, view: &StoreView, end: IpNet) -> Option<FlowPeer> {
        self.0.take_if(|known| known.store != view.digest && known.paid_at <= Instant::now());
        let read = || {
            let before = clock::thread_cpu();
            let directory = PeerDirectory::of(&view.cluster());
            let paid_at = Instant::now() + clock::thread_cpu().saturating_sub(before) * CPU_SHARE;
            KnownPeers { directory, store: view.digest, paid_at }
        };
        self.0.get_or_insert_with(read).directory.peer(end)
    }
}

/// `judge` finds the rules that match on the way too, such as those that pass. A flow that met an earlier policy than
/// the judge's counts only for the rule that decided it. A rule can be listed more than once.
pub fn rule_hits(flows: &[Flow], judge: Option<&FlowJudge>) -> Vec<RuleHits> {
    let met_it = |flow: &&Flow| judge.is_some_and(|judge| flow.decision.as_deref() == Some(&judge.decide(&flow.key)));
    let (current, earlier): (Vec<_>, Vec<_>) = flows.iter().filter(|flow| flow.tally.count > 0).partition(met_it);
    let decided = earlier.into_iter().filter_map(|flow| match flow.decision.as_deref()? {
        Decision { outcome, decider: Decider::Rule(place) } => Some(RuleHits {
            place: place.clone(),
            action: action(*outcome == PolicyOutcome::Allowed).to_owned(),
            count: flow.tally.count,
            is_uncertain: false,
        }),
        _ => None,
    });
    decided.chain(judge.map(|judge| judge.rule_hits(current)).unwrap_or_default()).collect()
}
