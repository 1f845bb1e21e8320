//! One watch: it lists, follows the changes, and lists again after any failure.

use std::{
    collections::BTreeMap,
    fmt::Debug,
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::StreamExt;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ApiResource, PartialObjectMeta},
    runtime::watcher::{self, Event},
};
use serde::de::DeserializeOwned;
use serval_k8s::{api::Failure, kinds::Kind};
use serval_plan::ReadError;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};
use tracing::{debug, warn};

use super::retry;

/// For each page of a list.
const LIST_DEADLINE: Duration = Duration::from_secs(30);
/// A kind can lag its CRD's last event by a moment, so it is asked for this often before we wait for the next event.
const UNSERVED_TRIES: u32 = 3;
/// CRDs arrive in dozens, and one list after this pause serves all of them.
const CRD_BURST: Duration = Duration::from_millis(500);

/// What is kept of each watched object, by name, or why that is not known.
pub type Contents<T> = Arc<Mutex<Result<BTreeMap<String, T>, ReadError>>>;

pub fn api<K: Resource<DynamicType = ApiResource, Scope = kube::core::DynamicResourceScope>>(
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
pub struct Watcher<T> {
    /// What is watched, for the log.
    what: String,
    contents: Contents<T>,
    changed: Arc<Notify>,
    apis_changed: watch::Receiver<()>,
    spans_namespaces: bool,
}

impl<T: Clone + PartialEq> Watcher<T> {
    pub fn new(what: String, changed: Arc<Notify>, apis_changed: watch::Receiver<()>) -> Self {
        Self {
            what,
            contents: Arc::new(Mutex::new(Err(ReadError::Pending))),
            changed,
            apis_changed,
            spans_namespaces: false,
        }
    }

    /// Keeps an object of a namespace under `namespace/name`.
    pub fn across_namespaces(self) -> Self {
        Self { spans_namespaces: true, ..self }
    }

    fn name_of(&self, object: &impl Resource) -> String {
        match object.namespace().filter(|_| self.spans_namespaces) {
            Some(namespace) => format!("{namespace}/{}", object.name_any()),
            None => object.name_any(),
        }
    }

    /// The reading end.
    pub fn contents(&self) -> Contents<T> {
        self.contents.clone()
    }

    /// Holds what `keep` makes of each object, and never ends while the cache lives.
    pub async fn follow<K>(mut self, api: Api<K>, config: watcher::Config, keep: fn(K) -> T)
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let mut backoff = retry::backoff();
        let mut failures = 0;
        loop {
            self.apis_changed.mark_unchanged();
            let (listed, failure) = self.list_and_watch(api.clone(), config.clone(), keep).await;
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
                match &failure {
                    ReadError::Failed(error) => warn!("cannot watch {}: {error}", self.what),
                    _ => debug!("the cluster does not serve {}", self.what),
                }
                *self.contents.lock().unwrap() = Err(failure);
                self.changed.notify_one();
            }
            // The few tries for a kind that lags must not all fall within its lag.
            let pause = backoff.pause(is_unserved.then_some(retry::FIRST_PAUSE));
            tokio::select! {
                () = sleep(pause), if !is_unserved || failures < UNSERVED_TRIES => {}
                Ok(()) = self.apis_changed.changed() => {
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
    async fn list_and_watch<K>(
        &self,
        api: Api<K>,
        config: watcher::Config,
        keep: fn(K) -> T,
    ) -> (bool, Option<ReadError>)
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let mut events = pin!(watcher::watcher(api, config));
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
                    staged.get_or_insert_default().insert(self.name_of(&object), keep(object));
                    false
                }
                (Event::InitDone, _) => {
                    *contents = Ok(staged.take().unwrap_or_default());
                    true
                }
                (Event::Apply(object), Ok(objects)) => {
                    let (name, kept) = (self.name_of(&object), keep(object));
                    objects.insert(name, kept.clone()) != Some(kept)
                }
                (Event::Delete(object), Ok(objects)) => objects.remove(&self.name_of(&object)).is_some(),
                (_, Err(_)) => false,
            };
            if changed {
                self.changed.notify_one();
            }
        }
    }
}

fn read_error(error: &watcher::Error) -> Option<ReadError> {
    let failure = match error {
        watcher::Error::InitialListFailed(error) | watcher::Error::WatchStartFailed(error) => Failure::from(error),
        _ => return None,
    };
    Some(failure.into())
}

/// Tells `apis_changed` of every change to the objects of `kind`, each of which adds kinds to the cluster.
pub async fn follow_apis(client: Client, kind: Kind, apis_changed: watch::Sender<()>) {
    let api = api::<PartialObjectMeta>(client, kind, None);
    let mut backoff = retry::backoff();
    loop {
        // Small pages: a CRD's metadata can hold a copy of the whole CRD.
        let mut events = pin!(watcher::watcher(api.clone(), watcher::Config::default().page_size(20)));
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
