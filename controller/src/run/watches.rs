//! Watches that start when they are first read, and can be ended once nobody reads them.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap},
    fmt::Debug,
    hash::Hash,
    mem,
};

use kube::{Api, Resource, runtime::watcher::Config};
use serde::de::DeserializeOwned;
use serval_plan::ReadError;
use tokio_util::task::AbortOnDropHandle;

use super::watch::{Contents, Watcher};

pub struct Watch<T> {
    contents: Contents<T>,
    was_read: bool,
    _task: AbortOnDropHandle<()>,
}

impl<T: Clone + PartialEq + Send + 'static> Watch<T> {
    pub fn start<K>(watcher: Watcher<T>, api: Api<K>, config: Config, keep: fn(K) -> T) -> Self
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let contents = watcher.contents();
        Self {
            contents,
            was_read: true,
            _task: AbortOnDropHandle::new(tokio::spawn(watcher.follow(api, config, keep))),
        }
    }
}

/// The running watches of one sort, each of which keeps a `T` for every object that it sees.
pub struct Watches<Scope, T>(RefCell<HashMap<Scope, Watch<T>>>);

impl<Scope: Eq + Hash, T> Watches<Scope, T> {
    pub fn new() -> Self {
        Self(RefCell::default())
    }

    pub fn read<V>(
        &self,
        scope: Scope,
        start: impl FnOnce() -> Watch<T>,
        view: impl FnOnce(&BTreeMap<String, T>) -> V,
    ) -> Result<V, ReadError> {
        let mut watches = self.0.borrow_mut();
        let watch = watches.entry(scope).or_insert_with(start);
        watch.was_read = true;
        let contents = watch.contents.lock().unwrap();
        contents.as_ref().map(view).map_err(ReadError::clone)
    }

    pub fn keep_only(&self, wanted: &Scope) {
        self.0.borrow_mut().retain(|scope, _| scope == wanted);
    }

    pub fn sweep(&self) {
        self.0.borrow_mut().retain(|_, watch| mem::take(&mut watch.was_read));
    }
}
