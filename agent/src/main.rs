//! The host's end of the tunnel. It follows the gateway into a store of its own, and serves Felix from that.

#![forbid(unsafe_code)]

mod felix;
mod felix_env;
mod gateway;
mod keys;
mod metrics;
mod relay;
mod run;
mod settings;
mod state;

use settings::{Cli, Command};

fn main() -> std::process::ExitCode {
    serval_cli::run(|cli: Cli| match cli.command {
        Command::Run(settings) => run::run(settings),
    })
}
