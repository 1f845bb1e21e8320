//! How Serval's programs start: settings, logging and one-line failures.

#![forbid(unsafe_code)]

mod logging;
mod manual;
mod runtime;
mod settings;
mod text;

use std::process::ExitCode;

pub use logging::Logging;
pub use runtime::{block_on, stop_signal};
pub use settings::{duration, parse};
pub use text::{printable, xml_text};

/// JSON for a terminal, in ASCII alone: JSON itself lets C1 controls and direction marks through.
pub fn ascii_json(value: &impl serde::Serialize) -> String {
    let json = serde_json::to_string_pretty(value).expect("the keys of its maps are text, so it is always JSON") + "\n";
    if json.bytes().all(|byte| byte < 0x7f) {
        return json;
    }
    let mut ascii = String::with_capacity(json.len());
    for unit in json.encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => ascii.push(byte.into()),
            _ => ascii += &format!("\\u{unit:04x}"),
        }
    }
    ascii
}

/// An answer that the exit code gives, where all has been said on standard output.
#[derive(Debug, thiserror::Error)]
#[error("the exit code is {0}")]
pub struct Exit(pub u8);

impl Exit {
    pub fn with(code: u8) -> anyhow::Result<()> {
        if code == 0 { Ok(()) } else { Err(Self(code).into()) }
    }
}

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
        Ok(Err(error)) => match error.downcast_ref() {
            Some(Exit(code)) => return ExitCode::from(*code),
            None => (format!("{error:#}"), 1),
        },
        Err(message) => (message, 2),
    };
    let line = message.split_whitespace().collect::<Vec<_>>().join(" ");
    eprintln!("{program}: {line}");
    ExitCode::from(code)
}
