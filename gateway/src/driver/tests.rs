//! The contract that both drivers keep.

use std::{
    io::{Read, Write},
    mem::MaybeUninit,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::{fs::MetadataExt, net::UnixStream},
    },
    time::{Duration, Instant},
};

use rustix::{
    event::{
        Timespec,
        epoll::{CreateFlags, EventData, EventFlags, add, create, wait},
    },
    io::retry_on_intr,
};

use super::*;

type NewDriver = fn() -> Box<dyn Driver>;

/// Makes a test of each function for each driver.
macro_rules! on_each_driver {
    ($($name:ident),* $(,)?) => {
        mod on_uring {
            $(#[needs::test(io_uring)] fn $name() { super::$name(|| super::started(super::IoSetting::Uring)) })*
        }
        mod on_epoll {
            $(#[test] fn $name() { super::$name(|| super::started(super::IoSetting::Epoll)) })*
        }
    };
}

on_each_driver!(
    more_input_than_there_are_buffers_arrives_whole_and_in_order,
    input_that_came_during_a_nap_rings_after_it,
    a_full_socket_takes_nothing_holds_up_no_other_and_says_when_it_has_room,
    a_detached_socket_closes_and_its_key_starts_clean,
    no_operation_keeps_a_detached_socket_alive_though_its_peer_never_reads,
);

fn started(io: IoSetting) -> Box<dyn Driver> {
    let mut driver = choose(io, 1).unwrap().0.remove(0);
    driver.start().unwrap();
    driver
}

fn attach(driver: &mut dyn Driver, key: SocketKey) -> UnixStream {
    let (near, far) = UnixStream::pair().unwrap();
    near.set_nonblocking(true).unwrap();
    far.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    driver.attach(key, near.into()).unwrap();
    far
}

fn poll_until(driver: &mut dyn Driver, mut done: impl FnMut(SocketKey, SocketEvent<'_>) -> bool) {
    let (deadline, mut finished) = (Instant::now() + Duration::from_secs(60), false);
    while !finished {
        assert!(Instant::now() < deadline, "the event never came");
        driver.poll(&mut |key, event| finished |= done(key, event)).unwrap();
    }
}

fn more_input_than_there_are_buffers_arrives_whole_and_in_order(new_driver: NewDriver) {
    let mut driver = new_driver();
    let sent = |key: SocketKey| (0..5000).map(|i| (i * 7 + key) as u8).collect::<Vec<u8>>();
    let mut peers: Vec<_> = (0..300).map(|key| attach(&mut *driver, key)).collect();
    peers.iter_mut().enumerate().for_each(|(key, peer)| peer.write_all(&sent(key)).unwrap());
    let (mut received, mut total) = (vec![Vec::new(); 300], 0);
    poll_until(&mut *driver, |key, event| {
        let SocketEvent::Received(bytes) = event else { panic!("{event:?}") };
        received[key].extend_from_slice(bytes);
        total += bytes.len();
        total == 300 * 5000
    });
    assert!(received.iter().enumerate().all(|(key, bytes)| *bytes == sent(key)));
}

/// Watches a driver's descriptor as the runtime does: by edges.
struct Waiter(OwnedFd);

impl Waiter {
    fn new(driver: &dyn Driver) -> Self {
        let waiter = create(CreateFlags::CLOEXEC).unwrap();
        add(&waiter, driver.descriptor(), EventData::new_u64(0), EventFlags::IN | EventFlags::ET).unwrap();
        Self(waiter)
    }

    fn is_woken(&self, seconds: i64) -> bool {
        let (mut space, time) = ([MaybeUninit::uninit()], Timespec { tv_sec: seconds, tv_nsec: 0 });
        retry_on_intr(|| wait(&self.0, &mut space, Some(&time)).map(|(events, _)| events.len())).unwrap() == 1
    }
}

fn input_that_came_during_a_nap_rings_after_it(new_driver: NewDriver) {
    let mut driver = new_driver();
    let (mut peer, waiter) = (attach(&mut *driver, 0), Waiter::new(&*driver));
    driver.poll(&mut |key, event| panic!("{key}: {event:?}")).unwrap();
    assert!(!waiter.is_woken(0));
    for naps in [false, true, true] {
        driver.set_awaited(!naps).unwrap();
        peer.write_all(b"pong").unwrap();
        driver.set_awaited(true).unwrap();
        assert!(waiter.is_woken(10));
        poll_until(&mut *driver, |_, event| matches!(event, SocketEvent::Received(_)));
    }
}

#[test]
fn epoll_wakes_nobody_from_a_nap_and_still_hands_over_input() {
    let mut driver = epoll::Epoll::new().unwrap();
    let waiter = Waiter::new(&driver);
    driver.set_awaited(false).unwrap();
    attach(&mut driver, 0).write_all(b"pong").unwrap();
    assert!(!waiter.is_woken(0));
    poll_until(&mut driver, |_, event| matches!(event, SocketEvent::Received(bytes) if bytes == b"pong"));
}

#[test]
fn epoll_does_not_sleep_on_a_socket_that_has_room_again_and_again() {
    let mut driver = epoll::Epoll::new().unwrap();
    let (_peer, waiter) = (attach(&mut driver, 0), Waiter::new(&driver));
    for _ in 0..3 {
        driver.await_writable(0).unwrap();
        assert!(driver.is_busy() || waiter.is_woken(10));
        poll_until(&mut driver, |_, event| matches!(event, SocketEvent::Writable));
        assert!(!driver.is_busy());
    }
}

fn a_full_socket_takes_nothing_holds_up_no_other_and_says_when_it_has_room(new_driver: NewDriver) {
    let mut driver = new_driver();
    let (mut full, mut other) = (attach(&mut *driver, 0), attach(&mut *driver, 1));
    let arena = vec![7; 4 << 20];
    let mut first = [Transfer::new(0, 0..arena.len())];
    driver.send(&arena, &mut first).unwrap();
    let taken = first[0].result.unwrap();
    assert!((1..arena.len()).contains(&taken));

    let mut second = [Transfer::new(0, 0..arena.len()), Transfer::new(1, 0..3)];
    driver.send(&arena, &mut second).unwrap();
    assert_eq!([second[0].result, second[1].result], [Ok(0), Ok(3)]);
    other.read_exact(&mut [0; 3]).unwrap();

    driver.await_writable(0).unwrap();
    driver.poll(&mut |key, event| panic!("{key}: {event:?}")).unwrap();
    full.read_exact(&mut vec![0; taken]).unwrap();
    poll_until(&mut *driver, |key, event| key == 0 && matches!(event, SocketEvent::Writable));
}

fn a_detached_socket_closes_and_its_key_starts_clean(new_driver: NewDriver) {
    let mut driver = new_driver();
    let mut old = attach(&mut *driver, 0);
    driver.poll(&mut |_, _| {}).unwrap();
    old.write_all(b"old").unwrap();
    driver.await_writable(0).unwrap();
    driver.detach(0);
    attach(&mut *driver, 0).write_all(b"new").unwrap();
    let mut received = Vec::new();
    poll_until(&mut *driver, |_, event| match event {
        SocketEvent::Received(bytes) => received.write(bytes).is_err(),
        SocketEvent::Writable => panic!("an event of the old socket"),
        SocketEvent::Ended(_) => true,
    });
    assert_eq!(received, b"new");
    assert!(old.read(&mut [0]).map_or_else(|e| e.kind() == io::ErrorKind::ConnectionReset, |count| count == 0));
}

fn no_operation_keeps_a_detached_socket_alive_though_its_peer_never_reads(new_driver: NewDriver) {
    for input in ["", "unread"] {
        let mut driver = new_driver();
        let (near, mut far) = UnixStream::pair().unwrap();
        near.set_nonblocking(true).unwrap();
        let inode = std::fs::metadata(format!("/proc/self/fd/{}", near.as_raw_fd())).unwrap().ino().to_string();
        let exists = || std::fs::read_to_string("/proc/net/unix").unwrap().split_whitespace().any(|word| word == inode);
        driver.attach(0, near.into()).unwrap();
        driver.send(&vec![7; 4 << 20], &mut [Transfer::new(0, 0..4 << 20)]).unwrap();
        driver.await_writable(0).unwrap();
        driver.poll(&mut |key, event| panic!("{key}: {event:?}")).unwrap();
        assert!(exists());

        far.write_all(input.as_bytes()).unwrap();
        driver.detach(0);
        let deadline = Instant::now() + Duration::from_secs(60);
        while exists() {
            assert!(Instant::now() < deadline, "the socket is still open");
            driver.poll(&mut |key, event| panic!("{key}: {event:?}")).unwrap();
        }
    }
}
