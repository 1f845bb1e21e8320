//! Editing through a type that is older than the cluster.

use std::ops::{Deref, DerefMut};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::DeserializeOwned};
use serde_json::Value;

/// A `T` that is written back with the fields that `T` does not know.
///
/// Such a field goes only if the edit removes what holds it.
#[derive(Debug, Clone, Default)]
pub struct Editable<T> {
    typed: T,
    /// What was read.
    original: Value,
    /// The part of `original` that `T` knows.
    known: Value,
}

impl<T> Deref for Editable<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.typed
    }
}

impl<T> DerefMut for Editable<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.typed
    }
}

impl<'de, T: Serialize + DeserializeOwned> Deserialize<'de> for Editable<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let original = Value::deserialize(deserializer)?;
        let typed: T = serde_json::from_value(original.clone()).map_err(serde::de::Error::custom)?;
        let known = serde_json::to_value(&typed).map_err(serde::de::Error::custom)?;
        Ok(Self { typed, original, known })
    }
}

impl<T: Serialize> Serialize for Editable<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut edited = serde_json::to_value(&self.typed).map_err(serde::ser::Error::custom)?;
        restore(&mut edited, &self.known, &self.original);
        edited.serialize(serializer)
    }
}

/// Puts into `edited` what `original` has and `known` lacks. It goes no deeper than the type does.
fn restore(edited: &mut Value, known: &Value, original: &Value) {
    match (edited, known, original) {
        (edited, ..) if edited == known => edited.clone_from(original),
        (Value::Object(edited), Value::Object(known), Value::Object(original)) => {
            for (name, original) in original {
                match (edited.get_mut(name), known.get(name)) {
                    (Some(edited), Some(known)) => restore(edited, known, original),
                    (None, None) => drop(edited.insert(name.clone(), original.clone())),
                    _ => {}
                }
            }
        }
        (Value::Array(edited), Value::Array(known), Value::Array(original)) => {
            let mut unmatched: Vec<_> = known.iter().zip(original).collect();
            for item in edited {
                let is_namesake = |known: &Value| item.get("name").is_some_and(|name| known.get("name") == Some(name));
                let same = unmatched.iter().position(|(known, _)| **known == *item);
                if let Some(position) = same.or_else(|| unmatched.iter().position(|(known, _)| is_namesake(known))) {
                    let (known, original) = unmatched.remove(position);
                    restore(item, known, original);
                }
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::{EnvVar, PodSpec};
    use serde_json::json;

    use super::*;

    #[test]
    fn unknown_fields_stay_unless_their_holder_goes() {
        let mut pod: Editable<PodSpec> = serde_json::from_value(json!({
            "novel": 1,
            "affinity": {"novel": 2},
            "tolerations": [{"key": "gone", "novel": 3}, {"novel": 4}, {"novel": 5}],
            "containers": [
                {"name": "gone", "novel": 6},
                {"name": "kept", "novel": 7, "env": [{"name": "A", "valueFrom": {"novel": 8}}]},
            ],
        }))
        .unwrap();
        pod.affinity = None;
        pod.tolerations.as_mut().unwrap().remove(0);
        pod.containers.remove(0);
        pod.containers[0].env.as_mut().unwrap().insert(0, EnvVar { name: "B".into(), ..EnvVar::default() });
        let expected = json!({
            "novel": 1,
            "tolerations": [{"novel": 4}, {"novel": 5}],
            "containers": [{"name": "kept", "novel": 7, "env": [{"name": "B"}, {"name": "A", "valueFrom": {"novel": 8}}]}],
        });
        assert_eq!(json!(pod), expected);
    }
}
