//! Seeded assertions against `explain`. `SEEDS=n` sets the number of stores.

use serval_audit::assertions::{Assertion, AssertionOutcome, AssertionReport};
use serval_calico::Protocol;
use serval_explain::{ClusterPolicy, ConnectionArgs, HostFacts, Question, Verdict, exact::ConnectionSpace};
use serval_objects::ObjectFiles;

use super::HEAD;

#[path = "../../../explain/src/exact/tests/generator.rs"]
#[allow(dead_code)]
mod generator;

const PEERS: [&str; 7] = ["host-1", "host-2", "host-1", "node", "team/pod-1", "team/pod-2", "10.0.1.77"];

#[test]
fn a_pass_holds_for_explain_and_a_failure_is_one_there() {
    let (seeds, mut outcomes) = (std::env::var("SEEDS").map_or(6, |text| text.parse().unwrap()), Vec::new());
    for seed in 0..seeds {
        let mut store = generator::Seeded::new(seed);
        let pick = || {
            let [from, to] = [(); 2].map(|()| store.random.choice(PEERS).unwrap());
            (from, to, store.random.choice([22, 53, 80, 8080]).unwrap())
        };
        let picked = std::iter::repeat_with(pick).filter(|(from, to, _)| from != to).take(4);
        let cases = Vec::from_iter(picked.flat_map(|it| [(it, Verdict::Allowed), (it, Verdict::Denied)]));
        let lines = cases.iter().enumerate().map(|(at, ((from, to, port), verdict))| {
            format!("  - {{name: case {at}, from: {from}, to: {to}, ports: {port}, expect: {verdict}}}\n")
        });
        let files = ObjectFiles::parse("seeded.assert", &(HEAD.to_owned() + &String::from_iter(lines))).unwrap();
        let assertions = Assertion::read_all(files.tests()).unwrap();
        let overlay = files.over(store.entries(), false).unwrap();
        let report =
            AssertionReport::of(&ConnectionSpace::default(), &assertions, &overlay, &store.facts, None).unwrap();

        let cluster = ClusterPolicy::read(store.entries());
        let answer = |args| cluster.explain(&Question { hosts: store.facts.clone(), ..Question::new(args) });
        let explain = |args| answer(args).map_or(Verdict::Unknown, |answer| answer.verdict);
        for (result, ((from, to, port), claimed)) in report.assertions.iter().zip(cases) {
            let args = ConnectionArgs { source_port: Some(40_000), ..Question::tcp(from, to, port).connection };
            let context = || format!("seed {seed}, {from} to {to} on {port} is {claimed}: {result:#?}");
            match (result.outcome, &result.connection) {
                (AssertionOutcome::Passed, _) => {
                    // `explain` stops at the first rule that an unlisted address may match, even if all end alike.
                    let answer = answer(args).unwrap();
                    let is_unlisted = answer.from.address.and(answer.to.address).is_none();
                    let has_stopped = is_unlisted && answer.verdict == Verdict::Unknown;
                    assert!(answer.verdict == claimed || has_stopped, "{}", context());
                }
                (outcome, Some(connection)) => {
                    let flag = |name: &str| connection.explain.iter().find_map(|it| it.strip_prefix(name)).unwrap();
                    let found = explain(ConnectionArgs {
                        from: flag("--from=").to_owned(),
                        to: flag("--to=").to_owned(),
                        protocol: Protocol::TCP,
                        source_port: connection.source_port,
                        ipv6: connection.ip_version == 6,
                        ..args.clone()
                    });
                    let is_contrary = |verdict| ![claimed, Verdict::Unknown].contains(&verdict);
                    let is_failure = outcome == AssertionOutcome::Failed;
                    assert!(
                        is_contrary(found) == is_failure && (is_failure || !is_contrary(explain(args))),
                        "{}",
                        context()
                    );
                }
                _ => panic!("{}", context()),
            }
            outcomes.push(result.outcome);
        }
    }
    for outcome in [AssertionOutcome::Passed, AssertionOutcome::Failed] {
        assert!(outcomes.iter().filter(|it| **it == outcome).count() * 6 > outcomes.len(), "{outcomes:?}");
    }
}
