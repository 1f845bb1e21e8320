//! Takes up a new credential. The old one is whole, and valid, until the new one has worked and is on disk.

use std::{
    convert::Infallible,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use http::{HeaderValue, Method};
use serde_json::json;
use serval_enrollment::{Envelope, HOSTS_NAMESPACE};
use serval_files::Files;
use tokio::time::sleep;
use tracing::{info, warn};

use crate::{
    cluster::ApiClient,
    files::{self, KubeconfigFile},
};

/// The first look comes within this time, so that a host that is rarely on still catches up.
const SOON: Duration = Duration::from_secs(600);

pub fn path(envelope: &str) -> String {
    format!("/api/v1/namespaces/{HOSTS_NAMESPACE}/configmaps/{envelope}")
}

pub async fn follow(kubeconfig: PathBuf, period: Duration) -> Infallible {
    sleep(period.min(SOON).mul_f64(rand::random())).await;
    loop {
        let pause = match fetch(&kubeconfig).await {
            Ok(is_new) => {
                is_new.then(|| info!("took up a new credential"));
                period
            }
            Err(error) => {
                warn!("cannot look for a new credential: {error:#}");
                period.min(SOON)
            }
        };
        sleep(pause.mul_f64(rand::random_range(0.5..1.5))).await;
    }
}

/// Returns whether a rotation was finished.
pub async fn fetch(kubeconfig: &Path) -> Result<bool> {
    let token_file = KubeconfigFile::Token.beside(kubeconfig);
    let note = KubeconfigFile::Spent.beside(kubeconfig);
    let mut api = ApiClient::load(kubeconfig)?;
    let token = Files::default().text(&token_file)?;
    let envelope = Envelope::to(token.trim());
    let mut spent = fs::read_to_string(&note).ok().filter(|name| name != envelope.name());
    if spent.is_none() {
        let stored = api.get(&path(envelope.name())).await?.found()?.unwrap_or_default();
        if let Some(contents) = envelope.open(&stored)? {
            api.access.authorization = Some(HeaderValue::try_from(format!("Bearer {}", contents.token))?);
            api.get(&path(envelope.name())).await?.ok().context("the new credential does not work")?;
            files::replace(&note, envelope.name())?;
            files::replace(&token_file, &contents.token)?;
            spent = Some(envelope.name().to_owned());
        }
    }
    let Some(name) = spent else { return Ok(false) };
    api.send(Method::DELETE, &path(&name), &json!({})).await?.found().context("cannot spend the old credential")?;
    fs::remove_file(&note).with_context(|| format!("cannot remove {}", note.display()))?;
    Ok(true)
}
