//! What an agent tells its gateway of the host, and what it can have done to its Felix.

use serval_protocol::{
    limits::RESTART_HOLD,
    message::{ClientHello, UpdateType},
    server::CloseReason,
    websocket::Transport::{Raw, WebSocket},
};
use serval_report::{Fault, Faults, HostQuestion, HostReply, HostReport, Reach};

use crate::rig::{Rig, Seen, agent, felix};

const READY: &str = "/calico/v1/Ready";

#[test]
fn a_hosts_report_reaches_the_gateway_once_the_stream_flows() {
    let mut gateway = Rig::holding(&[("a", "1")]);
    let client = gateway.join(agent(), WebSocket);
    let down = HostReport { faults: Some(Faults::from_iter([Fault::FelixDown])), ..HostReport::default() };
    assert!(!gateway.clients[client].session.report(down.clone().into()));
    gateway.settle();
    assert_eq!(gateway.reports.take(), []);

    let sound = HostReport { felix_version: Some("v3.32.0".into()), faults: Some(Faults::default()), ..down.clone() };
    for report in [&down, &sound] {
        assert!(gateway.clients[client].session.report(report.clone().into()));
    }
    gateway.settle();
    assert_eq!(gateway.reports.take(), [down, sound]);
    assert_eq!(gateway.clients[client].closed, None);
}

#[test]
fn a_question_follows_the_updates_and_only_its_own_reply_counts() {
    let mut gateway = Rig::holding(&[("a", "1")]);
    let client = gateway.join(agent(), WebSocket);
    assert!(gateway.clients[client].server.ask(1, HostQuestion::InForce));
    assert_eq!(gateway.clients[client].server.reach(1), Reach::Replica);
    while gateway.clients[client].model.at_in_sync.is_none() {
        assert_eq!(gateway.clients[client].session.take_question(), None);
        gateway.pump(client, 1);
        gateway.settle_hub();
    }
    gateway.settle();
    let (first, question) = gateway.clients[client].session.take_question().unwrap();
    assert_eq!((question, gateway.clients[client].server.reach(1)), (HostQuestion::InForce, Reach::Agent));

    // Later questions wait for the reply, and then go out as one.
    gateway.clients[client].server.ask(2, HostQuestion::InForce);
    gateway.clients[client].server.ask(3, HostQuestion::InForce);
    gateway.pass(1);
    assert_eq!(gateway.clients[client].session.take_question(), None);
    for _ in 0..2 {
        gateway.clients[client].session.reply(first, HostReply::InForce);
        gateway.settle();
    }
    assert_eq!([1, 3].map(|number| gateway.clients[client].server.reach(number)), [Reach::Felix, Reach::Agent]);
    let (second, _) = gateway.clients[client].session.take_question().unwrap();
    gateway.clients[client].session.reply(second, HostReply::InForce);
    gateway.settle();
    assert_eq!(gateway.replies.take(), [(1, HostReply::InForce), (3, HostReply::InForce)]);
}

fn about_flows(byte: u8) -> HostQuestion {
    HostQuestion::Flows([byte].into())
}

#[test]
fn questions_about_flows_take_turns_and_neither_kind_holds_up_the_other() {
    let mut gateway = Rig::holding(&[("a", "1")]);
    let client = gateway.join(agent(), WebSocket);
    for (number, question) in
        [(1, about_flows(1)), (1, HostQuestion::InForce), (2, about_flows(2)), (3, about_flows(3))]
    {
        gateway.clients[client].server.ask(number, question);
    }
    let next = |gateway: &mut Rig, expected: &[HostQuestion]| {
        gateway.pass(1);
        let taken = std::iter::from_fn(|| gateway.clients[client].session.take_question());
        let (times, questions): (Vec<_>, Vec<_>) = taken.unzip();
        assert_eq!(questions, expected);
        times
    };
    let first = next(&mut gateway, &[about_flows(1), HostQuestion::InForce]);
    gateway.clients[client].session.reply(first[0], HostReply::Flows(vec![1]));
    let second = next(&mut gateway, &[about_flows(2)]);
    assert_eq!(gateway.clients[client].server.reach(1), Reach::Agent);
    gateway.clients[client].session.reply(first[1], HostReply::InForce);

    // A reply that comes after its question was withdrawn is not taken for the next one's.
    assert!(gateway.clients[client].server.withdraw(2));
    let third = next(&mut gateway, &[about_flows(3)]);
    for (asked, page) in [(second[0], 2), (third[0], 3), (third[0], 4)] {
        gateway.clients[client].session.reply(asked, HostReply::Flows(vec![page]));
    }
    next(&mut gateway, &[]);
    let replies = [(1, HostReply::Flows(vec![1])), (1, HostReply::InForce), (3, HostReply::Flows(vec![3]))];
    assert_eq!(gateway.replies.take(), replies);
}

#[test]
fn pages_that_were_asked_for_are_no_flood_and_others_are() {
    let mut gateway = Rig::holding(&[("a", "1")]);
    let client = gateway.join(agent(), WebSocket);
    let page = HostReply::Flows(vec![7; 32 * 1024]);
    for number in 1..=10 {
        gateway.clients[client].server.ask(number, about_flows(0));
        gateway.settle();
        let (asked, _) = gateway.clients[client].session.take_question().unwrap();
        gateway.clients[client].session.reply(asked, page.clone());
        gateway.settle();
    }
    assert_eq!((gateway.replies.take().len(), gateway.clients[client].server.closed()), (10, None));
    for _ in 0..4 {
        gateway.clients[client].session.reply(Default::default(), page.clone());
    }
    gateway.settle();
    assert_eq!((gateway.replies.take().len(), gateway.clients[client].server.closed()), (0, Some(&CloseReason::Flood)));
}

#[test]
fn a_felix_with_no_agent_replies_by_its_pong() {
    let mut gateway = Rig::holding(&[("a", "1")]);
    let client = gateway.join(felix(), Raw);
    gateway.clients[client].server.ask(1, HostQuestion::InForce);
    gateway.settle();
    assert_eq!(gateway.replies.take(), [(1, HostReply::InForce)]);
}

#[test]
fn a_typha_is_told_of_no_faults() {
    let mut typha = Rig::holding(&[("a", "1")]);
    typha.is_relay = false;
    let client = typha.join(agent(), Raw);
    typha.settle();
    let client = &mut typha.clients[client];
    assert!(client.server.is_in_sync() && !client.session.report(Default::default()));
    assert!(client.session.take_output().is_empty());
}

#[test]
fn a_heartbeat_is_a_few_bytes_in_a_tunnel_that_get_no_answer() {
    for (transport, length) in [(WebSocket, 6), (Raw, 0)] {
        let mut gateway = Rig::holding(&[("a", "1")]);
        let client = gateway.join(agent(), transport);
        gateway.settle();
        let before = gateway.clients[client].bytes;
        // More than the WebSocket pings that a client may send.
        for _ in 0..200 {
            gateway.clients[client].session.heartbeat();
            gateway.settle();
        }
        let client = &gateway.clients[client];
        assert_eq!((client.bytes - before, &client.closed), (200 * length, &None));
    }
}

#[test]
fn heartbeats_do_not_stand_in_for_pongs() {
    let mut gateway = Rig::holding(&[("a", "1")]);
    let client = gateway.join(agent(), WebSocket);
    gateway.settle();
    gateway.clients[client].stalled = true;
    for _ in 0..gateway.timers.pong_timeout.as_secs() {
        gateway.clients[client].session.heartbeat();
        gateway.pass(1);
    }
    assert_eq!(gateway.clients[client].closed, Some(CloseReason::NoPong));
}

#[test]
fn a_restart_sends_felix_not_ready_and_then_nothing_until_it_leaves() {
    for (content, kind, leaves) in [((READY, "true"), UpdateType::Updated, true), (("a", "1"), UpdateType::New, false)]
    {
        let mut rig = Rig::holding(&[content]);
        let (client, bystander) = (rig.join(felix(), Raw), rig.join(felix(), Raw));
        rig.settle();
        assert!(rig.clients[client].server.restart_client(rig.now));
        assert!(!rig.clients[client].server.restart_client(rig.now), "it was told twice");
        rig.upstream(&[("later", "1")]);
        rig.pass(RESTART_HOLD.as_secs() - 1);

        let clients = &mut rig.clients;
        assert_eq!(clients[client].model.seen.last(), Some(&Seen::Update(kind, READY.to_owned())));
        assert_eq!((&*clients[client].model.content[READY], &clients[client].closed), ("false", &None));
        if leaves {
            clients[client].server.close(CloseReason::ByClient);
            rig.settle();
        } else {
            rig.pass(1);
        }
        assert_eq!(rig.clients[client].closed, Some(CloseReason::NewSettings));

        let bystander = &rig.clients[bystander];
        assert_eq!((&*bystander.model.content["later"], &bystander.closed), ("1", &None));
        assert_ne!(bystander.model.content.get(READY).map(String::as_str), Some("false"));
    }
}

#[test]
fn a_restart_waits_until_felix_has_a_whole_view() {
    let mut rig = Rig::holding(&[(READY, "true")]);
    let client = rig.join(ClientHello { compression: vec![], ..felix() }, Raw);
    let restart = |rig: &mut Rig| rig.clients[client].server.restart_client(rig.now);
    assert!(!restart(&mut rig), "before its hello");
    rig.pump(client, 1 << 16);
    assert!(!restart(&mut rig), "before its snapshot");
    rig.settle();

    let large = "v".repeat(50_000);
    rig.upstream(&[("a", &large), ("b", &large)]);
    rig.settle_hub();
    rig.pump(client, 60_000);
    assert!(!restart(&mut rig), "in the middle of a batch");
    rig.settle();
    assert!(restart(&mut rig));
}

#[test]
fn an_agent_is_never_sent_the_order_to_exit() {
    let mut gateway = Rig::holding(&[(READY, "true")]);
    let client = gateway.join(agent(), WebSocket);
    gateway.settle();
    assert!(!gateway.clients[client].server.restart_client(gateway.now));
    gateway.settle();
    assert_eq!(gateway.clients[client].model.content[READY], "true");
}
