//! A host's ServiceAccount and what hangs off it. Everything is owned by the account, so deleting that deletes all.

use anyhow::Result;
use k8s_openapi::{
    api::core::v1::{ConfigMap, Secret, ServiceAccount},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::{Serialize, de::DeserializeOwned};
use serval_enrollment::{CREDENTIAL_ANNOTATION, Envelope, EnvelopeContents, host_as_label};
use serval_k8s::{
    api::{Api, Verb},
    kinds::{self, Kind, ObjectKey},
    object::{self, MetadataOnly, annotation, label, text_map},
};
use serval_plan::{
    address::is_dns_name,
    names::{self, HOSTS_NAMESPACE},
};

use crate::tokens;

/// A host's name as Felix reports it, which is in lower case.
pub fn host_name(given: &str) -> Result<String, String> {
    let name = given.trim().trim_end_matches('.').to_ascii_lowercase();
    if !is_dns_name(&name) {
        return Err(format!(
            "{given:?} is not a host name: it takes up to 253 letters, digits, '-' and '.', with up to 63 between two dots"
        ));
    }
    if ["default", names::HOST_IDENTITY].contains(&name.as_str()) {
        return Err(format!("{name} is the name of an account that hosts share or Kubernetes makes"));
    }
    Ok(name)
}

/// Makes Kubernetes delete the object at `key` together with a ConfigMap, such as an envelope.
pub async fn tie_to(api: &Api, key: &ObjectKey, config_map: &ObjectMeta) -> Result<()> {
    let metadata = ObjectMeta { owner_references: kinds::CONFIG_MAP.as_owner(config_map), ..Default::default() };
    api.write(Verb::Merge, key, &MetadataOnly { metadata }).await?;
    Ok(())
}

/// A ConfigMap that holds `contents`, which only the envelope's addressee can read.
pub fn sealed(envelope: &Envelope, contents: &EnvelopeContents) -> Result<ConfigMap> {
    Ok(ConfigMap { data: Some(serde_json::from_value(envelope.seal(contents)?)?), ..Default::default() })
}

/// What an object is to its host: the value of the label [`names::ROLE_LABEL`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ObjectRole {
    Host,
    Credential,
    /// A join string's envelope, and its temporary account.
    Join,
    /// The envelope of a new credential, which owns the old one.
    Rotation,
    /// An empty ConfigMap that stands for as long as no machine has joined with a new credential. It owns the
    /// credentials that the new one replaces. Unlike the join's envelope it never expires, or they would too.
    JoinMarker,
}

impl ObjectRole {
    pub fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Credential => "credential",
            Self::Join => "join",
            Self::Rotation => "rotation",
            Self::JoinMarker => "vacancy",
        }
    }

    pub fn selector(self) -> String {
        format!("{}={}", names::ROLE_LABEL, self.name())
    }

    pub fn is_role_of(self, metadata: &ObjectMeta) -> bool {
        label(metadata, names::ROLE_LABEL) == Some(self.name())
    }

    /// The label that names the host.
    pub fn host_label(self) -> &'static str {
        if self == Self::JoinMarker { names::AWAITED_LABEL } else { names::HOST_LABEL }
    }

    /// The host whose object this is.
    pub fn host_of(self, metadata: &ObjectMeta) -> Option<&str> {
        annotation(metadata, self.host_label()).or(label(metadata, self.host_label()))
    }

    /// A name that is too long for the label is also in an annotation with the same key.
    fn mark(self, metadata: &mut ObjectMeta, host: &str, manager: &str) {
        let short = host_as_label(host);
        let labels =
            text_map([(self.host_label(), &short), (names::ROLE_LABEL, self.name()), (names::MANAGED_BY, manager)]);
        metadata.labels.get_or_insert_default().extend(labels.unwrap_or_default());
        if short != host {
            metadata.annotations.get_or_insert_default().insert(self.host_label().to_owned(), host.to_owned());
        }
    }
}

/// An account's valid tokens, by what ends each.
#[derive(Default)]
pub struct Credentials {
    /// Nothing ends these. There is more than one only after a command was cut short.
    pub lasting: Vec<Secret>,
    /// It ends when the host has fetched the lasting one.
    pub rotating: Option<Secret>,
    /// They end when a machine joins with the lasting one.
    pub replaced: Vec<Secret>,
}

impl Credentials {
    /// The one that the host holds, or is to join with.
    pub fn current(&self) -> Option<&Secret> {
        self.rotating.as_ref().or(self.lasting.first()).filter(|_| self.lasting.len() <= 1)
    }
}

pub struct HostAccount<'a> {
    pub api: &'a Api,
    pub host: &'a str,
    pub metadata: ObjectMeta,
}

impl<'a> HostAccount<'a> {
    pub async fn find(api: &'a Api, host: &'a str) -> Result<Option<Self>> {
        let key = kinds::SERVICE_ACCOUNT.within(HOSTS_NAMESPACE, host);
        Ok(api.get(&key).await?.map(|MetadataOnly { metadata }| Self { api, host, metadata }))
    }

    /// `metadata` holds any further labels and annotations.
    pub async fn create(api: &'a Api, host: &'a str, mut metadata: ObjectMeta) -> Result<Self> {
        let key = kinds::SERVICE_ACCOUNT.within(HOSTS_NAMESPACE, host);
        ObjectRole::Host.mark(&mut metadata, host, api.manager);
        let account = ServiceAccount { metadata, automount_service_account_token: Some(false), ..Default::default() };
        Ok(Self { api, host, metadata: api.write(Verb::Create, &key, &key.object(&account)).await?.metadata })
    }

    pub async fn delete(&self) -> Result<()> {
        self.remove(kinds::SERVICE_ACCOUNT, &self.metadata).await
    }

    async fn remove(&self, kind: Kind, metadata: &ObjectMeta) -> Result<()> {
        Ok(self.api.delete(&kind.at(metadata), metadata.uid.clone()).await?)
    }

    /// Creates an object that lives no longer than the account.
    pub async fn add(&self, kind: Kind, name: &str, role: ObjectRole, body: &impl Serialize) -> Result<object::Object> {
        let key = kind.within(HOSTS_NAMESPACE, name);
        let mut object = key.object(body);
        role.mark(&mut object.metadata, self.host, self.api.manager);
        object.metadata.owner_references = kinds::SERVICE_ACCOUNT.as_owner(&self.metadata);
        Ok(self.api.write(Verb::Create, &key, &object).await?)
    }

    async fn parts<T: DeserializeOwned>(&self, kind: Kind, role: ObjectRole) -> Result<Vec<T>> {
        let selector = format!("{}={},{}", role.host_label(), host_as_label(self.host), role.selector());
        let mut found = Vec::new();
        self.api.list(kind, Some(HOSTS_NAMESPACE), &selector, |object| found.push(object)).await?;
        Ok(found)
    }

    async fn remove_parts(&self, kind: Kind, role: ObjectRole, except: Option<&ObjectMeta>) -> Result<()> {
        for MetadataOnly { metadata } in self.parts(kind, role).await? {
            if except.is_none_or(|kept| kept.uid != metadata.uid) {
                self.remove(kind, &metadata).await?;
            }
        }
        Ok(())
    }

    /// Makes every join string of this host worthless, without waiting for the garbage collector.
    pub async fn cancel_joins(&self) -> Result<()> {
        self.remove_parts(kinds::CONFIG_MAP, ObjectRole::Join, None).await?;
        self.remove_parts(kinds::SERVICE_ACCOUNT, ObjectRole::Join, None).await
    }

    /// Whether no machine has joined with the newest credential, or a join string is yet to be used.
    pub async fn awaits_join(&self) -> Result<bool> {
        let has = async |role| anyhow::Ok(!self.parts::<MetadataOnly>(kinds::CONFIG_MAP, role).await?.is_empty());
        Ok(has(ObjectRole::JoinMarker).await? || has(ObjectRole::Join).await?)
    }

    pub async fn credentials(&self) -> Result<Credentials> {
        let mut credentials = Credentials::default();
        let secrets = self.parts::<Secret>(kinds::SECRET, ObjectRole::Credential).await?;
        for secret in secrets.into_iter().filter(|secret| tokens::is_for(secret, &self.metadata)) {
            let owner = secret.metadata.owner_references.iter().flatten().next();
            let Some(owner) = owner.filter(|owner| owner.kind == kinds::CONFIG_MAP.name) else {
                credentials.lasting.push(secret);
                continue;
            };
            match self.api.get::<MetadataOnly>(&kinds::CONFIG_MAP.within(HOSTS_NAMESPACE, &owner.name)).await? {
                Some(owner) if ObjectRole::JoinMarker.is_role_of(&owner.metadata) => credentials.replaced.push(secret),
                Some(_) => credentials.rotating = Some(secret),
                // The host has moved on, and the garbage collector has not come yet.
                None => self.remove(kinds::SECRET, &secret.metadata).await?,
            }
        }
        Ok(credentials)
    }

    /// `claim` is the fingerprint of the group's claim that it answers.
    pub async fn add_credential(&self, claim: Option<&str>) -> Result<Secret> {
        let (name, mut secret) = tokens::lasting(&self.metadata);
        let annotations = secret.metadata.annotations.get_or_insert_default();
        annotations.extend(claim.map(|claim| (names::CLAIM_ANNOTATION.to_owned(), claim.to_owned())));
        Ok(object::parse(&self.add(kinds::SECRET, &name, ObjectRole::Credential, &secret).await?)?)
    }

    /// Has the gateway review every other credential of this host at each new tunnel. Call it before one of those can end.
    pub async fn announce_credential(&self, newest: &Secret) -> Result<()> {
        let annotations = text_map([(CREDENTIAL_ANNOTATION, newest.metadata.name.as_deref().unwrap_or_default())]);
        let metadata = ObjectMeta { annotations, ..Default::default() };
        self.api.write(Verb::Merge, &kinds::SERVICE_ACCOUNT.at(&self.metadata), &MetadataOnly { metadata }).await?;
        Ok(())
    }

    /// Makes a credential, and returns its token. All of `earlier` end when a machine joins with it. `is_new` says that
    /// the account has just been made.
    pub async fn replace_credentials(&self, earlier: Credentials, is_new: bool) -> Result<String> {
        let secret = self.add_credential(None).await?;
        let token = match tokens::of_new(self.api, &secret).await {
            Ok(token) => token,
            Err(error) => return self.remove(kinds::SECRET, &secret.metadata).await.and(Err(error)),
        };
        let name = Envelope::join_marker_name(&token);
        let marker =
            self.add(kinds::CONFIG_MAP, &name, ObjectRole::JoinMarker, &MetadataOnly::default()).await?.metadata;
        let earlier = Vec::from_iter(earlier.lasting.into_iter().chain(earlier.rotating).chain(earlier.replaced));
        // A credential whose Secret has been deleted may still have a proof.
        if !is_new {
            self.announce_credential(&secret).await?;
        }
        for old in &earlier {
            tie_to(self.api, &kinds::SECRET.at(&old.metadata), &marker).await?;
        }
        if !earlier.is_empty() {
            // These own nothing any more.
            self.remove_parts(kinds::CONFIG_MAP, ObjectRole::JoinMarker, Some(&marker)).await?;
            self.remove_parts(kinds::CONFIG_MAP, ObjectRole::Rotation, None).await?;
        }
        Ok(token)
    }
}

pub fn not_enrolled(host: &str) -> String {
    format!("{host} is not enrolled: there is no ServiceAccount {HOSTS_NAMESPACE}/{host}")
}
