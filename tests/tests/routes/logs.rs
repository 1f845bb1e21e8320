//! The log relay.

use std::{
    fs,
    io::Write,
    net::SocketAddr,
    process::Command,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread,
};

use serval_tests::{
    gateway::{Setup, TOKEN},
    http, nginx,
    process::{eventually, free_port, run},
    receiver::{Behaviour, Receiver, logging_to},
    tools,
};

use crate::FLOWS;

fn batch(number: usize, lines: usize) -> Vec<u8> {
    (0..lines)
        .flat_map(|line| format!("{{\"batch\":{number},\"line\":{line},\"text\":\"é\"}}\n").into_bytes())
        .collect()
}

#[needs::test("curl")]
fn batches_arrive_byte_for_byte_under_the_routes_tag_whatever_the_caller_asks() {
    let curl = tools::program("curl");
    let (receiver, setup) = Receiver::behind(Setup::new());
    let (gateway, body) = (setup.start(), batch(0, 100_000));
    let plain = gateway.setup.dir.path().join("batch");
    fs::write(&plain, &body).unwrap();
    run(Command::new("gzip").arg("--keep").arg(&plain)).unwrap();
    let gzip = plain.with_extension("gz");

    for (kind, tag, file, options) in [
        ("flows", "non_cluster_flows", &plain, ["--http1.1", "-HContent-Type: application/x-ndjson"]),
        ("dns", "non_cluster_dns", &plain, ["--http1.1", "-HTransfer-Encoding: chunked"]),
        ("policy_activity", "non_cluster_policy_activity", &gzip, ["--http1.1", "-HContent-Encoding: gzip"]),
        ("flows", "non_cluster_flows", &gzip, ["--http2", "-HContent-Encoding: gzip"]),
    ] {
        let mut command = Command::new(&curl);
        command.env_clear().args(["-sS", "-w%{http_code} %{http_version}", "-HTag: mine", "--oauth2-bearer", TOKEN]);
        command.args(options).arg("--cacert").arg(gateway.setup.pki.ca_path());
        command.arg("--data-binary").arg(format!("@{}", file.display()));
        let output = run(command.arg(format!("{}/ingestion/api/v1/{kind}/logs/bulk?tag=mine", gateway.url()))).unwrap();
        assert_eq!(output, format!("201 {}", &options[0]["--http".len()..]));

        let [received] = &receiver.take()[..] else { panic!("not one batch") };
        assert!(received.body == fs::read(file).unwrap());
        assert!(received.head.starts_with(&format!("POST /{tag} HTTP/1.1\r\n")), "{}", received.head);
        assert!(!received.head.contains("mine") && !received.head.contains(TOKEN), "{}", received.head);
        assert_eq!(http::header(&received.head, "content-type"), Some("application/json"));
        assert_eq!(http::header(&received.head, "content-encoding"), (file == &gzip).then_some("gzip"));
    }
    gateway.request("GET /ingestion/api/v1/dns/logs/bulk", TOKEN, "", b"").expect(405, "only POST");
    gateway.request(&format!("{FLOWS}/mine"), TOKEN, "", b"{}").expect(404, "NotFound");
}

#[test]
fn only_the_batchs_own_fault_is_a_4xx_that_a_sender_would_drop_it_for() {
    let (receiver, setup) = Receiver::behind(Setup::new());
    let gateway = setup.start();
    let answers =
        [(400, 400), (413, 413), (429, 429), (301, 503), (401, 503), (403, 503), (404, 503), (408, 503), (500, 503)];
    let behaviours = answers.map(|(theirs, ours)| (Behaviour::Answer(theirs), ours));
    for (behaviour, ours) in behaviours.into_iter().chain([(Behaviour::HangUp, 503)]) {
        receiver.behave(behaviour);
        let response = gateway.request(FLOWS, TOKEN, "", b"{}");
        assert_eq!((response.status, response.header("retry-after").is_some()), (ours, ours >= 429), "{behaviour:?}");
    }

    receiver.behave(Behaviour::Answer(201));
    gateway.request(FLOWS, TOKEN, "", b"{}").expect(201, "");

    receiver.behave(Behaviour::AnswerEarly);
    let half = http::head(FLOWS, TOKEN, "Content-Length: 4\r\n") + "{}";
    http::exchange(&mut gateway.connect(), half.as_bytes()).expect(503, "log receiver");
    Setup::new().start().request(FLOWS, TOKEN, "", b"{}").expect(503, "no log receiver configured");
}

#[test]
fn a_batch_that_breaks_off_never_looks_whole_to_the_receiver() {
    let (receiver, setup) = Receiver::behind(Setup::new());
    let (gateway, request) =
        (setup.start(), http::head(FLOWS, TOKEN, "Transfer-Encoding: chunked\r\n") + "2\r\n{}\r\n");
    let mut stream = gateway.connect();
    stream.write_all(request.as_bytes()).unwrap();
    gateway.wait_for_metric("requests_in_flight", 1);
    drop(stream);
    gateway.wait_for_metric("requests_in_flight", 0);
    gateway.request(FLOWS, TOKEN, "", b"whole").expect(201, "");
    assert_eq!(receiver.take().into_iter().map(|batch| batch.body).collect::<Vec<_>>(), [b"whole"]);
}

/// nginx writes each body to a file, and moves it into `accepted/` before it answers.
#[needs::test("nginx")]
fn with_nginx_killed_midway_no_batch_is_both_acknowledged_and_lost() {
    let address = SocketAddr::from(([127, 0, 0, 1], free_port()));
    let gateway = logging_to(Setup::new(), address).start();
    let (dir, link) = (gateway.setup.dir.path(), gateway.typha().serve(&[]));
    gateway.setup.pki.issue("receiver", &["127.0.0.1"]).unwrap();
    let server = format!(
        "listen {address} ssl; ssl_certificate receiver.crt; ssl_certificate_key receiver.key;
        ssl_client_certificate ca.crt; ssl_verify_client on; client_max_body_size 0;
        location = /non_cluster_flows {{ proxy_method PUT; proxy_pass http://unix:{}/dav:/$request_id; }}
        }} server {{ listen unix:{0}/dav; root accepted; dav_methods PUT; create_full_put_path on; client_max_body_size 0;",
        dir.display(),
    );
    let start = || {
        let _ = fs::remove_file(dir.join("dav"));
        nginx::start(dir, &server)
    };
    let mut nginx = start();

    let (next, acknowledged, refused, stop) =
        (AtomicUsize::new(0), AtomicUsize::new(0), AtomicUsize::new(0), AtomicBool::new(false));
    let send = || {
        let mut mine = Vec::new();
        while !stop.load(Relaxed) && next.load(Relaxed) < 20_000 {
            let number = next.fetch_add(1, Relaxed);
            match gateway.request(FLOWS, TOKEN, "", &batch(number, 5000)).status {
                201 => _ = (mine.push(number), acknowledged.fetch_add(1, Relaxed)),
                503 => _ = refused.fetch_add(1, Relaxed),
                other => panic!("a passing fault was a {other}"),
            }
        }
        mine
    };
    let numbers: Vec<usize> = thread::scope(|scope| {
        let senders = [(); 4].map(|()| scope.spawn(send));
        let more = |count: &AtomicUsize| {
            let target = count.load(Relaxed) + 8;
            eventually("more batches are answered", || count.load(Relaxed) >= target);
        };
        for _ in 0..3 {
            more(&acknowledged);
            drop(nginx);
            more(&refused);
            nginx = start();
        }
        more(&acknowledged);
        stop.store(true, Relaxed);
        senders.into_iter().flat_map(|sender| sender.join().unwrap()).collect()
    });
    let accepted: Vec<_> =
        fs::read_dir(dir.join("accepted")).unwrap().map(|file| fs::read(file.unwrap().path()).unwrap()).collect();
    assert!(numbers.iter().all(|&number| accepted.contains(&batch(number, 5000))));
    link.send(&[("/a", "1")]);
    gateway.host().converge(&[("/a", "1")]);
}
