//! Watches. Each starts when it is first read, lists, follows the changes, and lists again after any failure.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap},
    fmt::Debug,
    mem,
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{Stream, StreamExt};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ApiResource, PartialObjectMeta},
    core::DynamicResourceScope,
    runtime::watcher::{self, Event},
};
use serde::de::DeserializeOwned;
use serval_k8s::{
    api::ApiFailure,
    kinds::{Kind, ObjectKey},
    object::Object,
};
use serval_plan::ReadError;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use tracing::{debug, warn};

use crate::retry;

/// For each page of a list.
const LIST_DEADLINE: Duration = Duration::from_secs(30);
/// A kind can lag its CRD's last event by a moment, so it is asked for this often before we wait for the next event.
const UNSERVED_TRIES: u32 = 3;
/// CRDs arrive in dozens, and one list after this pause serves all of them.
const CRD_BURST: Duration = Duration::from_millis(500);

/// What is kept of each watched object, by name, or why that is not known.
type Contents<T> = Arc<Mutex<Result<BTreeMap<String, T>, ReadError>>>;

/// A type as which objects of any kind can be read.
pub trait Watchable:
    Resource<DynamicType = ApiResource, Scope = DynamicResourceScope> + Clone + DeserializeOwned + Debug + Send + 'static
{
}

impl Watchable for Object {}
impl Watchable for PartialObjectMeta {}

/// The cluster that is watched.
#[derive(Clone)]
pub struct WatchSource {
    pub client: Client,
    /// Told whenever the cluster may serve other kinds than before.
    pub apis_changed: watch::Receiver<()>,
}

/// The objects that one watch covers.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct WatchQuery {
    pub kind: Kind,
    /// With `None`, an object of a namespace is kept under `namespace/name`.
    pub namespace: Option<String>,
    pub labels: Option<String>,
    pub fields: Option<String>,
    /// Whole objects are large, and only this many are in memory at a time.
    pub page_size: u32,
}

impl WatchQuery {
    pub fn all(kind: Kind, namespace: Option<&str>, page_size: u32) -> Self {
        Self { kind, namespace: namespace.map(str::to_owned), labels: None, fields: None, page_size }
    }

    /// By name, so that RBAC can grant exactly this object.
    pub fn one(key: &ObjectKey) -> Self {
        Self {
            fields: Some(format!("metadata.name={}", key.name)),
            ..Self::all(key.kind, key.namespace.as_deref(), 500)
        }
    }

    fn events<K: Watchable>(&self, client: Client) -> impl Stream<Item = watcher::Result<Event<K>>> + use<K> {
        let api = match &self.namespace {
            Some(namespace) => Api::namespaced_with(client, namespace, &self.kind.api_resource()),
            None => Api::all_with(client, &self.kind.api_resource()),
        };
        let mut config = watcher::Config::default().page_size(self.page_size);
        config.label_selector.clone_from(&self.labels);
        config.field_selector.clone_from(&self.fields);
        watcher::watcher(api, config)
    }
}

struct RunningWatch<T> {
    contents: Contents<T>,
    was_read: bool,
    _task: AbortOnDropHandle<()>,
}

/// The running watches of one sort, each of which reads objects as a `K` and keeps a `T` of each.
pub struct Watches<K, T> {
    source: WatchSource,
    listeners: Vec<Arc<Notify>>,
    keep: fn(K) -> T,
    running: RefCell<HashMap<WatchQuery, RunningWatch<T>>>,
}

impl<K: Watchable, T: Clone + PartialEq + Send + 'static> Watches<K, T> {
    pub fn new(source: &WatchSource, listeners: &[&Arc<Notify>], keep: fn(K) -> T) -> Self {
        let listeners = listeners.iter().copied().cloned().collect();
        Self { source: source.clone(), listeners, keep, running: RefCell::default() }
    }

    pub fn read<V>(&self, query: WatchQuery, view: impl FnOnce(&BTreeMap<String, T>) -> V) -> Result<V, ReadError> {
        let mut running = self.running.borrow_mut();
        let watch = running.entry(query).or_insert_with_key(|query| self.start(query.clone()));
        watch.was_read = true;
        let contents = watch.contents.lock().unwrap();
        contents.as_ref().map(view).map_err(ReadError::clone)
    }

    fn start(&self, query: WatchQuery) -> RunningWatch<T> {
        let contents = Arc::new(Mutex::new(Err(ReadError::Pending)));
        let watcher = Watcher {
            source: self.source.clone(),
            query,
            keep: self.keep,
            contents: contents.clone(),
            listeners: self.listeners.clone(),
        };
        RunningWatch { contents, was_read: true, _task: AbortOnDropHandle::new(tokio::spawn(watcher.follow())) }
    }

    /// Ends the watches that were not read since the last call.
    pub fn sweep(&self) {
        self.running.borrow_mut().retain(|_, watch| mem::take(&mut watch.was_read));
    }
}

/// The writing end of one watch.
struct Watcher<K, T> {
    source: WatchSource,
    query: WatchQuery,
    keep: fn(K) -> T,
    contents: Contents<T>,
    /// Told whenever a read would give another answer.
    listeners: Vec<Arc<Notify>>,
}

impl<K: Watchable, T: Clone + PartialEq> Watcher<K, T> {
    fn name_of(&self, object: &K) -> String {
        match object.namespace().filter(|_| self.query.namespace.is_none()) {
            Some(namespace) => format!("{namespace}/{}", object.name_any()),
            None => object.name_any(),
        }
    }

    fn notify(&self) {
        self.listeners.iter().for_each(|listener| listener.notify_one());
    }

    /// Holds what `keep` makes of each object, and never ends while the cache lives.
    async fn follow(mut self) {
        let mut backoff = retry::backoff();
        let mut failures = 0;
        loop {
            self.source.apis_changed.mark_unchanged();
            let (listed, failure) = self.list_and_watch().await;
            // A watch that merely expired is no fault: the next list decides.
            if listed && failure.is_none() {
                failures = 0;
                backoff.reset();
            }
            failures += 1;
            let is_unserved = failure == Some(ReadError::Unserved);
            if let Some(failure) =
                failure.filter(|failure| self.contents.lock().unwrap().as_ref().err() != Some(failure))
            {
                let plural = self.query.kind.plural;
                match &failure {
                    ReadError::Failed(error) => warn!("cannot watch {plural}: {error}"),
                    _ => debug!("the cluster does not serve {plural}"),
                }
                *self.contents.lock().unwrap() = Err(failure);
                self.notify();
            }
            // The few tries for a kind that lags must not all fall within its lag.
            let pause = backoff.pause(is_unserved.then_some(retry::FIRST_PAUSE));
            tokio::select! {
                () = sleep(pause), if !is_unserved || failures < UNSERVED_TRIES => {}
                Ok(()) = self.source.apis_changed.changed() => {
                    failures = 0;
                    backoff.reset();
                    sleep(CRD_BURST).await;
                }
                else => return,
            }
        }
    }

    /// Runs until the first error, so that recovery always shows as a fresh list. Returns whether the list completed,
    /// and what readers must be told.
    async fn list_and_watch(&self) -> (bool, Option<ReadError>) {
        let mut events = pin!(self.query.events::<K>(self.source.client.clone()));
        // Staged, so that half a list is never taken for the whole.
        let mut staged = Some(BTreeMap::new());
        loop {
            let patience = if staged.is_some() { LIST_DEADLINE } else { Duration::MAX };
            let event = match timeout(patience, events.next()).await {
                Ok(Some(Ok(event))) => event,
                Ok(Some(Err(error))) => return (staged.is_none(), read_error(&error)),
                Ok(None) | Err(_) => {
                    return (false, Some(ReadError::Failed(format!("no list within {LIST_DEADLINE:?}"))));
                }
            };
            let mut contents = self.contents.lock().unwrap();
            let changed = match (event, contents.as_mut()) {
                (Event::Init, _) => {
                    staged = Some(BTreeMap::new());
                    false
                }
                (Event::InitApply(object), _) => {
                    staged.get_or_insert_default().insert(self.name_of(&object), (self.keep)(object));
                    false
                }
                (Event::InitDone, _) => {
                    *contents = Ok(staged.take().unwrap_or_default());
                    true
                }
                (Event::Apply(object), Ok(objects)) => {
                    let (name, kept) = (self.name_of(&object), (self.keep)(object));
                    objects.insert(name, kept.clone()) != Some(kept)
                }
                (Event::Delete(object), Ok(objects)) => objects.remove(&self.name_of(&object)).is_some(),
                (_, Err(_)) => false,
            };
            if changed {
                self.notify();
            }
        }
    }
}

fn read_error(error: &watcher::Error) -> Option<ReadError> {
    let failure = match error {
        watcher::Error::InitialListFailed(error) | watcher::Error::WatchStartFailed(error) => ApiFailure::from(error),
        _ => return None,
    };
    Some(failure.into())
}

/// Tells `apis_changed` of every change to the objects of `kind`, each of which adds kinds to the cluster.
pub async fn follow_apis(client: Client, kind: Kind, apis_changed: watch::Sender<()>) {
    let mut backoff = retry::backoff();
    loop {
        // Small pages: a CRD's metadata can hold a copy of the whole CRD.
        let mut events = pin!(WatchQuery::all(kind, None, 20).events::<PartialObjectMeta>(client.clone()));
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init | Event::InitApply(_)) => {}
                Ok(_) => {
                    backoff.reset();
                    apis_changed.send_replace(());
                }
                Err(error) => {
                    if let Some(ReadError::Failed(error)) = read_error(&error) {
                        warn!("cannot watch {}: {error}", kind.plural);
                    }
                    break;
                }
            }
        }
        sleep(backoff.pause(None)).await;
    }
}
