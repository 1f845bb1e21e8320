//! TLS sessions that one replica starts and another resumes.

use rustls::{ClientConfig, HandshakeKind};
use serval_tests::{
    gateway::{Gateway, Setup, TOKEN},
    http::{self, UPGRADE},
    process::eventually,
};
use serval_tls::Verifier;

/// Whether the session was resumed, and the answer to an upgrade.
fn open(gateway: &Gateway, config: &ClientConfig, token: &str) -> (bool, u16) {
    let mut stream = http::connect_with(gateway.https, config.clone());
    assert!(stream.conn.early_data().is_none(), "a ticket allows 0-RTT");
    let status = http::exchange(&mut stream, http::head("GET /typha", token, UPGRADE).as_bytes()).status;
    (stream.conn.handshake_kind() == Some(HandshakeKind::Resumed), status)
}

#[test]
fn a_session_resumes_on_any_worker_and_replica_with_the_secret_and_the_token_is_still_checked() {
    let setup = Setup::new();
    let stranger = setup.replica().start();
    let [second, first] = [setup.replica(), setup].map(|setup| {
        let secret = setup.file("secret", &"a".repeat(32));
        setup.set("TICKET_SECRET_PATH", secret).start()
    });
    let mut config = serval_tls::client_config(Verifier::host_name(first.setup.pki.bundle().unwrap()), None);
    config.enable_early_data = true;

    assert_eq!(open(&first, &config, TOKEN), (false, 101));
    for gateway in [&first, &second].repeat(10) {
        assert_eq!(open(gateway, &config, TOKEN), (true, 101));
    }
    assert_eq!(open(&second, &config, "wrong"), (true, 401));
    assert_eq!(second.metric(r#"handshakes_total{kind="resumed""#), 11);

    first.setup.file("secret", &"b".repeat(32));
    // A handshake that spans the change resumes, and hands out tickets under the new secret. So each try needs an old one.
    eventually("a new secret ends the old sessions", || {
        open(&second, &config, TOKEN);
        !open(&first, &config, TOKEN).0
    });
    assert_eq!([(); 2].map(|()| open(&stranger, &config, TOKEN).0), [false, true]);
}
