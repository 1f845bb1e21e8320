//! `serval-agent join`. Nothing is written until the credential is seen to work, and the string is spent last.

use std::{
    fs,
    io::Read,
    path::{self, Path},
};

use anyhow::{Context, Result, bail, ensure};
use http::StatusCode;
use hyper_util::client::proxy::matcher::Matcher;
use serde_json::json;
use serval_enrollment::{Envelope, JoinString, printable};
use serval_kubeconfig::Access;

use crate::{
    api::{self, Api},
    certificate,
    failsafes::Failsafes,
    felix, keys, machine,
    profile::{self, Profile},
    rotation, say,
    settings::Join,
    state::{self, State},
    systemd,
};

pub async fn run(Join { string, proxy, host }: Join) -> Result<()> {
    let join: JoinString = read(string)?.parse()?;
    let name = printable(&join.host);
    if let Some(other) = host.hostname.as_ref().filter(|other| **other != join.host) {
        bail!("the join string is for {name}, but --hostname is {other}");
    }
    let proxy = proxy.or_else(|| proxy_from_environment(&join.server));
    let reach = |token: &str| Api::new(Access::with_token(&join.server, join.authorities_pem(), token, proxy.clone())?);

    let (visitor, envelope) = (reach(&join.token)?, Envelope::to(&join.token));
    let answer = visitor.get(&rotation::path(envelope.name())).await;
    // The server's clock decides, since a new host's may be anything.
    let now = answer.as_ref().ok().and_then(|answer| answer.date).unwrap_or_else(api::now);
    let again = format!("run `servalctl enroll {name}` for a new one");
    ensure!(now < join.expires, "the join string expired on {}: {again}", api::date(join.expires));
    let answer = answer.with_context(|| format!("cannot reach {}", printable(&join.server)))?;
    let is_spent =
        [StatusCode::UNAUTHORIZED, StatusCode::NOT_FOUND].contains(&answer.status) && answer.body["kind"] == "Status";
    if is_spent {
        // A join that was cut off after its last request is complete.
        let has_joined =
            Profile::load(&host.kubeconfig).is_ok_and(|profile| profile.enrolled.as_ref() == Some(&join.host));
        let joined =
            if has_joined { "this host has joined, and if `serval-agent doctor` refuses its token, " } else { "" };
        bail!("the join string has already been used, or was replaced or revoked: {joined}{again}");
    }
    let contents = envelope.open(&answer.ok()?)?.context("the server's answer holds no credential")?;

    let api = reach(&contents.token)?;
    let failsafes = Failsafes::find(&api, &join.host, contents.legacy.as_ref()).await?;
    let issued = match &contents.legacy {
        Some(_) => Some(certificate::request(&api, &join.host, rcgen::KeyPair::generate()?).await?),
        None => None,
    };
    let earlier = Profile::load(&host.kubeconfig).unwrap_or_default();
    let profile = Profile {
        enrolled: Some(join.host.clone()),
        failsafes: Some(failsafes),
        legacy: contents.legacy,
        counted_connections: earlier.counted_connections.or(Some(machine::counts_connections())),
    };

    let kubeconfig = path::absolute(&host.kubeconfig).context("--kubeconfig")?;
    ensure!(!kubeconfig.is_dir(), "--kubeconfig: {} is a folder", kubeconfig.display());
    state::create_folder(kubeconfig.parent().unwrap_or(&kubeconfig)).context("--kubeconfig")?;
    let state = State::open(&host).context("--state-dir")?;
    match issued.zip(profile.legacy.as_ref()) {
        Some((issued, typha)) => issued.save(&state, typha)?,
        None if host.plaintext => {}
        None => _ = keys::load_or_create(&state, host.listen.ip())?,
    }
    keep_foreign(&kubeconfig)?;
    let token_file = profile::token_file(&kubeconfig);
    state::replace(&token_file, &contents.token)?;
    profile.save(&kubeconfig)?;
    let text = serval_kubeconfig::print(&join.server, join.authorities_pem(), &token_file, proxy.as_deref());
    state::replace(&kubeconfig, &text)?;
    if let Some(problem) = felix::env::write(&state, &host, &profile)? {
        say(&format!("Warning: {}.", printable(&problem)));
    }

    let spent = api.send(http::Method::DELETE, &rotation::path(envelope.name()), &json!({})).await;
    let spent = spent.and_then(api::Answer::found).context("the join string is not spent yet: run this again")?;
    ensure!(spent.is_some(), "someone else used the join string meanwhile: revoke {name} and enroll it again");
    say(&format!("Joined {} as {name}.", printable(&join.server)));
    say(&format!("Wrote {} and {}.", kubeconfig.display(), state.path(felix::env::FILE).display()));
    say(&format!("Next: {}", systemd::commands_to_start().await));
    Ok(())
}

/// A kubeconfig that no join wrote may hold the only copy of some other credential.
fn keep_foreign(kubeconfig: &Path) -> Result<()> {
    let is_ours = Profile::load(kubeconfig).is_ok_and(|profile| profile.enrolled.is_some());
    if is_ours || fs::metadata(kubeconfig).map_or(true, |file| file.len() == 0) {
        return Ok(());
    }
    let copy = profile::beside(kubeconfig, &format!("before-{}", api::now()));
    fs::copy(kubeconfig, &copy).with_context(|| format!("cannot keep the old kubeconfig as {}", copy.display()))?;
    say(&format!("Kept the old kubeconfig as {}.", copy.display()));
    Ok(())
}

fn read(argument: String) -> Result<String> {
    if argument != "-" {
        return Ok(argument);
    }
    let mut bytes = Vec::new();
    // Twice the limit and more, for UTF-16.
    std::io::stdin()
        .take(3 * JoinString::MAX_BYTES as u64)
        .read_to_end(&mut bytes)
        .context("cannot read standard input")?;
    Ok(serval_files::decode(&bytes))
}

/// The variable as it stands, with any password. Neither the service nor Felix has this shell's environment.
fn proxy_from_environment(server: &str) -> Option<String> {
    Matcher::from_env().intercept(&server.parse().ok()?)?;
    let values = ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"].map(std::env::var);
    let url = values.into_iter().flatten().find(|url| !url.is_empty())?;
    Some(if url.contains("://") { url } else { format!("http://{url}") })
}
