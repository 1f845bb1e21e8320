//! How Serval's programs start: settings, logging and one-line failures.

#![forbid(unsafe_code)]

mod logging;
mod manual;
mod settings;

use std::process::ExitCode;

pub use logging::Logging;
pub use settings::duration;

/// Parses the settings and runs `main`. Any failure is one line on standard error.
///
/// The exit code is 2 for a setting that does not parse and 1 for any other failure.
pub fn run<S: clap::Parser>(main: impl FnOnce(S) -> anyhow::Result<()>) -> ExitCode {
    let program = S::command().get_name().to_owned();
    if std::env::args_os().skip(1).eq([manual::FLAG]) {
        print!("{}", manual::markdown(&S::command(), &program));
        return ExitCode::SUCCESS;
    }
    let (message, code) = match settings::parse::<S>().map(main) {
        Ok(Ok(())) => return ExitCode::SUCCESS,
        Ok(Err(error)) => (format!("{error:#}"), 1),
        Err(message) => (message, 2),
    };
    let line = message.split_whitespace().collect::<Vec<_>>().join(" ");
    eprintln!("{program}: {line}");
    ExitCode::from(code)
}
