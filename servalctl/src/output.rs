//! What the commands' reports have in common.

use std::{
    fmt::{self, Display},
    io::{ErrorKind, Write},
};

use anyhow::{Context, Error, Result};
use serde::Serialize;
use serde_json::Value;
use serval_cli::printable;
use serval_fleet::{
    endpoint_edits::{is_automatic, is_setting},
    endpoints::EndpointConfig,
};

use crate::table;

/// Writes to standard output. A reader that has left is no fault.
pub fn print(text: &str) -> Result<()> {
    print_while_read(text).map(drop)
}

/// As [`print`], and returns whether the reader is still there.
pub fn print_while_read(text: &str) -> Result<bool> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).context("cannot write to standard output"),
    }
}

#[derive(Debug, Clone, Copy, clap::Args)]
pub struct OutputFormat {
    /// Print JSON.
    // Not SERVAL_JSON, which a script may export for `hosts` and `status` while it pipes a join string from `enroll`.
    #[arg(long, env = "SERVAL_REPORT_JSON")]
    pub json: bool,
}

impl OutputFormat {
    /// Prints a line for people, unless JSON is wanted.
    pub fn say(self, line: &str) -> Result<()> {
        if self.json { Ok(()) } else { print(&format!("{}\n", printable(line))) }
    }

    /// Prints `result` if JSON is wanted, and else `text`.
    pub fn show(self, result: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        print(&if self.json { table::json(&serde_json::json!(result)) } else { text() })
    }

    /// Prints `result` if JSON is wanted, with the error of `outcome`, and returns that.
    pub fn conclude(self, mut result: Value, outcome: Result<()>) -> Result<()> {
        if self.json {
            result["error"] = outcome.as_ref().err().map(|error| format!("{error:#}")).into();
            print(&table::json(&result))?;
        }
        outcome
    }
}

/// Fails with the first of `failures`, and prints the others.
pub fn first_failure(failures: Vec<Error>) -> Result<()> {
    for further in failures.iter().skip(1) {
        eprintln!("{further:#}");
    }
    failures.into_iter().next().map_or(Ok(()), Err)
}

/// The items with commas between them, or `none`.
pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    let items = Vec::from_iter(items.into_iter().map(|item| item.to_string()));
    if items.is_empty() { "none".to_owned() } else { items.join(", ") }
}

/// The first `most` items with commas between them, and how many more there are.
pub fn first_of(items: &[&str], most: usize) -> String {
    match items.split_at_checked(most) {
        Some((first, more @ [_, ..])) => format!("{} and {} more", first.join(", "), more.len()),
        _ => items.join(", "),
    }
}

/// One field in which a stored object is not as a command gives it.
#[derive(Debug, PartialEq, Serialize)]
pub struct FieldChange {
    field: &'static str,
    stored: String,
    given: String,
}

impl FieldChange {
    /// Both have the same fields, in the same order.
    pub fn between<const N: usize>(
        stored: [(&'static str, String); N],
        given: [(&'static str, String); N],
    ) -> Vec<Self> {
        let all = stored.into_iter().zip(given).map(|((field, stored), (_, given))| Self { field, stored, given });
        all.filter(|difference| difference.stored != difference.given).collect()
    }

    pub fn between_endpoints(stored: &EndpointConfig, wanted: &EndpointConfig) -> Vec<Self> {
        let fields = |endpoint: &EndpointConfig| {
            let labels = endpoint.labels.iter().filter(|(name, _)| !is_automatic(name) && !is_setting(name));
            [
                ("interface", list(&endpoint.interface)),
                ("addresses", list(endpoint.fixed_addresses())),
                ("floating", list(endpoint.floating_addresses())),
                ("labels", list(labels.map(|(name, value)| format!("{name}={value}")))),
                ("profiles", list(&endpoint.profiles)),
                ("forwarding", list(endpoint.forwarding())),
            ]
        };
        Self::between(fields(stored), fields(wanted))
    }
}

impl Display for FieldChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} -> {}", self.field, self.stored, self.given)
    }
}
