//! Files of objects, without a cluster. The suite `calico` compares the conversion with real Typha's.

mod laying;
mod reading;
mod refusing;

use serde_json::Value;
use serval_objects::{ObjectFiles, Overlay};

/// An object of Calico's public group, in one line.
fn object(kind: &str, metadata: &str, spec: &str) -> String {
    format!("--- {{apiVersion: projectcalico.org/v3, kind: {kind}, metadata: {{{metadata}}}, spec: {{{spec}}}}}\n")
}

fn policy(name: &str, spec: &str) -> String {
    object("GlobalNetworkPolicy", &format!("name: {name}"), spec)
}

fn of_crds(text: &str) -> String {
    text.replace("projectcalico.org/v3", "crd.projectcalico.org/v1")
}

fn files(text: &str) -> ObjectFiles {
    ObjectFiles::parse("a.yaml", text).unwrap_or_else(|errors| panic!("{errors}"))
}

fn faults(text: &str) -> String {
    ObjectFiles::parse("a.yaml", text).and_then(|files| files.alone()).map(drop).expect_err(text).to_string()
}

/// Null if there is no such key below `/calico/v1/`.
fn value(overlay: &Overlay<'_>, path: &str) -> Value {
    let found = overlay.entries().find(|(key, _)| *key == format!("/calico/v1/{path}").as_bytes());
    found.map(|(_, value)| serde_json::from_slice(value).unwrap()).unwrap_or_default()
}
