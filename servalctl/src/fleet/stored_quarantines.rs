//! The ServiceAccount whose labels are the cluster's list of quarantines.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};
use serval_k8s::{
    api::{Api, ApiFailure, Verb},
    kinds::{self, ObjectKey},
    object::MetadataOnly,
};
use serval_plan::names;
use serval_quarantine::{QUARANTINE_ACCOUNT, QUARANTINE_LABEL_PREFIX, Quarantine, QuarantineList, host_tag};

#[derive(Debug, Default)]
pub struct StoredQuarantines {
    pub list: QuarantineList,
    /// They have each host's name, under the key of its first label. Typha passes none on.
    annotations: BTreeMap<String, String>,
    /// `None` if there is no account.
    version: Option<String>,
}

fn key() -> ObjectKey {
    kinds::SERVICE_ACCOUNT.within(names::SYSTEM_NAMESPACE, QUARANTINE_ACCOUNT)
}

impl StoredQuarantines {
    pub async fn load(api: &Api) -> Result<Self> {
        let found = api.get::<MetadataOnly>(&key()).await.context("cannot tell which hosts are quarantined")?;
        let metadata = found.unwrap_or_default().metadata;
        let labels = metadata.labels.iter().flatten().map(|(name, value)| (&**name, &**value));
        Ok(Self {
            list: QuarantineList::in_labels(labels),
            annotations: metadata.annotations.unwrap_or_default(),
            version: metadata.resource_version,
        })
    }

    pub fn hosts(&self) -> impl Iterator<Item = &str> {
        self.annotations.values().map(String::as_str).filter(|host| self.list.of(host).is_some())
    }

    /// Sets or removes one host's quarantine, in one write. It fails with a 409 or a 404 if the list has changed since it
    /// was loaded.
    pub async fn write(&self, api: &Api, host: &str, quarantine: Option<&Quarantine>) -> Result<(), ApiFailure> {
        let tag = host_tag(host);
        let labels_of = |quarantine: Option<&Quarantine>| {
            QuarantineList(quarantine.map(|it| (tag.clone(), it.clone())).into_iter().collect()).labels()
        };
        let mut labels = Map::from_iter(labels_of(self.list.of(host)).into_keys().map(|name| (name, Value::Null)));
        labels.extend(labels_of(quarantine).into_iter().map(|(name, value)| (name, value.into())));
        let annotations = json!({format!("{QUARANTINE_LABEL_PREFIX}{tag}"): quarantine.map(|_| host)});
        let metadata = json!({"labels": labels, "annotations": annotations, "resourceVersion": self.version});
        if self.version.is_none() {
            let account = key().object(&json!({"metadata": metadata, "automountServiceAccountToken": false}));
            return api.write(Verb::Create, &key(), &account).await.map(drop);
        }
        let written = api.merge(&key(), &json!({"metadata": metadata})).await?.metadata;
        if written.labels.is_none_or(|labels| labels.is_empty()) {
            // An account with no label means the same as none, so a failure does no harm.
            let _ = api.write(Verb::Delete, &key(), &json!({"resourceVersion": written.resource_version})).await;
        }
        Ok(())
    }
}
