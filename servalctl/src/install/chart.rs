//! `servalctl chart`: the install as a Helm chart.
//!
//! The template is worked out from what `manifests` prints. With every option on, that is all that the chart can hold.
//! Whatever is missing with one option off goes under that option's condition.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use clap::Parser;
use serde_json::{Value, json};
use serval_plan::names;

use super::Install;
use crate::output::OutputFormat;

/// A flag of `manifests`, a value for it that occurs nowhere else, and what the template has in its place.
const VALUES: [(&str, &str, &str); 5] = [
    ("--image", "the-image", "required \"image is required\" .Values.image"),
    ("--typha-namespace", "the-typha-namespace", ".Values.typhaNamespace"),
    ("--operator-namespace", "the-operator-namespace", ".Values.operatorNamespace"),
    ("--cluster-domain", "the-domain", ".Values.clusterDomain"),
    ("--image-pull-secrets", PULL_SECRET, "join \",\" .Values.imagePullSecrets"),
];
const PULL_SECRET: &str = "the-pull-secret";
const SWITCHES: [&str; 2] = ["--host-groups", "--impersonate-anyone"];

/// A condition, the flag to leave out to make it false, and the one to add.
const OPTIONS: [(&str, &str, Option<&str>); 6] = [
    (".Values.controller", "", Some("--no-controller")),
    (".Values.hostGroups", "--host-groups", None),
    (".Values.impersonateAnyone", "--impersonate-anyone", None),
    ("ne .Values.typhaNamespace \"kube-system\"", "--operator-namespace", None),
    (".Values.clusterDomain", "--cluster-domain", None),
    (".Values.imagePullSecrets", "--image-pull-secrets", None),
];

const VALUES_FILE: &str = include_str!("chart/values.yaml");
const NOTES: &str = include_str!("chart/NOTES.txt");

#[derive(Debug, clap::Args)]
pub struct Chart {
    /// The chart's folder. It is made if need be.
    folder: PathBuf,

    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    install: Install,
}

impl Chart {
    pub fn write(&self) -> Result<()> {
        let version = env!("CARGO_PKG_VERSION");
        let chart = json!({
            "apiVersion": "v2",
            "name": "serval",
            "description": "The entrypoint for hosts outside the cluster that run Calico's Felix",
            "version": version,
            "appVersion": version,
            "kubeVersion": ">=1.31.0-0",
        });
        let files = [
            ("Chart.yaml", crate::yaml::print(&[chart])?),
            ("values.yaml", VALUES_FILE.replace("@VERSION@", version)),
            ("values.schema.json", format!("{:#}\n", schema()?)),
            ("templates/NOTES.txt", NOTES.to_owned()),
            ("templates/install.yaml", template()?),
        ];
        let failure = || format!("cannot write the chart into {}", self.folder.display());
        fs::create_dir_all(self.folder.join("templates")).with_context(failure)?;
        for (name, content) in &files {
            fs::write(self.folder.join(name), content).with_context(failure)?;
        }
        self.format.conclude(json!({"files": files.map(|(name, _)| name)}), Ok(()))
    }
}

/// It makes Helm refuse a value that is mistyped.
fn schema() -> Result<Value> {
    let defaults = crate::yaml::parse(VALUES_FILE)?.pop().unwrap_or_default();
    let mut properties = json!({"global": {"type": "object"}});
    for (name, default) in defaults.as_object().into_iter().flatten() {
        properties[name] = match default {
            Value::Bool(_) => json!({"type": "boolean"}),
            Value::Array(_) => json!({"type": "array", "items": {"type": "string"}}),
            _ => json!({"type": "string"}),
        };
    }
    properties.sort_all_objects();
    Ok(json!({"additionalProperties": false, "properties": properties, "type": "object"}))
}

/// The install with every option on, but for the flags `without` and `with`.
fn install(without: &str, with: Option<&str>) -> Result<Vec<Value>> {
    let values = VALUES.iter().filter(|(flag, ..)| *flag != without).map(|(flag, value, _)| format!("{flag}={value}"));
    let switches = SWITCHES.into_iter().filter(|flag| *flag != without).chain(with).map(str::to_owned);
    let arguments = std::iter::once(String::new()).chain(values).chain(switches);
    // This shell's variables have no say in the chart.
    let command = <Flags as clap::CommandFactory>::command().mut_args(|argument| argument.env(None));
    let mut install =
        <Flags as clap::FromArgMatches>::from_arg_matches(&command.try_get_matches_from(arguments)?)?.install;
    if without == "--operator-namespace" {
        install.site.drop_operator();
    }
    Ok(install.objects().into_iter().map(kept_if_precious).collect())
}

/// Helm leaves these behind when it uninstalls. The CA and the hosts' identities lie in the namespaces.
fn kept_if_precious(mut object: Value) -> Value {
    let is_shared_identity = object["metadata"]["name"] == names::HOST_IDENTITY;
    let is_precious = match object["kind"].as_str() {
        Some("Namespace" | "CustomResourceDefinition") => true,
        Some("ServiceAccount" | "Secret") => is_shared_identity,
        // Helm would make these after the rights that they bound, while groups' strings from before still work.
        Some("ValidatingAdmissionPolicy" | "ValidatingAdmissionPolicyBinding") => {
            object["metadata"]["name"] == super::groups::CLAIMS
        }
        _ => false,
    };
    if is_precious {
        object["metadata"]["annotations"]["helm.sh/resource-policy"] = "keep".into();
    }
    object.sort_all_objects();
    object
}

/// The value at one place of the install, with each option off in turn. An option that leaves no such place is absent.
type Variants<'v> = Vec<(&'static str, &'v Value)>;

fn template() -> Result<String> {
    let whole = install("", None)?;
    let others = OPTIONS.iter().map(|(condition, without, with)| Ok((*condition, install(without, *with)?.into())));
    let others: Vec<(&str, Value)> = others.collect::<Result<_>>()?;
    let variants = Variants::from_iter(others.iter().map(|(condition, objects)| (*condition, objects)));
    let mut out = "{{- /* Generated by `servalctl chart`. */}}\n".to_owned();
    for object in &whole {
        let (mut conditions, variants) = narrow(&variants, |objects| counterpart(objects, object));
        // Helm needs the release's own namespace to exist, and will not take it over.
        let is_not_home = format!("ne .Release.Namespace {}", object["metadata"]["name"]);
        conditions.extend((object["kind"] == "Namespace").then_some(&*is_not_home));
        conditionally(&mut out, &conditions, |out| {
            *out += "---\n";
            block(out, object, &variants, 0);
        });
    }
    Ok(out)
}

/// Goes one level down. Returns the conditions without which there is nothing there, and the variants that are left.
fn narrow<'v>(
    variants: &Variants<'v>,
    child: impl Fn(&'v Value) -> Option<&'v Value>,
) -> (Vec<&'static str>, Variants<'v>) {
    let needed = variants.iter().filter(|(_, value)| child(value).is_none()).map(|(condition, _)| *condition);
    (needed.collect(), variants.iter().filter_map(|(condition, value)| Some((*condition, child(value)?))).collect())
}

/// The item of `list` that is `item`, or has its name.
fn counterpart<'v>(list: &'v Value, item: &Value) -> Option<&'v Value> {
    let identity =
        |item: &Value| ["/kind", "/name", "/metadata/name", "/metadata/namespace"].map(|at| item.pointer(at).cloned());
    let has_name = identity(item).iter().any(Option::is_some);
    list.as_array()?.iter().find(|other| *other == item || has_name && identity(other) == identity(item))
}

fn conditionally(out: &mut String, conditions: &[&str], write: impl FnOnce(&mut String)) {
    out.extend(conditions.iter().map(|condition| format!("{{{{- if {condition} }}}}\n")));
    write(out);
    *out += &"{{- end }}\n".repeat(conditions.len());
}

/// Writes a map or a list that is not empty.
fn block(out: &mut String, value: &Value, variants: &Variants<'_>, depth: usize) {
    let indent = "  ".repeat(depth);
    if *value == json!([{"name": PULL_SECRET}]) {
        *out +=
            &format!("{{{{- range .Values.imagePullSecrets }}}}\n{indent}- name: {{{{ quote . }}}}\n{{{{- end }}}}\n");
        return;
    }
    let fields = value.as_object().into_iter().flatten();
    let fields = fields.map(|(name, field)| (format!("{name}:"), field, narrow(variants, |other| other.get(name))));
    let items = value.as_array().into_iter().flatten();
    let items = items.map(|item| ("-".to_owned(), item, narrow(variants, |other| counterpart(other, item))));
    for (lead, child, (conditions, variants)) in fields.chain(items) {
        conditionally(out, &conditions, |out| {
            let stands_for = VALUES.iter().find(|(_, value, _)| child == value);
            let is_flat = |value: &Value| !value.is_object() && !value.is_array();
            let is_line = match child {
                Value::Object(fields) => fields.is_empty(),
                Value::Array(items) => items.iter().all(is_flat),
                _ => true,
            };
            match stands_for {
                Some((.., expression)) => *out += &format!("{indent}{lead} {{{{ {expression} | quote }}}}\n"),
                None if is_line => *out += &format!("{indent}{lead} {child}\n"),
                None => {
                    *out += &format!("{indent}{lead}\n");
                    block(out, child, &variants, depth + 1);
                }
            }
        });
    }
}
