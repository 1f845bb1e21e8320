//! `serval-agent status`, and the socket on which a running agent answers it.

use std::{
    convert::Infallible,
    fmt, fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use http::{StatusCode, Uri};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serval_cli::printable;
use serval_listing::Exposure;
use serval_net::status_page::{self, Page};
use serval_protocol::health::Fault;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
    time::{sleep, timeout},
};
use tracing::warn;

use crate::{
    api, certificate, explain, felix,
    health::{Health, report},
    say, settings,
    state::State,
};

pub const SOCKET: &str = "agent.sock";
const DEADLINE: Duration = Duration::from_secs(5);
const MAX_BYTES: u64 = 1024 * 1024;
/// With these, an answer fits into [`MAX_BYTES`].
const MAX_FAULTS: usize = 16;
const MAX_UNCOVERED: usize = 64;
const MAX_DETAIL_CHARS: usize = 500;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub version: String,
    pub host: String,
    pub server: String,
    pub started: i64,
    /// In sync, and with no fault.
    pub ready: bool,
    /// Whether the store is current or, in legacy mode, the certificate valid.
    pub in_sync: bool,
    /// `in_sync` in words.
    pub state: String,
    pub keys: Option<u64>,
    /// Felix and the like. Absent in legacy mode, where they go to Typha.
    pub clients: Option<u64>,
    pub staleness_seconds: Option<f64>,
    /// Absent in legacy mode, where the agent cannot tell.
    pub enforcing: Option<bool>,
    /// The gravest first.
    pub faults: Vec<NamedFault>,
    /// Absent in legacy mode.
    pub exposure: Option<Exposure>,
    /// What strangers can reach although no policy names it.
    pub uncovered: Vec<String>,
    /// Why the firewall is not the one that the cluster's policy describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub diverges: Option<String>,
    pub stored_copy: Option<StoredCopy>,
    /// Why the host has not followed the cluster to a new endpoint or CA.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub not_following: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NamedFault {
    pub name: String,
    pub detail: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredCopy {
    /// In seconds since 1970. Absent while there is none.
    pub written: Option<i64>,
    /// Why it cannot be replaced.
    pub failure: Option<String>,
}

impl fmt::Display for StoredCopy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.written.map(api::date), &self.failure) {
            (Some(date), None) => write!(f, "written on {date}"),
            (Some(date), Some(why)) => write!(f, "the copy is old, from {date}: {why}"),
            (None, None) => write!(f, "none yet"),
            (None, Some(why)) => write!(f, "none, so a boot without the gateway leaves this host unprotected: {why}"),
        }
    }
}

impl Status {
    pub fn new(host: &str, server: &str) -> Self {
        let version = env!("CARGO_PKG_VERSION").to_owned();
        Self { version, host: host.to_owned(), server: server.to_owned(), started: api::now(), ..Self::default() }
    }

    pub fn of_tunnel(&self, health: &Health) -> Self {
        let findings = health.look();
        let (in_sync, state) = health.metrics.readiness();
        let copy = health.policy.condition().clone();
        let faults = findings.iter().take(MAX_FAULTS).map(|finding| NamedFault {
            name: finding.fault.name().to_owned(),
            detail: finding.detail.chars().take(MAX_DETAIL_CHARS).collect(),
        });
        let position = health.report();
        Self {
            server: position
                .endpoint
                .and_then(|url| Some(url.parse::<Uri>().ok()?.to_string()))
                .unwrap_or(self.server.clone()),
            not_following: position.stuck,
            ready: in_sync && findings.is_empty(),
            in_sync,
            state,
            keys: health.metrics.keys(),
            clients: Some(health.metrics.clients.get() as u64),
            staleness_seconds: health.metrics.staleness().map(|staleness| staleness.as_secs() as f64),
            enforcing: Some(findings.is_empty()),
            faults: faults.collect(),
            exposure: position.firewall.map(|state| state.exposure),
            uncovered: report::abridged(&position.uncovered, MAX_UNCOVERED),
            diverges: position.diverges,
            stored_copy: Some(StoredCopy { written: copy.written, failure: copy.failure }),
            ..self.clone()
        }
    }

    pub fn of_certificate(&self, state: &State) -> Self {
        let (ready, state) = match certificate::load(state).map(|pair| pair.not_after()) {
            Ok(until) if until > api::now() => {
                (true, format!("legacy mode; the certificate lasts until {}", api::date(until)))
            }
            Ok(until) => (false, format!("legacy mode; the certificate expired on {}", api::date(until))),
            Err(error) => (false, format!("legacy mode; there is no certificate: {error:#}")),
        };
        Self { ready, in_sync: ready, state, ..self.clone() }
    }
}

/// The second place is for a state folder that cannot be written.
fn sockets(state: &State) -> [PathBuf; 2] {
    [state.path(SOCKET), state.runtime_folder().join(SOCKET)]
}

/// Only the folder's owner can reach it. An agent that cannot have it still serves Felix.
pub fn serve<F>(state: &State, health: Option<Arc<Health>>, status: F) -> impl Future<Output = Infallible> + use<F>
where
    F: Fn() -> Status + Send + Sync + 'static,
{
    let bind = |path: &Path| {
        let _ = fs::remove_file(path);
        UnixListener::bind(path)
    };
    let [usual, spare] = sockets(state);
    let listener = bind(&usual).or_else(|error| bind(&spare).map_err(|_| error));
    let status = Arc::new(status);
    async move {
        let Ok(listener) = listener.inspect_err(|error| {
            warn!(%error, "cannot listen on {}, so `serval-agent status` will not work", usual.display());
        }) else {
            return std::future::pending().await;
        };
        let mut server = status_page::Server::default();
        loop {
            let (status, health) = (status.clone(), health.clone());
            let page = move |path: &str| {
                let (status, health) = (status.clone(), health.clone());
                let question = path.strip_prefix(explain::PATH).map(str::to_owned);
                async move {
                    let text = match question {
                        Some(question) => explain::serve(&*health?, question).await?,
                        None => serde_json::to_string(&status()).ok()?,
                    };
                    Some(Page::Text(StatusCode::OK, text))
                }
            };
            match listener.accept().await {
                Ok((stream, _)) => server.answer_later(stream, page),
                Err(_) => sleep(ACCEPT_PAUSE).await,
            }
        }
    }
}

pub async fn ask(state: &State) -> Result<Status> {
    get(state, "/status").await
}

/// Asks the running agent.
pub async fn get<T: DeserializeOwned>(state: &State, path: &str) -> Result<T> {
    let [usual, spare] = sockets(state);
    let mut answer = String::new();
    let exchange = async {
        let mut stream = match UnixStream::connect(&usual).await {
            Ok(stream) => stream,
            Err(error) => UnixStream::connect(&spare).await.map_err(|_| error)?,
        };
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
        stream.take(MAX_BYTES).read_to_string(&mut answer).await
    };
    let answered: io::Result<usize> = timeout(DEADLINE, exchange).await.unwrap_or_else(|late| Err(late.into()));
    answered.with_context(|| format!("no agent answers on {}", usual.display()))?;
    Ok(serde_json::from_str(answer.split_once("\r\n\r\n").unwrap_or_default().1)?)
}

pub async fn run(settings: settings::Status) -> Result<()> {
    let mut status = ask(&State::at(&settings.host)?).await?;
    // In legacy mode the agent never meets Felix, and its confinement hides other processes from it.
    if status.enforcing.is_none() && felix::program::running().is_none() {
        status
            .faults
            .push(NamedFault { name: Fault::FelixDown.name().to_owned(), detail: "no Felix is running".to_owned() });
        status.enforcing = Some(false);
        status.ready = false;
    }
    match settings.json {
        true => say(&serde_json::to_string_pretty(&status)?),
        false => print(&status),
    }
    let names: Vec<_> = status.faults.iter().map(|fault| printable(&fault.name)).collect();
    ensure!(
        names.is_empty(),
        "the host is not enforcing ({}): `serval-agent doctor` says what to do",
        names.join(", ")
    );
    ensure!(status.ready, "the agent is not ready: `serval-agent doctor` says why");
    Ok(())
}

fn print(status: &Status) {
    let enforcing = match status.enforcing {
        Some(true) if status.exposure == Some(Exposure::Unchecked) => {
            "unchecked: `serval-agent netfilter` is not running"
        }
        Some(true) => "yes",
        Some(false) => "no",
        None => "unknown; `serval-agent doctor` checks it",
    };
    let faults = status.faults.iter().map(|fault| ("Fault", Some(format!("{}: {}", fault.name, fault.detail))));
    let lines = [
        ("Host", Some(status.host.clone())),
        ("Server", Some(status.server.clone())),
        ("Stays", status.not_following.clone()),
        ("Agent", Some(format!("{}, since {}", status.version, api::date(status.started)))),
        ("State", Some(status.state.clone())),
        ("Keys", status.keys.map(|keys| keys.to_string())),
        ("Staleness", status.staleness_seconds.map(|seconds| format!("{seconds:.0}s"))),
        ("Clients", status.clients.map(|clients| clients.to_string())),
        ("On disk", status.stored_copy.as_ref().map(StoredCopy::to_string)),
        ("Enforcing", Some(enforcing.to_owned())),
        ("Exposure", status.exposure.map(|exposure| exposure.name().to_owned())),
        ("Uncovered", Some(status.uncovered.join(", ")).filter(|list| !list.is_empty())),
        ("Differs", status.diverges.clone().filter(|_| status.faults.is_empty())),
    ];
    for (title, value) in lines.into_iter().chain(faults) {
        if let Some(value) = value {
            say(&format!("{title:11}{}", printable(&value)));
        }
    }
}
