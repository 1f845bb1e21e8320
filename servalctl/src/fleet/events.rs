//! Leaves Kubernetes Events for what a command has changed, in the name of whoever runs it.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;
use serval_cli::printable;
use serval_fleet::events::HostChange;
use serval_k8s::{
    api::{Api, Verb},
    kinds,
};

/// Set at the first failure, after which this process tries no more.
static HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// `hosts` are those that have really changed, and `detail` may be empty. A failure is only a warning, since the
/// change has been made.
pub async fn record(api: &Api, change: HostChange, hosts: &[&str], detail: &str) {
    if hosts.is_empty() || HAS_FAILED.load(Ordering::Relaxed) {
        return;
    }
    let user = caller(api).await.unwrap_or_else(|| "an unknown user".to_owned());
    let detail = printable(&if detail.is_empty() { format!("by {user}") } else { format!("by {user}; {detail}") });
    if let Err(failure) = change.record(api, hosts, &detail).await {
        HAS_FAILED.store(true, Ordering::Relaxed);
        eprintln!("Warning: the change is made, but leaves no Event: {}.", printable(&failure.message));
    }
}

/// The user's name, as the API server sees it. Everybody may ask that, from Kubernetes 1.28 on.
async fn caller(api: &Api) -> Option<String> {
    let kind = kinds::SELF_REVIEW;
    let question = json!({"apiVersion": kind.api_version, "kind": kind.name});
    let review = api.write(Verb::Create, &kind.named(""), &question).await.ok()?;
    Some(review.data["status"]["userInfo"]["username"].as_str()?.to_owned())
}
