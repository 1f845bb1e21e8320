//! Joining with a group's string: the machine posts a claim, and waits for the controller's answer.

use std::{
    collections::BTreeSet,
    fmt, fs,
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
use serval_enrollment::{Claim, ClaimAnswer, ClaimKey, RefusalReason};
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

pub async fn run(
    group: &str,
    token: &str,
    mut attempt: JoinAttempt<'_>,
    given: &[IpAddr],
    patience: Duration,
) -> Result<()> {
    let name = attempt.host.hostname.take().unwrap_or_else(serval_relay::hostname);
    let name = name.trim_end_matches('.').to_ascii_lowercase();
    let key_file = path::absolute(KubeconfigFile::ClaimKey.beside(&attempt.host.kubeconfig)).context("--kubeconfig")?;
    let earlier = attempt.earlier(&name).and_then(|profile| profile.group);
    if let Some(earlier) = earlier.filter(|earlier| earlier.name == group && !key_file.exists())
        && attempt.accepts().await?
    {
        let wanted = BTreeSet::from_iter(given.iter().map(ToString::to_string));
        if !wanted.is_empty() && wanted != earlier.addresses.iter().cloned().collect() {
            let joined = printable(&earlier.addresses.join(", "));
            attempt.out.say(&format!(
                "Warning: it joined with the addresses {joined}. Only `servalctl enroll --update` changes those."
            ));
        }
        return attempt.announce(&name, false).await;
    }

    let deadline = Instant::now() + patience;
    let claims = ClaimClient { api: attempt.with(token)?, unreachable: attempt.unreachable(), group, deadline };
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
    let verdict = claims.settle(&claim).await.inspect_err(|error| {
        // After any other failure the claim may still be granted, and the next run needs the key.
        if error.is::<StringRefused>() {
            stored.take_back();
        }
    })?;
    if let Some(refusal) = &verdict.refusal {
        if refusal.reason != RefusalReason::Failed {
            stored.take_back();
        }
        bail!("{}", printable(&refusal.message));
    }
    let membership = Membership { name: group.to_owned(), addresses: verdict.addresses.clone() };
    let origin = HostProfile { group: Some(membership), ..HostProfile::default() };
    attempt.install(&name, origin, &stored.key.open(&verdict)?).await?;
    fs::remove_file(&stored.path).with_context(|| format!("cannot remove {}", stored.path.display()))?;
    attempt.announce(&name, true).await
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

/// The server does not take the group's string, and why. It can start to refuse it at any request.
#[derive(Debug)]
struct StringRefused(String);

impl fmt::Display for StringRefused {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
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

    /// An empty `name` is the collection. It fails with [`StringRefused`] if the server refuses the string.
    async fn send(&self, method: Method, name: &str, body: &Value) -> Result<ApiResponse> {
        let path = format!("{}/{name}", Claim::PATH);
        let answer = self.api.send(method, path.trim_end_matches('/'), body).await;
        let answer = answer.with_context(|| self.unreachable.clone())?;
        match answer.status {
            StatusCode::UNAUTHORIZED => {
                let group = printable(self.group);
                let why =
                    format!("the group {group} was deleted, or `servalctl group rotate` has replaced this string");
                bail!(StringRefused(why))
            }
            StatusCode::FORBIDDEN => {
                let why = "groups need an install with --host-groups, and a gateway that knows them";
                Err(answer.failure().context(StringRefused(why.to_owned())))
            }
            _ => Ok(answer),
        }
    }

    /// Posts the claim, again if somebody deletes it, until it has an answer.
    async fn settle(&self, claim: &Claim) -> Result<ClaimAnswer> {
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
    async fn await_answer(&self, name: &str, uid: &Value) -> Result<Option<ClaimAnswer>> {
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

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serval_net::status_page::{StatusPage, StatusServer};
    use tokio::net::TcpListener;
    use tokio_rustls::TlsAcceptor;

    use super::*;
    use crate::{commands::output::Output, settings::HostSettings};

    /// Joins through a server that answers with these statuses, and then with the last again. Returns the error, and
    /// whether the host's folder is still empty.
    async fn join_answered_with(statuses: &'static [u16]) -> (String, bool) {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let keys = serval_tls::KeyPair::from_pem(&made.cert.pem(), &made.signing_key.serialize_pem()).unwrap();
        let acceptor = TlsAcceptor::from(Arc::new(serval_tls::server_config(&keys, None)));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = format!("https://{}", listener.local_addr().unwrap());
        tokio::spawn(async move {
            let mut pages = StatusServer::default();
            for status in statuses.iter().chain(statuses.last().into_iter().cycle()) {
                let stream = acceptor.accept(listener.accept().await.unwrap().0).await.unwrap();
                pages.answer(stream, move |_| {
                    Some(StatusPage::Text(StatusCode::from_u16(*status).unwrap(), "{}".into()))
                });
            }
        });

        let folder = tempfile::tempdir().unwrap();
        let host = HostSettings::within(&folder.path().join("serval"));
        let outcome = Output::of(false, async |out| {
            let attempt = JoinAttempt { server, authorities: Some(made.cert.pem()), proxy: None, host, out };
            run("db", "token", attempt, &[[192, 0, 2, 7].into()], Duration::from_secs(60)).await
        });
        let error = format!("{:#}", outcome.await.unwrap_err());
        (error, fs::read_dir(folder.path()).unwrap().next().is_none())
    }

    #[tokio::test]
    async fn a_refused_string_leaves_nothing_whenever_the_refusal_comes() {
        for (statuses, cause) in [
            (&[401][..], "the group db was deleted"),
            (&[404, 401], "the group db was deleted"),
            (&[404, 201, 200, 401], "the group db was deleted"),
            (&[404, 403], "--host-groups"),
        ] {
            let (error, is_empty) = join_answered_with(statuses).await;
            assert!(error.contains(cause) && is_empty, "{statuses:?}: {error}");
        }
    }

    #[tokio::test]
    async fn the_key_of_a_claim_that_may_have_been_granted_stays() {
        let (error, is_empty) = join_answered_with(&[404, 201, 500]).await;
        assert!(error.contains("answered 500") && !is_empty, "{error}");
    }
}
