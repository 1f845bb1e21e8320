//! Writes the Events of claims and removals on the side, so that neither waits for one.

use std::{cell::RefCell, collections::BTreeMap, convert::Infallible};

use serval_fleet::events::HostChange;
use serval_k8s::api::Api;
use tokio::sync::Notify;
use tracing::warn;

/// Further changes get no Event.
const MAX_WAITING: usize = 10_000;

#[derive(Default)]
pub struct EventQueue {
    /// Each with its detail and its host.
    waiting: RefCell<Vec<(HostChange, String, String)>>,
    added: Notify,
}

impl EventQueue {
    pub fn add(&self, change: HostChange, host: &str, detail: String) {
        let mut waiting = self.waiting.borrow_mut();
        if waiting.len() < MAX_WAITING {
            waiting.push((change, detail, host.to_owned()));
            self.added.notify_one();
        }
    }

    /// An Event that cannot be written is not tried again.
    pub async fn run(&self, api: &Api) -> Infallible {
        let mut had_failed = false;
        loop {
            self.added.notified().await;
            let waiting = self.waiting.take();
            let mut alike = BTreeMap::<_, Vec<&str>>::new();
            for (change, detail, host) in &waiting {
                alike.entry((*change, detail)).or_default().push(host);
            }
            for ((change, detail), hosts) in alike {
                let written = change.record(api, &hosts, detail).await;
                if let (Err(failure), false) = (&written, had_failed) {
                    warn!("cannot write the Events of hosts: {failure}");
                }
                had_failed = written.is_err();
            }
        }
    }
}
