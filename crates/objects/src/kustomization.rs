//! A kustomization may only list files, and must list those that are read. Any other would have a tool apply other
//! objects than those that are judged.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use crate::{
    field::YamlField,
    findings::{Findings, quoted},
    place::Place,
};

const ADVICE: &str = "pipe the output of kustomize build to -f -";

/// What one kustomization lists.
#[derive(Debug)]
pub(crate) struct ResourceList {
    place: Place,
    resources: Vec<(Place, String)>,
}

impl ResourceList {
    pub(crate) fn read(root: YamlField<'_>) -> Self {
        let is_harmless = |name| ["apiVersion", "kind", "metadata", "resources"].contains(&name);
        if let Some((name, member)) = root.members().find(|(name, _)| !is_harmless(name)) {
            member.refuse(format_args!("{} may change the objects; {ADVICE}", quoted(name)));
        }
        let resources = root.get("resources").items().map(|item| (item.place(), item.text().into()));
        Self { place: root.place(), resources: resources.collect() }
    }
}

/// The files that were read, by paths whose links are resolved. A kustomization goes by its folder.
#[derive(Default)]
pub(crate) struct ListingCheck {
    read: HashSet<PathBuf>,
    lists: Vec<(PathBuf, ResourceList)>,
    /// The files with objects and the kustomizations, which a kustomization above them must list.
    to_be_listed: Vec<(PathBuf, Place)>,
}

impl ListingCheck {
    /// `object` is the place of the file's first object.
    pub(crate) fn add(&mut self, file: &Path, list: Option<ResourceList>, object: Option<Place>) {
        let mut path = file.canonicalize().unwrap_or_default();
        self.to_be_listed.extend(object.map(|place| (path.clone(), place)));
        if let Some(list) = list {
            path.pop();
            self.to_be_listed.push((path.clone(), list.place.clone()));
            self.lists.push((path.clone(), list));
        }
        self.read.insert(path);
    }

    pub(crate) fn finish(self, findings: &Findings) {
        let mut listed = HashSet::new();
        for (folder, list) in &self.lists {
            for (place, name) in list.resources.iter().take_while(|_| !findings.is_full()) {
                match folder.join(name).canonicalize().ok().filter(|path| self.read.contains(path)) {
                    Some(path) => _ = listed.insert(path),
                    None => findings
                        .refuse(place.clone(), format_args!("{} is not among the files; {ADVICE}", quoted(name))),
                }
            }
        }
        let folders = HashSet::<_>::from_iter(self.lists.iter().map(|(folder, _)| &**folder));
        for (path, place) in &self.to_be_listed {
            if !listed.contains(path) && path.ancestors().skip(1).any(|folder| folders.contains(folder)) {
                findings.refuse(place.clone(), format_args!("the kustomization above leaves this out; {ADVICE}"));
            }
        }
    }
}
