//! The policies, endpoints and network sets in Calico's own documentation and tests.

use std::{
    collections::HashSet,
    env, fs,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};
use serval_calico::api::METADATA_ANNOTATION;
use serval_tests::installed::{
    calico::{V1, V3},
    world::text,
};

use super::case::Case;

/// Each different one under the folders in `CALICO_EXAMPLES`, moved to `group`.
pub fn find(group: &str) -> Vec<Case> {
    let folders = env::var_os("CALICO_EXAMPLES").unwrap();
    let (mut cases, mut seen) = (Vec::new(), HashSet::new());
    for folder in env::split_paths(&folders) {
        let mut found = 0;
        for document in files_in(&folder).iter().flat_map(|file| documents(file)) {
            let document = document.replace(V1, V3).replace(V3, group);
            let whole = parsed(&document);
            let texts = match whole.as_array().or(whole["items"].as_array()) {
                Some(items) => items.iter().map(Value::to_string).collect(),
                None => vec![document],
            };
            for text in texts.into_iter().filter(|text| is_wanted(&parsed(text), group)) {
                found += 1;
                if seen.insert(parsed(&text).to_string()) {
                    cases.push(renamed(&text, format!("-example{}x", cases.len())));
                }
            }
        }
        assert!(found > 0, "{} has no example", folder.display());
    }
    cases
}

/// Null for a fragment that is no YAML.
fn parsed(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap_or(json!(null))
}

fn is_wanted(object: &Value, group: &str) -> bool {
    let is_of_kind =
        ["NetworkPolicy", "NetworkSet", "HostEndpoint"].iter().any(|end| text(&object["kind"]).ends_with(end));
    // Only an object of the CRDs' group has this annotation.
    let is_stored = object["metadata"]["annotations"].get(METADATA_ANNOTATION).is_some();
    is_of_kind
        && (group == V1 || !is_stored)
        && object["apiVersion"] == group
        && !text(&object["metadata"]["name"]).is_empty()
}

/// Many examples have the same name.
fn renamed(original: &str, mark: String) -> Case {
    let name = text(&parsed(original)["metadata"]["name"]).to_owned();
    let attempts = original.match_indices(&name).map(|(at, _)| {
        let (front, back) = original.split_at(at + name.len());
        format!("{front}{mark}{back}")
    });
    let mut attempts = attempts.map(|text| Case { source: "example", object: parsed(&text), text, mark: mark.clone() });
    attempts.find(|case| text(&case.object["metadata"]["name"]).ends_with(&mark)).unwrap()
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut entries = Vec::from_iter(fs::read_dir(folder).unwrap().map(Result::unwrap));
    entries.sort_by_key(|entry| entry.file_name());
    let files = |entry: &fs::DirEntry| {
        if entry.file_type().unwrap().is_dir() { files_in(&entry.path()) } else { vec![entry.path()] }
    };
    entries.iter().flat_map(files).collect()
}

/// The parts of a file between code fences, the ends of a shell's here-document and YAML's separators, moved to the margin.
fn documents(file: &Path) -> Vec<String> {
    let is_text =
        file.extension().is_some_and(|own| ["yaml", "yml", "json", "md", "mdx"].iter().any(|ending| own == *ending));
    let content = if is_text { fs::read_to_string(file).unwrap_or_default() } else { String::new() };
    let lines = Vec::from_iter(content.lines());
    let parts = lines.split(|line| line.trim().starts_with("```") || line.trim() == "---" || line.contains("EOF"));
    let has = |part: &[&str], text| part.iter().any(|line| line.contains(text));
    let parts = parts.filter(|part| has(part, "projectcalico.org/v") && !has(part, "CustomResourceDefinition"));
    let at_margin = |part: &[&str]| {
        let margin = part.iter().filter_map(|line| line.find(|c| c != ' ')).min().unwrap_or(0);
        String::from_iter(part.iter().map(|line| format!("{}\n", line.get(margin..).unwrap_or_default())))
    };
    parts.map(at_margin).collect()
}
