//! Joining with one host's string, which is spent last.

use anyhow::{Context, Result, bail, ensure};
use http::{Method, StatusCode};
use serde_json::json;
use serval_cli::printable;
use serval_enrollment::{Envelope, JoinString};

use super::install::Entrance;
use crate::{api, directions::Notes, profile::Profile, rotation, settings::Host};

pub async fn run(join: &JoinString, entrance: &Entrance, host: &Host) -> Result<()> {
    let name = printable(&join.host);
    if let Some(other) = host.hostname.as_ref().filter(|other| **other != join.host) {
        bail!("the join string is for {name}, but --hostname is {other}");
    }
    let envelope = Envelope::to(&join.token);
    let answer = entrance.with(&join.token)?.get(&rotation::path(envelope.name())).await;
    // The server's clock decides, since a new host's may be anything.
    let has_expired = answer.as_ref().ok().and_then(|answer| answer.date).unwrap_or_else(api::now) >= join.expires;
    let is_spent = answer.as_ref().is_ok_and(|answer| {
        [StatusCode::UNAUTHORIZED, StatusCode::NOT_FOUND].contains(&answer.status) && answer.body["kind"] == "Status"
    });
    // An older agent did not note which string it joined with.
    let was_this_string = |earlier: Profile| {
        earlier
            .envelope
            .as_deref()
            .map_or(is_spent && !has_expired && earlier.group.is_none(), |name| name == envelope.name())
    };
    let has_joined = entrance.earlier(&join.host, host).is_some_and(was_this_string);
    let is_dropped = answer.is_err() && Notes::load(&host.kubeconfig).has_left(&entrance.server);
    if (has_expired || is_spent || is_dropped) && has_joined && entrance.accepts(host).await? {
        entrance.announce_no_change(&join.host);
        return Ok(());
    }
    let again = format!("run `servalctl enroll {name}` for a new one");
    ensure!(!has_expired, "the join string expired on {}: {again}", api::date(join.expires));
    ensure!(!is_spent, "the join string has already been used, or was replaced or revoked: {again}");
    let answer = answer.with_context(|| entrance.unreachable())?;
    let contents = envelope.open(&answer.ok()?)?.context("the server's answer holds no credential")?;

    let origin = Profile { envelope: Some(envelope.name().to_owned()), ..Profile::default() };
    let api = entrance.install(&join.host, origin, &contents, host).await?;
    let unspent = "the join string is not spent yet: run this again";
    entrance.end_vacancy(&api, &contents.token).await.context(unspent)?;
    let spent = api.send(Method::DELETE, &rotation::path(envelope.name()), &json!({})).await;
    let spent = spent.and_then(api::Answer::found).context(unspent)?;
    ensure!(spent.is_some(), "someone else used the join string meanwhile: revoke {name} and enroll it again");
    entrance.announce(&join.host, host).await
}
