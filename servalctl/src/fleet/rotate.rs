//! `servalctl rotate`. It can be cut short at any step and run again.

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use serval_enrollment::{Envelope, EnvelopeContents};
use serval_fleet::{
    account::{self, HostAccount, ObjectRole},
    parallel, tokens,
};
use serval_k8s::{
    api::{Api, Verb},
    kinds,
    object::MetadataOnly,
};
use serval_plan::names::HOSTS_NAMESPACE;

use super::stored_hosts;
use crate::output::{OutputFormat, first_failure};

#[derive(Debug, clap::Args)]
pub struct Rotate {
    /// The hosts' names.
    #[arg(required_unless_present = "all", value_name = "HOST", value_parser = account::host_name)]
    hosts: Vec<String>,

    /// Every enrolled host.
    #[arg(long, env = "SERVAL_ALL", conflicts_with = "hosts")]
    all: bool,

    #[command(flatten)]
    format: OutputFormat,
}

impl Rotate {
    pub async fn run(&self, api: &Api) -> Result<()> {
        let mut hosts = self.hosts.clone();
        if self.all {
            hosts.extend(stored_hosts::hosts_with(api, kinds::SERVICE_ACCOUNT, ObjectRole::Host).await?);
        }
        hosts.sort();
        hosts.dedup();
        // One host that cannot be rotated does not keep the others from it.
        let rotations = parallel::each(&hosts, async |host| {
            let account = HostAccount::find(api, host).await?.with_context(|| account::not_enrolled(host))?;
            rotate(&account).await.with_context(|| format!("cannot rotate {host}"))?;
            self.format.say(&format!("{host} has a new credential to fetch.")).map(|()| host)
        });
        let results = rotations.await;
        let rotated = Vec::from_iter(results.iter().flatten().map(|host| json!({"host": host})));
        let failures = results.into_iter().filter_map(Result::err).collect();
        self.format.conclude(json!({"hosts": rotated}), first_failure(failures))
    }
}

async fn rotate(account: &HostAccount<'_>) -> Result<()> {
    let (api, credentials) = (account.api, account.credentials().await?);
    ensure!(
        credentials.replaced.is_empty(),
        "it has a new credential from `enroll`, which no machine has joined with yet"
    );
    let old = credentials.current().context("it has no single credential: enroll it")?;
    let new = credentials.rotating.as_ref().and(credentials.lasting.first());
    let envelope = Envelope::to(&tokens::of(api, old).await?);
    let key = kinds::CONFIG_MAP.within(HOSTS_NAMESPACE, envelope.name());
    // Empty until the old credential is tied to it, so that no host takes the new one and leaves the old alive.
    let stored = match api.get(&key).await? {
        Some(MetadataOnly { metadata }) => metadata,
        None if new.is_some() => bail!("it has just fetched the last credential: run this again for another"),
        None => {
            account
                .add(kinds::CONFIG_MAP, envelope.name(), ObjectRole::Rotation, &MetadataOnly::default())
                .await?
                .metadata
        }
    };
    account::tie_to(api, &kinds::SECRET.at(&old.metadata), &stored).await?;
    let new = match new {
        Some(new) => new.clone(),
        None => account.add_credential(None).await?,
    };
    let contents = EnvelopeContents { token: tokens::of_new(api, &new).await?, legacy: None };
    account.announce_credential(&new).await?;
    api.write(Verb::Merge, &key, &account::sealed(&envelope, &contents)?).await?;
    Ok(())
}
