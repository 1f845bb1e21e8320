//! `servalctl rotate`. It can be cut short at any step and run again.

use anyhow::{Context, Result, bail};
use futures_util::{StreamExt, TryStreamExt, stream};
use serval_enrollment::{Contents, Envelope};
use serval_k8s::{
    api::{Api, Verb},
    kinds,
    object::MetadataOnly,
};
use serval_plan::names::HOSTS_NAMESPACE;

use super::{
    account::{self, Account, Credentials, Role},
    enroll::PARALLEL,
};

#[derive(Debug, clap::Args)]
pub struct Rotate {
    #[arg(required_unless_present = "all", value_name = "HOST", value_parser = account::host_name)]
    hosts: Vec<String>,

    /// Every enrolled host.
    #[arg(long, env = "SERVAL_ALL", conflicts_with = "hosts")]
    all: bool,
}

impl Rotate {
    pub async fn run(&self, api: &Api) -> Result<()> {
        let mut hosts = self.hosts.clone();
        if self.all {
            let note = |account: MetadataOnly| hosts.extend(account.metadata.name);
            api.list(kinds::SERVICE_ACCOUNT, Some(HOSTS_NAMESPACE), &Role::Host.selector(), note).await?;
        }
        hosts.sort();
        hosts.dedup();
        let rotations = stream::iter(&hosts).map(async |host| {
            rotate(&Account::require(api, host).await?).await.with_context(|| format!("cannot rotate {host}"))?;
            super::print(&format!("{host} has a new credential to fetch.\n"))
        });
        rotations.buffered(PARALLEL).try_collect().await
    }
}

async fn rotate(account: &Account<'_>) -> Result<()> {
    let Credentials { current: old, next: new } = account.credentials().await?;
    let old = old.context("it has no credential: enroll it")?;
    let envelope = Envelope::to(&account.token_of(&old).await?);
    let key = kinds::CONFIG_MAP.within(HOSTS_NAMESPACE, envelope.name());
    // Empty until the old credential is tied to it, so that no host takes the new one and leaves the old alive.
    let stored = match account.api.get(&key).await? {
        Some(MetadataOnly { metadata }) => metadata,
        None if new.is_some() => bail!("it has just fetched the last credential: run this again for another"),
        None => {
            account.add(kinds::CONFIG_MAP, envelope.name(), Role::Rotation, &MetadataOnly::default()).await?.metadata
        }
    };
    account::tie_to_envelope(account.api, &account::key_of(kinds::SECRET, &old.metadata), &stored).await?;
    let new = match new {
        Some(new) => new,
        None => account.add_credential().await?,
    };
    let contents = Contents { token: account.token_of(&new).await?, legacy: None };
    account.api.write(Verb::Merge, &key, &account::sealed(&envelope, &contents)?).await?;
    Ok(())
}
