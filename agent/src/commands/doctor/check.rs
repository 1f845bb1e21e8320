//! The outcome of one check, and how it is printed.

use anyhow::{Error, Result, anyhow};
use serde_json::json;
use serval_cli::printable;

use crate::commands::output::Output;

/// What is wrong, and what to do about it.
pub struct FailedCheck {
    cause: Error,
    remedy: String,
}

pub type CheckResult<T = String> = Result<T, FailedCheck>;

pub trait OrRemedy<T> {
    fn or_remedy(self, remedy: impl Into<String>) -> CheckResult<T>;
}

impl<T> OrRemedy<T> for Result<T> {
    fn or_remedy(self, remedy: impl Into<String>) -> CheckResult<T> {
        self.map_err(|cause| FailedCheck { cause, remedy: remedy.into() })
    }
}

pub fn fault<T>(cause: impl Into<String>, remedy: impl Into<String>) -> CheckResult<T> {
    Err(anyhow!(cause.into())).or_remedy(remedy)
}

pub struct Checklist<'o>(pub &'o mut Output);

impl Checklist<'_> {
    pub fn line(&mut self, result: &str, name: &str, text: &str) {
        let check = json!({"name": name, "result": result.to_lowercase(), "detail": printable(text)});
        self.0.list("checks", check, &format!("{result:6}{name:14}{}", printable(text)));
    }

    /// Prints a check that gives the next ones something to go on.
    pub fn take<T>(&mut self, name: &str, check: CheckResult<(T, String)>) -> Result<T> {
        match check {
            Ok((value, finding)) => {
                self.line("ok", name, &finding);
                Ok(value)
            }
            Err(FailedCheck { cause, remedy }) => {
                self.line("FAIL", name, format!("{cause:#}").trim_end());
                self.0.record("remedy", printable(&remedy));
                self.0.say(&format!("\n{}", printable(&remedy)));
                Err(anyhow!("the {name} check failed"))
            }
        }
    }

    pub fn report(&mut self, name: &str, check: CheckResult) -> Result<()> {
        self.take(name, check.map(|finding| ((), finding)))
    }
}
