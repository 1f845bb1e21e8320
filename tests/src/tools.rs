//! Finds the programs and data that tests run against.

use std::{
    env,
    io::Write,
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

/// Finds a program in `KUBEBUILDER_ASSETS` or `PATH`. Without it the test is skipped, or fails in CI.
pub fn program(name: &str) -> Option<PathBuf> {
    let found = serval_loadtest::cluster::program(name);
    if found.is_none() {
        skip_outside_ci(&format!("{name} is in neither KUBEBUILDER_ASSETS nor PATH"));
    }
    found
}

/// Finds `CALICO_BIN/<version>/<name>`. Without `CALICO_BIN` the test is skipped, in CI too.
pub fn calico(version: &str, name: &str) -> Option<PathBuf> {
    under("CALICO_BIN", Path::new(version).join(name))
}

/// Finds a file of real CRDs in `SERVAL_TEST_DATA`. Without that variable the test is skipped.
pub fn data(name: &str) -> Option<PathBuf> {
    under("SERVAL_TEST_DATA", name.into())
}

fn under(variable: &str, relative: PathBuf) -> Option<PathBuf> {
    let Some(root) = env::var_os(variable) else {
        skip(&format!("{variable} is not set"));
        return None;
    };
    let path = Path::new(&root).join(relative);
    assert!(path.is_file(), "{variable} is set, but {} does not exist", path.display());
    Some(path)
}

/// Skips loudly, except in CI, where it fails.
pub fn skip_outside_ci(reason: &str) {
    assert!(env::var_os("CI").is_none(), "a skip fails in CI: {reason}");
    skip(reason);
}

/// Says that the running test is skipped, past the test runner's capture.
pub fn skip(reason: &str) {
    let test = std::thread::current();
    let line = format!("\n*** SKIPPED {}: {reason} ***\n", test.name().unwrap_or("a test"));
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Builds `tests/gobpeer` into `dir`.
pub fn gobpeer(dir: &Path) -> Option<PathBuf> {
    let (mut go, binary) = (Command::new(program("go")?), dir.join("gobpeer"));
    go.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/gobpeer")).env("CGO_ENABLED", "0");
    crate::process::run(go.args(["build", "-buildvcs=false", "-o"]).arg(&binary)).unwrap();
    Some(binary)
}
