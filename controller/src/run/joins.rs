//! Deletes the envelopes of join strings that have expired, so that an old string opens nothing for anyone.

use std::{convert::Infallible, sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use serval_k8s::{
    api::Api,
    kinds::{self, text},
};
use serval_plan::names;
use tokio::{sync::watch, time::timeout};
use tracing::{info, warn};

use super::backoff;

/// Each envelope's name, uid, host and expiry, as an array: a map would take four times the memory.
pub type Work = Vec<Arc<Value>>;

pub async fn run(api: Api, mut work: watch::Receiver<Work>) -> Infallible {
    let mut failures = 0;
    loop {
        let (envelopes, mut rest, mut failed) = (work.borrow_and_update().clone(), Duration::MAX, false);
        for envelope in envelopes {
            let [name, uid, host, expires] = [0, 1, 2, 3].map(|field| text(&envelope[field]));
            let expires: Timestamp = expires.parse().unwrap_or_default();
            if let Ok(left) = Duration::try_from(expires.duration_since(Timestamp::now())) {
                rest = rest.min(left);
                continue;
            }
            let key = kinds::CONFIG_MAP.within(names::HOSTS_NAMESPACE, name);
            match api.delete(&key, &json!({"metadata": {"uid": uid}})).await {
                Ok(()) => info!("the join string of {host} expired unused"),
                Err(failure) => {
                    warn!("cannot delete the expired join of {host}: {failure}");
                    failed = true;
                    break;
                }
            }
        }
        failures = if failed { failures + 1 } else { 0 };
        let _ = timeout(if failed { backoff(failures) } else { rest }, work.changed()).await;
    }
}
