//! Joining with one host's string, which is spent last.

use anyhow::{Context, Result, bail, ensure};
use http::{Method, StatusCode};
use serde_json::json;
use serval_cli::printable;
use serval_enrollment::{Envelope, JoinString};

use super::install::JoinAttempt;
use crate::{
    cluster::ApiResponse,
    config::{HostProfile, StoredDirections, rotation},
    machine::clock,
};

pub async fn run(join: &JoinString, mut attempt: JoinAttempt<'_>) -> Result<()> {
    let name = printable(&join.host);
    if let Some(other) = attempt.host.hostname.as_ref().filter(|other| **other != join.host) {
        bail!("the join string is for {name}, but --hostname is {other}");
    }
    let envelope = Envelope::to(&join.token);
    let answer = attempt.with(&join.token)?.get(&rotation::path(envelope.name())).await;
    // The server's clock decides, since a new host's may be anything.
    let has_expired = answer.as_ref().ok().and_then(|answer| answer.date).unwrap_or_else(clock::now) >= join.expires;
    let is_spent = answer.as_ref().is_ok_and(|answer| {
        [StatusCode::UNAUTHORIZED, StatusCode::NOT_FOUND].contains(&answer.status) && answer.body["kind"] == "Status"
    });
    let has_joined =
        attempt.earlier(&join.host).is_some_and(|earlier| earlier.envelope.as_deref() == Some(envelope.name()));
    let is_dropped = answer.is_err() && StoredDirections::load(&attempt.host.kubeconfig).has_left(&attempt.server);
    if (has_expired || is_spent || is_dropped) && has_joined && attempt.accepts().await? {
        return attempt.announce(&join.host, false).await;
    }
    let again = format!("run `servalctl enroll {name}` for a new one");
    ensure!(!has_expired, "the join string expired on {}: {again}", clock::date(join.expires));
    ensure!(!is_spent, "the join string has already been used, or was replaced or revoked: {again}");
    let answer = answer.with_context(|| attempt.unreachable())?;
    let contents = envelope.open(&answer.ok()?)?.context("the server's answer holds no credential")?;

    let origin = HostProfile { envelope: Some(envelope.name().to_owned()), ..HostProfile::default() };
    let api = attempt.install(&join.host, origin, &contents).await?;
    let unspent = "the join string is not spent yet: run this again";
    attempt.confirm_credential(&api, &contents.token).await.context(unspent)?;
    let spent = api.send(Method::DELETE, &rotation::path(envelope.name()), &json!({})).await;
    let spent = spent.and_then(ApiResponse::found).context(unspent)?;
    ensure!(spent.is_some(), "someone else used the join string meanwhile: revoke {name} and enroll it again");
    attempt.announce(&join.host, true).await
}
