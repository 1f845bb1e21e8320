//! The socket on which the running agent answers commands. Only the state folder's owner can reach it.

use std::{convert::Infallible, fs, path::Path, sync::Arc};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use http::{StatusCode, Uri};
use serval_explain::HostFacts;
use serval_net::status_page::{self, StatusPage};
use serval_report::QuarantineProgress;
use tokio::net::UnixListener;
use tracing::warn;

use super::{
    break_glass::BreakGlassKeeper,
    flow_desk::FlowDesk,
    health::{DIVERGING, HostHealth, report},
};
use crate::{
    config::DirectTypha,
    files::StateDir,
    machine::{clock, service},
    status::{AgentStatus, BREAK_GLASS_PATH, CopyStatus, EXPLAIN_PATH, FLOWS_PATH, NamedFault, QuarantineStatus},
};

/// With these, an answer fits into what a command reads.
const MAX_FAULTS: usize = 16;
const MAX_UNCOVERED: usize = 64;
const MAX_DETAIL_CHARS: usize = 500;

/// What the answers are about.
#[derive(Clone)]
pub enum StatusSource {
    Tunnel(Arc<HostHealth>, Arc<BreakGlassKeeper>),
    Certificate(DirectTypha, Arc<FlowDesk>),
}

impl StatusSource {
    fn flows(&self) -> &FlowDesk {
        match self {
            Self::Tunnel(health, _) => &health.agent.flows,
            Self::Certificate(_, flows) => flows,
        }
    }
}

/// `identity` has the fields that never change. An agent that cannot have the socket still serves Felix.
pub fn serve(
    state: &StateDir,
    identity: AgentStatus,
    source: StatusSource,
) -> impl Future<Output = Infallible> + use<> {
    let bind = |path: &Path| {
        let _ = fs::remove_file(path);
        UnixListener::bind(path)
    };
    let [usual, spare] = state.status_sockets();
    let listener = bind(&usual).or_else(|error| bind(&spare).map_err(|_| error)).inspect_err(|error| {
        warn!(%error, "cannot listen on {}, so `serval-agent status` will not work", usual.display());
    });
    async move {
        let Ok(listener) = listener else { return std::future::pending().await };
        let mut server = status_page::StatusServer::default();
        loop {
            let stream = service::next_connection(|| listener.accept()).await;
            let (identity, source) = (identity.clone(), source.clone());
            let is_root = stream.peer_cred().is_ok_and(|peer| peer.uid() == 0);
            server.answer_later(stream, move |path| page(path.to_owned(), identity.clone(), source.clone(), is_root));
        }
    }
}

async fn page(path: String, identity: AgentStatus, source: StatusSource, is_root: bool) -> Option<StatusPage> {
    if let Some(request) = path.strip_prefix(BREAK_GLASS_PATH) {
        let request = serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(request).ok()?).ok()?;
        let answer = match &source {
            _ if !is_root => Err("only root may ask".to_owned()),
            StatusSource::Tunnel(_, keeper) => keeper.answer(request).await.map_err(|error| format!("{error:#}")),
            StatusSource::Certificate(..) => Err("in legacy mode Felix gets no rules from the agent".to_owned()),
        };
        return Some(StatusPage::Text(StatusCode::OK, serde_json::to_string(&answer).ok()?));
    }
    if let Some(question) = path.strip_prefix(FLOWS_PATH) {
        let page = source.flows().page(&BASE64_URL_SAFE_NO_PAD.decode(question).ok()?).await;
        return Some(StatusPage::Text(StatusCode::OK, format!("\"{}\"", BASE64_URL_SAFE_NO_PAD.encode(page))));
    }
    let identity = AgentStatus { flows: Some(source.flows().status.lock().clone()), ..identity };
    let text = match (path.strip_prefix(EXPLAIN_PATH), source) {
        (Some(question), StatusSource::Tunnel(health, _)) => explain(&health, question).await?,
        (Some(_), StatusSource::Certificate(..)) => return None,
        (None, StatusSource::Tunnel(health, _)) => serde_json::to_string(&of_tunnel(identity, &health)).ok()?,
        (None, StatusSource::Certificate(typha, _)) => serde_json::to_string(&of_certificate(identity, &typha)).ok()?,
    };
    Some(StatusPage::Text(StatusCode::OK, text))
}

fn of_tunnel(identity: AgentStatus, health: &HostHealth) -> AgentStatus {
    let findings = health.look();
    let policy = &health.agent.policy;
    let (in_sync, state) = policy.tunnel().readiness(policy.unconfirmed_copy());
    let copy = policy.condition().clone();
    let faults = findings.iter().take(MAX_FAULTS).map(|finding| NamedFault {
        name: finding.fault.name().to_owned(),
        detail: finding.detail.chars().take(MAX_DETAIL_CHARS).collect(),
    });
    let position = health.report();
    AgentStatus {
        server: position.endpoint.and_then(|url| Some(url.parse::<Uri>().ok()?.to_string())).unwrap_or(identity.server),
        not_following: position.stuck,
        ready: in_sync && findings.is_empty(),
        in_sync,
        state,
        keys: policy.tunnel().keys,
        clients: Some(health.agent.sessions.clients()),
        staleness_seconds: policy.staleness().map(|staleness| staleness.as_secs() as f64),
        enforcing: Some(findings.is_empty()),
        faults: faults.collect(),
        exposure: position.firewall.map(|state| state.exposure),
        uncovered: report::abridged(&position.uncovered, MAX_UNCOVERED),
        diverges: position.diverges,
        sweeps: Some(health.agent.sweeps.status.lock().clone()),
        quarantine: quarantine(health, position.quarantines),
        logs: health.agent.log_status.lock().clone(),
        stored_copy: Some(CopyStatus { written: copy.written, failure: copy.failure }),
        ..identity
    }
}

fn quarantine(health: &HostHealth, progress: QuarantineProgress) -> Option<QuarantineStatus> {
    let (list, host) = (health.agent.policy.view()?.quarantines(), health.agent.policy.wanted().host);
    let own = list.of(&host);
    list.edition().map(|edition| QuarantineStatus {
        since: own.map(|own| own.since),
        ssh_from: own.iter().flat_map(|own| own.ssh()).map(|(source, _)| source.to_string()).collect(),
        refused_hosts: list.of_others(&host).count(),
        in_force: progress == QuarantineProgress::InForce(edition),
    })
}

fn of_certificate(identity: AgentStatus, typha: &DirectTypha) -> AgentStatus {
    let (ready, state) = match typha.expiry() {
        Ok(until) if until > clock::now() => (true, format!("the certificate lasts until {}", clock::date(until))),
        Ok(until) => (false, format!("the certificate expired on {}", clock::date(until))),
        Err(error) => (false, format!("there is no certificate: {error:#}")),
    };
    AgentStatus { ready, in_sync: ready, state: format!("legacy mode; {state}"), ..identity }
}

/// A large store takes a while to read, and Felix's updates must not wait for that.
async fn explain(health: &HostHealth, question: &str) -> Option<String> {
    let question = serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(question).ok()?).ok()?;
    let has_other_rules = health.look().iter().any(|finding| DIVERGING.contains(&finding.fault));
    let (view, host) = (health.agent.policy.view(), health.agent.policy.wanted().host);
    let mut facts = HostFacts::from(health.report());
    // What the host keeps is in its own view.
    facts.diverges.take_if(|_| !has_other_rules);
    let work = move || view.ok_or("the agent has no policy yet")?.explain(&host, facts, question);
    serde_json::to_string(&tokio::task::spawn_blocking(work).await.ok()?).ok()
}
