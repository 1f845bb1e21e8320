//! A group's string. Its secret is the token of a ServiceAccount that has the group's name and that the group owns.

use anyhow::Result;
use k8s_openapi::api::core::v1::{Secret, ServiceAccount};
use kube::api::ObjectMeta;
use serde_json::json;
use serval_enrollment::GroupString;
use serval_fleet::{group::HostGroup, tokens};
use serval_k8s::{
    api::{Api, Verb},
    kinds,
    object::{self, MetadataOnly, text_map},
};
use serval_plan::names::{self, GROUPS_NAMESPACE};

use crate::fleet::join_target::JoinTarget;

/// The string, and whether it is new. One that works is kept, unless it is to be replaced.
pub async fn get(api: &Api, group: &HostGroup, target: JoinTarget, replace: bool) -> Result<(GroupString, bool)> {
    let name = group.metadata.name.clone().unwrap_or_default();
    let (token, is_new) = match stored_token(api, &name, &group.metadata).await?.filter(|_| !replace) {
        Some(token) => (token, false),
        None => (new_token(api, &name, &group.metadata).await?, true),
    };
    let note = json!({"metadata": {"annotations": {names::LEADS_TO: target.leads_to()}}});
    if let Err(failure) = api.merge(&kinds::SERVICE_ACCOUNT.within(GROUPS_NAMESPACE, &name), &note).await {
        eprintln!("Warning: a change of the endpoint or the CA will take this string for an old one: {failure}.");
    }
    Ok((GroupString { server: target.server, group: name, authorities: target.authorities, token }, is_new))
}

/// Makes the group's string worthless. Kubernetes deletes the token's Secret afterwards.
pub async fn end(api: &Api, name: &str) -> Result<()> {
    Ok(api.delete(&kinds::SERVICE_ACCOUNT.within(GROUPS_NAMESPACE, name), None).await?)
}

async fn stored_token(api: &Api, name: &str, group: &ObjectMeta) -> Result<Option<String>> {
    let account = api.get::<MetadataOnly>(&kinds::SERVICE_ACCOUNT.within(GROUPS_NAMESPACE, name)).await?;
    // An earlier group of this name may have left its account, and that group's string must stay dead.
    let is_ours = |account: &MetadataOnly| account.metadata.owner_references == kinds::HOST_GROUP.as_owner(group);
    let Some(account) = account.filter(is_ours) else { return Ok(None) };
    let mut secrets = Vec::<Secret>::new();
    let selector = format!("{}={name}", names::GROUP_LABEL);
    api.list(kinds::SECRET, Some(GROUPS_NAMESPACE), &selector, |secret| secrets.push(secret)).await?;
    let Some(secret) = secrets.iter().find(|secret| tokens::is_for(secret, &account.metadata)) else { return Ok(None) };
    tokens::working(api, secret).await
}

async fn new_token(api: &Api, name: &str, group: &ObjectMeta) -> Result<String> {
    end(api, name).await?;
    let key = kinds::SERVICE_ACCOUNT.within(GROUPS_NAMESPACE, name);
    let metadata = ObjectMeta { owner_references: kinds::HOST_GROUP.as_owner(group), ..Default::default() };
    let account = ServiceAccount { metadata, automount_service_account_token: Some(false), ..Default::default() };
    let account = api.write(Verb::Create, &key, &key.object(&account)).await?.metadata;

    let (secret_name, mut secret) = tokens::lasting(&account);
    secret.metadata.labels = text_map([(names::GROUP_LABEL, name)]);
    secret.metadata.owner_references = kinds::SERVICE_ACCOUNT.as_owner(&account);
    let key = kinds::SECRET.within(GROUPS_NAMESPACE, &secret_name);
    tokens::of_new(api, &object::parse(&api.write(Verb::Create, &key, &key.object(&secret)).await?)?).await
}
