//! The choice of driver under seccomp, and life near the descriptor limit.

use std::{collections::BTreeMap, fs, net::TcpStream, sync::Arc, thread};

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use serval_loadtest::{
    fleet::{FleetPlan, FleetTarget, SimulatedFleet},
    machine::make_room_for,
};
use serval_tests::{
    gateway::{Gateway, Setup, TOKEN},
    process::{eventually, run},
};

crate::on_each_driver!(
    a_soft_limit_of_1024_is_raised,
    connections_are_capped_below_a_hard_limit,
    running_out_of_descriptors_is_survived_without_spinning,
);

pub fn uring() -> Setup {
    Setup::new().set("IO", "uring")
}

#[needs::test(io_uring)]
fn seccomp_gives_epoll_under_auto_and_an_error_under_uring() {
    for (call, name, errno, reason) in [
        (libc::SYS_io_uring_setup, "io_uring_setup", libc::EPERM, "setup_refused"),
        (libc::SYS_io_uring_setup, "io_uring_setup", libc::ENOSYS, "setup_refused"),
        (libc::SYS_io_uring_enter, "io_uring_enter", libc::EPERM, "enter_refused"),
        (libc::SYS_io_uring_register, "io_uring_register", libc::EPERM, "register_refused"),
    ] {
        let setup = uring();
        // A filter binds one thread and the processes that it starts.
        let confined = thread::spawn(move || {
            let (rules, refuse) = (BTreeMap::from([(call, vec![])]), SeccompAction::Errno(errno as u32));
            let filter =
                SeccompFilter::new(rules, SeccompAction::Allow, refuse, std::env::consts::ARCH.try_into().unwrap());
            seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
            (run(&mut setup.command()).unwrap_err(), setup.set("IO", "auto").start())
        });
        let (error, gateway) = confined.join().unwrap();
        let named = ["SERVAL_IO=uring", name, "seccomp"].iter().all(|word| error.contains(word));
        assert!(named && error.lines().count() == 1, "{error}");

        assert_eq!(gateway.metric(&format!(r#"io_driver_info{{driver="epoll",reason="{reason}""#)), 1);
        gateway.process.wait_for_output(&format!("driver=epoll reason={reason}")).unwrap();
        let _link = gateway.typha().serve(&[("/a", "1")]);
        gateway.host().converge(&[("/a", "1")]);
    }
}

#[needs::test(io_uring)]
fn on_io_uring_the_kernel_shows_sends_and_receives_going_through_the_ring() {
    let gateway = uring().set("THREADS", "1").set("PING_INTERVAL", "10ms").start();
    let ring = |field: &str| {
        let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", gateway.process.id())).unwrap();
        let infos: String = descriptors.filter_map(|file| fs::read_to_string(file.ok()?.path()).ok()).collect();
        infos.lines().find_map(|line| line.strip_prefix(field)?.trim().parse::<u64>().ok())
    };
    let (_link, mut host) = (gateway.typha().serve(&[]), gateway.host());
    host.read_until(|_| gateway.metric("ping_seconds_count") >= 20);
    // Each ping is a submission and a completion. Each read of a pong is a completion alone.
    eventually("the ring has carried them", || {
        ring("SqTail:")
            .zip(ring("CqTail:"))
            .is_some_and(|(submitted, completed)| submitted >= 20 && completed >= submitted + 5)
    });
}

fn fleet(gateway: &Gateway, hosts: usize) -> SimulatedFleet {
    make_room_for(hosts).unwrap();
    let target = FleetTarget::tunnel([gateway.https], gateway.setup.pki.bundle().unwrap(), TOKEN).unwrap();
    SimulatedFleet::start(target, Arc::default(), FleetPlan { joining: 50, ..FleetPlan::new(hosts) }).unwrap()
}

fn a_soft_limit_of_1024_is_raised(setup: Setup) {
    let gateway = setup.after("ulimit -S -n 1024").start();
    let (_link, fleet) = (gateway.typha().serve(&[]), fleet(&gateway, 1200));
    eventually("1,200 hosts are in sync", || fleet.synced().unwrap() == 1200);
}

fn connections_are_capped_below_a_hard_limit(setup: Setup) {
    let gateway = setup.after("ulimit -n 1024").start();
    let (link, limit) = (gateway.typha().serve(&[]), gateway.metric("connection_limit"));
    assert!((800..1024).contains(&limit));
    let mut first = gateway.host();
    first.converge(&[]);
    let fleet = fleet(&gateway, 1100);
    eventually("the gateway is full", || fleet.synced().unwrap() == limit - 1);
    eventually("it turns hosts away", || gateway.metric(r#"connections_rejected_total{reason="connection_limit""#) > 0);

    // It still has descriptors for its own needs.
    drop(link);
    let link = gateway.typha().serve(&[]);
    drop(fleet);
    link.send(&[("/a", "1")]);
    first.converge(&[("/a", "1")]);
    assert_eq!(gateway.metric("accept_errors_total"), 0);
    gateway.wait_for_metric("connections", 1);
    gateway.host().converge(&[("/a", "1")]);
}

fn running_out_of_descriptors_is_survived_without_spinning(setup: Setup) {
    let gateway = setup.set("THREADS", "1").after("ulimit -S -n 1024").start();
    let (link, mut host) = (gateway.typha().serve(&[]), gateway.host());
    host.converge(&[]);

    let (pid, started) = (Pid::from_raw(gateway.process.id() as i32), std::time::Instant::now());
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let raised = prlimit(pid, Resource::Nofile, Rlimit { current: Some(3), maximum }).unwrap();
    let _waiting: Vec<_> = (0..20).map(|_| TcpStream::connect(gateway.https).unwrap()).collect();
    gateway.process.wait_for_output("Too many open files").unwrap();
    for round in 0..50 {
        link.send(&[("/a", &round.to_string())]);
        host.converge(&[("/a", &round.to_string())]);
        thread::sleep(std::time::Duration::from_millis(10));
    }

    prlimit(pid, Resource::Nofile, raised).unwrap();
    gateway.host().converge(&[("/a", "49")]);
    // Each of two listeners pauses 100 ms after a failure. A spinning loop fails a million times a second.
    let failures = gateway.metric("accept_errors_total");
    assert!(failures >= 1 && u128::from(failures) <= 2 * (started.elapsed().as_millis() / 100 + 1), "{failures}");
}
