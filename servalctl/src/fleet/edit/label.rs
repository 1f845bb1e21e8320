//! `servalctl label`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serval_fleet::{
    account,
    endpoint_edits::{is_automatic, is_setting},
    endpoints::EndpointConfig,
};
use serval_k8s::api::Api;

use super::{flags::EditFlags, plan::HostEdits};
use crate::fleet::list;

#[derive(Debug, clap::Args)]
pub struct LabelCommand {
    /// The hosts' names, unless there is a selector, and the changes. KEY=VALUE sets a label, and KEY- removes one.
    #[arg(required = true, value_name = "HOST|KEY=VALUE|KEY-", value_parser = word)]
    words: Vec<LabelArgument>,

    #[command(flatten)]
    editing: EditFlags,
}

#[derive(Debug, Clone, PartialEq)]
enum LabelArgument {
    Host(String),
    /// With no value, the label is removed.
    Change {
        key: String,
        value: Option<String>,
    },
}

/// A host's name has no `=`, and does not end in `-`.
fn word(text: &str) -> Result<LabelArgument, String> {
    let (key, value) = match text.strip_suffix('-') {
        _ if text.contains('=') => list::label(text).map(|(key, value)| (key, Some(value)))?,
        Some(key) => (list::label(&format!("{key}=")).map_err(|_| format!("{key:?} is no label's key"))?.0, None),
        None => return account::host_name(text).map(LabelArgument::Host),
    };
    if is_setting(&key) {
        return Err(format!("the label {key} is changed by `close`, `open` and `enroll`"));
    }
    if is_automatic(&key) {
        return Err(format!("the label {key} belongs to Serval or Calico"));
    }
    Ok(LabelArgument::Change { key, value })
}

impl LabelCommand {
    pub async fn run(&self) -> Result<()> {
        self.editing.run(None, async |api| self.plan(api).await).await
    }

    async fn plan(&self, api: &Api) -> Result<Vec<HostEdits>> {
        let mut names = Vec::new();
        let mut changes = BTreeMap::new();
        for word in &self.words {
            match word {
                LabelArgument::Host(name) => names.push(name.clone()),
                LabelArgument::Change { key, value } => {
                    let earlier = changes.insert(key.as_str(), value);
                    ensure!(earlier.is_none_or(|earlier| earlier == value), "the label {key} is changed in two ways");
                }
            }
        }
        ensure!(!changes.is_empty(), "give a label to set, as KEY=VALUE, or one to remove, as KEY-");
        let relabel = |endpoint: &mut EndpointConfig| {
            for (&key, &value) in &changes {
                match value {
                    Some(value) => endpoint.labels.insert(key.to_owned(), value.clone()),
                    None => endpoint.labels.remove(key),
                };
            }
        };
        let hosts = self.editing.find(api, &names, &Vec::from_iter(changes.keys().copied())).await?;
        Ok(hosts.into_iter().map(|(host, stored)| HostEdits::new(host, stored, relabel)).collect())
    }
}

#[test]
fn a_word_is_a_host_or_a_change_of_a_label_that_is_the_users() {
    let change =
        |key: &str, value: Option<&str>| Ok(LabelArgument::Change { key: key.into(), value: value.map(Into::into) });
    assert_eq!(word("DB-1"), Ok(LabelArgument::Host("db-1".into())));
    assert_eq!(word("example.com/role=db"), change("example.com/role", Some("db")));
    assert_eq!(word("role="), change("role", Some("")));
    assert_eq!(word("role-"), change("role", None));
    for (text, error) in [
        ("role=db-", "is not a label"),
        ("a b-", "is no label's key"),
        ("a/b", "is not a host name"),
        ("serval/forwarding=open", "is changed by `close`"),
        ("floating.serval/192.0.2.9-", "is changed by `close`"),
        ("hostendpoint.projectcalico.org/type-", "belongs to Serval"),
    ] {
        assert!(word(text).unwrap_err().contains(error), "{text}");
    }
}
