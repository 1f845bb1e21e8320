use futures_util::{FutureExt, stream};
use serval_flows::{FlowQuery, HistoryCoverage, HostFlows};

use super::*;

/// What a replica sends, one byte at a time, and how that ends.
#[derive(Clone, Default)]
struct Script {
    bytes: Vec<u8>,
    error: Option<&'static str>,
    hangs: bool,
}

impl Script {
    /// The fleet is `a`, `b` and `c`. A connected host is enrolled if its name is in capitals.
    fn opening(selected: &str, connected: &str) -> Self {
        let host = |name: &str| FleetHost { name: name.into(), labels: BTreeMap::new(), addresses: Vec::new() };
        let fleet = ["a", "b", "c"].map(|name| (host(name), selected.contains(name))).into();
        let tunnel =
            |name: char| ConnectedHost { name: name.to_lowercase().collect(), is_enrolled: name.is_uppercase() };
        Self::default()
            .then(SurveyFrame::Opening(SurveyOpening { fleet, connected: connected.chars().map(tunnel).collect() }))
    }

    fn then(mut self, frame: SurveyFrame<'_>) -> Self {
        frame.append_to(&mut self.bytes);
        self
    }

    /// A whole answer, which is known by its time.
    fn answer(self, host: &str, now: u64) -> Self {
        let coverage = Some(HistoryCoverage { now, ..HistoryCoverage::default() });
        self.then(SurveyFrame::Page { host, page: &HostFlows { coverage, ..HostFlows::default() }.pages()[0] })
    }

    fn failing(self, error: &'static str) -> Self {
        Self { error: Some(error), ..self }
    }
}

/// The selected hosts, and then in sorted order what each gave.
fn read(hosts: &[&str], selector: Option<&str>, scripts: &[Script]) -> Result<Vec<String>, SurveyFailure> {
    let request = SurveyRequest {
        hosts: hosts.iter().map(ToString::to_string).collect(),
        selector: selector.map(str::to_owned),
        ..SurveyRequest::new(FlowQuery::default())
    };
    let answers = ["one", "two"].into_iter().zip(scripts).map(|(name, script)| {
        let parts = script.bytes.iter().map(|byte| Ok(vec![*byte])).chain(script.error.map(|it| Err(it.to_owned())));
        (name, stream::iter(parts).chain(stream::pending().take(script.hangs.into())))
    });
    let mut lines = Vec::new();
    let note = |event| match event {
        SurveyEvent::Fleet(fleet) => lines.push(fleet.into_iter().filter(|it| it.1).map(|it| it.0.name).collect()),
        SurveyEvent::Peers(_) => {}
        SurveyEvent::Page { host, page, .. } => lines.push(format!("{host}: {}", page.coverage.unwrap().now)),
        SurveyEvent::Unanswered { host, why } => lines.push(format!("{host}: {why}")),
    };
    let mut reading = Box::pin(read_survey(&request, answers, note));
    (0..100).find_map(|_| reading.as_mut().now_or_never()).expect("it waits for a replica that hangs")?;
    drop(reading);
    lines[1..].sort();
    Ok(lines)
}

#[test]
fn a_host_on_two_replicas_counts_once_and_its_dead_tunnel_holds_nobody_up() {
    let late = SurveyFrame::Unanswered { host: "b", why: "late" };
    let one = Script { hangs: true, ..Script::opening("abc", "abc").then(late).answer("a", 1) };
    let two = Script::opening("abc", "abc").answer("a", 1).answer("b", 2).answer("c", 2);
    assert_eq!(read(&[], None, &[one, two]).unwrap(), ["abc", "a: 1", "b: 2", "c: 2"]);
}

#[test]
fn a_hosts_own_credential_outranks_its_name() {
    let one = Script::opening("ab", "aB").answer("a", 1).answer("b", 1);
    let two = Script::opening("ab", "Ab").answer("b", 2).answer("a", 2);
    assert_eq!(read(&[], None, &[one, two]).unwrap(), ["ab", "a: 2", "b: 1"]);
}

#[test]
fn every_selected_host_without_an_answer_is_named_with_the_reason() {
    let one = Script::opening("abc", "abx").then(SurveyFrame::Page { host: "x", page: &[9] }).answer("a", 1);
    let lines = read(&[], None, &[one.clone().failing("reset")]).unwrap();
    assert_eq!(lines[..4], ["abcx", "a: 1", "b: the replica one broke off: reset", "c: it is not connected"]);
    assert!(lines[4].starts_with("x: its answer cannot be read: it is in version 9"), "{lines:?}");

    let lines = read(&["a", "b", "c", "x", "y"], None, &[one, Script::default().failing("refused")]).unwrap();
    assert_eq!(lines[2], "b: the replica one broke off: its answer ended early");
    assert_eq!(lines[5], "y: it is on no replica that answered (cannot ask two: refused)");
}

#[test]
fn a_question_for_nobody_fails() {
    let empty = [Script::opening("", "")];
    assert_eq!(read(&["a", "z"], None, &empty), Err(SurveyFailure::UnknownHosts(vec!["z".into()])));
    assert_eq!(read(&[], Some("has(x)"), &empty), Err(SurveyFailure::NobodySelected));
    let broken = [Script::default().failing("refused"), Script { bytes: b"<html>".into(), ..Script::default() }];
    let message = read(&[], None, &broken).unwrap_err().to_string();
    assert!(message.contains("cannot ask one: refused; cannot ask two: a part of its answer is over"), "{message}");
}
