//! Where a host joins, and whom it should trust there.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use serval_enrollment::{JoinString, LegacyTypha, Trust};
use serval_files::Files;
use serval_k8s::{
    api::{self, Api},
    kinds,
    object::{config_text, secret_text},
};
use serval_plan::{address::Address, mode::Mode, names};
use serval_report::HostReport;

use crate::cluster::{self, Location};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Where hosts join")]
pub struct JoinFlags {
    /// The address that hosts use [default: spec.endpoint; in legacy mode, this kubeconfig's API server]
    #[arg(long, env = "SERVAL_SERVER", value_name = "URL", value_parser = server)]
    server: Option<String>,

    /// The CA to pin, where something in front of the gateway ends TLS [default: the gateway's own]
    #[arg(long, env = "SERVAL_CA_FILE", value_name = "FILE")]
    ca_file: Option<PathBuf>,

    /// Pin no CA: hosts check the server against their own public ones.
    #[arg(long, env = "SERVAL_PUBLIC_CA", conflicts_with = "ca_file")]
    public_ca: bool,

    #[command(flatten)]
    location: Location,
}

fn server(url: &str) -> Result<String, &'static str> {
    let valid = url.starts_with("https://") && Address::of_url(url).is_some();
    valid.then(|| url.trim_end_matches('/').to_owned()).ok_or("expected https://host[:port][/path]")
}

pub struct JoinTarget {
    pub server: String,
    pub authorities: Vec<Vec<u8>>,
    pub mode: Mode,
    pub legacy: Option<LegacyTypha>,
}

impl JoinTarget {
    /// The value of [`names::LEADS_TO`] for a string that is printed now.
    pub fn leads_to(&self) -> String {
        let trusts = Some(Trust(self.authorities.clone()).fingerprints());
        json!(HostReport { endpoint: Some(self.server.clone()), trusts, ..HostReport::default() }).to_string()
    }
}

impl JoinFlags {
    pub async fn find(&self, api: &Api) -> Result<JoinTarget> {
        let namespace = self.location.namespace(api).await?;
        let resource = cluster::resource(api).await?.as_ref().map(cluster::valid).transpose()?;
        let mode = resource.as_ref().map(|resource| resource.mode).unwrap_or_default();
        let bundle = async |file: &str| {
            let key = kinds::CONFIG_MAP.within(&namespace, names::CA_BUNDLE);
            let missing = || format!("{key} does not exist yet: `servalctl status` says why");
            let bundles = api.get(&key).await?.with_context(missing)?;
            anyhow::Ok(config_text(&bundles, file).unwrap_or_default().to_owned())
        };

        let (mut legacy, mut api_server) = (None, None);
        if let Some(Address { host, port }) = resource.as_ref().and_then(|resource| resource.typha_endpoint.clone()) {
            legacy = Some(LegacyTypha { host, port, ca: bundle(names::TYPHA_CA_KEY).await? });
            api_server = Some(api::config().await?);
        }
        let server = (self.server.clone())
            .or(api_server.as_ref().map(|config| config.cluster_url.to_string()))
            .or(resource.as_ref().map(|resource| resource.spec.endpoint.clone()))
            .context("there is no NonClusterHost to say where hosts join: apply one, or give --server")?;

        let serving_secret = resource.and_then(|resource| resource.spec.serving_secret_name);
        // During a change of the CA, a string pins both.
        let directions = cluster::directions(api).await.ok().flatten().map(|(directions, _)| directions);
        let both = directions.filter(|directions| directions.is_changing).map(|directions| directions.authorities.0);
        let authorities = match (&self.ca_file, api_server, serving_secret) {
            _ if self.public_ca => Vec::new(),
            (Some(path), _, _) => Files::default().parse(path, authorities).context("--ca-file")?,
            (None, Some(config), _) => config.root_cert.unwrap_or_default(),
            (None, None, _) if both.is_some() => both.unwrap_or_default(),
            (None, None, Some(name)) => {
                let key = kinds::SECRET.within(&namespace, &name);
                let ca = api.get(&key).await?.and_then(|secret| secret_text(&secret, names::CA_KEY));
                authorities(&ca.with_context(|| format!("{key} has no ca.crt to pin: give --ca-file or --public-ca"))?)?
            }
            (None, None, None) => authorities(&bundle(names::CA_KEY).await?)?,
        };
        let most = JoinString::MAX_AUTHORITIES;
        ensure!(authorities.len() <= most, "a join string pins at most {most} CAs: give --ca-file or --public-ca");
        Ok(JoinTarget { server: server.trim_end_matches('/').to_owned(), authorities, mode, legacy })
    }
}

fn authorities(pem: &str) -> Result<Vec<Vec<u8>>> {
    Ok(serval_plan::pki::Certificates::parse(pem)?.as_trust().0)
}
