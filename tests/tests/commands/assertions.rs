//! `servalctl test` with no cluster, on the example that the guide shows.

use std::{fs, path::Path, process::Command};

use serde_json::Value;
use serval_tests::{
    installed::{stage::assert_has, world::repository},
    process::run,
    tools,
};
use tempfile::TempDir;

use crate::answers::printed;

const GUIDE: &str = include_str!("../../../docs/guide/proving.md");

/// The kubeconfig is one that any use would fail on.
fn test(folder: &Path, args: &str, code: i32) -> String {
    let mut command = tools::serval("servalctl");
    command.current_dir(folder).env("KUBECONFIG", "hosts.yaml").arg("test").args(args.split(' '));
    printed(command.output().unwrap(), code)
}

#[test]
fn the_example_passes_until_its_policy_admits_more() {
    let folder = TempDir::new().unwrap();
    let (folder, example) = (folder.path(), repository().join("examples/proving/."));
    run(Command::new("cp").arg("-r").arg(example).arg(folder)).unwrap();
    let read = |name: &str| fs::read_to_string(folder.join(name)).unwrap();
    let all = "-f policies -f hosts.yaml --junit results.xml";
    assert_has(&test(folder, all, 0), "2 passed, 0 failed and 0 unknown, by the files alone");
    assert_has(&read("results.xml"), r#"tests="2" failures="0" errors="0""#);
    assert_has(GUIDE, read("policies/db.assert").split("\n\n").next().unwrap());

    assert_has(
        &test(folder, "-f policies --junit results.xml", 1),
        "policies/db.assert:5: role == 'web' selects no host",
    );
    assert_has(&read("results.xml"), r#"errors="1""#);
    assert_has(&test(folder, "-f policies/db.yaml -f hosts.yaml", 1), "hosts.yaml: there is no assertion");
    assert_has(&test(folder, "-f policies -f hosts.yaml --prune", 2), "--live");
    assert_has(&test(folder, "-f policies -f hosts.yaml --junit policies", 1), "cannot write policies");
    test(folder, "-f policies -f hosts.yaml --live", 1);

    let wider = read("policies/db.yaml").replace("role == 'web'", "role != 'db'");
    fs::write(folder.join("policies/staged.yaml"), wider.replace("kind: ", "kind: Staged")).unwrap();
    test(folder, all, 0);
    let staged: Value = test(folder, &format!("{all} --staged --json"), 3).parse().unwrap();
    let connection = &staged["assertions"][0]["connection"];
    assert_eq!(
        [&connection["decisions"][1]["place"], &connection["explain"][4]],
        ["policies/staged.yaml:8", "--staged"]
    );

    fs::write(folder.join("policies/db.yaml"), wider).unwrap();
    let (_, sample) = GUIDE.split_once("$ servalctl test ").unwrap();
    let mut sample = sample.lines().take_while(|line| *line != "```");
    let failed = test(folder, sample.next().unwrap(), 3);
    sample.for_each(|line| assert_has(&failed, line.trim_end_matches("...")));
}
