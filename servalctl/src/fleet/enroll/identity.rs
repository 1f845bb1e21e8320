//! Which credential a host is to get, and the join string that leads to it.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use serde::Serialize;
use serval_enrollment::{Envelope, EnvelopeContents, JoinString};
use serval_fleet::{
    account::{self, Credentials, HostAccount, ObjectRole},
    tokens,
};
use serval_k8s::{
    kinds,
    object::{MetadataOnly, text_map},
};
use serval_plan::names;

use crate::fleet::join_target::JoinTarget;

#[derive(Debug, clap::Args)]
pub struct JoinOptions {
    /// Print no join string for a host that has joined already.
    #[arg(long, env = "SERVAL_SKIP_JOINED")]
    skip_joined: bool,

    /// Make a new credential, for a machine that is imaged again. The old one ends when the new one has joined.
    #[arg(long, env = "SERVAL_NEW_CREDENTIAL", conflicts_with = "skip_joined")]
    new_credential: bool,

    /// How long the join string lasts. The cluster's limit on tokens may shorten it.
    #[arg(long, env = "SERVAL_TTL", value_name = "DURATION", default_value = "1h", value_parser = serval_cli::duration)]
    ttl: Duration,
}

/// What became of a host's credential.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Credential {
    Created,
    Kept,
    /// As was asked, or because the old one no longer works.
    Replaced,
}

/// There is no join string for a host that is left alone.
pub async fn invite(
    account: &HostAccount<'_>,
    is_new: bool,
    target: &JoinTarget,
    options: &JoinOptions,
) -> Result<(Credential, Option<JoinString>)> {
    let earlier = if is_new { Credentials::default() } else { account.credentials().await? };
    let mut working = None;
    if let Some(secret) = earlier.current().filter(|_| !options.new_credential) {
        working = tokens::working(account.api, secret).await?;
    }
    if options.skip_joined && working.is_some() && !account.awaits_join().await? {
        return Ok((Credential::Kept, None));
    }
    if !is_new {
        account.cancel_joins().await?;
    }
    let (credential, token) = match working {
        Some(token) => (Credential::Kept, token),
        None if is_new => (Credential::Created, account.replace_credentials(earlier, true).await?),
        None => (Credential::Replaced, account.replace_credentials(earlier, false).await?),
    };
    let contents = EnvelopeContents { token, legacy: target.legacy.clone() };
    Ok((credential, Some(join_string(account, target, &contents, options.ttl).await?)))
}

/// The string's token is that of a temporary account, so it can never ask for anything as the host.
async fn join_string(
    account: &HostAccount<'_>,
    target: &JoinTarget,
    contents: &EnvelopeContents,
    ttl: Duration,
) -> Result<JoinString> {
    let name = format!("join-{:016x}", rand::random::<u64>());
    let temporary = account.add(kinds::SERVICE_ACCOUNT, &name, ObjectRole::Join, &MetadataOnly::default()).await?;
    let temporary = kinds::SERVICE_ACCOUNT.at(&temporary.metadata);
    let (token, expires) = tokens::request(account.api, &temporary, ttl).await?;
    // By the API server's clock, where it was asked for more than the string is to last.
    let expires = expires - i64::try_from(tokens::SHORTEST_LIFETIME.as_secs().saturating_sub(ttl.as_secs()))?;

    let envelope = Envelope::to(&token);
    let mut body = account::sealed(&envelope, contents)?;
    body.metadata.annotations = text_map([
        (names::EXPIRES, &Timestamp::from_second(expires)?.to_string()),
        (names::LEADS_TO, &target.leads_to()),
    ]);
    let stored = account.add(kinds::CONFIG_MAP, envelope.name(), ObjectRole::Join, &body).await?;
    account::tie_to(account.api, &temporary, &stored.metadata).await?;
    let (server, authorities) = (target.server.clone(), target.authorities.clone());
    Ok(JoinString { server, host: account.host.to_owned(), expires, authorities, token })
}
