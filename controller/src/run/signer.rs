//! Signs hosts' certificates in legacy mode, where open-source Calico has no signer.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use serval_enrollment::{
    certificate::{CLIENT_NAME, HOST_LABEL, OPERATOR_LABEL, REQUEST_PREFIX},
    printable,
};
use serval_k8s::{
    api::{Api, Verb},
    kinds::{self, items, text},
};
use serval_plan::{
    names,
    pki::{CertificateRequest, Keypair},
};
use time::OffsetDateTime;
use tokio::{sync::watch, time::timeout};
use tracing::{info, warn};

use super::backoff;

const PARALLEL: usize = 8;
/// Nothing can revoke a certificate, so this is how long a revoked host keeps its stream.
const LIFETIME: time::Duration = time::Duration::hours(24);

/// Serval's CA, as its Secret, and the names of the requests that wait.
pub type Work = Option<(Arc<Value>, Vec<String>)>;

/// Whether this is a host's request that has no answer yet.
pub fn is_waiting(name: &str, status: &Value) -> bool {
    name.starts_with(REQUEST_PREFIX)
        && status["certificate"].is_null()
        && !has(status, "Denied")
        && !has(status, "Failed")
}

fn has(status: &Value, condition: &str) -> bool {
    items(&status["conditions"]).iter().any(|found| found["type"] == condition)
}

pub async fn run(api: Api, mut work: watch::Receiver<Work>) -> Infallible {
    let mut failures = 0;
    loop {
        let (secret, names) = work.borrow_and_update().clone().unwrap_or_default();
        let mut failed = false;
        // A CA that cannot be used is in the status already.
        if let Ok(ca) = Keypair::from_secret(&secret, OffsetDateTime::now_utc()) {
            let answers = stream::iter(&names).map(async |name| (name, answer(&api, &ca, name).await));
            let mut answers = answers.buffer_unordered(PARALLEL);
            while let Some((name, outcome)) = answers.next().await {
                failed |= outcome.inspect_err(|error| warn!("cannot answer {}: {error:#}", printable(name))).is_err();
            }
        }
        failures = if failed { failures + 1 } else { 0 };
        let _ = timeout(if failed { backoff(failures) } else { Duration::MAX }, work.changed()).await;
    }
}

async fn answer(api: &Api, ca: &Keypair, name: &str) -> Result<()> {
    let key = kinds::CSR.named(name);
    let Some(mut request) = api.get(&key).await?.filter(|request| is_waiting(name, &request["status"])) else {
        return Ok(());
    };
    // Somebody else's approval changes nothing: these rules decide what this CA signs.
    let (verdict, is_approved) = (judge(api, &request).await?, has(&request["status"], "Approved"));
    let (verb, kind, message) = match &verdict {
        Ok(_) => (Verb::Approval, "Approved", "the host asks for its own certificate".to_owned()),
        Err(cause) if is_approved => (Verb::Status, "Failed", printable(cause)),
        Err(cause) => (Verb::Approval, "Denied", printable(cause)),
    };
    if verdict.is_err() || !is_approved {
        let condition = json!({"type": kind, "status": "True", "reason": "ServalSigner", "message": message});
        request["status"]["conditions"] =
            items(&request["status"]["conditions"]).iter().cloned().chain([condition]).collect();
        request = api.write(verb, &key, &request).await?;
    }
    let Ok(wanted) = verdict else {
        warn!("refused {}: {message}", printable(name));
        return Ok(());
    };
    let certificate = ca.sign_client(&wanted, OffsetDateTime::now_utc(), LIFETIME)?;
    request["status"]["certificate"] = json!(BASE64_STANDARD.encode(certificate));
    api.write(Verb::Status, &key, &request).await?;
    info!("signed {}", printable(name));
    Ok(())
}

/// The outer error is a failure to find out, and the inner one a reason to refuse.
async fn judge(api: &Api, request: &Value) -> Result<Result<CertificateRequest, String>> {
    let (host, wanted) = match examine(request) {
        Ok(found) => found,
        Err(cause) => return Ok(Err(cause)),
    };
    let asker = &request["spec"];
    let (group, resource) = names::CERTIFICATE_RIGHT;
    let (resource, subresource) = resource.split_once('/').unwrap_or_default();
    let key = kinds::ACCESS_REVIEW.named("");
    let review = key.object(json!({"spec": {
        "user": asker["username"], "uid": asker["uid"], "groups": asker["groups"], "extra": asker["extra"],
        "resourceAttributes":
            {"verb": "create", "group": group, "resource": resource, "subresource": subresource, "name": CLIENT_NAME},
    }}));
    if api.write(Verb::Create, &key, &review).await?["status"]["allowed"] != true {
        return Ok(Err(format!("{host} may not create {resource}/{subresource} in {group}")));
    }
    Ok(if has_endpoint(api, host).await? { Ok(wanted) } else { Err(format!("no HostEndpoint has the node {host}")) })
}

/// The rules that need nothing but the request. Returns the host that it is for.
fn examine(request: &Value) -> Result<(&str, CertificateRequest), String> {
    let (metadata, spec) = (&request["metadata"], &request["spec"]);
    let host = text(&metadata["name"]).trim_start_matches(REQUEST_PREFIX).split(':').next().unwrap_or_default();
    let asker = text(&spec["username"]);
    if names::host_account(asker) != Some(host) || host == names::HOST_IDENTITY {
        return Err(format!("{asker} is not the host {host}: a host asks with the identity that enroll gave it"));
    }
    if metadata["labels"][HOST_LABEL] != host || metadata["labels"][OPERATOR_LABEL].is_null() {
        return Err(format!("it needs the labels {OPERATOR_LABEL} and {HOST_LABEL}={host}"));
    }
    let pem = BASE64_STANDARD.decode(text(&spec["request"])).unwrap_or_default();
    let wanted = CertificateRequest::parse(&String::from_utf8_lossy(&pem)).map_err(|error| format!("{error:#}"))?;
    match wanted.common_name() {
        Some(CLIENT_NAME) if wanted.has_address() => Err("it asks for an IP address".into()),
        Some(CLIENT_NAME) => Ok((host, wanted)),
        _ => Err(format!("its CN must be {CLIENT_NAME}")),
    }
}

async fn has_endpoint(api: &Api, host: &str) -> Result<bool> {
    let Some(kind) = api.first_served(kinds::HOST_ENDPOINTS).await? else { return Ok(false) };
    // There is no field selector for the node, so the name that enroll gives is tried before the whole list.
    let mut found = api.get(&kind.named(host)).await?.is_some_and(|endpoint| endpoint["spec"]["node"] == host);
    if !found {
        api.list(kind, None, "", |endpoint| found |= endpoint["spec"]["node"] == host).await?;
    }
    Ok(found)
}
