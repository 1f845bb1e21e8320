//! What a command prints: lines for people, or with `--json` one object at its end.

use std::{
    io::Write,
    sync::{Mutex, MutexGuard, PoisonError},
};

use anyhow::Result;
use serde_json::{Value, json};

/// `None` unless JSON is wanted.
static REPORT: Mutex<Option<Value>> = Mutex::new(None);

fn report() -> MutexGuard<'static, Option<Value>> {
    REPORT.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs a command. As JSON, its lines become `messages`, and its failure `error`.
pub async fn reported(as_json: bool, command: impl Future<Output = Result<()>>) -> Result<()> {
    *report() = as_json.then(|| json!({"messages": []}));
    let outcome = command.await;
    let finished = report().take();
    if let Some(mut finished) = finished {
        finished["error"] = outcome.as_ref().err().map(|error| format!("{error:#}")).into();
        say(&format!("{finished:#}"));
    }
    outcome
}

/// Prints a line. A reader that has left changes neither the work nor the exit code.
pub fn say(line: &str) {
    if !append("messages", line.trim().into()) {
        let _ = std::io::stdout().write_all(format!("{line}\n").as_bytes());
    }
}

/// Sets a field of the JSON.
pub fn record(field: &str, value: impl Into<Value>) {
    if let Some(report) = &mut *report() {
        report[field] = value.into();
    }
}

/// Adds an item to a list in the JSON. Returns whether JSON is wanted.
pub fn append(list: &str, item: Value) -> bool {
    let Some(report) = &mut *report() else { return false };
    match &mut report[list] {
        Value::Array(items) => items.push(item),
        absent => *absent = json!([item]),
    }
    true
}
