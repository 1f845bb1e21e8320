//! What the surveys of the replicas and the claims share.

use std::{cell::RefCell, collections::HashSet};

use anyhow::{Context, Result};
use serval_fleet::endpoints;
use serval_k8s::kinds::Kind;

use super::watched::FleetWatches;
use crate::context::LeaderContext;

pub struct FleetContext<'a> {
    pub leader: &'a LeaderContext<'a>,
    pub watches: FleetWatches<'a>,
    pub last_survey: RefCell<LastSurvey>,
}

/// What the last survey of the replicas found.
#[derive(Default)]
pub struct LastSurvey {
    pub connected: HashSet<String>,
    /// Hosts that have been gone for their group's time, and stay only because that may be an outage.
    pub overdue: HashSet<String>,
    /// Those of them whose name, address or place a new machine is waiting for.
    pub in_the_way: HashSet<String>,
}

impl FleetContext<'_> {
    pub fn writable_endpoints(&self) -> Result<Kind> {
        endpoints::writable_in(self.leader.calico.borrow().context("Calico's HostEndpoints cannot be read yet")?)
    }
}
