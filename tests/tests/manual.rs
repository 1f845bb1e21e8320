//! The pages of the manual that must match the programs.

use std::{env, fs, path::Path};

use serval_loadtest::gateway::get;
use serval_tests::{
    agent::Agent,
    gateway::{Setup, TOKEN},
    host::felix,
    process::{free_port, run},
    tools,
};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

#[test]
fn the_page_of_settings_is_what_the_programs_print() {
    let mut page = "# Settings\n\nA flag wins over its variable. An empty variable counts as unset, and one that is a typo of a real one \
                    stops the start.\nThis page is [generated](../internals/testing.md) from the programs' help.\n"
        .to_owned();
    for program in ["serval-gateway", "serval-agent", "serval-controller", "servalctl"] {
        page += &run(tools::serval(program).arg("--help-markdown")).unwrap();
    }
    let path = format!("{ROOT}/docs/reference/settings.md");
    if env::var_os("UPDATE").is_some() {
        fs::write(&path, &page).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == page, "run UPDATE=1 scripts/test --test manual");
}

#[test]
fn every_metric_is_in_the_manual() {
    let (gateway, health) = (Setup::new().start(), std::net::SocketAddr::from(([127, 0, 0, 1], free_port())));
    let (_link, state) = (gateway.typha().serve(&[]), gateway.setup.dir.path().join("state"));
    let mut command = Agent::command(&gateway.kubeconfig("host", TOKEN), &state);
    let agent = Agent::start(command.env("SERVAL_HEALTH_LISTEN", health.to_string()), &state);
    agent.felix(felix()).converge(&[]);

    let (manual, pages) = (
        fs::read_to_string(format!("{ROOT}/docs/reference/metrics.md")).unwrap(),
        [gateway.health, health].map(|port| get(port, "/metrics").unwrap().1).concat(),
    );
    let types: Vec<_> = pages.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' ')).collect();
    assert!(types.len() > 40);
    for (name, kind) in types {
        let short = ["serval_agent_", "serval_", "typha_"].iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap();
        assert!(manual.contains(&format!("`{short}{}`", if kind == "counter" { "_total" } else { "" })), "{name}");
    }
}

#[test]
fn every_link_leads_somewhere() {
    let folders = ["", "docs", "docs/guide", "docs/reference", "docs/internals"];
    let files = folders.iter().flat_map(|folder| fs::read_dir(Path::new(ROOT).join(folder)).unwrap());
    for page in files.map(|file| file.unwrap().path()).filter(|path| path.extension().is_some_and(|end| end == "md")) {
        let text = fs::read_to_string(&page).unwrap();
        for link in
            text.split("](").skip(1).filter_map(|rest| rest.split(')').next()).filter(|link| !link.contains("://"))
        {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let is_heading = |line: &str| {
                line.starts_with('#')
                    && line.trim_matches(['#', ' ']).to_lowercase().replace(',', "").replace(' ', "-") == anchor
            };
            let found =
                target.exists() && (anchor.is_empty() || fs::read_to_string(&target).unwrap().lines().any(is_heading));
            assert!(found, "{}: {link}", page.display());
        }
    }
}

#[test]
fn every_file_on_the_path_of_an_update_exists() {
    let page = fs::read_to_string(format!("{ROOT}/docs/architecture.md")).unwrap();
    let files: Vec<_> = page.split('`').filter(|word| word.ends_with(".rs")).collect();
    assert!(files.len() > 20);
    for file in files {
        assert!(Path::new(ROOT).join(file).is_file(), "{file}");
    }
}
