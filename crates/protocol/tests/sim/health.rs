//! What an agent tells its gateway of the host, and what it can have done to its Felix.

use serval_protocol::{
    health::{Fault, Faults},
    limits::RESTART_HOLD,
    message::{ClientHello, UpdateType},
    server::Close,
    websocket::Transport::{Raw, WebSocket},
};

use crate::rig::{HostReport, Rig, Seen, agent, felix};

const READY: &str = "/calico/v1/Ready";

#[test]
fn a_hosts_faults_reach_the_gateway_once_the_stream_flows() {
    let mut gateway = Rig::holding(&[("a", "1")]);
    let client = gateway.join(agent(), WebSocket);
    let down = Faults::from_iter([Fault::FelixDown]);
    assert!(!gateway.clients[client].session.report_health("", down));
    gateway.settle();
    assert_eq!(gateway.reports.take(), []);

    assert!(gateway.clients[client].session.report_health("", down));
    assert!(gateway.clients[client].session.report_health("v3.32.0", Faults::default()));
    gateway.settle();
    let version = HostReport::FelixVersion("v3.32.0".to_owned());
    assert_eq!(gateway.reports.take(), [HostReport::Health(down), version, HostReport::Health(Faults::default())]);
    assert_eq!(gateway.clients[client].closed, None);
}

#[test]
fn a_typha_is_told_of_no_faults() {
    let mut typha = Rig::holding(&[("a", "1")]);
    typha.is_relay = false;
    let client = typha.join(agent(), Raw);
    typha.settle();
    let client = &mut typha.clients[client];
    assert!(client.server.is_in_sync() && !client.session.report_health("v3.32.0", Faults::default()));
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
    assert_eq!(gateway.clients[client].closed, Some(Close::NoPong));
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
            clients[client].server.close(Close::ByClient);
            rig.settle();
        } else {
            rig.pass(1);
        }
        assert_eq!(rig.clients[client].closed, Some(Close::NewSettings));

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
