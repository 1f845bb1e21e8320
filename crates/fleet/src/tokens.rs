//! ServiceAccount tokens: those that last, those that expire, and whether one works.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use k8s_openapi::{
    api::{
        authentication::v1::{TokenRequest, TokenRequestSpec, TokenReview, TokenReviewSpec},
        core::v1::Secret,
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
    jiff::Timestamp,
};
use serval_k8s::{
    api::{Api, ApiFailure, Verb},
    kinds::{self, ObjectKey},
    object::{self, annotation, secret_text, text_map},
};
use tokio::time::{Instant, sleep};

/// Kubernetes issues no token for less.
pub const SHORTEST_LIFETIME: Duration = Duration::from_secs(600);
/// For kube-controller-manager to fill in a token. It does about ten a second.
const TOKEN_DEADLINE: Duration = Duration::from_secs(60);
/// The API server checks a token against its cache of Secrets, which may not have a recent one's token yet.
const CACHE_LAG: Duration = Duration::from_secs(5);
const RECENT: Duration = Duration::from_secs(300);

/// On a token Secret: the account that it is for.
const ACCOUNT_NAME: &str = "kubernetes.io/service-account.name";
const ACCOUNT_UID: &str = "kubernetes.io/service-account.uid";

/// A Secret that Kubernetes fills with a token of the account. Unlike a requested token, that has no expiry for the
/// cluster to cap.
pub fn secret_for(account: &str) -> Secret {
    let metadata = ObjectMeta { annotations: text_map([(ACCOUNT_NAME, account)]), ..Default::default() };
    Secret { metadata, type_: Some("kubernetes.io/service-account-token".into()), ..Default::default() }
}

/// Such a Secret for this very account, and a name for it.
pub fn lasting(account: &ObjectMeta) -> (String, Secret) {
    let [name, uid] = [&account.name, &account.uid].map(|text| text.as_deref().unwrap_or_default());
    let mut secret = secret_for(name);
    secret.metadata.annotations.get_or_insert_default().insert(ACCOUNT_UID.into(), uid.into());
    // The token is a function of the Secret's name, so a name is never used twice.
    let start = name[..name.floor_char_boundary(253 - 17)].trim_end_matches('.');
    (format!("{start}-{:016x}", rand::random::<u64>()), secret)
}

/// Whether a Secret is that of this account, and not of a deleted one with the same name.
pub fn is_for(secret: &Secret, account: &ObjectMeta) -> bool {
    annotation(&secret.metadata, ACCOUNT_UID) == account.uid.as_deref()
}

/// Waits until the Secret has its token.
pub async fn of(api: &Api, secret: &Secret) -> Result<String> {
    let key = kinds::SECRET.at(&secret.metadata);
    let deadline = Instant::now() + TOKEN_DEADLINE;
    let mut token = secret_text(secret, "token");
    let mut pause = Duration::from_millis(50);
    loop {
        if let Some(token) = token {
            return Ok(token);
        }
        if Instant::now() > deadline {
            bail!("{key} has no token after {TOKEN_DEADLINE:?}: is kube-controller-manager running?");
        }
        sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(500));
        token = secret_text(&api.get(&key).await?.with_context(|| format!("{key} was deleted"))?, "token");
    }
}

/// The token of a Secret that was just made. It fails if the API server does not accept that.
pub async fn of_new(api: &Api, secret: &Secret) -> Result<String> {
    let refused = "the API server refuses a new token: it must trust the key with which kube-controller-manager signs";
    working(api, secret).await?.context(refused)
}

/// The Secret's token, if the API server accepts it. It refuses all that were signed with a key which it no longer has.
pub async fn working(api: &Api, secret: &Secret) -> Result<Option<String>> {
    let token = of(api, secret).await?;
    let created = secret.metadata.creation_timestamp.as_ref().map(|time| time.0).unwrap_or_default();
    let is_recent = Timestamp::now().duration_since(created).unsigned_abs() < RECENT;
    let deadline = Instant::now() + if is_recent { CACHE_LAG } else { Duration::ZERO };
    while !is_accepted(api, &token).await? {
        if Instant::now() >= deadline {
            return Ok(None);
        }
        sleep(Duration::from_millis(250)).await;
    }
    Ok(Some(token))
}

async fn is_accepted(api: &Api, token: &str) -> Result<bool> {
    let review =
        TokenReview { spec: TokenReviewSpec { token: Some(token.to_owned()), audiences: None }, ..Default::default() };
    match api.write(Verb::Create, &kinds::TOKEN_REVIEW.named(""), &review).await {
        Ok(answer) => Ok(answer.data["status"]["authenticated"] == true),
        // The manual names this right as optional. `join` tries the token before it writes anything.
        Err(ApiFailure { code: Some(403), .. }) => Ok(true),
        Err(failure) => Err(failure).context("cannot check the token"),
    }
}

/// A token that expires, and when, in seconds since 1970. The cluster may shorten `lifetime`.
pub async fn request(api: &Api, account: &ObjectKey, lifetime: Duration) -> Result<(String, i64)> {
    let expiration_seconds = Some(lifetime.max(SHORTEST_LIFETIME).as_secs().try_into()?);
    let spec = TokenRequestSpec { expiration_seconds, ..Default::default() };
    let answer = api.write(Verb::Token, account, &TokenRequest { spec, ..Default::default() }).await?;
    let issued = object::parse::<TokenRequest>(&answer)?.status.context("the API server issued no token")?;
    Ok((issued.token, issued.expiration_timestamp.0.as_second()))
}
