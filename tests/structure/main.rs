//! Imports and dependencies point one way. These tests read the workspace that holds the working folder.

mod cycles;
mod examples;
mod modules;
mod references;
mod workspace;

use std::fs;

use modules::Crate;
use workspace::Workspace;

/// Inside each module, at any depth, its children and its own items must form no cycle. So a child may name its
/// parent's items, or the parent the child's, but not both.
///
/// Code depends on the module that defines an item that it names, whichever re-exports lie in between. A re-export is
/// itself no dependency. Comments and `#[cfg(test)]` code do not count.
///
/// A call of a method names no module, so an inherent `impl` block below the module that defines its type counts as
/// code of that module. A type's methods may thus be spread over files, but whatever else they use in those files must
/// not depend on the type's module.
#[test]
fn no_crate_has_an_import_cycle() {
    let mut found = Vec::new();
    let mut dependencies = 0;
    for root in Workspace::read().crate_roots() {
        let edges = Crate::read(&root, &|file| fs::read_to_string(file).ok()).edges();
        dependencies += edges.len();
        found.extend(cycles::describe(&edges));
    }
    assert!(dependencies > 1000, "the imports were not read");
    assert!(found.is_empty(), "{} import cycles:\n\n{}", found.len(), found.join("\n"));
}

#[track_caller]
fn assert_independent(package: &str, forbidden: &[&str]) {
    let workspace = Workspace::read();
    let mut ways = workspace.dependencies_of(package);
    assert!(forbidden.iter().all(|name| workspace.has(name)), "one of {forbidden:?} is not in the workspace");
    ways.retain(|name, _| forbidden.contains(&name.as_str()));
    assert!(ways.is_empty(), "{:#?}", ways.values());
}

#[test]
fn the_controller_depends_on_neither_servalctl_nor_the_streams_protocol() {
    assert_independent("serval-controller", &["servalctl", "serval-protocol", "serval-relay"]);
}

#[test]
fn the_kubernetes_client_knows_nothing_of_the_stream() {
    assert_independent("serval-k8s", &["serval-protocol", "serval-relay", "serval-scope"]);
}

#[test]
fn calicos_model_depends_on_no_crate_of_ours() {
    let ways = Workspace::read().dependencies_of("serval-calico");
    assert!(ways.is_empty(), "{:#?}", ways.values());
}

#[test]
fn an_indirect_dependency_is_found() {
    let ways = Workspace::read().dependencies_of("serval-tests");
    assert!(ways["serval-scope"].starts_with("serval-tests -> serval-"), "{ways:#?}");
    assert!(ways["serval-scope"].split(" -> ").count() > 2, "{ways:#?}");
}
