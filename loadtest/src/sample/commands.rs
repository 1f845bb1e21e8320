//! The steps of `servalctl exposure` and `servalctl diff` from the fetched store to the text.

use std::{collections::BTreeMap, thread};

use anyhow::{Result, anyhow};
use serval_audit::{
    diff::{ComparedState, PolicyDiff},
    exposure::{ExposureQuery, FleetExposure, FleetListeners},
    refitted,
};
use serval_explain::{
    ClusterPolicy, HostFacts,
    exact::{ConnectionSpace, FleetAnalysis},
};
use serval_flows::{FlowQuery, FlowTopic, SurveyEvent};
use serval_objects::ObjectFiles;

/// Asks some hosts, or all if none is named, and passes on each event.
pub type AskHosts<'a> = &'a (dyn Fn(Vec<String>, FlowQuery, &mut dyn FnMut(SurveyEvent)) -> Result<()> + Sync);

pub struct FetchedFleet<'a> {
    pub entries: Vec<(&'a [u8], &'a [u8])>,
    pub facts: &'a BTreeMap<String, HostFacts>,
    pub ask: AskHosts<'a>,
}

pub struct PrintedAnswer {
    pub text: String,
    /// False if the budget did not cover it.
    pub is_complete: bool,
    /// Those that it lists, or that have a change.
    pub hosts: usize,
    pub flows_cut: u64,
    /// Of the analysis, whose budget is counted in those.
    pub steps: u64,
}

impl FetchedFleet<'_> {
    pub fn exposure(&self) -> Result<PrintedAnswer> {
        thread::scope(|scope| {
            let listening = scope.spawn(|| {
                let mut listeners = FleetListeners::default();
                let query = FlowQuery { topic: FlowTopic::Listening, ..FlowQuery::default() };
                (self.ask)(Vec::new(), query, &mut |event| listeners.take(event)).map(|()| listeners)
            });
            let overlay = ObjectFiles::default().over(self.entries.iter().copied(), false)?;
            let facts = refitted(self.facts, self.entries.iter().copied(), overlay.entries());
            let (space, cluster) = (ConnectionSpace::default(), ClusterPolicy::read(overlay.entries()));
            let analysis = FleetAnalysis::new(&space, &cluster, &facts, None);
            let mut exposure = FleetExposure::of(&analysis, &ExposureQuery::default(), &|_| None)?;
            exposure.warn_of_blind_spots(overlay.entries(), &facts);
            let listeners = listening.join().map_err(|_| anyhow!("the survey of listeners crashed"))??;
            exposure.mark_listeners(&listeners, |host| facts.contains_key(host));
            Ok(PrintedAnswer {
                text: exposure.text(),
                is_complete: exposure.complete,
                hosts: exposure.hosts().count(),
                flows_cut: 0,
                steps: space.steps_taken(),
            })
        })
    }

    pub fn diff(&self, files: &str) -> Result<PrintedAnswer> {
        let overlay = ObjectFiles::parse("fleet.yaml", files)?.over(self.entries.iter().copied(), false)?;
        let facts = refitted(self.facts, self.entries.iter().copied(), overlay.entries());
        let (space, before) = (ConnectionSpace::default(), ComparedState::of_store(self.entries.clone(), self.facts));
        let mut diff = PolicyDiff::within(&space, &before, &ComparedState::of_files(&overlay, &facts));
        if let Some(mut watch) = diff.flow_watch() {
            for hosts in watch.requests() {
                (self.ask)(hosts, watch.query(), &mut |event| watch.take(event))?;
            }
            diff.flows = Some(watch.finish(None));
        }
        Ok(PrintedAnswer {
            text: diff.text(),
            is_complete: diff.groups.iter().flat_map(|group| &group.changes).all(|change| !change.rows.is_empty()),
            hosts: diff.hosts().len(),
            flows_cut: diff.flows.as_ref().map_or(0, |flows| flows.cut),
            steps: space.steps_taken(),
        })
    }
}
