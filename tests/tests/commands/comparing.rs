//! `servalctl diff` with no cluster, on the example that the guide shows.

use std::fs;

use serde_json::Value;
use serval_tests::{
    installed::{stage::assert_has, world::repository},
    tools,
};
use tempfile::TempDir;

use crate::answers::printed;

#[test]
fn two_sets_of_files_are_compared_with_no_cluster() {
    let (folder, example) = (TempDir::new().unwrap(), repository().join("examples/proving"));
    let policy = fs::read_to_string(example.join("policies/db.yaml")).unwrap();
    let diff = |new: &str, args: &str, code| {
        let file = folder.path().join("new.yaml");
        fs::write(&file, new).unwrap();
        let mut command = tools::serval("servalctl");
        // The kubeconfig is one that any use would fail on.
        command.current_dir(&example).env("KUBECONFIG", "hosts.yaml").args(["diff", "-f"]).arg(file);
        printed(command.args(args.split(' ')).output().unwrap(), code)
    };
    let whole = "-f hosts.yaml --base hosts.yaml --base policies";
    let reworded = diff(&policy.replace("role == 'web'", "role in {'web'}"), whole, 0);
    assert_has(&reworded, "No verdict changes.");
    assert_has(&reworded, "the files have no Pod");
    let moved = policy.replace("5432", "5433");
    assert_has(&diff(&moved, whole, 3), "- lost     inbound TCP 5432 from ");
    let answer: Value = diff(&moved, &format!("{whole} --json"), 3).parse().unwrap();
    assert_has(answer["groups"][0]["changes"][0]["before"]["place"].as_str().unwrap(), "policies/db.yaml:");

    assert_has(&diff(&policy.replace("ingress:", "ingres:"), whole, 1), "new.yaml:");
    assert_has(&diff(&moved, "--base policies", 1), "no HostEndpoint and no Pod");
    assert_has(&printed(tools::serval("servalctl").arg("diff").output().unwrap(), 2), "--filename");
}
