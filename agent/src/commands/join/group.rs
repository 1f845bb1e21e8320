//! Joining with a group's string: the machine posts a claim, and waits for the controller's answer.

use std::{
    collections::BTreeSet,
    fs,
    io::ErrorKind,
    net::IpAddr,
    path::{self, Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use http::{Method, StatusCode};
use rand::seq::IteratorRandom;
use serde_json::{Value, json};
use serval_backoff::Backoff;
use serval_cli::printable;
use serval_enrollment::{Claim, ClaimKey, GroupString, Reason, Verdict};
use tokio::time::{Instant, sleep};

use super::install::JoinAttempt;
use crate::{
    cluster::{ApiClient, ApiResponse},
    config::{HostProfile, Membership},
    files::{self, KubeconfigFile},
    machine::network,
};

/// Between two looks at a claim, or two attempts to post one.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(300), Duration::from_secs(8));

pub async fn run(join: &GroupString, mut attempt: JoinAttempt<'_>, given: &[IpAddr], patience: Duration) -> Result<()> {
    let name = attempt.host.hostname.take().unwrap_or_else(serval_relay::hostname);
    let name = name.trim_end_matches('.').to_ascii_lowercase();
    let key_file = path::absolute(KubeconfigFile::ClaimKey.beside(&attempt.host.kubeconfig)).context("--kubeconfig")?;
    let earlier = attempt.earlier(&name).and_then(|profile| profile.group);
    if let Some(earlier) = earlier.filter(|earlier| earlier.name == join.group && !key_file.exists())
        && attempt.accepts().await?
    {
        let wanted = BTreeSet::from_iter(given.iter().map(ToString::to_string));
        if !wanted.is_empty() && wanted != earlier.addresses.iter().cloned().collect() {
            let joined = printable(&earlier.addresses.join(", "));
            attempt.out.say(&format!(
                "Warning: it joined with the addresses {joined}. Only `servalctl enroll --update` changes those."
            ));
        }
        attempt.announce_no_change(&name);
        return Ok(());
    }

    let deadline = Instant::now() + patience;
    let claims = ClaimClient {
        api: attempt.with(&join.token)?,
        unreachable: attempt.unreachable(),
        group: &join.group,
        deadline,
    };
    // A string that is refused is found out before anything is written.
    claims.send(Method::GET, &claims.any_name(), &Value::Null).await?;
    let addresses = if given.is_empty() { own_addresses()? } else { given.to_vec() };
    ensure!(
        addresses.len() <= Claim::MAX_ADDRESSES,
        "there are {} addresses: name the host's with --address",
        addresses.len()
    );
    let stored = StoredKey::load_or_create(key_file)?;
    let claim = Claim {
        host: name.clone(),
        addresses: addresses.iter().map(ToString::to_string).collect(),
        needs_all: !given.is_empty(),
        public_key: stored.key.public()?,
    };
    let verdict = claims.settle(&claim).await?;
    if let Some(refusal) = &verdict.refusal {
        if refusal.reason != Reason::Failed {
            stored.take_back();
        }
        bail!("{}", printable(&refusal.message));
    }
    let membership = Membership { name: join.group.clone(), addresses: verdict.addresses.clone() };
    let origin = HostProfile { group: Some(membership), ..HostProfile::default() };
    attempt.install(&name, origin, &stored.key.open(&verdict)?).await?;
    fs::remove_file(&stored.path).with_context(|| format!("cannot remove {}", stored.path.display()))?;
    attempt.announce(&name).await
}

/// Those by which another machine could know this one.
fn own_addresses() -> Result<Vec<IpAddr>> {
    Ok(network::interfaces()?.into_values().flatten().filter(|address| !network::is_local(address)).collect())
}

/// The key is on disk before the claim is made, so that a join that was cut short gets the same identity again.
struct StoredKey {
    key: ClaimKey,
    path: PathBuf,
    /// What was made for it here, the file first.
    made: Vec<PathBuf>,
}

impl StoredKey {
    fn load_or_create(path: PathBuf) -> Result<Self> {
        let made = Vec::from_iter(path.ancestors().take_while(|path| !path.exists()).map(Path::to_owned));
        let text = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let text = ClaimKey::generate()?;
                files::create_folder(path.parent().unwrap_or(&path)).context("--kubeconfig")?;
                files::replace(&path, &text).map(|()| text)
            }
            read => read.map_err(Into::into),
        };
        let key =
            text.and_then(|text| ClaimKey::parse(&text)).with_context(|| format!("cannot use {}", path.display()))?;
        Ok(Self { key, path, made })
    }

    /// Leaves the host as it was. A key from an earlier run stays, since that run may have got an identity with it.
    fn take_back(&self) {
        for path in &self.made {
            let _ = fs::remove_file(path).or_else(|_| fs::remove_dir(path));
        }
    }
}

struct ClaimClient<'a> {
    api: ApiClient,
    /// What to say if the server does not answer.
    unreachable: String,
    group: &'a str,
    deadline: Instant,
}

impl ClaimClient<'_> {
    fn any_name(&self) -> String {
        format!("{}.{}", self.group, Claim::SLOTS.chars().choose(&mut rand::rng()).unwrap_or_default())
    }

    /// An empty `name` is the collection. It fails if the server refuses the string.
    async fn send(&self, method: Method, name: &str, body: &Value) -> Result<ApiResponse> {
        let path = format!("{}/{name}", Claim::PATH);
        let answer = self.api.send(method, path.trim_end_matches('/'), body).await;
        let answer = answer.with_context(|| self.unreachable.clone())?;
        match answer.status {
            StatusCode::UNAUTHORIZED => {
                bail!(
                    "the group {} was deleted, or `servalctl group rotate` has replaced this string",
                    printable(self.group)
                )
            }
            StatusCode::FORBIDDEN => Err(answer
                .failure()
                .context("groups need an install with --host-groups, and a gateway that knows them")),
            _ => Ok(answer),
        }
    }

    /// Posts the claim, again if somebody deletes it, until it has an answer.
    async fn settle(&self, claim: &Claim) -> Result<Verdict> {
        let mut backoff = BACKOFF;
        loop {
            let name = self.any_name();
            let body = json!({"apiVersion": Claim::API_VERSION, "kind": "HostClaim", "metadata": {"name": name}, "spec": claim});
            let answer = self.send(Method::POST, "", &body).await?;
            // Another machine has that name, or the server is busy with a fleet that boots at once.
            if !matches!(answer.status.as_u16(), 409 | 429 | 503) {
                let uid = answer.ok()?["metadata"]["uid"].take();
                let verdict = self.await_answer(&name, &uid).await;
                // The controller deletes a claim that is left.
                let _ = self.send(Method::DELETE, &name, &json!({"preconditions": {"uid": uid}})).await;
                if let Some(verdict) = verdict? {
                    return Ok(verdict);
                }
            }
            self.wait(&mut backoff, "all of the group's claims are in use").await?;
        }
    }

    /// `None` if the claim has gone.
    async fn await_answer(&self, name: &str, uid: &Value) -> Result<Option<Verdict>> {
        let mut backoff = BACKOFF;
        loop {
            self.wait(&mut backoff, "the controller has not answered").await?;
            let answer = self.send(Method::GET, name, &Value::Null).await?;
            if matches!(answer.status.as_u16(), 429 | 503) {
                continue;
            }
            let Some(mut stored) = answer.found()?.filter(|stored| stored["metadata"]["uid"] == *uid) else {
                return Ok(None);
            };
            if stored["status"].is_object() {
                return Ok(Some(serde_json::from_value(stored["status"].take()).context("cannot read the answer")?));
            }
        }
    }

    async fn wait(&self, backoff: &mut Backoff, why: &str) -> Result<()> {
        ensure!(Instant::now() < self.deadline, "{why} (--timeout): see `servalctl status`, and run this again");
        sleep(backoff.pause(None)).await;
        Ok(())
    }
}
