//! `serval-agent rotate`.

use anyhow::{Result, ensure};

use super::output::Output;
use crate::{
    config::{HostProfile, rotation},
    settings::HostSettings,
};

pub async fn run(host: HostSettings, out: &mut Output) -> Result<()> {
    let is_enrolled = HostProfile::load(&host.kubeconfig)?.enrolled.is_some();
    ensure!(is_enrolled, "{} is not from `serval-agent join`", host.kubeconfig.display());
    let is_new = rotation::fetch(&host.kubeconfig).await?;
    out.record("changed", is_new);
    out.say(match is_new {
        true => "Took up the new credential. The old one is spent.",
        false => "There is no new credential: `servalctl rotate` makes one.",
    });
    Ok(())
}
