use std::sync::RwLock;

use serval_protocol::{
    feed::Position,
    limits::MAX_MERGES_BUILDING,
    message::{ClientHello, Compression, SyncerType, Update},
    server::CloseReason,
};
use tokio::{io::AsyncWriteExt, task::yield_now, time::timeout};

use super::*;
use crate::LocalServer;

/// Only a test that fails waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

struct Recorder(mpsc::UnboundedSender<(usize, CatchupAnswer)>);

impl Audience for Recorder {
    type Ticket = usize;

    async fn publish(&mut self, _: FeedEvent) {}

    async fn answer(&mut self, ticket: usize, answer: CatchupAnswer) {
        self.0.send((ticket, answer)).unwrap();
    }

    fn report(&mut self, _: HubEvent<'_>) {}
}

/// The store after `batches` batches, each of which adds a key.
async fn fill<A: Audience>(hub: &mut Hub<A>, batches: usize) {
    hub.publisher.begin_resync();
    hub.publisher.complete_resync(crate::now()).unwrap();
    for batch in 0..batches {
        let key = batch.to_string();
        hub.publisher.apply(&[Update { key: key.as_bytes(), value: b"1", ..Update::default() }]).unwrap();
        hub.flush().await;
    }
}

fn want(from: CatchupStart) -> CatchupRequest {
    CatchupRequest { from, compression: Compression::None }
}

#[test]
fn stragglers_wait_in_a_bounded_line_while_others_are_answered() {
    static BUILDS: RwLock<()> = RwLock::new(());
    const IN_LINE: usize = MAX_MERGES_BUILDING + MAX_MERGES_WAITING;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (sender, mut answers) = mpsc::unbounded_channel();
    let (mut hub, handle) = Hub::new(Publisher::default(), Recorder(sender), FeedCeilings::default());
    let mut next = |hub: &mut Hub<_>| runtime.block_on(hub.attend(async { timeout(PATIENCE, answers.recv()).await }));
    hub.build = |job| BUILDS.read().map(|_| job.run()).unwrap();
    runtime.block_on(fill(&mut hub, 2));

    let hold = BUILDS.write().unwrap();
    // They differ only so that no two share a build. A position that is ahead has an empty backlog.
    for ticket in 0..=IN_LINE {
        handle.request(want(CatchupStart::Position(Position { epoch: 0, seq: ticket as u64 })), ticket);
    }
    let resume = CatchupStart::Sketch(hub.publisher.summary().unwrap().sketch(48).into());
    handle.request(want(resume), usize::MAX);
    assert!(matches!(next(&mut hub), Ok(Some((IN_LINE, CatchupAnswer::Busy)))));
    assert!(matches!(next(&mut hub), Ok(Some((usize::MAX, CatchupAnswer::Ready(_))))));
    assert_eq!(hub.builds.len(), MAX_MERGES_BUILDING);

    drop(hold);
    for _ in 0..IN_LINE {
        assert!(matches!(next(&mut hub), Ok(Some((..IN_LINE, CatchupAnswer::Ready(_))))));
    }
}

#[tokio::test]
async fn other_tasks_of_the_thread_get_a_turn_after_each_sketch() {
    let (sender, answers) = mpsc::unbounded_channel();
    let (mut hub, handle) = Hub::new(Publisher::default(), Recorder(sender), FeedCeilings::default());
    fill(&mut hub, 2).await;
    let resume = want(CatchupStart::Sketch(hub.publisher.summary().unwrap().sketch(48).into()));
    (0..100).for_each(|ticket| handle.request(resume.clone(), ticket));
    tokio::spawn(async move { hub.attend(std::future::pending::<()>()).await });
    let neighbour = tokio::spawn(async move {
        let mut seen = 0;
        while seen < 100 {
            assert!(answers.len() <= seen + 2, "{} sketches in one turn", answers.len() - seen);
            seen = answers.len();
            yield_now().await;
        }
    });
    timeout(PATIENCE, neighbour).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_panic_in_a_snapshots_build_ends_its_joiners_streams_and_the_next_joiner_is_served() {
    let (local, mut hubs) = LocalServer::new(|_| Publisher::default(), 1 << 20, |_, _| {});
    let mut hub = hubs.swap_remove(SyncerType::Felix as usize);
    fill(&mut hub, 2).await;
    hub.build = |_| panic!("on purpose");

    let hello = ClientHello { compression: vec![], ..ClientHello::relay("host", "", SyncerType::Felix) };
    let (mut client, server) = tokio::io::duplex(1 << 16);
    client
        .write_all(&serval_protocol::client::ClientSession::new(hello, None, crate::now()).take_output())
        .await
        .unwrap();
    let ended = hub
        .attend(timeout(PATIENCE, local.serve(server, 0, |_| {}, mpsc::channel(1).1)))
        .await
        .expect("the joiner still waits");
    assert_eq!(ended.unwrap(), CloseReason::NoSnapshot);

    hub.build = CatchupJob::run;
    let (ticket, answer) = tokio::sync::oneshot::channel();
    local.hub(SyncerType::Felix).request(want(CatchupStart::Nothing), ticket);
    assert!(matches!(hub.attend(timeout(PATIENCE, answer)).await, Ok(Ok(CatchupAnswer::Ready(_)))));
}
