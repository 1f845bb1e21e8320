//! The cluster as seen through watches.
//!
//! Reading something starts a watch on exactly that, and a watch that nobody reads any more is ended. So every input
//! leads back to the NonClusterHost without a list of inputs to keep, and nothing else is held in memory.

use std::{cell::RefCell, sync::Arc, time::Duration};

use kube::{Client, api::PartialObjectMeta};
use serval_enrollment::certificate::SIGNER;
use serval_fleet::account::ObjectRole;
use serval_k8s::{
    kinds::{self, Kind, ObjectKey},
    object::{self, Object},
};
use serval_plan::{HostReasons, Inputs, ReadError, names};
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    joins::PendingJoin,
    signer,
    summaries::{EndpointSummaries, EndpointSummary, ReplicaSummary},
    watch::{WatchQuery, WatchSource, Watches, follow_apis},
};

/// Hosts join in thousands. Their count, joins and requests are acted on this often at most.
const HOSTS_PACE: Duration = Duration::from_secs(1);

pub struct ClusterCache {
    pub source: WatchSource,
    objects: Watches<Object, Arc<Object>>,
    endpoints: Watches<Object, EndpointSummary>,
    replicas: Watches<Object, ReplicaSummary>,
    joins: Watches<PartialObjectMeta, Arc<PendingJoin>>,
    /// The uid of each certificate request that has no answer.
    requests: Watches<Object, Option<String>>,
    /// What the replicas have said. `None` until they have been asked.
    hosts_needing_more: RefCell<Option<HostReasons>>,
    /// Told whenever a read would give another answer.
    pub changed: Arc<Notify>,
    /// The same for what the claims, and the search for discarded objects, depend on.
    pub claims_changed: Arc<Notify>,
    pub discards_changed: Arc<Notify>,
    _tasks: [AbortOnDropHandle<()>; 3],
}

impl ClusterCache {
    pub fn new(client: Client) -> Self {
        let [changed, hosts_changed, claims_changed, discards_changed] = [(); 4].map(|()| Arc::new(Notify::new()));
        let (tell_apis_changed, apis_changed) = watch::channel(());
        let tasks = [
            tokio::spawn(pace(hosts_changed.clone(), changed.clone())),
            tokio::spawn(follow_apis(client.clone(), kinds::CRD, tell_apis_changed.clone())),
            tokio::spawn(follow_apis(client.clone(), kinds::API_SERVICE, tell_apis_changed)),
        ];
        let source = WatchSource { client, apis_changed };
        let join = |envelope: PartialObjectMeta| Arc::new(PendingJoin::of(envelope.metadata));
        let request = |request: Object| object::parse(&request).ok().filter(signer::is_waiting)?.metadata.uid;
        Self {
            objects: Watches::new(&source, &[&changed], Arc::new),
            endpoints: Watches::new(
                &source,
                &[&hosts_changed, &claims_changed, &discards_changed],
                EndpointSummary::of,
            ),
            replicas: Watches::new(&source, &[&changed, &discards_changed], ReplicaSummary::of),
            joins: Watches::new(&source, &[&hosts_changed], join),
            requests: Watches::new(&source, &[&hosts_changed], request),
            hosts_needing_more: RefCell::default(),
            source,
            changed,
            claims_changed,
            discards_changed,
            _tasks: tasks.map(AbortOnDropHandle::new),
        }
    }

    pub fn endpoints<V>(&self, kind: Kind, view: impl FnOnce(&EndpointSummaries) -> V) -> Result<V, ReadError> {
        self.endpoints.read(WatchQuery::all(kind, None, 200), view)
    }

    pub fn replicas(&self, namespace: &str) -> Result<Vec<ReplicaSummary>, ReadError> {
        let labels = Some(format!("k8s-app={}", names::GATEWAY));
        let query = WatchQuery { labels, ..WatchQuery::all(kinds::POD, Some(namespace), 50) };
        self.replicas.read(query, |replicas| replicas.values().cloned().collect())
    }

    pub fn joins(&self) -> Result<Vec<Arc<PendingJoin>>, ReadError> {
        let labels = Some(ObjectRole::Join.selector());
        let query = WatchQuery { labels, ..WatchQuery::all(kinds::CONFIG_MAP, Some(names::HOSTS_NAMESPACE), 500) };
        self.joins.read(query, |joins| joins.values().cloned().collect())
    }

    /// The names of the hosts' certificate requests that have no answer.
    pub fn waiting_requests(&self) -> Result<Vec<String>, ReadError> {
        let fields = Some(format!("spec.signerName={SIGNER}"));
        self.requests.read(WatchQuery { fields, ..WatchQuery::all(kinds::CSR, None, 100) }, |requests| {
            requests.iter().filter(|(_, uid)| uid.is_some()).map(|(name, _)| name.clone()).collect()
        })
    }

    pub fn set_hosts_needing_more(&self, hosts: Option<HostReasons>) {
        if self.hosts_needing_more.replace(hosts.clone()) != hosts {
            self.changed.notify_one();
        }
    }

    /// Ends the watches that were not read since the last call.
    pub fn sweep(&self) {
        self.objects.sweep();
        self.endpoints.sweep();
        self.replicas.sweep();
        self.joins.sweep();
        self.requests.sweep();
    }
}

impl Inputs for ClusterCache {
    fn get(&self, key: &ObjectKey) -> Result<Option<Arc<Object>>, ReadError> {
        self.objects.read(WatchQuery::one(key), |objects| objects.get(&key.name).cloned())
    }

    fn count_hosts(&self, kind: Kind) -> Result<i64, ReadError> {
        self.endpoints(kind, |all| all.values().filter(|endpoint| endpoint.is_counted).count() as i64)
    }

    fn hosts_needing_more(&self) -> Result<HostReasons, ReadError> {
        self.hosts_needing_more.borrow().clone().ok_or(ReadError::Pending)
    }
}

async fn pace(unpaced: Arc<Notify>, paced: Arc<Notify>) {
    loop {
        unpaced.notified().await;
        paced.notify_one();
        sleep(HOSTS_PACE).await;
    }
}
