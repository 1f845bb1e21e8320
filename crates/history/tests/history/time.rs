use super::*;

const YEAR: u64 = 365 * DAY;

fn ages(host: &Host) -> Vec<u64> {
    host.flows().iter().map(|flow| host.coverage().now - flow.tally.last).collect()
}

#[test]
fn a_flow_stays_35_days_after_it_was_last_seen_open() {
    let mut host = Host::new();
    let [job, pool] = [873, 5432].map(|port| answered(private(1), port));
    host.read([job.clone(), pool.clone()]);
    host.wait(35 * DAY - 10);
    host.read([times(0, pool.clone())]);
    assert!(host.find(&job).is_some());
    host.read([]);
    assert_eq!(host.find(&job), None);
    let tally = host.find(&pool).unwrap().tally;
    assert_eq!((tally.count, tally.first, tally.last), (1, START + 10, START + 10 + 35 * DAY));
    assert_eq!(host.coverage().since, Some(START + 20));
}

#[test]
fn a_break_in_counting_and_a_downtime_are_gaps() {
    let mut host = Host::new();
    host.read([]);
    host.read([]);
    host.wait(100);
    assert_eq!(host.history.coverage(host.clock, false).gaps, [(START + 20, START + 120)]);
    host.counted_from = START + 120;
    host.read([answered(private(1), 80)]);
    host.reboot(START + 60 * DAY);
    host.read([]);
    assert_eq!(host.coverage().gaps, [(START + 20, START + 120), (START + 130, START + 60 * DAY + 5)]);
    assert_eq!((host.coverage().since, host.flows()[0].tally.last), (Some(START), START + 130));
}

#[test]
fn many_gaps_are_joined_and_none_is_forgotten() {
    let mut host = Host::new();
    host.read([]);
    let mut downtimes = Vec::new();
    for _ in 0..60 {
        downtimes.push(host.clock.wall + 50);
        host.reboot(host.clock.wall + 100);
        host.read([]);
    }
    let gaps = host.coverage().gaps;
    assert_eq!(gaps.len(), 32);
    assert!(downtimes.iter().all(|time| gaps.iter().any(|(start, end)| (start..end).contains(&time))));
    for _ in 0..10 {
        host.reboot(host.clock.wall + 1000);
        host.read([]);
    }
    assert_eq!(host.coverage().since, Some(START));
}

#[test]
fn a_boot_in_1970_loses_nothing_and_is_mended_when_the_clock_is_set() {
    let mut host = Host::new();
    host.read([answered(private(1), 1)]);
    host.reboot(0);
    host.read([answered(private(1), 2)]);
    assert_eq!(ages(&host), [16, 0]);
    host.clock.wall += START + DAY;
    host.read([]);
    assert_eq!(host.flows().iter().map(|flow| flow.tally.last - START).collect::<Vec<_>>(), [10, DAY + 15]);
    assert_eq!(host.coverage().gaps, [(START + 10, START + DAY + 5)]);
}

#[test]
fn a_step_of_years_changes_no_age_and_makes_no_gap() {
    let mut host = Host::new();
    host.read([answered(private(1), 1)]);
    for (wall, age) in [(START + 10 * YEAR, 10), (START - 10 * YEAR, 20), (START + 30, 30)] {
        host.clock.wall = wall;
        host.read([]);
        assert_eq!((ages(&host), host.coverage().gaps, host.coverage().now), (vec![age], vec![], wall + 10));
    }
}

#[test]
fn a_break_in_counting_shows_although_the_clock_was_set_back_in_it() {
    let mut host = Host::new();
    host.read([]);
    host.wait(100);
    host.clock.wall -= DAY;
    host.counted_from = host.clock.wall;
    host.read([]);
    assert_eq!(host.coverage().gaps, [(START - DAY + 10, START - DAY + 110)]);
}

#[test]
fn a_whole_boot_with_a_wrong_clock_misdates_no_other() {
    for wrong in [0, START + 10 * YEAR] {
        let mut host = Host::new();
        for (port, next_boot) in [(1, wrong), (2, START + DAY)] {
            host.read([answered(private(1), port)]);
            host.reboot(next_boot);
        }
        host.read([]);
        assert_eq!(host.flows().iter().map(|flow| flow.tally.last - START).collect::<Vec<_>>(), [10, 26]);
    }
}
