//! `GET /flows`: asks this replica's hosts for their flows, and passes the pages on as the reader takes them.
//!
//! Surveys run on one thread of low priority. A worker only sends a question and hands over the bytes of its reply.

mod asking;
mod directory;
mod opening;
mod output;
mod staged;

use std::{future::pending, io, sync::Arc, thread};

use bytes::Bytes;
use serval_calico::{Selector, SelectorError};
use serval_flows::FlowTopic;
use serval_protocol::{limits::MAX_CLIENT_MESSAGE, message::SyncerType};
use serval_survey::SurveyRequest;
use tokio::{
    runtime::{Builder, Handle},
    sync::{Semaphore, mpsc, oneshot},
    task::spawn_blocking,
    time::sleep,
};

use self::{asking::RunningSurvey, directory::SharedDirectory, opening::SurveyPlan, output::SurveyOutput};
use crate::{
    fanout::{Hubs, Mail, Mailboxes},
    memory::{Budget, Share},
};

/// Surveys at once. One more gets a 429.
const MAX_SURVEYS: usize = 8;
/// Pages that have come and wait for a survey's reader. It holds the answers to a fifth of a second of questions.
const MAX_UNREAD_BYTES: usize = 8 * 1024 * 1024;
/// What a survey and a worker hold for a host that has been asked and has not answered.
const HOST_BYTES: usize = 512;

#[derive(Debug, thiserror::Error)]
pub enum SurveyRefusal {
    #[error("the selector cannot be read: {0}")]
    Selector(#[from] SelectorError),
    #[error("this replica has {MAX_SURVEYS} questions about flows to answer already")]
    TooMany,
    #[error("this replica has no policy from Typha yet")]
    NoStore,
    #[error("this replica has no memory left for questions about flows")]
    NoMemory,
    #[error("a bug in the gateway kept it from answering")]
    Bug,
}

/// The bytes of an answer.
type Parts = mpsc::Receiver<Bytes>;

pub struct Surveys {
    hubs: Hubs,
    mailboxes: Mailboxes,
    memory: Share,
    unread_bytes: usize,
    places: Arc<Semaphore>,
    directory: Arc<SharedDirectory>,
    thread: Handle,
}

impl Surveys {
    /// `on_start` runs on the surveys' thread.
    pub fn new(
        hubs: Hubs,
        mailboxes: Mailboxes,
        budget: Budget,
        memory: Share,
        on_start: fn(),
    ) -> io::Result<Arc<Self>> {
        let runtime = Builder::new_current_thread().enable_time().build()?;
        let handle = runtime.handle().clone();
        thread::Builder::new().name("surveys".to_owned()).spawn(move || {
            on_start();
            runtime.block_on(pending::<()>());
        })?;
        Ok(Arc::new(Self {
            hubs,
            mailboxes,
            memory,
            unread_bytes: budget.unread_page_bytes().clamp(MAX_CLIENT_MESSAGE, MAX_UNREAD_BYTES),
            places: Arc::new(Semaphore::new(MAX_SURVEYS)),
            directory: Arc::default(),
            thread: handle,
        }))
    }

    /// The survey ends early if what is returned is dropped.
    pub async fn start(self: &Arc<Self>, request: SurveyRequest) -> Result<Parts, SurveyRefusal> {
        let place = self.places.clone().try_acquire_owned().map_err(|_| SurveyRefusal::TooMany)?;
        let (reply, started) = oneshot::channel();
        let surveys = self.clone();
        self.thread.spawn(async move {
            match surveys.prepare(request).await {
                Ok((survey, parts)) => {
                    let _ = reply.send(Ok(parts));
                    survey.await;
                }
                Err(refusal) => _ = reply.send(Err(refusal)),
            }
            drop(place);
            sleep(directory::REUSE).await;
            if surveys.places.available_permits() == MAX_SURVEYS {
                surveys.directory.drop_if_old();
            }
        });
        started.await.map_err(|_| SurveyRefusal::Bug)?
    }

    /// Returns the work that is left, and what that will write.
    async fn prepare(
        &self,
        request: SurveyRequest,
    ) -> Result<(impl Future<Output = ()> + use<>, Parts), SurveyRefusal> {
        let selector = request.selector.as_deref().map(Selector::parse).transpose()?;
        let turn = self.directory.turn().await;
        let store = self.hubs[SyncerType::Felix as usize].freeze().await.ok_or(SurveyRefusal::NoStore)?;
        let tunnels = self.mailboxes.ask_in_steps(Mail::ListFlowTunnels).await;
        let SurveyRequest { hosts, mut query, patience, .. } = request;
        let may_reuse = query.topic == FlowTopic::Live;
        let directory = self.directory.clone();
        // The thread inherits this one's priority.
        let planned = spawn_blocking(move || {
            if let FlowTopic::Staged { deletions } = &mut query.topic {
                deletions.extend(staged::with_new_selectors(&store));
            }
            (SurveyPlan::new(&hosts, selector.as_ref(), &directory.refresh(&store, may_reuse), tunnels), query)
        });
        let (SurveyPlan { opening, tunnels }, query) = planned.await.map_err(|_| SurveyRefusal::Bug)?;
        drop(turn);

        // A host has one page on its way at most.
        let unread_bytes = self.unread_bytes.min(tunnels.len() * MAX_CLIENT_MESSAGE);
        let reserve = |bytes: usize| self.memory.reserve(bytes as u64).ok_or(SurveyRefusal::NoMemory);
        let memory = reserve(unread_bytes + tunnels.len() * HOST_BYTES + output::MAX_BYTES)?;
        let memory_of_opening = reserve(opening.len())?;
        let (mut output, parts) = SurveyOutput::new(self.directory.clone());
        let survey = RunningSurvey::new(self.mailboxes.clone(), query, patience, unread_bytes);
        let work = async move {
            let opened = output.open(opening).await;
            drop(memory_of_opening);
            if opened.is_ok() {
                // A reader that has gone needs no more.
                let _ = survey.run(tunnels, output).await;
            }
            drop(memory);
        };
        Ok((work, parts))
    }
}
