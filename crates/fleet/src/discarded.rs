//! The objects that are in the API and that Typha discards. The controller keeps their list on the beacon's account.

use anyhow::{Context, Result};
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};
use serval_calico::api::METADATA_ANNOTATION;
use serval_k8s::{
    api::Api,
    kinds,
    object::{MetadataOnly, annotation},
};
use serval_plan::names;

/// Holds [`DiscardedList`] as JSON. Hosts get only the labels, which are hashes.
pub const ANNOTATION: &str = "serval/discarded";
/// Objects that are named at one time. Every host is sent a label for each with every beacon.
pub const MAX_NAMED: usize = 64;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct DiscardedList {
    pub objects: Vec<DiscardedObject>,
    /// How many more there are.
    pub more: usize,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct DiscardedObject {
    pub kind: String,
    /// `name` or `namespace/name`.
    pub name: String,
    /// See [`TyphaNaming::Renamed`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alias: Option<String>,
    /// The resource version that was found to be discarded first.
    pub version: u64,
}

impl DiscardedObject {
    pub fn label(&self) -> String {
        serval_enrollment::discarded_label(&self.kind, self.alias.as_ref().unwrap_or(&self.name))
    }
}

impl DiscardedList {
    /// An annotation that cannot be read counts as empty, and the controller replaces it.
    pub async fn load(api: &Api) -> Result<Self> {
        let key = kinds::SERVICE_ACCOUNT.within(names::SYSTEM_NAMESPACE, names::BEACON);
        let account = api.get::<MetadataOnly>(&key).await.context("cannot tell which objects Typha discards")?;
        let stored = account.and_then(|it| serde_json::from_str(annotation(&it.metadata, ANNOTATION)?).ok());
        let mut list: Self = stored.unwrap_or_default();
        let is_plain = |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"./-".contains(&byte));
        list.objects.retain(|named| is_plain(&named.kind) && is_plain(&named.name));
        list.objects.truncate(MAX_NAMED);
        Ok(list)
    }

    /// One line for each.
    pub fn problems(&self) -> impl Iterator<Item = String> {
        let named = self.objects.iter().map(|DiscardedObject { kind, name, .. }| {
            format!("{kind} {name} is invalid, so Typha discards it: mend or delete it. Typha's log says what is wrong")
        });
        named.chain((self.more > 0).then(|| format!("Typha discards {} more objects", self.more)))
    }
}

/// What Typha makes of the annotation in which Calico's own clients keep an object's metadata.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TyphaNaming {
    Plain,
    /// The annotation gives the object another `name` or `namespace/name` in Typha's keys.
    Renamed(String),
    /// It is not JSON, so Typha cannot convert the object.
    Broken,
}

impl TyphaNaming {
    pub fn of(metadata: &ObjectMeta) -> Self {
        /// Kubernetes's limit.
        const MAX_NAME_BYTES: usize = 253;
        #[derive(Deserialize)]
        struct Hidden {
            name: Option<String>,
        }
        let hidden = annotation(metadata, METADATA_ANNOTATION).map(serde_json::from_str::<Option<Hidden>>);
        let Ok(hidden) = hidden.transpose() else { return Self::Broken };
        let is_other =
            |name: &String| (1..=MAX_NAME_BYTES).contains(&name.len()) && Some(name) != metadata.name.as_ref();
        match (hidden.flatten().and_then(|hidden| hidden.name).filter(is_other), &metadata.namespace) {
            (None, _) => Self::Plain,
            (Some(name), None) => Self::Renamed(name),
            (Some(name), Some(namespace)) => Self::Renamed(format!("{namespace}/{name}")),
        }
    }

    pub fn alias(&self) -> Option<&str> {
        if let Self::Renamed(alias) = self { Some(alias) } else { None }
    }
}
