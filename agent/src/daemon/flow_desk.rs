//! Where the tunnel and the status socket leave questions about flows, and fetch the pages of the answers.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serval_flows::{FlowQuery, FlowQuestion, HistoryCoverage, HostFlows};
use tokio::sync::{mpsc, oneshot};

use crate::{machine::clock, status::FlowStatus};

/// A further question is told to ask again.
pub const MAX_WAITING: usize = 8;
/// Answers of several pages. One more drops one that has been fetched whole, or else the one that has waited longest.
const MAX_KEPT: usize = 4;
/// Since a page of the answer was last fetched. It is above a replica's patience with its reader.
const KEPT_FOR: Duration = Duration::from_secs(90);
pub const STOPPED: &str = "the agent has stopped keeping flows; its log says why";

/// A query, and where the pages of its answer go.
pub type WaitingQuery = (FlowQuery, oneshot::Sender<Vec<Vec<u8>>>);

pub struct FlowDesk {
    pub status: Mutex<FlowStatus>,
    queries: mpsc::Sender<WaitingQuery>,
    /// Until whoever answers takes it.
    waiting: Mutex<Option<mpsc::Receiver<WaitingQuery>>>,
    kept: Mutex<VecDeque<KeptAnswer>>,
}

struct KeptAnswer {
    id: u64,
    pages: Vec<Vec<u8>>,
    fetched: Instant,
}

impl FlowDesk {
    pub fn new() -> Arc<Self> {
        let (queries, waiting) = mpsc::channel(MAX_WAITING);
        let status = FlowStatus { not_counting: Some("the agent is starting".to_owned()), ..FlowStatus::default() };
        Arc::new(Self { status: status.into(), queries, waiting: Some(waiting).into(), kept: Mutex::default() })
    }

    pub fn take_queries(&self) -> Option<mpsc::Receiver<WaitingQuery>> {
        self.waiting.lock().take()
    }

    /// `question` is encoded. If there is no answer, the page says why.
    pub async fn page(&self, question: &[u8]) -> Vec<u8> {
        self.find_page(question).await.unwrap_or_else(|problem| {
            let coverage = HistoryCoverage { now: clock::now() as u64, problem: Some(problem), ..Default::default() };
            HostFlows { coverage: Some(coverage), ..HostFlows::default() }.pages().swap_remove(0)
        })
    }

    async fn find_page(&self, question: &[u8]) -> Result<Vec<u8>, String> {
        let FlowQuestion { id, page, query } =
            serval_flows::decode(question).map_err(|error| format!("the agent cannot read the question: {error}"))?;
        let earlier = {
            let mut kept = self.kept.lock();
            kept.iter().position(|answer| answer.id == id).and_then(|at| kept.remove(at))
        };
        let pages = match earlier {
            Some(answer) if page > 0 => answer.pages,
            _ if page > 0 => Vec::new(),
            _ => {
                let (answer, answered) = oneshot::channel();
                self.queries.try_send((query, answer)).map_err(|error| match error {
                    mpsc::error::TrySendError::Full(_) => "the agent has too many questions; ask again",
                    mpsc::error::TrySendError::Closed(_) => STOPPED,
                })?;
                answered.await.map_err(|_| STOPPED)?
            }
        };
        let page = usize::from(page);
        let found = pages.get(page).cloned().ok_or("the agent no longer has the rest of its answer; ask again")?;
        if pages.len() > 1 {
            let mut kept = self.kept.lock();
            // A replica that had no room for the last page asks for it again.
            let place = if page + 1 < pages.len() { 0 } else { kept.len() };
            kept.insert(place, KeptAnswer { id, pages, fetched: Instant::now() });
            kept.truncate(MAX_KEPT);
        }
        Ok(found)
    }

    pub fn drop_old_answers(&self) {
        self.kept.lock().retain(|answer| answer.fetched.elapsed() < KEPT_FOR);
    }
}

#[cfg(test)]
mod tests {
    use serval_flows::{FlowPage, encode};

    use super::*;

    #[tokio::test]
    async fn the_latest_answers_are_kept_and_a_missing_page_says_why() {
        let desk = FlowDesk::new();
        let mut queries = desk.take_queries().unwrap();
        tokio::spawn(async move {
            for number in 0.. {
                let Some((_, answer)) = queries.recv().await else { return };
                answer.send(vec![vec![number, 0], vec![number, 1]]).unwrap();
            }
        });
        let ask = async |id, page| desk.page(&encode(&FlowQuestion { id, page, query: FlowQuery::default() })).await;
        let problem = |page: Vec<u8>| FlowPage::read(&page).unwrap().content.coverage.unwrap().problem.unwrap();
        for id in 0..=MAX_KEPT as u8 {
            assert_eq!(ask(id.into(), 0).await, [id, 0]);
        }
        assert_eq!([ask(3, 1).await, ask(3, 1).await], [[3, 1]; 2]);
        ask(5, 0).await;
        assert_eq!(ask(1, 1).await, [1, 1]);
        for (id, page) in [(0, 1), (3, 1), (2, 2)] {
            assert!(problem(ask(id, page).await).contains("no longer has"));
        }
        assert!(problem(desk.page(&[9]).await).contains("version 9"));
    }
}
