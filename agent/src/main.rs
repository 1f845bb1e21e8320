//! The host's end of the tunnel. It follows the gateway into a store of its own, and serves Felix from that.

#![forbid(unsafe_code)]

mod allowance;
mod api;
mod calico;
mod certificate;
mod directions;
mod doctor;
mod explain;
mod failsafes;
mod felix;
mod firewall;
mod gateway;
mod health;
mod join;
mod keys;
mod leave;
mod machine;
mod metrics;
mod netfilter;
mod output;
mod policy;
mod profile;
mod relay;
mod rotation;
mod run;
mod settings;
mod side_settings;
mod state;
mod status;
mod systemd;
mod upkeep;

use anyhow::Result;
use clap::CommandFactory;
use output::{reported, say};
use settings::{Cli, Command};

fn main() -> std::process::ExitCode {
    side_settings::drop_if_bad();
    serval_cli::run(|cli: Cli| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(dispatch(cli.command));
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        outcome
    })
}

async fn dispatch(command: Command) -> Result<()> {
    match command {
        Command::Join(settings) => reported(settings.on.json, join::run(settings)).await,
        Command::Run(settings) => run::run(settings).await,
        Command::Status(settings) => status::run(settings).await,
        Command::Doctor(on) => reported(on.json, doctor::run(on.host)).await,
        Command::Explain(settings) => explain::run(settings).await,
        Command::Failsafes(on) => reported(on.json, upkeep::command::run(on.host)).await,
        Command::Leave(on) => reported(on.json, leave::run(on.host)).await,
        Command::Felix(settings) => felix::program::run(settings),
        Command::Netfilter(settings) => netfilter::serve(settings).await,
        Command::KeepDataplane(settings) => firewall::keep_dataplane(settings).await,
        Command::AwaitRules(settings) => firewall::await_rules(settings).await,
        Command::Rotate(on) => reported(on.json, rotation::run(on.host)).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "serval-agent", &mut script);
            say(String::from_utf8_lossy(&script).trim_end());
            Ok(())
        }
    }
}
