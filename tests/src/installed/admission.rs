//! Asks the admission policies what they make of an object.

use http::Method;
use serde_json::{Value, json};

use super::{calico::object, world::World};
use crate::process::eventually;

pub const POLICY: (&str, &str) = ("GlobalNetworkPolicy", "globalnetworkpolicies");
pub const ENDPOINT: (&str, &str) = ("HostEndpoint", "hostendpoints");
pub const REFUSAL: &str = "so Typha would discard this object";

/// What the admission policy says against an object, which is not stored. A refusal by the CRD is an error.
pub fn refusal(
    world: &World,
    group: &str,
    (kind, plural): (&str, &str),
    spec: &Value,
) -> Result<Option<String>, String> {
    let body = object(group, kind, None, "trial", json!({"spec": spec}));
    match world.cluster.api.call(Method::POST, &format!("/apis/{group}/{plural}?dryRun=All"), body) {
        Ok(_) => Ok(None),
        Err(error) => {
            let error = error.to_string();
            let status: Value = error[error.find('{').unwrap()..].parse().unwrap();
            let message = status["message"].as_str().unwrap().to_owned();
            if message.contains("serval-valid-") { Ok(Some(message)) } else { Err(message) }
        }
    }
}

pub fn await_policies(world: &World, group: &str) {
    let endpoint = json!({"node": "a", "interfaceName": "a b"});
    for (kind, spec) in [(POLICY, json!({"selector": "="})), (ENDPOINT, endpoint)] {
        eventually("the admission policy is in force", || matches!(refusal(world, group, kind, &spec), Ok(Some(_))));
    }
}
