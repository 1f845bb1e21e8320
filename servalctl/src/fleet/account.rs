//! A host's ServiceAccount and what hangs off it. Everything is owned by the account, so deleting that deletes all.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::{
    api::{
        authentication::v1::{TokenRequest, TokenRequestSpec},
        core::v1::{ConfigMap, Secret, ServiceAccount},
    },
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};
use serde::{Serialize, de::DeserializeOwned};
use serval_enrollment::{Contents, Envelope};
use serval_k8s::{
    api::{Api, Verb},
    kinds::{self, Key, Kind},
    object::{self, MetadataOnly, annotation, label, secret_text, text_map},
};
use serval_plan::{
    address::is_dns_name,
    names::{self, HOSTS_NAMESPACE},
};
use tokio::time::{Instant, sleep};

/// For kube-controller-manager to fill in a token. It does about ten a second.
const TOKEN_DEADLINE: Duration = Duration::from_secs(60);

/// On a token Secret: the account that it is for.
const ACCOUNT_NAME: &str = "kubernetes.io/service-account.name";
const ACCOUNT_UID: &str = "kubernetes.io/service-account.uid";

/// A host's name as Felix reports it, which is in lower case. It must fit a label.
pub fn host_name(given: &str) -> Result<String, String> {
    let name = given.trim().trim_end_matches('.').to_ascii_lowercase();
    if !is_dns_name(&name) || name.len() > 63 {
        return Err(format!("{given:?} is not a host name of up to 63 letters, digits, '-' and '.'"));
    }
    if ["default", names::HOST_IDENTITY].contains(&name.as_str()) {
        return Err(format!("{name} is the name of an account that hosts share or Kubernetes makes"));
    }
    Ok(name)
}

fn owned_by(kind: Kind, owner: &ObjectMeta) -> Option<Vec<OwnerReference>> {
    Some(vec![OwnerReference {
        api_version: kind.api_version.into(),
        kind: kind.name.into(),
        name: owner.name.clone().unwrap_or_default(),
        uid: owner.uid.clone().unwrap_or_default(),
        ..Default::default()
    }])
}

pub fn key_of(kind: Kind, metadata: &ObjectMeta) -> Key {
    kind.within(HOSTS_NAMESPACE, metadata.name.as_deref().unwrap_or_default())
}

/// Makes Kubernetes delete the object at `key` together with an envelope.
pub async fn tie_to_envelope(api: &Api, key: &Key, envelope: &ObjectMeta) -> Result<()> {
    let metadata = ObjectMeta { owner_references: owned_by(kinds::CONFIG_MAP, envelope), ..Default::default() };
    api.write(Verb::Merge, key, &MetadataOnly { metadata }).await?;
    Ok(())
}

/// A ConfigMap that holds `contents`, which only the envelope's addressee can read.
pub fn sealed(envelope: &Envelope, contents: &Contents) -> Result<ConfigMap> {
    Ok(ConfigMap { data: Some(serde_json::from_value(envelope.seal(contents)?)?), ..Default::default() })
}

/// What an object is to its host: the value of the label [`names::ROLE_LABEL`].
#[derive(Clone, Copy)]
pub enum Role {
    Host,
    Credential,
    Join,
    Rotation,
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Credential => "credential",
            Self::Join => names::JOIN_ROLE,
            Self::Rotation => "rotation",
        }
    }

    pub fn selector(self) -> String {
        format!("{}={}", names::ROLE_LABEL, self.name())
    }

    fn labels(self, host: &str) -> Option<BTreeMap<String, String>> {
        text_map([(names::HOST_LABEL, host), (names::ROLE_LABEL, self.name()), (names::MANAGED_BY, names::CLI)])
    }
}

pub struct Credentials {
    /// The one that the host holds.
    pub current: Option<Secret>,
    /// During a rotation, the one that the host has yet to fetch.
    pub next: Option<Secret>,
}

pub struct Account<'a> {
    pub api: &'a Api,
    pub host: &'a str,
    metadata: ObjectMeta,
}

impl<'a> Account<'a> {
    pub async fn find(api: &'a Api, host: &'a str) -> Result<Option<Self>> {
        let key = kinds::SERVICE_ACCOUNT.within(HOSTS_NAMESPACE, host);
        Ok(api.get(&key).await?.map(|MetadataOnly { metadata }| Self { api, host, metadata }))
    }

    pub async fn require(api: &'a Api, host: &'a str) -> Result<Self> {
        let missing = || format!("{host} is not enrolled: there is no ServiceAccount {HOSTS_NAMESPACE}/{host}");
        Self::find(api, host).await?.with_context(missing)
    }

    pub async fn create(api: &'a Api, host: &'a str) -> Result<Self> {
        let key = kinds::SERVICE_ACCOUNT.within(HOSTS_NAMESPACE, host);
        let account = ServiceAccount {
            metadata: ObjectMeta { labels: Role::Host.labels(host), ..Default::default() },
            automount_service_account_token: Some(false),
            ..Default::default()
        };
        Ok(Self { api, host, metadata: api.write(Verb::Create, &key, &key.object(&account)).await?.metadata })
    }

    /// Whether `enroll` made it.
    pub fn is_a_hosts(&self) -> bool {
        label(&self.metadata, names::ROLE_LABEL) == Some(Role::Host.name())
    }

    pub async fn delete(&self) -> Result<()> {
        self.remove(kinds::SERVICE_ACCOUNT, &self.metadata).await
    }

    async fn remove(&self, kind: Kind, metadata: &ObjectMeta) -> Result<()> {
        Ok(self.api.delete(&key_of(kind, metadata), metadata.uid.clone()).await?)
    }

    /// Creates an object that lives no longer than the account.
    pub async fn add(&self, kind: Kind, name: &str, role: Role, body: &impl Serialize) -> Result<object::Object> {
        let key = kind.within(HOSTS_NAMESPACE, name);
        let mut object = key.object(body);
        object.metadata.labels = role.labels(self.host);
        object.metadata.owner_references = owned_by(kinds::SERVICE_ACCOUNT, &self.metadata);
        Ok(self.api.write(Verb::Create, &key, &object).await?)
    }

    async fn parts<T: DeserializeOwned>(&self, kind: Kind, role: Role) -> Result<Vec<T>> {
        let selector = format!("{}={},{}", names::HOST_LABEL, self.host, role.selector());
        let mut found = Vec::new();
        self.api.list(kind, Some(HOSTS_NAMESPACE), &selector, |object| found.push(object)).await?;
        Ok(found)
    }

    /// Makes every join string of this host worthless, without waiting for the garbage collector.
    pub async fn cancel_joins(&self) -> Result<()> {
        for kind in [kinds::CONFIG_MAP, kinds::SERVICE_ACCOUNT] {
            for MetadataOnly { metadata } in self.parts(kind, Role::Join).await? {
                self.remove(kind, &metadata).await?;
            }
        }
        Ok(())
    }

    pub async fn credentials(&self) -> Result<Credentials> {
        let (mut outgoing, mut lasting) = (None, None);
        for secret in self.parts::<Secret>(kinds::SECRET, Role::Credential).await? {
            if annotation(&secret.metadata, ACCOUNT_UID) != self.metadata.uid.as_deref() {
                // It is that of a revoked account with the same name.
                continue;
            }
            let owner = secret.metadata.owner_references.iter().flatten().next();
            let Some(envelope) = owner.filter(|owner| owner.kind == kinds::CONFIG_MAP.name) else {
                ensure!(lasting.is_none(), "{} has two lasting credentials: revoke it and enroll it again", self.host);
                lasting = Some(secret);
                continue;
            };
            if self.api.get::<MetadataOnly>(&kinds::CONFIG_MAP.within(HOSTS_NAMESPACE, &envelope.name)).await?.is_some()
            {
                outgoing = Some(secret);
            } else {
                // The host has moved on, and the garbage collector has not come yet.
                self.remove(kinds::SECRET, &secret.metadata).await?;
            }
        }
        Ok(match outgoing {
            Some(_) => Credentials { current: outgoing, next: lasting },
            None => Credentials { current: lasting, next: None },
        })
    }

    /// A token Secret, which unlike a requested token has no expiry for the cluster to cap.
    pub async fn add_credential(&self) -> Result<Secret> {
        let annotations =
            text_map([(ACCOUNT_NAME, self.host), (ACCOUNT_UID, self.metadata.uid.as_deref().unwrap_or_default())]);
        let secret = Secret {
            metadata: ObjectMeta { annotations, ..Default::default() },
            type_: Some("kubernetes.io/service-account-token".into()),
            ..Default::default()
        };
        // The token is a function of the Secret's name, so a name is never used twice.
        let name = format!("{}-{:016x}", self.host, rand::random::<u64>());
        Ok(object::parse(&self.add(kinds::SECRET, &name, Role::Credential, &secret).await?)?)
    }

    pub async fn token_of(&self, secret: &Secret) -> Result<String> {
        let key = key_of(kinds::SECRET, &secret.metadata);
        let deadline = Instant::now() + TOKEN_DEADLINE;
        let mut token = secret_text(secret, "token");
        let mut pause = Duration::from_millis(20);
        loop {
            if let Some(token) = token {
                return Ok(token);
            }
            if Instant::now() > deadline {
                bail!("{key} has no token after {TOKEN_DEADLINE:?}: is kube-controller-manager running?");
            }
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(500));
            token = secret_text(&self.api.get(&key).await?.with_context(|| format!("{key} was deleted"))?, "token");
        }
    }
}

/// A token that expires, and when, in seconds since 1970. The cluster may shorten `lifetime`.
pub async fn request_token(api: &Api, account: &Key, lifetime: Duration) -> Result<(String, i64)> {
    // Kubernetes issues none for less than ten minutes.
    let spec =
        TokenRequestSpec { expiration_seconds: Some(lifetime.as_secs().max(600).try_into()?), ..Default::default() };
    let answer = api.write(Verb::Token, account, &TokenRequest { spec, ..Default::default() }).await?;
    let issued = object::parse::<TokenRequest>(&answer)?.status.context("the API server issued no token")?;
    Ok((issued.token, issued.expiration_timestamp.0.as_second()))
}
