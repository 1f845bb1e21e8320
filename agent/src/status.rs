//! `serval-agent status`, and the socket in the state folder on which a running agent answers it.

use std::{convert::Infallible, fs, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use serval_enrollment::printable;
use serval_relay::status_page::{self, Page};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
    time::{sleep, timeout},
};
use tracing::warn;

use crate::{api, certificate, metrics::Metrics, say, settings, state::State};

const SOCKET: &str = "agent.sock";
const DEADLINE: Duration = Duration::from_secs(5);
const MAX_BYTES: u64 = 64 * 1024;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub version: String,
    pub host: String,
    pub server: String,
    pub started: i64,
    pub ready: bool,
    /// `ready` in words.
    pub state: String,
    pub keys: Option<u64>,
    /// Felix and the like. Absent in legacy mode, where they go to Typha.
    pub clients: Option<u64>,
    pub staleness_seconds: Option<f64>,
}

impl Status {
    pub fn new(host: &str, server: &http::Uri) -> Self {
        let version = env!("CARGO_PKG_VERSION").to_owned();
        Self { version, host: host.to_owned(), server: server.to_string(), started: api::now(), ..Self::default() }
    }

    pub fn of_tunnel(&self, metrics: &Metrics) -> Self {
        let text = |path| match metrics.page(path) {
            Some(Page::Text(code, text)) => (code.is_success(), text),
            Some(Page::Metrics(text)) => (true, text),
            None => Default::default(),
        };
        let ((ready, state), (_, samples)) = (text("/readiness"), text("/metrics"));
        let sample = |name: &str| {
            let is_felixs = |rest: &&str| rest.starts_with(' ') || rest.starts_with("{syncer=\"felix\"}");
            let rest = samples
                .lines()
                .find_map(|line| line.strip_prefix("serval_agent_")?.strip_prefix(name).filter(is_felixs))?;
            rest.rsplit(' ').next()?.parse::<f64>().ok().filter(|value| value.is_finite())
        };
        let [keys, clients] = ["store_keys", "clients"].map(|name| sample(name).map(|count| count as u64));
        Self { ready, state, keys, clients, staleness_seconds: sample("staleness_seconds"), ..self.clone() }
    }

    pub fn of_certificate(&self, state: &State) -> Self {
        let (ready, state) = match certificate::load(state).map(|pair| pair.not_after()) {
            Ok(until) if until > api::now() => {
                (true, format!("legacy mode; the certificate lasts until {}", api::date(until)))
            }
            Ok(until) => (false, format!("legacy mode; the certificate expired on {}", api::date(until))),
            Err(error) => (false, format!("legacy mode; there is no certificate: {error:#}")),
        };
        Self { ready, state, ..self.clone() }
    }
}

/// Only the folder's owner can reach it. An agent that cannot have it still serves Felix.
pub async fn serve(state: State, status: impl Fn() -> Status + Send + Sync + 'static) -> Infallible {
    let (path, status, mut server) = (state.path(SOCKET), Arc::new(status), status_page::Server::default());
    let _ = fs::remove_file(&path);
    let listener = match UnixListener::bind(&path) {
        Ok(listener) => listener,
        Err(error) => {
            warn!(%error, "cannot listen on {}, so `serval-agent status` will not work", path.display());
            return std::future::pending().await;
        }
    };
    loop {
        let status = status.clone();
        match listener.accept().await {
            Ok((stream, _)) => {
                server
                    .answer(stream, move |_| Some(Page::Text(StatusCode::OK, serde_json::to_string(&status()).ok()?)));
            }
            Err(_) => sleep(ACCEPT_PAUSE).await,
        }
    }
}

pub async fn ask(state: &State) -> Result<Status> {
    let (path, mut answer) = (state.path(SOCKET), String::new());
    let exchange = async {
        let mut stream = UnixStream::connect(&path).await?;
        stream.write_all(b"GET /status HTTP/1.0\r\n\r\n").await?;
        stream.take(MAX_BYTES).read_to_string(&mut answer).await
    };
    let answered = timeout(DEADLINE, exchange).await.unwrap_or_else(|late| Err(late.into()));
    answered.with_context(|| format!("no agent answers on {}", path.display()))?;
    Ok(serde_json::from_str(answer.split_once("\r\n\r\n").unwrap_or_default().1)?)
}

pub async fn run(settings: settings::Status) -> Result<()> {
    let status = ask(&State::at(settings.host.state_dir)?).await?;
    if settings.json {
        say(&serde_json::to_string_pretty(&status)?);
    } else {
        for (title, value) in [
            ("Host", Some(status.host)),
            ("Server", Some(status.server)),
            ("Agent", Some(format!("{}, since {}", status.version, api::date(status.started)))),
            ("State", Some(status.state)),
            ("Keys", status.keys.map(|keys| keys.to_string())),
            ("Staleness", status.staleness_seconds.map(|seconds| format!("{seconds:.0}s"))),
            ("Clients", status.clients.map(|clients| clients.to_string())),
        ] {
            value.inspect(|value| say(&format!("{title:11}{}", printable(value))));
        }
    }
    ensure!(status.ready, "the agent is not ready: `serval-agent doctor` says why");
    Ok(())
}
