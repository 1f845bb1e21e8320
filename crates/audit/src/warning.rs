//! Why real firewalls may not be as an answer says.

use std::fmt;

use serde::Serialize;
use serval_traffic::{amount, name_list, paragraphs};

/// Names, or runs of names, in one warning. The JSON has all of them.
const MAX_NAMED: usize = 6;
/// Hosts word their own troubles, so there can be as many warnings as hosts.
const MAX_SHOWN: usize = 20;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct HostWarning {
    /// What is so of each of the hosts, such as `is not connected`. With no hosts, it is about the whole answer.
    pub text: String,
    pub hosts: Vec<String>,
}

impl HostWarning {
    /// One that is about no host in particular.
    pub fn of_answer(text: &str) -> Self {
        Self { text: text.to_owned(), hosts: Vec::new() }
    }

    /// The lines for a terminal.
    pub fn paragraphs(warnings: &[Self]) -> String {
        let mut sentences = Vec::from_iter(warnings.iter().take(MAX_SHOWN).map(|it| format!("Warning: {it}.")));
        sentences.extend((warnings.len() > MAX_SHOWN).then(|| "--json has further warnings.".to_owned()));
        paragraphs(&sentences)
    }
}

impl fmt::Display for HostWarning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts[..] {
            [] => {}
            [host] => write!(f, "{host} ")?,
            hosts => {
                let names = name_list(hosts.iter().map(String::as_str), MAX_NAMED);
                write!(f, "each of {} hosts ({names}) ", amount(hosts.len() as u64))?;
            }
        }
        f.write_str(&self.text)
    }
}
