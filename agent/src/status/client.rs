//! Asks the running agent.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use http::{Request, header};
use http_body_util::{BodyExt, Limited};
use serde::de::DeserializeOwned;
use serval_explain::{Explanation, Question};
use tokio::{net::UnixStream, time::timeout};

use super::schema::{AgentStatus, EXPLAIN_PATH, MAX_STATUS_BYTES};
use crate::{cluster::send_on, files::StateDir};

const DEADLINE: Duration = Duration::from_secs(5);

pub async fn status(state: &StateDir) -> Result<AgentStatus> {
    get(state, "/status").await
}

/// The inner error is the agent's refusal of the question.
pub async fn explain(state: &StateDir, question: &Question) -> Result<Result<Explanation, String>> {
    get(state, &format!("{EXPLAIN_PATH}{}", BASE64_URL_SAFE_NO_PAD.encode(serde_json::to_vec(question)?))).await
}

async fn get<T: DeserializeOwned>(state: &StateDir, path: &str) -> Result<T> {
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
    let body = timeout(DEADLINE, exchange).await.unwrap_or_else(|late| Err(late.into()));
    let body = body.with_context(|| format!("no agent answers on {}", usual.display()))?;
    Ok(serde_json::from_slice(&body.to_bytes())?)
}
