//! Guarantee 6: a change of policy-key format never reaches Felix as a difference.

use serval_calico::KeyFormat;
use serval_protocol::{
    client::ClientError,
    feed::Publisher,
    message::{ClientHello, UpdateType},
    server::CloseReason,
    websocket::Transport::{Raw, WebSocket},
};

use crate::rig::{Content, Rig, Seen, agent, content, felix, old_felix};

const READY: &str = "/calico/v1/Ready";
const LEGACY: &str = "/calico/v1/policy/tier/default/policy/default.allow";
const MODERN: &str = "/calico/v1/policy/GlobalNetworkPolicy//allow";

fn with(policy: &str) -> Content {
    content(&[(READY, "true"), (policy, "{}"), ("/calico/v1/policy/tier/default/metadata", "{}")])
}

fn serving(policy: &str, hellos: &[ClientHello]) -> Rig {
    let mut rig = Rig::new(1 << 20);
    rig.resync(&with(policy));
    rig.settle();
    hellos.iter().for_each(|hello| _ = rig.join(hello.clone(), WebSocket));
    rig.settle();
    rig
}

fn redial() -> ClientHello {
    ClientHello { connection_id: 7 << 32 | 2, ..felix() }
}

fn told_to_exit(policy: &str) -> Content {
    with(policy).into_iter().chain([(READY.to_owned(), "false".to_owned())]).collect()
}

#[test]
fn only_policy_keys_have_a_format() {
    let format = |key: &str| KeyFormat::of(key.as_bytes());
    assert_eq!([LEGACY, MODERN].map(format), [Some(KeyFormat::Legacy), Some(KeyFormat::Modern)]);
    let others = ["/calico/v1/policy/tier/policy/metadata", "/calico/v1/policy/profile/p/rules", READY];
    assert_eq!(others.map(format), [None; 3]);
}

#[test]
fn a_connected_felix_is_told_to_exit_and_keeps_its_connection_until_it_does() {
    for (before, after) in [(LEGACY, MODERN), (MODERN, LEGACY)] {
        let mut rig = serving(before, &[felix(), agent()]);
        rig.resync(&with(after));
        rig.upstream(&[("later", "1")]);
        rig.pass(59);
        assert_eq!((&rig.clients[0].model.content, &rig.clients[0].closed), (&told_to_exit(before), &None));
        assert_eq!(
            (&rig.clients[1].model.content, &rig.clients[1].closed),
            (&with(before), &Some(CloseReason::FormatChanged))
        );

        let next_process = rig.join(felix(), Raw);
        rig.pass(2);
        assert_eq!(rig.clients[0].closed, Some(CloseReason::FormatChanged));
        assert!(rig.clients[next_process].model.at_in_sync.as_ref().unwrap().contains_key(after));
    }
}

#[test]
fn an_old_felix_is_refused_by_name_after_a_second_with_no_hello() {
    let mut rig = serving(MODERN, &[old_felix()]);
    assert_eq!(rig.clients[0].closed, None);
    rig.pass(1);
    assert_eq!(rig.clients[0].error, Some(ClientError::Closed(CloseReason::OldClient.to_string())));
    assert!(rig.clients[0].session.server_hello().is_none());
}

#[test]
fn an_old_felix_gets_no_part_of_anything_with_a_new_key() {
    let mut flipped = serving(LEGACY, &[old_felix()]);
    flipped.resync(&with(MODERN));

    let mut first_policy = serving("no policy", &[old_felix()]);
    first_policy.upstream(&[("harmless", "1"), (MODERN, "{}")]);

    let mut joined_early = Rig::new(1 << 20);
    joined_early.join(old_felix(), Raw);
    joined_early.settle();
    joined_early.resync(&with(MODERN));

    for (mut rig, held) in [(flipped, with(LEGACY)), (first_policy, with("no policy")), (joined_early, content(&[]))] {
        rig.pass(3);
        assert_eq!((&rig.clients[0].model.content, &rig.clients[0].closed), (&held, &Some(CloseReason::OldClient)));
    }
}

#[test]
fn a_view_with_no_policy_in_between_does_not_hide_the_change() {
    let mut rig = serving(LEGACY, &[felix()]);
    rig.resync(&content(&[(READY, "true")]));
    rig.upstream(&[(MODERN, "{}")]);
    rig.settle_hub();
    rig.settle();
    assert_eq!(rig.clients[0].model.content, told_to_exit(LEGACY));
}

#[test]
fn a_felix_in_the_middle_of_its_snapshot_finishes_it_and_is_then_made_to_exit() {
    let mut rig = serving(LEGACY, &[]);
    rig.join(ClientHello { compression: vec![], ..felix() }, Raw);
    while !rig.settle_hub() {
        rig.pump(0, 10);
    }
    (0..3).for_each(|_| _ = rig.pump(0, 10));
    rig.resync(&with(MODERN));
    rig.settle_hub();
    rig.settle();
    assert_eq!(rig.clients[0].model.at_in_sync, Some(told_to_exit(LEGACY)));
}

#[test]
fn a_felix_that_redials_across_a_change_is_told_to_exit_even_by_a_new_process() {
    let mut same_process = serving(LEGACY, &[]);
    same_process.resync(&with(MODERN));
    let mut new_process = Rig::new(1 << 20);
    new_process.publisher = Publisher::new(Some(KeyFormat::Legacy));
    new_process.resync(&with(MODERN));

    for mut rig in [same_process, new_process] {
        rig.join(redial(), Raw);
        rig.pass(601);
        assert_eq!(rig.clients[0].model.seen, [Seen::Update(UpdateType::Updated, READY.to_owned())]);
        rig.join(redial(), Raw);
        rig.settle();
        assert_eq!(rig.clients[1].model.at_in_sync, Some(with(MODERN)));
    }
    assert_eq!(serving(MODERN, &[redial()]).clients[0].model.at_in_sync, Some(with(MODERN)));
}
