//! Watches that start when they are first read, and can be ended once nobody reads them.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap},
    mem,
    sync::{Arc, Mutex},
};

use serval_plan::ReadError;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use crate::watch::{Contents, WatchQuery, WatchSource, Watchable, Watcher};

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
