//! What is encoded once for many clients, while the store moves on.

use rand::{RngExt, SeedableRng, rngs::StdRng};
use serval_protocol::{
    limits::TARGET_MESSAGE,
    message::{ClientHello, Update, UpdateType},
    server::CloseReason,
    websocket::Transport::{Raw, WebSocket},
};

use crate::rig::{Content, Rig, Seen, agent, content, felix, old_felix};

const CROWD: usize = 10;

fn crowd(hello: &ClientHello) -> Rig {
    let mut rig = Rig::holding(&[("a", "0")]);
    (0..CROWD).for_each(|number| _ = rig.join(hello.clone(), [Raw, WebSocket][number % 2]));
    rig.settle();
    rig.clients.iter_mut().for_each(|client| (client.model.seen, client.model.messages) = (vec![], 0));
    rig
}

#[test]
fn a_crowd_that_lacks_the_same_batches_gets_them_as_one_message_in_their_order() {
    for hello in [felix(), agent(), ClientHello { compression: vec![], ..felix() }] {
        let mut rig = crowd(&hello);
        for change in [("a", "1"), ("b", "1"), ("a", ""), ("a", "2"), ("b", "")] {
            rig.upstream(&[change]);
        }
        rig.settle_hub();
        rig.settle();
        use UpdateType::{Deleted, New, Updated};
        let order = [(Updated, "a"), (New, "b"), (Deleted, "a"), (New, "a"), (Deleted, "b")];
        for client in &rig.clients {
            assert_eq!(client.model.seen, order.map(|(kind, key)| Seen::Update(kind, key.to_owned())));
            assert_eq!(client.model.content, content(&[("a", "2")]));
        }
        assert_eq!([rig.clients[0].model.messages, rig.clients[CROWD - 1].model.messages], [5, 1]);
    }
}

#[test]
fn so_does_a_crowd_that_is_far_behind() {
    let mut rig = crowd(&felix());
    (1..=50).for_each(|value| rig.upstream(&[("a", &value.to_string())]));
    rig.settle_hub();
    rig.settle();
    let last = &rig.clients[CROWD - 1].model;
    assert_eq!((last.seen.len(), last.messages, &last.content), (50, 1, &content(&[("a", "50")])));
}

#[test]
fn batches_are_joined_up_to_the_size_of_a_message() {
    let (mut rig, value) = (crowd(&felix()), "v".repeat(TARGET_MESSAGE / 3));
    (0..6).for_each(|number| rig.upstream(&[(&number.to_string(), &value)]));
    rig.upstream(&[("large", &value.repeat(4)), ("after", "1")]);
    rig.upstream(&[("last", "1")]);
    rig.settle_hub();
    rig.settle();
    assert!(rig.clients.iter().all(|client| client.model.content.len() == 10));
    assert_eq!([rig.clients[0].model.messages, rig.clients[CROWD - 1].model.messages], [9, 6]);
}

#[test]
fn an_old_felix_gets_the_batches_before_a_new_key_and_not_that() {
    let mut rig = crowd(&old_felix());
    for key in ["b", "c", "/calico/v1/policy/GlobalNetworkPolicy//p"] {
        rig.upstream(&[(key, "1")]);
    }
    rig.settle_hub();
    rig.settle();
    rig.pass(2);
    for client in &rig.clients {
        assert_eq!(client.model.content, content(&[("a", "0"), ("b", "1"), ("c", "1")]));
        assert_eq!(client.closed, Some(CloseReason::OldClient));
    }
}

#[test]
fn a_snapshot_holds_the_store_of_its_moment_whatever_changes_while_it_is_built() {
    let (mut rig, mut truth, mut rng) = (Rig::holding(&[]), Content::new(), StdRng::seed_from_u64(1));
    for round in 0..8 {
        let client = rig.join(agent(), Raw);
        rig.pump(client, 1 << 16);
        assert!(rig.answer_request());
        // The store grows to thousands of keys and shrinks to a few. The model fails on a type that does not fit.
        for _ in 0..40 {
            let change = |_| {
                let exists = rng.random_ratio(if round % 4 < 2 { 90 } else { 1 }, 100);
                (rng.random_range(0..3000).to_string(), if exists { round.to_string() } else { String::new() })
            };
            let changes: Vec<_> = (0..100).map(change).collect();
            rig.upstream(&Vec::from_iter(changes.iter().map(|(key, value)| (&**key, &**value))));
            truth.extend(changes);
        }
        truth.retain(|_, value| !value.is_empty());
        rig.pass(3);
        assert_eq!(rig.snapshots_built, round + 1);
        assert!(rig.clients.iter().all(|client| client.model.content == truth));
    }
}

#[test]
fn a_batch_is_encoded_only_for_the_kinds_of_client_that_are_there() {
    let mut rig = Rig::holding(&[("a", "0")]);
    let encoded = |rig: &mut Rig, fill: &str| {
        let value = fill.repeat(2 * TARGET_MESSAGE);
        rig.publisher.apply(&[Update { key: b"a", value: value.as_bytes(), ..Update::default() }]).unwrap();
        rig.publisher.flush(rig.now.instant).unwrap().batch().unwrap().encoded_bytes()
    };
    rig.join(agent(), Raw);
    rig.settle();
    let for_an_agent = encoded(&mut rig, "1");
    assert!((1..TARGET_MESSAGE / 10).contains(&for_an_agent), "{for_an_agent}");
    rig.clients.clear();
    assert_eq!(encoded(&mut rig, "2"), 0);
}

#[test]
fn a_joiner_whose_snapshot_is_older_than_a_batch_that_nobody_read_gets_that_batch_too() {
    let mut rig = Rig::holding(&[("a", "0")]);
    rig.join(felix(), Raw);
    rig.settle();
    rig.clients.clear();
    rig.upstream(&[("b", "1")]);
    let late = rig.join(felix(), Raw);
    rig.settle();
    assert_eq!((rig.snapshots_built, rig.backlogs_built), (1, 1));
    assert_eq!(rig.clients[late].model.content, content(&[("a", "0"), ("b", "1")]));
}
