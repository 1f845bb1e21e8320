//! Deletes the envelopes of join strings that have expired, so that an old string opens nothing for anyone.

use std::{convert::Infallible, sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use kube::api::ObjectMeta;
use serval_fleet::account::ObjectRole;
use serval_k8s::{api::Api, kinds, object::annotation};
use serval_plan::names;
use tokio::{sync::watch, time::timeout};
use tracing::{info, warn};

use crate::retry;

/// The envelope of a join string that has not been used.
#[derive(Debug, PartialEq)]
pub struct PendingJoin {
    name: String,
    uid: Option<String>,
    host: String,
    expires: Timestamp,
}

impl PendingJoin {
    /// An envelope that names no time has expired.
    pub fn of(envelope: ObjectMeta) -> Self {
        Self {
            host: ObjectRole::Join.host_of(&envelope).unwrap_or_default().to_owned(),
            expires: annotation(&envelope, names::EXPIRES).and_then(|time| time.parse().ok()).unwrap_or_default(),
            name: envelope.name.unwrap_or_default(),
            uid: envelope.uid,
        }
    }
}

pub async fn run(api: Api, mut pending: watch::Receiver<Vec<Arc<PendingJoin>>>) -> Infallible {
    let mut backoff = retry::backoff();
    loop {
        let joins = pending.borrow_and_update().clone();
        let mut rest = Duration::MAX;
        let mut failed = false;
        for PendingJoin { name, uid, host, expires } in joins.iter().map(Arc::as_ref) {
            if let Ok(left) = Duration::try_from(expires.duration_since(Timestamp::now())) {
                rest = rest.min(left);
                continue;
            }
            let key = kinds::CONFIG_MAP.within(names::HOSTS_NAMESPACE, name);
            match api.delete(&key, uid.clone()).await {
                Ok(()) => info!("the join string of {host} expired unused"),
                Err(failure) => {
                    warn!("cannot delete the expired join of {host}: {failure}");
                    failed = true;
                    break;
                }
            }
        }
        if !failed {
            backoff.reset();
        }
        let _ = timeout(if failed { backoff.pause(None) } else { rest }, pending.changed()).await;
    }
}
