//! `serval-agent failsafes`, for a host whose agent does not keep them itself: in legacy mode, or before it runs.

use anyhow::{Result, bail};

use crate::{api::Api, failsafes::Failsafes, felix, output, profile::Profile, say, settings::Host, state::State};

pub async fn run(mut host: Host) -> Result<()> {
    let api = Api::load(&host.kubeconfig)?;
    let mut profile = Profile::load(&host.kubeconfig)?;
    let state = State::open(&host)?;
    if profile.legacy.is_none() {
        host = felix::env::as_started(&state, host);
    }
    let failsafes = Failsafes::find(&api, &profile.name(&host), profile.legacy.as_ref()).await?;
    let is_new = profile.failsafes.replace(failsafes).as_ref() != profile.failsafes.as_ref();
    profile.save(&host.kubeconfig)?;
    let problem = felix::env::write(&state, &host, &profile)?;
    let path = state.path(felix::env::FILE);
    output::record("changed", is_new);
    say(&match is_new {
        true if profile.legacy.is_none() => "Noted new failsafe ports, which the agent applies.".to_owned(),
        true => format!("Wrote new failsafe ports into {}. Restart Felix to apply them.", path.display()),
        false => "The failsafe ports are up to date.".to_owned(),
    });
    match problem {
        Some(problem) => bail!(problem),
        None => Ok(()),
    }
}
