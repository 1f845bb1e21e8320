//! A host's ServiceAccount and what hangs off it. Everything is owned by the account, so deleting that deletes all.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use serval_k8s::{
    api::{Api, Verb},
    kinds::{self, Key, Kind, text},
};
use serval_plan::{
    address::is_dns_name,
    names::{self, HOSTS_NAMESPACE},
    pki::secret_text,
};
use tokio::time::{Instant, sleep};

/// For kube-controller-manager to fill in a token. It does about ten a second.
const TOKEN_DEADLINE: Duration = Duration::from_secs(60);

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

pub fn owned_by(owner: &Value) -> Value {
    let metadata = &owner["metadata"];
    json!([{"apiVersion": "v1", "kind": owner["kind"], "name": metadata["name"], "uid": metadata["uid"]}])
}

pub fn key_of(kind: Kind, object: &Value) -> Key {
    kind.within(HOSTS_NAMESPACE, text(&object["metadata"]["name"]))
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

    fn labels(self, host: &str) -> Value {
        json!({names::HOST_LABEL: host, names::ROLE_LABEL: self.name(), names::MANAGED_BY: names::CLI})
    }
}

pub struct Account<'a> {
    pub api: &'a Api,
    pub host: &'a str,
    object: Value,
}

impl<'a> Account<'a> {
    pub async fn find(api: &'a Api, host: &'a str) -> Result<Option<Self>> {
        let key = kinds::SERVICE_ACCOUNT.within(HOSTS_NAMESPACE, host);
        Ok(api.get(&key).await?.map(|object| Self { api, host, object }))
    }

    pub async fn require(api: &'a Api, host: &'a str) -> Result<Self> {
        let missing = || format!("{host} is not enrolled: there is no ServiceAccount {HOSTS_NAMESPACE}/{host}");
        Self::find(api, host).await?.with_context(missing)
    }

    pub async fn create(api: &'a Api, host: &'a str) -> Result<Self> {
        let key = kinds::SERVICE_ACCOUNT.within(HOSTS_NAMESPACE, host);
        let body = json!({"metadata": {"labels": Role::Host.labels(host)}, "automountServiceAccountToken": false});
        Ok(Self { api, host, object: api.write(Verb::Create, &key, &key.object(body)).await? })
    }

    /// Whether `enroll` made it.
    pub fn is_a_hosts(&self) -> bool {
        self.object["metadata"]["labels"][names::ROLE_LABEL] == Role::Host.name()
    }

    pub async fn delete(&self) -> Result<()> {
        Ok(self.api.delete(&key_of(kinds::SERVICE_ACCOUNT, &self.object), &self.object).await?)
    }

    /// Creates an object that lives no longer than the account.
    pub async fn add(&self, kind: Kind, name: &str, role: Role, mut body: Value) -> Result<Value> {
        body["metadata"]["labels"] = role.labels(self.host);
        body["metadata"]["ownerReferences"] = owned_by(&self.object);
        let key = kind.within(HOSTS_NAMESPACE, name);
        Ok(self.api.write(Verb::Create, &key, &key.object(body)).await?)
    }

    async fn parts(&self, kind: Kind, role: Role) -> Result<Vec<Value>> {
        let (selector, mut found) = (format!("{}={},{}", names::HOST_LABEL, self.host, role.selector()), Vec::new());
        self.api.list(kind, Some(HOSTS_NAMESPACE), &selector, |object| found.push(object)).await?;
        Ok(found)
    }

    /// Makes every join string of this host worthless, without waiting for the garbage collector.
    pub async fn cancel_joins(&self) -> Result<()> {
        for kind in [kinds::CONFIG_MAP, kinds::SERVICE_ACCOUNT] {
            for object in self.parts(kind, Role::Join).await? {
                self.api.delete(&key_of(kind, &object), &object).await?;
            }
        }
        Ok(())
    }

    /// The credential that the host holds, and during a rotation the one that it has yet to fetch.
    pub async fn credentials(&self) -> Result<(Option<Value>, Option<Value>)> {
        let (mut outgoing, mut lasting) = (None, None);
        for secret in self.parts(kinds::SECRET, Role::Credential).await? {
            let (metadata, key) = (&secret["metadata"], key_of(kinds::SECRET, &secret));
            let owner = &metadata["ownerReferences"][0];
            if metadata["annotations"]["kubernetes.io/service-account.uid"] != self.object["metadata"]["uid"] {
                // Of a revoked account with the same name.
            } else if owner["kind"] != kinds::CONFIG_MAP.name {
                ensure!(lasting.is_none(), "{} has two lasting credentials: revoke it and enroll it again", self.host);
                lasting = Some(secret);
            } else if self.api.get(&kinds::CONFIG_MAP.within(HOSTS_NAMESPACE, text(&owner["name"]))).await?.is_some() {
                outgoing = Some(secret);
            } else {
                // The host has moved on, and the garbage collector has not come yet.
                self.api.delete(&key, &secret).await?;
            }
        }
        Ok(if outgoing.is_some() { (outgoing, lasting) } else { (lasting, None) })
    }

    /// A token Secret, which unlike a requested token has no expiry for the cluster to cap.
    pub async fn add_credential(&self) -> Result<Value> {
        let annotations = json!({
            "kubernetes.io/service-account.name": self.host,
            "kubernetes.io/service-account.uid": self.object["metadata"]["uid"],
        });
        let body = json!({"metadata": {"annotations": annotations}, "type": "kubernetes.io/service-account-token"});
        // The token is a function of the Secret's name, so a name is never used twice.
        let name = format!("{}-{:016x}", self.host, rand::random::<u64>());
        self.add(kinds::SECRET, &name, Role::Credential, body).await
    }

    pub async fn token_of(&self, secret: &Value) -> Result<String> {
        let (key, deadline) = (key_of(kinds::SECRET, secret), Instant::now() + TOKEN_DEADLINE);
        let (mut token, mut pause) = (secret_text(secret, "token"), Duration::from_millis(20));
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
    let spec = json!({"expirationSeconds": lifetime.as_secs().max(600)});
    let request = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": spec});
    let status = &api.write(Verb::Token, account, &request).await?["status"];
    let expires: k8s_openapi::jiff::Timestamp = text(&status["expirationTimestamp"]).parse()?;
    Ok((text(&status["token"]).to_owned(), expires.as_second()))
}
