//! Go's own gob and snappy against both of our session types.

use std::process::Command;

use serval_tests::{
    agent::Agent,
    gateway::{Setup, TOKEN},
    process::{Process, free_port, run},
    tools,
};

/// Go's server feeds the gateway, and Go's client reads from the agent behind it.
#[needs::test("go")]
fn what_go_sends_reaches_go_intact() {
    let dir = tempfile::tempdir().unwrap();
    let gobpeer = tools::gobpeer(dir.path());
    for compression in ["snappy", "none"] {
        let address = format!("127.0.0.1:{}", free_port());
        let server = Process::spawn("gobpeer", Command::new(&gobpeer).args(["server", &address, compression])).unwrap();
        let gateway = Setup::new().set("TYPHA_ENDPOINT", address).start();
        server.wait_for_output("pong").unwrap();
        let mut command = Agent::command(&gateway.kubeconfig("host", TOKEN), dir.path());
        let agent = Agent::start(command.arg("--plaintext"), dir.path());

        let output = run(Command::new(&gobpeer).args(["client", &agent.address.to_string(), compression])).unwrap();
        let restart = if compression == "snappy" { "restart snappy\n" } else { "" };
        let expected = format!(
            "hello felix true\n{restart}\
             1 /large 200000:0123456789 float64(1.5) \"\" 0s\n\
             1 /nil 1:2 <nil>(<nil>) \"\" 0s\n\
             1 /number 1:3 uint64(9223372036854775808) \"\" 0s\n\
             1 /string 1:1 string(41) \"42\" -1s\n\
             1 /struct 1:4 <nil>(<nil>) \"\" 0s\n\
             status 2\n"
        );
        assert_eq!(output, expected);
        agent.process.wait_for_output("reason=\"client_closed\"").unwrap();
    }
}
