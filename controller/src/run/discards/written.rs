//! The objects that people write for Typha, and the gateway's pods, as watches show them.

use std::{sync::Arc, time::Instant};

use kube::{Client, core::NotUsed, runtime::watcher::Config};
use serde::Deserialize;
use serval_explain::Progress;
use serval_fleet::discarded::Reading;
use serval_k8s::{
    calico::CalicoApi,
    kinds::{self, Kind},
    object::Object,
};
use serval_plan::{ReadError, names};
use tokio::sync::{Notify, watch};

use super::findings::{Doubt, Findings, Objects, Written};
use crate::run::{
    watch::{Watcher, api},
    watches::{Watch, Watches},
};

/// Objects in one page of a list. A tenant can make each as large as etcd allows, but writes no HostEndpoint.
const PAGE: u32 = 20;
const PAGE_OF_ENDPOINTS: u32 = 200;

/// All that is read of a spec.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    staged_action: String,
    node: String,
}

type Stored = kube::core::Object<Option<Spec>, NotUsed>;

fn written(Stored { metadata, spec, .. }: Stored) -> Written {
    Written {
        version: metadata.resource_version.as_ref().and_then(|text| text.parse().ok()).unwrap_or(u64::MAX),
        is_withheld: spec.is_some_and(|spec| spec.staged_action == "Delete"),
        reading: Reading::of(&metadata),
    }
}

fn endpoint(stored: Stored) -> Written {
    let has_node = stored.spec.as_ref().is_some_and(|spec| !spec.node.is_empty());
    let written = written(stored);
    if has_node { written } else { Written { reading: Reading::Broken, ..written } }
}

pub struct Watched {
    client: Client,
    apis_changed: watch::Receiver<()>,
    /// Told whenever a read would give another answer.
    pub changed: Arc<Notify>,
    objects: Watches<Kind, Written>,
    /// Whether each pod is running, and whether it is ready.
    pods: Watches<(), (bool, bool)>,
}

impl Watched {
    pub fn new(client: Client, apis_changed: watch::Receiver<()>) -> Self {
        Self { client, apis_changed, changed: Arc::default(), objects: Watches::new(), pods: Watches::new() }
    }

    fn watcher<T: Clone + PartialEq>(&self, kind: Kind) -> Watcher<T> {
        Watcher::new(kind.plural.to_owned(), self.changed.clone(), self.apis_changed.clone())
    }

    /// The names of those that are running. One that becomes ready has news, so that counts as a change.
    pub fn replicas(&self, namespace: &str) -> Vec<String> {
        let keep = |pod: Object| {
            let status = &pod.data["status"];
            let is_running = status["phase"] == "Running" && pod.metadata.deletion_timestamp.is_none();
            (is_running, status["containerStatuses"][0]["ready"] == true)
        };
        let start = || {
            let config = Config::default().labels(&format!("k8s-app={}", names::GATEWAY)).page_size(PAGE);
            Watch::start(self.watcher(kinds::POD), api(self.client.clone(), kinds::POD, Some(namespace)), config, keep)
        };
        let running = self.pods.read((), start, |pods| {
            pods.iter().filter(|(_, (is_running, _))| *is_running).map(|(name, _)| name.clone()).collect()
        });
        running.unwrap_or_default()
    }

    fn read<V>(&self, kind: Kind, view: impl FnOnce(&Objects) -> V) -> Result<V, ReadError> {
        let start = || {
            let is_endpoint = kind.name == kinds::HOST_ENDPOINTS[0].name;
            let config = Config::default().page_size(if is_endpoint { PAGE_OF_ENDPOINTS } else { PAGE });
            let keep = if is_endpoint { endpoint } else { written };
            Watch::start(self.watcher(kind).across_namespaces(), api(self.client.clone(), kind, None), config, keep)
        };
        self.objects.read(kind, start, view)
    }

    pub fn has_endpoints(&self, calico: Option<CalicoApi>) -> bool {
        calico.is_some_and(|calico| self.read(calico.stored(kinds::HOST_ENDPOINTS), |all| !all.is_empty()) == Ok(true))
    }

    /// Compares every kind that can be read with what a replica has. What is known of another kind stays as it is.
    pub fn weigh(&self, calico: Option<CalicoApi>, findings: &mut Findings, progress: Option<&Progress>) -> Doubt {
        let Some(calico) = calico else { return Doubt::None };
        let mut doubt = Doubt::None;
        for versions in kinds::RULES.into_iter().chain(kinds::STAGED_POLICIES).chain([kinds::HOST_ENDPOINTS]) {
            let kind = calico.stored(versions);
            let mut weigh = |objects: &Objects| findings.weigh(kind.name, objects, progress, Instant::now());
            doubt = doubt.max(match self.read(kind, &mut weigh) {
                Err(ReadError::Unserved) => weigh(&Objects::new()),
                weighed => weighed.unwrap_or(Doubt::None),
            });
        }
        // After a migration, this ends the watches of the other API group.
        self.objects.sweep();
        doubt
    }
}
