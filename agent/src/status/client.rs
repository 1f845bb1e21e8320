//! Asks the running agent.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use http::{Request, header};
use http_body_util::{BodyExt, Limited};
use serde::de::DeserializeOwned;
use serval_explain::{Explanation, Question};
use serval_flows::{FlowPage, FlowQuery, FlowQuestion, HostFlows, MAX_PAGES};
use tokio::{net::UnixStream, time::timeout};

use super::schema::{
    AgentStatus, BREAK_GLASS_PATH, BreakGlassAnswer, BreakGlassRequest, EXPLAIN_PATH, FLOWS_PATH, MAX_STATUS_BYTES,
};
use crate::{cluster::send_on, files::StateDir};

const DEADLINE: Duration = Duration::from_secs(5);
/// The first page waits for a reading of the kernel. The agent gives a connection no longer.
const FLOWS_DEADLINE: Duration = Duration::from_secs(10);

pub async fn status(state: &StateDir) -> Result<AgentStatus> {
    get(state, "/status", DEADLINE).await
}

/// The inner error is the agent's refusal of the question.
pub async fn explain(state: &StateDir, question: &Question) -> Result<Result<Explanation, String>> {
    get(state, &format!("{EXPLAIN_PATH}{}", BASE64_URL_SAFE_NO_PAD.encode(serde_json::to_vec(question)?)), DEADLINE)
        .await
}

/// The inner error is the agent's refusal of the request.
pub async fn break_glass(state: &StateDir, request: &BreakGlassRequest) -> Result<Result<BreakGlassAnswer, String>> {
    let path = format!("{BREAK_GLASS_PATH}{}", BASE64_URL_SAFE_NO_PAD.encode(serde_json::to_vec(request)?));
    serde_json::from_value(get(state, &path, DEADLINE).await?).context("the running agent is older than this command")
}

pub async fn flows(state: &StateDir, query: &FlowQuery) -> Result<HostFlows> {
    let (id, mut answer) = (rand::random(), HostFlows::default());
    for page in 0..MAX_PAGES {
        let question = serval_flows::encode(&FlowQuestion { id, page, query: query.clone() });
        let path = format!("{FLOWS_PATH}{}", BASE64_URL_SAFE_NO_PAD.encode(question));
        let text: serde_json::Value = get(state, &path, FLOWS_DEADLINE).await?;
        let text = text.as_str().context("the running agent is older than this command, and keeps no flows")?;
        let FlowPage { content, is_last } = FlowPage::read(&BASE64_URL_SAFE_NO_PAD.decode(text)?)?;
        if let Some(problem) = content.coverage.as_ref().filter(|_| page > 0).and_then(|it| it.problem.as_ref()) {
            bail!("{problem}");
        }
        answer.extend(content);
        if is_last {
            return Ok(answer);
        }
    }
    bail!("the agent's answer has over {MAX_PAGES} pages")
}

async fn get<T: DeserializeOwned>(state: &StateDir, path: &str, deadline: Duration) -> Result<T> {
    let [usual, spare] = state.status_sockets();
    let exchange = async {
        let stream = match UnixStream::connect(&usual).await {
            Ok(stream) => stream,
            Err(error) => UnixStream::connect(&spare).await.map_err(|_| error)?,
        };
        let request = Request::get(path).header(header::HOST, "localhost").body(String::new())?;
        let response = send_on(stream, request).await?;
        ensure!(response.status().is_success(), "it answered {}", response.status());
        Limited::new(response.into_body(), MAX_STATUS_BYTES).collect().await.map_err(|error| anyhow!(error))
    };
    let body = timeout(deadline, exchange).await.unwrap_or_else(|late| Err(late.into()));
    let body = body.with_context(|| format!("no agent answers on {}", usual.display()))?;
    Ok(serde_json::from_slice(&body.to_bytes())?)
}
