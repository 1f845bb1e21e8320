//! The documents of files, sorted into objects, assertions, and what is skipped.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet, HashMap},
};

use serde_json::Value;
use serval_calico::{
    api::{METADATA_ANNOTATION, V1},
    spec::LabelMap,
};

use crate::{
    field::{FieldOwner, YamlField},
    findings::{ALL, Findings},
    kinds::{self, ReadKind},
    kustomization::ResourceList,
    object::{ConvertedObject, FileObject},
    place::Place,
    syntax,
    yaml::{self, YamlNode, YamlValue},
};

/// The kind of a document with assertions.
const TEST_KIND: &str = "PolicyTest";
/// The most objects and documents of assertions. It has room for 10,000 hosts and 100,000 pods.
const MAX_OBJECTS: usize = 200_000;
/// The size of their keys and values in all, and of the documents of assertions in memory.
const MAX_KEPT_BYTES: usize = 256 << 20;
/// The largest object that Kubernetes stores.
const MAX_OBJECT_BYTES: usize = 3 << 19;

const METADATA_FIELDS: &str = "name namespace labels annotations generateName uid resourceVersion generation selfLink \
    creationTimestamp deletionTimestamp deletionGracePeriodSeconds ownerReferences finalizers managedFields";

/// A document of assertions, which is not read any further here.
#[derive(Debug)]
pub struct TestDocument {
    pub value: Value,
    file: Place,
    root: YamlNode,
}

impl TestDocument {
    pub fn place(&self) -> Place {
        self.place_at("")
    }

    /// The place of the value at a JSON pointer, or else of its nearest parent.
    pub fn place_at(&self, pointer: &str) -> Place {
        let mut node = &self.root;
        for step in pointer.split('/').skip(1) {
            let child = match &node.value {
                YamlValue::List(items) => step.parse().ok().and_then(|at: usize| items.get(at)),
                _ => node.get(&step.replace("~1", "/").replace("~0", "~")),
            };
            let Some(child) = child else { break };
            node = child;
        }
        self.file.at(node.line)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Documents {
    pub(crate) objects: Vec<ConvertedObject>,
    pub(crate) tests: Vec<TestDocument>,
    /// The kinds of the objects, and of lists that may be empty.
    pub(crate) kinds: BTreeSet<&'static str>,
    /// The first place and the count of each kind that is skipped.
    pub(crate) skipped: BTreeMap<String, (Place, usize)>,
    /// That of the latest kustomization.
    pub(crate) resource_list: Option<ResourceList>,
    /// The place of each object, by its title.
    places: HashMap<String, Place>,
    copied_bytes: usize,
    kept_bytes: usize,
}

impl Documents {
    pub(crate) fn read(&mut self, file: &Place, text: &str, findings: &Findings) {
        let owner =
            FieldOwner { findings, file, title: String::new(), is_api: true, version_faults: RefCell::default() };
        let mut copied_bytes = self.copied_bytes;
        let read = yaml::read(text, &mut copied_bytes, |node| match node.value {
            YamlValue::Null => {}
            YamlValue::List(_) => YamlField::root(&owner, &node).items().for_each(|item| self.document(item, ("", ""))),
            _ => self.document(YamlField::root(&owner, &node), ("", "")),
        });
        self.copied_bytes = copied_bytes;
        if let Err((line, message)) = read {
            findings.refuse(file.at(line), message);
        }
    }

    fn is_too_much(&self) -> bool {
        self.objects.len() + self.tests.len() > MAX_OBJECTS || self.kept_bytes > MAX_KEPT_BYTES
    }

    /// `implied` is the apiVersion and the kind of an item of a list that names its kind.
    fn document(&mut self, root: YamlField<'_>, implied: (&str, &str)) {
        let Some(node) = root.node.filter(|_| !root.owner.findings.is_full() && !self.is_too_much()) else { return };
        let or_implied = |name, implied| Some(root.get(name).text()).filter(|own| !own.is_empty()).unwrap_or(implied);
        let (api_version, kind) = (or_implied("apiVersion", implied.0), or_implied("kind", implied.1));
        let is_kustomization = api_version.is_empty()
            && ["", "Kustomization"].contains(&kind)
            && root.owner.file.file.contains("kustomization.")
            || api_version.starts_with("kustomize.config.k8s.io/");
        if is_kustomization {
            self.resource_list = Some(ResourceList::read(root));
        } else if kind == TEST_KIND {
            self.kept_bytes += node.size(128).0;
            self.tests.push(TestDocument { value: node.json(), file: root.owner.file.clone(), root: node.clone() });
        } else if kind.is_empty() || api_version.is_empty() && kind != "List" {
            root.refuse("this is no object, which is a map with an apiVersion and a kind");
        } else if kind == "List" {
            self.list(root, ("", ""));
        } else {
            let listed = kind.strip_suffix("List");
            match (kinds::find(api_version, listed.unwrap_or(kind)), listed) {
                (Err(message), _) => root.get("kind").refuse(message),
                (Ok(known), Some(listed)) => {
                    self.kinds.extend(known.map(|known| known.name));
                    self.list(root, (api_version, listed));
                }
                (Ok(Some(known)), None) => self.object(root.owner, node, known, api_version != V1),
                (Ok(None), None) => self.skipped.entry(kind.into()).or_insert((root.place(), 0)).1 += 1,
            }
        }
        let message =
            format_args!("the files hold more than {MAX_OBJECTS} objects, or {} MiB of them", MAX_KEPT_BYTES >> 20);
        root.refuse_if(self.is_too_much(), ALL, message);
    }

    fn list(&mut self, root: YamlField<'_>, implied: (&str, &str)) {
        root.with("apiVersion kind metadata items").get("items").items().for_each(|item| self.document(item, implied));
    }

    fn object(&mut self, outer: &FieldOwner<'_>, node: &YamlNode, known: &ReadKind, is_api: bool) {
        let name = YamlField::root(outer, node).get("metadata").get("name").value();
        let title = match name {
            YamlValue::Text(name) if syntax::is_name(name) => format!("{} {name}", known.name),
            _ => known.name.into(),
        };
        let owner = FieldOwner { title, is_api, version_faults: RefCell::default(), ..*outer };
        let root = YamlField::root(&owner, node);
        // Each key and value takes at least two bytes more than its text.
        if node.size(2).0 > MAX_OBJECT_BYTES {
            return root.refuse("it is larger than the 1.5 MiB that Kubernetes stores");
        }
        let written = written(root, known);
        let object = ConvertedObject {
            kind: known.name,
            namespace: written.namespace.into(),
            name: written.name.into(),
            place: root.place(),
            is_api,
            conversion: (known.convert)(&written),
            version_faults: owner.version_faults.take(),
        };
        if let Some(first) = self.places.insert(object.title(), root.place()).filter(|_| !object.name.is_empty()) {
            root.refuse(format_args!("it is also defined at {first}"));
        }
        let entries = object.conversion.legacy_entries.iter().flatten().chain(&object.conversion.entries);
        self.kept_bytes +=
            entries.map(|(key, value)| key.len() + value.len()).sum::<usize>() + object.version_faults.bytes();
        self.kinds.insert(known.name);
        self.objects.push(object);
    }
}

fn written<'a>(root: YamlField<'a>, known: &ReadKind) -> FileObject<'a> {
    let own = if known.name == "ServiceAccount" {
        "secrets imagePullSecrets automountServiceAccountToken"
    } else {
        "spec status"
    };
    let metadata = root.with(&format!("apiVersion kind metadata {own}")).get("metadata").with(METADATA_FIELDS);
    let namespace = match metadata.get("namespace") {
        _ if !known.is_namespaced => "",
        field if field.is_filled() => Some(field.short_name(ALL)).filter(|name| !name.is_empty()).unwrap_or("default"),
        _ => {
            root.note("it names no namespace, and is taken to be in default");
            "default"
        }
    };
    let mut labels = metadata.get("labels").labels();
    let hidden = metadata.get("annotations").annotations(ALL).get(METADATA_ANNOTATION);
    if hidden.is_set() && !root.owner.is_api {
        labels.extend(hidden_labels(hidden));
    }
    FileObject { kind: known.name, namespace, name: metadata.get("name").required().object_name(ALL), labels, root }
}

/// In the CRDs' group, Calico's own clients keep an object's labels in an annotation.
fn hidden_labels(annotation: YamlField<'_>) -> LabelMap {
    let metadata = serde_json::from_str::<Value>(annotation.text()).ok().filter(Value::is_object);
    let labels = metadata.and_then(|mut metadata| serde_json::from_value::<Option<_>>(metadata["labels"].take()).ok());
    annotation.refuse_if(labels.is_none(), ALL, "expected metadata in JSON");
    labels.flatten().unwrap_or_default()
}
