//! Watches the hosts' service accounts, so that deleting one cuts its host off at once and costs no polling.

use std::{
    collections::HashMap,
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use http::{Request, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serval_backoff::Backoff;
use serval_enrollment::CREDENTIAL_ANNOTATION;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::{
    Auth,
    identity::service_account,
    roster::{AccountWatch, AccountsByUid},
};
use crate::backend::{Backend, Reservation, read_body};

const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(20));
const PAGE: usize = 1000;
/// A page, or one event.
const MAX_BYTES: usize = 16 * 1024 * 1024;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const WATCH_SECONDS: u64 = 600;
/// The API server itself reuses a token's verdict for 10 s.
const THEIR_CACHE: Duration = Duration::from_secs(30);

#[derive(Default, Deserialize)]
#[serde(default)]
struct AccountObject {
    metadata: AccountMetadata,
    items: Option<Vec<AccountObject>>,
    /// Of a `Status`.
    message: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AccountMetadata {
    uid: String,
    resource_version: String,
    r#continue: String,
    annotations: HashMap<String, Box<str>>,
    /// An account that only waits for its finalizers is as good as deleted.
    deletion_timestamp: Option<String>,
}

impl AccountMetadata {
    /// Its entry in the roster, unless it is being deleted.
    fn entry(&self) -> Option<(Box<str>, Option<Box<str>>)> {
        let newest_secret = self.annotations.get(CREDENTIAL_ANNOTATION).cloned();
        self.deletion_timestamp.is_none().then(|| (self.uid.as_str().into(), newest_secret))
    }
}

#[derive(Deserialize)]
struct WatchEvent {
    r#type: String,
    object: AccountObject,
}

impl Auth {
    pub(super) async fn watch_accounts(&self, api: &Backend) -> Infallible {
        let mut backoff = BACKOFF;
        loop {
            let watching = async {
                let mut version = self.list(api).await?;
                loop {
                    let started = Instant::now();
                    version = self.watch(api, version).await?;
                    ensure!(started.elapsed() >= REQUEST_TIMEOUT, "the watch ended early");
                    backoff.reset();
                }
            };
            let Err::<Infallible, anyhow::Error>(error) = watching.await;
            self.set_watch(AccountWatch::Down);
            let namespace = &self.hosts_namespace;
            warn!(namespace, error = format!("{error:#}"), "cannot watch service accounts; a revocation may be slow");
            sleep(backoff.pause(None)).await;
        }
    }

    fn set_watch(&self, state: AccountWatch) {
        self.roster.watch.send_replace(state);
        self.metrics.account_watch_up.set((state == AccountWatch::Up).into());
    }

    fn account_deleted(&self, uid: &str) {
        self.roster.remove(uid);
        self.grants.account_deleted(uid, self.review_cache_ttl + THEIR_CACHE);
    }

    /// Revokes what went while nothing was watching, and returns the version to watch from.
    async fn list(&self, api: &Backend) -> Result<String> {
        // From here on no grant rests on a verdict from before the gap.
        self.identities.forget_all();
        // Taken first: an account that is made during the listing may be missing from it.
        let known = self.grants.known();
        let (mut existing, mut next) = (AccountsByUid::new(), String::new());
        let version = loop {
            let query = format!("limit={PAGE}&continue={}", utf8_percent_encode(&next, NON_ALPHANUMERIC));
            let (body, _reservation) = self.get(api, &query, "PartialObjectMetadataList").await?;
            let page = read(body).await?;
            existing.extend(page.items.into_iter().flatten().filter_map(|account| account.metadata.entry()));
            next = page.metadata.r#continue;
            if next.is_empty() {
                break page.metadata.resource_version;
            }
        };
        let listed_before = self.roster.replace(existing);
        let hosts = known.iter().filter(|caller| {
            let account = service_account(&caller.identity.name);
            !caller.is_static && account.is_some_and(|(namespace, _)| namespace == self.hosts_namespace)
        });
        for uid in hosts.map(|caller| caller.identity.uid.as_str()).chain(listed_before.iter().map(|uid| &**uid)) {
            if self.roster.has(uid, None) == Some(false) {
                self.account_deleted(uid);
            }
        }
        Ok(version)
    }

    /// Returns the version that it had reached when the API server ended it.
    async fn watch(&self, api: &Backend, mut version: String) -> Result<String> {
        let from = utf8_percent_encode(&version, NON_ALPHANUMERIC);
        let query =
            format!("watch=true&allowWatchBookmarks=true&timeoutSeconds={WATCH_SECONDS}&resourceVersion={from}");
        let (mut body, _reservation) = self.get(api, &query, "PartialObjectMetadata").await?;
        let mut unread = Vec::new();
        self.set_watch(AccountWatch::Up);
        while let Some(frame) = timeout(Duration::from_secs(WATCH_SECONDS) + REQUEST_TIMEOUT, body.frame()).await? {
            unread.extend(frame?.into_data().unwrap_or_default());
            ensure!(unread.len() <= MAX_BYTES, "an event is over {MAX_BYTES} bytes");
            let whole = unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
            for event in serde_json::Deserializer::from_slice(&unread[..whole]).into_iter() {
                let WatchEvent { r#type, object } = event?;
                ensure!(r#type != "ERROR", "{}", object.message);
                match object.metadata.entry().filter(|_| r#type != "DELETED") {
                    // A bookmark.
                    _ if object.metadata.uid.is_empty() => {}
                    Some((uid, newest_secret)) => self.roster.insert(uid, newest_secret),
                    None => self.account_deleted(&object.metadata.uid),
                }
                version = object.metadata.resource_version;
            }
            unread.drain(..whole);
        }
        Ok(version)
    }

    async fn get(&self, api: &Backend, query: &str, kind: &str) -> Result<(Incoming, Reservation)> {
        let request = Request::get(format!("/api/v1/namespaces/{}/serviceaccounts?{query}", self.hosts_namespace))
            .header(header::ACCEPT, format!("application/json;as={kind};g=meta.k8s.io;v=v1"));
        let (response, reservation) =
            timeout(REQUEST_TIMEOUT, api.ask(request, String::new())).await.context("no answer")??;
        self.reviewer.clock.follow(response.headers());
        let (status, body) = (response.status(), response.into_body());
        ensure!(status.is_success(), "{status}: {}", read(body).await.unwrap_or_default().message);
        Ok((body, reservation))
    }
}

async fn read(body: Incoming) -> Result<AccountObject> {
    Ok(serde_json::from_slice(&timeout(REQUEST_TIMEOUT, read_body(body, MAX_BYTES)).await??)?)
}
