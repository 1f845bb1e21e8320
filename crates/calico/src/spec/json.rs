//! JSON as Go writes it.

use serde_json::Value;

use crate::Key;

/// A key and its value. An empty value says that the key does not exist.
pub type StreamEntry = (String, String);

/// Without the fields that are null, false, or an empty text or list.
pub(super) fn without_empty(mut object: Value) -> Value {
    let is_empty =
        |value: &Value| value.is_null() || value == false || value == "" || value.as_array().is_some_and(Vec::is_empty);
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !is_empty(value));
    }
    object
}

/// A whole number has no decimal point.
pub(super) fn number(number: f64) -> Value {
    let whole = number as i64;
    if whole as f64 == number { whole.into() } else { number.into() }
}

/// Whether two values of this key differ at most in their spelling, and in what the API server notes about a resource.
pub fn is_same_value(key: &[u8], first: &[u8], second: &[u8]) -> bool {
    let is_resource = matches!(Key::parse(key), Key::ProfileLabels(_));
    let read = |value| {
        let mut value: Value = serde_json::from_slice(value).ok()?;
        Some(if is_resource { value.pointer_mut("/spec/labelsToApply").map(Value::take).into() } else { value })
    };
    first == second || read(first).is_some_and(|first| Some(first) == read(second))
}
