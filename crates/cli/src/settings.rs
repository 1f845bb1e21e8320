//! Flags and `SERVAL_*` variables, with errors that name both spellings.

use std::time::Duration;

use clap::{Command, error::ErrorKind};

/// Parses the process's settings. Help and version requests exit here.
pub fn parse<S: clap::Parser>() -> Result<S, String> {
    reject_typos(&S::command())?;
    let command = ignore_empty_variables(S::command());
    let error = match command.try_get_matches().and_then(|m| S::from_arg_matches(&m)) {
        Ok(settings) => return Ok(settings),
        Err(error) => error,
    };
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    let text = error.render().to_string();
    let cause = text.split("\nUsage:").next().unwrap_or(&text);
    let cause = cause.split("\nFor more information").next().unwrap_or(cause);
    // Two subcommands can have a flag of one name, each with a variable of its own.
    let root = S::command();
    let given =
        std::env::args_os().skip(1).fold(&root, |command, word| command.find_subcommand(word).unwrap_or(command));
    Err(name_variables(cause.trim_start_matches("error: "), [given, &root]))
}

/// A variable that is nearly one of ours is a typo. Others may be meant for another program or a later version.
fn reject_typos(command: &Command) -> Result<(), String> {
    const PREFIX: &str = "SERVAL_";
    let known = variables(command);
    for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        if !name.starts_with(PREFIX) || known.contains(&name.as_str()) {
            continue;
        }
        // One slip in a short name, two in a long one.
        let slips = |ours: &str| (ours.len().saturating_sub(PREFIX.len()) / 6).min(2);
        if let Some(ours) = known.iter().find(|ours| strsim::damerau_levenshtein(ours, &name) <= slips(ours)) {
            return Err(format!("{name} is not a setting; did you mean {ours}?"));
        }
    }
    Ok(())
}

fn variables(command: &Command) -> Vec<&str> {
    let own = command.get_arguments().filter_map(|arg| arg.get_env()?.to_str());
    own.chain(command.get_subcommands().flat_map(variables)).collect()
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
fn name_variables(cause: &str, commands: [&Command; 2]) -> String {
    let mut variables: Vec<&str> = cause
        .split(|c: char| !(c.is_ascii_alphanumeric() || c == '-'))
        .filter_map(|word| commands.iter().find_map(|command| variable_of(word.strip_prefix("--")?, command)))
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

/// Parses a setting such as `500ms`, `10s` or `5m`, from a millisecond to a day.
pub fn duration(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let sane = (Duration::from_millis(1)..=Duration::from_secs(86_400)).contains(&duration);
    if sane { Ok(duration) } else { Err("it must be between 1ms and 24h".to_owned()) }
}
