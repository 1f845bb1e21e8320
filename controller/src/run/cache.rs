//! The cluster as seen through watches.
//!
//! Reading something starts a watch on exactly that, and a watch that nobody reads any more is ended. So every input
//! leads back to the NonClusterHost without a list of inputs to keep, and nothing else is held in memory.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap},
    fmt::Debug,
    mem,
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::StreamExt;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ApiResource, DynamicObject, PartialObjectMeta},
    runtime::watcher::{self, Event},
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use serval_enrollment::certificate::SIGNER;
use serval_k8s::{
    api::Failure,
    kinds::{self, Key, Kind},
};
use serval_plan::{Gap, Inputs, names};
use tokio::{
    sync::{Notify, watch},
    task::JoinHandle,
    time::{sleep, timeout},
};
use tracing::{debug, warn};

use super::{backoff, signer};

/// For each page of a list.
const LIST_DEADLINE: Duration = Duration::from_secs(30);
/// A kind can lag its CRD's last event by a moment, so it is asked for this often before we wait for the next event.
const UNSERVED_TRIES: u32 = 3;
/// Hosts join in thousands. Their count, joins and requests are acted on this often at most.
const HOSTS_PACE: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Source {
    One(Key),
    Hosts(Kind),
    /// The gateway's, in this namespace.
    Pods(String),
    /// The envelopes of join strings.
    Joins,
    /// Certificate requests to the signer that hosts use.
    Requests,
}

/// By name. A host has no content, so that ten thousand of them cost only their names.
type Objects = BTreeMap<String, Option<Arc<Value>>>;
type State = Arc<Mutex<Result<Objects, Gap>>>;

/// A task that ends when this is dropped.
pub struct Task(pub JoinHandle<()>);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

struct Watch {
    state: State,
    was_read: bool,
    _task: Task,
}

pub struct Cache {
    client: Client,
    watches: RefCell<HashMap<Source, Watch>>,
    /// Told whenever a read would give another answer.
    pub changed: Arc<Notify>,
    hosts_changed: Arc<Notify>,
    /// Told whenever the cluster may serve other kinds than before.
    apis_changed: watch::Sender<()>,
    tasks: Vec<Task>,
}

impl Cache {
    pub fn new(client: Client) -> Self {
        let (changed, hosts_changed) = (Arc::new(Notify::new()), Arc::new(Notify::new()));
        let (paced, unpaced) = (changed.clone(), hosts_changed.clone());
        let pace = tokio::spawn(async move {
            loop {
                unpaced.notified().await;
                paced.notify_one();
                sleep(HOSTS_PACE).await;
            }
        });
        let apis_changed = watch::Sender::new(());
        Self { client, watches: RefCell::default(), changed, hosts_changed, apis_changed, tasks: vec![Task(pace)] }
    }

    /// Makes kinds that arrive later appear.
    pub fn following_apis(mut self) -> Self {
        for kind in [kinds::CRD, kinds::API_SERVICE] {
            self.tasks.push(Task(tokio::spawn(follow_apis(self.client.clone(), kind, self.apis_changed.clone()))));
        }
        self
    }

    pub fn gateway_pods(&self, namespace: &str) -> Result<Vec<Arc<Value>>, Gap> {
        self.read(Source::Pods(namespace.to_owned()), |pods| pods.values().flatten().cloned().collect())
    }

    pub fn joins(&self) -> Result<Vec<Arc<Value>>, Gap> {
        self.read(Source::Joins, |envelopes| envelopes.values().flatten().cloned().collect())
    }

    /// The names of the hosts' certificate requests that have no answer.
    pub fn waiting_requests(&self) -> Result<Vec<String>, Gap> {
        self.read(Source::Requests, |all| {
            all.iter().filter(|(_, kept)| kept.is_some()).map(|(name, _)| name.clone()).collect()
        })
    }

    /// Ends the watches that were not read since the last call.
    pub fn sweep(&self) {
        self.watches.borrow_mut().retain(|_, watch| mem::take(&mut watch.was_read));
    }

    fn read<T>(&self, source: Source, view: impl FnOnce(&Objects) -> T) -> Result<T, Gap> {
        let mut watches = self.watches.borrow_mut();
        let watch = watches.entry(source).or_insert_with_key(|source| self.start(source));
        watch.was_read = true;
        let state = watch.state.lock().unwrap();
        state.as_ref().map(view).map_err(Gap::clone)
    }

    fn start(&self, source: &Source) -> Watch {
        let state = Arc::new(Mutex::new(Err(Gap::Pending)));
        let (client, config) = (self.client.clone(), watcher::Config::default());
        let feed = |what: String, changed: &Arc<Notify>| Feed {
            what,
            state: state.clone(),
            changed: changed.clone(),
            apis_changed: self.apis_changed.subscribe(),
        };
        let task = match source {
            Source::One(key) => {
                let api = api::<DynamicObject>(client, key.kind, key.namespace.as_deref());
                // By name, so that RBAC can grant exactly this object.
                let config = config.fields(&format!("metadata.name={}", key.name));
                tokio::spawn(feed(key.to_string(), &self.changed).follow(api, config, |object| Some(json!(object))))
            }
            Source::Hosts(kind) => {
                let api = api::<PartialObjectMeta>(client, *kind, None);
                let config = config.labels(&format!("{}={}", names::HOST_SELECTOR.0, names::HOST_SELECTOR.1));
                tokio::spawn(feed("HostEndpoints".into(), &self.hosts_changed).follow(api, config, |_| None))
            }
            Source::Pods(namespace) => {
                let api = api::<DynamicObject>(client, kinds::POD, Some(namespace));
                let config = config.labels(&format!("k8s-app={}", names::GATEWAY)).page_size(50);
                let keep = |pod: DynamicObject| {
                    let status = &pod.data["status"];
                    let container =
                        kinds::items(&status["containerStatuses"]).iter().find(|c| c["name"] == names::GATEWAY);
                    let state = container.map(|container| &container["state"]);
                    Some(json!({"uid": pod.uid(), "ip": status["podIP"], "state": state}))
                };
                tokio::spawn(feed("the gateway's pods".into(), &self.changed).follow(api, config, keep))
            }
            Source::Joins => {
                let api = api::<PartialObjectMeta>(client, kinds::CONFIG_MAP, Some(names::HOSTS_NAMESPACE));
                let config = config.labels(&format!("{}={}", names::ROLE_LABEL, names::JOIN_ROLE));
                let keep = |envelope: PartialObjectMeta| {
                    let (host, expires) =
                        (envelope.labels().get(names::HOST_LABEL), envelope.annotations().get(names::EXPIRES));
                    Some(json!([envelope.name_any(), envelope.uid(), host, expires]))
                };
                tokio::spawn(feed("join strings".into(), &self.hosts_changed).follow(api, config, keep))
            }
            Source::Requests => {
                let api = api::<DynamicObject>(client, kinds::CSR, None);
                let config = config.fields(&format!("spec.signerName={SIGNER}")).page_size(100);
                let keep = |request: DynamicObject| {
                    signer::is_waiting(&request.name_any(), &request.data["status"]).then(|| json!(request.uid()))
                };
                tokio::spawn(feed("certificate requests".into(), &self.hosts_changed).follow(api, config, keep))
            }
        };
        Watch { state, was_read: true, _task: Task(task) }
    }
}

impl Inputs for Cache {
    fn get(&self, key: &Key) -> Result<Option<Arc<Value>>, Gap> {
        self.read(Source::One(key.clone()), |objects| objects.get(&key.name).cloned().flatten())
    }

    fn count_hosts(&self, kind: Kind) -> Result<i64, Gap> {
        self.read(Source::Hosts(kind), |hosts| hosts.len() as i64)
    }
}

fn api<K: Resource<DynamicType = ApiResource, Scope = kube::core::DynamicResourceScope>>(
    client: Client,
    kind: Kind,
    namespace: Option<&str>,
) -> Api<K> {
    match namespace {
        Some(namespace) => Api::namespaced_with(client, namespace, &kind.api_resource()),
        None => Api::all_with(client, &kind.api_resource()),
    }
}

/// The writing end of one watch.
struct Feed {
    what: String,
    state: State,
    changed: Arc<Notify>,
    apis_changed: watch::Receiver<()>,
}

impl Feed {
    async fn follow<K>(mut self, api: Api<K>, config: watcher::Config, keep: fn(K) -> Option<Value>)
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let mut failures = 0;
        loop {
            self.apis_changed.mark_unchanged();
            let (listed, gap) = self.list_and_watch(api.clone(), config.clone(), keep).await;
            // A watch that merely expired is no fault: the next list decides.
            failures = if listed && gap.is_none() { 1 } else { failures + 1 };
            let is_unserved = gap == Some(Gap::Unserved);
            if let Some(gap) = gap.filter(|gap| self.state.lock().unwrap().as_ref().err() != Some(gap)) {
                match &gap {
                    Gap::Failed(error) => warn!("cannot watch {}: {error}", self.what),
                    _ => debug!("the cluster does not serve {}", self.what),
                }
                *self.state.lock().unwrap() = Err(gap);
                self.changed.notify_one();
            }
            tokio::select! {
                () = sleep(backoff(failures)), if !is_unserved || failures < UNSERVED_TRIES => {}
                Ok(()) = self.apis_changed.changed() => {
                    failures = 0;
                    // CRDs arrive in dozens.
                    sleep(backoff(1) / 2).await;
                }
                else => return,
            }
        }
    }

    /// Runs until the first error, so that recovery always shows as a fresh list. Returns whether the list completed,
    /// and what readers must be told.
    async fn list_and_watch<K>(
        &self,
        api: Api<K>,
        config: watcher::Config,
        keep: fn(K) -> Option<Value>,
    ) -> (bool, Option<Gap>)
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let mut events = pin!(watcher::watcher(api, config));
        // Staged, so that half a list is never taken for the whole.
        let mut staged = Some(Objects::new());
        loop {
            let patience = if staged.is_some() { LIST_DEADLINE } else { Duration::MAX };
            let event = match timeout(patience, events.next()).await {
                Ok(Some(Ok(event))) => event,
                Ok(Some(Err(error))) => return (staged.is_none(), gap(&error)),
                Ok(None) | Err(_) => return (false, Some(Gap::Failed(format!("no list within {LIST_DEADLINE:?}")))),
            };
            let mut state = self.state.lock().unwrap();
            let changed = match (event, state.as_mut()) {
                (Event::Init, _) => {
                    staged = Some(Objects::new());
                    false
                }
                (Event::InitApply(object), _) => {
                    staged.get_or_insert_default().insert(object.name_any(), keep(object).map(Arc::new));
                    false
                }
                (Event::InitDone, _) => {
                    *state = Ok(staged.take().unwrap_or_default());
                    true
                }
                (Event::Apply(object), Ok(objects)) => {
                    let (name, kept) = (object.name_any(), keep(object).map(Arc::new));
                    objects.insert(name, kept.clone()) != Some(kept)
                }
                (Event::Delete(object), Ok(objects)) => objects.remove(&object.name_any()).is_some(),
                (_, Err(_)) => false,
            };
            if changed {
                self.changed.notify_one();
            }
        }
    }
}

fn gap(error: &watcher::Error) -> Option<Gap> {
    let failure = match error {
        watcher::Error::InitialListFailed(error) | watcher::Error::WatchStartFailed(error) => Failure::from(error),
        _ => return None,
    };
    Some(failure.into())
}

async fn follow_apis(client: Client, kind: Kind, apis_changed: watch::Sender<()>) {
    let api = api::<PartialObjectMeta>(client, kind, None);
    let mut failures = 0;
    loop {
        // Small pages: a CRD's metadata can hold a copy of the whole CRD.
        let mut events = pin!(watcher::watcher(api.clone(), watcher::Config::default().page_size(20)));
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init | Event::InitApply(_)) => {}
                Ok(_) => {
                    failures = 0;
                    apis_changed.send_replace(());
                }
                Err(error) => {
                    if let Some(Gap::Failed(error)) = gap(&error) {
                        warn!("cannot watch {}: {error}", kind.plural);
                    }
                    break;
                }
            }
        }
        failures += 1;
        sleep(backoff(failures)).await;
    }
}
