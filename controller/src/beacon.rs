//! Writes the beacon, by which gateways and agents tell how new a view of the cluster is.

use std::{
    convert::Infallible,
    time::{Instant, SystemTime},
};

use serde_json::{Map, Value, json};
use serval_beacon::{BEACON_INTERVAL, Beacon, SECOND_BEACON_AFTER};
use serval_enrollment::{
    CLONE_LABEL_PREFIX, DISCARDED_LABEL_PREFIX, DeniedConnections, Directions, FlowLogging, clone_label,
};
use serval_fleet::discarded::{self, DiscardedList};
use serval_k8s::{
    api::{Api, ApiFailure},
    kinds::{self, ObjectKey},
    object::{MetadataOnly, label},
};
use serval_plan::names;
use tokio::{sync::watch, time::sleep};
use tracing::warn;

use crate::{context::LeaderContext, retry};

/// Hosts that are told at one time that their credential is on several machines. Every host is sent these labels.
const MAX_CLONES_TOLD: usize = 64;

/// Writes for as long as there is a gateway. Each of the `interruptions` may have been a restore of the datastore, and
/// so starts a new run.
pub async fn run(context: &LeaderContext<'_>, mut interruptions: watch::Receiver<()>) -> Infallible {
    let mut has_gateway = context.outputs.has_gateway.subscribe();
    let mut cloned = context.outputs.cloned.subscribe();
    let mut discarded = context.outputs.discarded.subscribe();
    let mut directions = context.outputs.directions.subscribe();
    let mut flow_logging = context.outputs.flow_logging.subscribe();
    let mut denied = context.outputs.denied_connections.subscribe();
    let key = kinds::SERVICE_ACCOUNT.within(names::SYSTEM_NAMESPACE, names::BEACON);
    let mut writer = BeaconWriter { api: context.api.clone(), key, last: None, is_unbroken: false };
    let mut backoff = retry::backoff();
    interruptions.mark_unchanged();
    loop {
        let _ = has_gateway.wait_for(|has_gateway| *has_gateway).await;
        let clone = |host: &String| (clone_label(host), "true".into());
        let mut news = Map::from_iter(cloned.borrow_and_update().iter().take(MAX_CLONES_TOLD).map(clone));
        news.extend(directions.borrow_and_update().clone().map(|hash| (Directions::LABEL.to_owned(), hash.into())));
        news.extend(flow_logging.borrow_and_update().map(|it| (FlowLogging::LABEL.to_owned(), it.to_string().into())));
        news.extend(denied.borrow_and_update().map(|it| (DeniedConnections::LABEL.to_owned(), it.to_string().into())));
        let list = discarded.borrow_and_update().clone();
        let pause = match writer.write(news, list).await {
            Ok(beacon) => {
                backoff.reset();
                if beacon.time == beacon.since { SECOND_BEACON_AFTER } else { BEACON_INTERVAL }
            }
            Err(failure) => {
                warn!("cannot write the beacon on {}: {failure}", writer.key);
                backoff.pause(None)
            }
        };
        tokio::select! {
            () = sleep(pause) => {}
            Ok(()) = interruptions.changed() => writer.is_unbroken = false,
            Ok(()) = cloned.changed() => {}
            Ok(()) = discarded.changed() => {}
            Ok(()) = directions.changed() => {}
            Ok(()) = flow_logging.changed() => {}
            Ok(()) = denied.changed() => {}
        }
    }
}

struct BeaconWriter {
    api: Api,
    key: ObjectKey,
    /// The last beacon that was sent, and when.
    last: Option<(Beacon, Instant)>,
    /// Whether it was stored, and the datastore cannot have been restored since.
    is_unbroken: bool,
}

impl BeaconWriter {
    async fn write(
        &mut self,
        news: Map<String, Value>,
        discarded: Option<DiscardedList>,
    ) -> Result<Beacon, ApiFailure> {
        let was_unbroken = std::mem::take(&mut self.is_unbroken);
        let missing = || ApiFailure { code: Some(404), message: "it is missing; apply the install again".to_owned() };
        let account: MetadataOnly = self.api.get(&self.key).await?.ok_or_else(missing)?;
        let stored = label(&account.metadata, Beacon::LABEL).and_then(Beacon::parse);
        let clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let beacon = match self.last {
            Some((last, sent)) if was_unbroken && stored == Some(last) => last.next(sent.elapsed(), clock),
            last => Beacon::first(stored.map(|stored| stored.time).max(last.map(|(last, _)| last.time)), clock),
        };
        self.last = Some((beacon, Instant::now()));
        let is_replaced = |name: &str| {
            name.starts_with(CLONE_LABEL_PREFIX) || discarded.is_some() && name.starts_with(DISCARDED_LABEL_PREFIX)
        };
        let old = account.metadata.labels.into_iter().flatten().filter(|(name, _)| is_replaced(name));
        let mut labels = Map::from_iter(old.map(|(name, _)| (name, Value::Null)));
        labels.extend(news);
        labels.extend(discarded.iter().flat_map(|list| &list.objects).map(|named| (named.label(), "true".into())));
        labels.insert(Beacon::LABEL.to_owned(), beacon.to_string().into());
        // The version keeps a leader that has been replaced from writing an earlier beacon over a later one.
        let mut metadata = json!({"resourceVersion": account.metadata.resource_version, "labels": labels});
        if let Some(list) = discarded {
            let text = (!list.objects.is_empty()).then(|| json!(list).to_string());
            metadata["annotations"] = json!({discarded::ANNOTATION: text});
        }
        self.api.merge(&self.key, &json!({"metadata": metadata})).await?;
        self.is_unbroken = true;
        Ok(beacon)
    }
}
