//! Imports between the gateway's modules run one way.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

/// For each module, its siblings that it imports.
type Graph = BTreeMap<String, BTreeSet<String>>;

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())
}

/// The text of a file, or of every file under a folder.
fn source(path: &Path) -> String {
    if path.is_dir() { entries(path).map(|path| source(&path)).collect() } else { fs::read_to_string(path).unwrap() }
}

/// The first name of each path that follows `prefix`, also inside braces.
fn names_after(prefix: &str, source: &str) -> BTreeSet<String> {
    let first_name = |path: &str| path.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect();
    let mut names = BTreeSet::new();
    for path in source.split(prefix).skip(1) {
        names.insert(first_name(path));
        let mut depth = 0;
        for (at, character) in path.char_indices() {
            depth += i32::from(character == '{') - i32::from(character == '}');
            match (depth, character) {
                (..=0, _) => break,
                (1, '{' | ',') => _ = names.insert(first_name(&path[at + 1..])),
                _ => {}
            }
        }
    }
    names.remove("");
    names
}

/// The modules in `folder`, which name each other by paths that start with `prefix`.
fn graph(folder: &Path, prefix: &str) -> Graph {
    let module = |path: PathBuf| {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let mut imports = names_after(prefix, &source(&path));
        imports.remove(&name);
        (name, imports)
    };
    entries(folder).map(module).collect()
}

/// The modules that are on a cycle, or on the way from one to another.
fn cyclic(mut graph: Graph) -> Graph {
    loop {
        let rest = graph.clone();
        graph.retain(|name, imports| {
            imports.retain(|import| rest.contains_key(import));
            !imports.is_empty() && rest.values().any(|imports| imports.contains(name))
        });
        if graph == rest {
            return graph;
        }
    }
}

#[test]
fn no_module_imports_itself_by_way_of_others() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let top_level = graph(&root, "crate::");
    assert!(top_level["startup"].contains("worker"), "the imports were not read: {top_level:?}");
    assert_eq!(cyclic(top_level), Graph::new());
    for folder in entries(&root).filter(|path| path.is_dir()) {
        assert_eq!(cyclic(graph(&folder, "super::")), Graph::new(), "in {}", folder.display());
    }
}

#[test]
fn a_cycle_is_found_however_its_imports_are_written() {
    let modules = [
        ("top", "use crate::first;"),
        ("first", "use crate::{\n    leaf::{One, top},\n    second::Two,\n};"),
        ("second", "fn two() { crate::third::three(); top() }"),
        ("third", "use crate::{first, leaf};"),
        ("leaf", ""),
    ];
    let graph = modules.map(|(name, source)| (name.to_owned(), names_after("crate::", source)));
    assert_eq!(Vec::from_iter(cyclic(graph.into()).into_keys()), ["first", "second", "third"]);
}
