//! Single requests to the API server. Each has a deadline, and each write is counted.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use http::{Method, header::CONTENT_TYPE};
use kube::{Client, Config, Resource, api::DynamicObject};
use serde_json::{Value, json};

use super::metrics::Metrics;
use crate::{kinds::Key, names};

const DEADLINE: Duration = Duration::from_secs(10);
/// Errors end up in status and in events, and an event's note holds 1 KiB.
const MAX_ERROR_CHARS: usize = 600;

pub async fn connect() -> anyhow::Result<Client> {
    // An error means that a provider is installed already.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let mut config = Config::infer().await.map_err(|error| anyhow::anyhow!("no cluster: set KUBECONFIG ({error})"))?;
    // Callers retry with their own pauses, and report the failure meanwhile.
    config.default_retry = false;
    config.connect_timeout = Some(DEADLINE);
    Client::try_from(config).context("cannot set up the cluster's client")
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Verb {
    /// Server-side apply, which also creates.
    Apply,
    Create,
    Replace,
    Merge,
    Scale,
    Status,
    Delete,
}

#[derive(Debug, Clone)]
pub struct Failure {
    /// The HTTP status, if there was an answer.
    pub code: Option<u16>,
    pub message: String,
}

impl From<&kube::Error> for Failure {
    fn from(error: &kube::Error) -> Self {
        let (code, mut message) = match error {
            kube::Error::Api(status) => (Some(status.code), status.message.clone()),
            other => (None, other.to_string()),
        };
        if let Some(cause) = anyhow::Chain::new(error).last().filter(|_| code.is_none()).map(|cause| cause.to_string())
            && !message.contains(&cause)
        {
            message = format!("{message}: {cause}");
        }
        Self { code, message: message.chars().take(MAX_ERROR_CHARS).collect() }
    }
}

#[derive(Clone)]
pub struct Api {
    pub client: Client,
    pub metrics: Arc<Metrics>,
}

impl Api {
    pub fn new(client: Client, metrics: Arc<Metrics>) -> Self {
        Self { client, metrics }
    }

    pub async fn get(&self, key: &Key) -> Result<Option<Value>, Failure> {
        match self.send(Method::GET, format!("{}/{}", collection(key), key.name), "application/json", None).await {
            Err(Failure { code: Some(404), .. }) => Ok(None),
            found => found.map(Some),
        }
    }

    /// For a deletion, `body` is the preconditions.
    pub async fn write(&self, verb: Verb, key: &Key, body: &Value) -> Result<Value, Failure> {
        let (name, deletion) = (&key.name, json!({"preconditions": body, "propagationPolicy": "Background"}));
        let (method, path, content_type, body) = match verb {
            Verb::Apply => (Method::PATCH, format!("/{name}?force=true&"), "application/apply-patch+yaml", body),
            Verb::Create => (Method::POST, "?".to_owned(), "application/json", body),
            Verb::Replace => (Method::PUT, format!("/{name}?"), "application/json", body),
            Verb::Merge => (Method::PATCH, format!("/{name}?"), "application/merge-patch+json", body),
            Verb::Scale => (Method::PATCH, format!("/{name}/scale?"), "application/merge-patch+json", body),
            Verb::Status => (Method::PUT, format!("/{name}/status?"), "application/json", body),
            Verb::Delete => (Method::DELETE, format!("/{name}?"), "application/json", &deletion),
        };
        let path = format!("{}{path}fieldManager={}", collection(key), names::CONTROLLER);
        let started = Instant::now();
        let answer = self.send(method, path, content_type, Some(body)).await;
        let result = match &answer {
            Ok(_) => "success",
            Err(Failure { code: Some(409), .. }) => "conflict",
            Err(_) if started.elapsed() >= DEADLINE => "timeout",
            Err(_) => "error",
        };
        self.metrics.wrote(key.kind.name, verb, result, started.elapsed());
        answer
    }

    async fn send(
        &self,
        method: Method,
        path: String,
        content_type: &str,
        body: Option<&Value>,
    ) -> Result<Value, Failure> {
        let unanswered = |message| Failure { code: None, message };
        let body = body.map(Value::to_string).unwrap_or_default().into_bytes();
        let request = http::Request::builder().method(method).uri(path).header(CONTENT_TYPE, content_type).body(body);
        let request = request.map_err(|error| unanswered(error.to_string()))?;
        match tokio::time::timeout(DEADLINE, self.client.request(request)).await {
            Ok(answer) => answer.map_err(|error| Failure::from(&error)),
            Err(_) => Err(unanswered(format!("no answer within {DEADLINE:?}"))),
        }
    }
}

fn collection(key: &Key) -> String {
    DynamicObject::url_path(&key.kind.api_resource(), key.namespace.as_deref())
}
