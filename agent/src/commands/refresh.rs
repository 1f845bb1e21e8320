//! The commands that do at once what a running agent does from time to time.

use anyhow::{Result, bail, ensure};

use super::output::Output;
use crate::{
    cluster::ApiClient,
    config::{HostProfile, felix_env, rotation},
    files::{StateDir, StateFile},
    settings::HostSettings,
};

/// `serval-agent failsafes`, for a host whose agent does not keep them itself: in legacy mode, or before it runs.
pub async fn failsafes(host: HostSettings, out: &mut Output) -> Result<()> {
    let api = ApiClient::load(&host.kubeconfig)?;
    let mut profile = HostProfile::load(&host.kubeconfig)?;
    let state = StateDir::open(&host)?;
    let host = felix_env::as_started(&state, &profile, host);
    let failsafes = profile.mode.find_failsafes(&api, &profile.name(&host)).await?;
    let is_new = profile.failsafes.replace(failsafes).as_ref() != profile.failsafes.as_ref();
    profile.save(&host.kubeconfig)?;
    let problem = felix_env::write(&state, &host, &profile)?;
    out.record("changed", is_new);
    out.say(&match is_new {
        true => profile.mode.describe_new_failsafes(&state.path(StateFile::FelixEnv)),
        false => "The failsafe ports are up to date.".to_owned(),
    });
    match problem {
        Some(problem) => bail!(problem),
        None => Ok(()),
    }
}

/// `serval-agent rotate`.
pub async fn rotate(host: HostSettings, out: &mut Output) -> Result<()> {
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
