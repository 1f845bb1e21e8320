//! A program's settings as Markdown, for `docs/reference/settings.md`.

use clap::{Arg, Command};

/// It is the only argument, and no help text lists it.
pub(crate) const FLAG: &str = "--help-markdown";

pub(crate) fn markdown(command: &Command, name: &str) -> String {
    let rows: String = command.get_arguments().filter(|arg| !arg.is_hide_set()).map(row).collect();
    let mut text = String::new();
    if !rows.is_empty() {
        let about = command.get_about().map(ToString::to_string).unwrap_or_default();
        text = format!(
            "\n## {name}\n\n{}.\n\n| Flag | Variable | Default | |\n|---|---|---|---|\n{rows}",
            about.trim_end_matches('.')
        );
    }
    text.extend(command.get_subcommands().map(|sub| markdown(sub, &format!("{name} {}", sub.get_name()))));
    text
}

fn row(arg: &Arg) -> String {
    let code = |text: String| if text.is_empty() { text } else { format!("`{text}`") };
    let flag = arg.get_long().map_or_else(|| arg.get_id().as_str().to_uppercase(), |long| format!("--{long}"));
    let variable = arg.get_env().unwrap_or_default().display().to_string();
    let defaults = Vec::from_iter(arg.get_default_values().iter().map(|value| value.display().to_string())).join(",");
    let default = if arg.is_required_set() { "required".to_owned() } else { code(defaults).replace(',', "`, `") };
    let mut help = arg.get_help().map(ToString::to_string).unwrap_or_default();
    let choices = Vec::from_iter(
        arg.get_possible_values()
            .iter()
            .filter(|value| !value.is_hide_set())
            .map(|value| code(value.get_name().to_owned())),
    );
    if choices.len() > 2 || choices.first().is_some_and(|first| first != "`true`") {
        help = format!("{}: {}", help.trim_end_matches('.'), choices.join(", "));
    }
    format!("| {} | {} | {default} | {} |\n", code(flag), code(variable), help.replace('|', "\\|"))
}
