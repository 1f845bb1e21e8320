//! What hosts have reported of themselves, as far as a verdict goes by it.

use serval_explain::HostFacts;

use super::host_rows::{self, HostRow, Survey};

/// A host that has waited this long for a change is behind.
const BEHIND_SECONDS: f64 = 1.0;

/// The connected hosts' streams of Felix's data. One host cannot speak for another, so the last row of a name is the one
/// that counts: that of the host's own credential if it has one, and of several the newest.
pub fn speaking_rows(survey: &Survey) -> Vec<HostRow> {
    let mut rows = host_rows::merge(survey, &Default::default());
    rows.retain(|row| {
        let connection = row.connection.as_ref();
        connection.is_some_and(|it| it.syncer == "felix" && it.enrolled().is_none_or(|name| name == row.host))
    });
    let rank = |row: &HostRow| row.connection.as_ref().map(|it| (it.enrolled().is_some(), it.connected_since));
    rows.sort_by(|one, other| (&one.host, rank(one)).cmp(&(&other.host, rank(other))));
    rows
}

pub fn facts(row: &HostRow) -> HostFacts {
    row.connection.as_ref().and_then(|it| it.report.clone()).map(HostFacts::from).unwrap_or_default()
}

/// Why a connected host's firewall may not follow the policy. It goes after the host's name.
pub fn trouble(row: &HostRow) -> Option<String> {
    let connection = row.connection.as_ref()?;
    match row.faults() {
        [_, ..] => Some(format!("is not enforcing its policy: {}", row.faults().join(", "))),
        _ if !connection.in_sync => Some("is behind: it has not been sent all of its policy".to_owned()),
        _ if connection.lag_seconds >= BEHIND_SECONDS => Some(format!("is behind by {:.0} s", connection.lag_seconds)),
        _ => connection.faults.is_none().then(|| "has not said whether it is enforcing".to_owned()),
    }
}

/// The same for a host that has no row.
pub fn absence(have_all_answered: bool) -> String {
    let state = if have_all_answered { "is not connected" } else { "is on no replica that answered" };
    format!("{state}, so it may have older rules, or none")
}
