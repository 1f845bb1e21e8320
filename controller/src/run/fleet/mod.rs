//! The controller's work for hosts: it keeps the inventory, answers groups' claims, and removes hosts that are gone.

mod admission;
mod claims;
mod expiry;
mod known;
mod removal;
mod roll_call;

use std::{
    cell::RefCell,
    collections::{BTreeSet, HashSet},
    convert::Infallible,
};

use anyhow::{Context, Result};
use serval_fleet::endpoints;
use serval_k8s::{api::Api, calico::CalicoApi, kinds::Kind};
use tokio::sync::watch;

use self::known::Known;
use super::metrics::Metrics;

/// What the roll call and the claims share.
struct Fleet<'a> {
    api: &'a Api,
    metrics: &'a Metrics,
    known: Known,
    attendance: RefCell<Attendance>,
}

/// What the last roll call found.
#[derive(Default)]
struct Attendance {
    connected: HashSet<String>,
    /// Hosts that have been gone for their group's time, and stay only because that may be an outage.
    overdue: HashSet<String>,
    /// Those of them whose name, address or place a new machine is waiting for.
    in_the_way: HashSet<String>,
}

/// What the fleet's loops get from the rest of the controller, and give to it.
pub struct Links {
    pub typha_namespace: String,
    pub apis_changed: watch::Receiver<()>,
    pub calico: watch::Receiver<Option<CalicoApi>>,
    /// Nothing is done while there is no gateway.
    pub is_wanted: watch::Receiver<bool>,
    /// The hosts whose credential is on more than one machine.
    pub cloned: watch::Sender<BTreeSet<String>>,
}

pub async fn run(api: Api, metrics: &Metrics, mut links: Links) -> Infallible {
    loop {
        if links.is_wanted.wait_for(|is_wanted| *is_wanted).await.is_err() {
            return std::future::pending().await;
        }
        let known = Known::new(api.client.clone(), links.apis_changed.clone(), links.calico.clone());
        let fleet = Fleet { api: &api, metrics, known, attendance: RefCell::default() };
        tokio::select! {
            never = roll_call::run(&fleet, &links.typha_namespace, &links.cloned) => return never,
            never = claims::run(&fleet) => return never,
            _ = links.is_wanted.wait_for(|is_wanted| !is_wanted) => {}
        }
    }
}

impl Fleet<'_> {
    fn writable_endpoints(&self) -> Result<Kind> {
        endpoints::writable_in(self.known.calico().context("Calico's HostEndpoints cannot be read yet")?)
    }
}
