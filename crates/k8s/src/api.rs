//! Single requests to the API server. Each has a deadline, and each write can be reported.

use std::{
    sync::Arc,
    time::{Duration, Instant, UNIX_EPOCH},
};

use futures_util::{AsyncBufReadExt, Stream, stream};
use http::{
    HeaderValue, Method,
    header::{ACCEPT, CONTENT_TYPE, DATE},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ListMeta, ObjectMeta, Preconditions};
use kube::{
    Client, Resource,
    api::{DynamicObject, ListParams},
    core::Request,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

pub use crate::client::{ClusterChoice, choose, config};
use crate::{
    client,
    kinds::{Kind, ObjectKey},
    object::{self, MetadataOnly, Object},
};

const DEADLINE: Duration = Duration::from_secs(10);
const WHOLE_LIST_DEADLINE: Duration = Duration::from_secs(60);
/// Errors end up in status and in events, and an event's note holds 1 KiB.
const MAX_ERROR_CHARS: usize = 600;
/// Objects in one page of a list.
const PAGE: u32 = 500;
const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Verb {
    /// Server-side apply, which also creates.
    Apply,
    Create,
    Replace,
    Merge,
    Scale,
    Status,
    MergeStatus,
    Approval,
    Token,
    Delete,
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct ApiFailure {
    /// The HTTP status, if there was an answer.
    pub code: Option<u16>,
    pub message: String,
}

impl From<&kube::Error> for ApiFailure {
    fn from(error: &kube::Error) -> Self {
        let (code, mut message) = match error {
            kube::Error::Api(status) => (Some(status.code), status.message.clone()),
            other => (None, other.to_string()),
        };
        if let Some(cause) = anyhow::Chain::new(error).last().filter(|_| code.is_none()).map(|cause| cause.to_string())
            && !message.contains(&cause)
        {
            message = format!("{message}: {cause}");
        }
        Self { code, message: message.chars().take(MAX_ERROR_CHARS).collect() }
    }
}

/// One page of a list.
#[derive(Deserialize)]
struct ListPage<T> {
    #[serde(default)]
    metadata: ListMeta,
    items: Option<Vec<T>>,
}

/// One finished write.
pub struct WriteReport {
    pub kind: Kind,
    pub verb: Verb,
    /// `success`, `conflict`, `timeout` or `error`.
    pub result: &'static str,
    pub took: Duration,
}

#[derive(Clone)]
pub struct Api {
    pub client: Client,
    /// The field manager of every write.
    pub manager: &'static str,
    report: Arc<dyn Fn(WriteReport) + Send + Sync>,
}

impl Api {
    /// It tries nothing twice: callers retry with their own pauses, and report the failure meanwhile.
    pub async fn connect(manager: &'static str) -> anyhow::Result<Self> {
        Ok(Self { client: client::new(false, DEADLINE).await?, manager, report: Arc::new(drop) })
    }

    /// For a person at a terminal, who would rather wait out a busy server.
    pub async fn connect_with_retries(manager: &'static str) -> anyhow::Result<Self> {
        Ok(Self { client: client::new(true, DEADLINE).await?, manager, report: Arc::new(drop) })
    }

    pub fn reporting_to(self, report: impl Fn(WriteReport) + Send + Sync + 'static) -> Self {
        Self { report: Arc::new(report), ..self }
    }

    /// Like [`Self::get`], but as a list by name, so that a 404 means that the cluster lacks the whole kind.
    pub async fn look_up(&self, key: &ObjectKey) -> Result<Option<Object>, ApiFailure> {
        let params = ListParams::default().fields(&format!("metadata.name={}", key.name));
        let request = Request::new(collection(key)).list(&params).map_err(unanswered)?;
        Ok(self.exchange::<ListPage<Object>>(request).await?.items.and_then(|mut items| items.pop()))
    }

    /// Visits each object that has these labels, holding one page at a time.
    pub async fn list<T: DeserializeOwned>(
        &self,
        kind: Kind,
        namespace: Option<&str>,
        labels: &str,
        visit: impl FnMut(T),
    ) -> Result<(), ApiFailure> {
        self.list_as("application/json", kind, namespace, labels, visit).await
    }

    /// Every object of a cluster-scoped kind, from the API server's cache. That can be a moment behind, and is several
    /// times as fast for custom resources. The cache has no pages, so the answer may take longer than others.
    pub async fn list_cached<T: DeserializeOwned>(&self, kind: Kind) -> Result<Vec<T>, ApiFailure> {
        let request = http::Request::get(collection(&kind.named("")) + "?resourceVersion=0").body(Vec::new());
        let page: ListPage<T> = self.exchange_within(WHOLE_LIST_DEADLINE, request.map_err(unanswered)?).await?;
        Ok(page.items.unwrap_or_default())
    }

    /// Every object of a kind as of this moment, in all namespaces, and the resource version of that moment. With no
    /// pages, the API server answers from its cache once that has caught up.
    pub async fn list_now<T: DeserializeOwned>(
        &self,
        kind: Kind,
        only_metadata: bool,
    ) -> Result<(Vec<T>, String), ApiFailure> {
        let accept = if only_metadata { METADATA_LIST } else { "application/json" };
        let request = http::Request::get(collection(&kind.named(""))).header(ACCEPT, accept).body(Vec::new());
        let page: ListPage<T> = self.exchange_within(WHOLE_LIST_DEADLINE, request.map_err(unanswered)?).await?;
        Ok((page.items.unwrap_or_default(), page.metadata.resource_version.unwrap_or_default()))
    }

    /// An object as it was at a resource version. It fails with a 410 once etcd has forgotten that, after five minutes.
    pub async fn get_as_of(&self, key: &ObjectKey, version: u64) -> Result<Option<Object>, ApiFailure> {
        let query =
            format!("?fieldSelector=metadata.name%3D{}&resourceVersion={version}&resourceVersionMatch=Exact", key.name);
        let page: ListPage<Object> = self.fetch(collection(key) + &query).await?;
        Ok(page.items.and_then(|mut items| items.pop()))
    }

    /// As [`Self::list`], but the API server sends only each object's metadata.
    pub async fn list_metadata(
        &self,
        kind: Kind,
        namespace: Option<&str>,
        labels: &str,
        mut visit: impl FnMut(ObjectMeta),
    ) -> Result<(), ApiFailure> {
        self.list_as(METADATA_LIST, kind, namespace, labels, |found: MetadataOnly| visit(found.metadata)).await
    }

    async fn list_as<T: DeserializeOwned>(
        &self,
        accept: &'static str,
        kind: Kind,
        namespace: Option<&str>,
        labels: &str,
        mut visit: impl FnMut(T),
    ) -> Result<(), ApiFailure> {
        let collection = Request::new(DynamicObject::url_path(&kind.api_resource(), namespace));
        let mut params = ListParams::default().labels(labels).limit(PAGE);
        loop {
            let mut request = collection.list(&params).map_err(unanswered)?;
            request.headers_mut().insert(ACCEPT, HeaderValue::from_static(accept));
            let page: ListPage<T> = self.exchange(request).await?;
            page.items.into_iter().flatten().for_each(&mut visit);
            match page.metadata.continue_.as_deref() {
                None | Some("") => return Ok(()),
                Some(next) => params = params.continue_token(next),
            }
        }
    }

    /// How many objects have these labels.
    pub async fn count(&self, kind: Kind, namespace: Option<&str>, labels: &str) -> Result<i64, ApiFailure> {
        let mut count = 0;
        self.list_metadata(kind, namespace, labels, |_| count += 1).await?;
        Ok(count)
    }

    /// Whether the cluster has this kind. Anybody may ask that.
    pub async fn serves(&self, kind: Kind) -> Result<bool, ApiFailure> {
        match self.fetch::<Value>(format!("/apis/{}", kind.api_version)).await {
            Err(ApiFailure { code: Some(404), .. }) => Ok(false),
            found => Ok(found?["resources"].as_array().into_iter().flatten().any(|it| it["name"] == kind.plural)),
        }
    }

    /// The API server's time, in seconds since 1970.
    pub async fn time(&self) -> Result<u64, ApiFailure> {
        let request = http::Request::get("/version").body(kube::client::Body::empty()).map_err(unanswered)?;
        let answer = tokio::time::timeout(DEADLINE, self.client.send(request)).await.map_err(unanswered)?;
        let answer = answer.map_err(|error| ApiFailure::from(&error))?;
        let date = answer.headers().get(DATE).and_then(|date| httpdate::parse_http_date(date.to_str().ok()?).ok());
        let seconds = date.and_then(|date| Some(date.duration_since(UNIX_EPOCH).ok()?.as_secs()));
        seconds.ok_or_else(|| unanswered("the API server's answer has no date"))
    }

    /// Deletes the object with this uid unless it is gone, and never a later one of its name.
    pub async fn delete(&self, key: &ObjectKey, uid: Option<String>) -> Result<(), ApiFailure> {
        match self.write(Verb::Delete, key, &Preconditions { uid, resource_version: None }).await {
            Ok(_) | Err(ApiFailure { code: Some(404), .. }) => Ok(()),
            Err(failure) => Err(failure),
        }
    }

    pub async fn get<T: DeserializeOwned>(&self, key: &ObjectKey) -> Result<Option<T>, ApiFailure> {
        match self.fetch(format!("{}/{}", collection(key), key.name)).await {
            Err(ApiFailure { code: Some(404), .. }) => Ok(None),
            found => found.map(Some),
        }
    }

    /// Returns what the server answers, which is mostly the object. For a deletion, `body` is the preconditions.
    pub async fn write(&self, verb: Verb, key: &ObjectKey, body: &impl Serialize) -> Result<Object, ApiFailure> {
        self.write_json(verb, key, &object::to_json(body)).await
    }

    /// As [`Verb::Merge`], but a null in `patch` removes its field.
    pub async fn merge(&self, key: &ObjectKey, patch: &Value) -> Result<Object, ApiFailure> {
        self.write_json(Verb::Merge, key, patch).await
    }

    /// As [`Self::write`], but the nulls in `body` are sent too.
    pub async fn write_json(&self, verb: Verb, key: &ObjectKey, body: &Value) -> Result<Object, ApiFailure> {
        let (name, deletion) = (&key.name, json!({"preconditions": body, "propagationPolicy": "Background"}));
        let (method, path, content_type, body) = match verb {
            Verb::Apply => (Method::PATCH, format!("/{name}?force=true&"), "application/apply-patch+yaml", body),
            Verb::Create => (Method::POST, "?".to_owned(), "application/json", body),
            Verb::Replace => (Method::PUT, format!("/{name}?"), "application/json", body),
            Verb::Merge => (Method::PATCH, format!("/{name}?"), "application/merge-patch+json", body),
            Verb::Scale => (Method::PATCH, format!("/{name}/scale?"), "application/merge-patch+json", body),
            Verb::Status => (Method::PUT, format!("/{name}/status?"), "application/json", body),
            Verb::MergeStatus => (Method::PATCH, format!("/{name}/status?"), "application/merge-patch+json", body),
            Verb::Approval => (Method::PUT, format!("/{name}/approval?"), "application/json", body),
            Verb::Token => (Method::POST, format!("/{name}/token?"), "application/json", body),
            Verb::Delete => (Method::DELETE, format!("/{name}?"), "application/json", &deletion),
        };
        let path = format!("{}{path}fieldManager={}", collection(key), self.manager);
        let started = Instant::now();
        let request = http::Request::builder().method(method).uri(path).header(CONTENT_TYPE, content_type);
        let answer = self.exchange(request.body(body.to_string().into_bytes()).map_err(unanswered)?).await;
        let result = match &answer {
            Ok(_) => "success",
            Err(ApiFailure { code: Some(409), .. }) => "conflict",
            Err(_) if started.elapsed() >= DEADLINE => "timeout",
            Err(_) => "error",
        };
        (self.report)(WriteReport { kind: key.kind, verb, result, took: started.elapsed() });
        read(answer?)
    }

    async fn fetch<T: DeserializeOwned>(&self, path: String) -> Result<T, ApiFailure> {
        read(self.exchange(http::Request::get(path).body(Vec::new()).map_err(unanswered)?).await?)
    }

    /// Any request, with a JSON answer.
    pub async fn exchange<T: DeserializeOwned>(&self, request: http::Request<Vec<u8>>) -> Result<T, ApiFailure> {
        self.exchange_within(DEADLINE, request).await
    }

    /// Any request, with an answer that is read as it comes. `patience` is for its start, and for each further part.
    pub async fn stream(
        &self,
        patience: Duration,
        request: http::Request<Vec<u8>>,
    ) -> Result<impl Stream<Item = Result<Vec<u8>, ApiFailure>> + use<>, ApiFailure> {
        let late = move |_| unanswered(format!("no answer within {patience:?}"));
        let body = tokio::time::timeout(patience, self.client.request_stream(request)).await.map_err(late)?;
        let body = Box::pin(body.map_err(|error| ApiFailure::from(&error))?);
        Ok(stream::try_unfold(body, move |mut body| async move {
            let part =
                tokio::time::timeout(patience, body.fill_buf()).await.map_err(late)?.map_err(unanswered)?.to_vec();
            body.consume_unpin(part.len());
            Ok((!part.is_empty()).then_some((part, body)))
        }))
    }

    async fn exchange_within<T: DeserializeOwned>(
        &self,
        deadline: Duration,
        request: http::Request<Vec<u8>>,
    ) -> Result<T, ApiFailure> {
        match tokio::time::timeout(deadline, self.client.request(request)).await {
            Ok(answer) => answer.map_err(|error| ApiFailure::from(&error)),
            Err(_) => Err(unanswered(format!("no answer within {deadline:?}"))),
        }
    }
}

fn read<T: DeserializeOwned>(answer: Value) -> Result<T, ApiFailure> {
    serde_json::from_value(answer).map_err(|error| ApiFailure::from(&kube::Error::SerdeError(error)))
}

fn unanswered(cause: impl ToString) -> ApiFailure {
    ApiFailure { code: None, message: cause.to_string() }
}

fn collection(key: &ObjectKey) -> String {
    DynamicObject::url_path(&key.kind.api_resource(), key.namespace.as_deref())
}
