//! `servalctl test`, from the text of files to the report.

mod checking;
mod exactness;
mod reading;

use std::collections::BTreeMap;

use serde_json::Value;
use serval_audit::assertions::{Assertion, AssertionReport};
use serval_explain::{HostFacts, exact::ConnectionSpace};
use serval_objects::ObjectFiles;

const FLEET: &str = include_str!("fleet.yaml");
const HEAD: &str = "apiVersion: serval/v1\nkind: PolicyTest\nassertions:\n";

/// One assertion, which is on line 4 and has these fields besides its name.
fn assertion(fields: &str) -> String {
    format!("{HEAD}  - {{name: it, {fields}}}\n")
}

/// `more` has further objects, and `facts` are by host.
fn run_in(space: &ConnectionSpace, text: &str, more: &str, facts: Value) -> Result<AssertionReport, String> {
    let tests = ObjectFiles::parse("db.assert", text).map_err(|errors| errors.to_string())?;
    let assertions = Assertion::read_all(tests.tests()).map_err(|errors| errors.to_string())?;
    let overlay = ObjectFiles::parse("fleet.yaml", &format!("{FLEET}---\n{more}")).unwrap().alone().unwrap();
    let facts: Option<BTreeMap<String, HostFacts>> = serde_json::from_value(facts).unwrap();
    AssertionReport::of(space, &assertions, &overlay, &facts.unwrap_or_default(), None).map_err(|it| it.to_string())
}

fn run(text: &str) -> Result<AssertionReport, String> {
    run_in(&ConnectionSpace::default(), text, "", Value::Null)
}

#[track_caller]
fn assert_has(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "{wanted:?} is not in:\n{text}");
}
