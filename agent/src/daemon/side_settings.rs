//! Keeps a mistake in a variable that Felix's policy does not depend on from leaving the host open at a boot.

use std::{env, os::unix::process::CommandExt, process::Command};

use clap::{
    Args,
    builder::{BoolishValueParser, TypedValueParser},
};
use serval_enrollment::DeniedConnections;

use crate::settings::{AgentCli, HostSettings};

/// Set for an agent that has started itself again without those variables. It holds what was wrong with them.
const PROBLEM: &str = "SERVAL_AGENT_DROPPED_SETTINGS";

pub fn problem() -> Option<String> {
    env::var(PROBLEM).ok()
}

/// Replaces this process, if it is `serval-agent run` or `serval-agent netfilter` and its settings do not parse.
pub fn drop_if_bad() {
    if env::args_os().nth(1).is_none_or(|command| command != "run" && command != "netfilter") || problem().is_some() {
        return;
    }
    let (Err(problem), Ok(program)) = (serval_cli::parse::<AgentCli>(), env::current_exe()) else { return };
    let host = HostSettings::augment_args(clap::Command::new("host"));
    let needed = Vec::from_iter(host.get_arguments().filter_map(clap::Arg::get_env));
    let mut again = Command::new(program);
    for (name, value) in env::vars_os() {
        let is_bad_switch = name == "SERVAL_FLOWS" && BoolishValueParser::new().parse_ref(&host, None, &value).is_err();
        if name == "SERVAL_DENIED_CONNECTIONS" && !value.is_empty() {
            // No mistake may end connections that were meant to go on.
            let meant = value.to_str().and_then(|text| text.parse().ok()).unwrap_or(DeniedConnections::Keep);
            again.env(name, meant.to_string());
        } else if is_bad_switch || name.as_encoded_bytes().starts_with(b"SERVAL_") && !needed.contains(&&*name) {
            again.env_remove(name);
        }
    }
    // If this fails, the mistake is reported as usual.
    let _ = again.args(env::args_os().skip(1)).env(PROBLEM, problem).exec();
}
