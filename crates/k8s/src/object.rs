//! Objects of any kind, and the way between those and typed ones.

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

/// An object of any kind. Its metadata is typed, and the rest is JSON with every field that it came with.
pub type Object = kube::api::DynamicObject;

/// An object of which nothing else matters, or a patch to the metadata alone.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct MetadataOnly {
    #[serde(default)]
    pub metadata: ObjectMeta,
}

/// Reads `object` as a type, which may know only some of its fields.
pub fn parse<T: DeserializeOwned>(object: &Object) -> serde_json::Result<T> {
    serde_json::from_value(to_json(object))
}

/// `body` is a struct, and its `metadata`, if it has that, is an [`ObjectMeta`].
pub fn untyped(body: &impl Serialize) -> Object {
    serde_json::from_value(to_json(body)).expect("a body is a struct with an object's metadata")
}

/// A field that is `None` is left out. Applied, a null would claim the field.
pub fn to_json(body: &impl Serialize) -> Value {
    let mut json = serde_json::to_value(body).expect("the keys of an object's maps are text");
    remove_nulls(&mut json);
    json
}

fn remove_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(remove_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_nulls),
        _ => {}
    }
}

/// A value of the metadata's labels.
pub fn label<'a>(metadata: &'a ObjectMeta, name: &str) -> Option<&'a str> {
    metadata.labels.as_ref()?.get(name).map(String::as_str)
}

/// A value of the metadata's annotations.
pub fn annotation<'a>(metadata: &'a ObjectMeta, name: &str) -> Option<&'a str> {
    metadata.annotations.as_ref()?.get(name).map(String::as_str)
}

/// Labels, annotations or a ConfigMap's data, in the form that k8s-openapi's fields have.
pub fn text_map<const N: usize>(pairs: [(&str, &str); N]) -> Option<std::collections::BTreeMap<String, String>> {
    Some(pairs.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
}

/// One value of a ConfigMap.
pub fn config_text<'a>(map: &'a ConfigMap, key: &str) -> Option<&'a str> {
    map.data.as_ref()?.get(key).map(String::as_str)
}

/// One value of a Secret, if it is text and is not empty.
pub fn secret_text(secret: &Secret, key: &str) -> Option<String> {
    let written = secret.string_data.as_ref().and_then(|data| data.get(key)).cloned();
    let stored = || String::from_utf8(secret.data.as_ref()?.get(key)?.0.clone()).ok();
    written.or_else(stored).filter(|text| !text.is_empty())
}
