//! Whose an object is, and which of its fields are still as we set them.

use std::borrow::Cow;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{FieldsV1, ManagedFieldsEntry, ObjectMeta, OwnerReference};
use serde_json::Value;
use serval_calico::api::METADATA_ANNOTATION;
use serval_k8s::{
    kinds,
    object::{Object, annotation, label},
};
use serval_plan::names;

/// An object's metadata as its author wrote it.
fn metadata(object: &Object) -> Cow<'_, ObjectMeta> {
    let wrapped = annotation(&object.metadata, METADATA_ANNOTATION);
    wrapped.and_then(|json| serde_json::from_str(json).ok()).map_or(Cow::Borrowed(&object.metadata), Cow::Owned)
}

fn is_parent(reference: &OwnerReference) -> bool {
    reference.kind == kinds::NON_CLUSTER_HOST.name && reference.api_version == kinds::NON_CLUSTER_HOST.api_version
}

fn is_our_entry(entry: &ManagedFieldsEntry) -> bool {
    entry.manager.as_deref() == Some(names::CONTROLLER)
}

/// Makes `object` ours, and a child of `parent` if there is one.
pub fn stamp(object: &mut Object, parent: Option<&Object>) {
    object.metadata.labels.get_or_insert_default().insert(names::MANAGED_BY.into(), names::CONTROLLER.into());
    if let Some(parent) = parent {
        object.metadata.owner_references = Some(vec![OwnerReference {
            api_version: kinds::NON_CLUSTER_HOST.api_version.into(),
            kind: kinds::NON_CLUSTER_HOST.name.into(),
            name: names::RESOURCE.into(),
            uid: parent.metadata.uid.clone().unwrap_or_default(),
            controller: Some(true),
            block_owner_deletion: None,
        }]);
    }
}

/// Says whose the object is and what to do about it, unless it is ours.
///
/// A reference to the NonClusterHost is no proof: the Enterprise operator gives its objects the same one.
pub fn other_owner(object: &Object) -> Option<String> {
    let metadata = metadata(object);
    let controller = metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true));
    if let Some(owner) = controller.filter(|owner| !is_parent(owner)) {
        return Some(format!("belongs to {} {}: have that release it", owner.kind, owner.name));
    }
    let is_ours = match label(&metadata, names::MANAGED_BY) {
        Some(manager) => manager == names::CONTROLLER,
        None => metadata.managed_fields.iter().flatten().any(is_our_entry),
    };
    let handover = format!("{}={}", names::MANAGED_BY, names::CONTROLLER);
    (!is_ours).then(|| format!("is managed by something else: delete it, or hand it over with the label {handover}"))
}

/// False once `kubectl delete --cascade=orphan` has let it go.
pub fn has_parent(object: &Object) -> bool {
    metadata(object).owner_references.iter().flatten().any(is_parent)
}

/// The fields that our last apply set and that nobody has changed or removed since.
///
/// The API server moves a field to whoever edits it. Comparing these sets therefore finds every edit, with no need to
/// know how the server defaults or normalises a value.
pub fn applied_fields(object: &Object) -> Option<&FieldsV1> {
    let mut entries = object.metadata.managed_fields.iter().flatten();
    entries.find(|entry| is_our_entry(entry) && entry.operation.as_deref() == Some("Apply"))?.fields_v1.as_ref()
}

/// Whether a stored policy says exactly what `wanted` does.
///
/// The specs are compared as JSON: a rule with one more match is another rule, even if we know of no such match.
pub fn same_policy(stored: &Object, wanted: &Object) -> bool {
    let has = metadata(stored);
    stored.data.get("spec").map(without_empty).as_ref() == wanted.data.get("spec")
        && has.owner_references == wanted.metadata.owner_references
        && wanted.metadata.labels.iter().flatten().all(|(name, value)| label(&has, name) == Some(value.as_str()))
}

/// Calico writes `source: {}` where we write nothing.
fn without_empty(value: &Value) -> Value {
    match value {
        Value::Object(fields) => {
            let fields = fields.iter().map(|(name, field)| (name.clone(), without_empty(field)));
            Value::Object(fields.filter(|(_, field)| field.as_object().is_none_or(|inner| !inner.is_empty())).collect())
        }
        Value::Array(list) => list.iter().map(without_empty).collect(),
        other => other.clone(),
    }
}
