//! The workspace's packages, as Cargo describes them.

use std::{
    collections::{BTreeMap, VecDeque},
    env,
    path::PathBuf,
    process::Command,
};

use serde_json::Value;

/// Each package by its name.
pub struct Workspace(BTreeMap<String, Value>);

impl Workspace {
    pub fn read() -> Self {
        let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
        let output = cargo.args(["metadata", "--format-version=1", "--no-deps", "--offline"]).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
        Self(items(&metadata["packages"]).map(|package| (text(&package["name"]).to_owned(), package.clone())).collect())
    }

    pub fn has(&self, package: &str) -> bool {
        self.0.contains_key(package)
    }

    /// The first file of every library and program.
    pub fn crate_roots(&self) -> Vec<PathBuf> {
        let targets = self.0.values().flat_map(|package| items(&package["targets"]));
        let sources = targets.filter(|target| !["test", "bench", "example"].contains(&text(&target["kind"][0])));
        sources.map(|target| text(&target["src_path"]).into()).collect()
    }

    /// The packages of ours that building `package` takes, each with the shortest way there.
    pub fn dependencies_of(&self, package: &str) -> BTreeMap<String, String> {
        let mut ways = BTreeMap::new();
        let mut waiting = VecDeque::from([(package, package.to_owned())]);
        while let Some((package, way)) = waiting.pop_front() {
            for dependency in items(&self.0[package]["dependencies"]).filter(|dependency| dependency["kind"] != "dev") {
                let name = text(&dependency["name"]);
                if self.has(name) && !ways.contains_key(name) {
                    let way = format!("{way} -> {name}");
                    ways.insert(name.to_owned(), way.clone());
                    waiting.push_back((name, way));
                }
            }
        }
        ways
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}
