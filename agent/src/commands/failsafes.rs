//! `serval-agent failsafes`, for a host whose agent does not keep them itself: in legacy mode, or before it runs.

use anyhow::{Result, bail};

use super::output::Output;
use crate::{
    cluster::ApiClient,
    config::{HostProfile, felix_env},
    files::{StateDir, StateFile},
    settings::HostSettings,
};

pub async fn run(host: HostSettings, out: &mut Output) -> Result<()> {
    let api = ApiClient::load(&host.kubeconfig)?;
    let mut profile = HostProfile::load(&host.kubeconfig)?;
    let state = StateDir::open(&host)?;
    let host = profile.mode.as_started(&state, host);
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
