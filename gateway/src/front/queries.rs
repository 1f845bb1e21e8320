//! What operators ask a replica: who is connected, what policy says, how far a change has got, hosts' flows, and
//! a copy of the store.
//!
//! A question about the store is answered from a frozen version of it, on one thread of low priority. So neither the
//! main thread nor a worker reads the store for it.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::stream;
use http::{HeaderValue, Response, StatusCode, header};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use serde::Serialize;
use serval_calico::key;
use serval_enrollment::INSPECTOR_ACCOUNT;
use serval_explain::{HostFacts, Question, StoreRevisions, Unanswerable};
use serval_listing::{DeliveryStatus, Listing, PresenceList, ReplicaProgress};
use serval_protocol::{Entry, feed::FrozenStore, message::SyncerType};
use serval_survey::SurveyRequest;
use tokio::sync::{Semaphore, mpsc::Receiver, oneshot};

use super::{failure::HttpFailure, route::OperatorQuery};
use crate::{
    backend::Body,
    export::{ExportRefusal, Exports},
    fanout::{Hubs, Mail, Mailboxes, ScopeHandle, with_report},
    store_policy::policy_of,
    survey::{SurveyRefusal, Surveys},
};

/// Questions about policy that are being answered or wait. One more gets a 429.
const MAX_OPEN: usize = 16;
/// From the start of one such question to that of the next.
const SPACING: Duration = Duration::from_millis(20);
/// Hosts that one listing may name.
const MAX_WANTED: usize = 16;

type Job = Box<dyn FnOnce() + Send>;

pub struct Queries {
    hubs: Hubs,
    mailboxes: Mailboxes,
    scopes: Option<ScopeHandle>,
    surveys: Arc<Surveys>,
    exports: Exports,
    places: Semaphore,
    jobs: mpsc::SyncSender<Job>,
    /// Tells this process's moments from another's.
    process: u64,
    /// How many moments have been named.
    moments: AtomicU64,
}

impl Queries {
    /// `on_start` runs on the thread that answers.
    pub fn new(
        hubs: Hubs,
        mailboxes: Mailboxes,
        scopes: Option<ScopeHandle>,
        surveys: Arc<Surveys>,
        exports: Exports,
        on_start: fn(),
    ) -> std::io::Result<Self> {
        let (jobs, queue) = mpsc::sync_channel::<Job>(MAX_OPEN);
        thread::Builder::new().name("queries".to_owned()).spawn(move || {
            on_start();
            for job in queue {
                let started = Instant::now();
                // A job only reads, and one that panics has dropped its reply.
                let _ = catch_unwind(AssertUnwindSafe(job));
                thread::sleep(SPACING.saturating_sub(started.elapsed()));
            }
        })?;
        Ok(Self {
            hubs,
            mailboxes,
            scopes,
            surveys,
            exports,
            places: Semaphore::new(MAX_OPEN),
            jobs,
            process: rand::random(),
            moments: 0.into(),
        })
    }

    /// Felix's store, if the replica has one.
    pub async fn store(&self) -> Option<FrozenStore> {
        self.hubs[SyncerType::Felix as usize].freeze().await
    }

    pub async fn answer(&self, query: OperatorQuery, parameters: &str) -> Result<Response<Body>, HttpFailure> {
        let all = |name: &'static str| {
            form_urlencoded::parse(parameters.as_bytes())
                .filter(move |(key, _)| key == name)
                .map(|(_, value)| value.into_owned())
        };
        let body = match query {
            OperatorQuery::Hosts => json(&self.list(all("host").take(MAX_WANTED).collect()).await),
            OperatorQuery::Presence => {
                let listed = self.mailboxes.ask_all(|reply| Mail::List([].into(), reply)).await;
                json(&PresenceList {
                    hosts: listed
                        .iter()
                        .filter_map(|(connection, report)| connection.presence(report.as_deref()))
                        .collect(),
                })
            }
            OperatorQuery::Explain => {
                let question = serde_json::from_str::<Question>(&all("question").next().unwrap_or_default());
                let question =
                    question.map_err(|error| bad_request(format!("the question cannot be read: {error}")))?;
                self.about_store(move |store| Ok(json(&policy_of(store).explain(&question)?))).await?
            }
            OperatorQuery::Policies => match (all("host").next(), all("policy").next()) {
                (Some(host), None) => {
                    let facts = all("facts").next().map(|text| serde_json::from_str::<HostFacts>(&text)).transpose();
                    let facts = facts.map_err(|error| bad_request(format!("the facts cannot be read: {error}")))?;
                    self.about_store(move |store| Ok(json(&policy_of(store).policies_of_host(&host, facts.as_ref())?)))
                        .await?
                }
                (None, Some(name)) => {
                    self.about_store(move |store| Ok(json(&policy_of(store).hosts_of_policy(&name)?))).await?
                }
                _ => return Err(bad_request("give either a host or a policy".to_owned())),
            },
            OperatorQuery::Progress => self.progress().await?,
            OperatorQuery::Revisions => {
                self.about_store(|store| Ok(json(&progress(store, key::V1_PREFIX.as_bytes())))).await?
            }
            OperatorQuery::Delivery => self.delivery(all("moment").next()).await?,
            OperatorQuery::Flows => return self.flows(&all("question").next().unwrap_or_default()).await,
            OperatorQuery::Store => return self.exports.store().await.map(streamed).map_err(refused_export),
            OperatorQuery::Facts => return self.exports.facts().await.map(streamed).map_err(refused_export),
        };
        Ok(respond("application/json", body.map_err(Into::into).boxed_unsync()))
    }

    async fn flows(&self, question: &str) -> Result<Response<Body>, HttpFailure> {
        let request = SurveyRequest::parse(question).map_err(|error| bad_request(error.to_string()))?;
        let parts = self.surveys.start(request).await.map_err(|refusal| {
            let status = match refusal {
                SurveyRefusal::Selector(_) => StatusCode::BAD_REQUEST,
                SurveyRefusal::TooMany => StatusCode::TOO_MANY_REQUESTS,
                SurveyRefusal::NoStore => StatusCode::CONFLICT,
                SurveyRefusal::NoMemory => StatusCode::SERVICE_UNAVAILABLE,
                SurveyRefusal::Bug => StatusCode::INTERNAL_SERVER_ERROR,
            };
            HttpFailure::new(status, refusal.to_string())
        })?;
        Ok(streamed(parts))
    }

    async fn list(&self, wanted: Arc<[String]>) -> Listing {
        let listed = self.mailboxes.ask_all(|reply| Mail::List(wanted.clone(), reply)).await;
        let listed = listed.into_iter().map(with_report);
        let mut listing = Listing { replica: serval_relay::hostname(), hosts: listed.collect() };
        if let Some(scopes) = &self.scopes {
            scopes.describe(&mut listing.hosts).await;
        }
        listing
    }

    async fn progress(&self) -> Result<String, HttpFailure> {
        let read = |store: &FrozenStore| {
            let [labels, _] = key::account_labels("serval-system", INSPECTOR_ACCOUNT);
            let mark = store.get(labels.as_bytes());
            Ok((mark.and_then(Entry::revision).unwrap_or(0), progress(store, b"")))
        };
        let (mark, progress) = self.about_store(read).await?;
        if let Some(scopes) = &self.scopes {
            scopes.flush().await;
        }
        // Every worker has now been sent that store, so a question that follows comes behind all of it.
        let moment = format!("{:x}-{}", self.process, self.moments.fetch_add(1, Relaxed) + 1);
        self.paced(move || Ok(json(&ReplicaProgress { moment, mark, progress }))).await
    }

    async fn delivery(&self, moment: Option<String>) -> Result<String, HttpFailure> {
        let number = moment.and_then(|moment| moment.strip_prefix(&format!("{:x}-", self.process))?.parse().ok());
        let number = number.filter(|number| (1..=self.moments.load(Relaxed)).contains(number));
        let _place = self.places.try_acquire().map_err(|_| too_many())?;
        let hosts = self.mailboxes.ask_all(|reply| Mail::AskInForce(number, reply)).await;
        self.paced(move || Ok(json(&DeliveryStatus { knows_moment: number.is_some(), hosts }))).await
    }

    async fn about_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&FrozenStore) -> Result<T, Unanswerable> + Send + 'static,
    ) -> Result<T, HttpFailure> {
        let _place = self.places.try_acquire().map_err(|_| too_many())?;
        let store = self.store().await;
        let store =
            store.ok_or_else(|| HttpFailure::new(StatusCode::CONFLICT, "this replica has no policy from Typha yet"))?;
        self.paced(move || work(&store)).await
    }

    async fn paced<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Unanswerable> + Send + 'static,
    ) -> Result<T, HttpFailure> {
        let (reply, answered) = oneshot::channel();
        self.jobs.try_send(Box::new(move || _ = reply.send(work()))).map_err(|_| too_many())?;
        let failed =
            |_| HttpFailure::new(StatusCode::INTERNAL_SERVER_ERROR, "a bug in the gateway kept it from answering");
        answered
            .await
            .map_err(failed)?
            .map_err(|refusal| HttpFailure::new(StatusCode::UNPROCESSABLE_ENTITY, refusal.to_string()))
    }
}

/// That of the keys which start with `prefix`.
fn progress(store: &FrozenStore, prefix: &[u8]) -> StoreRevisions {
    let discards = store.discards();
    let held = store.under(prefix).map(|entry| (entry.key(), entry.revision().unwrap_or(0)));
    StoreRevisions {
        latest: discards.latest,
        attentive_since: discards.attentive_since,
        ..StoreRevisions::of(held, discards.iter())
    }
}

fn streamed(mut parts: Receiver<Bytes>) -> Response<Body> {
    let frames = stream::poll_fn(move |cx| parts.poll_recv(cx).map(|part| Some(Ok(Frame::data(part?)))));
    respond("application/octet-stream", StreamBody::new(frames).boxed_unsync())
}

fn refused_export(refusal: ExportRefusal) -> HttpFailure {
    let status = match refusal {
        ExportRefusal::TooMany => StatusCode::TOO_MANY_REQUESTS,
        ExportRefusal::NoStore => StatusCode::CONFLICT,
        ExportRefusal::NoMemory => StatusCode::SERVICE_UNAVAILABLE,
        ExportRefusal::Bug => StatusCode::INTERNAL_SERVER_ERROR,
    };
    HttpFailure::new(status, refusal.to_string())
}

fn respond(content_type: &'static str, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

fn bad_request(message: String) -> HttpFailure {
    HttpFailure::new(StatusCode::BAD_REQUEST, message)
}

fn too_many() -> HttpFailure {
    HttpFailure::new(StatusCode::TOO_MANY_REQUESTS, format!("this replica has {MAX_OPEN} questions to answer already"))
}

fn json(body: &impl Serialize) -> String {
    serde_json::to_string(body).expect("the keys of its maps are text, so it is always JSON")
}
