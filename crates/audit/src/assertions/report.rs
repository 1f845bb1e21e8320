//! What `servalctl test` answers. Its JSON is these types.

use serde::Serialize;
use serval_cli::printable;
use serval_explain::{Verdict, exact::ConnectionSet};
use serval_objects::Place;

use super::breach::{BreakingConnection, EndDecision};
use crate::{HostWarning, wording::ConnectionWording};

/// Of the groups at one end of what breaks an assertion, and of the kinds of its traffic.
const MAX_TERMS: usize = 4;

#[derive(Debug, Serialize)]
pub struct AssertionReport {
    /// Whether every assertion has.
    pub passed: bool,
    /// False for files alone.
    pub live: bool,
    pub staged: bool,
    pub assertions: Vec<AssertionResult>,
    pub warnings: Vec<HostWarning>,
    /// Those that some assertion names, selects, or has an address of.
    #[serde(skip)]
    pub hosts: Vec<String>,
}

/// The gravest is last.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum AssertionOutcome {
    Passed,
    Unknown,
    Failed,
}

#[derive(Debug, Serialize)]
pub struct AssertionResult {
    pub name: String,
    pub place: Place,
    pub outcome: AssertionOutcome,
    /// This and the next two are `None` for a pass.
    pub reason: Option<String>,
    pub connection: Option<BreakingConnection>,
    pub extent: Option<BreachExtent>,
}

/// The sources, the destinations and the traffic that occur among the connections that break an assertion.
#[derive(Debug, Serialize)]
pub struct BreachExtent {
    pub from: String,
    pub to: String,
    pub traffic: String,
}

impl BreachExtent {
    /// `None` if that is too complex to tell.
    pub(super) fn of(wording: &ConnectionWording<'_, '_>, connections: &ConnectionSet) -> Option<Self> {
        let ends = [connections.sources(), connections.destinations()];
        let rows = wording.rows(&connections.with_any_source().with_any_destination()).ok()?;
        let mut traffic = Vec::from_iter(rows.iter().take(MAX_TERMS).map(|row| row.traffic.to_string()));
        traffic.extend((rows.len() > MAX_TERMS).then(|| "and more".to_owned()));
        let words = |at: usize| (!ends[at].is_too_complex()).then(|| wording.addresses(&ends[at]).terms(MAX_TERMS));
        let [from, to] = [words(0)?, words(1)?].map(|terms| terms.join("; ").replace(" (see --json)", ""));
        Some(Self { from, to, traffic: traffic.join("; ") })
    }
}

/// A host chooses its own name where it shares an identity.
fn for_shell(word: &str) -> String {
    let is_plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "-=.:/_".contains(c));
    if is_plain { word.to_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

impl AssertionResult {
    /// The lines that say why it does not pass. They are not yet safe to print.
    pub(super) fn details(&self) -> Vec<String> {
        let mut lines = Vec::from_iter(self.reason.iter().map(|reason| format!("{reason}.")));
        if let Some(connection) = &self.connection {
            lines.extend(connection.decisions.iter().map(|EndDecision { end, step, place }| {
                // A rule's conditions can be long, so its place goes before them.
                let (step, detail) = (step.to_string(), format!(": {}", step.detail));
                match (step.strip_suffix(&detail), place) {
                    (Some(rule), Some(place)) => format!("  {end:9}{rule} ({place}){detail}"),
                    _ => format!("  {end:9}{step}"),
                }
            }));
            let flags = Vec::from_iter(connection.explain.iter().map(|flag| for_shell(flag)));
            lines.push(format!("  servalctl explain {}", flags.join(" ")));
        }
        if let Some(BreachExtent { from, to, traffic }) = &self.extent {
            lines.push("Among all such connections:".to_owned());
            lines
                .extend([("from", from), ("to", to), ("traffic", traffic)].map(|(name, it)| format!("  {name:9}{it}")));
        }
        lines
    }
}

impl AssertionReport {
    /// As that of `explain`. A failure counts before an unknown.
    pub fn exit_code(&self) -> u8 {
        match self.assertions.iter().map(|result| result.outcome).max() {
            Some(AssertionOutcome::Passed) => Verdict::Allowed.exit_code(),
            Some(AssertionOutcome::Failed) => Verdict::Denied.exit_code(),
            Some(AssertionOutcome::Unknown) | None => Verdict::Unknown.exit_code(),
        }
    }

    pub fn text(&self) -> String {
        let mut lines = Vec::new();
        for result in &self.assertions {
            let word = match result.outcome {
                AssertionOutcome::Passed => "ok",
                AssertionOutcome::Unknown => "UNKNOWN",
                AssertionOutcome::Failed => "FAILED",
            };
            lines.push(format!("{word:9}{} ({})", result.name, result.place));
            lines.extend(result.details().iter().map(|line| format!("  {line}")));
        }
        let count = |outcome| self.assertions.iter().filter(|result| result.outcome == outcome).count();
        let [passed, failed, unknown] =
            [AssertionOutcome::Passed, AssertionOutcome::Failed, AssertionOutcome::Unknown].map(count);
        let basis = if self.live { "the files laid over the cluster" } else { "the files alone, with no cluster" };
        let staged = if self.staged { ", and with the staged policies enforced" } else { "" };
        let summary = format!("{passed} passed, {failed} failed and {unknown} unknown, by {basis}{staged}.");
        lines.extend([String::new(), summary]);
        String::from_iter(lines.iter().map(|line| printable(line) + "\n")) + &HostWarning::paragraphs(&self.warnings)
    }
}
