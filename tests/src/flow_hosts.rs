//! Hosts that answer questions about flows as a test tells them to, and the reader of their answers.

use std::{collections::BTreeMap, thread};

use serval_flows::{FlowQuestion, HistoryCoverage, HostFlows, SurveyEvent};
use serval_loadtest::flow_reader::FlowReader;
use serval_protocol::message::{ClientHello, SyncerType};
use serval_report::{HostQuestion, HostReply};
use serval_survey::SurveyRequest;

use crate::{gateway::Gateway, host::Host};

/// An agent's tunnel that is in sync.
pub fn join(gateway: &Gateway, name: &str, token: &str) -> Host {
    let mut host = Host::through_tunnel(gateway.connect(), token, ClientHello::agent(name, "", SyncerType::Felix));
    host.read_until(|host| host.view.in_sync);
    host
}

/// Gives each question to `page`, on a thread of its own. The host leaves if that has no page.
pub fn answer(mut host: Host, mut page: impl FnMut(FlowQuestion) -> Option<Vec<u8>> + Send + 'static) {
    thread::spawn(move || {
        while host.step().is_ok() {
            if let Some((asked, HostQuestion::Flows(question))) = host.session.take_question() {
                host.session.reply(asked, HostReply::Flows(page(serval_flows::decode(&question).unwrap())?));
                host.flush().ok()?;
            }
        }
        Some(())
    });
}

/// Answers every question with the pages of `flows`.
pub fn answer_with(host: Host, flows: &HostFlows) {
    let pages = flows.pages();
    answer(host, move |question| Some(pages[usize::from(question.page)].clone()));
}

/// An answer that is known by its time.
pub fn dated(now: u64) -> HostFlows {
    HostFlows { coverage: Some(HistoryCoverage { now, ..HistoryCoverage::default() }), ..HostFlows::default() }
}

pub fn reader(gateway: &Gateway, token: &str) -> FlowReader {
    FlowReader { replica: gateway.https, ca: gateway.setup.pki.bundle().unwrap(), token: token.to_owned() }
}

/// What each selected host answered, or why it did not.
pub type Answers = BTreeMap<String, Result<HostFlows, String>>;

pub fn survey(reader: &FlowReader, request: &SurveyRequest) -> Result<Answers, String> {
    let mut answers = Answers::new();
    let read = reader.survey(request, |event| match event {
        SurveyEvent::Page { host, page, .. } => {
            answers.entry(host).or_insert(Ok(HostFlows::default())).as_mut().unwrap().extend(page)
        }
        SurveyEvent::Unanswered { host, why } => _ = answers.insert(host, Err(why)),
        SurveyEvent::Fleet(_) | SurveyEvent::Peers(_) => {}
    });
    read.map(|()| answers).map_err(|error| error.to_string())
}

/// For the history of these hosts, or with none of all.
pub fn request(hosts: &[&str]) -> SurveyRequest {
    SurveyRequest { hosts: hosts.iter().map(ToString::to_string).collect(), ..SurveyRequest::new(Default::default()) }
}
