//! The cluster as seen through watches.
//!
//! Reading something starts a watch on exactly that, and a watch that nobody reads any more is ended. So every input
//! leads back to the NonClusterHost without a list of inputs to keep, and nothing else is held in memory.

use std::{sync::Arc, time::Duration};

use kube::{Client, api::PartialObjectMeta, runtime::watcher::Config};
use serval_enrollment::certificate::SIGNER;
use serval_k8s::{
    kinds::{self, Key, Kind},
    object::{self, Object},
};
use serval_plan::{Inputs, ReadError, names};
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    joins::PendingJoin,
    replica::Replica,
    signer,
    watch::{Watcher, api, follow_apis},
    watches::{Watch, Watches},
};

/// Hosts join in thousands. Their count, joins and requests are acted on this often at most.
const HOSTS_PACE: Duration = Duration::from_secs(1);

pub struct Cache {
    client: Client,
    objects: Watches<Key, Arc<Object>>,
    /// Nothing is kept of a host, so that ten thousand of them cost only their names.
    hosts: Watches<Kind, ()>,
    /// The gateway's pods, by namespace.
    replicas: Watches<String, Replica>,
    joins: Watches<(), Arc<PendingJoin>>,
    /// The uid of each certificate request that has no answer.
    requests: Watches<(), Option<String>>,
    /// Told whenever a read would give another answer.
    pub changed: Arc<Notify>,
    hosts_changed: Arc<Notify>,
    /// Told whenever the cluster may serve other kinds than before.
    pub apis_changed: watch::Sender<()>,
    _tasks: [AbortOnDropHandle<()>; 3],
}

impl Cache {
    pub fn new(client: Client) -> Self {
        let changed = Arc::new(Notify::new());
        let hosts_changed = Arc::new(Notify::new());
        let apis_changed = watch::Sender::new(());
        let tasks = [
            tokio::spawn(pace(hosts_changed.clone(), changed.clone())),
            tokio::spawn(follow_apis(client.clone(), kinds::CRD, apis_changed.clone())),
            tokio::spawn(follow_apis(client.clone(), kinds::API_SERVICE, apis_changed.clone())),
        ];
        Self {
            client,
            objects: Watches::new(),
            hosts: Watches::new(),
            replicas: Watches::new(),
            joins: Watches::new(),
            requests: Watches::new(),
            changed,
            hosts_changed,
            apis_changed,
            _tasks: tasks.map(AbortOnDropHandle::new),
        }
    }

    pub fn replicas(&self, namespace: &str) -> Result<Vec<Replica>, ReadError> {
        let start = || {
            let api = api::<Object>(self.client.clone(), kinds::POD, Some(namespace));
            let config = Config::default().labels(&format!("k8s-app={}", names::GATEWAY)).page_size(50);
            Watch::start(self.watcher("the gateway's pods", &self.changed), api, config, Replica::of)
        };
        self.replicas.read(namespace.to_owned(), start, |replicas| replicas.values().cloned().collect())
    }

    pub fn joins(&self) -> Result<Vec<Arc<PendingJoin>>, ReadError> {
        let start = || {
            let api = api::<PartialObjectMeta>(self.client.clone(), kinds::CONFIG_MAP, Some(names::HOSTS_NAMESPACE));
            let config = Config::default().labels(&format!("{}={}", names::ROLE_LABEL, names::JOIN_ROLE));
            let keep = |envelope: PartialObjectMeta| Arc::new(PendingJoin::of(envelope.metadata));
            Watch::start(self.watcher("join strings", &self.hosts_changed), api, config, keep)
        };
        self.joins.read((), start, |joins| joins.values().cloned().collect())
    }

    /// The names of the hosts' certificate requests that have no answer.
    pub fn waiting_requests(&self) -> Result<Vec<String>, ReadError> {
        let start = || {
            let api = api::<Object>(self.client.clone(), kinds::CSR, None);
            let config = Config::default().fields(&format!("spec.signerName={SIGNER}")).page_size(100);
            let keep = |request: Object| object::parse(&request).ok().filter(signer::is_waiting)?.metadata.uid;
            Watch::start(self.watcher("certificate requests", &self.hosts_changed), api, config, keep)
        };
        self.requests.read((), start, |requests| {
            requests.iter().filter(|(_, uid)| uid.is_some()).map(|(name, _)| name.clone()).collect()
        })
    }

    /// Ends the watches that were not read since the last call.
    pub fn sweep(&self) {
        self.objects.sweep();
        self.hosts.sweep();
        self.replicas.sweep();
        self.joins.sweep();
        self.requests.sweep();
    }

    fn watcher<T: Clone + PartialEq>(&self, what: &str, changed: &Arc<Notify>) -> Watcher<T> {
        Watcher::new(what.to_owned(), changed.clone(), self.apis_changed.subscribe())
    }
}

impl Inputs for Cache {
    fn get(&self, key: &Key) -> Result<Option<Arc<Object>>, ReadError> {
        let start = || {
            let api = api::<Object>(self.client.clone(), key.kind, key.namespace.as_deref());
            // By name, so that RBAC can grant exactly this object.
            let config = Config::default().fields(&format!("metadata.name={}", key.name));
            Watch::start(self.watcher(&key.to_string(), &self.changed), api, config, Arc::new)
        };
        self.objects.read(key.clone(), start, |objects| objects.get(&key.name).cloned())
    }

    fn count_hosts(&self, kind: Kind) -> Result<i64, ReadError> {
        let start = || {
            let api = api::<PartialObjectMeta>(self.client.clone(), kind, None);
            let (label, value) = names::HOST_SELECTOR;
            let config = Config::default().labels(&format!("{label}={value}"));
            Watch::start(self.watcher("HostEndpoints", &self.hosts_changed), api, config, drop)
        };
        self.hosts.read(kind, start, |hosts| hosts.len() as i64)
    }
}

async fn pace(unpaced: Arc<Notify>, paced: Arc<Notify>) {
    loop {
        unpaced.notified().await;
        paced.notify_one();
        sleep(HOSTS_PACE).await;
    }
}
