//! Asks each host of a survey for one page after another.
//!
//! Questions go out at a steady pace, and only while no page waits for the reader. The pace does not depend on answers,
//! so hosts that are silent hold up no other. A page that comes when too many wait is dropped, and asked for again.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use serval_flows::{FlowPage, FlowQuery, FlowQuestion, MAX_PAGES, encode};
use serval_survey::SurveyFrame;
use tokio::{
    sync::{Semaphore, oneshot},
    time::{MissedTickBehavior, interval},
};

use super::output::{ReaderGone, SurveyOutput};
use crate::fanout::{FlowTunnel, Mail, Mailboxes, PageOutcome, PageRequest, StreamId};

/// This many questions go out in each [`BEAT`]: 2,000 a second. Their replies keep an update waiting for a fraction of a
/// millisecond at most.
const QUESTIONS_PER_BEAT: usize = 4;
const BEAT: Duration = Duration::from_millis(2);
/// All of a host's pages may take this many times as long as one.
const PATIENCES_PER_HOST: u32 = 6;
/// Of a host's own words on why it cannot go on.
const MAX_PROBLEM_BYTES: usize = 200;

pub struct RunningSurvey {
    mailboxes: Mailboxes,
    id: u64,
    query: FlowQuery,
    /// The encoded question for each page so far, which all hosts share.
    questions: Vec<Arc<[u8]>>,
    patience: Duration,
    room: Arc<Semaphore>,
}

struct SurveyedHost {
    name: String,
    stream: StreamId,
    /// The one that comes next.
    page: u16,
    /// How long it has taken over the earlier ones.
    took: Duration,
}

/// What follows on a reply.
enum NextStep {
    Ask,
    Done,
    GiveUp(String),
}

impl RunningSurvey {
    pub fn new(mailboxes: Mailboxes, query: FlowQuery, patience: Duration, unread_bytes: usize) -> Self {
        let room = Arc::new(Semaphore::new(unread_bytes));
        Self { mailboxes, id: rand::random(), query, questions: Vec::new(), patience, room }
    }

    pub async fn run(mut self, tunnels: Vec<FlowTunnel>, mut output: SurveyOutput) -> Result<(), ReaderGone> {
        let mut unasked = VecDeque::with_capacity(tunnels.len());
        for FlowTunnel { stream, host, hindrance, .. } in tunnels {
            match hindrance {
                Some(why) => output.write(SurveyFrame::Unanswered { host: &host, why }).await?,
                None => unasked.push_back(SurveyedHost { name: host, stream, page: 0, took: Duration::ZERO }),
            }
        }
        let mut asked = FuturesUnordered::new();
        let mut beats = interval(BEAT);
        beats.set_missed_tick_behavior(MissedTickBehavior::Skip);
        while !(unasked.is_empty() && asked.is_empty()) {
            tokio::select! {
                biased;
                () = output.reader_leaves() => return Err(ReaderGone),
                Some((mut host, outcome)) = asked.next() => match self.take(&mut host, outcome, &mut output).await? {
                    // The host keeps its answer only for a while.
                    NextStep::Ask => unasked.push_front(host),
                    NextStep::Done => {}
                    NextStep::GiveUp(why) => output.write(SurveyFrame::Unanswered { host: &host.name, why: &why }).await?,
                },
                _ = beats.tick(), if !unasked.is_empty() || output.has_unsent() => {
                    output.flush().await?;
                    for host in unasked.drain(..unasked.len().min(QUESTIONS_PER_BEAT)) {
                        let answered = self.ask(&host).await;
                        asked.push(async { (host, answered.await.ok()) });
                    }
                }
            }
        }
        output.flush().await
    }

    async fn ask(&mut self, &SurveyedHost { stream, page, .. }: &SurveyedHost) -> oneshot::Receiver<PageOutcome> {
        if usize::from(page) == self.questions.len() {
            self.questions.push(encode(&FlowQuestion { id: self.id, page, query: self.query.clone() }).into());
        }
        let question = self.questions[usize::from(page)].clone();
        let (reply, answered) = oneshot::channel();
        let request = PageRequest { stream, question, patience: self.patience, room: self.room.clone(), reply };
        self.mailboxes.send(stream.worker, Mail::AskPage(request.into())).await;
        answered
    }

    /// `outcome` is `None` if the host's stream has ended.
    async fn take(
        &self,
        host: &mut SurveyedHost,
        outcome: Option<PageOutcome>,
        output: &mut SurveyOutput,
    ) -> Result<NextStep, ReaderGone> {
        let (page, took, _room) = match outcome {
            Some(PageOutcome::Page { page, took, room }) => (page, took, room),
            Some(PageOutcome::NoRoom) => return Ok(NextStep::Ask),
            Some(PageOutcome::Late) => {
                return Ok(NextStep::GiveUp(format!("it did not answer within {:?}", self.patience)));
            }
            None => return Ok(NextStep::GiveUp("it lost its connection".to_owned())),
        };
        let FlowPage { content, is_last } = match FlowPage::read(&page) {
            Ok(read) => read,
            Err(error) => return Ok(NextStep::GiveUp(format!("its answer cannot be read: {error}"))),
        };
        // That is how an agent says that it has no further page.
        if let Some(coverage) = content.coverage.as_ref().filter(|_| host.page > 0) {
            let problem = coverage.problem.as_deref().unwrap_or("it gives no reason");
            let problem = &problem[..problem.floor_char_boundary(MAX_PROBLEM_BYTES)];
            return Ok(NextStep::GiveUp(format!("it broke its answer off: {problem}")));
        }
        output.name_peers(&content.flows).await?;
        drop(content);
        output.write(SurveyFrame::Page { host: &host.name, page: &page }).await?;
        host.page += 1;
        host.took += took;
        let most = self.patience * PATIENCES_PER_HOST;
        Ok(match is_last {
            true => NextStep::Done,
            false if host.page == MAX_PAGES => NextStep::GiveUp(format!("its answer has over {MAX_PAGES} pages")),
            false if host.took > most => NextStep::GiveUp(format!("it did not finish its answer within {most:?}")),
            false => NextStep::Ask,
        })
    }
}
