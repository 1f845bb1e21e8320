//! Child processes that end with the test, ports for them, and waiting.

use std::{
    fs::File,
    net::TcpStream,
    process::Command,
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

pub use serval_loadtest::process::{PATIENCE, Process};

/// Runs a command to its end and returns standard output, or standard error if it failed.
pub fn run(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap_or_else(|e| panic!("starting {command:?}: {e}"));
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// A port that no other test gets while this process lives.
///
/// It lies below the ephemeral range, so no outgoing connection takes it between here and the child's bind.
pub fn free_port() -> u16 {
    static CLAIMS: Mutex<Vec<File>> = Mutex::new(Vec::new());
    let dir = std::env::temp_dir().join(format!("serval-test-ports-{}", rustix::process::getuid().as_raw()));
    std::fs::create_dir_all(&dir).unwrap();
    (20000..32000)
        .find(|port| {
            let claim = File::create(dir.join(port.to_string())).unwrap();
            // A socket that was bound to try the port could live on in another thread's child, until its exec.
            let free = claim.try_lock().is_ok() && TcpStream::connect(("127.0.0.1", *port)).is_err();
            CLAIMS.lock().unwrap().extend(free.then_some(claim));
            free
        })
        .expect("no free port")
}

/// Polls until `probe` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(50));
    }
}

/// Polls until `holds` is true.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}
