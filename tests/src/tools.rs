//! Finds the programs and data that tests run against.
//!
//! A lookup that fails panics. A test declares what it needs with `#[needs::test(..)]`, and is ignored without that.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

/// A command for one of the workspace's binaries, with none of the caller's settings.
pub fn serval(name: &str) -> Command {
    let exe = env::current_exe().unwrap();
    let path = exe.ancestors().nth(2).unwrap().join(name);
    assert!(path.is_file(), "{} is not built: run the tests with scripts/test", path.display());
    let mut command = Command::new(path);
    command.env_clear();
    command
}

/// Finds a program in `KUBEBUILDER_ASSETS` or `PATH`.
#[track_caller]
pub fn program(name: &str) -> PathBuf {
    let Some(path) = serval_loadtest::cluster::program(name) else {
        panic!("{name} is in neither KUBEBUILDER_ASSETS nor PATH");
    };
    path
}

/// A command for a component of real Calico, such as `felix` or `typha`, with an empty environment.
#[track_caller]
pub fn calico(version: &str, component: &str) -> Command {
    // From 3.33 on, one binary holds every component.
    let (binary, arguments) = match version {
        "3.30" | "3.32" => (format!("calico-{component}"), vec![]),
        _ => ("calico".to_owned(), vec!["component", component]),
    };
    let mut command = Command::new(under("CALICO_BIN", &format!("{version}/{binary}")));
    command.args(arguments).env_clear();
    command
}

/// A command for real fluent-bit, with an empty environment.
#[track_caller]
pub fn fluent_bit() -> Command {
    let mut command = Command::new(under("CALICO_BIN", "fluent-bit"));
    command.env_clear();
    command
}

/// Finds a binary of an earlier release in `SERVAL_RELEASED_BIN`.
#[track_caller]
pub fn released(name: &str) -> PathBuf {
    under("SERVAL_RELEASED_BIN", name)
}

/// Finds a file of real CRDs in `SERVAL_TEST_DATA`.
#[track_caller]
pub fn data(name: &str) -> PathBuf {
    under("SERVAL_TEST_DATA", name)
}

#[track_caller]
fn under(variable: &str, relative: &str) -> PathBuf {
    let Some(root) = env::var_os(variable) else { panic!("this test needs {variable}: see docs/internals/testing.md") };
    let path = Path::new(&root).join(relative);
    assert!(path.is_file(), "{variable} is set, but {} does not exist", path.display());
    path
}

/// Builds `tests/gobpeer` into `dir`.
pub fn gobpeer(dir: &Path) -> PathBuf {
    let (mut go, binary) = (Command::new(program("go")), dir.join("gobpeer"));
    go.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/gobpeer")).env("CGO_ENABLED", "0");
    crate::process::run(go.args(["build", "-buildvcs=false", "-o"]).arg(&binary)).unwrap();
    binary
}
