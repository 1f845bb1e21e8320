//! What a host has to say to its gateway, on whichever connection it has.

use std::{
    future::pending,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Waker},
};

use serval_protocol::{
    client::{ClientError, ClientSession},
    message::{FelixNeeds, Timestamp},
};
use serval_report::{HostQuestion, HostReply, HostReport};
use tokio::sync::mpsc;

#[derive(Debug, Clone)]
pub enum UplinkCommand {
    /// It goes to the gateway now, and on every later connection.
    Report(Arc<HostReport>),
    /// Has the tunnel, if there is one, send a packet.
    Heartbeat,
    /// The way to the gateway has changed, so the tunnel is opened anew, and soon.
    Reconnect,
    /// What every hello says from here on. If that is a change, the tunnel is opened anew.
    Needs(FelixNeeds),
}

/// It is dropped if another question of its kind comes first, or another connection. The task that follows policy polls
/// it, so it must not do long work itself.
pub type PendingReply = Pin<Box<dyn Future<Output = HostReply> + Send>>;
type Responder = Box<dyn Fn(HostQuestion) -> PendingReply + Send + Sync>;

/// The end that [`follow`](crate::follow) takes. The default has no host behind it, and says nothing.
#[derive(Default)]
pub struct Uplink {
    /// It is emptied after each read and whenever the follower waits, except for a write, which has a deadline.
    commands: Option<mpsc::UnboundedReceiver<UplinkCommand>>,
    responder: Option<Responder>,
    report: Option<Arc<HostReport>>,
    pub(crate) needs: Option<FelixNeeds>,
    due: Due,
}

/// What the current connection is owed.
#[derive(Default)]
struct Due {
    report: bool,
    heartbeat: bool,
    reconnect: bool,
    in_force: OwedReply,
    flows: OwedReply,
}

/// The reply to the latest question of one kind, with the time of that question.
#[derive(Default)]
enum OwedReply {
    #[default]
    Nothing,
    Pending(Timestamp, PendingReply),
    Ready(Timestamp, HostReply),
}

impl OwedReply {
    /// Returns once a pending reply is ready, and `None` at once if none is pending. It can be cancelled.
    async fn ripen(&mut self) -> Option<()> {
        let Self::Pending(asked, reply) = self else { return None };
        *self = Self::Ready(*asked, reply.await);
        Some(())
    }

    fn give_to(&mut self, session: &mut ClientSession) {
        match std::mem::take(self) {
            Self::Ready(asked, reply) => session.reply(asked, reply),
            other => *self = other,
        }
    }
}

impl Uplink {
    pub fn new(commands: mpsc::UnboundedReceiver<UplinkCommand>) -> Self {
        Self { commands: Some(commands), ..Self::default() }
    }

    /// `responder` gets each question once all that came before it has been published.
    pub fn answering(self, responder: impl Fn(HostQuestion) -> PendingReply + Send + Sync + 'static) -> Self {
        Self { responder: Some(Box::new(responder)), ..self }
    }

    /// A dial starts, by the way that is right now.
    pub(crate) fn dialling(&mut self) {
        self.take_news();
        self.due.reconnect = false;
    }

    /// There is a new connection, which has been told nothing and has asked nothing.
    pub(crate) fn connected(&mut self) {
        self.due = Due { report: true, reconnect: self.due.reconnect, ..Due::default() };
    }

    /// Takes the session's questions, and gives the session what is due. Fails if the connection must make way for a new one.
    pub(crate) fn speak(&mut self, session: &mut ClientSession) -> Result<(), ClientError> {
        self.take_news();
        if std::mem::take(&mut self.due.reconnect) {
            return Err(ClientError::Moved("the endpoint, or what Felix needs, has changed".to_owned()));
        }
        while let Some(((asked, question), responder)) = session.take_question().zip(self.responder.as_ref()) {
            let owed = match question {
                HostQuestion::InForce => &mut self.due.in_force,
                HostQuestion::Flows(_) => &mut self.due.flows,
            };
            *owed = OwedReply::Pending(asked, responder(question));
        }
        // The report goes first, so that a reply never arrives beside faults that it has outlived.
        if let Some(report) = self.report.as_ref().filter(|_| self.due.report) {
            self.due.report = !session.report(report.clone());
        }
        self.due.in_force.give_to(session);
        self.due.flows.give_to(session);
        if std::mem::take(&mut self.due.heartbeat) {
            session.heartbeat();
        }
        Ok(())
    }

    /// A socket that always has bytes would otherwise keep the news waiting.
    fn take_news(&mut self) {
        while pin!(self.news()).poll(&mut Context::from_waker(Waker::noop())).is_ready() {}
    }

    /// Returns when something may have become due. It can be cancelled.
    pub(crate) async fn news(&mut self) {
        let Self { commands, due, report, needs, .. } = self;
        tokio::select! {
            biased;
            Some(command) = async { commands.as_mut()?.recv().await } => match command {
                UplinkCommand::Report(new) => due.report |= report.replace(new.clone()) != Some(new),
                UplinkCommand::Heartbeat => due.heartbeat = true,
                UplinkCommand::Reconnect => due.reconnect = true,
                UplinkCommand::Needs(new) => due.reconnect |= needs.replace(new) != Some(new),
            },
            Some(()) = due.in_force.ripen() => {}
            Some(()) = due.flows.ripen() => {}
            else => pending().await,
        }
    }

    pub(crate) async fn until_reconnect(&mut self) {
        while !self.due.reconnect {
            self.news().await;
        }
    }

    /// Waits for `work`, and takes commands meanwhile.
    pub(crate) async fn during<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                output = &mut work => return output,
                () = self.news() => {}
            }
        }
    }
}

#[test]
fn commands_that_have_queued_are_taken_without_a_wait_and_only_the_latest_report_is_kept() {
    let (commands, received) = mpsc::unbounded_channel();
    let mut uplink = Uplink::new(received);
    commands.send(UplinkCommand::Reconnect).unwrap();
    uplink.dialling();
    uplink.connected();
    let mut session = ClientSession::new(Default::default(), None, crate::now());
    for stuck in ["first", "latest"] {
        let report = HostReport { stuck: Some(stuck.to_owned()), ..HostReport::default() };
        commands.send(UplinkCommand::Report(report.into())).unwrap();
    }
    assert_eq!(uplink.speak(&mut session), Ok(()), "the dial has used the new way already");
    assert_eq!(uplink.report.as_ref().unwrap().stuck.as_deref(), Some("latest"));
    commands.send(UplinkCommand::Reconnect).unwrap();
    assert!(matches!(uplink.speak(&mut session), Err(ClientError::Moved(_))));
}
