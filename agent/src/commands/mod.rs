//! The commands. Each does its work and exits, except the two that start a service.

mod dataplane;
mod doctor;
mod explain;
mod failsafes;
mod join;
mod leave;
mod output;
mod rotate;
mod start_felix;
mod status;

use anyhow::Result;
use clap::CommandFactory;

use self::output::Output;
use crate::settings::{AgentCli, AgentCommand};

pub async fn run(command: AgentCommand) -> Result<()> {
    match command {
        AgentCommand::Run(settings) => crate::daemon::run(settings).await,
        AgentCommand::Netfilter(settings) => crate::netfilter::serve(settings).await,
        AgentCommand::Join(settings) => Output::of(settings.on.json, async |out| join::run(settings, out).await).await,
        AgentCommand::Doctor(on) => Output::of(on.json, async |out| doctor::run(on.host, out).await).await,
        AgentCommand::Failsafes(on) => Output::of(on.json, async |out| failsafes::run(on.host, out).await).await,
        AgentCommand::Leave(on) => Output::of(on.json, async |out| leave::run(on.host, out).await).await,
        AgentCommand::Rotate(on) => Output::of(on.json, async |out| rotate::run(on.host, out).await).await,
        AgentCommand::Status(settings) => status::run(settings).await,
        AgentCommand::Explain(settings) => explain::run(settings).await,
        AgentCommand::Felix(settings) => start_felix::run(settings),
        AgentCommand::KeepDataplane(settings) => dataplane::keep(settings).await,
        AgentCommand::AwaitRules(settings) => dataplane::await_rules(settings).await,
        AgentCommand::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut AgentCli::command(), "serval-agent", &mut script);
            output::print(String::from_utf8_lossy(&script).trim_end());
            Ok(())
        }
    }
}
