//! Streams of Kubernetes objects as YAML.

use anyhow::Result;
use serde_json::Value;

/// Keys are sorted, so that equal objects give equal text.
pub fn print(objects: &[Value]) -> Result<String> {
    let mut stream = String::new();
    for mut object in objects.iter().cloned() {
        object.sort_all_objects();
        stream += "---\n";
        stream += &serde_saphyr::to_string(&object)?;
    }
    Ok(stream)
}

/// Reads YAML or JSON, and unpacks the lists that `kubectl get` prints.
pub fn parse(stream: &str) -> Result<Vec<Value>> {
    let documents: Vec<Value> = serde_saphyr::from_multiple(stream.trim_start_matches('\u{feff}'))?;
    let unpack = |document: Value| match document.get("kind").and_then(Value::as_str) {
        Some("List") => document.get("items").and_then(Value::as_array).cloned().unwrap_or_default(),
        _ => vec![document],
    };
    Ok(documents.into_iter().filter(|document| !document.is_null()).flat_map(unpack).collect())
}
