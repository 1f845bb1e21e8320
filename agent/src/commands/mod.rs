//! The commands. Each does its work and exits, except the two that start a service.

mod break_glass;
mod doctor;
mod explain;
mod felix_rules;
mod felix_unit;
mod flows;
mod join;
mod leave;
mod output;
mod refresh;
mod status;

use anyhow::Result;
use clap::CommandFactory;

use self::output::Output;
use crate::settings::{AgentCli, AgentCommand};

pub async fn run(command: AgentCommand) -> Result<()> {
    match command {
        AgentCommand::Run(settings) => crate::daemon::run(settings).await,
        AgentCommand::Netfilter { host, logging } => {
            crate::netfilter::serve(host, logging, crate::daemon::side_settings::problem()).await
        }
        AgentCommand::Join(settings) => Output::of(settings.on.json, async |out| join::run(settings, out).await).await,
        AgentCommand::Doctor(on) => Output::of(on.json, async |out| doctor::run(on.host, out).await).await,
        AgentCommand::Failsafes(on) => Output::of(on.json, async |out| refresh::failsafes(on.host, out).await).await,
        AgentCommand::Leave(on) => Output::of(on.json, async |out| leave::run(on.host, out).await).await,
        AgentCommand::Rotate(on) => Output::of(on.json, async |out| refresh::rotate(on.host, out).await).await,
        AgentCommand::BreakGlass(settings) => {
            Output::of(settings.on.json, async |out| break_glass::run(&settings, out).await).await
        }
        AgentCommand::Status { json, host } => status::run(&host, json).await,
        AgentCommand::Explain { connection, on } => explain::run(connection, on).await,
        AgentCommand::Flows { args, on } => flows::run(args, on).await,
        AgentCommand::Felix { program } => felix_unit::start(program).await,
        AgentCommand::ShutOpenings => felix_rules::remove_openings().await,
        AgentCommand::KeepDataplane { dataplane_file } => felix_unit::keep_dataplane(&dataplane_file).await,
        AgentCommand::AwaitRules { rules_timeout } => felix_unit::await_rules(rules_timeout).await,
        AgentCommand::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut AgentCli::command(), "serval-agent", &mut script);
            output::print(String::from_utf8_lossy(&script).trim_end());
            Ok(())
        }
    }
}
