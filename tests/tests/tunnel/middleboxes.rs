//! The tunnel through real nginx.

use serval_tests::{
    agent::Agent,
    cluster::write_kubeconfig,
    gateway::{Setup, TOKEN},
    host::felix,
    nginx,
    process::free_port,
};

#[needs::test("nginx")]
fn the_agent_works_through_nginx_terminating_tls_under_a_path() {
    let gateway = Setup::new().start();
    let (link, dir, port) = (gateway.typha().serve(&[("/a", "1")]), gateway.setup.dir.path(), free_port());
    gateway.setup.pki.issue("nginx", &["127.0.0.1"]).unwrap();
    let server = format!(
        "listen 127.0.0.1:{port} ssl; ssl_certificate nginx.crt; ssl_certificate_key nginx.key;
        location /serval/ {{
            proxy_pass {}/; proxy_http_version 1.1;
            proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade;
        }}",
        gateway.url(),
    );
    let _nginx = nginx::start(dir, &server);

    let kubeconfig = dir.join("kubeconfig");
    write_kubeconfig(&kubeconfig, &format!("https://127.0.0.1:{port}/serval/"), &gateway.setup.pki.ca_path(), TOKEN)
        .unwrap();
    let agent = Agent::start(&mut Agent::command(&kubeconfig, &dir.join("state")), &dir.join("state"));
    let mut host = agent.felix(felix());
    host.converge(&[("/a", "1")]);
    link.send(&[("/a", "2")]);
    host.converge(&[("/a", "2")]);
}
