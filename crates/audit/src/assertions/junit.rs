//! The results as JUnit's XML, with a suite for each file.

use serval_cli::xml_text;

use super::report::{AssertionOutcome, AssertionReport, AssertionResult};

const PROLOGUE: &str = "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n";

/// For an attribute too.
fn escaped(text: &str) -> String {
    xml_text(text).replace('"', "&quot;")
}

fn counts(results: &[AssertionResult]) -> String {
    let count = |outcome| results.iter().filter(|result| result.outcome == outcome).count();
    let [failures, errors] = [AssertionOutcome::Failed, AssertionOutcome::Unknown].map(count);
    format!(r#"tests="{}" failures="{failures}" errors="{errors}""#, results.len())
}

fn case(result: &AssertionResult) -> String {
    let (name, file, line) = (escaped(&result.name), escaped(&result.place.file), result.place.line);
    let head = format!(r#"    <testcase name="{name}" classname="{file}" file="{file}" line="{line}""#);
    let element = match result.outcome {
        AssertionOutcome::Passed => return head + "/>\n",
        AssertionOutcome::Failed => "failure",
        // A case that is skipped would count as a pass.
        AssertionOutcome::Unknown => "error",
    };
    let lines = Vec::from_iter(result.details().iter().map(|line| escaped(line)));
    let (message, body) = (lines.first().map_or("", String::as_str), lines.join("\n"));
    format!("{head}>\n      <{element} message=\"{message}\">{body}</{element}>\n    </testcase>\n")
}

impl AssertionReport {
    pub fn junit(&self) -> String {
        let suite = |results: &[AssertionResult]| {
            let (file, cases) = (escaped(&results[0].place.file), String::from_iter(results.iter().map(case)));
            format!("  <testsuite name=\"{file}\" {}>\n{cases}  </testsuite>\n", counts(results))
        };
        let suites = self.assertions.chunk_by(|one, next| one.place.file == next.place.file).map(suite);
        let (counts, suites) = (counts(&self.assertions), String::from_iter(suites));
        format!("{PROLOGUE}<testsuites name=\"servalctl test\" {counts}>\n{suites}</testsuites>\n")
    }

    /// For a run that checked nothing, so that no earlier report stays in its place.
    pub fn junit_of_error(message: &str) -> String {
        const HEAD: &str = r#"name="servalctl test" tests="1" failures="0" errors="1""#;
        let error = format!(r#"<error message="{}"/>"#, escaped(message));
        let case =
            format!(r#"<testcase name="the assertions can be checked" classname="servalctl test">{error}</testcase>"#);
        format!("{PROLOGUE}<testsuites {HEAD}>\n  <testsuite {HEAD}>\n    {case}\n  </testsuite>\n</testsuites>\n")
    }
}
