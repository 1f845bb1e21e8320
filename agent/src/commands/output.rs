//! What a command prints: lines for people, or with `--json` one object at its end.

use std::io::Write;

use anyhow::Result;
use serde_json::{Value, json};

pub struct Output {
    /// `None` unless JSON is wanted.
    json: Option<Value>,
}

impl Output {
    /// Runs a command. As JSON, its lines become `messages`, and its failure `error`.
    pub async fn of(as_json: bool, command: impl AsyncFnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let mut out = Self { json: as_json.then(|| json!({"messages": []})) };
        let outcome = command(&mut out).await;
        out.record("error", outcome.as_ref().err().map(|error| format!("{error:#}")));
        if let Some(json) = out.json {
            print(&format!("{json:#}"));
        }
        outcome
    }

    pub fn say(&mut self, line: &str) {
        self.list("messages", line.trim().into(), line);
    }

    /// Sets a field of the JSON.
    pub fn record(&mut self, field: &str, value: impl Into<Value>) {
        if let Some(json) = &mut self.json {
            json[field] = value.into();
        }
    }

    /// Adds `item` to a list in the JSON, or else prints `line`.
    pub fn list(&mut self, list: &str, item: Value, line: &str) {
        match self.json.as_mut().map(|json| &mut json[list]) {
            Some(Value::Array(items)) => items.push(item),
            Some(absent) => *absent = json!([item]),
            None => print(line),
        }
    }
}

/// A reader that has left changes neither the work nor the exit code.
pub fn print(line: &str) {
    print_while_read(&format!("{line}\n"));
}

/// Returns whether the reader is still there.
pub fn print_while_read(text: &str) -> bool {
    std::io::stdout().write_all(text.as_bytes()).is_ok()
}
