use std::io::Write;

use clap::Parser;
use serval_loadtest::scenarios::Scenario;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs a fleet of hosts against real gateway processes, checks what every host ends with, and reports the cost.
#[derive(Debug, Parser)]
#[command(name = "serval-loadtest", version, propagate_version = true)]
struct LoadtestCli {
    #[command(subcommand)]
    scenario: Scenario,

    /// Print the report as JSON.
    #[arg(long, global = true, env = "SERVAL_LOADTEST_JSON")]
    json: bool,
}

fn main() -> std::process::ExitCode {
    serval_cli::run(|LoadtestCli { scenario, json }| {
        let figures = scenario.run()?;
        let text = if json { format!("{:#}", figures.to_json()) } else { figures.to_string() };
        writeln!(std::io::stdout(), "{text}")?;
        figures.verdict()
    })
}
