//! Whose an object is, and which of its fields are still as we set them.

use std::borrow::Cow;

use serde_json::{Value, json};
use serval_k8s::kinds::{self, items, text};
use serval_plan::names;

/// Calico's API server stores an object's own metadata in this annotation.
const CALICO_METADATA: &str = "projectcalico.org/metadata";

/// An object's metadata as its author wrote it.
fn metadata(object: &Value) -> Cow<'_, Value> {
    let wrapped = object["metadata"]["annotations"][CALICO_METADATA].as_str();
    wrapped.and_then(|json| serde_json::from_str(json).ok()).map_or(Cow::Borrowed(&object["metadata"]), Cow::Owned)
}

fn is_parent(reference: &Value) -> bool {
    reference["kind"] == kinds::NON_CLUSTER_HOST.name && reference["apiVersion"] == kinds::NON_CLUSTER_HOST.api_version
}

/// Makes `object` ours, and a child of `parent` if there is one.
pub fn stamp(object: &mut Value, parent: Option<&Value>) {
    object["metadata"]["labels"][names::MANAGED_BY] = json!(names::CONTROLLER);
    if let Some(parent) = parent {
        object["metadata"]["ownerReferences"] = json!([{
            "apiVersion": kinds::NON_CLUSTER_HOST.api_version,
            "kind": kinds::NON_CLUSTER_HOST.name,
            "name": names::RESOURCE,
            "uid": parent["metadata"]["uid"],
            "controller": true,
        }]);
    }
}

/// Says whose the object is and what to do about it, unless it is ours.
///
/// A reference to the NonClusterHost is no proof: the Enterprise operator gives its objects the same one.
pub fn other_owner(object: &Value) -> Option<String> {
    let metadata = metadata(object);
    let controller = items(&metadata["ownerReferences"]).iter().find(|owner| owner["controller"] == true);
    if let Some(owner) = controller.filter(|owner| !is_parent(owner)) {
        return Some(format!("belongs to {} {}: have that release it", text(&owner["kind"]), text(&owner["name"])));
    }
    let is_ours = match metadata["labels"][names::MANAGED_BY].as_str() {
        Some(manager) => manager == names::CONTROLLER,
        None => items(&metadata["managedFields"]).iter().any(|entry| entry["manager"] == names::CONTROLLER),
    };
    let (label, us) = (names::MANAGED_BY, names::CONTROLLER);
    (!is_ours).then(|| format!("is managed by something else: delete it, or hand it over with the label {label}={us}"))
}

/// False once `kubectl delete --cascade=orphan` has let it go.
pub fn has_parent(object: &Value) -> bool {
    items(&metadata(object)["ownerReferences"]).iter().any(is_parent)
}

/// The fields that our last apply set and that nobody has changed or removed since.
///
/// The API server moves a field to whoever edits it. Comparing these sets therefore finds every edit, with no need to
/// know how the server defaults or normalises a value.
pub fn applied_fields(object: &Value) -> &Value {
    let entries = items(&object["metadata"]["managedFields"]);
    let ours = entries.iter().find(|entry| entry["manager"] == names::CONTROLLER && entry["operation"] == "Apply");
    ours.map_or(&Value::Null, |entry| &entry["fieldsV1"])
}

/// Whether a stored policy says exactly what `wanted` does. A rule with one more match is another rule.
pub fn same_policy(stored: &Value, wanted: &Value) -> bool {
    let (has, wants) = (metadata(stored), &wanted["metadata"]);
    let mut labels = wants["labels"].as_object().into_iter().flatten();
    without_empty(&stored["spec"]) == wanted["spec"]
        && has["ownerReferences"] == wants["ownerReferences"]
        && labels.all(|(name, value)| has["labels"][name] == *value)
}

/// Calico writes `source: {}` where we write nothing.
fn without_empty(value: &Value) -> Value {
    match value {
        Value::Object(fields) => {
            let fields = fields.iter().map(|(name, field)| (name.clone(), without_empty(field)));
            Value::Object(fields.filter(|(_, field)| *field != json!({})).collect())
        }
        Value::Array(list) => list.iter().map(without_empty).collect(),
        other => other.clone(),
    }
}
