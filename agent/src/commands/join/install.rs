//! Puts a credential to use on this host. Nothing is written until it is seen to work.

use std::{
    fs,
    path::{self, Path},
};

use anyhow::{Context, Result, ensure};
use http::{Method, StatusCode, Uri};
use serde_json::json;
use serval_cli::printable;
use serval_enrollment::{Envelope, EnvelopeContents};
use serval_files::Files;
use serval_kubeconfig::Access;

use crate::{
    cluster::ApiClient,
    commands::output::Output,
    config::{HostMode, HostProfile, StoredDirections, felix_env, profile, rotation},
    files::{self, KubeconfigFile, StateDir, StateFile},
    machine::{network, systemd},
    settings::HostSettings,
};

/// One run of `join`: the way to the server that its string names, the host, and where to report.
pub struct JoinAttempt<'o> {
    pub server: String,
    /// PEM.
    pub authorities: Option<String>,
    pub proxy: Option<String>,
    pub host: HostSettings,
    pub out: &'o mut Output,
}

impl JoinAttempt<'_> {
    pub fn with(&self, token: &str) -> Result<ApiClient> {
        ApiClient::new(Access::with_token(&self.server, self.authorities.clone(), token, self.proxy.clone())?)
    }

    pub fn unreachable(&self) -> String {
        format!("cannot reach {}", printable(&self.server))
    }

    /// This host's profile, if it has joined this server under `name`. It may have moved to another endpoint since.
    pub fn earlier(&self, name: &str) -> Option<HostProfile> {
        let kubeconfig = &self.host.kubeconfig;
        let is_same = ApiClient::load(kubeconfig)
            .is_ok_and(|api| self.server.parse().is_ok_and(|it: Uri| it == api.access.server))
            || StoredDirections::load(kubeconfig).has_left(&self.server);
        HostProfile::load(kubeconfig).ok().filter(|profile| is_same && profile.enrolled.as_deref() == Some(name))
    }

    /// Whether the server still accepts the credential of a host that has an [`Self::earlier`] profile.
    pub async fn accepts(&self) -> Result<bool> {
        let token = Files::default().text(&KubeconfigFile::Token.beside(&self.host.kubeconfig))?;
        // The string's endpoint and CAs may be gone by now.
        self.confirm_credential(&ApiClient::load(&self.host.kubeconfig)?, token.trim()).await
    }

    /// Tells the cluster that a machine has this credential, which ends the host's earlier ones. Returns whether the
    /// server accepts it.
    pub async fn confirm_credential(&self, api: &ApiClient, token: &str) -> Result<bool> {
        let path = rotation::path(&Envelope::join_marker_name(token));
        let answer = api.send(Method::DELETE, &path, &json!({})).await.with_context(|| self.unreachable())?;
        if answer.status == StatusCode::UNAUTHORIZED {
            return Ok(false);
        }
        answer.found().map(|_| true)
    }

    /// Writes the kubeconfig, the keys and Felix's settings. `origin` has the profile's group or envelope. Returns a
    /// client with the new credential.
    pub async fn install(&mut self, name: &str, origin: HostProfile, contents: &EnvelopeContents) -> Result<ApiClient> {
        let host = &self.host;
        let api = self.with(&contents.token)?;
        let mode = HostMode::of(contents);
        let failsafes = mode.find_failsafes(&api, name).await?;
        let write_keys = mode.obtain_keys(&api, name).await?;
        let earlier = HostProfile::load(&host.kubeconfig).unwrap_or_default();
        let profile = HostProfile {
            enrolled: Some(name.to_owned()),
            group: origin.group.or_else(|| self.earlier(name)?.group),
            envelope: origin.envelope,
            failsafes: Some(failsafes),
            mode,
            counted_connections: earlier.counted_connections.or(Some(network::counts_connections())),
        };

        let kubeconfig = path::absolute(&host.kubeconfig).context("--kubeconfig")?;
        ensure!(!kubeconfig.is_dir(), "--kubeconfig: {} is a folder", kubeconfig.display());
        files::create_folder(kubeconfig.parent().unwrap_or(&kubeconfig)).context("--kubeconfig")?;
        let state = StateDir::open(host).context("--state-dir")?;
        write_keys(&state, host)?;
        keep_foreign(&kubeconfig, self.out)?;
        let _ = fs::remove_file(KubeconfigFile::Directions.beside(&kubeconfig));
        let token_file = KubeconfigFile::Token.beside(&kubeconfig);
        files::replace(&token_file, &contents.token)?;
        profile.save(&kubeconfig)?;
        let text = serval_kubeconfig::print(&self.server, self.authorities.clone(), &token_file, self.proxy.as_deref());
        files::replace(&kubeconfig, &text)?;
        if let Some(problem) = felix_env::write(&state, host, &profile)? {
            self.out.say(&format!("Warning: {}.", printable(&problem)));
        }
        Ok(api)
    }

    /// Says that the host has joined: in this run if that has `changed` it, else in an earlier one.
    pub async fn announce(&mut self, name: &str, changed: bool) -> Result<()> {
        let (server, name) = (printable(&self.server), printable(name));
        self.out.record("host", name.as_str());
        self.out.record("server", server.as_str());
        self.out.record("changed", changed);
        if !changed {
            self.out.say(&format!("This host has joined {server} as {name} already, and keeps its credential."));
            return Ok(());
        }
        self.out.say(&format!("Joined {server} as {name}."));
        let env_file = StateDir::at(&self.host)?.path(StateFile::FelixEnv);
        let kubeconfig = path::absolute(&self.host.kubeconfig)?;
        self.out.say(&format!("Wrote {} and {}.", kubeconfig.display(), env_file.display()));
        self.out.say(&format!("Next: {}", systemd::commands_to_start().await));
        Ok(())
    }
}

/// A kubeconfig that no join wrote may hold the only copy of some other credential.
fn keep_foreign(kubeconfig: &Path, out: &mut Output) -> Result<()> {
    let is_ours = HostProfile::load(kubeconfig).is_ok_and(|profile| profile.enrolled.is_some());
    if is_ours || fs::metadata(kubeconfig).map_or(true, |file| file.len() == 0) {
        return Ok(());
    }
    let copy = profile::keep_copy(kubeconfig)?;
    out.say(&format!("Kept the old kubeconfig as {}.", copy.display()));
    Ok(())
}
