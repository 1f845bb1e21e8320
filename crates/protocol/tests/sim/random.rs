//! Random changes, joins, stalls, split reads and upstream restarts. `SEED=n` repeats one run.

use std::time::Duration;

use rand::{RngExt, SeedableRng, rngs::StdRng};
use serval_protocol::{message::ClientHello, websocket::Transport};

use crate::rig::{Content, Rig, felix, seeds};

#[test]
fn every_client_converges_with_coherent_types_and_is_never_in_sync_early() {
    let seeds = seeds(150);
    let mut backlogs = 0;
    for seed in seeds.clone() {
        println!("SEED={seed}");
        backlogs += run(&mut StdRng::seed_from_u64(seed));
    }
    assert!(seeds.count() < 150 || backlogs > 100, "only {backlogs} backlogs were merged, so the test shows little");
}

fn change(rng: &mut StdRng, truth: &mut Content) -> (String, String) {
    let prefix =
        ["/calico/v1/host/", "/calico/v1/policy/NetworkPolicy/ns/", "/calico/v1/config/"][rng.random_range(0..3)];
    let key = format!("{prefix}{}", rng.random_range(0..12));
    let value = match rng.random_range(0..200) {
        0..60 => String::new(),
        // Larger than a snappy chunk.
        60 => (0..9000).map(|_| format!("{:08x}", rng.random::<u32>())).collect(),
        _ => rng.random_range(0..4).to_string(),
    };
    truth.remove(&key);
    truth.extend((!value.is_empty()).then(|| (key.clone(), value.clone())));
    (key, value)
}

fn run(rng: &mut StdRng) -> usize {
    let mut rig = Rig::new([1, 2000, 1 << 20][rng.random_range(0..3)]);
    // Every complete view that the upstream has shown, and for each client the latest when it joined.
    let (mut truth, mut views, mut joined_at) = (Content::new(), Vec::<Content>::new(), Vec::new());
    // While the upstream resyncs, what it has still to send.
    let mut unsent = Some(Vec::new());
    rig.publisher.begin_resync();
    for _ in 0..1500 {
        let client = rng.random_range(0..rig.clients.len().max(1));
        match (rng.random_range(0..100), &mut unsent) {
            (0..12, None) => {
                let changes: Vec<_> = (0..rng.random_range(1..4)).map(|_| change(rng, &mut truth)).collect();
                rig.upstream(&changes.iter().map(|(key, value)| (&**key, &**value)).collect::<Vec<_>>());
                views.push(truth.clone());
            }
            (0..50, Some(rest)) => match rest.pop() {
                Some::<(String, String)>((key, value)) => rig.upstream(&[(&key, &value)]),
                None => {
                    rig.publisher.complete_resync(rig.now).unwrap();
                    rig.flush();
                    views.push(truth.clone());
                    unsent = None;
                }
            },
            (50, _) => {
                (0..rng.random_range(0..10)).for_each(|_| _ = change(rng, &mut truth));
                rig.publisher.begin_resync();
                unsent = Some(truth.clone().into_iter().collect());
            }
            (51, _) => {
                let hello = ClientHello { supports_decoder_restart: rng.random(), ..felix() };
                rig.join(hello, if rng.random() { Transport::WebSocket } else { Transport::Raw });
                joined_at.push(views.len().saturating_sub(1));
            }
            (52..54, _) => rig.clients.get_mut(client).into_iter().for_each(|client| client.stalled ^= true),
            (54, _) => rig.now += Duration::from_millis(rng.random_range(0..300)),
            (55..58, _) => _ = rig.answer_request(),
            (58..60, _) => _ = rig.run_job(),
            (60..76, _) => _ = rig.read_mail(),
            _ if client < rig.clients.len() => _ = rig.pump(client, [7, 300, 100_000][rng.random_range(0..3)]),
            _ => {}
        }
    }
    rig.resync(&truth);
    views.push(truth.clone());
    rig.clients.iter_mut().for_each(|client| client.stalled = false);
    rig.settle();
    rig.pass(12);

    for (client, joined_at) in rig.clients.iter().zip(joined_at) {
        assert_eq!((&client.closed, &client.error), (&None, &None));
        assert!(client.model.content == truth, "a client did not converge");
        let at_in_sync = client.model.at_in_sync.as_ref().expect("a client is not in sync");
        assert!(
            views[joined_at..].contains(at_in_sync),
            "InSync came with a partial view, or one from before the join"
        );
    }
    rig.backlogs_built
}
