//! Puts a credential to use on this host. Nothing is written until it is seen to work.

use std::{
    fs,
    path::{self, Path},
};

use anyhow::{Context, Result, ensure};
use http::{Method, StatusCode, Uri};
use serde_json::json;
use serval_cli::printable;
use serval_enrollment::{Contents, Envelope};
use serval_files::Files;
use serval_kubeconfig::Access;

use crate::{
    api::Api,
    certificate,
    directions::{NOTES, Notes},
    failsafes::Failsafes,
    felix, keys, machine, output,
    profile::{self, Profile},
    rotation, say,
    settings::Host,
    state::{self, State},
    systemd,
};

/// The way to the server that a join string names.
pub struct Entrance {
    pub server: String,
    /// PEM.
    pub authorities: Option<String>,
    pub proxy: Option<String>,
}

impl Entrance {
    pub fn with(&self, token: &str) -> Result<Api> {
        Api::new(Access::with_token(&self.server, self.authorities.clone(), token, self.proxy.clone())?)
    }

    pub fn unreachable(&self) -> String {
        format!("cannot reach {}", printable(&self.server))
    }

    /// This host's profile, if it has joined this server under `name`. It may have moved to another endpoint since.
    pub fn earlier(&self, name: &str, host: &Host) -> Option<Profile> {
        let is_same = Api::load(&host.kubeconfig)
            .is_ok_and(|api| self.server.parse().is_ok_and(|it: Uri| it == api.access.server))
            || Notes::load(&host.kubeconfig).has_left(&self.server);
        Profile::load(&host.kubeconfig).ok().filter(|profile| is_same && profile.enrolled.as_deref() == Some(name))
    }

    /// Whether the server still accepts the credential of a host that has an [`Self::earlier`] profile.
    pub async fn accepts(&self, host: &Host) -> Result<bool> {
        let token = Files::default().text(&profile::token_file(&host.kubeconfig))?;
        // The string's endpoint and CAs may be gone by now.
        self.end_vacancy(&Api::load(&host.kubeconfig)?, token.trim()).await
    }

    /// Tells the cluster that a machine has this credential, which ends the host's earlier ones. Returns whether the
    /// server accepts it.
    pub async fn end_vacancy(&self, api: &Api, token: &str) -> Result<bool> {
        let path = rotation::path(&Envelope::vacancy_name(token));
        let answer = api.send(Method::DELETE, &path, &json!({})).await.with_context(|| self.unreachable())?;
        if answer.status == StatusCode::UNAUTHORIZED {
            return Ok(false);
        }
        answer.found().map(|_| true)
    }

    /// Writes the kubeconfig, the keys and Felix's settings. `origin` has the profile's group or envelope. Returns a
    /// client with the new credential.
    pub async fn install(&self, name: &str, origin: Profile, contents: &Contents, host: &Host) -> Result<Api> {
        let api = self.with(&contents.token)?;
        let failsafes = Failsafes::find(&api, name, contents.legacy.as_ref()).await?;
        let issued = match &contents.legacy {
            Some(_) => Some(certificate::request(&api, name, rcgen::KeyPair::generate()?).await?),
            None => None,
        };
        let earlier = Profile::load(&host.kubeconfig).unwrap_or_default();
        let profile = Profile {
            enrolled: Some(name.to_owned()),
            group: origin.group.or_else(|| self.earlier(name, host)?.group),
            envelope: origin.envelope,
            failsafes: Some(failsafes),
            legacy: contents.legacy.clone(),
            counted_connections: earlier.counted_connections.or(Some(machine::counts_connections())),
        };

        let kubeconfig = path::absolute(&host.kubeconfig).context("--kubeconfig")?;
        ensure!(!kubeconfig.is_dir(), "--kubeconfig: {} is a folder", kubeconfig.display());
        state::create_folder(kubeconfig.parent().unwrap_or(&kubeconfig)).context("--kubeconfig")?;
        let state = State::open(host).context("--state-dir")?;
        match issued.zip(profile.legacy.as_ref()) {
            Some((issued, typha)) => issued.save(&state, typha)?,
            None if host.plaintext => {}
            None => _ = keys::load_or_create(&state, host.listen.ip())?,
        }
        keep_foreign(&kubeconfig)?;
        let _ = fs::remove_file(profile::beside(&kubeconfig, NOTES));
        let token_file = profile::token_file(&kubeconfig);
        state::replace(&token_file, &contents.token)?;
        profile.save(&kubeconfig)?;
        let text = serval_kubeconfig::print(&self.server, self.authorities.clone(), &token_file, self.proxy.as_deref());
        state::replace(&kubeconfig, &text)?;
        if let Some(problem) = felix::env::write(&state, host, &profile)? {
            say(&format!("Warning: {}.", printable(&problem)));
        }
        Ok(api)
    }

    pub async fn announce(&self, name: &str, host: &Host) -> Result<()> {
        self.record(name, true);
        say(&format!("Joined {} as {}.", printable(&self.server), printable(name)));
        let env_file = State::at(host)?.path(felix::env::FILE);
        say(&format!("Wrote {} and {}.", path::absolute(&host.kubeconfig)?.display(), env_file.display()));
        say(&format!("Next: {}", systemd::commands_to_start().await));
        Ok(())
    }

    pub fn announce_no_change(&self, name: &str) {
        self.record(name, false);
        say(&format!(
            "This host has joined {} as {} already, and keeps its credential.",
            printable(&self.server),
            printable(name)
        ));
    }

    fn record(&self, name: &str, changed: bool) {
        output::record("host", printable(name));
        output::record("server", printable(&self.server));
        output::record("changed", changed);
    }
}

/// A kubeconfig that no join wrote may hold the only copy of some other credential.
fn keep_foreign(kubeconfig: &Path) -> Result<()> {
    let is_ours = Profile::load(kubeconfig).is_ok_and(|profile| profile.enrolled.is_some());
    if is_ours || fs::metadata(kubeconfig).map_or(true, |file| file.len() == 0) {
        return Ok(());
    }
    let copy = profile::keep_copy(kubeconfig)?;
    say(&format!("Kept the old kubeconfig as {}.", copy.display()));
    Ok(())
}
