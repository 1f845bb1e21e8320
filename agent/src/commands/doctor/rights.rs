//! The checks of who this host is, and of what it may do.

use anyhow::Context;
use http::{Method, StatusCode};
use serde_json::json;

use super::check::{CheckResult, OrRemedy, fault};
use crate::cluster::{ApiClient, calico};

pub const MEND_RIGHTS: &str = "Apply the output of `servalctl manifests` again: it holds the hosts' roles.";
pub const SEE_GATEWAY: &str = "The fault is in the cluster: see `servalctl status` and the gateway's log.";

pub async fn token(api: &ApiClient, name: &str) -> CheckResult {
    let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
    let answer = api.send(Method::POST, "/apis/authentication.k8s.io/v1/selfsubjectreviews", &review).await;
    let answer = answer.or_remedy(SEE_GATEWAY)?;
    match answer.status {
        StatusCode::UNAUTHORIZED => fault(
            "the server does not accept this host's token: it was revoked, has expired or is for another cluster",
            format!("Run `servalctl enroll {name}`, and join with the string that it prints."),
        ),
        // A refusal is for the next check to explain, and a gateway without a cluster has no such route.
        StatusCode::FORBIDDEN | StatusCode::NOT_FOUND => Ok("not refused".into()),
        _ => {
            let review = answer.ok().or_remedy(SEE_GATEWAY)?;
            Ok(format!("accepted as {}", review["status"]["userInfo"]["username"].as_str().unwrap_or("a host")))
        }
    }
}

/// Felix loops for ever on a 403, and is content with a 404.
pub async fn felix_reads(api: &ApiClient, name: &str) -> CheckResult {
    let storage = calico::find(api).await.or_remedy(SEE_GATEWAY)?;
    let configuration = calico::configuration(api, storage, "default").await;
    configuration.context("reading Felix's configuration").or_remedy(MEND_RIGHTS)?;
    let calico = format!("/apis/{}", storage.stored);
    for path in [
        format!("{calico}/clusterinformations/default"),
        format!("{calico}/ippools?limit=1"),
        format!("/api/v1/nodes/{name}"),
    ] {
        let answer = api.get(&path).await.or_remedy(SEE_GATEWAY)?;
        answer.found().with_context(|| format!("reading {path}")).or_remedy(MEND_RIGHTS)?;
    }
    Ok("enough for Felix to start".into())
}
