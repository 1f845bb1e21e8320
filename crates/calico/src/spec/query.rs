//! A label selector of Kubernetes, as Calico spells it.

use super::endpoint::LabelMap;
use crate::api::ORCHESTRATOR_LABEL;

/// Tests that must all pass.
#[derive(Debug)]
pub struct LabelQuery(Vec<String>);

impl LabelQuery {
    pub fn equal_to(labels: &LabelMap) -> Self {
        Self(labels.iter().map(|(label, value)| format!("{label} == '{value}'")).collect())
    }

    /// Without values, it tests whether the label is there.
    pub fn add(&mut self, label: &str, is_negated: bool, values: &[&str]) {
        self.0.push(match (values.is_empty(), is_negated) {
            (true, false) => format!("has({label})"),
            (true, true) => format!("! has({label})"),
            (false, false) => format!("{label} in {{ '{}' }}", values.join("', '")),
            (false, true) => format!("{label} not in {{ '{}' }}", values.join("', '")),
        });
    }

    pub fn of_pods(mut self) -> String {
        self.0.insert(0, format!("{} == '{}'", ORCHESTRATOR_LABEL.0, ORCHESTRATOR_LABEL.1));
        self.0.join(" && ")
    }

    pub fn of_namespaces(self) -> String {
        if self.0.is_empty() { "all()".into() } else { self.0.join(" && ") }
    }
}
