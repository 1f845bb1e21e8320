//! An object of the files, before and after it is turned into keys.

use serval_calico::{
    KeyFormat, PolicyName,
    spec::{LabelMap, StreamEntry},
};

use crate::{field::YamlField, findings::VersionFaults, place::Place};

/// An object whose metadata has been read.
pub(crate) struct FileObject<'a> {
    /// As [`Key::object`](serval_calico::Key::object) spells it.
    pub(crate) kind: &'static str,
    /// Empty for a global object.
    pub(crate) namespace: &'a str,
    pub(crate) name: &'a str,
    pub(crate) labels: LabelMap,
    pub(crate) root: YamlField<'a>,
}

impl<'a> FileObject<'a> {
    pub(crate) fn metadata(&self, name: &'a str) -> YamlField<'a> {
        self.root.get("metadata").get(name)
    }

    pub(crate) fn spec(&self, known: &str) -> YamlField<'a> {
        self.root.get("spec").with(known)
    }

    pub(crate) fn is_api(&self) -> bool {
        self.root.owner.is_api
    }
}

/// What Typha makes of an object.
#[derive(Debug, Default)]
pub(crate) struct Conversion {
    pub(crate) entries: Vec<StreamEntry>,
    /// Those of Calico 3.30, if they differ.
    pub(crate) legacy_entries: Option<Vec<StreamEntry>>,
    /// The line of the rule that each streamed rule comes from, by direction.
    pub(crate) rule_lines: [Vec<u32>; 2],
    /// The tier that a policy names.
    pub(crate) tier: Option<String>,
    /// A pod's ServiceAccount.
    pub(crate) account: Option<String>,
    /// The policy whose deletion it stages.
    pub(crate) deletion: Option<PolicyName>,
}

impl Conversion {
    pub(crate) fn of(entries: impl Into<Vec<StreamEntry>>) -> Self {
        Self { entries: entries.into(), ..Self::default() }
    }

    pub(crate) fn entries_in(&self, format: KeyFormat) -> &[StreamEntry] {
        self.legacy_entries.as_ref().filter(|_| format == KeyFormat::Legacy).unwrap_or(&self.entries)
    }
}

#[derive(Debug)]
pub(crate) struct ConvertedObject {
    pub(crate) kind: &'static str,
    /// Empty for a global object.
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) place: Place,
    pub(crate) is_api: bool,
    pub(crate) conversion: Conversion,
    pub(crate) version_faults: VersionFaults,
}

impl ConvertedObject {
    /// `name` or `namespace/name`.
    pub(crate) fn whole_name(&self) -> String {
        if self.namespace.is_empty() { self.name.clone() } else { format!("{}/{}", self.namespace, self.name) }
    }

    pub(crate) fn title(&self) -> String {
        format!("{} {}", self.kind, self.whole_name())
    }
}
