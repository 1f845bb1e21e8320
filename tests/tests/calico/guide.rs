//! Runs the manual's commands as they are written there.

use std::{fs, path::PathBuf, process::Command};

use serval_tests::{
    installed::{stage::Stage, world::repository},
    tools,
};

/// The fenced blocks of one section of a page, each with its language.
pub fn blocks(page: &str, heading: &str) -> Vec<(String, String)> {
    let text = fs::read_to_string(repository().join("docs").join(page)).unwrap();
    let section = text.split_once(&format!("# {heading}\n")).unwrap().1.split("\n#").next().unwrap();
    let block = |fenced: &str| {
        let (language, body) = fenced.split_once('\n').unwrap();
        let indent = &body[..body.len() - body.trim_start().len()];
        (
            language.to_owned(),
            body.lines().map(|line| format!("{}\n", line.strip_prefix(indent).unwrap_or(line))).collect(),
        )
    };
    section.split("```").skip(1).step_by(2).map(block).collect()
}

/// Runs each line in the cluster's folder as an operator's shell would, and checks the exit code that a comment gives.
/// Returns what each has printed, with standard error last.
pub fn follow(stage: &Stage, script: &str) -> Vec<String> {
    let programs: [PathBuf; 3] =
        [tools::serval("servalctl").get_program().into(), tools::program("kubectl"), tools::program("sed")];
    let path = std::env::join_paths(programs.iter().map(|program| program.parent().unwrap())).unwrap();
    let run = |line: &str| {
        let mut shell = Command::new("/bin/sh");
        shell.env_clear().env("PATH", &path).env("KUBECONFIG", &stage.world.cluster.kubeconfig);
        let output = shell.current_dir(stage.world.cluster.dir()).args(["-c", line]).output().unwrap();
        let code = line.split_once("# exits with ").map_or(0, |(_, code)| code.trim().parse().unwrap());
        assert_eq!(output.status.code(), Some(code), "{line}: {output:?}");
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    script.lines().filter(|line| !line.trim().is_empty()).map(run).collect()
}
