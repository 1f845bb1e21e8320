//! One object to compare.

use serde_json::{Value, json};
use serval_tests::installed::{calico::object, world::text};

pub const NAMESPACE: &str = "team";
pub const KUBERNETES_POLICY: &str = "KubernetesNetworkPolicy";

#[derive(Clone)]
pub struct Case {
    pub source: &'static str,
    /// What Serval reads.
    pub text: String,
    /// What the API server is sent.
    pub object: Value,
    /// Its keys have this, and no others do.
    pub mark: String,
}

impl Case {
    /// `@` stands for the mark in its name, which is the mark unless `body` has one. In a pool's cidr, `#` stands for a number.
    pub fn new(source: &'static str, number: usize, group: &str, kind: &str, body: Value) -> Self {
        let (version, kind) = match kind {
            "Namespace" | "ServiceAccount" | "Pod" => ("v1", kind),
            KUBERNETES_POLICY => ("networking.k8s.io/v1", "NetworkPolicy"),
            _ => (group, kind),
        };
        let mut mark = format!("{source}{number}x");
        let name = body["metadata"]["name"].as_str().unwrap_or("@").replace('@', &mark);
        let mut object = object(version, kind, is_namespaced(kind).then_some(NAMESPACE), &name, body);
        if kind == "IPPool" {
            let cidr = text(&object["spec"]["cidr"]).replace('#', &(number % 256).to_string());
            mark = format!("/pool/{}", cidr.split_inclusive(['.', ':']).take(2).collect::<String>());
            object["spec"]["cidr"] = json!(cidr);
        }
        Self { source, text: object.to_string(), object, mark }
    }

    pub fn collection(&self) -> String {
        let (version, kind) = (text(&self.object["apiVersion"]), text(&self.object["kind"]));
        let plural = format!("{}s", kind.to_lowercase()).replace("policys", "policies");
        let within = if is_namespaced(kind) { format!("/namespaces/{}", self.namespace()) } else { String::new() };
        format!("/{}/{version}{within}/{plural}", if version == "v1" { "api" } else { "apis" })
    }

    pub fn path(&self) -> String {
        format!("{}/{}", self.collection(), text(&self.object["metadata"]["name"]))
    }

    pub fn namespace(&self) -> &str {
        self.object["metadata"]["namespace"].as_str().unwrap_or("default")
    }
}

fn is_namespaced(kind: &str) -> bool {
    ["ServiceAccount", "Pod"].contains(&kind) || kind.contains("Network") && !kind.contains("Global")
}
