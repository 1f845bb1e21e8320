//! Signs hosts' certificates in legacy mode, where open-source Calico has no signer.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use k8s_openapi::{
    ByteString,
    api::{
        authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
        certificates::v1::{CertificateSigningRequest, CertificateSigningRequestCondition},
    },
};
use serval_calico::api::CalicoApi;
use serval_cli::printable;
use serval_enrollment::{
    certificate::{CLIENT_NAME, HOST_LABEL, OPERATOR_LABEL, REQUEST_PREFIX},
    host_as_label,
};
use serval_fleet::parallel;
use serval_k8s::{
    Editable,
    api::{Api, Verb},
    calico::HostEndpoint,
    kinds::{self, Kind},
    object::{self, Object, label},
};
use serval_plan::{
    names,
    pki::{CertificateRequest, Keypair},
};
use time::OffsetDateTime;
use tokio::{sync::watch, time::timeout};
use tracing::{info, warn};

use crate::retry;

/// Nothing can revoke a certificate, so this is how long a revoked host keeps its stream.
const LIFETIME: time::Duration = time::Duration::hours(24);

/// The requests that wait for an answer.
#[derive(Clone, PartialEq)]
pub struct SigningQueue {
    /// The Secret of the CA that signs them.
    pub ca: Arc<Object>,
    pub names: Vec<String>,
}

/// Whether this is a host's request that has no answer yet.
pub fn is_waiting(request: &CertificateSigningRequest) -> bool {
    request.metadata.name.as_ref().is_some_and(|name| name.starts_with(REQUEST_PREFIX))
        && request.status.as_ref().is_none_or(|status| status.certificate.is_none())
        && !has(request, "Denied")
        && !has(request, "Failed")
}

fn has(request: &CertificateSigningRequest, condition: &str) -> bool {
    request.status.iter().flat_map(|status| &status.conditions).flatten().any(|found| found.type_ == condition)
}

/// The queue is `None` while the requests are not ours to answer.
pub async fn run(
    api: Api,
    mut queue: watch::Receiver<Option<SigningQueue>>,
    calico: watch::Receiver<Option<CalicoApi>>,
) -> Infallible {
    let mut backoff = retry::backoff();
    loop {
        let waiting = queue.borrow_and_update().clone();
        let mut failed = false;
        // A CA that cannot be used is in the status already.
        if let Some(SigningQueue { ca, names }) = waiting
            && let Ok(secret) = object::parse(&ca)
            && let Ok(ca) = Keypair::from_secret(&secret, OffsetDateTime::now_utc())
        {
            let endpoints = calico.borrow().map(|calico| kinds::stored(calico, kinds::HOST_ENDPOINTS));
            let try_answer = async |name: &String| {
                let outcome = answer(&api, &ca, endpoints, name).await;
                outcome.inspect_err(|error| warn!("cannot answer {}: {error:#}", printable(name)))
            };
            failed = parallel::each(&names, try_answer).await.iter().any(Result::is_err);
        }
        if !failed {
            backoff.reset();
        }
        let _ = timeout(if failed { backoff.pause(None) } else { Duration::MAX }, queue.changed()).await;
    }
}

async fn answer(api: &Api, ca: &Keypair, endpoints: Option<Kind>, name: &str) -> Result<()> {
    let key = kinds::CSR.named(name);
    let stored = api.get::<Editable<CertificateSigningRequest>>(&key).await?;
    let Some(mut request) = stored.filter(|request| is_waiting(request)) else { return Ok(()) };
    // Somebody else's approval changes nothing: these rules decide what this CA signs.
    let verdict = judge(api, endpoints.context("Calico's HostEndpoints cannot be read yet")?, &request).await?;
    let is_approved = has(&request, "Approved");
    let (verb, kind, message) = match &verdict {
        Ok(_) => (Verb::Approval, "Approved", "the host asks for its own certificate".to_owned()),
        Err(cause) if is_approved => (Verb::Status, "Failed", printable(cause)),
        Err(cause) => (Verb::Approval, "Denied", printable(cause)),
    };
    if verdict.is_err() || !is_approved {
        let condition = CertificateSigningRequestCondition {
            type_: kind.into(),
            status: "True".into(),
            reason: Some("ServalSigner".into()),
            message: Some(message.clone()),
            ..Default::default()
        };
        request.status.get_or_insert_default().conditions.get_or_insert_default().push(condition);
        request = object::parse(&api.write(verb, &key, &request).await?)?;
    }
    let Ok(wanted) = verdict else {
        warn!("refused {}: {message}", printable(name));
        return Ok(());
    };
    let certificate = ca.sign_client(&wanted, OffsetDateTime::now_utc(), LIFETIME)?;
    request.status.get_or_insert_default().certificate = Some(ByteString(certificate.into_bytes()));
    api.write(Verb::Status, &key, &request).await?;
    info!("signed {}", printable(name));
    Ok(())
}

/// The outer error is a failure to find out, and the inner one a reason to refuse.
async fn judge(
    api: &Api,
    endpoints: Kind,
    request: &CertificateSigningRequest,
) -> Result<Result<CertificateRequest, String>> {
    let (host, wanted) = match examine(request) {
        Ok(found) => found,
        Err(cause) => return Ok(Err(cause)),
    };
    let asker = &request.spec;
    let (group, resource) = names::CERTIFICATE_RIGHT;
    let (resource, subresource) = resource.split_once('/').unwrap_or_default();
    let right = ResourceAttributes {
        verb: Some("create".into()),
        group: Some(group.into()),
        resource: Some(resource.into()),
        subresource: Some(subresource.into()),
        name: Some(CLIENT_NAME.into()),
        ..Default::default()
    };
    let spec = SubjectAccessReviewSpec {
        user: asker.username.clone(),
        uid: asker.uid.clone(),
        groups: asker.groups.clone(),
        extra: asker.extra.clone(),
        resource_attributes: Some(right),
        non_resource_attributes: None,
    };
    let review = SubjectAccessReview { spec, ..Default::default() };
    let review: SubjectAccessReview =
        object::parse(&api.write(Verb::Create, &kinds::ACCESS_REVIEW.named(""), &review).await?)?;
    if !review.status.is_some_and(|status| status.allowed) {
        return Ok(Err(format!("{host} may not create {resource}/{subresource} in {group}")));
    }
    Ok(if has_endpoint(api, endpoints, host).await? {
        Ok(wanted)
    } else {
        Err(format!("no HostEndpoint has the node {host}"))
    })
}

/// The rules that need nothing but the request. Returns the host that it is for.
fn examine(request: &CertificateSigningRequest) -> Result<(&str, CertificateRequest), String> {
    let CertificateSigningRequest { metadata, spec, .. } = request;
    let name = metadata.name.as_deref().unwrap_or_default();
    let host = name.trim_start_matches(REQUEST_PREFIX).split(':').next().unwrap_or_default();
    let asker = spec.username.as_deref().unwrap_or_default();
    if names::host_account(asker) != Some(host) || host == names::HOST_IDENTITY {
        return Err(format!("{asker} is not the host {host}: a host asks with the identity that enroll gave it"));
    }
    let labelled = host_as_label(host);
    if label(metadata, HOST_LABEL) != Some(&labelled) || label(metadata, OPERATOR_LABEL).is_none() {
        return Err(format!("it needs the labels {OPERATOR_LABEL} and {HOST_LABEL}={labelled}"));
    }
    let pem = String::from_utf8_lossy(&spec.request.0);
    let wanted = CertificateRequest::parse(&pem).map_err(|error| format!("{error:#}"))?;
    match wanted.common_name() {
        Some(CLIENT_NAME) if wanted.has_address() => Err("it asks for an IP address".into()),
        Some(CLIENT_NAME) => Ok((host, wanted)),
        _ => Err(format!("its CN must be {CLIENT_NAME}")),
    }
}

async fn has_endpoint(api: &Api, kind: Kind, host: &str) -> Result<bool> {
    // There is no field selector for the node, so the name that enroll gives is tried before the whole list.
    let mut found = api.get(&kind.named(host)).await?.is_some_and(|endpoint: HostEndpoint| endpoint.spec.node == host);
    if !found {
        api.list(kind, None, "", |endpoint: HostEndpoint| found |= endpoint.spec.node == host).await?;
    }
    Ok(found)
}
