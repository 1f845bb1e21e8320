//! The host's end of the tunnel. It follows the gateway into a store of its own, and serves Felix from that.
//!
//! A module imports only those before it in this list: `settings`, `files`, `machine`, `cluster`, `store`, `config`,
//! `enforcement`, `netfilter`, `status`, `daemon` and `commands`.

#![forbid(unsafe_code)]

mod cluster;
mod commands;
mod config;
mod daemon;
mod enforcement;
mod files;
mod machine;
mod netfilter;
mod settings;
mod status;
mod store;

use settings::AgentCli;

fn main() -> std::process::ExitCode {
    daemon::side_settings::drop_if_bad();
    serval_cli::run(|cli: AgentCli| serval_cli::block_on(commands::run(cli.command)))
}
