//! Which hosts a survey asks, and through which streams.

use std::{cmp::Reverse, collections::BTreeSet};

use serval_calico::Selector;
use serval_explain::PeerDirectory;
use serval_survey::{ConnectedHost, SurveyFrame, SurveyOpening};

use crate::fanout::FlowTunnel;

pub struct SurveyPlan {
    /// The answer's first frame.
    pub opening: Vec<u8>,
    /// One for each selected host that is connected.
    pub tunnels: Vec<FlowTunnel>,
}

impl SurveyPlan {
    pub fn new(
        names: &BTreeSet<String>,
        selector: Option<&Selector>,
        directory: &PeerDirectory,
        mut tunnels: Vec<FlowTunnel>,
    ) -> Self {
        let is_named = |host: &str| names.is_empty() || names.contains(host);
        let mut fleet = directory.fleet_selected_by(|labels| {
            selector.is_none_or(|selector| selector.matches(|name| labels.get(name).map(String::as_str)))
        });
        for (host, is_selected) in &mut fleet {
            *is_selected &= is_named(&host.name);
        }
        tunnels.retain(|tunnel| match fleet.binary_search_by(|(host, _)| host.name.cmp(&tunnel.host)) {
            Ok(place) => fleet[place].1,
            Err(_) => selector.is_none() && is_named(&tunnel.host),
        });
        // A host's own credential comes before a mere name. Of its tunnels, an older one is mostly dead.
        let rank = |it: &FlowTunnel| Reverse((it.is_enrolled, it.hindrance.is_none(), it.is_in_sync, it.since));
        tunnels.sort_unstable_by(|one, other| (&one.host, rank(one)).cmp(&(&other.host, rank(other))));
        tunnels.dedup_by(|later, first| later.host == first.host);
        tunnels.shrink_to_fit();

        let connected = tunnels.iter().map(|it| ConnectedHost { name: it.host.clone(), is_enrolled: it.is_enrolled });
        let mut opening = Vec::new();
        SurveyFrame::Opening(SurveyOpening { fleet, connected: connected.collect() }).append_to(&mut opening);
        Self { opening, tunnels }
    }
}
