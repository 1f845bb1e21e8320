//! Flags and `SERVAL_*` variables, with errors that name both spellings.

use clap::{Command, error::ErrorKind};

/// Parses the process's settings. Help and version requests exit here.
pub(crate) fn parse<S: clap::Parser>() -> Result<S, String> {
    let command = ignore_empty_variables(S::command());
    let error = match command.clone().try_get_matches().and_then(|m| S::from_arg_matches(&m)) {
        Ok(settings) => return Ok(settings),
        Err(error) => error,
    };
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    let text = error.render().to_string();
    let cause = text.split("\nUsage:").next().unwrap_or(&text);
    let cause = cause.split("\nFor more information").next().unwrap_or(cause);
    Err(name_variables(cause.trim_start_matches("error: "), &command))
}

/// Templates often render an unset value as an empty variable.
fn ignore_empty_variables(command: Command) -> Command {
    command
        .mut_args(|arg| match arg.get_env().and_then(std::env::var_os) {
            Some(value) if value.is_empty() => arg.env(None),
            _ => arg,
        })
        .mut_subcommands(ignore_empty_variables)
}

/// Adds the variable of each flag that `cause` mentions: in a pod, that is what the user set.
fn name_variables(cause: &str, command: &Command) -> String {
    let mut variables: Vec<&str> = cause
        .split(|c: char| !(c.is_ascii_alphanumeric() || c == '-'))
        .filter_map(|word| variable_of(word.strip_prefix("--")?, command))
        .collect();
    variables.dedup();
    if variables.is_empty() { cause.to_owned() } else { format!("{cause} ({})", variables.join(", ")) }
}

fn variable_of<'c>(flag: &str, command: &'c Command) -> Option<&'c str> {
    command
        .get_arguments()
        .find(|arg| arg.get_long() == Some(flag))
        .and_then(|arg| arg.get_env()?.to_str())
        .or_else(|| command.get_subcommands().find_map(|sub| variable_of(flag, sub)))
}
