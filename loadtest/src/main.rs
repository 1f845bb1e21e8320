use std::io::Write;

use clap::{Parser, Subcommand};
use serval_loadtest::fanout;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs a fleet of hosts against a real gateway process, all on loopback, and reports what they cost.
#[derive(Debug, Parser)]
#[command(name = "serval-loadtest", version, propagate_version = true)]
struct Cli {
    #[command(subcommand)]
    scenario: Scenario,

    /// Print the report as JSON.
    #[arg(long, global = true, env = "SERVAL_LOADTEST_JSON")]
    json: bool,
}

#[derive(Debug, Subcommand)]
enum Scenario {
    /// Hosts join, rest and get updates. Every host's content is then checked.
    Fanout(fanout::Settings),
}

fn main() -> std::process::ExitCode {
    serval_cli::run(|Cli { scenario: Scenario::Fanout(settings), json }| {
        let report = fanout::run(&settings)?;
        let text = if json { serde_json::to_string_pretty(&report)? } else { report.to_string() };
        writeln!(std::io::stdout(), "{text}")?;
        report.verdict()
    })
}
