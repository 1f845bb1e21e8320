//! `servalctl revoke`.

use anyhow::{Context, Result};
use serval_k8s::{api::Api, calico::HostEndpoint};

use super::{
    account::{self, Account},
    calico,
};

#[derive(Debug, clap::Args)]
pub struct Revoke {
    #[arg(required = true, value_name = "HOST", value_parser = account::host_name)]
    hosts: Vec<String>,

    /// Also delete the HostEndpoint of the same name, so that policy on other endpoints stops matching the host.
    #[arg(long, env = "SERVAL_DELETE_ENDPOINT")]
    delete_endpoint: bool,
}

impl Revoke {
    pub async fn run(&self, api: &Api) -> Result<()> {
        // Whatever else fails, every host that can be cut off is.
        let mut outcome = Ok(());
        for host in &self.hosts {
            let revoked = self.revoke(api, host).await;
            if let (Err(error), Err(_)) = (&revoked, &outcome) {
                eprintln!("{error:#}");
            }
            outcome = outcome.and(revoked);
        }
        outcome
    }

    async fn revoke(&self, api: &Api, host: &str) -> Result<()> {
        let account = match self.delete_endpoint {
            true => Account::find(api, host).await?,
            false => Some(Account::require(api, host).await?),
        };
        if let Some(account) = &account {
            account.delete().await.with_context(|| format!("cannot revoke {host}"))?;
            println!("Revoked {host}.");
            account.cancel_joins().await?;
        }
        if !self.delete_endpoint {
            eprintln!("Any HostEndpoint stays, and policy still matches its labels; --delete-endpoint removes it.");
            return Ok(());
        }
        let key = calico::writable(api).await?.named(host);
        match api.get::<HostEndpoint>(&key).await?.filter(|endpoint| endpoint.spec.node == host) {
            Some(endpoint) => api.delete(&key, endpoint.metadata.uid).await?,
            None => return account.map(drop).with_context(|| format!("{host} has no identity and no HostEndpoint")),
        }
        println!("Deleted {key}.");
        Ok(())
    }
}
